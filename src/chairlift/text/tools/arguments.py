"""Grammar for arguments that are not written as one JSON object."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from chairlift.errors import brief
from chairlift.text.grammar import json_rule
from chairlift.text.tools.definitions import Schema
from chairlift.text.tools.rules import Rules, literal, refuse
from chairlift.text.tools.schema import alternatives, follow

_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]{0,63}/"
_REFERENCE = re.compile(r'"\$ref": ("(?:[^"\\]|\\.)*")')
_ANCHORED = re.compile(r"(\^?)((?:[^\\]|\\.)*?)(\$?)", re.DOTALL)


class Arguments(ABC):
    """Walks one function's schema. A dialect says how a member and a value are spelled."""

    separator = ""

    def __init__(self, rules: Rules, root: Schema) -> None:
        self.rules = rules
        self.root = root
        self._values: dict[str, str] = {}

    @abstractmethod
    def key(self, name: str) -> str: ...

    @abstractmethod
    def member(self, key: str, value: str) -> str: ...

    @abstractmethod
    def spellings(self, schema: Any, options: list[Schema]) -> Iterator[str]:
        """The ways to write a value, given the schema and its alternatives."""

    def order(self, names: Iterable[str]) -> list[str]:
        return list(names)

    def rule(self) -> str:
        options = [o for o in alternatives(self.root, self.root) if o["type"] == "object"]
        if not options:
            refuse("parameters that are not an object")
        return self.rules.add(" | ".join(map(self.members, options)))

    def value(self, schema: Any) -> str:
        """The rule has its name before its body, so that a schema can refer to itself."""
        if (known := json.dumps(schema)) not in self._values:
            self._values[known] = name = self.rules.name()
            if not (options := list(alternatives(schema, self.root))):
                refuse(f"{brief(schema)}, which no value meets")
            self.rules.add(" | ".join(self.spellings(schema, options)), name)
        return self._values[known]

    def members(self, schema: Schema) -> str:
        """Where some keys are declared, no others are written."""
        enforcing(schema, "properties", "required", "additionalProperties")
        required, other = schema.get("required", []), schema.get("additionalProperties", True)
        declared = dict(schema.get("properties", {}))
        declared |= {name: other for name in required if name not in declared}
        separator, add = self.rules.markup(self.separator), self.rules.add
        if not declared and other is not False:
            member = add(self.member(_ANY_KEY, self.value(other)))
            return add(f"({member} ({separator} {member})*)?")
        first = later = '""'  # the members from here on: with none before them, and with some
        for name in reversed(self.order(declared)):
            if name in required or declared[name] is not False:
                member = add(self.member(self.key(name), self.value(declared[name])))
                optional = name not in required
                first = add(f"{member} {later}" + f" | {first}" * optional)
                later = add(f"({separator} {member}){'?' * optional} {later}")
        return first

    def json(self, schema: Any) -> str:
        """A part of the schema as JSON. What it refers to comes with it, under new names."""
        numbers: dict[str, int] = {}
        parts = [{} if schema is True else schema]

        def moved(reference: re.Match[str]) -> str:
            if (path := json.loads(reference[1])) not in numbers:
                if (target := follow(path, self.root)) is None:
                    refuse(f"the $ref {brief(path)}")
                numbers[path] = len(parts)
                parts.append(target)
            return f'"$ref": "#/$defs/{numbers[path]}"'

        own, *others = (json.loads(_REFERENCE.sub(moved, json.dumps(part))) for part in parts)
        definitions = {str(number): other for number, other in enumerate(others, 1)}
        return self.rules.add(json_rule(own | {"$defs": definitions}))

    def unquoted(self, schema: Schema, ending: str, *conditions: str) -> str:
        """A terminal for a string with no escapes, which therefore cannot hold its own ending."""
        enforcing(schema, "minLength", "maxLength", "pattern", "enum")
        parts = [f"/(?s:.{repeat(schema, 'minLength', 'maxLength')})/", *conditions]
        if "pattern" in schema:
            parts.append(_searched(schema["pattern"]))
        if any(ending in text for text in schema.get("enum", ())):
            refuse(f"an enum that spells {ending}")
        if "enum" in schema:
            parts.append(f"({' | '.join(map(literal, schema['enum']))})")
        return self.rules.terminal(" & ".join([*parts, _lacking(ending)]))


def enforcing(schema: Schema, *keywords: str) -> None:
    if others := sorted(schema.keys() - {"type", *keywords}):
        refuse(f"the keyword {others[0]} in a schema of type {schema['type']}")


def repeat(schema: Schema, least: str, most: str, already: int = 0) -> str:
    """A quantifier for a pair of bounds."""
    low, high = schema.get(least, 0), schema.get(most)
    if type(low) is not int or (high is not None and (type(high) is not int or high < low)):
        refuse(f"{least} {brief(low)} with {most} {brief(high)}")
    return f"{{{max(low - already, 0)},{'' if high is None else high - already}}}"


def _lacking(tag: str) -> str:
    """Any text that does not hold the tag. Negation beside a length exhausts llguidance's lexer."""
    *letters, last = (f"\\x{ord(letter):02x}" for letter in tag[1:])
    rest = f"([^<{last}][^<]*)?"  # what may follow a "<", built from the tag's end
    for letter in reversed(letters):
        rest = f"([^<{letter}][^<]*|{letter}{rest})?"
    return f"/[^<]*(<{rest})*/"


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, while a terminal matches the whole."""
    from llguidance import regex_to_lark

    if not (parts := _ANCHORED.fullmatch(pattern)):
        refuse(f"the pattern {brief(pattern)}")
    before, after = ("" if anchor else "(?s:.*)" for anchor in (parts[1], parts[3]))
    return f"/{before}({regex_to_lark(parts[2], 'dw')}){after}/"
