"""Records fused calls as a native program, and gives their results buffers."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np

import chairlift._native as native
from chairlift.backends.base import Footprint
from chairlift.backends.fusion import Call, Input, fuse
from chairlift.backends.native.adapters import Adapted
from chairlift.backends.native.packing import Stack, read_finite, stacks_of
from chairlift.checkpoint.tensor import Tensor
from chairlift.graph.graph import Graph
from chairlift.graph.ops import (
    Attention,
    Clamp,
    Concat,
    Conv,
    DeltaRule,
    Embed,
    Experts,
    Logits,
    Lookup,
    Merge,
    Norm,
    Op,
    Route,
    Vector,
    WithFeatures,
)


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


def state_bytes(op: Op, kv: str) -> int:
    """An op's share of a block."""
    if isinstance(op, Conv):
        return native.conv_state_bytes(op.width, op.history + 1)
    if isinstance(op, DeltaRule):
        return native.delta_state_bytes(op.beta.width, op.key_dim, op.value_dim)
    assert isinstance(op, Attention)
    return op.kv_heads * native.head_block_bytes(op.head_dim, native.KvFormat[kv])


class Lowering:
    """A program that runs only `once` keeps one layer's state at a time."""

    def __init__(
        self,
        graph: Graph,
        device: Any,
        footprint: Footprint,
        blocks: int,
        context: int,
        once: bool = False,
    ) -> None:
        layout, places = graph.lay_out(partial(state_bytes, kv=footprint.kv), once)
        pools = [
            native.Pool(count, size, window or 0, recurrent)
            for count, (size, window, recurrent) in zip(
                layout.counts(blocks), layout.groups, strict=True
            )
        ]
        self.calls = fuse(graph)
        self.program = native.Program(device, graph.vocabulary, pools)
        self.recorded: list[Call | None] = []  # the call behind each of the program's ops
        self._graph = graph
        self._places = {op: native.Place(*place) for op, place in places.items()}
        self._precision = footprint.weights
        self._adapter_memory = device, native.Arena(footprint.adapter_bytes)
        self._kv = native.KvFormat[footprint.kv]
        self._context = context
        self._buffers = Buffers(self.program, self.calls.all)
        self._mapped = cache(lambda table: table.raw())
        self._rope = cache(self.program.rope)

    def record_all(self, matrices: Mapping[Stack, Any]) -> None:
        for call in self.calls.all:
            if call is self.calls.tail[0]:
                self._keep_output_rows()
            self.record(call, [matrices[stack] for stack in stacks_of(call, self._precision)])

    def record(self, call: Call, matrices: Sequence[Any]) -> None:
        self.recorded.append(call)
        if call.core is self._graph.output:
            self._record(call, matrices, -1)
        else:
            self._record(call, matrices, out := self._buffers.for_output(call))
            self._buffers.advance(call, out)

    def input(self, source: Input) -> Any:
        buffer, column = self._buffers.places[source.value]
        activation = native.Activation[source.activation]
        return native.Input(buffer, _norm(source.norm), column, source.value.width, activation)

    def gating(self, call: Call, gate_up: Any) -> tuple[Any, ...]:
        """The first half of a mixture of experts, as the kernels take it."""
        op = call.core
        assert isinstance(op, Experts)
        stacked = native.Stacked(gate_up, stacks_of(call, self._precision)[0].bias())
        x, routes = self.input(call.inputs[0]), self._buffers[op.routes]
        return x, routes, len(op.gate), stacked, native.Activation[call.activation]

    def _keep_output_rows(self) -> None:
        self.recorded.append(None)
        live = sorted(self._buffers.live)
        if pool := self._graph.pool:  # which leaves nothing for the op itself to do
            self.program.pool_rows(live, native.Pooling[pool.how], pool.second_part)
        else:
            self.program.keep_output_rows(live)

    def _record(self, call: Call, matrices: Sequence[Any], out: int) -> None:
        program, buffers = self.program, self._buffers
        stacks = stacks_of(call, self._precision)
        x, second, *_ = *map(self.input, call.inputs), None, None
        activation = native.Activation[call.activation]
        scale = _floats(call.scale)[0] if isinstance(call.scale, Tensor) else call.scale
        output = native.Output(out, buffers[call.base] if call.base else -1, scale)
        match op := call.core:
            case Embed():
                program.embed(*matrices, 0, op.scale, out)
            case Lookup(_, columns) if matrices:
                program.embed(*matrices, columns.start, op.scale, out, native.Index[op.by])
            case Lookup(table, columns):
                rows = self._mapped(table)[:, columns.start : columns.stop].view(np.uint8)
                source = native.Source[table.dtype]
                leads = columns.start == 0 and op.width < table.shape[1]
                program.lookup(source, rows, leads, op.scale, out, native.Index[op.by])
            case WithFeatures(_, part):
                program.features(x, part * op.width, part > 0, out)
            case Merge(_, side, mean):
                program.merge(x, side**2, mean, out)
            case Concat():
                program.concat(x, second, out)
            case Clamp(_, low, high):
                program.clamp(x, low.read().item(), high.read().item(), out)
            case Attention():
                self._attention(op, call.inputs, out)
            case Conv(_, taps, bias):
                program.convolution(
                    x, _floats(taps), _floats(bias), activation, self._places[op], out
                )
            case DeltaRule():
                self._delta_rule(op, call.inputs, out)
            case Route():
                extras = map(_floats, (op.bias, op.preference, op.scales))
                router = native.Router(
                    _floats(op.router), op.renormalise, op.rule == "sigmoid", *extras
                )
                program.route(x, router, out)
            case Experts():
                down = native.Stacked(matrices[1], stacks[1].bias())
                program.experts(*self.gating(call, matrices[0]), down, output)
            case Logits():
                program.logits(x, *matrices, op.scale, op.cap or 0.0)
            case Vector():
                program.vectors(x)
            case _ if call.parts:
                adapters = Adapted(call, self._graph.adapters, self._precision).pack(
                    stacks[0], *self._adapter_memory
                )
                program.linear(x, *matrices, stacks[0].bias(), activation, output, adapters)
            case _:
                program.elementwise(x, activation, second, output)

    def _attention(self, op: Attention, inputs: tuple[Input, ...], out: int) -> None:
        queries, *fresh = map(self.input, inputs)
        layer, sinks, biases = self._kv_layer(op), _floats(op.sinks), _floats(op.biases)
        self.program.attention(queries, fresh or None, layer, op.scale, sinks, out, biases)

    def _kv_layer(self, op: Attention) -> Any:
        angles = op.rope and op.rope.build(self._context)
        rope = self._rope(angles.frequencies, angles.amplitude, angles.axes) if angles else -1
        seen = op.causal, op.window or self._context, op.two_way
        return native.KvLayer(self._places[op], self._kv, op.kv_heads, op.head_dim, rope, *seen)

    def _delta_rule(self, op: DeltaRule, inputs: tuple[Input, ...], out: int) -> None:
        """Scaling a head to length 1 is an RMS norm with a constant gain."""
        (buffer, column), size = self._buffers.places[op.qkv], op.key_dim
        width = op.key_heads * size
        q, k = (
            native.Input(
                buffer, native.NormWeights([gain] * size, 1e-6 / size), column + first, width
            )
            for gain, first in [(1 / size, 0), (size**-0.5, width)]
        )
        v = native.Input(buffer, column=column + 2 * width, width=op.width)
        rates = list(map(math.exp, np.minimum(read_finite(op.log_rates), 80)))
        gates = *map(self.input, inputs[1:]), rates, _floats(op.decay_bias)
        self.program.delta_rule(q, k, v, *gates, op.tiled, self._places[op], out)


def _norm(norm: Norm | None) -> Any:
    if not norm:
        return native.NormWeights([], 0.0)
    gain = np.ones(norm.size, np.float32)
    if norm.gain:
        gain = read_finite(norm.gain) + np.float32(norm.gain_offset)
    return native.NormWeights(gain.tolist(), norm.epsilon, _floats(norm.bias))


def _floats(tensor: Tensor | None) -> list[float]:
    return read_finite(tensor).ravel().tolist() if tensor else []
