"""Tasks from OpenAI's Batch JSONL, or from a table and a prompt."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

from chairlift.batch.recipe import Recipe
from chairlift.batch.tasks import Task, Work
from chairlift.batch.template import Template
from chairlift.errors import OptionError, brief
from chairlift.files.readers import Opened, open_table
from chairlift.files.source import Source
from chairlift.files.table import Row, Table, plain
from chairlift.files.text import TextFile

MAX_COLUMNS = 16384


class BatchInput:
    columns: Sequence[str] = ()

    def __init__(self, source: Source, recipe: Recipe, encoding: str | None) -> None:
        self._recipe = recipe
        wanted = "--prompt, as in --prompt 'Classify: {text}', unless it is OpenAI's Batch JSONL"
        if source.kind:
            raise OptionError(f"{source.name} needs {wanted}")
        self.table = Opened(Table(TextFile(source, encoding), lambda names: False, wanted))
        self.count, shaped, models = 0, False, set[Any]()
        for row in self.table.rows:
            self.count += 1
            if isinstance(body := row.values.get("body"), dict) and len(models) < 100:
                shaped = True
                models.add(str(body.get("model") or recipe.names[0]))
        if not shaped:
            raise OptionError(f"{source.name} needs {wanted}")
        if models.isdisjoint(recipe.names):
            raise OptionError(
                f"the rows ask for the model {brief(min(models))}: pass it as --model, or as "
                f"--served-model-name to let {recipe.names[0]} answer for it"
            )

    def tasks(self, work: Work) -> Iterator[Task]:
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
            task.request = row.values.get("url"), self._recipe.complete(body, ordinal)
        return task


class TableInput:
    def __init__(
        self, source: Source, prompt: str, encoding: str | None, sheet: str | None
    ) -> None:
        self.template = Template(prompt)
        needed = set(map(plain, self.template.columns))
        wanted = f"a column for each of {', '.join(self.template.columns)}"
        self.table = open_table(source, needed.issubset, wanted, encoding, sheet)
        self.count, columns = 0, dict.fromkeys(self.table.rows.columns)
        for row in self.table.rows:
            self.count += 1
            columns.update(dict.fromkeys(row.values))
            if len(columns) > MAX_COLUMNS:
                raise OptionError(f"{source.name} has more than {MAX_COLUMNS:,} columns")
        self.columns = list(columns)
        if not needed.issubset(map(plain, columns)):
            raise OptionError(f"{source.name} needs {wanted}, but has {brief(', '.join(columns))}")

    def tasks(self, work: Work) -> Iterator[Task]:
        for ordinal, row in enumerate(self.table.rows):
            task = Task(row.line, row.values, problem=row.problem)
            try:
                if not row.problem:
                    task.request = work.request(self.template.fill(row.values), ordinal)
            except ValueError as error:
                task.problem = str(error)
            yield task
