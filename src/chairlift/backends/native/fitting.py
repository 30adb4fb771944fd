"""Fits integer weights to what a model really computes.

A sample of text goes through the model. Each matrix is packed just before its product runs, when
its inputs are known, so the model is never in memory at any precision but its final one. Below a
byte, a shorter pass comes first, which finds the matrices to widen and holds one call's at a time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

import chairlift._native as native
from chairlift.backends.base import Footprint
from chairlift.backends.fusion import Call, Input, fuse
from chairlift.backends.native.backend import native_batch, open_slot
from chairlift.backends.native.balancing import Rows, even_gains, gains_for, squares_of
from chairlift.backends.native.lowering import Lowering, state_bytes
from chairlift.backends.native.packing import Stack, all_stacks, stacks_of, with_final_precisions
from chairlift.backends.native.precision import SUB_BYTE
from chairlift.backends.native.sample import LONGEST, SHORT, Sample
from chairlift.backends.native.widening import beside_experts, spare_bytes, widen
from chairlift.cache.layout import blocks_for
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Embed, Experts
from chairlift.scheduling.batch import trial_batch
from chairlift.scheduling.shape import Shape

Report = Callable[[float], None]  # is told the share that is done

_DAMPING = 1.0  # far more than is usual, since the sample is short
_SURVEY_SHARE = 0.1  # of the time, roughly
# The first branches add far more than the embedding holds, which overstates how much they matter.
_MOST_SHARE = 0.25


def fit(graph: Graph, footprint: Footprint, sample: Sample, report: Report) -> memoryview:
    """The packed matrices, for a backend with this footprint."""
    device = native.Device(footprint.isa, footprint.threads)
    arena = native.Arena(footprint.weight_bytes)
    stacks = all_stacks(fuse(graph).all, footprint.weights)
    widened, surveyed = beside_experts(stacks), 0.0
    if footprint.weights in SUB_BYTE:
        surveyed = _SURVEY_SHARE
        sensitivities = _sensitivities(
            _Pass(graph, footprint, sample[:SHORT], device), lambda done: report(surveyed * done)
        )
        widened = widen(sensitivities, spare_bytes(stacks))
    final = with_final_precisions(arena, stacks, widened)
    matrices = {stack: final[stack].allocate(device, arena) for stack in stacks}
    fitting = _Pass(graph, footprint, sample, device)
    for call in fitting.calls(lambda done: report(surveyed + (1 - surveyed) * done)):
        fitting.run(call, lambda stack: (final[stack], matrices[stack]))
    return arena.contents.data


def _sensitivities(survey: "_Pass", report: Report) -> dict[Stack, float]:
    """A matrix's errors count for as much as its branch adds to the residual stream."""

    def for_now(stack: Stack) -> tuple[Stack, Any]:
        exact = replace(stack, precision="int8") if stack.precision in SUB_BYTE else stack
        return exact, exact.allocate(survey.device, native.Arena(exact.bytes))

    found: dict[Stack, float] = {}
    branch: list[Stack] = []
    for call in survey.calls(report):
        before = survey.read(Input(call.base)) if call.base else None
        survey.run(call, for_now)
        if call.parts or isinstance(call.core, Experts):
            branch += stacks_of(call, survey.precision)
        if before is not None and branch:
            after = survey.read(Input(call.results[0]))
            added, whole = (squares_of(survey.device, rows.T) for rows in (after - before, after))
            share = min(math.fsum((added / (whole + 1e-60)).tolist()) / len(added), _MOST_SHARE)
            # What comes before the branch's last matrix feeds a gate or a softmax as well.
            found |= dict.fromkeys(branch, 2 * share) | {branch[-1]: share}
            branch = []
    return found


class _Pass:
    """The sample on its way through the model."""

    def __init__(self, graph: Graph, footprint: Footprint, sample: Sample, device: Any) -> None:
        self.precision, self.device = footprint.weights, device
        # Options must not change the weights.
        graph, footprint = graph.with_adapters(()), replace(footprint, kv="int16")
        layout = graph.lay_out(partial(state_bytes, kv=footprint.kv), once=True)[0]
        for_state = math.ceil(layout.state_bytes / layout.block_bytes)
        blocks = sum(blocks_for(len(text)) + for_state for text in sample)
        self._lowering = Lowering(graph, device, footprint, blocks, LONGEST, once=True)
        self._calls, program = self._lowering.calls.all, self._lowering.program
        batch = trial_batch(Shape(), [(text, 0) for text in sample], layout, blocks)
        for opening in batch.openings:
            open_slot(program, opening)
        program.begin(native_batch(batch))

    def calls(self, report: Report) -> Iterator[Call]:
        sizes = [sum(s.count for s in stacks_of(call, self.precision)) for call in self._calls]
        total = sum(sizes)
        for call, done in zip(self._calls, accumulate(sizes), strict=True):
            yield call
            report(done / total)

    def read(self, source: Input) -> Rows:
        return _finite(self._lowering.program.read(self._lowering.input(source)))

    def run(self, call: Call, place: Callable[[Stack], tuple[Stack, Any]]) -> None:
        matrices: list[Any] = []
        for stack, matrix in map(place, stacks_of(call, self.precision)):
            carried = None
            if stack.gain_rows and isinstance(call.core, Embed):
                # A tied table is packed twice: the sample needs it now, and the head's inputs,
                # which decide its final gains, are known only at the end.
                matrix.balance(even_gains(self.device, stack))
            elif stack.gain_rows:
                inputs = self._gated(call, *matrices) if matrices else [self.read(call.inputs[0])]
                matrix.balance(gains_for(self.device, stack, inputs))
                if stack.precision in SUB_BYTE and stack.gain_rows == 1:
                    carried = native.Feedback(matrix, inputs[0], _DAMPING)
            stack.fill(matrix, carried)
            matrices.append(matrix)
        if call is not self._calls[-1]:
            self._lowering.record(call, matrices)
            self._lowering.program.catch_up()

    def _gated(self, call: Call, gate_up: Any) -> list[Rows]:
        assert isinstance(call.core, Experts)
        inner = len(call.core.gate[0])
        each = self._lowering.program.read_gated(*self._lowering.gating(call, gate_up))
        return [_finite(rows[:, :inner]) for rows in each]


def _finite(rows: Rows) -> Rows:
    return rows if np.isfinite(rows).all() else np.nan_to_num(rows, posinf=0, neginf=0)
