"""Which model steps next. They share one set of threads, and a round fits in the gap target."""

import math
from typing import NamedTuple

from chairlift.engine.runner import ModelRunner
from chairlift.engine.stepper import clock

_ROUND = 0.1  # seconds, where nobody has a target
_AIM = 0.95  # of the target
_MARGIN = 1.1  # on the prediction for a model's decodes
_LEAST_SPARE = 0.1  # of the decodes' time is for prompts, which would starve in a full round


class Turn(NamedTuple):
    runner: ModelRunner
    deadline: float  # at which its step has to stop, to be resumed in its next turn


class Rotation:
    """A model with streams takes one step in its turn. One with none takes a span of time."""

    def __init__(self) -> None:
        self._current: ModelRunner | None = None
        self._turn_ends = 0.0
        self._waiting_since: dict[ModelRunner, float] = {}  # in the order of their turns

    def next(self, runners: list[ModelRunner]) -> Turn | None:
        """None if none has work."""
        busy = [runner for runner in runners if runner.busy]
        if not busy:
            self._current, self._waiting_since = None, {}
            return None
        if len(runners) > 1:  # even if the others are idle, since a request may come at any time
            turn = self._among(busy)
        else:
            turn = Turn(busy[0], math.inf)
            turn.runner.scheduler.pacer.turn = math.inf
        if turn.runner is not self._current:
            turn.runner.stepper.restart_timer()
            self._current = turn.runner
        return turn

    def _among(self, busy: list[ModelRunner]) -> Turn:
        now, previous = clock(), self._current
        waiting = {runner: since for runner, since in self._waiting_since.items() if runner in busy}
        for runner in busy:
            if runner is not previous:
                waiting.setdefault(runner, now)
        self._waiting_since = waiting
        decodes = {runner: _MARGIN * runner.scheduler.decode_seconds() for runner in busy}
        if previous in decodes:
            if now < self._turn_ends and not (decodes[previous] or previous.stepper.unfinished):
                return Turn(previous, self._turn_ends)
            waiting[previous] = now

        runner = next(iter(waiting))
        self._turn_ends = now + _allot(runner, decodes, waited=now - waiting.pop(runner))
        scheduler = runner.scheduler
        if decodes[runner] and (scheduler.pacer.max_gap or not scheduler.has_prompts):
            return Turn(runner, math.inf)  # decodes fit as they are, and a target sizes any prefill
        return Turn(runner, self._turn_ends)


def _allot(runner: ModelRunner, decodes: dict[ModelRunner, float], waited: float) -> float:
    """A turn's seconds. Everyone's decodes come first, and those with prompts divide the rest."""
    gaps = [each.scheduler.pacer.max_gap for each in decodes if decodes[each]]
    whole = _AIM * min(filter(None, gaps), default=_ROUND)
    takers = [each for each in decodes if each.scheduler.has_prompts] or [*decodes]
    seconds = decodes[runner]
    if runner in takers:
        decoding = sum(decodes.values())
        seconds += max(whole - decoding, _LEAST_SPARE * decoding) / len(takers)
    runner.scheduler.pacer.turn = min(seconds if len(decodes) > 1 else math.inf, whole - waited)
    return seconds
