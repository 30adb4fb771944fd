"""The scheduler with no model and no real clock."""

import random
import sys
from collections import Counter
from itertools import accumulate, count, islice, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chairlift import SamplingParams
from chairlift.backends.base import Backend
from chairlift.cache.layout import Group, Layout
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.sizing import Size
from chairlift.engine.stats import StepMeter
from chairlift.engine.stepper import Stepper
from chairlift.scheduling.batch import Outcome
from chairlift.scheduling.client import ANYONE, Client
from chairlift.scheduling.cost import Costs, KnownCosts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Structure
from chairlift.speculation.speculator import Speculator

COSTS = Costs(
    weights=0.01, row=0.002, head=0.002, output=3e-4, pair=6e-7, context=1e-6, sequence=1e-5
)


def successor(history):
    return hash(tuple(history[-2:])) % 3 if len(history) % 17 else len(history) % 5


FULL, STATE = Group(1000), Group(2500, recurrent=True)
LAYOUTS = {
    "full": (FULL,),
    "window": (Group(1000, 40),),
    "windows": (FULL, Group(300, 1), Group(2100, 70)),
    "recurrent": (FULL, STATE),
    "light state": (FULL, Group(100, recurrent=True)),
    "all": (FULL, Group(1500, 33), STATE),
}


