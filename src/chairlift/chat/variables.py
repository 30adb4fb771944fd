"""A template's variables, and a warning for those that would do nothing."""

import difflib
import logging
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from chairlift.errors import RequestError, brief
from chairlift.request import SamplingParams

log = logging.getLogger("chairlift")

_OURS = {"tools", "add_generation_prompt", "continue_final_message", "add_special_tokens"}
_SAMPLING = [field.name for field in fields(SamplingParams)]
_MOST_WARNINGS = 64


def switch(variables: Mapping[str, Any], name: str, default: bool = False) -> bool:
    if not isinstance(value := variables.get(name), bool | None):
        raise RequestError(f"{name} must be true or false, not {brief(value)}", param=name)
    return default if value is None else value


class Unread:
    """Warns once for each name."""

    def __init__(self, read: Collection[str], can_think: bool) -> None:
        self.can_think = can_think
        self._read = read
        self._warned: set[str] = set()

    def check(self, variables: Mapping[str, Any]) -> None:
        for name in variables.keys() - self._read - _OURS - self._warned:
            # The engine itself sees to it, unless a model that cannot think is asked to.
            met = name == "enable_thinking" and (self.can_think or variables[name] is False)
            if not met and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(name)
                log.warning("the chat template never reads %s: %s", brief(name), self._remedy(name))

    def _remedy(self, name: str) -> str:
        if name == "enable_thinking":
            return "this is not a reasoning model, so it answers without thinking"
        known = [*_SAMPLING, "params", "sampling_params", *self._read]
        match difflib.get_close_matches(str(name)[:80], known, n=1, cutoff=0.8):
            case ["params" | "sampling_params"]:
                return "pass a SamplingParams as params"
            case [meant] if meant in _SAMPLING:
                return f"pass it as params=SamplingParams({meant}=...)"
            case [meant]:
                return f"did you mean {meant}?"
        return "leave it out"
