"""Schedules in which every iteration costs the same and prefill is free."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from chairlift.backends.simulated import SimulatedBackend
from chairlift.cache.layout import blocks_for
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.sizing import Size
from chairlift.engine.stepper import Stepper
from chairlift.errors import OptionError, brief
from chairlift.scheduling.cost import Costs, KnownCosts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Structure

MAX_TOKENS = 1_000_000


@dataclass(frozen=True)
class Schedule:
    slots: int
    placements: list[tuple[int, range]]  # for each request its slot, and its iterations from 0

    def figures(self) -> dict[str, Any]:
        finish = [iterations.stop for _, iterations in self.placements]
        active = sum(len(iterations) for _, iterations in self.placements)
        capacity = max(finish, default=0) * self.slots
        return {
            "iterations": max(finish, default=0),
            "active": active,
            "capacity": capacity,
            "utilization": active / capacity if capacity else 0.0,
            "finish": finish,
        }


def schedule(
    policy: str, lengths: Iterable[int], arrivals: Iterable[int] | None, slots: int
) -> Schedule:
    """A prompt of one token makes prefill free: its step already gives the first output."""
    lengths = _whole_numbers("lengths", lengths, 1)
    arrivals = [0] * len(lengths) if arrivals is None else _whole_numbers("arrivals", arrivals, 0)
    if len(arrivals) != len(lengths):
        raise OptionError(f"there are {len(lengths)} lengths but {len(arrivals)} arrivals")
    if sum(lengths) > MAX_TOKENS:
        raise OptionError(f"the lengths add up to more than {MAX_TOKENS:,}")
    options = EngineOptions(
        policy=policy, slots=slots, prefill_budget=65536, prefix_cache=False, speculate="off"
    )
    blocks = options.slots * (blocks_for(max(lengths, default=0)) + 1)
    cost = KnownCosts(Costs(*[1.0] * len(Costs._fields)), Structure())
    scheduler = Scheduler(options, Size(blocks, blocks * BLOCK).cache(options), cost)
    backend = SimulatedBackend(lambda shape: 1.0)
    stepper = Stepper(scheduler, backend, backend.clock)

    coming = deque(sorted(range(len(lengths)), key=arrivals.__getitem__))
    placements, now = [(0, range(0))] * len(lengths), 0
    while coming or scheduler.busy:
        now = now if scheduler.busy else max(now, arrivals[coming[0]])
        while coming and arrivals[coming[0]] <= now:
            index = coming.popleft()
            scheduler.add(Sequence([0], limit=1 + lengths[index], request_id=index))
        for chunk in stepper.step().plan.chunks:
            if not chunk.decode:
                index = chunk.sequence.request_id
                placements[index] = (chunk.slot or 0, range(now, now + lengths[index]))
        now += 1
    return Schedule(options.slots, placements)


def simulate_static(lengths: Iterable[int], slots: int) -> dict[str, Any]:
    """The figures when a group starts together, and nobody joins until its last one ends."""
    return schedule("static", lengths, None, slots).figures()


def simulate_continuous(lengths: Iterable[int], slots: int) -> dict[str, Any]:
    """The figures when a free slot is refilled before every iteration."""
    return schedule("continuous", lengths, None, slots).figures()


def with_arrivals(lengths: Iterable[int], arrivals: Iterable[int], slots: int) -> dict[str, Any]:
    """Continuous batching, where request i can start from iteration arrivals[i], counted from 0."""
    return schedule("continuous", lengths, arrivals, slots).figures()


def _whole_numbers(name: str, values: Iterable[Any], least: int) -> list[int]:
    values = list(values)
    for value in values:
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise OptionError(f"{name} must be whole numbers from {least} up, not {brief(value)}")
    return [int(value) for value in values]
