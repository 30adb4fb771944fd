"""When guesses are made, and where they come from."""

import pytest
from rigs import COSTS, Rig

from chairlift.scheduling.cost import Costs, KnownCosts
from chairlift.scheduling.shape import Structure
from chairlift.speculation.ngram import NgramProposer


@pytest.mark.parametrize(("streams", "speculates"), [(1, True), (32, False)])
def test_speculation_uses_only_spare_compute(streams, speculates):
    rig = Rig(speculate="auto", policy="static")
    for _ in range(streams):
        rig.add(8, 100)
    rig.run(60)
    assert (rig.scheduler.counters.drafted_tokens > 0) == speculates


def test_guesses_pay_for_the_experts_that_they_touch():
    def drafted(routed_share):
        costs = COSTS._replace(weights=1e-4, row=1e-5, experts=0.05 / routed_share, routed=0.002)
        cost = KnownCosts(costs, Structure(routed_share=routed_share, spread=1))
        rig = Rig(speculate="auto", cost=cost)
        rig.add(8, 200)
        rig.run()
        return rig.scheduler.counters.drafted_tokens

    assert drafted(0.01) == 0 < drafted(1)


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [([1, 2, 3, 4, 9, 2, 7, 1, 2], [3, 4, 9]), ([5, 6, 5], [6, 5, 6]), ([1, 2, 3], [])],
)
def test_lookup_continues_the_longest_match(tokens, expected):
    guesses = NgramProposer(tokens)
    assert [guesses[ahead][0] for ahead in range(len(guesses))][:3] == expected


def test_a_lookup_that_has_missed_some_tokens_goes_on_from_the_latest():
    tokens = [1, 2, 3, 4, 5, 6, 1]
    guesses = NgramProposer(tokens)
    tokens += [2, 9, 4, 5]
    guesses.catch_up()
    assert guesses[0][0] == 6


def test_in_short_steps_of_many_streams_every_repeating_text_is_still_found():
    cost = KnownCosts(Costs(2e-3, 1e-7, 1e-4, 1e-7, 1e-10, 1e-10, 1e-7), Structure())
    rig = Rig(speculate="auto", slots=64, prefill_budget=8192, cost=cost)
    streams = [rig.add(8, 200) for _ in range(64)]
    rig.run(30)
    drafted = [{c.sequence for c in step.plan.chunks if c.sampled > 1} for step in rig.steps]
    assert len(drafted[1]) <= 16 and set().union(*drafted) == set(streams)
