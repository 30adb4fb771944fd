"""A job from start to end: check, resume, answer, write."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from chairlift.batch.accuracy import Accuracy, accuracy
from chairlift.batch.fields import Fields
from chairlift.batch.inputs import BatchInput, TableInput
from chairlift.batch.journal import Journal
from chairlift.batch.labelling import Labelling
from chairlift.batch.layouts import Layout, failure
from chairlift.batch.manifest import Manifest
from chairlift.batch.output import Output
from chairlift.batch.recipe import Recipe
from chairlift.batch.requests import Embedding, Generation, Requests
from chairlift.batch.tasks import Answer, Runner, Task, Work
from chairlift.errors import OptionError, brief
from chairlift.files.source import Source
from chairlift.files.table import plain
from chairlift.files.text import checked_encoding

_SHOWN_FAILURES = 10
_LENGTHS = ("max_tokens", "max_model_len", "--truncate")  # a retry may change what rows fail on


@dataclass(frozen=True, kw_only=True)
class Handling:
    """How a job's files are read and written, and which rows this run does."""

    encoding: str | None = None
    sheet: str | None = None
    escape: bool = True
    limit: int | None = None
    retry_failed: bool = False
    overwrite: bool = False
    truth: str | None = None  # the column that the labels are compared with


@dataclass
class Tally:
    rows: int
    done: int
    failed: int
    resumed: int  # were done before this run
    left: int = 0  # are beyond the limit
    first_prompt: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0
    first_failures: list[str] = field(default_factory=list)
    labels: dict[str, int] | None = None
    accuracy: Accuracy | None = None

    def seconds_for(self, rows: int) -> float:
        """At this run's pace."""
        return rows * self.seconds / max(self.done - self.resumed, 1)


def run_job(
    path: str,
    name: Path,
    recipe: Recipe,
    start: Callable[[int | None], Runner],
    watch: Callable[[Tally], object],
    how: Handling = Handling(),
) -> Tally:
    """Whatever can be refused without the model is refused before `start` loads it.

    `start` is told the context length that a resumed job began with.
    """
    with ExitStack() as stack:
        source = stack.enter_context(Source(path, snapshot=name.parent))
        given = _read(source, recipe, how)
        output = Output(name, given, how.escape)
        manifest = stack.enter_context(closing(Manifest(output.path, output.rows, how.overwrite)))
        work = _choose_work(recipe, manifest.recorded.get("version"))
        layout, may_change = output.layout(work.columns), _LENGTHS * how.retry_failed
        identity = {"input": source.sha256()} | recipe.identity
        identity |= {
            "encoding": how.encoding and checked_encoding(how.encoding),
            "sheet": given.table.sheet,
            "escaping": how.escape,
        }
        manifest.check(identity, may_change)
        if not how.overwrite:
            output.check_unchanged(manifest)

        def tasks() -> Iterator[Task]:
            return islice(given.tasks(work), how.limit)

        with closing(start(manifest.recorded.get("max_model_len"))) as runner:
            first_prompt = runner.begin(work, next((t.request for t in tasks() if t.request), None))
            manifest.check(runner.identity, may_change)
            if how.overwrite:
                output.discard()
            manifest.begin(identity | runner.identity)
            journal = stack.enter_context(closing(Journal(output.rows, layout, how.retry_failed)))
            done, rows = journal.written, given.count
            if how.limit:
                rows = done + sum(not journal.has(task.line) for task in tasks())
            tally = Tally(rows, done, journal.failed, done, given.count - rows, first_prompt)
            _answer(tasks(), runner, journal, layout, tally, watch)

        output.finish(journal, layout, manifest)
        if recipe.labels:
            counts = Counter(w.cells["answer"] for _, w in journal.beside(given.table.rows))
            tally.labels = {label: counts[label] for label in recipe.labels}
        if how.truth:
            tally.accuracy = accuracy(journal.beside(given.table.rows), how.truth, recipe.labels)
    return tally


def _read(source: Source, recipe: Recipe, how: Handling) -> BatchInput | TableInput:
    if recipe.prompt is None:
        return BatchInput(source, recipe, how.encoding)
    given = TableInput(source, recipe.prompt, how.encoding, how.sheet)
    if not given.count:
        raise OptionError(f"{source.name} has no rows")
    if how.truth and plain(how.truth) not in map(plain, given.columns):
        columns = brief(", ".join(given.columns))
        raise OptionError(f"{source.name} has no column {brief(how.truth)}, only {columns}")
    if how.truth and plain(how.truth) in map(plain, given.template.columns):
        raise OptionError(f"--prompt shows the model {brief(how.truth)}, which is the --truth")
    return given


def _choose_work(recipe: Recipe, version: int | None) -> Work:
    if recipe.prompt is None:
        return Requests(recipe)
    if recipe.embeds:
        return Embedding(recipe)
    if recipe.labels:
        return Labelling(recipe)
    schema = recipe.defaults.get("response_format", {}).get("json_schema", {}).get("schema")
    return Generation(recipe, Fields(None if version == 1 else schema))  # which had no such columns


def _answer(
    tasks: Iterable[Task],
    runner: Runner,
    journal: Journal,
    layout: Layout,
    tally: Tally,
    watch: Callable[[Tally], object],
) -> None:
    def write(task: Task, answer: Answer) -> None:
        error = failure(task, answer)
        journal.add(task.line, layout.write(task, answer), failed=bool(error))
        tally.done, tally.failed = journal.written, journal.failed
        tally.seconds = time.perf_counter() - began
        tally.prompt_tokens += answer.prompt_tokens
        tally.output_tokens += answer.output_tokens
        if error and len(tally.first_failures) < _SHOWN_FAILURES:
            tally.first_failures.append(error)
        watch(tally)

    def sendable() -> Iterator[Task]:
        for task in (task for task in tasks if not journal.has(task.line)):
            if task.problem:
                write(task, Answer({}, task.problem))
            else:
                yield task

    watch(tally)
    began = time.perf_counter()
    for task, answer in runner.answer(sendable()):
        write(task, answer)