class Ledger(Backend):
    """A backend that keeps a hash of the whole prefix for each token, so any wrong block shows."""

    def __init__(self, groups=(FULL,), failing=lambda: False, stored=(), pace=1000):
        """`stored` has a dict of saved blocks for each group, and a step reads `pace` of them."""
        self.now, self.failing, self.blocks, self.disk = 0.0, failing, {}, {}
        self.stored, self.pace, self.reading = stored, pace, {}
        self.groups, self.tokens, self.tables = groups, {}, {}  # the last two by slot

    @property
    def resident(self):
        return sum(self.groups[group].block_bytes for group, _ in self.blocks)

    def advance(self, batch, seconds):
        for read in batch.cancelled:
            del self.reading[read]
        failed = [move for move in batch.swap_out + batch.swap_in if self.failing()]

        def parts(moves):
            return [part for move in moves if move not in failed for part in move.parts]

        for group, block, part, place in parts(batch.swap_out):
            self.disk[place] = part, dict(self.blocks[group, block])
        for discarded in batch.discards:
            self.blocks.pop(discarded, None)
        for group, block, part, place in parts(batch.swap_in):
            assert self.disk[place][0] == part
            self.blocks[group, block] = dict(self.disk[place][1])
        for opening in batch.openings:
            self.tokens[opening.slot], self.tables[opening.slot] = opening.tokens, {}
        for slot, group, index, block in zip(*[iter(batch.edits)] * 4, strict=True):
            self.tables[slot][group, index] = block
        picks, rows = [], iter(batch.tokens)
        chunks = (batch.slots, batch.starts, batch.lengths, batch.scored, batch.sampled)
        for slot, start, length, scored, sampled in zip(*chunks, strict=True):
            self.tokens[slot][start : start + length] = islice(rows, length)
            picks += self.run(slot, start, start + length, scored, sampled)
        assert len(picks) == batch.shape.outputs and len(batch.tokens) == batch.shape.rows
        self.now += COSTS.predict(batch.shape)
        for group, block, key in batch.saves:
            content = self.blocks[group, block]
            assert len(content) == (1 if self.groups[group].recurrent else BLOCK)
            assert self.stored[group].setdefault(key, dict(content)) == content
        self.reading |= {read: list(read.blocks) for read in batch.reads}
        return Outcome(picks, 0.0, 0.0, failed, reads=dict(self.read_on()))

    def read_on(self):
        for read, left in list(self.reading.items()):
            whole = True
            for group, block, key in left[: self.pace]:
                if self.failing():
                    self.stored[group].pop(key, None)
                whole &= key in self.stored[group]
                self.blocks[group, block] = dict(self.stored[group].get(key, {0: "torn"}))
            del left[: self.pace]
            if not left or not whole:
                del self.reading[read]
                yield read, 0.0 if whole else None

    def run(self, slot, start, end, scored, sampled):
        tokens, table = self.tokens[slot], self.tables[slot]
        entries = list(accumulate(tokens[:end], lambda *both: hash(both), initial=0))[1:]
        for group, (_, window, recurrent) in enumerate(self.groups):
            if recurrent:
                assert (
                    not start
                    or self.blocks[group, table[group, start - 1]][0] == entries[start - 1]
                )
                for position in range(start, end):
                    if (block := table.get((group, position), -1)) >= 0:
                        self.blocks[group, block] = {0: entries[position]}
                assert block >= 0
                continue
            for position in range(max(start + 1 - (window or end), 0), end):
                block = self.blocks.setdefault((group, table[group, position // BLOCK]), {})
                if position >= start:
                    block[position % BLOCK] = entries[position]
                assert block[position % BLOCK] == entries[position]
        first = end - sampled + 1
        new = [successor(tokens[:length]) for length in range(first, end + 1)]
        return [(token, 0.0, []) for token in tokens[first - scored : first] + new]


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


class Rig:
    def __init__(self, blocks=1000, scratch=1000, backend=None, cost=None, **options):
        options = EngineOptions(**{"speculate": "off"} | options)
        self.backend = backend or Ledger()
        cache = Size(blocks, blocks * BLOCK, layout=Layout(self.backend.groups)).cache(options)
        cost = cost or KnownCosts(COSTS, Structure())
        self.scheduler = Scheduler(options, cache, cost, scratch, self.backend.stored)
        self.stepper = Stepper(self.scheduler, self.backend, lambda: self.backend.now)
        self.steps, self.fresh = [], 10
        self.stepper.observers.append(self.steps.append)

    def add(self, prompt, output, client=ANYONE, **params):
        if isinstance(prompt, int):
            self.fresh += 1
            prompt = [self.fresh] * prompt
        sequence = Sequence(list(prompt), len(prompt) + output, SamplingParams(**params))
        sequence.client = client
        self.scheduler.add(sequence)
        return sequence

    def run(self, steps=20000):
        for _ in range(steps):
            if self.scheduler.busy:
                self.stepper.step()
        assert steps < 20000 or not self.scheduler.busy

    def times(self, sequence):
        return [s.end for s in self.steps for p in s.progress if p.sequence is sequence]

    def rows(self):
        return [[len(chunk.tokens) for chunk in step.plan.chunks] for step in self.steps]


def saved_by_an_earlier_run(groups, prompt):
    rig = Rig(backend=Ledger(groups, stored=[{} for _ in groups]))
    rig.add(prompt, 1)
    rig.run()
    return rig.backend.stored


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=100)
@given(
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
def test_every_request_ends_once_and_no_block_leaks(layout, seed, blocks, scratch, options):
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


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("budget", "own"), [(48, 20), (256, 100), (4096, 100)])
def test_a_common_prefix_is_computed_once(layout, budget, own):
    rig = Rig(backend=Ledger(LAYOUTS[layout]), prefill_budget=budget)
    for i in range(16):
        rig.add([1] * 992 + [i] * own, 2)
    rig.run()
    assert sum(map(sum, rig.rows())) == 992 + 16 * (own + 1)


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


@pytest.mark.parametrize(("streams", "speculates"), [(1, True), (32, False)])
def test_speculation_uses_only_spare_compute(streams, speculates):
    rig = Rig(speculate="auto", policy="static")
    for _ in range(streams):
        rig.add(8, 100)
    rig.run(60)
    assert (rig.scheduler.counters.drafted_tokens > 0) == speculates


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


def test_guesses_pay_for_the_experts_that_they_touch():
    def drafted(routed_share):
        costs = COSTS._replace(weights=1e-4, row=1e-5, experts=0.05 / routed_share, routed=0.002)
        cost = KnownCosts(costs, Structure(routed_share=routed_share, spread=1))
        rig = Rig(speculate="auto", cost=cost)
        rig.add(8, 200)
        rig.run()
        return rig.scheduler.counters.drafted_tokens

    assert drafted(0.01) == 0 < drafted(1)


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


def test_the_longest_gap_is_one_that_a_stream_saw():
    rig = Rig(blocks=16)
    rig.stepper.observers.append(meter := StepMeter(rig.scheduler))
    streams = [rig.add(10, 220) for _ in range(4)]
    rig.run()
    seen = max(b - a for stream in streams for a, b in pairwise(rig.times(stream)))
    assert meter.longest_gap == seen > 10 * max(step.end - step.start for step in rig.steps)
