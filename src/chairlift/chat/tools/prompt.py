"""Tools and earlier calls as text, for templates that would leave them out."""

from collections.abc import Sequence
from typing import Any

from chairlift.chat.tools.definitions import Tool, checked_tools
from chairlift.chat.tools.dialect import to_text
from chairlift.chat.tools.dialects import FALLBACK, dialect_of, takes_tools
from chairlift.chat.tools.history import Messages, with_notice

# Without this, SmolLM2 meets every result with the same call again.
_THEN = "Once you have its result, answer the user in plain words."


def supplement(messages: Messages, template: str, tools: Any) -> tuple[Messages, Any]:
    """The messages and the tools, such that this template says all that is in them."""
    dialect = dialect_of(template) or FALLBACK
    messages = dialect.history(messages, template, tools)
    if tools and not (dialect.lists_tools or takes_tools(template)):
        messages = announce_tools(messages, checked_tools(tools))
    return messages, tools and dialect.shown(tools)


def announce_tools(messages: Messages, tools: Sequence[Tool]) -> Messages:
    """Lists the tools in the system message."""
    listing = "\n".join(to_text(tool["function"]) for tool in tools)
    form = f"To call one, answer in this form:\n{FALLBACK.example}"
    return with_notice(messages, f"You can call these functions:\n{listing}\n{form}\n{_THEN}")
