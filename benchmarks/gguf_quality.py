"""How far the kernels stray from GGUF files' own values, as the reference backend reads them.

python benchmarks/gguf_quality.py TEXT_FILE FILE.gguf...
"""

import argparse
from pathlib import Path

import numpy as np
from tables import report

from chairlift.backends.reference.cache import Array, BatchingKvCache, KvCache
from chairlift.backends.reference.interpreter import Interpreter
from chairlift.bench.experiment import Row
from chairlift.bench.quality import WINDOW, Logits, compare, native_logits
from chairlift.config import EngineOptions
from chairlift.models.model import load_model


def interpreted(network: Interpreter) -> Logits:
    def logits(tokens: list[int]) -> Array:
        caches = [BatchingKvCache(1) for _ in range(network.layers)]
        for layer in caches:
            layer.add_request(KvCache(), 0)
        return network.logits(network.forward(np.array([tokens]), np.zeros(1), caches)[0])

    return logits


def measure(path: Path, text: str, tokens: int) -> Row:
    model = load_model(path)
    truth = interpreted(Interpreter(model.graph, WINDOW))
    own = {path.stem: native_logits(model, EngineOptions(), "auto")}
    (row,) = compare(model.tokenizer.encode(text)[:tokens], truth, own)
    return {"model": path.parent.name, "file_megabytes": path.stat().st_size / 1e6} | row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    report([measure(path, flags.text.read_text(), flags.tokens) for path in flags.files], flags.out)
