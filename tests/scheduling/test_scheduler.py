"""Policies, preemption, and what has to hold under any traffic."""

import random
import sys
from collections import Counter
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import (
    LAYOUTS,
    Ledger,
    Rig,
    saved_by_an_earlier_run,
    successor,
)

from chairlift.config import BLOCK
from chairlift.scheduling.client import Client
from chairlift.speculation.speculator import Speculator


class Unconstrained:
    def forced(self, tokens):
        return []

    def masks(self, tokens, draft):
        return [b""] * (1 + len(draft))


class Unreliable:
    """A masker whose masks come late, or without those of the guesses."""

    def __init__(self, scheduler, rng):
        self.scheduler, self.rng = scheduler, rng

    def prepare(self):
        for sequence in [s for s in self.scheduler.running if s.guide]:
            if sequence.mask_pending and self.rng.random() < 0.6:
                sequence.masks = [b""]
            self.scheduler.queue.mark_slow(sequence, self.rng.random() < 0.1)

    def cover(self, drafts):
        covered = {
            s: draft for s, draft in drafts.items() if not s.guide or self.rng.random() < 0.6
        }
        for sequence in drafts:
            if sequence not in covered and self.rng.random() < 0.5:
                sequence.masks = None
        return covered


any_setup = given(
    seed=st.integers(0, 2**32),
    blocks=st.integers(1, 12),
    scratch=st.sampled_from([0, 3, 100]),
    options=st.fixed_dictionaries(
        {
            "policy": st.sampled_from(["continuous", "interleaved", "static"]),
            "slots": st.integers(1, 6),
            "prefill_budget": st.sampled_from([3, 32, 50, 512]),
            "prefix_cache": st.booleans(),
            "prefix_cache_tokens": st.sampled_from([0, 64, 9999]),
            "preemption": st.sampled_from(["auto", "swap", "recompute"]),
            "speculate": st.sampled_from(["auto", "off"]),
        }
    ),
)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("examples", [10, pytest.param(100, marks=pytest.mark.slow)])
def test_every_request_ends_once_and_no_block_leaks(layout, examples):
    @settings(max_examples=examples)
    @any_setup
    def check(seed, blocks, scratch, options):
        run_at_random(layout, seed, blocks, scratch, options)

    check()


