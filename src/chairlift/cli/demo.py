"""The first run: built-in prompts, the same under two policies, and what to try next."""

import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from chairlift.cli.output import table
from chairlift.config import default_model

SLOTS = 5
SAMPLING: dict[str, Any] = {"temperature": 0, "max_tokens": 400}  # far more than an answer needs

_REPORT = """\
Why did the lift open late, according to this report?

The north chairlift opened at half past eight, twenty minutes late, because ice had formed on the \
haul rope overnight and had to be knocked off at each of the eleven towers. By nine the queue \
reached the ticket office. The crew first tried to load in groups, holding the gate until six \
people who wanted to ride together had gathered, but many chairs left half empty and the queue \
kept growing. At ten the supervisor opened a lane for single riders, so that every spare seat was \
filled by whoever was next. Within half an hour the wait fell from twenty-five minutes to seven, \
although the rope was moving no faster than before.

Around noon a school party of ninety arrived with a great deal of equipment. Loading them all at \
once would have closed the lift to everyone else for a quarter of an hour, so the crew gave them \
every third chair. The party took somewhat longer to reach the top, and nobody else noticed a \
delay. In the afternoon the wind rose to forty kilometres an hour and the lift was slowed twice. \
One ski was dropped near tower four and returned to its owner. The lift closed at four, having \
carried 9,400 riders, the most of any day this season. The supervisor recommends keeping the lane \
for single riders open every day, and ordering a second de-icing pole before next winter."""

PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "What do bees make?",
    "Which planet is closest to the Sun?",
    "How do you say thank you in French?",
    _REPORT,
    "Who wrote Romeo and Juliet?",
    "Why is the sky blue?",
    "What is the capital of Italy?",
    "What is the largest ocean?",
    "Give two tips for a first day of skiing.",
    "What is the currency of Japan?",
    "What is frozen water called?",
    "Which is the highest mountain on Earth?",
    "What language is spoken in Brazil?",
]


def comparison(summaries: Mapping[str, Mapping[str, Any]], same: bool) -> str:
    rows = [
        {
            "batching": policy,
            "seconds": summary["seconds"],
            "steps": summary["steps"],
            "slots in use": f"{summary['slot_utilization']:.0%}",
            "median wait for a first token, s": summary["median_first_token"],
        }
        for policy, summary in summaries.items()
    ]
    return (
        f"\n{table(rows)}\n\nThe answers {'were the same' if same else 'differed'}. A static batch "
        "waits for its longest answer, while continuous batching refills a slot at once."
    )


def next_steps(model: str) -> str:
    """A model that was chosen is named again, or these would download the default one."""
    chosen = "" if model == default_model() else f" --model {shlex.quote(model)}"
    steps = {
        f"chat{chosen}": "talk to the model",
        f"serve{chosen}": "serve it, with a live page at http://127.0.0.1:8000",
        "simulate --lengths 2,1,2,4,1 --slots 2": "see the two policies step by step",
        "batch --help": "label or extract from a spreadsheet",
    }
    program, width = _program(), max(map(len, steps))
    lines = [f"  {program} {command:{width}}  # {purpose}" for command, purpose in steps.items()]
    return "\n".join(["\nTry next:", *lines])


def _program() -> str:
    """The words that reach this installation from the user's shell."""
    program, found = Path(sys.argv[0]), shutil.which("chairlift")
    if program.name != "chairlift":
        return f"{shlex.quote(sys.executable)} -m chairlift"
    if found and program.samefile(found):
        return "chairlift"
    with suppress(ValueError):
        program = program.relative_to(Path.cwd())
    return shlex.quote(str(program) if program.parent.parts else f"./{program}")
