"""A step as one native call, without the GIL."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift import machine
from chairlift.backends.base import Footprint
from chairlift.backends.fusion import Call, fuse
from chairlift.backends.native.adapters import Adapted
from chairlift.backends.native.lowering import Lowering, state_bytes
from chairlift.backends.native.packing import all_stacks, header_bytes, with_final_precisions
from chairlift.backends.native.precision import default_precision
from chairlift.backends.native.sample import fitting_bytes
from chairlift.backends.native.widening import beside_experts, spare_bytes
from chairlift.backends.swap import HostBackend
from chairlift.checkpoint.block_types import BLOCK_TYPES
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.graph.graph import Graph, SequenceBias
from chairlift.graph.ops import Embed, Experts, Lookup, Op, Route
from chairlift.graph.work import count_weights, usual_dtype
from chairlift.scheduling.batch import Batch, NewSequence, Outcome


class NativeBackend(HostBackend):
    @staticmethod
    def footprint(graph: Graph, options: EngineOptions) -> Footprint:
        supported = native.supported_isas()
        if options.isa not in ("auto", *supported):
            raise OptionError(f"this processor cannot run {options.isa}: use {supported[0]}")
        precision, (body, tail) = options.weights, fuse(graph)
        stored = usual_dtype(graph)
        if precision == "auto":
            precision = default_precision(graph)
        elif stored in BLOCK_TYPES and precision != "float32":
            raise OptionError(
                f"this model is mostly {stored} already, and runs with its own values: leave out "
                f"weights={precision}"
            )

        def packed(calls: list[Call], kind: type[Op] = Op) -> int:
            own = [call for call in calls if isinstance(call.core, kind)]
            routers = 4 * count_weights(call.core for call in own if isinstance(call.core, Route))
            stacks = all_stacks(own, precision)
            return routers + sum(stack.bytes for stack in stacks) + spare_bytes(stacks)

        def read_whole(calls: list[Call]) -> int:
            """A step reads only some experts, and only some rows of a table."""
            return packed(calls) - sum(packed(calls, kind) for kind in (Experts, Embed, Lookup))

        kv = options.kv_cache_dtype
        if kv == "auto":
            kv = "float32" if precision == "float32" else "int16"
        return Footprint(
            weights=precision,
            kv=kv,
            isa=supported[0] if options.isa == "auto" else options.isa,
            threads=options.threads or machine.usable_cores(),
            weight_bytes=packed(body + tail) + header_bytes(all_stacks(body + tail, precision)),
            head_bytes=read_whole(tail),
            layer_bytes=read_whole(body),
            expert_bytes=packed(body + tail, Experts),
            adapter_bytes=sum(
                Adapted(c, graph.adapters, precision).bytes for c in body + tail if c.parts
            ),
            fitting_bytes=fitting_bytes(body + tail, precision),
            layout=graph.lay_out(partial(state_bytes, kv=kv))[0],
        )

    def __init__(
        self,
        graph: Graph,
        footprint: Footprint,
        blocks: int,
        max_model_len: int,
        packed: memoryview | None = None,
        device: Any = None,
    ) -> None:
        self.device = device or native.Device(footprint.isa, footprint.threads)
        self._arena = arena = native.Arena(
            footprint.weight_bytes if packed is None else np.frombuffer(packed, np.uint8)
        )
        lowering = Lowering(graph, self.device, footprint, blocks, max_model_len)
        stacks = all_stacks(lowering.calls.all, footprint.weights)
        final = with_final_precisions(arena, stacks, beside_experts(stacks))
        lowering.record_all({stack: final[stack].pack(self.device, arena) for stack in final})
        self._program, self._recorded = lowering.program, lowering.recorded
        self._adapters: dict[str | None, int] = {a.name: i for i, a in enumerate(graph.adapters)}
        self._experts = sum(len(op.gate) for op in graph.each(Experts))
        self._sequence_bias = graph.sequence_bias
        self._width = graph.output.width
        self._unfinished = False
        layout = footprint.layout
        pools = [self._program.cache(i).reshape(n, -1) for i, n in enumerate(layout.counts(blocks))]
        super().__init__(pools, layout.swap_bytes)

    @property
    def packed(self) -> memoryview:
        """The matrices, from which another backend with this footprint can start."""
        return self._arena.contents.data

    def open(self, opening: NewSequence) -> None:
        adapter = self._adapters.get(opening.params.lora, -1)
        open_slot(self._program, opening, adapter, self._sequence_bias)

    def run(self, batch: Batch, seconds: float) -> Outcome | None:
        if self._unfinished:
            finished = self._program.resume(seconds)
        else:
            finished = self._program.step(native_batch(batch), seconds)
        self._unfinished = finished is None
        if self._unfinished:
            return None
        picks, touched, floats = finished
        share = touched / self._experts if self._experts else None
        vectors = () if floats is None else floats.reshape(-1, self._width)
        return Outcome(picks, 0.0, touched=share, vectors=vectors)

    def logits(self, batch: Batch) -> NDArray[np.float32]:
        """The raw logits of every row with output, for measuring quality."""
        for opening in batch.openings:
            self.open(opening)
        return self._program.step(native_batch(batch), keep_logits=True)[2].reshape(-1, self._width)

    def latest_calls(self) -> list[tuple[Call, float, int]]:
        """Each call of the latest step, with its seconds and the tasks that it was cut into."""
        measured = zip(self._recorded, self._program.seconds, self._program.tasks, strict=True)
        return [(call, seconds, tasks) for call, seconds, tasks in measured if call]

    def interrupt(self) -> None:
        self._program.interrupt()

    def close(self) -> None:
        super().close()
        self._program = self.device = self._arena = None


def open_slot(
    program: Any, opening: NewSequence, adapter: int = -1, sequence_bias: SequenceBias = ()
) -> None:
    slot, params, seed, tokens, prompt_length, boundary = opening
    sampling = native.Sampling(
        params.temperature or 0.0,
        params.top_p or 1.0,
        params.min_p or 0.0,
        params.top_k or 0,
        params.presence_penalty,
        params.frequency_penalty,
        params.repetition_penalty or 1.0,
        list(params.logit_bias.items()),
        prompt_length,
        -1 if params.logprobs is None else params.logprobs,
        params.prompt_logprobs or 0,
        sequence_bias,
    )
    program.open(slot, sampling, seed, tokens, adapter, boundary)


def native_batch(b: Batch) -> Any:
    chunks = b.lengths, b.starts, b.slots, b.scored, b.sampled
    return native.Batch(b.tokens, *chunks, b.edits, b.masks, b.features, b.coordinates)
