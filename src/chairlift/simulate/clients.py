"""What each client had of the machine, in the steps in which all of them had a queue."""

from collections import defaultdict

from chairlift.engine.stepper import Step
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.shares import divided


class ShareMeter:
    def __init__(self, scheduler: Scheduler, clients: int) -> None:
        self._scheduler, self._clients = scheduler, clients
        self._seconds: dict[str, float] = defaultdict(float)

    def __call__(self, step: Step) -> None:
        clients = self._scheduler.queue.clients.values()
        queues = sum(last.admitted_at is None for each in clients for last in each.waiting[-1:])
        if queues == self._clients and step.plan.chunks:
            parts = divided(step.end - step.start, step.plan.chunks, self._scheduler.cost)
            for sequence, seconds in parts:
                self._seconds[sequence.client.name] += seconds

    def share(self, name: str) -> float | None:
        total = sum(self._seconds.values())
        return self._seconds[name] / total if total else None
