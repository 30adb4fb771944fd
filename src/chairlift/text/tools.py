"""Tool calls: how a model is told about tools, held to them, and understood."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

from jinja2 import Environment

from chairlift.errors import RequestError
from chairlift.files.json import parse_json
from chairlift.text.grammar import JSON_STRING, json_rule
from chairlift.text.stream import Scanner
from chairlift.validation import Rule, keyed

MAX_TOOLS = 128
MAX_FORCED_CALLS = 16

Tool = Mapping[str, Any]  # OpenAI's: {"type": "function", "function": {...}}


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Dialect:
    opening: str  # both are empty where a call is bare JSON that fills the whole answer
    closing: str
    arguments_key: str


HERMES = Dialect("<tool_call>", "</tool_call>", "arguments")
LLAMA3 = Dialect("", "", "parameters")


@lru_cache(maxsize=16)
def takes_tools(template: str) -> bool:
    """Whether `tools` is a variable there, and not only a word or somebody's field."""
    tokens = [(kind, text) for _, kind, text in Environment().lex(template) if kind != "whitespace"]
    return any(
        token == ("name", "tools") and before[1] != "." for before, token in pairwise(tokens)
    )


def dialect_of(template: str) -> Dialect | None:
    """None where the template has no way with tools that can be parsed."""
    if not takes_tools(template) or "<function=" in template:  # the latter puts XML in the tags
        return None
    if HERMES.opening in template:
        return HERMES
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None


_FUNCTION = keyed(name=Annotated[str, Rule(str, min_length=1)], parameters=NotRequired[dict | None])
_TOOL: Any = keyed(type=Literal["function"], function=_FUNCTION)
_TOOLS = Rule(Sequence[_TOOL], max_length=MAX_TOOLS)


def checked_tools(tools: Any) -> Sequence[Tool]:
    try:
        _TOOLS.check("tools", tools)
    except ValueError as error:
        raise RequestError(str(error), param="tools") from None
    return tools


def spell_out_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Writes earlier calls and their results as plain text, for a template that would drop them."""
    plain: list[dict[str, Any]] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            call = _dumps({"name": function["name"], "arguments": function["arguments"]})
            parts.append(f"{HERMES.opening}\n{call}\n{HERMES.closing}")
        if message["role"] == "tool" and plain and plain[-1]["role"] == "user":
            parts.insert(0, plain.pop()["content"])  # some templates need roles to alternate
        own = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(own | {"role": role, "content": "\n".join(filter(None, parts))})
    return plain


def announce_tools(messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Lists the tools in the system message, for a template that would not."""
    listing = "\n".join(_dumps(tool["function"]) for tool in tools)
    notice = (
        f"You can call these functions:\n{listing}\nTo call one, answer in this form:\n"
        f'{HERMES.opening}\n{{"name": "...", "arguments": {{...}}}}\n{HERMES.closing}'
    )
    if messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{notice}"}, *messages[1:]]
    return [{"role": "system", "content": notice}, *messages]


def calls_grammar(
    dialect: Dialect, tools: Sequence[Tool], several: bool, prose: bool, added: Mapping[str, int]
) -> str:
    """Lark rules, the first named `calls`. `added` has the tags that are tokens of their own.

    With `prose`, text may come before the calls, and `PROSE` is any text that opens none.
    """

    def tag(text: str) -> str:
        return f"<[{added[text]}]>" if text in added else json.dumps(text)

    options, rules = [], []
    for index, function in enumerate(tool["function"] for tool in tools):
        head = f'{{"name": {_dumps(function["name"])}, "{dialect.arguments_key}": '
        options.append(f'{json.dumps(head)} arguments_{index} "}}"')
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if "properties" in schema:  # a function takes no arguments beyond those that it declares
            schema.setdefault("additionalProperties", False)
        rules.append(f"arguments_{index}: {json_rule(schema)}")
    rules.append(f"body: {' | '.join(options)}")
    if not dialect.opening:
        return "\n".join(["calls: body", *rules, *[r"PROSE: /\s*[^{\s](?s:.*)/"] * prose])
    first = opening = tag(dialect.opening)
    if prose:
        first = "lead"
        rules.append(f"PROSE: /(?s:.+)/ & ~/(?s:.*)[<]{dialect.opening[1:]}(?s:.*)/")
        whole = dialect.opening in added
        rules.append(f"lead: PROSE? {opening}" if whole else f"lead[lazy]: /(?s:.*)/ {opening}")
    more = f' ("\\n" {opening} rest){{0,{MAX_FORCED_CALLS - 1}}}' if several else ""
    rest = f'rest: "\\n" body "\\n" {tag(dialect.closing)}'
    return "\n".join([f"calls: {first} rest{more}", rest, *rules])


class CallParser:
    """Splits an answer into text and calls. What does not parse as a call stays text."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool], several: bool = True) -> None:
        self._several = several
        self.count = 0
        self._dialect = dialect
        self._names = [tool["function"]["name"] for tool in tools]
        self._scanner = Scanner([dialect.opening] if dialect.opening else [])
        self._call: str | None = None if dialect.opening else ""
        self._space = ""  # held back, since around a call it is only layout

    def push(self, text: str, last: bool) -> tuple[str, list[Call]]:
        content, calls = "", []
        while text:
            if self._call is None:
                content += self._content(self._scanner.push(text))
                text = self._scanner.rest
                if self._scanner.found:
                    self._call, self._scanner = "", Scanner([self._dialect.opening])
            else:
                shown, found, text = self._extend(text)
                content += self._content(shown)
                calls += found
        if last:
            found = self._parse(self._call or "")
            unparsed = "" if found or self._call is None else self._dialect.opening + self._call
            content += self._content(self._scanner.flush() + unparsed)
            content += "" if self.count or calls or found else self._space
            calls += found
        calls = calls if self._several else calls[: 1 - self.count]
        self.count += len(calls)
        return content, calls

    def _extend(self, text: str) -> tuple[str, list[Call], str]:
        """Adds to the call in progress. Once it closes: its text or its calls, and what follows."""
        closing, before = self._dialect.closing, self._call or ""
        self._call = whole = before + text
        if not closing and whole.lstrip()[:1] not in ("", "{"):
            self._call = None
            return "", [], whole
        at = whole.find(closing, max(len(before) - len(closing) + 1, 0)) if closing else -1
        while at >= 0 and '"' in JSON_STRING.sub("", whole[:at]):  # the tag is inside a string
            at = whole.find(closing, at + 1)
        if at < 0:
            return "", [], ""
        self._call, found, end = None, self._parse(whole[:at]), at + len(closing)
        return "" if found else self._dialect.opening + whole[:end], found, whole[end:]

    def _content(self, text: str) -> str:
        text = self._space + text
        shown = text.rstrip()
        self._space = text[len(shown) :]
        return shown

    def _parse(self, text: str) -> list[Call]:
        calls = []
        try:
            while text := text.lstrip("; \t\r\n"):
                end = json.JSONDecoder().raw_decode(text)[1]
                call, text = parse_json(text[:end]), text[end:]
                # Outside tags, JSON with only a name is more likely an answer than a call.
                implied: Any = {} if self._dialect.opening else None
                arguments = call.get("arguments", call.get("parameters", implied))
                if call["name"] not in self._names or not isinstance(arguments, dict):
                    return []
                calls.append(Call(call["name"], _dumps(arguments, allow_nan=False)))
        except (ValueError, KeyError, AttributeError, RecursionError):
            return []
        return calls


def _dumps(value: Any, allow_nan: bool = True) -> str:
    return json.dumps(value, allow_nan=allow_nan, ensure_ascii=False)
