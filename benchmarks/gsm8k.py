"""How many of GSM8K's questions a model gets right at each precision, answering greedily.

    python benchmarks/gsm8k.py QUESTIONS.jsonl

An answer is the last number in the reply. `gained` and `lost` count the questions on which a
precision differs from the first, and `p` is the sign test's chance of so uneven a split.
"""

import argparse
import json
import math
import re
from pathlib import Path

from tables import report

from chairlift import LLM, SamplingParams

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def last_number(text: str) -> float | None:
    numbers = NUMBER.findall(text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def sign_test(gained: int, lost: int) -> float:
    tail = sum(math.comb(gained + lost, k) for k in range(min(gained, lost) + 1))
    return min(2 * tail / 2 ** (gained + lost), 1.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weights", default="bf16,auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--out", type=Path)
    flags = parser.parse_args()
    items = [json.loads(line) for line in flags.questions.read_text().splitlines()]
    rows, first = [], None
    for weights in flags.weights.split(","):
        with LLM(flags.model, weights=weights, threads=flags.threads, speculate="off") as llm:
            results = llm.chat(
                [item["question"] for item in items], SamplingParams(max_tokens=400, temperature=0)
            )
            row = {"weights": llm.stats.weights, "questions": len(items)}
        right = {
            index
            for index, (item, result) in enumerate(zip(items, results, strict=True))
            if last_number(result.text) == last_number(item["answer"])
        }
        row["right"] = len(right)
        if first is None:
            first = right
        else:
            gained, lost = len(right - first), len(first - right)
            row |= {"gained": gained, "lost": lost, "p": sign_test(gained, lost)}
        rows.append(row)
    report(rows, flags.out)


if __name__ == "__main__":
    main()
