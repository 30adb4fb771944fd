"""Quantised types run with their own values, on every instruction set."""

from functools import partial

import chairlift._native as native
import gguf
import numpy as np
import pytest
from helpers import raw_logits

from chairlift.backends.native.packing import Stack
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.checkpoint.tensor import Tensor

TOKENS = 70


def random_matrix(name, path, inputs):
    """Random bytes, drawn again until their scales are ordinary. The values are gguf's reading."""
    kind, rng = BLOCK_TYPES[name], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (60 * TOKENS * inputs // kind.values, kind.size), np.uint8)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
    peaks = np.abs(values).max(1)
    usable = np.flatnonzero((peaks > 1e-3) & (peaks < 30))[: TOKENS * inputs // kind.values]
    blocks[usable].tofile(path)
    return Tensor(path, name, (TOKENS, inputs), 0), values[usable].reshape(TOKENS, inputs)


def logits(isa, threads, table, head):
    """A function that multiplies so many rows of one stack by another."""
    device, arena = native.Device(isa, threads), native.Arena(table.bytes + head.bytes)
    program = native.Program(device, TOKENS, [])
    program.embed(
        table.pack(device, arena), 0, 1, rows := program.buffer(table.groups[0][0].shape[1])
    )
    program.keep_output_rows([rows])
    program.logits(native.Input(rows), head.pack(device, arena), 1, 0)
    program.open(0, native.Sampling(0, 1, 0, 0, 0, 0, 1, [], 0, -1, 0), 0, [], -1, 0)
    return partial(raw_logits, program)


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_products_and_embeddings_have_the_files_values(tmp_path, name):
    """Whole activations that reach 127 in each group lose nothing to quantising."""
    inputs = 512 if BLOCK_TYPES[name].values == 256 else 352
    tensor, w = random_matrix(name, tmp_path / "w", inputs)
    x = np.random.default_rng(1).integers(-127, 128, w.shape).astype("<f4")
    x[:, ::32], x[0], x[1] = 127, 127, -127
    x.tofile(tmp_path / "x")
    coded = Stack(((tensor,),), name)
    plain = Stack(((Tensor(tmp_path / "x", "F32", x.shape, 0),),), "float32")
    close = {"rtol": 0, "atol": 2e-6 * (np.abs(x) @ np.abs(w).T).max()}

    portable = logits("portable", 1, plain, coded)(TOKENS)
    np.testing.assert_allclose(portable, x.astype(float) @ w.T, **close)
    for isa in native.supported_isas():
        np.testing.assert_allclose(logits(isa, 1, coded, plain)(TOKENS), portable.T, **close)
        for threads in (1, 2):  # whole strips, and single panels
            first_rows = logits(isa, threads, plain, coded)
            assert all((first_rows(n) == portable[:n]).all() for n in [*range(1, 8), TOKENS])


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_a_matrix_is_about_as_large_as_in_the_file(tmp_path, name):
    kind, shape = BLOCK_TYPES[name], (64, 2048)
    stored = shape[0] * shape[1] // kind.values * kind.size
    packed = Stack(((Tensor(tmp_path, name, shape, 0),),), name).bytes
    assert packed <= stored * {"Q2_K": 1.25, "IQ3_S": 1.28, "IQ3_XXS": 1.43}.get(name, 1.1)
