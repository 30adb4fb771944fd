"""Reads the metadata of GGUF files and lists their tensors.

The gguf package makes an array for every string, and so takes seconds over a large vocabulary.
"""

import math
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.checkpoint.hub import refuse_pointer
from chairlift.checkpoint.tensor import STORED_AS, Tensor
from chairlift.errors import ModelError, brief

MAGIC = b"GGUF"
MAX_HEADER = 64 * 2**20
MAX_ENTRIES = 2**16  # keys, and tensors
MAX_ITEMS = 2**22  # in all arrays together
MAX_RANK = 4

_NUMBERS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # as struct names them
_STRING, _ARRAY = 8, 9
_TYPE_NAMES = """
    F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS
    IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8
    TQ1_0 TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 Q1_0 Q2_0
"""
TYPES = dict(enumerate(_TYPE_NAMES.split()))
_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")

Opener = Callable[[Path], AbstractContextManager[tuple[IO[bytes], int]]]  # a stream and its size


class GgufHeader(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


class UnsupportedType(ModelError):
    """A tensor has a type that we cannot read. Another quantisation of the model may work."""


def split_set(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (split := _SPLIT.fullmatch(name)) or not 0 < int(split[2]) <= int(split[3]):
        return [name]
    return [f"{split[1]}-{n:05}-of-{split[3]}.gguf" for n in range(1, int(split[3]) + 1)]


@contextmanager
def open_file(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    try:
        with path.open("rb") as file:
            yield file, path.stat().st_size
    except FileNotFoundError:
        raise ModelError(f"there is no file {path}") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read: {error.strerror}") from None


def read_header(paths: Sequence[Path], opener: Opener = open_file) -> GgufHeader:
    """Of one file, or of a split set as a whole. A set's metadata is in its first file."""
    whole = GgufHeader({}, {})
    for index, path in enumerate(paths):
        with opener(path) as (stream, size):
            try:
                metadata, tensors = _Reader(path, stream, size).header()
            except ValueError as error:
                message = f"{path} is truncated or damaged ({error}): fetch it again"
                raise ModelError(message) from None
        place = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if place != (index, len(paths)):
            raise ModelError(
                f"{path} says that it is split {brief(place[0])} (from 0) of {brief(place[1])}, "
                "and its name does not: names must end as in -00001-of-00003.gguf"
            )
        if twice := tensors.keys() & whole.tensors.keys():
            raise ModelError(f"{path} repeats the tensor {brief(min(twice))} of an earlier split")
        whole = GgufHeader(whole.metadata or metadata, whole.tensors | tensors)
    return whole


class _Reader:
    """No length or count is trusted further than the file's size and the limits above."""

    def __init__(self, path: Path, stream: IO[bytes], size: int) -> None:
        self._path, self._stream, self._size = path, stream, size
        self._data, self._at, self._items = b"", 0, 0

    def header(self) -> GgufHeader:
        if self._bytes(4) != MAGIC:
            refuse_pointer(self._path, self._data[:8])
            raise ModelError(f"{self._path} is not a GGUF file: it starts with {self._data[:4]!r}")
        if (version := self._number("I")) not in (2, 3):
            which = "big-endian" if version in (2 << 24, 3 << 24) else f"of version {version}"
            raise ModelError(f"{self._path} is {which}, not little-endian GGUF of version 2 or 3")
        tensor_count, key_count = self._numbers("Q", 2)
        metadata = self._entries(key_count, "keys", lambda: self._value(self._number("I")))
        listed = self._entries(tensor_count, "tensors", self._listing)
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment & alignment - 1:
            raise ValueError(f"its alignment is {brief(alignment)}")

        start, tensors, spans = self._at + -self._at % alignment, {}, []
        for name, (shape, kind, offset) in listed.items():
            dtype = TYPES.get(kind, f"type {kind}")
            tensors[name] = tensor = Tensor(self._path, dtype, shape, start + offset)
            end = tensor.offset + self._stored_size(name, tensor)
            if offset % alignment or end > self._size:
                fault = "is not aligned" if offset % alignment else "goes past its end"
                raise ValueError(f"{brief(name)} {fault}")
            spans.append((tensor.offset, end, name))
        for (_, end, first), (begin, _, second) in pairwise(sorted(spans)):
            if begin < end:
                raise ValueError(f"{brief(first)} overlaps {brief(second)}")
        return GgufHeader(metadata, tensors)

    def _entries(self, count: int, what: str, read: Callable[[], Any]) -> dict[str, Any]:
        if count > MAX_ENTRIES:
            raise ValueError(f"it has {count:,} {what}, and the limit is {MAX_ENTRIES:,}")
        entries = {}
        for _ in range(count):
            if (name := self._strings(1)[0]) in entries:
                raise ValueError(f"it has {brief(name)} twice")
            entries[name] = read()
        return entries

    def _listing(self) -> tuple[tuple[int, ...], int, int]:
        if not 0 < (rank := self._number("I")) <= MAX_RANK:
            raise ValueError(f"a tensor has {rank:,} dimensions")
        return tuple(self._numbers("Q", rank)[::-1]), self._number("I"), self._number("Q")

    def _stored_size(self, name: str, tensor: Tensor) -> int:
        if kind := BLOCK_TYPES.get(tensor.dtype):
            values, size = kind.values, kind.size
        elif tensor.dtype in STORED_AS:
            values, size = 1, STORED_AS[tensor.dtype].itemsize
        else:
            raise UnsupportedType(
                f"{self._path} stores {brief(name)} as {tensor.dtype}, which is not supported"
            )
        if not all(tensor.shape) or tensor.shape[-1] % values:
            raise ValueError(f"{brief(name)} cannot be {tensor.dtype} of the shape {tensor.shape}")
        return math.prod(tensor.shape) // values * size

    def _value(self, kind: int) -> Any:
        if kind != _ARRAY:
            value = self._values(kind, 1)[0]
            # The shortest decimal of a float32 is the one that the model's config had.
            return float(str(np.float32(value))) if _NUMBERS.get(kind) == "f" else value
        kind, count = self._number("I"), self._number("Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise ValueError(f"its arrays have more than {MAX_ITEMS:,} items")
        return self._values(kind, count)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            raise ValueError("an array holds arrays" if kind == _ARRAY else f"no type is {kind}")
        return self._numbers(_NUMBERS[kind], count)

    def _strings(self, count: int) -> list[str]:
        """A vocabulary and its merges have nearly a million, so this loop calls little."""
        strings, length_at, data, end = [], struct.Struct("<Q").unpack_from, self._data, self._at
        for _ in range(count):
            if (begin := end + 8) > len(data):
                data = self._read_to(begin)
            if (end := begin + length_at(data, end)[0]) > len(data):
                data = self._read_to(end)
            strings.append(data[begin:end].decode())
        self._at = end
        return strings

    def _number(self, code: str) -> Any:
        return self._numbers(code, 1)[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        layout = f"<{count}{code}"
        return list(struct.unpack(layout, self._bytes(struct.calcsize(layout))))

    def _bytes(self, count: int) -> bytes:
        self._at += count
        return self._read_to(self._at)[self._at - count : self._at]

    def _read_to(self, end: int) -> bytes:
        if len(self._data) < end <= min(self._size, MAX_HEADER):
            wanted = min(max(2 * end, 2**16), MAX_HEADER)
            self._data += self._stream.read(wanted - len(self._data))
        if MAX_HEADER < end <= self._size:
            raise ValueError(f"its header is over {MAX_HEADER >> 20} MiB")
        if len(self._data) < end:
            raise ValueError("its header goes past its end")
        return self._data
