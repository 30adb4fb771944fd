"""Predicting a step's time, and learning from it."""

import random

import pytest
from rigs import (
    COSTS,
    DENSE,
    WRONG,
    shapes,
    trained,
)

from chairlift.scheduling.cost import CostModel, Costs
from chairlift.scheduling.fitting import fit
from chairlift.scheduling.shape import Shape, Structure


def worst_error(model, slowdown=1):
    return max(abs(model.predict(s) / COSTS.predict(s) / slowdown - 1) for s in shapes(50, 1))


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
    stalls = ((shape, 3 * (i % 50 == 0)) for i, shape in enumerate(shapes(400)))
    fitted = fit(WRONG, [(shape, COSTS.predict(shape) + stall) for shape, stall in stalls])
    assert worst_error(CostModel(fitted.costs, DENSE)) < 0.03 and fitted.spread < 0.1


def test_a_slow_spell_widens_the_spread_and_slows_all_costs_alike():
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
    mean = sum(seconds for _, seconds in run) / sum(COSTS.predict(shape) for shape, _ in run)
    assert worst_error(CostModel(fitted.costs, DENSE), mean) < 0.05 and fitted.spread > 0.3


def test_a_shape_counts_each_querys_positions():
    assert Shape().plus(10, 3, 1) == Shape(
        states=1, rows=3, outputs=1, pairs=11 + 12 + 13, context=13, sequences=1
    )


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


def test_it_follows_a_small_drift_in_steps_of_under_a_millisecond():
    quick, shape = Costs(*(cost / 50 for cost in COSTS)), Shape().plus_decodes([100] * 4)
    model = CostModel(quick, DENSE)
    for _ in range(500):
        model.observe(shape, 1.1 * quick.predict(shape))
    assert model.predict(shape) == pytest.approx(1.1 * quick.predict(shape), rel=0.02)
