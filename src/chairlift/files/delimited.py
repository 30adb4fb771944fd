"""The records of a CSV or TSV file, in linear time, where a stray quote spoils only its line.

Python's csv module cannot take a space before a quote without dropping every leading space, or
take Spark's \\" without dropping the backslashes of unquoted cells.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from chairlift.files.text import MAX_LINE, flaw

WHOLE_LINE = "\x1f"  # the separator of a table with one column, whose commas are only text
DOUBLED, BACKSLASHED = '""', '\\"'  # a quote inside quotes, as Excel writes it and as Spark does

_OPENING, _SPACES = re.compile(' *"'), re.compile(" *")
_INSIDE = {DOUBLED: re.compile(r'(?:[^"]+|"")*+'), BACKSLASHED: re.compile(r'(?s:[^"\\]+|\\.)*+')}
_ESCAPED = re.compile(r'\\(["\\])')
_UNCLOSED = "a quote is not closed"


class Record(NamedTuple):
    line: int
    cells: Sequence[Any]
    problem: str | None = None
    spanned: Sequence[str] = ()  # its lines, if it has several
    is_loose: bool = False  # whether a cell starts with a quote that is only text
    shown: Callable[[int], str] | None = None  # what a person sees in a column
    formats: Sequence[str] = ()  # of a workbook's cells


def records(lines: Iterable[str], separator: str, quote: str = DOUBLED) -> Iterator[Record]:
    source = enumerate(lines, 1)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def following() -> Iterator[str]:
        """Nothing, if a quote that is open here has already been followed and never closes."""
        size = len(taken[0][1])
        while not again and size <= MAX_LINE and (numbered := next(source, None)):
            taken.append(numbered)
            size += len(numbered[1])
            yield numbered[1]

    while first := again.popleft() if again else next(source, None):
        taken[:] = [first]
        record = _parse(*first, following(), separator, quote)
        if record.problem and len(taken) > 1:
            again.extend(taken[1:])
            del taken[1:]
            record = _parse(*first, iter(()), separator, quote)
        if record.problem or any(cell.strip(" \t\x1a") for cell in record.cells):
            texts = [text for _, text in taken]
            problem = next(filter(None, map(flaw, texts)), record.problem)
            yield record._replace(problem=problem, spanned=texts if len(texts) > 1 else ())


def quote_of(lines: Callable[[], Iterable[str]], separator: str) -> str:
    """The way of writing a quote by which the most records are well formed."""

    def ill_formed(quote: str) -> int:
        found = records(lines(), separator, quote)
        return sum(bool(record.problem) or record.is_loose for record in found)

    if not any(BACKSLASHED in line for line in lines()):
        return DOUBLED
    return min(DOUBLED, BACKSLASHED, key=ill_formed)


def _parse(number: int, line: str, following: Iterator[str], separator: str, quote: str) -> Record:
    if '"' not in line:
        return Record(number, line.rstrip("\r\n").split(separator))
    cells: list[str] = []
    at, end, is_loose, spans = 0, len(line.rstrip("\r\n")), False, False
    while at <= end:
        if opening := _OPENING.match(line, at):
            parts, start = [], opening.end()
            while not line.startswith('"', closing := _end(_INSIDE[quote], line, start)):
                parts.append(line[start:])
                if not (more := next(following, None)):
                    break
                line, start, end, spans = more, 0, len(more.rstrip("\r\n")), True
            else:
                after = _end(_SPACES, line, closing + 1)
                if after == end or line.startswith(separator, after):
                    cells.append(_unescaped("".join(parts) + line[start:closing], quote))
                    at = after + 1
                    continue
            if spans:
                return Record(number, cells, _UNCLOSED)
        stop = line.find(separator, at)
        cell = line[at : end if stop < 0 else stop]
        if opening and (problem := _misquoted(cell, separator)):
            return Record(number, cells, problem)
        cells.append(cell)
        at, is_loose = at + len(cell) + 1, is_loose or bool(opening)
    return Record(number, cells, is_loose=is_loose)


def _unescaped(text: str, quote: str) -> str:
    return text.replace(DOUBLED, '"') if quote == DOUBLED else _ESCAPED.sub(r"\1", text)


def _end(pattern: re.Pattern[str], line: str, start: int) -> int:
    found = pattern.match(line, start)
    return found.end() if found else start


def _misquoted(cell: str, separator: str) -> str | None:
    """Why a cell that starts with a quote is not mere text, as this one is: "Best" phone ever."""
    if cell.count('"') % 2:
        return _UNCLOSED
    is_often_unquoted = separator in ("\t", WHOLE_LINE) and BACKSLASHED not in cell
    if cell.rstrip().endswith('"') and not is_often_unquoted:
        return 'a quote inside quotes must be written twice, as in "a ""quiet"" kettle"'
    return None
