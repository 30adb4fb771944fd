"""What a template refuses or drops, found by trying it, and conversations rewritten to suit it."""

from collections.abc import Callable
from functools import cached_property
from itertools import groupby
from typing import Any

from chairlift.chat.tools.history import (
    REASONING,
    SYSTEM_ROLES,
    Message,
    Messages,
    joined,
    one_call_each,
)


class TemplateCaps:
    """A conversation that the template takes as it is stays as it is."""

    def __init__(self, render: Callable[[Messages], str]) -> None:
        self._render = render
        self._known: dict[str, bool | None] = {}

    def with_calls_kept(self, messages: Messages) -> Messages:
        if not any("tool_calls" in message for message in messages) or self.keeps_calls:
            return messages
        return one_call_each(messages)

    def with_roles_kept(self, messages: Messages) -> Messages:
        if not self._keeps("user"):  # then nothing that it does with a probe says anything
            return messages
        lead = next(
            (i for i, m in enumerate(messages) if m["role"] not in SYSTEM_ROLES), len(messages)
        )
        system, rest = messages[:lead], messages[lead:]
        if any(m["role"] in SYSTEM_ROLES for m in rest) and self._loses(
            "user assistant system user"
        ):
            rest = [m | {"role": "user"} if m["role"] in SYSTEM_ROLES else m for m in rest]
        if len(system) > 1 and self._loses("system system user"):
            system = [_merged(system)]
        if rest and rest[0]["role"] == "assistant" and not self._keeps("assistant user"):
            rest = [{"role": "user", "content": ""}, *rest]
        asking = bool(rest) and rest[-1]["role"] == "user"
        if system and self._loses("system user" if asking else "system user assistant"):
            asked = rest[:1] if rest and rest[0]["role"] == "user" else []
            system, rest = [], [_merged(system + asked) | {"role": "user"}, *rest[len(asked) :]]
        return system + self._without_runs(rest)

    @cached_property
    def turn_marks(self) -> tuple[str, str]:
        """What stands between an answer and the next question, and what begins an answer."""
        try:
            prompt, text = (self._render(_probe(r)) for r in ("user", "user assistant user"))
        except Exception:  # a template is a program, and can raise anything
            return "", ""
        opening = prompt.partition(_word(0))[2]
        before, _, after = text.partition(_word(0))[2].partition(_word(1))
        between, found, _ = after.partition(_word(2))
        begins = before.removeprefix(opening) if before.startswith(opening) else ""
        return between if found else "", begins

    @cached_property
    def keeps_reasoning(self) -> bool:
        """That of a call whose result is the last message, which every such template keeps."""
        messages = _probe("user assistant tool")
        call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": {}}}
        messages[1] |= {"content": "", "tool_calls": [call]} | dict.fromkeys(REASONING, _word(1))
        messages[2]["tool_call_id"] = call["id"]
        return bool(self._shows(messages, words=2))

    @cached_property
    def keeps_calls(self) -> bool:
        """Two at once with text beside them, ids like ours, and a user right after the results."""
        calls = [
            {"id": f"call_{n}", "type": "function", "function": {"name": _word(n), "arguments": {}}}
            for n in (5, 6)
        ]
        messages = _probe("user assistant tool tool user")
        messages[1]["tool_calls"] = calls
        for result, call in zip(messages[2:4], calls, strict=True):
            result["tool_call_id"] = call["id"]
        return bool(self._shows(messages, words=7)) or not self._keeps("user")

    def _without_runs(self, messages: Messages) -> Messages:
        probes = {"user": "user user", "assistant": "user assistant assistant user"}
        written: Messages = []
        for role, group in groupby(messages, _plain_role):
            run = list(group)
            merge = len(run) > 1 and role in probes and not self._keeps(probes[role])
            written += [_merged(run)] if merge else run
        return written

    def _loses(self, roles: str) -> bool:
        """A template that passes over even a first system message does so by design."""
        return not self._keeps(roles) and self._keeps("system user") is not False

    def _keeps(self, roles: str) -> bool | None:
        if roles not in self._known:
            self._known[roles] = self._shows(messages := _probe(roles), len(messages))
        return self._known[roles]

    def _shows(self, messages: Messages, words: int) -> bool | None:
        """None if it raises."""
        try:
            text = self._render(messages)
        except Exception:  # a template is a program, and can raise anything
            return None
        return all(_word(number) in text for number in range(words))


def _word(number: int) -> str:
    return f"probe{number}x"


def _probe(roles: str) -> Messages:
    return [{"role": role, "content": _word(n)} for n, role in enumerate(roles.split())]


def _plain_role(message: Message) -> Any:
    return "tool_calls" not in message and message["role"]


def _merged(run: Messages) -> Message:
    fields = {key: value for message in reversed(run) for key, value in message.items()}
    return fields | {"content": joined(*(message["content"] for message in run))}
