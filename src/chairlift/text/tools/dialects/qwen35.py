"""Qwen3.5, with each tag and each value on a line of its own:

<tool_call><function=f><parameter=city>Oslo</parameter></function></tool_call>
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, ClassVar

from chairlift.text.tools.arguments import Arguments
from chairlift.text.tools.definitions import Schema
from chairlift.text.tools.dialect import NAME, Dialect, Function, to_text
from chairlift.text.tools.history import (
    Messages,
    reasoning,
    steps,
    with_one_system_message,
    with_reasoning,
)
from chairlift.text.tools.literals import CONSTANTS, Reader
from chairlift.text.tools.rules import Rules, literal, spellable
from chairlift.text.tools.schema import admits, alternatives

_KEY, _END = r"[^<>\s][^<>\n]*", "</parameter>"
_STARTS = {"integer": r"[-.0-9]", "number": r"[-.0-9]", "array": r"\[", "object": "[{]"}


class Qwen35(Dialect):
    openings, closing = ("<tool_call>",), "</tool_call>"
    quotes: ClassVar[Mapping[str, str]] = {"<parameter=": _END}
    escapes = False
    before, between, after = "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>"
    stops = ("<|im_end|>", "<|endoftext|>")

    def taught_by(self, template: str) -> bool:
        signs = ("<tool_call>", "<function=", "<parameter=", self.markers.closing)
        return all(sign in template for sign in signs)

    def read(self, text: str, schemas: Mapping[str, Schema]) -> Iterable[Function]:
        reader, arguments = Reader(text.removesuffix(self.closing)), {}
        reader.expect("<function=")
        name = reader.until(">")
        while reader.take("<parameter="):
            key, raw = reader.until(">"), reader.until(_END)
            raw = raw.removeprefix("\n").removesuffix("\n")
            arguments[key] = _typed(raw, _options(schemas[name], key))
        reader.expect("</function>")
        reader.end()
        return [(name, arguments)]

    def rule(self, rules: Rules, name: str, schema: Schema) -> str:
        head = literal(f"<function={spellable(name, NAME)}>\n")
        return f'{head} {_Parameters(rules, schema).rule()} "</function>"'

    def history(self, messages: Messages, template: str, tools: Any) -> Messages:
        messages = with_one_system_message(messages)  # the template raises at a later one
        ordered = (m for step in steps(messages) for m in (step.message, *step.results))
        return [with_reasoning(m, "reasoning_content", reasoning(m)) for m in ordered]


def _options(root: Schema, key: str) -> list[Schema]:
    declared = [
        option.get("properties", {}).get(key, option.get("additionalProperties"))
        for option in alternatives(root, root)
    ]
    return list(alternatives({"anyOf": declared}, root))


def _typed(raw: str, options: list[Schema]) -> Any:
    """Strings have no quotes, so only the schema tells 3 from "3"."""
    others = [option for option in options if option["type"] != "string"]
    with suppress(ValueError):
        reader = Reader(raw)
        value = reader.value(depth=2)
        reader.end()
        to_text(value, allow_nan=False)
        if others == options or any(admits(option, value) for option in others):
            return value
    return raw


class _Parameters(Arguments):
    def key(self, name: str) -> str:
        return literal(spellable(name, _KEY))

    def member(self, key: str, value: str) -> str:
        return f'"<parameter=" {key} ">\\n" {value}'

    def spellings(self, schema: Any, options: list[Schema]) -> Iterator[str]:
        ending = f"\n{_END}\n"
        strings = [option for option in options if option["type"] == "string"]
        others = [option for option in options if option not in strings]
        # A string that looks like another type is read as one, so it must not break those bounds.
        bounded = (o["type"] for o in others if len(o) > 1 and "enum" not in o)
        unlike = [rf"~/\s*{_STARTS[kind]}(?s:.*)/" for kind in bounded if kind in _STARTS]
        for option in strings:
            yield self.rules.ended(self.unquoted(option, _END, *unlike), ending)
        for other in others if strings else [schema]:
            yield f"{self.json(other)} {literal(ending)}"
        for word, value in CONSTANTS.items():
            if any(len(option) == 1 and admits(option, value) for option in others):
                yield literal(word + ending)


QWEN35 = Qwen35()
