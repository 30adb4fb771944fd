"""What a trial finds, and the running of many at once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from chairlift.engine.rounds import Rounds, run_each
from chairlift.errors import ChairliftError, ContextError
from chairlift.llm.llm import LLM

# "wrong" is the model's doing, and "fault" the engine's.
Verdict = Literal["ok", "wrong", "fault", "skipped"]


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    reason: str = ""
    asked: str = ""
    raw: str = ""  # all that the model wrote, with its special tokens


Report = Callable[[Finding], None]
Trial = tuple[str, Rounds[None]]  # with the check that an error of its requests counts against


def run_trials(llm: LLM, trials: Iterable[Trial], report: Report) -> None:
    """All at once, so that each is load for the others."""
    outcomes: Iterator[tuple[str, ChairliftError | None]]
    outcomes = run_each(llm.engine, trials, window=2 * llm.loaded.options.slots)
    for check, error in outcomes:
        if error:
            too_short = isinstance(error, ContextError)
            report(Finding(check, "skipped" if too_short else "fault", str(error)))
