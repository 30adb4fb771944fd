"""The quantised types of GGUF files, by name. Decoding only moves bits: no value changes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.checkpoint import codebooks
from chairlift.checkpoint.quantised import RUN, BlockType, Coding, Decoded, Factors

Bytes = NDArray[np.uint8]  # rows, blocks, and then what each block holds

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_MXFP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # twice the floats


def _parts(blocks: Bytes, *sizes: int) -> list[Bytes]:
    return np.split(blocks, np.cumsum(sizes[:-1]), axis=-1)


def _fields(packed: Bytes, bits: int, span: int, shift: int = 0) -> Bytes:
    """Of each `span` bytes, every lowest field, then every next one, moved up by `shift`."""
    word = np.dtype(f"u{min(span, 8)}")  # the mask keeps the bytes of a word apart
    mask = np.full(word.itemsize, (1 << bits) - 1 << shift, np.uint8).view(word)[0]
    words = np.ascontiguousarray(packed).view(word).reshape(-1, span // word.itemsize)
    fields = np.empty((len(words), 8 // bits, words.shape[1]), word)
    for index, at in enumerate(range(0, 8, bits)):
        fields[:, index] = words >> at - shift if at >= shift else words << shift - at
    fields &= mask
    return fields.view(np.uint8).reshape(*packed.shape[:-1], -1)


def _rows(by_block: NDArray[Any]) -> NDArray[Any]:
    return by_block.reshape(len(by_block), -1)


def _halves(stored: Bytes) -> NDArray[np.float16]:
    return _rows(stored.copy().view("<f2"))


def _whole(of_groups: Bytes, of_run: Bytes, times: float = 1) -> Factors:
    return Factors(
        _rows(of_groups.copy().view(np.int8)), _halves(of_run).astype(np.float32) * times
    )


def _five_bits(high: Bytes, low: Bytes) -> Bytes:
    return _rows(_fields(low, 4, 16) | np.unpackbits(high, -1, bitorder="little") * np.uint8(16))


def _q4_0(blocks: Bytes) -> Decoded:
    scale, codes = _parts(blocks, 2, 16)
    return Decoded(_rows(_fields(codes, 4, 16)), Factors(_halves(scale)))


def _q4_1(blocks: Bytes) -> Decoded:
    scale, offset, codes = _parts(blocks, 2, 2, 16)
    return Decoded(_rows(_fields(codes, 4, 16)), Factors(_halves(scale)), Factors(_halves(offset)))


def _q5_0(blocks: Bytes) -> Decoded:
    scale, high, low = _parts(blocks, 2, 4, 16)
    return Decoded(_five_bits(high, low), Factors(_halves(scale)))


def _q5_1(blocks: Bytes) -> Decoded:
    scale, offset, high, low = _parts(blocks, 2, 2, 4, 16)
    return Decoded(_five_bits(high, low), Factors(_halves(scale)), Factors(_halves(offset)))


def _q8_0(blocks: Bytes) -> Decoded:
    scale, signed = _parts(blocks, 2, 32)
    return Decoded(_rows(signed ^ np.uint8(128)), Factors(_halves(scale)))


def _q2_k(blocks: Bytes) -> Decoded:
    of_groups, codes, scale, offset = _parts(blocks, 16, 64, 2, 2)
    scales, offsets = _parts(_fields(of_groups, 4, 16), 16, 16)
    return Decoded(_rows(_fields(codes, 2, 32)), _whole(scales, scale), _whole(offsets, offset, -1))


def _q3_k(blocks: Bytes) -> Decoded:
    high, low, groups_low, groups_high, scale = _parts(blocks, 32, 64, 8, 4, 2)
    of_groups = _fields(groups_low, 4, 8) | _fields(groups_high, 2, 4, shift=4)
    codes = _fields(low, 2, 32) | _fields(high, 1, 32, shift=2)
    return Decoded(_rows(codes), _whole(of_groups - np.uint8(32), scale))


def _six_bit_factors(head: Bytes) -> tuple[Factors, Factors]:
    """The first four groups have a byte each, whose spare bits top the nibbles of the rest."""
    scale, offset, scales, offsets, rest = _parts(head, 2, 2, 4, 4, 4)
    scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], -1)
    offsets = np.concatenate([offsets & 63, rest >> 4 | offsets >> 6 << 4], -1)
    return _whole(scales, scale), _whole(offsets, offset, -1)


def _q4_k(blocks: Bytes) -> Decoded:
    head, codes = _parts(blocks, 16, 128)
    return Decoded(_rows(_fields(codes, 4, 32)), *_six_bit_factors(head))


def _q5_k(blocks: Bytes) -> Decoded:
    head, high, low = _parts(blocks, 16, 32, 128)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32, shift=4)
    return Decoded(_rows(codes), *_six_bit_factors(head))


def _q6_k(blocks: Bytes) -> Decoded:
    low, high, of_groups, scale = _parts(blocks, 128, 64, 16, 2)
    return Decoded(
        _rows(_fields(low, 4, 64) | _fields(high, 2, 32, shift=4)), _whole(of_groups, scale)
    )


def _iq4_xs(blocks: Bytes) -> Decoded:
    scale, groups_high, groups_low, codes = _parts(blocks, 2, 2, 4, 128)
    of_groups = _fields(groups_low, 4, 1) | _fields(groups_high, 2, 1, shift=4)
    return Decoded(_rows(_fields(codes, 4, 16)), _whole(of_groups - np.uint8(32), scale))


def _iq3_xxs(blocks: Bytes) -> Decoded:
    """A group's word has four sets of seven signs, and its factor. An eighth sign evens a set."""
    scale, entries, words = _parts(blocks, 2, 64, 32)
    words = words.copy().view("<u4")
    sevens = (words[..., None] >> np.arange(0, 28, 7, dtype=np.uint32) & 127).astype(np.uint8)
    signs = np.unpackbits(sevens[..., None], -1, bitorder="little")
    signs[..., 7] = np.bitwise_xor.reduce(signs, -1)
    quarters = _whole((2 * (words >> 28) + 1).astype(np.uint8), scale, 0.25)
    return Decoded(_rows(codebooks.IQ3_XXS[entries]) | _rows(signs) << 3, quarters)


