"""Compares int8 and int4 with llama.cpp's Q8_0 and Q4_0 schemes on the same tokens.

The schemes are applied to the NumPy interpreter as llama.cpp applies them: weights in groups of 32
with a float16 scale, activations as Q8_0, and the tied embedding as Q8_0 in both.

    python benchmarks/ggml_quality.py TEXT_FILE
"""

import argparse
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from tables import report

from chairlift.backends.reference.cache import Array, BatchingKvCache, KvCache
from chairlift.backends.reference.interpreter import Interpreter
from chairlift.bench.quality import WINDOW, Logits, compare, native_logits
from chairlift.checkpoint.tensor import Tensor
from chairlift.config import DEFAULT_MODEL, EngineOptions
from chairlift.graph.graph import Graph
from chairlift.graph.work import count_weights
from chairlift.models.model import Model, load_model


def through(x: Array, scale_of: Callable[[Array], Array], low: int, high: int) -> Array:
    groups = x.reshape(-1, 32)
    scale = scale_of(groups)
    levels = np.clip(np.floor(groups / np.where(scale == 0, 1, scale) + 0.5), low, high)
    return (levels * scale.astype(np.float16).astype(np.float32)).reshape(x.shape)


def q8_0(x: Array) -> Array:
    return through(x, lambda g: np.abs(g).max(1, keepdims=True) / 127, -127, 127)


def q4_0(x: Array) -> Array:
    return through(x, lambda g: np.take_along_axis(g, np.abs(g).argmax(1)[:, None], 1) / -8, -8, 7)


class GgmlInterpreter(Interpreter):
    def __init__(self, graph: Graph, scheme: Callable[[Array], Array]) -> None:
        super().__init__(graph, WINDOW)
        tables = (graph.ops[0].table, graph.output.table)

        @cache
        def read(tensor: Tensor) -> Array:
            if len(tensor.shape) == 1:
                return tensor.read()
            return (q8_0 if tensor in tables else scheme)(tensor.read())

        self._read = read

    def _project(self, x: Array, weight: Tensor) -> Array:
        return super()._project(q8_0(x), weight)


def interpreted(network: Interpreter) -> Logits:
    def logits(tokens: list[int]) -> Array:
        caches = [BatchingKvCache(1) for _ in range(network.layers)]
        for layer in caches:
            layer.add_request(KvCache(), 0)
        return network.logits(network.forward(np.array([tokens]), np.zeros(1), caches)[0])

    return logits


def ggml_logits(model: Model, scheme: Callable[[Array], Array], bits: float) -> tuple[Logits, int]:
    logits = interpreted(GgmlInterpreter(model.graph, scheme))
    embedding, *layers, head = model.graph.ops
    tables = count_weights([head] if head.table == embedding.table else [head, embedding])
    return logits, int((count_weights(layers) * bits + tables * 8.5) / 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    model, options = load_model(flags.model), EngineOptions()
    schemes = {name: native_logits(model, options, name) for name in ("bf16", "int8", "int4")}
    schemes["int8, int8 KV"] = native_logits(model, EngineOptions(kv_cache_dtype="int8"), "int8")
    schemes |= {"Q8_0": ggml_logits(model, q8_0, 8.5), "Q4_0": ggml_logits(model, q4_0, 4.5)}
    tokens = model.tokenizer.encode(flags.text.read_text())[: flags.tokens]
    report(compare(tokens, native_logits(model, options, "float32")[0], schemes), flags.out)


if __name__ == "__main__":
    main()
