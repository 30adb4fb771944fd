"""Each precision's KL divergence from float32 and its size, beside llama.cpp's files of the model.

    python benchmarks/quality.py TEXT_FILE --model MODEL FILE.gguf...

chairlift runs the files, with their own values. Only one form of the model is in memory at a time.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from tables import report

from chairlift.bench.experiment import Row
from chairlift.bench.quality import compare, exact_logits, native_logits
from chairlift.config import DEFAULT_MODEL, EngineOptions
from chairlift.models.model import load_model
from chairlift.simulate.plots import figure


def measure(flags: argparse.Namespace) -> Iterator[Row]:
    model, options = load_model(flags.model), EngineOptions(threads=flags.threads)
    tokens = model.tokenizer.encode(flags.text.read_text())[: flags.tokens]
    with exact_logits(model, options, tokens) as exact:
        for weights in flags.weights.split(","):
            began = time.perf_counter()
            scheme = native_logits(model, options, weights)
            facts = {"engine": "chairlift", "fit_s": time.perf_counter() - began}
            yield compare(tokens, exact, {weights: scheme})[0] | facts
            del scheme
        for path in flags.files:
            scheme = native_logits(load_model(path), options, "auto")[0], path.stat().st_size
            yield compare(tokens, exact, {path.stem: scheme})[0] | {"engine": "llama.cpp"}
            del scheme


def draw(title: str, rows: list[Row], path: Path) -> None:
    made, (panel,) = figure(1, 1, 3.6, 3.4)
    for engine, colour, offset in [("llama.cpp", "#8c959f", 1), ("chairlift", "#1f6feb", -1)]:
        points = [row for row in rows if row["engine"] == engine and row["weights"] != "bf16"]
        sizes, divergences = ([row[key] for row in points] for key in ("megabytes", "kl"))
        panel.plot(sizes, divergences, "o-", color=colour, label=engine)
        for row, *place in zip(points, sizes, divergences, strict=True):
            side = "left" if offset > 0 else "right"
            panel.annotate(
                row["weights"], place, (5 * offset, 5 * offset - 3), textcoords="offset points",
                color=colour, fontsize=8, ha=side,
            )  # fmt: skip
    panel.set(title=title, xlabel="MB", yscale="log", xmargin=0.17, ymargin=0.1)
    ticks = [0.001, 0.003, 0.01, 0.03, 0.1]
    panel.set_yticks(ticks, map(str, ticks))
    panel.minorticks_off()
    panel.set_ylabel("KL divergence from float32")
    panel.legend(frameon=False, loc="lower left")
    made.savefig(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--weights", default="int8,int7,int6,int5,int4")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path)
    given = parser.parse_intermixed_args()
    report(list(measure(given)), given.out)
