import random

import pytest
from test_scheduler import COSTS

from chairlift.scheduling.cost import CostModel, Costs
from chairlift.scheduling.fitting import fit
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape, Structure
from chairlift.speculation.ngram import NgramProposer

DENSE = Structure()
WRONG = Costs(
    *(
        cost * factor
        for cost, factor in zip(COSTS, [3, 0.4, 0.5, 2, 3, 0.3, 2, 1, 1, 1], strict=True)
    )
)


def shapes(count, seed=0, structure=DENSE):
    rng = random.Random(seed)
    for _ in range(count):
        shape = Shape(structure)
        for _ in range(rng.choice([1, 1, 4, 16])):
            shape = shape.plus(rng.randrange(3000), 1, 1)
        yield (
            shape.plus(rng.randrange(4000), rng.randint(1, 100), 0) if rng.random() < 0.4 else shape
        )


def worst_error(model, slowdown=1):
    return max(abs(model.predict(s) / COSTS.predict(s) / slowdown - 1) for s in shapes(50, 1))


def trained(steps):
    model, rng = CostModel(WRONG, DENSE), random.Random(0)
    for shape in shapes(steps):
        model.observe(shape, COSTS.predict(shape) * rng.uniform(0.98, 1.02))
    return model


def test_it_learns_from_a_bad_guess():
    assert worst_error(CostModel(WRONG, DENSE)) > 1 and worst_error(trained(100)) < 0.08
    assert trained(400).error < 0.025


def test_it_follows_a_neighbour_and_recovers():
    model = trained(200)
    for slowdown in (2, 1):
        for shape in shapes(12, 2):
            model.observe(shape, COSTS.predict(shape) * slowdown)
        assert worst_error(model, slowdown) < 0.12


def test_one_stall_does_not_throw_it():
    model = trained(200)
    model.observe(next(shapes(1)), 30.0)
    assert worst_error(model) < 0.2


def test_fitting_a_whole_run_with_stalls_in_it():
    stalls = ((shape, 0.3 * (i % 15 == 0)) for i, shape in enumerate(shapes(400)))
    fitted = fit(WRONG, [(shape, COSTS.predict(shape) + stall) for shape, stall in stalls])
    assert worst_error(CostModel(fitted.costs, DENSE)) < 0.03 and fitted.spread < 0.1


def test_a_slow_spell_widens_the_spread_and_leaves_the_costs():
    """It falls on a stretch of long steps, where a plain fit would blame the rows."""
    mixed = list(shapes(300))
    long = [shape for shape in shapes(600, 1) if shape.rows > 40]
    spell = long[:60] + mixed[:20] + long[60:120]
    random.Random(0).shuffle(spell)
    run = [
        (s, slowdown * COSTS.predict(s))
        for part, slowdown in [(mixed, 1), (spell, 1.5)]
        for s in part
    ]
    fitted = fit(WRONG, run)
    assert worst_error(CostModel(fitted.costs, DENSE)) < 0.05 and fitted.spread > 0.3


def test_a_shape_counts_each_querys_positions():
    assert Shape().plus(10, 3, 1) == Shape(
        states=1, rows=3, outputs=1, pairs=11 + 12 + 13, context=13, sequences=1
    )


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [([1, 2, 3, 4, 9, 2, 7, 1, 2], [3, 4, 9]), ([5, 6, 5], [6, 5, 6]), ([1, 2, 3], [])],
)
def test_lookup_continues_the_longest_match(tokens, expected):
    guesses = NgramProposer(tokens)
    assert [guesses[ahead][0] for ahead in range(len(guesses))][:3] == expected


def test_overruns_lower_the_aim_for_a_while():
    pacer = Pacer(trained(400), None, 100)

    def run(count, delay):
        for index, shape in enumerate(shapes(count)):
            pacer.observe(shape, COSTS.predict(shape) + delay * (index % 20 == 9))
        return pacer.allowance

    assert run(60, 0.004) == pytest.approx(0.093)
    assert run(60, 5.0) == pytest.approx(0.093)
    assert run(60, 0.03) < 0.09
    assert run(400, 0) == pytest.approx(0.093)


def test_one_late_step_does_not_stop_admission():
    pacer, shape = Pacer(trained(400), None, 100), Shape().plus_decodes([100] * 4)
    more = shape.plus_decodes([100] * 16)
    assert pacer.can_carry(more)
    for delay in [0.14] + [0] * 20:
        pacer.observe(shape, COSTS.predict(shape) + delay)
    assert pacer.allowance < COSTS.predict(more) and pacer.can_carry(more)


@pytest.mark.parametrize("pause", [0.02, 0.05, 0.1, 0.14, 0.2])
def test_a_pause_in_a_short_step_does_not_starve_a_prompt(pause):
    quick = Costs(*(cost / 4 for cost in COSTS))
    pacer, decodes = Pacer(CostModel(quick, DENSE), None, 100), Shape().plus_decodes([100] * 4)
    prompt = Sequence([0] * 999, 1000)
    before = pacer.prefill_rows(decodes, 0, prompt)
    for delay in [pause] + [0] * 20:
        pacer.observe(decodes, quick.predict(decodes) + delay)
    assert pacer.prefill_rows(decodes, 0, prompt) >= before / 5


def test_the_target_holds_when_a_neighbour_keeps_coming_back():
    pacer, now, gaps = Pacer(trained(400), None, 100), 0.0, []
    decodes = Shape().plus_decodes([100] * 5)
    while now < 20:
        shape = decodes.plus(0, pacer.prefill_rows(decodes, 0, Sequence([0] * 999, 1000)), 0)
        gaps.append(COSTS.predict(shape) * (1.7 if int(now) % 2 else 1))
        pacer.observe(shape, gaps[-1])
        now += gaps[-1]
    assert max(gaps) > 0.15 and sorted(gaps)[-3] < 0.115 and sum(gaps) / len(gaps) > 0.07


@pytest.mark.parametrize(("start", "rows"), [(0, 5), (3, 20), (8, 1), (40, 7)])
def test_attention_stops_at_a_window(start, rows):
    empty = Shape(Structure(windows=((8, 0.75),)))
    seen = [[p for p in range(q + 1) if q - p < 8] for q in range(start, start + rows)]
    whole, shape = Shape().plus(start, rows, 1), empty.plus(start, rows, 1)
    assert shape.pairs == 0.25 * whole.pairs + 0.75 * sum(map(len, seen))
    assert shape.context == 0.25 * whole.context + 0.75 * len(set().union(*seen))
    assert empty.plus_decodes([start + 1]) == empty.plus(start, 1, 1)


def test_it_learns_what_experts_cost_and_how_many_a_step_touches():
    true, skewed = COSTS._replace(experts=0.2, routed=0.001), Structure((), 1 / 16, 0.6)
    model = CostModel(WRONG._replace(experts=0.45, routed=0.0005), skewed._replace(spread=1))
    for shape in shapes(600, structure=skewed):
        model.observe_routing(shape.rows, shape.touched)
        model.observe(shape, true.predict(shape))
    for expected, real in zip(
        *(shapes(50, 1, s) for s in (model.empty.structure, skewed)), strict=True
    ):
        assert model.predict(expected) == pytest.approx(true.predict(real), rel=0.08)
