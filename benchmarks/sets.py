"""Extracts the names in 120 short texts as a `set[str]`, and as a `list[str]` for comparison.

    python benchmarks/sets.py ibm-granite/granite-3.1-1b-a400m-instruct

The texts are ten sentences with names drawn at random. Half of them mention a person twice.
"""

import argparse
import json
import random

import pydantic

from chairlift import LLM, SamplingParams

NAMES = "Sam Sara Steve Anna Alice Adam Amir Maria Mark Mei Priya Pedro Zoe Yusuf Élise José"
NAMES += " Tom Tina Kofi Kate Olga Omar Lena Liam Noor Nina Ben Bella Hiro Hana"
SENTENCES = [
    "{0} met {1} and {2} in Paris.",
    "{0} called {1}. Later {1} called {0} back.",
    "Yesterday {0}, {1} and {2} went hiking; {0} twisted an ankle.",
    "The report by {0} was reviewed by {1}.",
    "{0} said: '{1}, please ask {2} whether {3} is coming.'",
    "Nobody told {0} that the shop had closed.",
    "{0} and {1} beat {2} and {3} in the final, and {0} thanked {1}.",
    "Dear {0}, thanks for introducing me to {1}. Best, {2}",
    "{0} lent {1} a book, {1} lent it to {2}, and {2} gave it back to {0}.",
    "Present: {0}, {1}, {2}. Absent: {3}. {1} took the minutes.",
]
TASK = "Give the names of the people in this text as JSON.\n\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    rng, prompts, wanted = random.Random(0), [], []
    for sentence in SENTENCES * 12:
        names = rng.sample(NAMES.split(), 4)
        prompts.append([{"role": "user", "content": TASK + sentence.format(*names)}])
        wanted.append(sorted(name for i, name in enumerate(names) if f"{{{i}}}" in sentence))
    print("| Type | Temperature | Failed | Exactly the right names |\n|---|---|---|---|")
    with LLM(options.model, threads=options.threads) as llm:
        for kind in (set[str], list[str]):
            schema = pydantic.create_model("People", names=(kind, ...))
            for temperature in (0, 1):
                params = [
                    SamplingParams(
                        json_schema=schema, temperature=temperature, seed=seed, max_tokens=80
                    )
                    for seed in range(len(prompts))
                ]
                found = [
                    sorted(json.loads(result.text)["names"])
                    if result.finish_reason == "stop"
                    else None
                    for result in llm.chat(prompts, params)
                ]
                right = sum(each == names for each, names in zip(found, wanted, strict=True))
                print(f"| `{kind}` | {temperature} | {found.count(None)} | {right} |", flush=True)


if __name__ == "__main__":
    main()
