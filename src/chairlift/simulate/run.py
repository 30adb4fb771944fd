"""The real scheduler and step loop, with a cost profile in place of the model."""

from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from chairlift.backends.simulated import SimulatedBackend
from chairlift.config import EngineOptions
from chairlift.engine.record import Recorder
from chairlift.engine.stepper import Stepper
from chairlift.loading.profile import Profile
from chairlift.loading.sizing import choose_size
from chairlift.request import SamplingParams
from chairlift.scheduling.cost import KnownCosts
from chairlift.scheduling.counters import Counters
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.simulate.clients import ShareMeter
from chairlift.simulate.traffic import Targets, Traffic
from chairlift.simulate.workload import Workload

FIXED_BY_PROFILE = ("weights", "kv_cache_dtype", "backend", "isa", "threads", "revision")
NEED_A_MODEL = (
    "speculate",
    "draft_model",
    "lora",
    "save_profile",
    "cache_dir",
    "prefix_cache_dir",
    "control_tokens_in_messages",
    "max_image_tokens",
)
NOT_SIMULATED = (*NEED_A_MODEL, *FIXED_BY_PROFILE)

# Seconds for a request to reach the step loop, plus those for a token to get back. Both cross
# between threads while the cores are busy. Measured in one process: HTTP adds a little more.
HANDOFF = 0.0025
_VOCABULARY = 256  # small integers cost Python no memory


def simulate(
    workload: Workload,
    profile: Profile,
    options: EngineOptions,
    targets: Targets | None = None,
    slowdown_at: Callable[[float], float] = lambda _: 1.0,
) -> dict[str, Any]:
    """There is no text to guess from, so nothing is speculated.

    `slowdown_at` says how much slower than the profile the machine is, so many seconds in.
    """
    size = choose_size(options, profile.context, profile.layout, profile.spare_memory)
    cost = KnownCosts(profile.costs, profile.structure)
    cost.move = profile.move
    options = replace(options, speculate="off", draft_model=None)
    scheduler = Scheduler(options, size.cache(options), cost, size.scratch_blocks)
    backend = SimulatedBackend(cost.predict, profile.move)
    stepper = Stepper(scheduler, backend, backend.clock)
    traffic, clients = Traffic(workload), workload.clients
    if len(clients) > 1:
        stepper.observers.append(shares := ShareMeter(scheduler, len(clients)))

    with ExitStack() as cleanup:
        if options.record:
            cleanup.enter_context(closing(Recorder(options.record, stepper, profile.model)))
        on_the_way: deque[int] = deque()  # sent, and not yet with the scheduler
        while not traffic.done:
            if not scheduler.busy:
                wake = traffic.sent_at(on_the_way[0]) + HANDOFF if on_the_way else traffic.next_time
                backend.now = max(backend.now, wake or 0.0)
            on_the_way += traffic.due(backend.now)
            while on_the_way and traffic.sent_at(on_the_way[0]) + HANDOFF <= backend.now:
                index = on_the_way.popleft()
                if workload.requests[index].input < size.max_model_len:
                    sent = traffic.sent_at(index)
                    scheduler.add(_sequence(workload, index, size.max_model_len, sent))
                else:
                    traffic.ended(index, f"the prompt exceeds the context of {size.max_model_len}")
            cost.slowdown = slowdown_at(backend.now)
            for sequence, _, sampled in stepper.step().progress if scheduler.busy else ():
                traffic.record_tokens(sequence.request_id, backend.now, len(sampled))
                if sequence.finish_reason:
                    traffic.ended(sequence.request_id)
    figures = traffic.figures(targets)
    if len(clients) > 1:
        figures["clients"] = [
            {"client": client.name, "weight": client.weight, "share": shares.share(client.name)}
            | traffic.figures_of(client.name)
            for client in clients
        ]
    used = stepper.slot_utilization
    return figures | engine_figures(scheduler.counters, profile.layout.swap_bytes, used)


def simulate_range(
    workload: Workload, profile: Profile, options: EngineOptions, targets: Targets | None = None
) -> dict[str, Any]:
    """The figures, and under "range" the least and the most to expect of each time and rate.

    Queues magnify a change of speed, so the slower and the faster machine are simulated too.
    """
    figures, factor = simulate(workload, profile, options, targets), 1 + profile.spread
    unrecorded = replace(options, record=None)
    others = [simulate(workload, profile.slower(f), unrecorded) for f in (factor, 1 / factor)]
    ranges = {}
    for key, value in figures.items():
        if key == "seconds" or key.endswith(("_s", "_ms")):
            values = [value * factor, value / factor, *(other[key] for other in others)]
            ranges[key] = [min(values), max(values)]
    return figures | {"range": ranges}


def engine_figures(counters: Counters, swap_bytes: int, utilization: float) -> dict[str, Any]:
    shown = ("steps", "cached_tokens", "preemptions", "recomputed_tokens", "accepted_tokens")
    return {
        **{name: getattr(counters, name) for name in shown},
        "swapped_mb": counters.swapped_blocks * swap_bytes / 1e6,
        "slot_utilization": utilization,
    }


def _sequence(workload: Workload, index: int, max_model_len: int, sent: float) -> Sequence:
    request = workload.requests[index]
    return Sequence(
        workload.prompt(index, _VOCABULARY),
        limit=min(request.input + request.output, max_model_len),
        params=SamplingParams(priority=request.priority),
        request_id=index,
        client=request.client,
        arrived_at=sent,
    )
