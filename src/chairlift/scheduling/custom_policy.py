"""Policies that users write: finding one by its name, and holding it to the rules."""

import os
import pkgutil
import sys
from collections.abc import Callable
from copy import deepcopy
from math import isfinite
from numbers import Real
from typing import Any

from chairlift.errors import OptionError, brief
from chairlift.scheduling.policies import POLICIES, Chosen, Policy
from chairlift.scheduling.sequence import Sequence


def make_policy(given: object) -> Policy:
    """From the option's value. A policy may keep state, so each scheduler gets its own."""
    if isinstance(given, str):
        if given in POLICIES:
            return POLICIES[given]()
        given = _imported(given)
    if isinstance(given, Policy):
        return Checked(deepcopy(given))
    if not (isinstance(given, type) and issubclass(given, Policy)):
        raise OptionError(f"policy must be a subclass of chairlift.Policy, not {brief(given)}")
    return Checked(_called(f"{given.__name__}()", given))


def policy_name(given: object) -> str:
    if isinstance(given, str):
        return given.rpartition(":")[2]
    return given.__name__ if isinstance(given, type) else type(given).__name__


class Checked(Policy):
    """Refuses an answer that would hang the engine, or give two sequences one slot."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._name = policy, policy_name(policy)

    def rank(self, sequence: Sequence) -> float:
        rank = _called(f"{self._name}.rank", self._policy.rank, sequence)
        if not isinstance(rank, Real) or not isfinite(rank):
            raise self._broken("rank", f"must return a finite number, not {brief(rank)}")
        return float(rank)

    def admits(self, running: list[Sequence], slots: int, started: int) -> bool:
        admits = _called(f"{self._name}.admits", self._policy.admits, running[:], slots, started)
        if admits and len(running) >= slots:
            raise self._broken("admits", f"let one more start while all {slots} slots were taken")
        if not admits and not running:
            raise self._broken("admits", "let nobody start while nobody was running")
        return bool(admits)

    def choose(self, decoding: list[Sequence], prefilling: list[Sequence]) -> Chosen:
        chosen = _called(f"{self._name}.choose", self._policy.choose, decoding[:], prefilling[:])
        match chosen:
            case [[*decodes], [*prefills]]:
                self._check_among(decodes, decoding, "decoding")
                self._check_among(prefills, prefilling, "prefilling")
            case _:
                raise self._broken("choose", "must return two lists: who decodes, who prefills")
        if (decoding or prefilling) and not (decodes or prefills):
            raise self._broken("choose", "chose nobody, so no step could run")
        return decodes, prefills

    def _check_among(self, chosen: list[Any], given: list[Sequence], name: str) -> None:
        ids = set(map(id, chosen))
        if len(ids) < len(chosen):
            raise self._broken("choose", f"listed a sequence of `{name}` twice")
        if not ids <= set(map(id, given)):
            raise self._broken("choose", f"listed as {name} something that was not in `{name}`")

    def _broken(self, method: str, rule: str) -> OptionError:
        return OptionError(f"the policy's {self._name}.{method} {rule}")


def _imported(name: str) -> object:
    """As `python -m` would find it, in the current folder too."""
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    return _called(name, pkgutil.resolve_name, name)


def _called(name: str, function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception as error:
        raise OptionError(f"the policy's {name} raised {type(error).__name__}: {error}") from error
