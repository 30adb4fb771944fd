"""A tower's work in the schedule, on a clock of its own."""

from itertools import pairwise

import numpy as np
import pytest
from rigs import COSTS

from chairlift.backends.simulated import SimulatedBackend
from chairlift.cache.groups import Cache
from chairlift.cache.layout import Group, Layout
from chairlift.config import EngineOptions
from chairlift.engine.stepper import Stepper
from chairlift.pictures.tile import Tile
from chairlift.scheduling.batch import Encoded
from chairlift.scheduling.client import Client
from chairlift.scheduling.cost import KnownCosts
from chairlift.scheduling.pictures import Sight
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence
from chairlift.scheduling.shape import Structure

TILE_SECONDS = 2.0


class Seeing(SimulatedBackend):
    left = 0.0  # of the tile in hand

    def advance(self, batch, seconds):
        outcome = super().advance(batch, seconds)
        if batch.encoding:
            self.left = self.left or TILE_SECONDS
            spent = min(max(batch.encoding.until - outcome.seconds, 1e-3), self.left)
            self.now, self.left = self.now + spent, self.left - spent
            features = None if self.left else np.zeros((batch.encoding.tile.tokens, 1))
            outcome.encoded = Encoded(features, spent, batch.encoding.rate)
        return outcome


class Machine:
    def __init__(self, two_way=False, **options):
        cost = KnownCosts(COSTS, Structure())
        sight = Sight(
            work=lambda _: TILE_SECONDS / cost.tower, two_way=two_way, gridded=False, stand_in=0
        )
        cache = Cache(Layout((Group(1),)), 4000, 512, False, 0)
        options = EngineOptions(speculate="off", prefix_cache=False, **options)
        self.scheduler = Scheduler(options, cache, cost, sight=sight)
        backend, self.steps = Seeing(COSTS.predict), []
        self._stepper = Stepper(self.scheduler, backend, backend.clock)

    def add(self, length, output, tiles=0, client=""):
        own = tuple(Tile(None, 8, 8, b"", 5 + 66 * i) for i in range(tiles))
        sequence = Sequence([1] * length, length + output, tiles=own, client=Client(client))
        self.scheduler.add(sequence)
        return sequence

    def run_until(self, sequence):
        while not sequence.finish_reason:
            self.steps.append(self._stepper.step())
        return self.steps[-1].end


def test_the_gap_is_held_and_the_tower_gets_the_rest_of_each_step():
    machine = Machine(max_gap_ms=100)
    stream, pictures = machine.add(5, 2000), [machine.add(150, 1, tiles=2) for _ in range(3)]
    seconds = max(map(machine.run_until, pictures))
    times = [s.end for s in machine.steps if any(p.sequence is stream for p in s.progress)]
    assert max(b - a for a, b in pairwise(times)) <= 0.1
    assert seconds < 1.3 * 6 * TILE_SECONDS


def test_a_short_prompt_passes_a_picture():
    machine = Machine()
    machine.add(80, 1, tiles=1)
    assert machine.run_until(machine.add(70, 1)) < TILE_SECONDS / 2


def test_a_client_with_pictures_gets_its_share_and_no_more():
    def seconds(beside_pictures):
        machine = Machine()
        for _ in range(20 * beside_pictures):
            machine.add(80, 1, tiles=1, client="ann")
        return max(map(machine.run_until, [machine.add(500, 1, client="bob") for _ in range(10)]))

    assert seconds(True) / seconds(False) == pytest.approx(2, abs=0.25)


def test_no_chunk_ends_among_tokens_that_see_each_other():
    machine = Machine(two_way=True, prefill_budget=20)
    machine.run_until(sequence := machine.add(150, 1, tiles=2))
    ends = [c.start + len(c.tokens) for step in machine.steps for c in step.plan.chunks]
    assert not [end for end in ends for tile in sequence.tiles if tile.start < end < tile.end]
