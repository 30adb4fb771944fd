"""Policies that users write: finding one by its name, and holding it to the rules."""

import os
import pkgutil
import sys
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from difflib import get_close_matches
from math import isfinite
from numbers import Real
from typing import Any

from chairlift.errors import OptionError, brief
from chairlift.scheduling.policies import POLICIES, Chosen, Policy
from chairlift.scheduling.sequence import Sequence

_RETURN = "return (those that decode, those that prefill)"
_METHODS = "rank", "admits", "choose"
_FIELDS = "prompt_length", "max_tokens", "generated", "pending", "decoding"


def make_policy(given: object) -> Policy:
    """From the option's value. A policy may keep state, so each scheduler gets its own."""
    if isinstance(given, str):
        if given in POLICIES:
            return POLICIES[given]()
        given = _imported(given)
    if isinstance(given, Policy):
        return Checked(_called(f"copy of {policy_name(given)}", deepcopy, given))
    if not (isinstance(given, type) and issubclass(given, Policy)):
        raise OptionError(f"policy must be a subclass of chairlift.Policy, not {brief(given)}")
    return Checked(_called(f"{given.__name__}()", given))


def policy_name(given: object) -> str:
    if isinstance(given, str):
        return given.rpartition(":")[2]
    return given.__name__ if isinstance(given, type) else type(given).__name__


@dataclass(frozen=True, repr=False)
class SequenceView:
    """What a user's policy gets for a sequence, so that it cannot disturb the scheduler."""

    _sequence: Sequence

    def __getattr__(self, name: str) -> Any:
        if name not in _FIELDS:
            raise AttributeError(f"a sequence has no {name}, only {', '.join(_FIELDS)}")
        return getattr(self._sequence, name)

    def __repr__(self) -> str:
        return f"Sequence({', '.join(f'{name}={getattr(self, name)}' for name in _FIELDS)})"


class Checked(Policy):
    """Refuses an answer that would hang the engine, or give two sequences one slot."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._name = policy, policy_name(policy)
        others = {name for name in dir(type(policy)) if name[0] != "_"} - {*_METHODS}
        for method in _METHODS:
            if getattr(type(policy), method) is getattr(Policy, method):
                for name in get_close_matches(method, others, cutoff=0.8):
                    raise self._broken(name, f"would never be called: did you mean {method}?")

    def rank(self, sequence: Sequence) -> float:
        rank = _called(f"{self._name}.rank", self._policy.rank, SequenceView(sequence))
        if not isinstance(rank, Real) or not isfinite(rank):
            raise self._broken("rank", f"must return a finite number, not {brief(rank)}")
        return float(rank)

    def admits(self, running: list[Sequence], slots: int, started: int) -> bool:
        views = list(map(SequenceView, running))
        admits = _called(f"{self._name}.admits", self._policy.admits, views, slots, started)
        if admits is None:
            raise self._broken("admits", "must return True or False, not None")
        if admits and len(running) >= slots:
            raise self._broken("admits", f"let one more start while all {slots} slots were taken")
        if not admits and not running:
            raise self._broken("admits", "let nobody start while nobody was running")
        return bool(admits)

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        views = (list(map(SequenceView, each)) for each in (decoding, prefilling))
        match _called(f"{self._name}.choose", self._policy.choose, *views):
            case [[*decodes], [*prefills]]:
                decodes = self._among(decodes, decoding, "decoding")
                prefills = self._among(prefills, prefilling, "prefilling")
            case _:
                raise self._broken("choose", f"must return two lists: {_RETURN}")
        if (decoding or prefilling) and not (decodes or prefills):
            raise self._broken("choose", "chose nobody, so no step could run")
        return decodes, prefills

    def _among(self, chosen: list[Any], given: list[Sequence], name: str) -> list[Sequence]:
        behind = {SequenceView(sequence): sequence for sequence in given}
        if not all(isinstance(each, SequenceView) and each in behind for each in chosen):
            raise self._broken("choose", f"listed something that was not in `{name}`: {_RETURN}")
        if len(set(chosen)) < len(chosen):
            raise self._broken("choose", f"listed a sequence of `{name}` twice")
        return [behind[each] for each in chosen]

    def _broken(self, method: str, rule: str) -> OptionError:
        return OptionError(f"the policy's {self._name}.{method} {rule}")


def _imported(name: str) -> object:
    """As `python -m` would find it, in the current folder too."""
    if (module := name.partition(":")[0]).endswith(".py"):
        raise OptionError(f"policy takes a module, not a file: leave .py out of {brief(module)}")
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    return _called(name, pkgutil.resolve_name, name)


def _called(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise OptionError(f"the policy's {name} raised {type(error).__name__}: {error}") from error
