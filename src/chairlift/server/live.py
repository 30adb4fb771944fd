"""The live page's feed. The engine does nothing for it unless somebody is watching."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from chairlift.backends.noise import mix
from chairlift.engine.record import step_entry
from chairlift.engine.stepper import Step, clock
from chairlift.files.json import to_json
from chairlift.server.service import Service

MAX_WATCHERS = 32
_FRAME_SECONDS = 0.1
_BACKLOG = 256  # steps
_FIGURES = ("slots", "running", "waiting", "kv_usage")
_PAGE_SEEDS = range(0x1C4A1 << 32, 0x1C4A2 << 32)  # exact in JavaScript, and nobody else's choice


async def feed(service: Service, model: str | None = None) -> AsyncIterator[str]:
    """JSON lines of steps as a record has them: numbers only, and nobody's text."""
    target, origin = service.api.resolve(model), clock()
    engine = service.served[target.intake].engine
    steps: deque[Step] = deque(maxlen=_BACKLOG)
    watch = steps.append
    # Replaced, not changed, since the engine's thread may be going through the list.
    engine.stepper.observers = [*engine.stepper.observers, watch]
    service.watchers += 1
    try:
        while service.deadline is None:
            stats, began, fault = engine.stats, engine.step_began, service.fault()
            recent = [steps.popleft() for _ in range(len(steps))]
            threads = f"{stats.threads} thread{'s' * (stats.threads > 1)}"
            frame = {
                "now": clock() - origin,
                "model": target.name,
                "about": f"{stats.weights}, {stats.isa}, {threads}",
                **{name: getattr(stats, name) for name in _FIGURES},
                "fault": fault and str(fault),
                "in_step": 0.0 if began is None else clock() - began,
                "steps": [step_entry(s, stats.slots, origin) | _sampled(s) for s in recent],
                "seeds": [_PAGE_SEEDS.start, _PAGE_SEEDS.stop],
                "marked": _marked(recent),
            }
            yield to_json(frame) + "\n"
            await asyncio.sleep(_FRAME_SECONDS)
    finally:
        service.watchers -= 1
        engine.stepper.observers = [o for o in engine.stepper.observers if o is not watch]


def _sampled(step: Step) -> dict[str, list[int]]:
    """A gap is the time between one request's tokens, which a preemption makes many steps long."""
    return {"sampled": [each.sequence.serial for each in step.progress if each.sampled]}


def _marked(steps: list[Step]) -> list[dict[str, Any]]:
    """What lets a page match its cards to lanes. It says nothing of any other client's request."""
    latest = {chunk.sequence: chunk for step in steps for chunk in step.plan.chunks}
    return [
        {
            "request": sequence.serial,
            "seed": seed,
            "choice": choice,
            "read": min(chunk.start + len(chunk.tokens), sequence.prompt_length),
            "prompt": sequence.prompt_length,
            "limit": sequence.limit - sequence.prompt_length,
        }
        for sequence, chunk in latest.items()
        if (seed := sequence.params.seed or 0) in _PAGE_SEEDS
        for choice in range(sequence.params.n)
        if sequence.seed == mix(seed, choice)
    ]
