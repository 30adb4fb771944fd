"""How far the kernels stray from GGUF files' own values, as the reference backend reads them.

python benchmarks/gguf_quality.py TEXT_FILE FILE.gguf...
"""

import argparse
from pathlib import Path

from ggml_quality import interpreted
from tables import report

from chairlift.backends.reference.interpreter import Interpreter
from chairlift.bench.experiment import Row
from chairlift.bench.quality import WINDOW, compare, native_logits
from chairlift.config import EngineOptions
from chairlift.models.model import load_model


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
