"""The scheduler with no model and no real clock, and steps of known cost."""

import random
from itertools import accumulate, islice

from chairlift import SamplingParams
from chairlift.backends.base import Backend
from chairlift.cache.layout import Group, Layout
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.stepper import Stepper
from chairlift.loading.sizing import Size
from chairlift.scheduling.batch import Outcome
from chairlift.scheduling.client import ANYONE
from chairlift.scheduling.cost import CostModel, Costs, KnownCosts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Shape, Structure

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


def trained(steps):
    model, rng = CostModel(WRONG, DENSE), random.Random(0)
    for shape in shapes(steps):
        model.observe(shape, COSTS.predict(shape) * rng.uniform(0.98, 1.02))
    return model
