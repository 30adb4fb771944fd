"""Models that share one set of threads take turns, and a round of turns fits in the gap target."""

import math
import threading
from collections import deque
from collections.abc import Callable

from chairlift.engine.stepper import Stepper, clock

_ROUND = 0.1  # seconds, where nobody has a target
_AIM = 0.95  # of the target
_MARGIN = 1.1  # on the prediction for a model's decodes


class Turns:
    """The models that have work, in order. The first has the threads."""

    def __init__(self) -> None:
        self.queue: deque[Member] = deque()
        self.changed = threading.Condition()


class Member:
    """One model's place among them, used on its engine's thread.

    With streams, its turn is one step. With none, it is a span of time. A step that was not sized
    to fit gives way at the end of its turn.
    """

    def __init__(self, turns: Turns, stepper: Stepper) -> None:
        self._turns, self._stepper = turns, stepper
        self._scheduler, self._pacer = stepper.scheduler, stepper.scheduler.pacer
        self._ends = 0.0
        self._interrupted = False

    def wait(self) -> None:
        """Until it may take a step."""
        if self._decodes() or clock() >= self._ends:
            self._next()

    def turn(self) -> tuple[float, Callable[[], float]]:
        """For the coming step, unless that fits as it is. Only a gap target sizes a prefill."""
        if self._decodes() and (self._pacer.max_gap or not self._has_prompts()):
            return math.inf, self._next
        return self._ends - clock(), self._next

    def interrupt(self) -> None:
        """Ends its waiting for good, from any thread. No step can follow."""
        with self._turns.changed:
            self._interrupted = True
            self._turns.changed.notify_all()

    def leave(self) -> None:
        with self._turns.changed:
            if self in self._turns.queue:
                self._turns.queue.remove(self)
                self._turns.changed.notify_all()
        self._ends = 0.0

    def _next(self) -> float:
        queue, began = self._turns.queue, clock()
        with self._turns.changed:
            self.leave()
            queue.append(self)
            self._turns.changed.wait_for(lambda: queue[0] is self or self._interrupted)
            members = list(queue)
        self._stepper.waited += (waited := clock() - began)
        gaps = [member._pacer.max_gap for member in members if member._pacer.max_gap]
        whole = _AIM * min(gaps, default=_ROUND)
        seconds = self._share(members, whole)
        alone = len(members) == 1
        self._pacer.turn = min(math.inf if alone else seconds, whole - waited)
        self._ends = clock() + seconds
        return seconds

    def _share(self, members: list["Member"], whole: float) -> float:
        """Everyone's decodes come first. Those who have prompts divide what is left."""
        left = max(whole - sum(member._decodes() for member in members), 0.0)
        takers = [member for member in members if member._has_prompts()] or members
        return self._decodes() + (left / len(takers) if self in takers else 0.0)

    def _decodes(self) -> float:
        """The seconds that its streams need in every round."""
        cost = self._scheduler.cost
        lengths = [len(s.tokens) for s in list(self._scheduler.running) if s.decoding]
        return _MARGIN * cost.predict(cost.empty.plus_decodes(lengths)) if lengths else 0.0

    def _has_prompts(self) -> bool:
        scheduler = self._scheduler
        admissible = scheduler.waiting and len(scheduler.running) < scheduler.options.slots
        return bool(admissible) or not all(s.decoding for s in list(scheduler.running))
