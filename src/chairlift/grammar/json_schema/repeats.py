"""Leaves a repeated item out of a set, as the answer streams.

Forbidding the repeat would come too late. A model that has begun `, "Sam` has no way back, so it
would have to make up "Samuel". Leaving the item out gives the set that it meant.
"""

import json
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any

from chairlift.grammar.json_schema.document import Budget
from chairlift.grammar.json_schema.errors import Refused
from chairlift.grammar.json_schema.shapes import Entry, Members, Node
from chairlift.grammar.json_schema.shaping import shape_of
from chairlift.grammar.json_schema.values import identity
from chairlift.memo import client_cache


def sets_of(schema: Any) -> Node | None:
    """The schema's shapes, which `Repeats` needs. None if it has no set."""
    text = json.dumps(schema)
    return _root(text) if '"uniqueItems": true' in text else None


def without_repeats(root: Node | None, text: str) -> str:
    return Repeats(root).push(text, last=True) if root else text


@client_cache(maxsize=256)
def _root(schema: str) -> Node | None:
    try:
        return shape_of(json.loads(schema), Budget())
    except Refused:  # whoever makes the grammar says why
        return None


@dataclass
class _Open:
    """An array or an object that has not ended."""

    shapes: list[Members]  # all that it may be
    keyed: bool
    start: int  # of its current member in what is held, with the comma before it
    place: int | str | None  # of that member. None while its key has not come
    seen: set[Hashable] = field(default_factory=set)

    @property
    def is_set(self) -> bool:
        return bool(self.shapes) and all(shape.unique for shape in self.shapes)


class Repeats:
    """An item of a set is held back until it is whole. All other text passes at once."""

    def __init__(self, root: Node) -> None:
        self.spans: list[range] = []  # where in the answer the last push's text is from
        self._root = root
        self._places = count()
        self._held: list[tuple[int, str]] = []  # characters, each with its place in the answer
        self._open: list[_Open] = []
        self._string: list[str] = []  # the one in progress, from its quote on
        self._escaped = False

    def push(self, text: str, last: bool, spans: list[range] | None = None) -> str:
        """`spans` say where the text is from, if parts of the answer were taken out before."""
        for letter, place in zip(text, chain(*spans) if spans else self._places, strict=False):
            self._read(letter)
            self._held.append((place, letter))
        sets = (each.start for each in self._open if each.is_set and not last)
        end = next(sets, len(self._held))
        ready, self._held[:end] = self._held[:end], []
        for each in self._open:
            each.start -= end
        self.spans = _runs([place for place, _ in ready])
        return "".join(letter for _, letter in ready)

    def _read(self, letter: str) -> None:
        inner = self._open[-1] if self._open else None
        if self._string or letter == '"':
            self._read_string(letter, inner)
        elif letter in "[{":
            keyed = letter == "{"
            nodes = _members(inner) if inner else [self._root]
            options = (option for node in dict.fromkeys(nodes) for option in node.options)
            shapes = [o for o in options if isinstance(o, Members) and o.keyed == keyed]
            self._open.append(_Open(shapes, keyed, len(self._held) + 1, None if keyed else 0))
        elif inner and letter in ",]}":
            if inner.is_set:
                self._end_item(inner)
            inner.start = len(self._held)
            inner.place = inner.place + 1 if isinstance(inner.place, int) else None
            if letter != ",":
                self._open.pop()

    def _read_string(self, letter: str, inner: _Open | None) -> None:
        ends = bool(self._string) and letter == '"' and not self._escaped
        self._escaped = letter == "\\" and not self._escaped
        self._string.append(letter)
        if ends:
            if inner and inner.place is None:
                with suppress(ValueError):
                    inner.place = json.loads("".join(self._string))
            self._string = []

    def _end_item(self, array: _Open) -> None:
        text = "".join(letter for _, letter in self._held[array.start :])
        with suppress(ValueError, RecursionError):  # it is empty, or is for validation to refuse
            if (item := identity(json.loads(text.removeprefix(",")))) in array.seen:
                del self._held[array.start :]
            array.seen.add(item)


def _runs(places: list[int]) -> list[range]:
    runs: list[range] = []
    for place in places:
        start = runs.pop().start if runs and runs[-1].stop == place else place
        runs.append(range(start, place + 1))
    return runs


def _members(outer: _Open) -> Iterator[Node]:
    """All that its current member may be."""
    for shape in outer.shapes:
        if shape.then:
            entries = _every_item(shape)
        elif isinstance(outer.place, int):
            entries = shape.entries[outer.place : outer.place + 1] or shape.others
        else:
            entries = [entry for entry in shape.entries if entry.key == outer.place] or shape.others
        yield from (entry.value for entry in entries)


def _every_item(shape: Members) -> list[Entry]:
    shapes, seen = [shape], set()
    for each in shapes:
        if each.then and each.then not in seen:
            seen.add(each.then)
            shapes += (rest for rest in each.then.options if isinstance(rest, Members))
    return [entry for each in shapes for entry in each.entries + each.others]
