import gguf
import numpy as np
import pytest

from chairlift.checkpoint.block_types import BLOCK_TYPES


@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize("count", [1, 11])
def test_random_blocks_have_the_values_that_the_gguf_package_finds(name, count):
    kind, rng = BLOCK_TYPES[name], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (40, count, kind.size), np.uint8)
    if name == "MXFP4":
        blocks[..., 0] = rng.integers(0, 25, (40, count)) + np.arange(0, 200, 5)[:, None]
    blocks.flags.writeable = False  # as a mapped file is
    with np.errstate(invalid="ignore"):  # random scales may be infinite
        expected = gguf.dequantize(blocks.reshape(40, -1), gguf.GGMLQuantizationType[name])
        np.testing.assert_array_equal(kind.dequantise(blocks), expected)
        codes, scales, offsets = kind.decode(blocks)

    coding = kind.coding
    assert codes.dtype == np.uint8
    assert codes.max() < len(coding.levels) == 2**coding.bits
    assert (offsets is not None) == coding.has_offsets
    for factors in filter(None, (scales, offsets)):
        assert factors.of_groups.dtype == (np.int8 if coding.whole_factors else np.float16)
        assert factors.of_runs is None or factors.of_runs.dtype == np.float32
