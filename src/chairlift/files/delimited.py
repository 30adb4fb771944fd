"""The records of a CSV or TSV file, in linear time, where a stray quote spoils only its line."""

import csv
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from chairlift.files.text import MAX_LINE, flaw


class Record(NamedTuple):
    line: int
    cells: Sequence[Any]
    problem: str | None = None
    spanned: Sequence[str] = ()  # its lines, if it has several


def records(lines: Iterable[str], separator: str) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    source = enumerate(lines, 1)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def feed() -> Iterator[str]:
        size = 0
        while size <= MAX_LINE and (numbered := again.popleft() if again else next(source, None)):
            taken.append(numbered)
            size += len(numbered[1])
            yield numbered[1]
            if again:  # a quote that is open here has already been followed, and never closes
                return

    while True:
        taken.clear()
        reader = csv.reader(feed(), delimiter=separator, strict=True, skipinitialspace=True)
        try:
            cells = next(reader, None)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0][1].rstrip("\n").split(separator)  # as in: "Best" phone ever
            if any(cell.count('"') % 2 for cell in cells):
                yield Record(taken[0][0], [], "a quote is not closed")
                continue
        if cells is None:
            return
        if any(cell.strip(" \t\x1a") for cell in cells):
            texts = [text for _, text in taken]
            problem = next(filter(None, map(flaw, texts)), None)
            yield Record(taken[0][0], cells, problem, texts if len(texts) > 1 else ())
