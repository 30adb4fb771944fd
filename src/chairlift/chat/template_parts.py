"""Pictures in a chat template, which writes a placeholder for each part of type `image`."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from chairlift.chat.marks import split_at_marks
from chairlift.chat.tools.history import Message
from chairlift.errors import RequestError

Context = dict[str, Any]

_WORD = "probe0x"


class PartsRenderer:
    """A user's pictures go through the template, as in transformers, and come out as marks again.

    Templates drop or refuse those of other roles, so there a mark stays in the text.
    """

    def __init__(self, render: Callable[[Context], str], defaults: Context, placeholder: str):
        self._render, self._defaults, self._placeholder = render, defaults, placeholder

    def render(self, context: Context) -> str:
        messages = context["messages"]
        asked = (split_at_marks(m["content"]) for m in messages if m["role"] == "user")
        if marks := [mark for pieces in asked for mark in pieces[1::2]]:
            given = [self._in_parts(m) if m["role"] == "user" else self._plain(m) for m in messages]
            first, *rest = self._tried(context | {"messages": given}).split(self._placeholder)
            if len(rest) == len(marks):  # or it knows no pictures, or a message spells one
                return first + "".join(map(str.__add__, marks, rest))
        return self._render(context | {"messages": list(map(self._plain, messages))})

    def _in_parts(self, message: Message) -> Message:
        if len(pieces := split_at_marks(message["content"])) == 1:
            return self._plain(message)
        parts = (
            {"type": "image"} if index % 2 else {"type": "text", "text": piece}
            for index, piece in enumerate(pieces)
            if piece
        )
        return message | {"content": list(parts)}

    def _plain(self, message: Message) -> Message:
        if not self._needs_parts or not isinstance(message.get("content"), str):
            return message
        return message | {"content": [{"type": "text", "text": message["content"]}]}

    @cached_property
    def _needs_parts(self) -> bool:
        """Some templates write nothing for a content that is a text."""

        def shows(content: Any) -> bool:
            messages = [{"role": "user", "content": content}]
            return _WORD in self._tried(self._defaults | {"messages": messages})

        return not shows(_WORD) and shows([{"type": "text", "text": _WORD}])

    def _tried(self, context: Context) -> str:
        try:
            return self._render(context)
        except RequestError:
            return ""
