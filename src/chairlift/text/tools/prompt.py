"""Tools and earlier calls as text, for templates that would leave them out."""

from collections.abc import Sequence
from typing import Any

from chairlift.text.tools.definitions import Tool
from chairlift.text.tools.dialects import HERMES, to_text


def spell_out_calls(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Writes earlier calls and their results as plain text, for a template that would drop them."""
    plain: list[dict[str, Any]] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool":
            role, parts = "user", [f"<tool_response>\n{message['content']}\n</tool_response>"]
        for function in (call["function"] for call in message.get("tool_calls", ())):
            call = to_text({"name": function["name"], "arguments": function["arguments"]})
            parts.append(f"{HERMES.opening}\n{call}\n{HERMES.closing}")
        if message["role"] == "tool" and plain and plain[-1]["role"] == "user":
            parts.insert(0, plain.pop()["content"])  # some templates need roles to alternate
        own = {key: value for key, value in message.items() if key != "tool_calls"}
        plain.append(own | {"role": role, "content": "\n".join(filter(None, parts))})
    return plain


def announce_tools(messages: list[dict[str, Any]], tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Lists the tools in the system message, for a template that would not."""
    listing = "\n".join(to_text(tool["function"]) for tool in tools)
    notice = (
        f"You can call these functions:\n{listing}\nTo call one, answer in this form:\n"
        f'{HERMES.opening}\n{{"name": "...", "arguments": {{...}}}}\n{HERMES.closing}'
    )
    if messages[0]["role"] in ("system", "developer"):
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{notice}"}, *messages[1:]]
    return [{"role": "system", "content": notice}, *messages]
