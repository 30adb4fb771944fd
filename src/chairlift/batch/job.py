"""A job from start to end: check, resume, answer, write."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from chairlift.batch.inputs import BatchInput, Recipe, TableInput
from chairlift.batch.journal import Journal
from chairlift.batch.layouts import choose_layout, failure
from chairlift.batch.tasks import Runner, Task
from chairlift.errors import OptionError
from chairlift.files.text import TextFile
from chairlift.protocol.api import CHAT

_SHOWN_FAILURES = 10


@dataclass
class Tally:
    rows: int
    done: int
    failed: int
    resumed: int  # were done before this run
    prompt_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    first_failures: list[str] = field(default_factory=list)


def run_job(
    source: str,
    output: Path,
    recipe: Recipe,
    start: Callable[[int | None], Runner],
    watch: Callable[[Tally], None],
) -> Tally:
    """Whatever can be refused without the model is refused before `start` loads it.

    `start` is told the context length that a resumed job began with.
    """
    with TextFile(source) as file:
        tasks = TableInput(file, recipe) if recipe.prompt is not None else BatchInput(file, recipe)
        if not tasks.count:
            raise OptionError(f"{file.name} has no rows")
        layout = choose_layout(output, tasks.columns, tasks.separator, file.encoding != "utf_8")
        identity = {
            "input": file.sha256(),
            "prompt": recipe.prompt,
            "system prompt": recipe.system,
            "sampling": recipe.defaults,
            "seed": recipe.seed,
        }
        with closing(Journal(output, layout)) as journal:
            journal.check(identity)
            with closing(start(journal.recorded.get("max_model_len"))) as runner:
                if isinstance(tasks, TableInput):
                    _try_out(runner, Task(0, url=CHAT, body=tasks.body("Hi") | {"max_tokens": 0}))
                journal.open(identity | runner.identity)
                tally = Tally(tasks.count, journal.written, journal.failed, journal.written)
                watch(tally)
                began = time.perf_counter()
                for task, answer in runner.answer(t for t in tasks if not journal.has(t.line)):
                    error = failure(task, answer)
                    journal.add(task.line, layout.write(task, answer), failed=bool(error))
                    tally.done, tally.failed = journal.written, journal.failed
                    tally.seconds = time.perf_counter() - began
                    if answer and not error:
                        tally.prompt_tokens += answer.body["usage"]["prompt_tokens"]
                        tally.output_tokens += answer.body["usage"]["completion_tokens"]
                    elif error and len(tally.first_failures) < _SHOWN_FAILURES:
                        tally.first_failures.append(error)
                    watch(tally)
            journal.sort()
    return tally


def _try_out(runner: Runner, task: Task) -> None:
    """A bad setting should stop the job, not fail each of its rows."""
    for _, answer in runner.answer([task]):
        if answer and answer.status != 200:
            raise OptionError(answer.body["error"]["message"])
