"""Measures a cost profile, from real steps of many shapes."""

import logging
from contextlib import closing
from dataclasses import replace

from chairlift.bench.drivers import Local, play
from chairlift.config import EngineOptions
from chairlift.engine.engine import Engine
from chairlift.engine.profile import Profile
from chairlift.models.model import Model
from chairlift.scheduling.cost import fit
from chairlift.scheduling.shape import Shape
from chairlift.simulate.workload import Span, synthetic

log = logging.getLogger("chairlift")

# Requests, inputs, outputs and the prefill budget. Batches drain, so every size occurs. Small
# steps follow memory's speed, which drifts most, so they come between all the others.
_FEW: tuple[int, Span, Span, int] = (4, (8, 40), (10, 150), 32)
_ROUNDS = [
    *(_FEW, (24, (4, 24), (2, 30), 64)),
    *(_FEW, (1, (1800, 1800), (60, 60), 256)),
    *(_FEW, (6, (100, 500), (10, 80), 48)),
    *(_FEW, (8, (8, 100), (10, 80), 128)),
    _FEW,
]


def measure_profile(model: Model, options: EngineOptions, seed: int = 0) -> Profile:
    log.info("measuring a cost profile")
    steps: list[tuple[Shape, float]] = []
    options = replace(options, speculate="off", max_gap_ms=0)
    with closing(Engine(model, options, serving=True)) as engine:
        engine.stepper.observers.append(
            lambda step: steps.append((step.plan.shape, step.end - step.start))
        )
        for index, (count, inputs, outputs, budget) in enumerate(_ROUNDS):
            engine.scheduler.pacer.budget = budget
            shrink = min(engine.intake.max_model_len / 2048, 1)
            play(
                synthetic(count, inputs, outputs, seed + index).scaled(length=shrink), Local(engine)
            )
        return replace(engine.profile, costs=fit(engine.loaded.first_guess, steps))
