"""Who goes next, and who makes way."""

import random

import pytest
from rigs import Rig

from chairlift.backends.simulated import SimulatedBackend
from chairlift.config import EngineOptions
from chairlift.engine.stepper import Stepper
from chairlift.loading.sizing import Size
from chairlift.scheduling.client import Client
from chairlift.scheduling.cost import Costs, KnownCosts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Structure


@pytest.mark.parametrize("size", [200, 600])
def test_a_large_request_is_not_starved_by_small_ones(size):
    rig = Rig(blocks=20, slots=4)
    rig.add(20, 9)
    rig.run(1)
    large = rig.add(size, 3)
    for _ in range(400):
        rig.add(20, 9)
        rig.run(2)
    assert large.finish_reason == "length"


def test_a_short_prompt_overtakes_a_long_prefill():
    rig = Rig()
    long = rig.add(7000, 1)
    rig.run(1)
    short = rig.add(1, 1)
    rig.run(1)
    assert short.finish_reason and not long.finish_reason


@pytest.mark.parametrize("priority", [0, 1])
def test_a_long_prompt_never_holds_a_short_one_for_two_steps(priority):
    """Not once its turn has come either, by its own delay or by aging."""
    rig = Rig(prefill_budget=16)
    rig.add(1, 3000)
    long = rig.add(2000, 1, priority=priority)
    for _ in range(600):
        short = rig.add(16, 1)
        rig.run(1)
        if not short.finish_reason:
            rig.run(1)
        assert short.finish_reason
    assert long.finish_reason


def test_priority_orders_admission_and_displaces_only_the_less_urgent():
    rig = Rig(slots=1)
    first = rig.add(40, 20, priority=1)
    rig.run(3)
    equal = rig.add(5, 2, priority=1)
    rig.run(3)
    assert not first.preemptions
    urgent, most_urgent = rig.add(5, 2, priority=0), rig.add(5, 2, priority=-4)
    rig.run()
    order = sorted([first, equal, urgent, most_urgent], key=lambda s: rig.times(s)[-1])
    assert order == [most_urgent, urgent, first, equal] and first.preemptions == 1


@pytest.mark.parametrize("slots", [1, 32])
@pytest.mark.parametrize("prompt", [20, 300])
def test_no_priority_starves(slots, prompt):
    """With slots to spare, it is the prefill budget that the urgent ones would keep."""
    rig = Rig(slots=slots)
    patient = rig.add(prompt, 30)
    for turn in range(1000):
        while sum(not s.computed for s in [*rig.scheduler.waiting, *rig.scheduler.running]) < 4:
            rig.add(200, 1, priority=-(10**6) - turn)
        rig.run(1)
        if patient.finish_reason:
            break
    assert 10 < turn < 100


def test_in_a_deep_queue_priority_still_counts():
    rig = Rig(slots=2)
    for _ in range(200):
        rig.add(100, 2, priority=1)
    rig.run(100)
    urgent = rig.add(5, 1)
    rig.run(1)
    assert urgent.finish_reason


def test_priority_counts_only_within_a_client():
    rig, ann, bob = Rig(slots=2), Client("ann"), Client("bob")
    anns, bobs = rig.add(5, 50, ann, priority=5), rig.add(5, 50, bob, priority=1)
    rig.run(3)
    urgent = rig.add(5, 9, bob, priority=-9)
    rig.run(9)
    assert urgent.finish_reason and (anns.preemptions, bobs.preemptions) == (0, 1)


def test_when_memory_runs_out_the_client_that_holds_most_pays():
    rig = Rig(blocks=16)
    small = rig.add(5, 100, Client("ann"), priority=9)
    large = [rig.add(30, 150, Client("bob"), priority=-9) for _ in range(5)]
    rig.run()
    assert not small.preemptions and any(sequence.preemptions for sequence in large)


@pytest.mark.parametrize(("choices", "passed"), [(16, False), (17, True)])
def test_a_bulk_request_makes_way_for_a_smaller_one(choices, passed):
    rig = Rig(slots=2)
    bulk = [Sequence([1] * 5, 15) for _ in range(choices)]
    for sequence in bulk:
        rig.scheduler.add(sequence, choices=choices)
    rig.run(2)
    small = rig.add(5, 2)
    rig.run(2)
    assert (small.finish_reason == "length") == passed


def test_under_a_large_budget_one_step_is_no_long_wait():
    rig = Rig(blocks=9999, slots=8, prefill_budget=8192)
    patient = rig.add(20, 1, priority=1)
    for _ in range(20):
        while len(rig.scheduler.waiting) < 20:
            rig.add(1024, 1)
        rig.run(1)
    (served_at,) = rig.times(patient)
    assert sum(step.end < served_at for step in rig.steps) == 8


def test_on_a_fast_machine_equal_clients_do_not_displace_each_others_streams():
    fast = Costs(1.5e-3, 2e-6, 2e-4, 3e-6, 1e-9, 3e-9, 1e-6)
    cost, rng = KnownCosts(fast, Structure()), random.Random(0)
    backend = SimulatedBackend(fast.predict)
    options = EngineOptions(slots=256, prefill_budget=8192, speculate="off")
    scheduler = Scheduler(options, Size(99999, 2048).cache(options), cost)
    stepper, displaced = Stepper(scheduler, backend, backend.clock), 0
    for index in range(1000):
        prompt = [index] * rng.randint(10, 1500)
        scheduler.add(
            Sequence(prompt, len(prompt) + rng.randint(10, 80), client=Client("abcd"[index % 4]))
        )
    while scheduler.busy:
        displaced += sum(len(s.tokens) > s.prompt_length for s in stepper.step().plan.preempted)
    assert displaced <= 10
