"""Lays quantised rows out as the kernels' `Coding` says, with no change to any value."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift.checkpoint.quantised import RUN, BlockType, Coding, Factors

Words = NDArray[np.uint32]


def packed_rows(kind: BlockType, blocks: NDArray[np.uint8]) -> Words:
    (codes, scales, offsets), coding = kind.decode(blocks), kind.coding
    codes = _padded(codes, native.STRIP)
    planes = _planes(codes.view("<u4").reshape(len(codes), -1, 8), coding.bits)
    parts: list[Words] = []
    for run, first in enumerate(range(0, codes.shape[1], RUN)):
        for factors in filter(None, (scales, offsets)):
            parts += _factors(factors, run, coding)
        parts.append(planes[:, first // 32 : (first + RUN) // 32].reshape(len(codes), -1))
    return np.concatenate(parts, 1)


def _planes(words: Words, bits: int) -> Words:
    """From eight words of four codes each, to `bits` words."""
    planes, lowest = [], 0
    for width in (width for width in (8, 4, 2, 1) if bits & width):
        fields = words >> lowest & 0x01010101 * (2**width - 1) if width < bits else words
        each = 8 // width
        plane = fields[..., ::each].copy()
        for place in range(1, each):
            plane |= fields[..., place::each] << place * width
        planes.append(plane)
        lowest += width
    return np.concatenate(planes, -1)


def _factors(factors: Factors, run: int, coding: Coding) -> tuple[Words, Words]:
    count, whole = RUN // coding.group, coding.whole_factors
    scales = factors.of_groups[:, run * count : (run + 1) * count]
    scales = scales.astype("i1" if whole else "<f2")
    scales = _padded(_padded(scales, native.STRIP // coding.group), 4 if whole else 2)
    common = np.ones(len(scales)) if factors.of_runs is None else factors.of_runs[:, run]
    return common.astype("<f4")[:, None].view("<u4"), scales.view("<u4")


def _padded(rows: NDArray[Any], unit: int) -> NDArray[Any]:
    missing = -rows.shape[1] % unit
    return np.ascontiguousarray(np.pad(rows, ((0, 0), (0, missing))) if missing else rows)
