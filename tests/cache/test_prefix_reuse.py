"""What stays cached and what is shared, for each kind of layer."""

import pytest
from rigs import FULL, LAYOUTS, Ledger, Rig

from chairlift.cache.layout import Group
from chairlift.config import BLOCK


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("budget", "own"), [(48, 20), (256, 100), (4096, 100)])
def test_a_common_prefix_is_computed_once(layout, budget, own):
    rig = Rig(backend=Ledger(LAYOUTS[layout]), prefill_budget=budget)
    for i in range(16):
        rig.add([1] * 992 + [i] * own, 2)
    rig.run()
    assert sum(map(sum, rig.rows())) == 992 + 16 * (own + 1)


HEAVY = (FULL, Group(50_000, recurrent=True))  # as in Qwen3.5


@pytest.mark.parametrize("keeps_answers", [False, True])
def test_a_turn_computes_little_of_the_earlier_ones(keeps_answers):
    """Some templates drop the last tokens of a prompt from the next one."""
    rig, history = Rig(backend=Ledger(HEAVY)), []
    for turn in range(5):
        before = len(history)
        sequence = rig.add([*history, *[10 + turn] * 77, 7, 8, 9], 300)
        rig.run()
        assert before - sequence.cached <= (128 if keeps_answers else 300 + 48)
        history = sequence.tokens[:]
        if not keeps_answers:
            del history[sequence.prompt_length - 3 : sequence.prompt_length]
    assert sum(group for group, _ in rig.backend.blocks) <= 3 * 5


@pytest.mark.parametrize("groups", [(Group(400), Group(2200, 512)), HEAVY], ids=["window", "state"])
def test_a_common_prefix_outlasts_the_documents_after_it(groups):
    rig = Rig(blocks=500, backend=Ledger(groups), slots=4)
    sequences = [rig.add([1] * 1000 + [2 + i] * 2000, 2) for i in range(20)]
    rig.run()
    assert [sequence.cached for sequence in sequences[1:]] == [992] * 19


def test_short_requests_do_not_displace_a_long_conversation():
    rig = Rig(blocks=9999, backend=Ledger(HEAVY))
    for prompt in [[1] * 3000, *[60] * 100]:
        rig.add(prompt, 1)
        rig.run()
    following = rig.add([1] * 3100, 1)
    rig.run()
    assert following.cached == 2976


def test_a_prefix_that_two_prompts_shared_is_there_for_the_third():
    rig, sequences = Rig(backend=Ledger(HEAVY)), []
    for i in range(3):
        sequences.append(rig.add([1] * 500 + [2 + i] * 200, 2))
        rig.run()
    assert [sequence.cached for sequence in sequences] == [0, 0, 480]


@pytest.mark.parametrize(
    ("layers", "window"), [((3 * 2, 12), 512), ((4, 22), 512), ((5 * 2 * 2, 25 * 8), 1024)]
)
def test_window_layers_hold_little_more_than_they_see(layers, window):
    """As in Gemma 4 E2B, Gemma 3 1B and Gemma 4 26B."""
    groups = Group(layers[0]), Group(layers[1], window)
    rig = Rig(backend=Ledger(groups))
    rig.add(7990, 10)
    rig.run()
    needed = (layers[0] * 8000 + layers[1] * window) / BLOCK
    assert max(step.kv_usage for step in rig.steps) * rig.scheduler.cache.capacity <= 1.2 * needed


def test_memory_levels_off_at_the_idle_limit():
    rig = Rig(prefix_cache_tokens=10 * BLOCK)
    for _ in range(50):
        rig.add(4 * BLOCK, 1)
        rig.run()
    assert len(rig.backend.blocks) == 10 + 4
