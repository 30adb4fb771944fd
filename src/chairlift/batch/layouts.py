"""How a finished row is written, and how it is known again when a job resumes."""

import codecs
import csv
import io
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from chairlift.batch.fields import PREFIX
from chairlift.batch.tasks import Answer, Task
from chairlift.files.formulas import is_formula
from chairlift.files.json import to_json
from chairlift.files.table import plain
from chairlift.files.text import MAX_LINE
from chairlift.files.values import as_json, as_text, read_numeral
from chairlift.protocol.schemas import Object


class Written(NamedTuple):
    line: int  # in the input
    failed: bool
    cells: Object  # those that the job added


def failure(task: Task, answer: Answer) -> str | None:
    return answer.error and f"line {task.line}: {answer.error}"


class Layout(ABC):
    header = b""
    escaped = 0  # cells, in this run
    quoted = False  # whether a row can go on past a newline

    @abstractmethod
    def write(self, task: Task, answer: Answer) -> bytes: ...

    @abstractmethod
    def read(self, row: bytes) -> Written: ...

    def salvaged(self, values: Object) -> Object:
        """Those of a row's cells that can be written, if the row as a whole cannot."""
        kept = {}
        for name, value in values.items():
            with suppress(Exception):
                self.write(Task(1, {name: value}), Answer({}))
                kept[name] = value
        return kept


class BatchLines(Layout):
    def write(self, task: Task, answer: Answer) -> bytes:
        response, error, message = None, None, failure(task, answer)
        if status := answer.cells.get("status_code"):
            body = answer.cells["body"]
            body = body if status == 200 else {"error": body["error"] | {"message": message}}
            response = {"status_code": status, "request_id": f"req_{task.line}", "body": body}
        if message and status in (None, 200):
            code = "incomplete_answer" if status else "invalid_row"
            error = {"code": code, "message": message, "line": task.line}
        row = {"id": f"batch_req_{task.line}", "custom_id": task.values.get("custom_id")}
        return (to_json(row | {"response": response, "error": error}) + "\n").encode()

    def read(self, row: bytes) -> Written:
        found = json.loads(row)
        failed = found["error"] is not None or found["response"]["status_code"] != 200
        return Written(int(found["id"].removeprefix("batch_req_")), failed, {})


class Columns(Layout, ABC):
    """The input's columns, and those `added` after them under names that it does not use."""

    def __init__(self, columns: Sequence[str], added: Sequence[str]) -> None:
        self._columns, self._added = columns, [*added, "error", "line"]
        self._names = {}
        theirs, ours = set(map(plain, columns)), set()
        for key in sorted([*self._added, "reasoning"], key=lambda key: key.startswith(PREFIX)):
            name = key.removeprefix(PREFIX)
            while plain(name) in theirs or name.casefold() in ours:
                name = f"model_{name}"
            self._names[key] = name
            ours.add(name.casefold())
        self.names = [*columns, *(self._names[key] for key in self._added)]

    def named(self, cells: Object) -> Object:
        return {self._names[key]: value for key, value in cells.items()}

    def _cells(self, task: Task, answer: Answer) -> Object:
        cells = answer.cells | {"error": failure(task, answer), "line": task.line}
        return {key: cells.get(key) for key in self._added}


class JsonColumns(Columns):
    def write(self, task: Task, answer: Answer) -> bytes:
        cells = self._cells(task, answer)
        cells |= {"reasoning": answer.cells["reasoning"]} if "reasoning" in answer.cells else {}
        return (as_json(self._kept(task) | self.named(cells)) + "\n").encode()

    def read(self, row: bytes) -> Written:
        found = json.loads(row, parse_float=read_numeral)
        cells = {key: found[self._names[key]] for key in self._added}
        return Written(int(cells["line"]), cells["error"] is not None, cells)

    def _kept(self, task: Task) -> Object:
        return task.values


class AddedColumns(JsonColumns):
    """For a format that cannot be appended to. It is made at the end, from these and the input."""

    def _kept(self, task: Task) -> Object:
        return {}


class CsvColumns(Columns):
    quoted = True

    def __init__(
        self,
        columns: Sequence[str],
        added: Sequence[str],
        separator: str = ",",
        marked: bool = False,
        needs_escape: Callable[[str], bool] = is_formula,
    ) -> None:
        super().__init__(columns, added)
        csv.field_size_limit(max(csv.field_size_limit(), 8 * MAX_LINE))
        self._separator, self._needs_escape = separator, needs_escape
        self.header = (codecs.BOM_UTF8 if marked else b"") + self._encode(self.names)

    def write(self, task: Task, answer: Answer) -> bytes:
        return self._encode(
            [*map(task.values.get, self._columns), *self._cells(task, answer).values()]
        )

    def read(self, row: bytes) -> Written:
        try:
            (texts,) = csv.reader(io.StringIO(row.decode(), newline=""), delimiter=self._separator)
        except csv.Error as error:
            raise ValueError(error) from None
        texts = [*map(self._unescaped, texts[len(self._columns) :])]
        cells = dict(zip(self._added, texts, strict=True))
        return Written(int(cells["line"]), bool(cells["error"]), cells)

    def _encode(self, values: Iterable[object]) -> bytes:
        """Every cell is quoted, so no choice of separator can split a formula out of one."""
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._separator, quoting=csv.QUOTE_ALL)
        writer.writerow(map(self._escaped, values))
        return text.getvalue().encode(errors="backslashreplace")

    def _escaped(self, value: object) -> str:
        text = as_text(value)
        if isinstance(value, float) or not self._needs_escape(text):
            return text
        self.escaped += 1
        return f"'{text}"

    def _unescaped(self, text: str) -> str:
        return text[1:] if text.startswith("'") and self._needs_escape(text[1:]) else text
