"""Whatever a file holds, it either loads or gets a clear error, within a little memory."""

import random
import struct

import gguf
import ggufs
import pytest
from caps import memory_cap

from chairlift import ModelError
from chairlift.checkpoint import gguf as reader
from chairlift.models.model import load_model

EXTREMES = (0, 1, 2, 3, 9, 255, 2**16, 2**31 - 1, 2**32 - 1)


def fault_of(path):
    try:
        load_model(path)
    except ModelError as error:
        assert str(path) in str(error) and "\n" not in str(error) and len(str(error)) < 600
        return str(error)
    return None


def header_size(path):
    return min(tensor.offset for tensor in reader.read_header([path]).tensors.values())


def test_the_reader_agrees_with_the_gguf_package(tmp_path):
    path = ggufs.write(ggufs.random_model("gpt_oss"), tmp_path / "m.gguf", "MXFP4")
    ours, theirs = reader.read_header([path]), gguf.GGUFReader(path)
    fields = {k: f.contents() for k, f in theirs.fields.items() if not k.startswith("GGUF.")}
    assert list(ours.metadata) == list(fields)
    assert all(ours.metadata[k] in (v, pytest.approx(v)) for k, v in fields.items() if v)
    assert [(name, t.dtype, t.shape[::-1], t.offset) for name, t in ours.tensors.items()] == [
        (t.name, t.tensor_type.name, tuple(t.shape), t.data_offset) for t in theirs.tensors
    ]
    assert all(reader.TYPES[kind.value] == kind.name for kind in gguf.GGMLQuantizationType)


def test_a_file_cut_anywhere_says_so(tmp_path):
    path = ggufs.write(ggufs.random_model("llama3"), tmp_path / "m.gguf")
    size = path.stat().st_size
    with path.open("r+b") as file:
        for end in [size - 33, size // 2, *range(header_size(path), -1, -37), 0]:
            file.truncate(end)
            assert "truncated or damaged" in fault_of(path)


@pytest.mark.parametrize("rounds", [120, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["llama3", "qwen3_5_moe", "gemma4", "lfm2_moe", "gpt_oss"])
def test_fuzzed_headers(tmp_path, name, rounds):
    path = ggufs.write(ggufs.random_model(name), tmp_path / "m.gguf", "Q8_0")
    whole, rng, faults = path.read_bytes()[: header_size(path)], random.Random(name), []
    sizes = [f.offset + 12 + len(key) for key, f in gguf.GGUFReader(path).fields.items()][3:]
    assert fault_of(path) is None
    with path.open("r+b", buffering=0) as file, memory_cap(512):
        for _ in range(rounds):
            changed = bytearray(whole)
            for _ in range(rng.choice([1, 1, 2])):
                at = rng.choice(sizes) if rng.random() < 0.5 else rng.randrange(len(whole) - 4)
                patch = rng.choice([struct.pack("<I", rng.choice(EXTREMES)), rng.randbytes(1)])
                changed[at : at + len(patch)] = patch
            file.seek(0)
            file.write(changed)
            faults.append(fault_of(path))
    assert len(set(faults)) > 30


def key(kind, layout, *values):
    return struct.pack(f"<QQQ1sI{layout}", 0, 1, 1, b"k", kind, *values)


def tensors(*entries):
    listed = (struct.pack("<Q1sIQIQ", 1, name, 1, *rest) for name, *rest in entries)
    return struct.pack("<QQ", len(entries), 0) + b"".join(listed)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (struct.pack("<QQ", 0, 2**60), "keys, and the limit is 65,536"),
        (struct.pack("<QQ", 2**20, 0), "tensors, and the limit is 65,536"),
        (key(8, "Q", 2**63), "goes past its end"),
        (key(8, "Q", 2**29), "over 64 MiB"),
        (key(9, "IQ", 8, 2**26), "more than 4,194,304 items"),
        (key(9, "IQ", 9, 1), "an array holds arrays"),
        (key(13, ""), "no type is 13"),
        (tensors((b"a", 2**62, 0, 0)), "'a' goes past its end"),
        (tensors((b"a", 8, 0, 4)), "'a' is not aligned"),
        (tensors((b"a", 33, 8, 0)), "'a' cannot be Q8_0 of the shape (33,)"),
        (tensors((b"a", 8, 99, 0)), "as type 99"),
        (tensors((b"a", 8, 0, 0), (b"a", 8, 0, 32)), "'a' twice"),
        (tensors((b"a", 9, 0, 0), (b"b", 8, 0, 32)), "'a' overlaps 'b'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_count_is_trusted(tmp_path, body, named):
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(b"GGUF\3\0\0\0" + body)
        file.truncate(2**30)  # sparse
    with memory_cap(256):
        assert named in fault_of(path)


@pytest.mark.parametrize(
    ("start", "named"),
    [
        (b"<html>", "not a GGUF file"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1"),
    ],
)
def test_other_formats_are_named(tmp_path, start, named):
    (path := tmp_path / "m.gguf").write_bytes(start)
    assert named in fault_of(path)
