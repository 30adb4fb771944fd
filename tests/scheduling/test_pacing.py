"""Steps that are sized to a gap target."""

from itertools import pairwise

import pytest
from rigs import COSTS, DENSE, Rig, shapes, trained

from chairlift.scheduling.cost import CostModel, Costs
from chairlift.scheduling.pacing import Pacer
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape


def test_the_gap_is_held_and_chunks_shrink_as_the_context_grows():
    rig = Rig(max_gap_ms=100)
    stream = rig.add(5, 400)
    rig.run(10)
    long = rig.add(4000, 1)
    rig.run()
    assert max(b - a for a, b in pairwise(rig.times(stream))) <= 0.1
    chunks = [len(c.tokens) for s in rig.steps for c in s.plan.chunks if c.sequence is long]
    assert chunks == sorted(chunks, reverse=True) and chunks[0] > 1.8 * chunks[-2]


def test_with_nobody_decoding_steps_are_sized_for_throughput():
    rig = Rig(max_gap_ms=50)
    rig.add(600, 1)
    rig.run()
    assert rig.rows() == [[256], [256], [88]]


def test_fewer_are_admitted_when_decodes_alone_would_break_the_target():
    rig = Rig(max_gap_ms=40)
    for _ in range(32):
        rig.add(2, 30)
    rig.run()
    decoding = [step for step in rig.steps if step.plan.chunks[0].decode]
    assert max(step.end - step.start for step in decoding) <= 0.04
    assert 10 < max(map(len, rig.rows())) < 17


def test_an_impossible_target_still_advances():
    rig = Rig(max_gap_ms=1)
    sequences = [rig.add(100, 10) for _ in range(3)]
    rig.run()
    assert not rig.scheduler.pacer.attainable and all(s.finish_reason for s in sequences)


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
    before = pacer.room_for(prompt, decodes, 0, True)
    for delay in [pause] + [0] * 20:
        pacer.observe(decodes, quick.predict(decodes) + delay)
    assert pacer.room_for(prompt, decodes, 0, True) >= before / 5


def test_the_target_holds_when_a_neighbour_keeps_coming_back():
    pacer, now, gaps = Pacer(trained(400), None, 100), 0.0, []
    decodes = Shape().plus_decodes([100] * 5)
    while now < 20:
        shape = decodes.plus(0, pacer.room_for(Sequence([0] * 999, 1000), decodes, 0, True), 0)
        gaps.append(COSTS.predict(shape) * (1.7 if int(now) % 2 else 1))
        pacer.observe(shape, gaps[-1])
        now += gaps[-1]
    assert max(gaps) > 0.15 and sorted(gaps)[-3] < 0.115 and sum(gaps) / len(gaps) > 0.07