def _iq3_s(blocks: Bytes) -> Decoded:
    scale, low, high, signs, factors = _parts(blocks, 2, 64, 8, 32, 4)
    entries = np.unpackbits(high, -1, bitorder="little").astype(np.uint16) << 8 | low
    signs = np.unpackbits(signs, -1, bitorder="little")
    odd = _whole(2 * _fields(factors, 4, 1) + 1, scale)
    return Decoded(_rows(codebooks.IQ3_S[entries]) | _rows(signs) << 3, odd)


def _mxfp4(blocks: Bytes) -> Decoded:
    exponents, codes = _parts(blocks, 1, 16)
    return Decoded(_rows(_fields(codes, 4, 16)), mxfp4_scales(_rows(exponents)))


def mxfp4_scales(exponents: NDArray[np.uint8]) -> Factors:
    """From rows of exponents. A group under 2**-24 of the largest in its run becomes zero."""
    groups, per_run = exponents.shape[1], RUN // 32
    largest = np.maximum.reduceat(exponents, np.arange(0, groups, per_run), axis=1)
    below = largest.repeat(per_run, 1)[:, :groups] - exponents
    powers = 2.0 ** np.arange(256)
    return Factors((1 / powers).astype("f2")[below], (powers / 2.0**128).astype("f4")[largest])


def _signed(bits: int, group: int = 32, whole_factors: bool = False) -> Coding:
    half = 1 << bits - 1
    return Coding(bits, tuple(range(-half, half)), group, False, whole_factors)


def _with_offsets(bits: int, group: int = 32, whole_factors: bool = False) -> Coding:
    return Coding(bits, tuple(range(1 << bits)), group, True, whole_factors)


def _with_sign(sizes: tuple[int, ...]) -> Coding:
    """A value from a codebook gets a code of its own: three bits for its size, and its sign."""
    return Coding(4, (*sizes, *(-size for size in sizes)), whole_factors=True)


BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, _signed(4), _q4_0),
    "Q4_1": BlockType(32, 20, _with_offsets(4), _q4_1),
    "Q5_0": BlockType(32, 22, _signed(5), _q5_0),
    "Q5_1": BlockType(32, 24, _with_offsets(5), _q5_1),
    "Q8_0": BlockType(32, 34, _signed(8), _q8_0),
    "Q2_K": BlockType(256, 84, _with_offsets(2, 16, whole_factors=True), _q2_k),
    "Q3_K": BlockType(256, 110, _signed(3, 16, whole_factors=True), _q3_k),
    "Q4_K": BlockType(256, 144, _with_offsets(4, whole_factors=True), _q4_k),
    "Q5_K": BlockType(256, 176, _with_offsets(5, whole_factors=True), _q5_k),
    "Q6_K": BlockType(256, 210, _signed(6, 16, whole_factors=True), _q6_k),
    "IQ4_NL": BlockType(32, 18, Coding(4, _IQ4_LEVELS), _q4_0),
    "IQ4_XS": BlockType(256, 136, Coding(4, _IQ4_LEVELS, whole_factors=True), _iq4_xs),
    "MXFP4": BlockType(32, 17, Coding(4, _MXFP4_LEVELS), _mxfp4),
    "IQ3_XXS": BlockType(256, 98, _with_sign(codebooks.IQ3_XXS_SIZES), _iq3_xxs),
    "IQ3_S": BlockType(256, 110, _with_sign(codebooks.IQ3_S_SIZES), _iq3_s),
}