def run_at_random(layout, seed, blocks, scratch, options):
    rng = random.Random(seed)
    gap = rng.choice([0, 5, 40]) if options["policy"] == "continuous" else 0
    stem, stored = [rng.randrange(3) for _ in range(blocks * BLOCK)], ()
    if options["prefix_cache"] and rng.random() < 0.7:
        stored = saved_by_an_earlier_run(LAYOUTS[layout], stem[: rng.randint(1, len(stem))])
    rig = Rig(
        blocks,
        scratch,
        Ledger(LAYOUTS[layout], lambda: rng.random() < 0.1, stored, rng.choice([1, 1, 3, 100])),
        max_gap_ms=gap,
        **options,
    )
    usage, rig.stepper.masker = [], Unreliable(rig.scheduler, rng)
    rig.stepper.speculator = Speculator(rig.scheduler, rig.stepper.masker)
    rig.stepper.observers.append(lambda step: usage.append((step.kv_usage, rig.backend.resident)))
    scheduler, sequences, ends = rig.scheduler, [], Counter()
    salts = {"a": b"", "b": b"", "c": b"c", "d": b"d"}
    names = "abcd"[: rng.choice([1, 2, 4])]
    clients = [Client(name, rng.choice([0.01, 1, 3]), salts[name]) for name in names]
    for _ in range(14):
        length = rng.randint(1, rng.choice([blocks * BLOCK, 20]))
        prompt = [*stem[: length - 1], rng.randrange(3)] if rng.random() < 0.6 else length
        if rng.random() < 0.4:  # whole blocks, which others share to the last token
            prompt = stem[
                : (
                    length := max(length // BLOCK * BLOCK + rng.choice([0, 0, 1]), 1)
                    - (length == blocks * BLOCK)
                )
            ]
        output = rng.randint(0, min(blocks * BLOCK - length, 100))
        extras = {"priority": rng.randint(-1, 1), "prompt_logprobs": rng.choice([None, None, 0])}
        sequences.append(rig.add(prompt, output, rng.choice(clients), **extras))
        sequences[-1].guide = rng.choice([None, None, None, Unconstrained()])
        rig.run(rng.choice([0, 1, 5, 30]))
        if rng.random() < 0.2 and not (victim := rng.choice(sequences)).finish_reason:
            scheduler.abort(victim)
            ends[victim] += 1
    rig.run()

    for sequence in sequences:
        own = [p for step in rig.steps for p in step.progress if p.sequence is sequence]
        prompt, output = (
            sequence.tokens[: sequence.prompt_length],
            sequence.tokens[sequence.prompt_length :],
        )
        assert [pick[0] for p in own for pick in p.sampled] == output
        assert output == [successor(prompt + output[:i]) for i in range(len(output))]
        assert sequence.finish_reason == ("abort" if ends[sequence] else "length")
        assert sequence.cached < sequence.prompt_length
        if not ends[sequence]:
            assert len(sequence.tokens) == sequence.limit
            wanted = prompt[1:] if sequence.params.prompt_logprobs is not None else []
            assert [pick[0] for p in own for pick in p.scored] == wanted
    for step in rig.steps:
        slots = [chunk.slot for chunk in step.plan.chunks if chunk.slot is not None]
        assert len(set(slots)) == len(slots) and all(slot < options["slots"] for slot in slots)
        prefill = sum(len(chunk.tokens) for chunk in step.plan.chunks if not chunk.decode)
        assert prefill <= options["prefill_budget"]
    assert (
        scheduler.kv_usage
        == scheduler.preemptor.scratch.used
        == len(scheduler.prefixes.reading)
        == 0
    )
    assert all(held <= 1 and resident <= scheduler.cache.capacity for held, resident in usage)
    assert not scheduler.queue.clients
    assert not any(kind.tables for kind in scheduler.cache.kinds)
    pool = scheduler.cache.kinds[0].pool
    room = scheduler.cache.capacity // pool.block_bytes
    assert {pool.allocate() for _ in range(room)} == set(range(room))


def test_continuous_mixes_decodes_with_a_chunk():
    rig = Rig(prefill_budget=40)
    rig.add(10, 5), rig.add(100, 2)
    rig.run()
    assert rig.rows() == [[10, 30], [1, 40], [1, 30], [1, 1], [1]]


def test_interleaved_alternates_and_prefills_ahead_of_a_free_slot():
    rig = Rig(policy="interleaved", slots=1, prefill_budget=40)
    rig.add(10, 5), rig.add(50, 2), rig.add(7, 1)
    rig.run()
    assert rig.rows() == [[10], [1], [40], [1], [10], [1], [1], [7], [1]]


def test_static_waits_for_the_whole_group():
    rig = Rig(policy="static", slots=2)
    rig.add(10, 3), rig.add(20, 1), rig.add(5, 1)
    rig.run()
    assert rig.rows() == [[10, 20], [1], [1], [5]]


@pytest.mark.parametrize(("move", "swaps"), [(1e-3, True), (1.0, False)])
def test_auto_takes_the_cheaper_way_out(move, swaps):
    rig = Rig(blocks=12, prefix_cache=False)
    rig.scheduler.cost.move = move
    rig.scheduler.cost.observe_moves = lambda *_: None
    for _ in range(4):
        rig.add(40, 200)
    rig.run()
    counters = rig.scheduler.counters
    assert counters.preemptions
    assert (counters.swapped_blocks > 0, counters.recomputed_tokens == 0) == (swaps, swaps)


def test_shared_blocks_are_not_swapped():
    rig = Rig(blocks=14, preemption="swap")
    for i in range(2):
        rig.add([1] * 8 * BLOCK + [i], 150)
    rig.run()
    written = [len(move.parts) for step in rig.steps for move in step.plan.swap_out.values()]
    assert written == [3]


def test_a_sequence_with_only_shared_blocks_is_no_useful_victim():
    rig = Rig(blocks=12, prefill_budget=2)
    sequences = [rig.add(p, 100) for p in ([1] * 32, [1] * 32, [2] * 64, [3] * 32, [3] * 33)]
    rig.run()
    assert all(sequence.finish_reason == "length" for sequence in sequences)


@pytest.mark.parametrize("policy", ["static", "interleaved"])
def test_the_textbook_policies_start_prompts_in_the_order_given(policy):
    rig = Rig(policy=policy, slots=2)
    sequences = [rig.add(length, 3) for length in (300, 10, 20, 5)]
    rig.run()
    assert list(dict.fromkeys(c.sequence for s in rig.steps for c in s.plan.chunks)) == sequences


@pytest.mark.parametrize("displacing", [False, True])
def test_the_work_of_a_plan_grows_linearly_with_the_slots(displacing):
    def calls(slots):
        rig, seen = Rig(blocks=3 * slots, slots=slots, max_gap_ms=1e8), count()
        for priority in [1, 0][: 1 + displacing]:
            rig.run(1)
            for _ in range(slots):
                rig.add(8, 9, priority=priority)
        sys.setprofile(lambda *_: next(seen))
        rig.scheduler.admit(0.0)
        rig.scheduler.plan()
        sys.setprofile(None)
        assert [s.params.priority for s in rig.scheduler.running] == [priority] * slots
        return next(seen)

    assert calls(1000) < 11 * calls(100)
