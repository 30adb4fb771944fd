"""A job from start to end: check, resume, answer, write."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from chairlift.batch.accuracy import Accuracy, accuracy, labels_in
from chairlift.batch.extraction import Extraction
from chairlift.batch.fields import Fields
from chairlift.batch.folder import Folder, FolderInput
from chairlift.batch.inputs import BatchInput, TableInput
from chairlift.batch.journal import Journal
from chairlift.batch.labelling import Labelling
from chairlift.batch.labels import LabelFlags
from chairlift.batch.layouts import Layout, Written, failure
from chairlift.batch.manifest import CONVERTS, Manifest
from chairlift.batch.output import Output
from chairlift.batch.reading import Reader
from chairlift.batch.requests import Embedding, Generation, Requests
from chairlift.batch.spec import JobSpec
from chairlift.batch.tasks import METHOD, Answer, Runner, Task, Work
from chairlift.errors import OptionError, brief
from chairlift.files.readers import check_unambiguous
from chairlift.files.source import Source
from chairlift.files.table import Reading, Row, columns_like
from chairlift.files.text import checked_encoding
from chairlift.labelling.defaults import default_models
from chairlift.labelling.method import VERSION
from chairlift.labelling.problem import Problem
from chairlift.labelling.sample import sample_of, sampled_positions
from chairlift.protocol.schemas import Object

log = logging.getLogger("chairlift")

_SCORING, _MODELS = "way of scoring labels", "choice of models"  # keys in a manifest
_SHOWN_FAILURES = 10
# A retry may change these.
_REMEDIES = ("max_tokens", "max_model_len", "--truncate", "--multiline", "--dates")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How a job's files are read and written, and which rows this run does."""

    encoding: str | None = None
    sheet: str | None = None
    multiline: bool = False
    escape: bool = True
    limit: int | None = None
    retry_failed: bool = False
    overwrite: bool = False
    truth: str | None = None  # the column that the labels are compared with


@dataclass
class JobStats:
    rows: int
    done: int
    failed: int
    resumed: int  # were done before this run
    left: int = 0  # are beyond the limit
    first_prompt: str | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0.0  # of the whole command
    row_seconds: float = 0.0  # without its start and its end
    escaped: int = 0  # cells, in this run
    first_failures: list[str] = field(default_factory=list)
    labels: dict[str, int] | None = None
    method: Object | None = None  # of labelling
    accuracy: Accuracy | None = None

    def seconds_for(self, rows: int) -> float:
        """At this run's pace."""
        return rows * self.row_seconds / max(self.done - self.resumed, 1)


def run_job(
    path: str,
    name: Path,
    spec: JobSpec,
    start: Callable[[Mapping[str, Any], Sequence[str]], Runner],
    watch: Callable[[JobStats], object],
    how: RunOptions = RunOptions(),
    labels: LabelFlags = LabelFlags(),
) -> JobStats:
    """Whatever can be refused without the model is refused before `start` loads it.

    `start` is told what a resumed job has recorded, and any models that have been picked.
    """
    with ExitStack() as stack:
        output = Output(name, how.escape)
        source = stack.enter_context(_open(path, output))
        manifest = stack.enter_context(closing(Manifest(output.path, output.rows, how.overwrite)))
        reader = Reader(Reading(how.encoding, how.sheet, how.multiline), manifest.recorded)
        given = _read(source, spec, how, reader)
        spec, work, chosen = _choose_work(spec, given, labels, reader)
        if how.encoding and source.kind and not spec.problem:
            raise OptionError(f"--encoding is for text files, and {source.name} is {source.kind}")
        layout = output.layout(given, work.columns, reader.former)
        may_change = _REMEDIES if how.retry_failed else ()
        identity = _files_identity(source, given, how, reader.former) | spec.identity | chosen
        manifest.check(identity, may_change)
        if not how.overwrite:
            output.check_unchanged(manifest)

        with closing(start(manifest.recorded, chosen.get(_MODELS) or ())) as runner:
            requests = (task.request for task in given.tasks(work, how.limit, done=()))
            first_prompt = runner.begin(work, next(filter(None, requests), None))
            manifest.check(runner.identity, may_change)
            if how.overwrite:
                output.discard()
            manifest.begin(identity | runner.identity)
            journal = stack.enter_context(closing(Journal(output.rows, layout, how.retry_failed)))
            done, rows = journal.written, given.count
            if how.limit:
                first = islice(given.table.rows, how.limit)
                rows = done + sum(row.line not in journal for row in first)
            stats = JobStats(rows, done, journal.failed, done, given.count - rows, first_prompt)
            stats.method = runner.identity.get(METHOD)
            for reason in stats.method["reasons"] if stats.method else ():
                log.info("%s", reason)
            _answer(given.tasks(work, how.limit, journal), runner, journal, layout, stats, watch)

        harmed = output.finish(given.table.rows, journal, layout, manifest)
        stats.failed += len(harmed)
        stats.first_failures = [*stats.first_failures, *harmed.values()][:_SHOWN_FAILURES]
        stats.escaped = layout.escaped

        def answered() -> Iterator[tuple[Row, Written]]:
            return (pair for pair in journal.beside(given.table.rows) if pair[0].line not in harmed)

        if problem := spec.problem:
            answers = (labels_in(written, problem.multi_label) for _, written in answered())
            counts = Counter(label for answer in answers for label in answer)
            stats.labels = {label: counts[label] for label in problem.labels}
            if how.truth:
                stats.accuracy = accuracy(
                    answered(), how.truth, problem.labels, problem.multi_label
                )
        output.verify(journal)
    return stats


