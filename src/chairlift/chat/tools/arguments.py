"""Grammar for arguments that are not written as one JSON object."""

import re
from collections.abc import Iterator
from typing import Any

from chairlift.errors import brief
from chairlift.grammar.json_schema import lexer
from chairlift.grammar.json_schema.errors import Refused, Unenforceable
from chairlift.grammar.json_schema.pattern import translate
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import Text, literal
from chairlift.grammar.json_schema.shapes import Members, Node
from chairlift.grammar.json_schema.writer import Writer


class Arguments(Writer):
    """Keys have no quotes, and the outermost object has no braces."""

    names = ""  # the pattern of a key that can be read back
    around = ("", "")  # what comes before a key and after it

    def __init__(self, rules: Rules) -> None:
        super().__init__(rules)
        self.json = Writer(rules)

    def rule(self, root: Node) -> str:
        try:
            each = [self.members(shape) for shape in root.options if isinstance(shape, Members)]
        except Unenforceable as error:
            raise Refused(str(error)) from None
        return self.rules.add(" | ".join(members or '""' for members in each))

    def key(self, key: str | Text) -> str | None:
        before, after = self.around
        if isinstance(key, str):
            return literal(before + key + after) if re.fullmatch(self.names, key) else None
        readable = translate(f"^(?:{self.names})$").terminal
        if not lexer.has_text(terminal := key.terminal(readable)):
            return None
        return self.rules.terminal(f"{literal(before)} ({terminal}) {literal(after)}")

    def unquoted(self, text: Text, tag: str, ending: str, *conditions: str) -> Iterator[str]:
        """A string with no escapes, which therefore cannot hold the tag that ends it."""
        terminal = text.terminal(*conditions, _lacking(tag))
        if not text.patterns or lexer.has_text(terminal):
            yield self.rules.ended(terminal, ending)

    def listed(self, values: list[Any], tag: str, ending: str) -> Iterator[str]:
        """The same for the strings among these values."""
        if texts := [literal(v) for v in values if isinstance(v, str) and tag not in v]:
            yield self.rules.ended(" | ".join(texts), ending)


def spellable(name: str, pattern: str) -> str:
    if not re.fullmatch(pattern, name):
        raise Refused(f"the name {brief(name)} cannot be written in this model's form of call")
    return name


def _lacking(tag: str) -> str:
    """Any text that does not hold the tag. Negation beside a length exhausts llguidance's lexer."""
    *letters, last = (f"\\x{ord(letter):02x}" for letter in tag[1:])
    rest = f"([^<{last}][^<]*)?"  # what may follow a "<", built from the tag's end
    for letter in reversed(letters):
        rest = f"([^<{letter}][^<]*|{letter}{rest})?"
    return f"/[^<]*(<{rest})*/"
