"""Qwen3.5, Qwen3-Coder and LFM3, with each tag and each value on a line of its own:

<tool_call><function=f><parameter=city>Oslo</parameter></function></tool_call>
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from chairlift.chat.tools.arguments import Arguments, spellable
from chairlift.chat.tools.definitions import Schema, arguments_of
from chairlift.chat.tools.dialect import NAME, Dialect, Function, to_text
from chairlift.chat.tools.history import (
    Messages,
    steps,
    with_one_system_message,
)
from chairlift.chat.tools.literals import Reader
from chairlift.grammar.json_schema.cases import kind_of
from chairlift.grammar.json_schema.document import Budget
from chairlift.grammar.json_schema.errors import Refused
from chairlift.grammar.json_schema.rules import Rules
from chairlift.grammar.json_schema.scalars import Constants, Number, Text, literal
from chairlift.grammar.json_schema.shapes import Entry, Members, Node, Shape
from chairlift.memo import client_cache

_KEY, _END = r"[^<>\s][^<>\n]*", "</parameter>"
_ENDING = f"\n{_END}\n"
_DIGITS = r"\-.0-9"
_STARTS = {"integer": _DIGITS, "fraction": _DIGITS, "array": r"\[", "object": "{"}
_STARTS |= {"boolean": "tTfF", "null": "nN"}


class Qwen35(Dialect):
    openings, first, closing, trailer = ("<tool_call>",), "<", "</function>", "</tool_call>"
    markup = (trailer,)
    bare_anywhere = True
    quotes: ClassVar[Mapping[str, str]] = {"<parameter=": _END}
    escapes = False
    before, between, after = "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
    stops = ("<|im_end|>", "<|endoftext|>")

    def taught_by(self, template: str) -> bool:
        return all(sign in template for sign in ("<tool_call>", "<function=", "<parameter="))

    def bare_openings(self, name: str) -> Iterable[str]:
        return [f"<function={name}>{space}<" for space in ("", "\n")]

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        reader, arguments = Reader(text), {}
        reader.expect("<function=")
        root = _declared(json.dumps(schemas[name := reader.until(">")]))
        while reader.take("<parameter="):
            key, raw = reader.until(">"), reader.until(_END)
            raw = raw.removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(raw, _options(root, key))
        reader.expect(self.closing)
        reader.end()
        return [(name, arguments)]

    def rule(self, rules: Rules, name: str, arguments: Node) -> str:
        head = literal(f"<function={spellable(name, NAME)}>\n")
        return f'{head} {_Parameters(rules, arguments).rule(arguments)} "</function>"'

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        messages = with_one_system_message(messages)  # the template raises at a later one
        return [m for step in steps(messages) for m in (step.message, *step.results)]


@client_cache(maxsize=32)
def _declared(schema: str) -> Node:
    try:
        return arguments_of(json.loads(schema), Budget())
    except Refused:  # a tool that is not strict is called all the same
        return Node("$")


def _options(root: Node, key: str | Text | None) -> list[Shape]:
    """All that a value under this key may be, whichever of the root's shapes it is in."""
    found = []
    for shape in (shape for shape in root.options if isinstance(shape, Members)):
        entries = shape.entries + shape.others
        named = [entry for entry in entries if entry.key == key and isinstance(key, str)]
        found += named or [e for e in entries if isinstance(e.key, Text) or isinstance(key, Text)]
    return [option for node in dict.fromkeys(e.value for e in found) for option in node.options]


def _kinds(shape: Shape) -> set[str]:
    match shape:
        case Constants(values):
            return set(map(kind_of, values))
        case Number(whole):
            return {"integer"} if whole else {"integer", "fraction"}
        case Members(keyed):
            return {"object" if keyed else "array"}
    return {"string"}


def _typed(raw: str, options: list[Shape]) -> Any:
    """Strings have no quotes, so only the schema tells 3 from "3"."""
    with suppress(ValueError):
        reader = Reader(raw)
        value = reader.value(depth=2)
        reader.end()
        to_text(value, allow_nan=False)
        if options and not any("string" in _kinds(option) for option in options):
            return value
        kind = kind_of(value)
        admitted = (
            kind in _kinds(option) and (not isinstance(option, Constants) or value in option.values)
            for option in options
        )
        if kind != "string" and (not options or any(admitted)):
            return value
    return raw


class _Parameters(Arguments):
    separator, names, around = "", _KEY, ("<parameter=", ">\n")

    def __init__(self, rules: Rules, root: Node) -> None:
        super().__init__(rules)
        self._root = root

    def member(self, entry: Entry) -> str | None:
        assert entry.key is not None
        if (key := self.key(entry.key)) is None:
            return None
        if not (ways := list(self._ways(entry.value.options, _options(self._root, entry.key)))):
            raise Refused(f"at {entry.value.path}, no value can be written in this form")
        return f"{key} {self.rules.add(' | '.join(ways))}"

    def _ways(self, allowed: list[Shape], rivals: list[Shape]) -> Iterator[str]:
        """A string that looks like another type is read as one, so it must be valid as that."""
        safe = [
            s for s in allowed if isinstance(s, Constants) or s in (Number(True), Number(False))
        ]
        kinds = {kind for shape in rivals if shape not in safe for kind in _kinds(shape)}
        starts = "".join(sorted({_STARTS[kind] for kind in kinds - {"string"}}))
        unlike = [rf"/([^\s\x1c-\x1f{starts}](?s:.*))?/"] if starts else []
        for shape in allowed:
            if isinstance(shape, Text):
                yield from self.unquoted(shape, _END, _ENDING, *unlike)
            elif isinstance(shape, Constants):
                texts = [v for v in shape.values if isinstance(v, str) and _typed(v, rivals) == v]
                others = [v for v in shape.values if not isinstance(v, str)]
                yield from self.listed(
                    [*texts, *map(to_text, others), *map(str, others)], _END, _ENDING
                )
            else:
                yield from (f"{each} {literal(_ENDING)}" for each in self.json.shape(shape))
