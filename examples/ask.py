"""Answers a question from a folder of text files: index, retrieve, rerank, answer.

python examples/ask.py docs "Which instruction sets have run on real hardware?"
"""

import argparse
import textwrap
from pathlib import Path

import numpy as np

from chairlift import LLM, SamplingParams

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def passages(folder: Path) -> list[tuple[Path, str]]:
    files = sorted(path for path in folder.rglob("*") if path.suffix in (".md", ".txt"))
    return [
        (path, passage)
        for path in files
        for paragraph in path.read_text().split("\n\n")
        for passage in textwrap.wrap(paragraph, 500)
    ]


def ask(folder: Path, question: str, writer: str = WRITER) -> tuple[str, list[Path]]:
    if not (found := passages(folder)):
        raise SystemExit(f"{folder} has no text in .md or .txt files")
    with LLM(EMBEDDER) as embedder:
        index = embedder.embed([text for _, text in found], truncate=True)
        (query,) = embedder.embed([question])
    nearest = [found[row] for row in np.argsort(-index @ query)[:20]]

    with LLM(RERANKER) as reranker:
        ranking = reranker.rerank(question, [text for _, text in nearest], 3, truncate=True)
    best = [nearest[item.index] for item in ranking]

    notes = "\n\n".join(text for _, text in best)
    with LLM(writer) as llm:
        prompt = f"{notes}\n\nAnswer briefly from the text above. {question}"
        (result,) = llm.chat([prompt], SamplingParams(temperature=0, max_tokens=200))
    return result.text, list(dict.fromkeys(path for path, _ in best))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("question")
    answer, sources = ask(**vars(parser.parse_args()))
    print(answer, "From:", *sources, sep="\n")
