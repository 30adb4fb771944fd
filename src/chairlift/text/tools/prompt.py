"""Tools and earlier calls as text, for templates that would leave them out."""

from collections.abc import Sequence
from typing import Any

from chairlift.text.tools.definitions import Tool, checked_tools
from chairlift.text.tools.dialects import GRANITE, HERMES, dialect_of, takes_tools, to_text

Messages = list[dict[str, Any]]

_EXAMPLE = '{"name": "...", "arguments": {...}}'


def supplement(messages: Messages, template: str, tools: Any) -> Messages:
    """Writes into the messages whatever this template would not say about tools."""
    granite = dialect_of(template) is GRANITE
    if "tool_calls" not in template:
        messages = list(map(_for_granite, messages)) if granite else spell_out_calls(messages)
    if tools and not takes_tools(template):
        return announce_tools(messages, checked_tools(tools))
    if tools and granite and messages[0]["role"] == "system":  # it replaces the template's own
        notice = f"To call tools, answer in this form:\n{GRANITE.opening}[{_EXAMPLE}]"
        return _with_notice(messages, notice)
    return messages


def spell_out_calls(messages: Messages) -> Messages:
    """Writes earlier calls and their results as plain text, in Hermes' tags."""
    plain: Messages = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        parts += (f"{HERMES.opening}\n{to_text(c)}\n{HERMES.closing}" for c in _calls(message))
        if message["role"] == "tool" and plain and plain[-1]["role"] == "user":
            parts.insert(0, plain.pop()["content"])  # some templates need roles to alternate
        plain.append(_rewritten(message, role, parts))
    return plain


def announce_tools(messages: Messages, tools: Sequence[Tool]) -> Messages:
    """Lists the tools in the system message."""
    listing = "\n".join(to_text(tool["function"]) for tool in tools)
    notice = (
        f"You can call these functions:\n{listing}\nTo call one, answer in this form:\n"
        f"{HERMES.opening}\n{_EXAMPLE}\n{HERMES.closing}"
    )
    return _with_notice(messages, notice)


def _for_granite(message: dict[str, Any]) -> dict[str, Any]:
    role = "tool_response" if message["role"] == "tool" else message["role"]
    calls = GRANITE.opening + to_text(listed) if (listed := _calls(message)) else ""
    return _rewritten(message, role, [message["content"], calls])


def _calls(message: dict[str, Any]) -> list[dict[str, Any]]:
    functions = (call["function"] for call in message.get("tool_calls", ()))
    return [{"name": f["name"], "arguments": f["arguments"]} for f in functions]


def _rewritten(message: dict[str, Any], role: str, parts: list[str]) -> dict[str, Any]:
    own = {key: value for key, value in message.items() if key != "tool_calls"}
    return own | {"role": role, "content": "\n".join(filter(None, parts))}


def _with_notice(messages: Messages, notice: str) -> Messages:
    if messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{notice}"}, *messages[1:]]
    return [{"role": "system", "content": notice}, *messages]
