"""The live page's feed. The engine does nothing for it unless somebody is watching."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncIterator
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from chairlift.backends.noise import mix
from chairlift.engine.engine import Engine
from chairlift.engine.record import step_entry
from chairlift.engine.stepper import Step, clock
from chairlift.files.json import to_json
from chairlift.scheduling.plan import Chunk
from chairlift.scheduling.sequence import Sequence
from chairlift.server.service import Service

MAX_WATCHERS = 32  # for each client
_FRAME_SECONDS = 0.1
_BACKLOG = 256  # steps
_PAGE_SEEDS = range(0x1C4A1 << 32, 0x1C4A2 << 32)  # exact in JavaScript, and nobody else's choice

Fields = dict[str, Any]


async def feed(service: Service, client: str, model: str | None = None) -> AsyncIterator[str]:
    """JSON lines of steps: numbers only, and nobody's text."""
    target = service.api.resolve(model)
    engine = service.served[target.intake].engine
    view = (_OperatorView if client in service.operators else _ClientView)(engine, client)
    steps: deque[Step] = deque(maxlen=_BACKLOG)
    watch = steps.append
    # Replaced, not changed, since the engine's thread may be going through the list.
    engine.stepper.observers = [*engine.stepper.observers, watch]
    service.watchers[client] += 1
    try:
        while service.deadline is None:
            stats, fault = engine.stats, service.fault()
            recent = [steps.popleft() for _ in range(len(steps))]
            threads = "1 thread" if stats.threads == 1 else f"{stats.threads} threads"
            frame = {
                "now": clock() - view.origin,
                "model": target.name,
                "about": f"{stats.weights}, {stats.isa}, {threads}",
                "slots": stats.slots,
                **view.figures(),
                "fault": fault and str(fault),
                "steps": view.entries(recent),
                "seeds": [_PAGE_SEEDS.start, _PAGE_SEEDS.stop],
                "marked": view.marked(recent),
            }
            yield to_json(frame) + "\n"
            await asyncio.sleep(_FRAME_SECONDS)
    finally:
        service.watchers[client] -= 1
        engine.stepper.observers = [o for o in engine.stepper.observers if o is not watch]


class _View(ABC):
    """What one client's page is told of an engine."""

    def __init__(self, engine: Engine, client: str) -> None:
        self.origin = clock()
        self._engine, self._client = engine, client

    @abstractmethod
    def figures(self) -> Fields: ...

    @abstractmethod
    def entries(self, steps: list[Step]) -> list[Fields]: ...

    def marked(self, steps: list[Step]) -> list[Fields]:
        """What lets a page match its cards to lanes."""
        latest = {chunk.sequence: chunk for step in steps for chunk in self._chunks(step)}
        return [
            {
                "request": self._number(sequence),
                "seed": seed,
                "choice": choice,
                "read": self._read(chunk),
                "prompt": sequence.prompt_length,
                "limit": sequence.limit - sequence.prompt_length,
            }
            for sequence, chunk in latest.items()
            if (seed := sequence.params.seed or 0) in _PAGE_SEEDS
            for choice in range(sequence.params.n)
            if sequence.seed == mix(seed, choice)
        ]

    def _chunks(self, step: Step) -> list[Chunk]:
        """Those of the client that is watching."""
        return [chunk for chunk in step.plan.chunks if chunk.sequence.client.name == self._client]

    @abstractmethod
    def _number(self, sequence: Sequence) -> int: ...

    @abstractmethod
    def _read(self, chunk: Chunk) -> int | None:
        """The tokens of its prompt that have been computed."""


class _OperatorView(_View):
    """Every client's requests, in steps as a record has them."""

    def figures(self) -> Fields:
        stats, began = self._engine.stats, self._engine.step_began
        return {
            "running": stats.running,
            "waiting": stats.waiting,
            "kv_usage": stats.kv_usage,
            "in_step": 0.0 if began is None else clock() - began,
        }

    def entries(self, steps: list[Step]) -> list[Fields]:
        """`sampled` gives gaps between one request's tokens, which may be many steps long."""
        return [
            step_entry(step, self._engine.options.slots, self.origin)
            | {"sampled": [each.sequence.serial for each in step.progress if each.sampled]}
            for step in steps
        ]

    def _number(self, sequence: Sequence) -> int:
        return sequence.serial

    def _read(self, chunk: Chunk) -> int | None:
        return min(chunk.start + len(chunk.tokens), chunk.sequence.prompt_length)


class _ClientView(_View):
    """One client's requests, as if there were no others.

    Slots and serial numbers would count the others' requests, so it has its own of both. A chunk's
    size is left out, since that is what the others' prompts have left of a step.
    """

    def __init__(self, engine: Engine, client: str) -> None:
        super().__init__(engine, client)
        self._numbers: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()
        self._counter = count()
        self._lanes: dict[Sequence, int] = {}

    def figures(self) -> Fields:
        queue = self._engine.scheduler.queue.clients.get(self._client)
        running, waiting = (len(queue.running), len(queue.waiting)) if queue else (0, 0)
        return {"running": running, "waiting": waiting, "kv_usage": None, "in_step": None}

    def entries(self, steps: list[Step]) -> list[Fields]:
        return [self._entry(step, chunks) for step in steps if (chunks := self._chunks(step))]

    def _entry(self, step: Step, chunks: list[Chunk]) -> Fields:
        kinds = {chunk.sequence: "decode" if chunk.decode else "prefill" for chunk in chunks}
        self._assign_lanes(list(kinds))
        sampled = [each for each in step.progress if each.sampled and each.sequence in kinds]
        return {
            "start": round(step.start - self.origin, 6),
            "end": round(step.end - self.origin, 6),
            "work": [[self._lanes[s], self._number(s), kind] for s, kind in kinds.items()],
            "output": sum(len(each.sampled) for each in sampled),
            "sampled": [self._number(each.sequence) for each in sampled],
        }

    def _assign_lanes(self, working: list[Sequence]) -> None:
        present = set(working)
        self._lanes = {
            s: lane for s, lane in self._lanes.items() if s.slot is not None or s in present
        }
        taken = set(self._lanes.values())
        free = (lane for lane in count() if lane not in taken)
        self._lanes |= {s: next(free) for s in working if s not in self._lanes}

    def _number(self, sequence: Sequence) -> int:
        if sequence not in self._numbers:
            self._numbers[sequence] = next(self._counter)
        return self._numbers[sequence]

    def _read(self, chunk: Chunk) -> int | None:
        return None