def _open(path: str, output: Output) -> AbstractContextManager[Source | Folder]:
    if Path(path).is_dir():
        return Folder(path, output.files)
    return Source(path, snapshot=output.path.parent)


def _files_identity(
    source: Source | Folder, given: BatchInput | TableInput, how: RunOptions, former: bool
) -> Object:
    """A job of version 1 or 2 recorded an encoding only if its user had stated one."""
    stated = how.encoding and checked_encoding(how.encoding)
    return {
        "input": source.sha256(),
        "encoding": stated if former else given.table.encoding,
        "sheet": given.table.sheet,
        "--multiline": how.multiline or None,
        "escaping": how.escape,
    }


def _read(
    source: Source | Folder, spec: JobSpec, how: RunOptions, reader: Reader
) -> BatchInput | TableInput:
    if isinstance(source, Folder):
        if spec.prompt is None:
            raise OptionError(f"{source.name} needs --prompt, as in --prompt '{{image}}'")
        given: TableInput = FolderInput(source, spec.prompt, reader.given)
    elif spec.prompt is None:
        return BatchInput(source, spec, reader.of_input(source))
    else:
        given = TableInput(source, spec.prompt, reader.of_input(source))
    if not given.count:
        raise OptionError(f"{source.name} has no rows")
    if not how.truth:
        return given
    if not (truth := columns_like(how.truth, given.columns)):
        columns = brief(", ".join(given.columns))
        raise OptionError(f"{source.name} has no column {brief(how.truth)}, only {columns}")
    check_unambiguous(source.name, given.table.rows, [how.truth])
    if any(truth[0] in columns_like(name, given.columns) for name in given.template.columns):
        raise OptionError(f"--prompt shows the model {brief(how.truth)}, which is the --truth")
    return given


def _choose_work(
    spec: JobSpec, given: BatchInput | TableInput, flags: LabelFlags, reader: Reader
) -> tuple[JobSpec, Work, Object]:
    """Returns the spec as the job's files and version complete it, the work, and any choices
    that the job has to record.
    """
    if isinstance(given, BatchInput):
        return spec, Requests(spec), {}
    if spec.embeds:
        return spec, Embedding(spec), {}
    if problem := flags.read(given.template, reader):
        problem = replace(problem, system=spec.system, lora=spec.defaults.get("model"))
        work, chosen = _labelling(problem, spec.picks_models, given, reader.recorded)
        return replace(spec, problem=problem, thinking=None), work, chosen  # labels never think
    schema = spec.defaults.get("response_format", {}).get("json_schema", {}).get("schema")
    if schema is not None and spec.thinking is None and not reader.former:
        spec = replace(spec, thinking=False)
    if reader.former:
        spec = replace(spec, system=spec.former_system or spec.system)
    fields = Fields(None if reader.version == 1 else schema)  # which had no such columns
    if spec.extracts:
        extraction = Extraction(spec, fields, given.prompts_at(sampled_positions(given.count)))
        if extraction.converts:
            return spec, extraction, {CONVERTS: True}
    return spec, Generation(spec, fields), {}


def _labelling(
    problem: Problem, picks_models: bool, given: TableInput, recorded: Object
) -> tuple[Labelling, Object]:
    """A job that resumes keeps its models and its method, whatever would be chosen today."""
    version = 1 if recorded.get(_SCORING) == 1 else VERSION
    sample = sample_of(given.prompts_at(sampled_positions(given.count)))
    models = None
    if picks_models:
        models = recorded.get(_MODELS) if recorded else default_models(problem, sample)
    work = Labelling(problem, sample, version, recorded.get(METHOD))
    return work, {_SCORING: version, _MODELS: models}


def _answer(
    tasks: Iterable[Task],
    runner: Runner,
    journal: Journal,
    layout: Layout,
    stats: JobStats,
    watch: Callable[[JobStats], object],
) -> None:
    def write(task: Task, answer: Answer) -> None:
        try:
            row = layout.write(task, answer)
        except Exception as cause:  # which may lie in the answer, or in the row's cells
            answer = Answer.failed(cause)
            row = layout.write(Task(task.line, layout.salvaged(task.values)), answer)
        error = failure(task, answer)
        journal.add(task.line, row, failed=bool(error))
        stats.done, stats.failed = journal.written, journal.failed
        stats.row_seconds = time.perf_counter() - began
        stats.prompt_tokens += answer.prompt_tokens
        stats.output_tokens += answer.output_tokens
        if error and len(stats.first_failures) < _SHOWN_FAILURES:
            stats.first_failures.append(error)
        watch(stats)

    def sendable() -> Iterator[Task]:
        for task in tasks:
            if task.problem:
                write(task, Answer({}, task.problem))
            else:
                yield task

    watch(stats)
    began = time.perf_counter()
    for task, answer in runner.answer(sendable()):
        write(task, answer)
