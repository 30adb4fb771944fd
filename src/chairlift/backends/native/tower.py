"""A tower on the kernels, a band of rows at a time, so that it can stop within a layer.

Only attention joins one patch's row to another's. So the ops are cut into *passes*, each of which
ends once a layer's keys and values are stored. A pass takes the tile band by band, and no bit
depends on where a band ends.
"""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import chairlift._native as native
from chairlift.backends.base import FLOATING, Footprint
from chairlift.backends.fusion import Call, Input, fuse
from chairlift.backends.native.backend import native_batch, open_slot
from chairlift.backends.native.balancing import gains_for
from chairlift.backends.native.lowering import Lowering, state_bytes
from chairlift.backends.native.packing import Stack, all_stacks, stacks_of
from chairlift.backends.patches import Floats, PatchReader, column_of
from chairlift.cache.layout import blocks_for
from chairlift.graph.ops import Attention, Patches, Positions
from chairlift.graph.tower import Tower
from chairlift.graph.work import count_work
from chairlift.pictures.tile import Tile
from chairlift.request import SamplingParams
from chairlift.scheduling.batch import Batch, FeatureRows, NewSequence
from chairlift.scheduling.shape import Shape

_BAND = 192  # rows for each thread, at most
_LEAST_BAND = 32  # fewer would not repay reading the weights
_SAMPLE_SIDE = 20  # patches
_GLANCE = 0.002  # seconds


class _Pass(NamedTuple):
    first_op: int
    dense: float = 0  # multiply-adds for each patch
    pair: int = 0  # and for each pair of them


@dataclass
class _Progress:
    tile: Tile
    at_pass: int = 0
    at_row: int = 0
    features: list[Floats] = field(default_factory=list)


def tower_footprint(tower: Tower, model: Footprint, patches: int) -> tuple[Footprint, int]:
    """With the working memory for so many patches. Fewer bits than 8 would gain it nothing."""
    weights = model.weights if model.weights in FLOATING else "int8"
    kv = "float32" if weights == "float32" else "int16"
    calls = fuse(tower).all
    layout = tower.lay_out(partial(state_bytes, kv=kv))[0]
    widths = {sum(op.width for op in call.results) for call in calls}
    size = sum(stack.bytes for stack in all_stacks(calls, weights))
    own = replace(model, weights=weights, kv=kv, weight_bytes=size, adapter_bytes=0, layout=layout)
    return own, layout.capacity(blocks_for(patches)) + 4 * patches * sum(widths)


class NativeEncoder:
    """`stored` gives the matrices that an earlier start has packed, and `keep` takes new ones."""

    def __init__(
        self,
        tower: Tower,
        footprint: Footprint,
        patches: int,
        device: Any,
        stored: Callable[[], memoryview | None],
        keep: Callable[[memoryview], None],
    ) -> None:
        self._tower, self._footprint, self._device = tower, footprint, device
        self._most_patches, self._stored, self._keep = patches, stored, keep
        self._reader = PatchReader(tower)
        self._lowering: _TowerLowering | None = None
        self._loading: Iterator[None] | None = None
        self._progress: _Progress | None = None

    def advance(self, tile: Tile, seconds: float, rate: float) -> tuple[Floats | None, float]:
        began = time.perf_counter()
        if not (lowering := self._lowering):
            self._load_until(began + seconds)
            return None, rate
        progress, self._progress = self._progress, None  # so that a failure leaves none
        if not progress or progress.tile is not tile:
            progress = _Progress(tile)
        unit = self._tower.side**2
        patches, done = tile.tokens * unit, 0.0
        while progress.at_pass < len(lowering.passes):
            _, dense, pair = lowering.passes[progress.at_pass]
            row_work = dense + pair * patches
            fitting = (began + seconds - time.perf_counter()) / (rate * row_work)
            if done and fitting < _LEAST_BAND:
                break
            left = patches - progress.at_row
            rows = _band(left, max(fitting, _LEAST_BAND), self._footprint.threads, unit)
            self._run(lowering, progress, rows)
            done += rows * row_work
            rate = (time.perf_counter() - began) / done
        if progress.at_pass < len(lowering.passes):
            self._progress = progress
            return None, rate
        return np.concatenate(progress.features).reshape(tile.tokens, -1), rate

    def close(self) -> None:
        self._lowering = self._loading = self._progress = self._device = None

    def _run(self, lowering: "_TowerLowering", progress: _Progress, rows: int) -> None:
        """One band of one pass."""
        batch = self._batch(progress.tile, progress.at_row, rows, enters=progress.at_pass == 0)
        ops = lowering.ops_of(progress.at_pass)
        if (features := lowering.program.band(batch, *ops)[2]) is not None:
            progress.features.append(features)
        progress.at_row += rows
        if progress.at_row == progress.tile.tokens * self._tower.side**2:
            progress.at_pass, progress.at_row = progress.at_pass + 1, 0

    def _batch(self, tile: Tile, first: int, rows: int, enters: bool) -> Any:
        """To the kernels a tile is a sequence, all of whose rows see each other."""
        patches = tile.tokens * self._tower.side**2
        coordinates = self._reader.coordinates(tile, first, rows)
        values = self._reader.rows(tile, coordinates) if enters else np.empty((rows, 0), np.float32)
        batch = Batch(Shape(), coordinates=[(0, coordinates)])
        batch.features = [FeatureRows(0, values, 0, patches - 1)]
        batch.add(0, first, [0] * rows, 0, 0)
        if enters and not first:
            batch.edits = [x for block in range(blocks_for(patches)) for x in (0, 0, block, block)]
        return native_batch(batch)

    def _load_until(self, deadline: float) -> None:
        """Loading is paced too. If memory runs out, the next tile tries again."""
        loading, self._loading = self._loading or self._load(), None
        longest, before = 0.0, time.perf_counter()
        for _ in loading:
            now = time.perf_counter()
            longest, before = max(longest, now - before), now
            if now + 2 * longest > deadline:
                self._loading = loading
                return

    def _load(self) -> Iterator[None]:
        pool = ThreadPoolExecutor(1, "chairlift-tower")
        reading = pool.submit(self._stored)  # which may wait for the disk, or for another start
        pool.shutdown(wait=False)
        while not wait([reading], _GLANCE).done:
            yield
        stored, size = reading.result(), self._footprint.weight_bytes
        arena = native.Arena(size if stored is None else np.frombuffer(stored, np.uint8))
        lowering = self._lower(self._most_patches)
        stacks = all_stacks(lowering.calls.all, self._footprint.weights)
        matrices = {stack: stack.allocate(self._device, arena) for stack in stacks}
        if stored is None:
            yield from self._fit(matrices)
            self._keep(arena.contents.data)
        for call in lowering.calls.all:
            yield
            lowering.add(call, matrices)
        lowering.keep_buffers(self._most_patches)
        self._lowering = lowering

    def _fit(self, matrices: Mapping[Stack, Any]) -> Generator[None, None, None]:
        """As a model's matrices are fitted to a text, a tower's are to a drawn tile."""
        precision, tile = self._footprint.weights, _sample(self._tower)
        patches = tile.tokens * self._tower.side**2
        trial = self._lower(patches)
        trial.program.begin(self._batch(tile, 0, patches, enters=True))
        for call in trial.calls.all:
            for stack in stacks_of(call, precision):
                if stack.gain_rows:
                    yield
                    inputs = np.nan_to_num(trial.read(call), posinf=0, neginf=0)
                    matrices[stack].balance(gains_for(self._device, stack, [inputs]))
                yield
                stack.fill(matrices[stack])
            if precision not in FLOATING:
                yield
                trial.add(call, matrices)
                trial.program.catch_up()

    def _lower(self, patches: int) -> "_TowerLowering":
        lowering = _TowerLowering(self._tower, self._device, self._footprint, patches)
        open_slot(lowering.program, NewSequence(0, SamplingParams(), 0, [0] * patches, patches))
        return lowering


