"""Tasks from OpenAI's Batch JSONL, or from a table and a prompt."""

import hashlib
import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from chairlift.batch.tasks import Task
from chairlift.errors import OptionError, brief
from chairlift.files.table import Row, Table, plain
from chairlift.files.text import TextFile
from chairlift.protocol.api import CHAT
from chairlift.protocol.schemas import Object, with_defaults

MAX_COLUMNS = 16384

# Any other braces, such as those of an example in JSON, are only text.
_FIELD = re.compile(r"\{(\{[^{}\"':\n]+\})\}|\{([^{}\"':\n]*\w[^{}\"':\n]*)\}")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How rows become requests."""

    prompt: str | None = None
    system: str | None = None
    defaults: Object = field(default_factory=dict)  # for the fields that a row does not set
    seed: int = 0
    names: Sequence[str] = ()  # by which a row may ask for the model

    def complete(self, body: Object, ordinal: int) -> Object:
        """The seed depends on the job and the row alone, so resuming changes no answer."""
        body = with_defaults(body, self.defaults)
        content = json.dumps([self.seed, ordinal, body], sort_keys=True).encode()
        return {"seed": int.from_bytes(hashlib.sha256(content).digest()[:7])} | body


class BatchInput:
    columns: Sequence[str] = ()
    separator = None

    def __init__(self, file: TextFile, recipe: Recipe) -> None:
        self._recipe = recipe
        wanted = "--prompt, as in --prompt 'Classify: {text}', unless it is OpenAI's Batch JSONL"
        self._table = Table(file, lambda names: False, wanted)
        self.count, shaped, models = 0, False, set[Any]()
        for row in self._table:
            self.count += 1
            if isinstance(body := row.values.get("body"), dict) and len(models) < 100:
                shaped = True
                models.add(str(body.get("model") or recipe.names[0]))
        if not shaped:
            raise OptionError(f"{file.name} needs {wanted}")
        if models.isdisjoint(recipe.names):
            raise OptionError(
                f"the rows ask for the model {brief(min(models))}: pass it as --model, or as "
                f"--served-model-name to let {recipe.names[0]} answer for it"
            )

    def __iter__(self) -> Iterator[Task]:
        with closing(sqlite3.connect("")) as seen:  # on disk, so memory stays flat
            seen.execute("PRAGMA cache_size = -1024")
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for ordinal, row in enumerate(self._table):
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
            task.url, task.body = row.values.get("url"), self._recipe.complete(body, ordinal)
        return task


class TableInput:
    def __init__(self, file: TextFile, recipe: Recipe) -> None:
        self._recipe = recipe
        self._fields = [name for _, name in _FIELD.findall(recipe.prompt or "") if name]
        if not self._fields:
            raise OptionError("--prompt must name a column in braces, as in 'Classify: {text}'")
        needed = set(map(plain, self._fields))
        wanted = f"a column for each of {', '.join(self._fields)}"
        self._table = Table(file, needed.issubset, wanted)
        self.separator, self.count = self._table.separator, 0
        columns = dict.fromkeys(self._table.columns)
        for row in self._table:
            self.count += 1
            columns.update(dict.fromkeys(row.values))
            if len(columns) > MAX_COLUMNS:
                raise OptionError(f"{file.name} has more than {MAX_COLUMNS:,} columns")
        self.columns = list(columns)
        if not needed.issubset(map(plain, columns)):
            raise OptionError(f"{file.name} needs {wanted}, but has {brief(', '.join(columns))}")

    def __iter__(self) -> Iterator[Task]:
        for ordinal, row in enumerate(self._table):
            task = Task(row.line, row.values, CHAT, problem=row.problem)
            try:
                task.body = None if row.problem else self.body(self._fill(row.values), ordinal)
            except ValueError as error:
                task.problem = str(error)
            yield task

    def body(self, text: str, ordinal: int = 0) -> Object:
        system = [{"role": "system", "content": self._recipe.system}] if self._recipe.system else []
        return self._recipe.complete(
            {"messages": [*system, {"role": "user", "content": text}]}, ordinal
        )

    def _fill(self, values: Object) -> str:
        cells = {name: _cell(values, name) for name in self._fields}
        if not any(cells.values()):
            raise ValueError(f"it has nothing in {' or '.join(cells)}")
        return _FIELD.sub(lambda found: found[1] or cells[found[2]], self._recipe.prompt or "")


def _cell(values: Object, name: str) -> str:
    keys = [name] if name in values else [key for key in values if plain(key) == plain(name)]
    if len(keys) != 1:
        raise ValueError(f"it has {'several columns like' if keys else 'no'} {name}")
    value = values[keys[0]]
    return value.strip() if isinstance(value, str) else as_text(value)


def as_text(value: Any) -> str:
    if isinstance(value, str) or value is None:
        return value or ""
    return json.dumps(value, ensure_ascii=False)
