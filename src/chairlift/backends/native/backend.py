"""A step as one native call, without the GIL."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import chairlift._native as native
from chairlift import machine
from chairlift.backends.base import Footprint, ModelBackend
from chairlift.backends.native.decoder import cache_shape, record
from chairlift.backends.native.packing import layer_stacks, table_stack
from chairlift.backends.noise import uniforms
from chairlift.config import EngineOptions
from chairlift.errors import OptionError
from chairlift.models.model import Model
from chairlift.scheduling.plan import Chunk, Pick


class NativeBackend(ModelBackend):
    @staticmethod
    def footprint(model: Model, options: EngineOptions) -> Footprint:
        supported = native.supported_isas()
        if options.isa not in ("auto", *supported):
            raise OptionError(f"this processor cannot run {options.isa}: use {supported[0]}")
        weights, precision = model.weights, options.weights
        if precision == "auto":  # float16 is held exactly only by float32
            precision = "bf16" if weights.layers[0].down.weight.dtype == "BF16" else "float32"
        depth = range(len(weights.layers))
        layers = sum(s.bytes for index in depth for s in layer_stacks(weights, index, precision))
        head = table_stack(weights.head, precision).bytes
        return Footprint(
            weights=precision,
            isa=supported[0] if options.isa == "auto" else options.isa,
            threads=options.threads or machine.usable_cores(),
            weight_bytes=layers + head * (1 if weights.head is weights.embedding else 2),
            head_bytes=head,
            layer_bytes=layers,
            block_bytes=cache_shape(model.spec, precision).block_bytes,
        )

    def __init__(self, model: Model, footprint: Footprint, blocks: int, max_model_len: int) -> None:
        super().__init__()
        self._program = record(model, footprint, blocks, max_model_len)
        self.memory = self._program.cache.reshape(blocks, -1)

    def run(self, chunks: list[Chunk]) -> list[list[Pick]]:
        return self._program.step([_segment(chunk) for chunk in chunks])

    def logits(self, chunks: list[Chunk]) -> NDArray[np.float32]:
        """The raw logits of every row with output, for measuring quality."""
        return self._program.logits([_segment(chunk) for chunk in chunks])

    def interrupt(self) -> None:
        self._program.interrupt()

    def close(self) -> None:
        super().close()
        self._program = None


def _segment(chunk: Chunk) -> Any:
    sequence, params = chunk.sequence, chunk.sequence.params
    repetition = params.repetition_penalty or 1.0
    sampling = native.Sampling(
        params.temperature or 0.0,
        params.top_p or 1.0,
        params.min_p or 0.0,
        params.top_k or 0,
        params.presence_penalty,
        params.frequency_penalty,
        repetition,
        list(params.logit_bias.items()),
        sequence.prompt_length,
        -1 if params.logprobs is None else params.logprobs,
        params.prompt_logprobs or 0,
    )
    penalised = params.presence_penalty or params.frequency_penalty or repetition != 1
    guide = sequence.guide if chunk.samples else None
    return native.Segment(
        chunk.tokens,
        chunk.start,
        sequence.table.blocks,
        sampling,
        chunk.targets,
        uniforms(chunk),
        sequence.tokens[: chunk.start] if penalised and chunk.samples else [],
        guide.masks(sequence.tokens, chunk.draft) if guide else [],
    )
