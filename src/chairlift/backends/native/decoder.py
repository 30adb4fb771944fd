"""The decoder, recorded as native operations. reference/decoder.py is its readable twin."""

from functools import cache
from typing import Any

import chairlift._native as native
from chairlift.backends.base import Footprint
from chairlift.backends.native.packing import Stack, layer_stacks, table_stack
from chairlift.models.model import Model
from chairlift.models.rope import Rope
from chairlift.models.spec import DecoderSpec
from chairlift.models.weights import Vector


def cache_shape(spec: DecoderSpec, precision: str) -> Any:
    heads = (spec.heads, spec.kv_heads, spec.head_dim)
    return native.Shape(len(spec.layers), *heads, spec.epsilon, precision != "float32")


def record(model: Model, footprint: Footprint, blocks: int, max_model_len: int) -> Any:
    spec, weights, precision = model.spec, model.weights, footprint.weights
    device = native.Device(footprint.isa, footprint.threads)
    arena = native.Arena(footprint.weight_bytes)
    program = native.Program(device, cache_shape(spec, precision), blocks)

    residual, branch = program.buffer(spec.hidden), program.buffer(spec.hidden)
    qkv = program.buffer((spec.heads + 2 * spec.kv_heads) * spec.head_dim)
    attended = program.buffer(spec.heads * spec.head_dim)
    gated = program.buffer(spec.intermediate)

    def linear(stack: Stack, source: int, out: int, then: str, norm: Vector | None = None) -> None:
        matrix = stack.pack(device, arena)
        op = native.Linear(matrix, _listed(norm), stack.bias, native.Epilogue[then])
        program.linear(op, source, out)

    def add_to_residual(stack: Stack, source: int, output_norm: Vector | None) -> None:
        if output_norm is None:
            linear(stack, source, residual, "add")
        else:
            linear(stack, source, branch, "store")
            program.add_normalised(_listed(output_norm), branch, residual)

    @cache
    def rope_id(rope: Rope) -> int:
        return program.rope(list(rope.frequencies), rope.amplitude)

    table = table_stack(weights.embedding, precision).pack(device, arena)
    program.embed(table, spec.embedding_scale, residual)
    for index, (kind, layer) in enumerate(zip(spec.layers, weights.layers, strict=True)):
        to_qkv, attention_out, gate_and_up, down = layer_stacks(weights, index, precision)
        linear(to_qkv, residual, qkv, "store", layer.attention_norm)
        attention = native.Attention(
            rope=rope_id(kind.rope.build(max_model_len)) if kind.rope else -1,
            query_gain=_listed(layer.query_norm),
            key_gain=_listed(layer.key_norm),
            window=kind.window or 0,
            scale=spec.attention_scale,
        )
        program.attention(attention, qkv, attended)
        if layer is weights.layers[-1]:
            program.keep_output_rows([residual, attended])
        add_to_residual(attention_out, attended, layer.attention_out_norm)
        linear(gate_and_up, residual, gated, spec.activation, layer.mlp_norm)
        add_to_residual(down, gated, layer.mlp_out_norm)
    if weights.head is not weights.embedding:
        table = table_stack(weights.head, precision).pack(device, arena)
    program.head(native.Linear(table, _listed(weights.norm), [], native.Epilogue.store), residual)
    return program


def _listed(vector: Vector | None) -> list[float]:
    return [] if vector is None else vector.tolist()
