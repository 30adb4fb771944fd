"""The live page's feed. The engine does nothing for it unless somebody is watching."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from chairlift.engine.record import step_entry
from chairlift.engine.stepper import Step, clock
from chairlift.files.json import to_json
from chairlift.server.service import Service

MAX_WATCHERS = 32
_FRAME_SECONDS = 0.1


async def feed(service: Service) -> AsyncIterator[str]:
    """JSON lines of steps as a record has them: numbers only, and nobody's text."""
    engine, origin = service.engine, clock()
    steps: deque[Step] = deque(maxlen=256)
    watch = steps.append
    # Replaced, not changed, since the engine's thread may be going through the list.
    engine.stepper.observers = [*engine.stepper.observers, watch]
    service.watchers += 1
    try:
        while service.deadline is None:
            stats = engine.stats
            frame = {
                "now": clock() - origin,
                "model": service.api.names[0],
                "about": f"{stats.weights}, {stats.isa}, {stats.threads} threads",
                **{
                    name: getattr(stats, name)
                    for name in ("slots", "running", "waiting", "kv_usage")
                },
                "steps": [
                    step_entry(steps.popleft(), stats.slots, origin) for _ in range(len(steps))
                ],
            }
            yield to_json(frame) + "\n"
            await asyncio.sleep(_FRAME_SECONDS)
    finally:
        service.watchers -= 1
        engine.stepper.observers = [o for o in engine.stepper.observers if o is not watch]
