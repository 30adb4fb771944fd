"""Schedules in which every iteration costs the same."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from operator import add
from typing import Any

from chairlift.backends.simulated import SimulatedBackend
from chairlift.cache.layout import blocks_for
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.stepper import Stepper
from chairlift.errors import OptionError, brief
from chairlift.loading.sizing import Size
from chairlift.scheduling.cost import Costs, KnownCosts
from chairlift.scheduling.plan import Chunk
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Structure
from chairlift.simulate.table import MAX_COLUMNS

MAX_TOKENS = 1_000_000
MAX_PROMPT = 65536  # the largest prefill budget


@dataclass
class Schedule:
    slots: int
    finish: list[int]  # each request's last iteration, counted from 1
    active: int = 0  # pairs of a request and an iteration in which it ran
    cells: dict[tuple[int, int], int] = field(default_factory=dict)  # by slot and early iteration

    def figures(self) -> dict[str, Any]:
        iterations = max(self.finish, default=0)
        capacity = iterations * self.slots
        return {
            "iterations": iterations,
            "active": self.active,
            "capacity": capacity,
            "utilization": self.active / capacity if capacity else 0.0,
            "finish": self.finish,
        }


def steps(
    policy: object,
    lengths: Iterable[int],
    arrivals: Iterable[int] | None,
    slots: int,
    prompts: Iterable[int] | None = None,
    budget: int = MAX_PROMPT,
) -> Iterator[tuple[int, list[Chunk]]]:
    """Each with its number. A prompt of one token is free: its step gives the first output."""
    lengths = _whole_numbers("lengths", lengths, 1)
    arrivals = [0] * len(lengths) if arrivals is None else _whole_numbers("arrivals", arrivals, 0)
    prompts = [1] * len(lengths) if prompts is None else _whole_numbers("prompts", prompts, 1)
    for name, values in (("arrivals", arrivals), ("prompts", prompts)):
        if len(values) != len(lengths):
            raise OptionError(f"there are {len(lengths)} lengths but {len(values)} {name}")
    if sum(lengths) + sum(prompts) - len(prompts) > MAX_TOKENS:
        raise OptionError(f"the lengths add up to more than {MAX_TOKENS:,}")
    options = EngineOptions(
        policy=policy, slots=slots, prefill_budget=budget, prefix_cache=False, speculate="off"
    )
    blocks = (options.slots + 1) * (blocks_for(max(map(add, lengths, prompts), default=0)) + 1)
    cost = KnownCosts(Costs(*[1.0] * len(Costs._fields)), Structure())
    scheduler = Scheduler(options, Size(blocks, blocks * BLOCK).cache(options), cost)
    backend = SimulatedBackend(lambda shape: 1.0)
    stepper = Stepper(scheduler, backend, backend.clock)

    coming, now = deque(sorted(range(len(lengths)), key=arrivals.__getitem__)), 0
    while coming or scheduler.busy:
        now = now if scheduler.busy else max(now, arrivals[coming[0]])
        while coming and arrivals[coming[0]] <= now:
            i = coming.popleft()
            scheduler.add(Sequence([0] * prompts[i], limit=prompts[i] + lengths[i], request_id=i))
        yield now, stepper.step().plan.chunks
        now += 1


def schedule(
    policy: object, lengths: Iterable[int], arrivals: Iterable[int] | None, slots: int
) -> Schedule:
    lengths = list(lengths)
    made = Schedule(EngineOptions(slots=slots).slots, [0] * len(lengths))
    for now, chunks in steps(policy, lengths, arrivals, slots):
        made.active += len(chunks)
        for chunk in chunks:
            made.finish[chunk.sequence.request_id] = now + 1
            if now < MAX_COLUMNS:
                made.cells[row_of(chunk, slots), now] = chunk.sequence.request_id
    return made


def row_of(chunk: Chunk, slots: int) -> int:
    """Its slot. A prompt that runs ahead of a free one is drawn below them all."""
    return slots if chunk.slot is None else chunk.slot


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
