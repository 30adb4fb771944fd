"""Prefixes that an earlier run has saved to disk."""

from itertools import pairwise

import pytest
from rigs import LAYOUTS, Ledger, Rig, saved_by_an_earlier_run

from chairlift.config import BLOCK
from chairlift.scheduling.client import Client


def restarted(layout, prompt, pace=1000, **options):
    stored = saved_by_an_earlier_run(LAYOUTS[layout], prompt)
    return Rig(backend=Ledger(LAYOUTS[layout], stored=stored, pace=pace), **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stored_prefix_is_read_once_for_all_who_wait(layout):
    rig = restarted(layout, [1] * 1010, pace=4)
    sequences = [rig.add([1] * 992 + [2 + i] * 20, 1) for i in range(4)]
    rig.run(1)
    assert len(rig.backend.reading) <= 1
    rig.run()
    assert [s.cached for s in sequences] == [992] * 4 and sum(map(sum, rig.rows())) == 80
    assert rig.scheduler.counters.cached_tokens == 4 * 992


def test_a_prefix_is_computed_where_that_is_quicker_than_reading_it():
    rig = restarted("full", [1] * 1000)
    rig.scheduler.cost.move = 1.0
    sequence = rig.add([1] * 1000, 1)
    rig.run()
    assert sequence.cached == 0


def test_streams_and_short_prompts_go_on_during_a_read():
    rig = restarted("all", [1] * 4000, pace=1, max_gap_ms=30)
    stream = rig.add(5, 300)
    rig.run(3)
    long = rig.add([1] * 4000, 1)
    rig.run(5)
    short = rig.add(5, 1)
    rig.run(5)
    assert short.finish_reason and long in rig.scheduler.prefixes.reading
    rig.run()
    assert long.cached > 3900 and max(b - a for a, b in pairwise(rig.times(stream))) <= 0.03


def test_one_clients_read_holds_up_no_other_clients_prompt():
    rig = restarted("full", [1] * 1000, pace=1)
    reader, behind = (rig.add([1] * 1000, 1, client=Client("ann")) for _ in range(2))
    other = rig.add(1000, 1, client=Client("bob"))
    rig.run(6)
    assert other.finish_reason and reader in rig.scheduler.prefixes.reading and not behind.computed


def test_after_a_failed_read_only_a_chunk_from_the_bad_block_on_is_computed():
    rig = restarted("full", [1] * 1000, pace=1)
    sequence = rig.add([1] * 1000, 1)
    rig.run(1)
    del rig.backend.stored[0][sequence.hashes[20]]
    rig.run()
    assert sequence.cached == 992 - 256 and len(rig.backend.stored[0]) == 1000 // BLOCK


def test_after_a_failed_read_no_state_is_written_to_blocks_that_were_given_up():
    rig = restarted("light state", [1] * 1000, pace=1, prefix_cache_tokens=0)
    sequence = rig.add([1] * 1000, 1)
    del rig.backend.stored[0][sequence.hashes[0]]
    rig.run(2)
    assert rig.rows() == [[256], []] and rig.backend.reading
    rig.backend.stored[0].clear()
    rig.scheduler.pacer.budget = 1
    rig.run(2)
    assert sequence.computed == 1
    assert [index for group, index in rig.backend.tables[sequence.slot] if group] == [0]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("how", ["abort", "displace"])
def test_a_read_is_cancelled_before_its_blocks_are_used_again(layout, how):
    rig = restarted(layout, [1] * 1010, pace=1, blocks=40, slots=1, preemption="swap")
    reader = rig.add([1] * 1010, 3, priority=1)
    rig.run(1)
    assert rig.backend.reading
    if how == "abort":
        rig.scheduler.abort(reader)
    other = rig.add(1000, 50)
    rig.run(1)
    assert not rig.backend.reading
    rig.run()
    assert other.finish_reason == "length" and rig.scheduler.counters.swapped_blocks == 0


def test_blocks_that_the_disk_has_lost_are_saved_a_few_to_a_step_beside_a_stream():
    rig = Rig(backend=Ledger(stored=[saved := {}]), max_gap_ms=100)
    rig.add([1] * 1000, 1)
    rig.run()
    saved.clear()
    rig.add(5, 100)
    rig.run(2)
    rig.add([1] * 1000, 1)
    rig.run(2)
    assert 0 < len(saved) <= 6
    rig.run()
    assert len(saved) == 1000 // BLOCK
