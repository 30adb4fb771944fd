"""Records fused calls as a native program, and gives their results buffers."""

from collections import defaultdict
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

import chairlift._native as native
from chairlift.backends.base import Footprint
from chairlift.backends.native.fusion import Call, Input
from chairlift.backends.native.packing import bias_of, stacks_of
from chairlift.graph.ops import Attention, Embed, Experts, Logits, Op, Route


class Buffers:
    """Where each result lies. A buffer is used again once its last reader has run."""

    def __init__(self, program: Any, calls: list[Call]) -> None:
        self.places: dict[Op, tuple[int, int]] = {}  # a buffer, and a column in it
        self._program = program
        self._last_reader = {op: call for call in calls for op in call.reads}
        self._widths: dict[int, int] = {}
        self._free: dict[int, list[int]] = defaultdict(list)  # by width

    def __getitem__(self, op: Op) -> int:
        return self.places[op][0]

    @property
    def live(self) -> set[int]:
        return {buffer for buffer, _ in self.places.values()}

    def for_output(self, call: Call) -> int:
        if call.base and self._last_reader[call.base] is call:
            return self[call.base]
        width = sum(op.width for op in call.results)
        buffer = self._free[width].pop() if self._free[width] else self._program.buffer(width)
        self._widths[buffer] = width
        return buffer

    def advance(self, call: Call, out: int) -> None:
        ended = {self.places.pop(op)[0] for op in set(call.reads) if self._last_reader[op] is call}
        columns = accumulate((op.width for op in call.results), initial=0)
        self.places |= {
            op: (out, column) for op, column in zip(call.results, columns, strict=False)
        }
        for buffer in sorted(ended - self.live):
            self._free[self._widths[buffer]].append(buffer)


class Lowering:
    def __init__(
        self, calls: list[Call], device: Any, footprint: Footprint, blocks: int, context: int
    ) -> None:
        arena = native.Arena(footprint.weight_bytes)
        self.program = native.Program(device, calls[-1].core.width, footprint.block_bytes, blocks)
        self.recorded: list[Any] = []  # the call behind each of the program's ops, or None
        self._precision = footprint.weights
        self._kv = native.KvFormat[footprint.kv]
        self._context = context
        self._buffers = buffers = Buffers(self.program, calls)
        self._matrix = cache(lambda stack: stack.pack(device, arena))  # a tied table is one matrix
        self._rope = cache(self.program.rope)

        *body, head = calls
        last_writer = [call for call in body if isinstance(call.core, Attention)][-1]
        for call in body:
            self._record(call, out := buffers.for_output(call))
            buffers.advance(call, out)
            if call is last_writer:
                self.program.keep_output_rows(sorted(buffers.live))
                self.recorded.append(None)
        self._record(head, -1)

    def _record(self, call: Call, out: int) -> None:
        program, buffers = self.program, self._buffers
        self.recorded.append(call)
        matrices = [self._matrix(stack) for stack in stacks_of(call, self._precision)]
        source = call.inputs and native.Input(buffers[call.inputs[0].value], _norm(call.inputs[0]))
        second = buffers[call.inputs[1].value] if len(call.inputs) > 1 else -1
        activation = native.Activation[call.activation]
        output = native.Output(out, buffers[call.base] if call.base else -1, call.scale)
        match call.core:
            case Embed(scale=scale):
                program.embed(*matrices, scale, out)
            case Attention() as op:
                self._attention(op, call.inputs, out)
            case Route(router=router, renormalise=renormalise):
                program.route(source, router.read().ravel().tolist(), renormalise, out)
            case Experts(gate=gate):
                gate_up, down = matrices
                program.experts(source, second, len(gate), gate_up, activation, down, output)
            case Logits(scale=scale):
                program.logits(source, *matrices, scale)
            case _ if call.parts:
                program.linear(source, *matrices, bias_of(call), activation, output)
            case _:
                program.elementwise(source, activation, second, output)

    def _attention(self, op: Attention, inputs: tuple[Input, ...], out: int) -> None:
        heads = [
            native.Heads(*self._buffers.places[x.value], x.value.width // op.head_dim, _norm(x))
            for x in inputs
        ]
        angles = op.rope and op.rope.build(self._context)
        rope = self._rope(angles.frequencies, angles.amplitude) if angles else -1
        self.program.attention(*heads, op.head_dim, rope, op.scale, op.window or 0, self._kv, out)


def _norm(source: Input) -> Any:
    if not (norm := source.norm):
        return native.RmsNorm([], 0.0)
    return native.RmsNorm((norm.gain.read() + np.float32(norm.gain_offset)).tolist(), norm.epsilon)
