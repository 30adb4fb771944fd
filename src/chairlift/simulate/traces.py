"""Reads Azure's, Mooncake's and BurstGPT's traces, plain tables, and schedule records."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from chairlift.engine.record import read_record
from chairlift.errors import OptionError, brief
from chairlift.files.cells import Readings, parse_time, whole_number
from chairlift.files.table import Row, Table, plain
from chairlift.files.text import TextFile
from chairlift.scheduling.client import ANYONE, WEIGHTS, Client
from chairlift.simulate.workload import Arrival, Workload

log = logging.getLogger("chairlift")

T = TypeVar("T")

MAX_LENGTH = 2**24

_RECORDED = "policy", "slots", "prefill_budget", "max_gap_ms"
_UNCLEAR = {
    "date": "it is not clear whether the day or the month comes first: write dates as 2024-02-01",
    "number": "it is not clear which mark is the decimal one: write numbers as 1200.5",
}
_MILLISECONDS = ("arrivalms", "timestampms", "timems")
_NAMES = {
    "arrival": (
        "arrival",
        "arrivals",
        "arrivaltime",
        "timestamp",
        "timestamps",
        "time",
        *_MILLISECONDS,
    ),
    "input": (
        "input",
        "inputlength",
        "inputtokens",
        "contexttokens",
        "requesttokens",
        "prompttokens",
    ),
    "output": (
        "output",
        "outputlength",
        "outputtokens",
        "generatedtokens",
        "responsetokens",
        "completiontokens",
    ),
}


def read_trace(path: Path, seed: int = 0) -> Workload:
    with TextFile(path) as file:
        first = next((line for line in file.lines() if line.strip()), "")
        if '"chairlift-record"' in first:
            header = next(entries := read_record(file))
            recorded = {name: header[name] for name in _RECORDED if header.get(name)}
            requests = list(_from_record(entries))
        else:
            recorded, requests = {}, list(_from_table(file))
    if empty := sum(request.output == 0 for request in requests):
        log.warning("%s: %d requests made no output and are left out", path, empty)
    requests = sorted((r for r in requests if r.output), key=lambda request: request.time)
    if not requests:
        raise OptionError(f"{path} has no requests")
    origin = requests[0].time
    requests = [r._replace(time=round(r.time - origin, 6)) for r in requests]
    return Workload(path.name, requests, seed, recorded=recorded)


def _from_record(entries: Iterator[dict[str, Any]]) -> Iterator[Arrival]:
    ended = sorted((e for e in entries if "request" in e), key=lambda e: e["request"])
    for e in ended:
        client = Client(e.get("client", ANYONE.name), e.get("weight", ANYONE.weight))
        yield Arrival(e["arrival"], e["input"], e["output"], priority=e["priority"], client=client)


def _from_table(file: TextFile) -> Iterator[Arrival]:
    def is_header(names: set[str]) -> bool:
        return all(names.intersection(known) for known in _NAMES.values())

    table = Table(file, is_header, "columns for arrival, input and output")
    used = {*chain(*_NAMES.values()), "hashids", "client", "weight"}
    for name, count in Counter(map(plain, table.names)).items():
        if count > 1 and name in used:
            raise OptionError(f"{file.name} has two columns named {brief(name)}: rename one")
    rows = [_Reader(file.name, row, table.separator not in (",", None)).read() for row in table]
    for line, when, _ in rows:
        if when.form != (usual := rows[0][1].form):
            raise OptionError(
                f"{file.name}, line {line}, the arrival column: a {when.form} after a {usual}"
            )
    # 01/02 and 1.200 can each be read in two ways. That matters only if the traces then differ.
    readings = []
    for times in [when.european for _, when, _ in rows], [when.american for _, when, _ in rows]:
        known = [time for time in times if time is not None]
        if known and len(known) == len(times):
            readings.append([round(time - known[0], 6) for time in known])
    if rows and (not readings or readings[0] != readings[-1]):
        line, when, _ = next(row for row in rows if row[1].european != row[1].american)
        raise OptionError(f"{file.name}, line {line}, the arrival column: {_UNCLEAR[when.form]}")
    for index, (_, _, request) in enumerate(rows):
        yield request._replace(time=readings[0][index])


def _weight(value: Any) -> float:
    text, (least, most) = "" if value is None else str(value).strip(), WEIGHTS
    # Three digits after a comma could be a fraction or thousands.
    if not re.fullmatch(r"\d*(\.\d+|,\d\d?)?", text):
        raise ValueError("must be a number such as 2 or 0.5")
    if not least <= (weight := float(text.replace(",", ".") or 1)) <= most:
        raise ValueError(f"must be from {least:g} to {most:g}")
    return weight


class _Reader:
    def __init__(self, file: str, row: Row, decimal_comma: bool) -> None:
        self._where = f"{file}, line {row.line}"
        self._row = row
        self._decimal_comma = decimal_comma
        self._columns = {plain(name): name for name in row.values}

    def read(self) -> tuple[int, Readings, Arrival]:
        if self._row.problem:
            raise OptionError(f"{self._where}: {self._row.problem}")
        arrival, input, output = map(self._column, _NAMES)
        mooncake = "hashids" in self._columns
        unit = 0.001 if arrival in _MILLISECONDS or (mooncake and arrival == "timestamp") else 1.0

        def time(value: Any) -> Readings:
            when = parse_time(value, self._decimal_comma, unit)
            # Azure's times are dates and Mooncake's are milliseconds, so neither is in seconds.
            foreign = arrival == "timestamp" and input in ("contexttokens", "inputlength")
            huge = (when.european or when.american or 0) > 1e11
            if when.form == "number" and unit == 1 and (foreign or huge):
                raise ValueError("may not be seconds: name the column arrival or arrival_ms")
            return when

        return (
            self._row.line,
            self._cell(arrival, time),
            Arrival(
                0.0,
                self._cell(input, lambda value: self._count(value, 1, MAX_LENGTH)),
                self._cell(output, lambda value: self._count(value, 0, MAX_LENGTH)),
                self._cell("hashids", self._ids) if mooncake else (),
                client=self._client(),
            ),
        )

    def _client(self) -> Client:
        if "client" not in self._columns:
            return ANYONE
        name = self._cell("client", lambda value: "" if value is None else str(value).strip())
        return Client(name, self._cell("weight", _weight) if "weight" in self._columns else 1.0)

    def _column(self, role: str) -> str:
        found = [name for name in _NAMES[role] if name in self._columns]
        if len(found) != 1:
            names = " and ".join(self._columns[name] for name in found) or "none"
            raise OptionError(f"{self._where}: one column must give the {role}, but {names} does")
        return found[0]

    def _cell(self, column: str, parse: Callable[[Any], T]) -> T:
        value = self._row.values[name := self._columns[column]]
        try:
            return parse(value)
        except (ValueError, OverflowError) as error:
            raise OptionError(f"{self._where}, column {name}: {brief(value)} {error}") from None

    def _count(self, value: Any, least: int, most: int) -> int:
        if not least <= (number := whole_number(value, self._decimal_comma)) <= most:
            raise ValueError(f"must be from {least} to {most:,}")
        return number

    def _ids(self, value: Any) -> tuple[int, ...]:
        items = value if isinstance(value, list) else re.findall(r"[^\s,;\[\]]+", str(value or ""))
        return tuple(self._count(item, 0, 2**64) for item in items)
