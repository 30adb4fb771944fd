"""The live page's feed. The engine does nothing for it unless somebody is watching."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from chairlift.engine.engine import Engine
from chairlift.engine.stats import ModelStatus, Stats
from chairlift.engine.stepper import clock
from chairlift.files.json import to_json
from chairlift.messages import EngineRequest, GenerationRequest, SequenceStats, StepStats
from chairlift.server.registry import State
from chairlift.server.service import Service

MAX_WATCHERS = 32  # for each client
_FRAME_SECONDS = 0.1
_BACKLOG = 256  # steps
_PAGE_SEEDS = range(0x1C4A1 << 32, 0x1C4A2 << 32)  # exact in JavaScript, and nobody else's choice

Fields = dict[str, Any]

_NO_FIGURES = {"running": 0, "waiting": 0, "kv_usage": 0.0, "in_step": None}
_UNLOADED = {
    State.KNOWN: "not loaded yet",
    State.LOADING: "loading",
    State.DRAINING: "unloading",
    State.FAILED: "could not be loaded",
}


async def feed(service: Service, client: str, model: str | None = None) -> AsyncIterator[str]:
    """JSON lines of steps: numbers only, and nobody's text."""
    listing, adapter = service.models.find(model)
    engine, name = service.engine, listing.name
    view = (_OperatorView if client in service.operators else _ClientView)(engine, client)
    steps: deque[StepStats] = deque(maxlen=_BACKLOG)
    unsubscribe = engine.subscribe(lambda step: steps.append(step) if step.model == name else None)
    service.watchers[client] += 1
    try:
        while service.deadline is None:
            fault, recent = service.fault(name), [steps.popleft() for _ in range(len(steps))]
            status = engine.status(name) if name in service.registry.loaded else None
            slots = status.stats.slots if status else 0
            about = _about(status.stats) if status else _UNLOADED[service.registry.state_of(name)]
            frame = {
                "now": clock() - view.origin,
                "model": adapter or name,
                "about": about,
                "loaded": list(service.registry.loaded),
                "slots": slots,
                **(view.figures(status) if status else _NO_FIGURES),
                "fault": fault and str(fault),
                "steps": view.entries(recent, slots),
                "seeds": [_PAGE_SEEDS.start, _PAGE_SEEDS.stop],
                "marked": view.marked(recent),
            }
            yield to_json(frame) + "\n"
            await asyncio.sleep(_FRAME_SECONDS)
    finally:
        service.watchers[client] -= 1
        unsubscribe()


def _about(stats: Stats) -> str:
    threads = "1 thread" if stats.threads == 1 else f"{stats.threads} threads"
    return f"{stats.weights}, {stats.isa}, {threads}"


class _View(ABC):
    """What one client's page is told of a model."""

    def __init__(self, engine: Engine, client: str) -> None:
        self.origin = clock()
        self._engine, self._client = engine, client

    @abstractmethod
    def figures(self, status: ModelStatus) -> Fields: ...

    @abstractmethod
    def entries(self, steps: list[StepStats], slots: int) -> list[Fields]: ...

    def marked(self, steps: list[StepStats]) -> list[Fields]:
        """What lets a page match its cards to lanes."""
        latest = {work.serial: work for step in steps for work in self._clients_work(step)}
        return [
            {
                "request": self._number(work),
                "seed": request.params.seed,
                "choice": work.choice,
                "read": self._read(work),
                "prompt": len(request.tokens),
                "limit": request.limit - len(request.tokens),
            }
            for work in latest.values()
            if isinstance(request := work.request, GenerationRequest)
            and (request.params.seed or 0) in _PAGE_SEEDS
        ]

    def _clients_work(self, step: StepStats) -> list[SequenceStats]:
        """What was computed for the client that is watching."""
        return [w for w in step.work if w.request.client.name == self._client and w.tokens]

    def _entry(self, step: StepStats, work: list[SequenceStats]) -> Fields:
        """`sampled` gives gaps between one request's tokens, which may be many steps long."""
        return {
            "start": round(step.start - self.origin, 6),
            "end": round(step.end - self.origin, 6),
            "output": sum(len(each.sampled) for each in work),
            "sampled": [self._number(each) for each in work if each.sampled],
        }

    @abstractmethod
    def _number(self, work: SequenceStats) -> int: ...

    @abstractmethod
    def _read(self, work: SequenceStats) -> int | None:
        """The tokens of its prompt that have been computed."""


class _OperatorView(_View):
    """Every client's requests, in steps as a record has them."""

    def figures(self, status: ModelStatus) -> Fields:
        stats, began = status.stats, self._engine.step_began
        return {
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_usage": stats.kv_usage,
            "in_step": 0.0 if began is None else clock() - began,
        }

    def entries(self, steps: list[StepStats], slots: int) -> list[Fields]:
        entries = []
        for step in steps:
            work = [
                [slots if w.slot is None else w.slot, w.serial, w.kind, w.tokens] for w in step.work
            ]
            queue = {"waiting": step.waiting, "kv": round(step.kv_usage, 4)}
            entries.append(self._entry(step, step.work) | {"work": work} | queue)
        return entries

    def _number(self, work: SequenceStats) -> int:
        return work.serial

    def _read(self, work: SequenceStats) -> int | None:
        return min(work.start + work.tokens, len(work.request.tokens))


class _ClientView(_View):
    """One client's requests, as if there were no others.

    Slots and serial numbers would count the others' requests, so it has its own of both. A chunk's
    size is left out, since that is what the others' prompts have left of a step.
    """

    def __init__(self, engine: Engine, client: str) -> None:
        super().__init__(engine, client)
        self._numbers: WeakKeyDictionary[EngineRequest, dict[int, int]] = WeakKeyDictionary()
        self._counter = count()
        self._lanes: dict[int, int] = {}  # by serial number

    def figures(self, status: ModelStatus) -> Fields:
        running, waiting = status.clients.get(self._client, (0, 0))
        return {"running": running, "waiting": waiting, "kv_usage": None, "in_step": None}

    def entries(self, steps: list[StepStats], slots: int) -> list[Fields]:
        entries = []
        for step in steps:
            if work := self._clients_work(step):
                self._assign_lanes([each.serial for each in work], step)
                entries.append(self._entry(step, work) | {"work": [*map(self._shown, work)]})
        return entries

    def _shown(self, work: SequenceStats) -> list[Any]:
        kind = "prefill" if work.kind == "prefill" else "decode"
        return [self._lanes[work.serial], self._number(work), kind]

    def _assign_lanes(self, working: list[int], step: StepStats) -> None:
        present = {*working, *step.running}
        self._lanes = {serial: lane for serial, lane in self._lanes.items() if serial in present}
        taken = set(self._lanes.values())
        free = (lane for lane in count() if lane not in taken)
        self._lanes |= {serial: next(free) for serial in working if serial not in self._lanes}

    def _number(self, work: SequenceStats) -> int:
        numbers = self._numbers.setdefault(work.request, {})
        if work.choice not in numbers:
            numbers[work.choice] = next(self._counter)
        return numbers[work.choice]

    def _read(self, work: SequenceStats) -> int | None:
        return None
