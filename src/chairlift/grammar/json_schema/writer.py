"""Spells a graph of shapes as rules: in JSON, or in whatever form a subclass gives it."""

import json
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import accumulate
from typing import Any

from chairlift.grammar.json_schema.decimals import INTEGER, between, multiples_of_ten
from chairlift.grammar.json_schema.errors import Refused, Unenforceable
from chairlift.grammar.json_schema.escapes import escaped
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import Constants, Number, Text, literal
from chairlift.grammar.json_schema.shapes import Entry, Members, Node, Shape

_MAX_COUNT = 2**16  # items; no answer gets that far
_NUMBER = rf"-?{INTEGER}(\.[0-9]{{1,100}})?([eE][+-]?[0-9]{{1,2}})?"
_NOT_WHOLE = r"/-?[0-9]+\.[0-9]*[1-9][0-9]*|.*[eE]-0*[1-9].*/"


class Writer:
    """There is no free whitespace, so a model cannot pad forever and more of the text is forced."""

    separator = ", "

    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._names: dict[tuple[Node, bool], str] = {}
        self._pending: list[tuple[Node, bool]] = []

    def value(self, node: Node, continued: bool = False) -> str:
        """The rule has its name before its body, so that a schema can refer to itself.

        With `continued`, it is for the rest of an array that has begun.
        """
        if (key := (node, continued)) in self._names:
            return self._names[key]
        nested = any(isinstance(option, Members) for option in node.options)
        self._names[key] = self.rules.name() if nested else self.rules.add(self._body(*key))
        if nested:
            self._pending.append(key)
            if len(self._pending) == 1:  # the outermost call does the work, however deep it goes
                for each in self._pending:
                    self.rules.define(self._names[each], self._body(*each))
                self._pending.clear()
        return self._names[key]

    def _body(self, node: Node, continued: bool) -> str:
        try:
            ways = self._continuations(node) if continued else self.spellings(node)
            if body := " | ".join(dict.fromkeys(ways)):
                return body
            raise Unenforceable("no value can be written in this form")
        except Unenforceable as error:
            raise Refused(f"at {node.path}, {error}") from None

    def _continuations(self, node: Node) -> Iterator[str]:
        for shape in node.options:
            assert isinstance(shape, Members)
            yield self.members(shape, self.rules.markup(self.separator)) or '""'

    def spellings(self, node: Node) -> Iterator[str]:
        for option in node.options:
            yield from self.shape(option)

    def shape(self, shape: Shape) -> Iterator[str]:
        match shape:
            case Constants(values):
                yield from self.constants(values)
            case Text():
                yield from self.text(shape)
            case Number():
                yield self._number(shape)
            case Members():
                opening, closing = map(literal, "{}" if shape.keyed else "[]")
                yield f"{opening} {self.members(shape)} {closing}"

    def _number(self, number: Number) -> str:
        whole, low, high, step, never_whole = number
        if step is None and not whole:
            terminal = between(low, high)
            if low is None and high is None and not never_whole:
                terminal = f"/{_NUMBER}/ | {terminal}"
            return self.rules.terminal(f"({terminal}) & {_NOT_WHOLE}" if never_whole else terminal)
        step = step or Fraction(1)
        if Fraction(10) ** (power := len(str(step.numerator)) - len(str(step.denominator))) == step:
            return self.rules.terminal(between(low, high, multiples_of_ten(power)))
        rules = {"minimum": low, "maximum": high, "multipleOf": int(step) if whole else float(step)}
        stated = {key: value for key, value in rules.items() if value is not None}
        return self._scalar({"type": "integer" if whole else "number"} | stated)

    def constants(self, values: list[Any]) -> Iterator[str]:
        """As one terminal, which the lexer makes a trie of."""
        spelled = (literal(json.dumps(value, ensure_ascii=False)) for value in values)
        yield self.rules.terminal(" | ".join(spelled))

    def text(self, text: Text) -> Iterator[str]:
        if all(pattern.regex is not None for pattern in text.patterns):
            rules: dict[str, Any] = {"type": "string", "minLength": text.least}
            rules |= {} if text.most is None else {"maxLength": text.most}
            patterns = [{"pattern": f"^(?:{pattern.regex})$"} for pattern in text.patterns]
            yield self._scalar(rules | ({"allOf": patterns} if patterns else {}))
        else:
            yield self.rules.terminal(rf'"\"" ({escaped(text.terminal())}) "\""')

    def key(self, key: str | Text) -> str | None:
        """With what stands between it and its value. None if this form cannot spell it."""
        spelled = self.text(key) if isinstance(key, Text) else self.constants([key])
        return next((f'{each} ": "' for each in spelled), None)

    def member(self, entry: Entry) -> str | None:
        key = "" if entry.key is None else self.key(entry.key)
        return None if key is None else f"{key} {self.value(entry.value)}"

    def order(self, entries: Iterable[Entry]) -> list[Entry]:
        return list(entries)

    def members(self, shape: Members, lead: str = "") -> str:
        """A rule for each entry and each count of those before it that makes a difference.

        `lead` comes before the first member, if there is one.
        """
        if shape.then:
            (first,) = shape.entries
            return f"{lead} {self.member(first)} {self.value(shape.then, continued=True)}"
        entries = []
        for entry in self.order(shape.entries) if shape.keyed else shape.entries:
            if (member := self.member(entry)) is not None:
                entries.append((member, entry.required))
            elif entry.required or isinstance(entry.key, str):
                raise Unenforceable(f"the name {entry.key!r:.80} cannot be written in this form")
        others = " | ".join(filter(None, map(self.member, shape.others)))
        least, most = shape.least, shape.most
        if most is not None and most >= (_MAX_COUNT if others else len(entries)):
            most = None
        if least > _MAX_COUNT:
            raise Unenforceable(f"{least:,} members are needed, and the limit is {_MAX_COUNT:,}")
        top = least if most is None else most  # higher counts are all alike
        needed = max((i + 1 for i, (_, required) in enumerate(entries) if required), default=0)
        fewest = [0, *accumulate(required or shape.gapless for _, required in entries)]
        comma = self.rules.markup(self.separator)

        def rest(index: int, count: int, before: str) -> str | None:
            """After `count` members and the entries up to `index`: more of them, or the end."""
            more, may_end = further.get(count), count >= least and index >= needed
            if more is None:
                return "" if may_end else None
            return f"({before} {more})?" if may_end else f"{before} {more}"

        def counts(index: int) -> range:
            owed = 0 if others else least - (len(entries) - index)
            lowest = min(max(fewest[index], owed), top)
            possible = range(lowest, min(index, top if most is None else most - 1) + 1)
            if len(possible) > 1:  # only these grow faster than the schema does
                self.rules.budget.spend(len(possible))
            return possible

        further = {}  # by count: one member or more, from this entry on
        for count in counts(len(entries)) if others else ():
            other, upper = self.rules.add(others), "" if most is None else most - count - 1
            lower = max(least - count - 1, 0)
            again = "" if upper == 0 else f"({comma} {other}){{{lower},{upper}}}"
            further[count] = self.rules.add(f"{other} {again}")
        for index, (member, required) in reversed(list(enumerate(entries))):
            here = {}
            for count in counts(index):
                after = rest(index + 1, min(count + 1, top), comma)
                ways = [] if after is None else [f"{member} {after}"]
                if count in further and not required and not shape.gapless:
                    ways.append(further[count])
                if ways:
                    here[count] = self.rules.add(" | ".join(ways))
            further = here
        if (whole := rest(0, 0, lead)) is None:
            raise Unenforceable("too few of its members can be written in this form")
        return whole

    def _scalar(self, schema: dict[str, Any]) -> str:
        layout = {"x-guidance": {"whitespace_flexible": False}}
        return self.rules.add(f"%json {json.dumps(schema | layout)}")
