"""How a finished row is written, and how it is known again when a job resumes."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path

from chairlift.batch.inputs import as_text
from chairlift.batch.tasks import Answer, Task
from chairlift.errors import OptionError
from chairlift.files.json import to_json
from chairlift.files.table import plain
from chairlift.protocol.schemas import Object

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?")


def failure(task: Task, answer: Answer | None) -> str | None:
    if answer and answer.status == 200:
        return None
    return f"line {task.line}: {answer.body['error']['message'] if answer else task.problem}"


class Layout(ABC):
    header = b""
    quoted = False  # whether a row can go on past a newline

    @abstractmethod
    def write(self, task: Task, answer: Answer | None) -> bytes: ...

    @abstractmethod
    def read(self, row: bytes) -> tuple[int, bool]:
        """The row's line in the input, and whether it failed."""


class BatchLines(Layout):
    def write(self, task: Task, answer: Answer | None) -> bytes:
        response, error, message = None, None, failure(task, answer)
        if answer:
            body = (
                {"error": answer.body["error"] | {"message": message}} if message else answer.body
            )
            response = {
                "status_code": answer.status,
                "request_id": f"req_{task.line}",
                "body": body,
            }
        else:
            error = {"code": "invalid_row", "message": message, "line": task.line}
        row = {"id": f"batch_req_{task.line}", "custom_id": task.values.get("custom_id")}
        return (to_json(row | {"response": response, "error": error}) + "\n").encode()

    def read(self, row: bytes) -> tuple[int, bool]:
        found = json.loads(row)
        failed = found["error"] is not None or found["response"]["status_code"] != 200
        return int(found["id"].removeprefix("batch_req_")), failed


class Columns(Layout, ABC):
    """The input's columns, and ours after them under names that it does not use."""

    def __init__(self, columns: Sequence[str]) -> None:
        self._columns = columns
        taken = set(map(plain, columns))
        self._names = {}
        for ours in ("answer", "finish_reason", "error", "line", "reasoning"):
            name = ours
            while plain(name) in taken:
                name = f"model_{name}"
            self._names[ours] = name

    def _ours(self, task: Task, answer: Answer | None) -> Object:
        error = failure(task, answer)
        choice = answer.body["choices"][0] if answer and not error else {"message": {}}
        return {
            "answer": choice["message"].get("content"),
            "finish_reason": choice.get("finish_reason"),
            "error": error,
            "line": task.line,
        }


class JsonColumns(Columns):
    def write(self, task: Task, answer: Answer | None) -> bytes:
        ours = self._ours(task, answer)
        if (
            answer
            and not ours["error"]
            and "reasoning" in (message := answer.body["choices"][0]["message"])
        ):
            ours["reasoning"] = message["reasoning"]
        row = task.values | {self._names[key]: value for key, value in ours.items()}
        return (json.dumps(row) + "\n").encode()

    def read(self, row: bytes) -> tuple[int, bool]:
        found = json.loads(row)
        return int(found[self._names["line"]]), found[self._names["error"]] is not None


class CsvColumns(Columns):
    quoted = True

    def __init__(self, columns: Sequence[str], separator: str, marked: bool) -> None:
        super().__init__(columns)
        self._separator = separator
        names = [*columns, *list(self._names.values())[:4]]
        self.header = "\ufeff".encode() * marked + self._encode(names)

    def write(self, task: Task, answer: Answer | None) -> bytes:
        return self._encode(
            [*map(task.values.get, self._columns), *self._ours(task, answer).values()]
        )

    def read(self, row: bytes) -> tuple[int, bool]:
        cells = next(csv.reader(io.StringIO(row.decode(), newline=""), delimiter=self._separator))
        return int(cells[-1]), bool(cells[-2])

    def _encode(self, values: Iterable[object]) -> bytes:
        """Every cell is quoted, so no choice of separator can split a formula out of one."""
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self._separator, quoting=csv.QUOTE_ALL)
        writer.writerow(_escape_formula(as_text(value)) for value in values)
        return text.getvalue().encode(errors="backslashreplace")


def _escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def choose_layout(
    output: Path, columns: Sequence[str], separator: str | None, marked: bool
) -> Layout:
    """By the output's name. A CSV keeps the input's separator and its byte-order mark."""
    suffix = output.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".parquet", ".gz", ".zip"):
        raise OptionError(f"{suffix} files cannot be written: use .jsonl, .csv or .tsv")
    if suffix not in (".csv", ".tsv"):
        return JsonColumns(columns) if columns else BatchLines()
    if not columns:
        raise OptionError(f"OpenAI's batch results are JSON lines, so name {output} .jsonl")
    return CsvColumns(
        columns, "\t" if suffix == ".tsv" else ";" if separator == ";" else ",", marked
    )
