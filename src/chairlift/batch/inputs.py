"""Tasks from OpenAI's Batch JSONL, or from a table and a prompt."""

import json
import sqlite3
from collections.abc import Collection, Container, Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from chairlift.batch.spec import JobSpec
from chairlift.batch.tasks import Task, Work, cause_of
from chairlift.batch.template import Template
from chairlift.errors import OptionError, brief
from chairlift.files.readers import Opened, check_unambiguous, open_table
from chairlift.files.source import Source
from chairlift.files.table import Reading, Row, Table
from chairlift.files.text import TextFile

MAX_COLUMNS = 16384


class BatchInput:
    columns: Sequence[str] = ()

    def __init__(self, source: Source, spec: JobSpec, reading: Reading) -> None:
        self._spec = spec
        wanted = "--prompt, as in --prompt 'Classify: {text}', unless it is OpenAI's Batch JSONL"
        if source.kind:
            raise OptionError(f"{source.name} needs {wanted}")
        file = TextFile(source, reading.encoding)
        rows = Table(file, lambda names: False, wanted, reading=reading)
        self.table = Opened(rows, encoding=file.encoding)
        self.count, shaped, models = 0, False, set[Any]()
        for row in self.table.rows:
            self.count += 1
            if isinstance(body := row.values.get("body"), dict) and len(models) < 100:
                shaped = True
                models.add(str(body.get("model") or spec.names[0]))
        if not shaped:
            raise OptionError(f"{source.name} needs {wanted}")
        if models.isdisjoint(spec.names):
            raise OptionError(
                f"the rows ask for the model {brief(min(models))}: pass it as --model, or as "
                f"--served-model-name to let {spec.names[0]} answer for it"
            )

    def tasks(self, work: Work, limit: int | None, done: Container[int]) -> Iterator[Task]:
        """A line that is `done` is still read, since a later one may repeat its custom_id."""
        return (task for task in islice(self._all_tasks(), limit) if task.line not in done)

    def _all_tasks(self) -> Iterator[Task]:
        with closing(sqlite3.connect("")) as seen:  # on disk, so memory stays flat
            seen.execute("PRAGMA cache_size = -1024")
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for ordinal, row in enumerate(self.table.rows):
                name = row.values.get("custom_id")
                if row.problem or type(name) not in (str, int) or name == "":
                    yield Task(row.line, problem=row.problem or "it has no custom_id")
                    continue
                key = json.dumps(name)
                if first := seen.execute("SELECT line FROM ids WHERE id = ?", [key]).fetchone():
                    yield Task(row.line, problem=f"custom_id {brief(name)} repeats line {first[0]}")
                    continue
                seen.execute("INSERT INTO ids VALUES (?, ?)", [key, row.line])
                yield self._task(row, ordinal)

    def _task(self, row: Row, ordinal: int) -> Task:
        task, body = Task(row.line, {"custom_id": row.values["custom_id"]}), row.values.get("body")
        if str(row.values.get("method") or "POST").upper() != "POST":
            task.problem = "its method must be POST"
        elif not isinstance(body, dict) or body.get("stream"):
            task.problem = "its body must be a JSON object that does not ask for a stream"
        else:
            try:
                task.request = row.values.get("url"), self._spec.complete(body, ordinal)
            except Exception as error:
                task.problem = cause_of(error)
        return task


class TableInput:
    def __init__(self, source: Source, prompt: str, reading: Reading) -> None:
        self.template = template = Template(prompt)
        self.table = open_table(source, template.is_header, template.wanted, reading)
        self.count, columns = 0, dict.fromkeys(self.table.rows.columns)
        for row in self.table.rows:
            self.count += 1
            columns.update(dict.fromkeys(row.values))
            if len(columns) > MAX_COLUMNS:
                raise OptionError(f"{source.name} has more than {MAX_COLUMNS:,} columns")
        self.columns = list(columns)
        template.bind(source.name, self.columns, strict=not reading.former)
        check_unambiguous(source.name, self.table.rows, template.columns)

    def tasks(self, work: Work, limit: int | None, done: Container[int]) -> Iterator[Task]:
        """For the first `limit` rows, apart from those whose lines are `done`."""
        for ordinal, row in enumerate(islice(self.table.rows, limit)):
            if row.line in done:
                continue
            if row.problem:
                yield Task(row.line, row.values, problem=row.problem)
                continue
            try:
                task = self._task(row, ordinal, work)
            except Exception as error:
                task = Task(row.line, row.values, problem=cause_of(error))
            yield task

    def prompts_at(self, ordinals: Collection[int]) -> Iterator[str]:
        for ordinal, row in enumerate(self.table.rows):
            if ordinal in ordinals and not row.problem:
                with suppress(Exception):  # which its task will report
                    yield self._prompt(row)

    def _task(self, row: Row, ordinal: int, work: Work) -> Task:
        return Task(row.line, row.values, work.request(self._prompt(row), ordinal))

    def _prompt(self, row: Row) -> str:
        return self.template.fill(row)