class _TowerLowering(Lowering):
    def __init__(self, tower: Tower, device: Any, footprint: Footprint, patches: int) -> None:
        super().__init__(tower, device, footprint, blocks_for(patches), patches)
        self.passes = [_Pass(0)]
        self._tower = tower
        self._kept: set[int] = set()  # buffers that hold a result from one pass to another

    def add(self, call: Call, matrices: Mapping[Stack, Any]) -> None:
        merged = any(call is each for each in self.calls.tail)
        if call is self.calls.tail[0]:
            self.recorded.append(None)
            self.program.merge_rows(self._tower.side**2)
        self.record(call, [matrices[stack] for stack in stacks_of(call, self._precision)])
        work = count_work([*call.parts] or [call.core])
        first_op, dense, pair = self.passes[-1]
        share = 1 / self._tower.side**2 if merged else 1
        self.passes[-1] = _Pass(first_op, dense + share * work.dense, pair + work.pair)

    def read(self, call: Call) -> Floats:
        """What its product is about to be given."""
        return self.program.read(self.input(call.inputs[0]))

    def keep_buffers(self, patches: int) -> None:
        for buffer in self._kept:
            self.program.keep(buffer, patches)

    def ops_of(self, index: int) -> tuple[int, int]:
        firsts = [*(each.first_op for each in self.passes), len(self.recorded)]
        return firsts[index], firsts[index + 1]

    def _record(self, call: Call, matrices: Any, out: int) -> None:
        if isinstance(call.core, Patches | Positions):
            self.program.features(None, column_of(call.core, self._tower), False, out)
        else:
            super()._record(call, matrices, out)

    def _attention(self, op: Attention, inputs: tuple[Input, ...], out: int) -> None:
        self.program.store_kv(*map(self.input, inputs[1:]), self._kv_layer(op))
        self.passes.append(_Pass(len(self.recorded)))
        self.recorded.insert(-1, None)
        self._kept |= self._buffers.live
        super()._attention(op, inputs[:1], out)


def _band(left: int, fitting: float, threads: int, unit: int) -> int:
    """Whole tokens, as many as there is time for, and no sliver at the end of a pass."""
    even = left / math.ceil(left / (_BAND * threads))
    return min(unit * max(min(math.ceil(even / unit), int(fitting // unit)), 1), left)


def _sample(tower: Tower) -> Tile:
    """Half a page of dark strokes, and half a photo: boxes of colour on a gradient, with grain."""
    cells = math.ceil(_SAMPLE_SIDE / tower.side)
    side, random = cells * tower.cell, np.random.RandomState(0)  # whose stream never changes
    y, x = np.ogrid[:side, :side]
    pixels = np.empty((side, side, 3), np.uint8)
    pixels[..., 0], pixels[..., 1], pixels[..., 2] = 40 + 180 * y // side, 220 * x // side, 140
    for left, top, width, height in random.randint(0, side, (60, 4)) // (1, 1, 5, 5):
        pixels[top : top + height, left : left + width] = random.randint(0, 230, 3)
    pixels[:, : side // 2] += random.randint(0, 24, (side, 1, 3)).astype(np.uint8)
    pixels[side // 2 :] = 250
    for left, top, upright in random.randint(0, (side, side // 2, 2), (2 * side, 3)):
        line = side // 2 + top // 24 * 24
        if upright:
            pixels[line : line + 14, left : left + 2] = 20
        else:
            pixels[line + top % 14 : line + top % 14 + 2, left : left + 8] = 20
    return Tile(pixels, cells, cells, b"")
