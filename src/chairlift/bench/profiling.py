"""Measures a cost profile, from real steps of many shapes."""

import logging
from contextlib import closing
from dataclasses import replace

from chairlift.bench.drivers import Local, play
from chairlift.config import EngineOptions
from chairlift.engine.stepper import time_steps
from chairlift.loading.loader import load
from chairlift.loading.profile import Profile
from chairlift.models.model import Model
from chairlift.simulate.workload import Span, synthetic

log = logging.getLogger("chairlift")

# Requests, inputs, outputs and the prefill budget. Batches drain, so every size occurs. Small
# steps come between all the others, and all come twice, so that a slow spell shows as one.
_FEW: tuple[int, Span, Span, int] = (4, (8, 40), (10, 60), 32)
_ROUNDS = 2 * [
    *(_FEW, (24, (4, 16), (2, 24), 64)),
    *(_FEW, (1, (1500, 1500), (40, 40), 256)),
    *(_FEW, (5, (100, 400), (10, 60), 48)),
]


def measure_profile(model: Model, options: EngineOptions, seed: int = 0) -> Profile:
    log.info("measuring a cost profile")
    options = replace(options, speculate="off", draft_model=None, max_gap_ms=0, prefill_budget=None)
    with closing(Local(loaded := load(model, options, serving=True))) as local:
        steps = time_steps(loaded.runner.stepper)
        shrink = min(loaded.inputs.model.max_model_len / 2048, 1)
        for index, (count, inputs, outputs, budget) in enumerate(_ROUNDS):
            loaded.runner.scheduler.pacer.budget = budget  # while it is idle, to save a reload
            play(synthetic(count, inputs, outputs, seed + index).scaled(length=shrink), local)
    return loaded.profile.fitted_to(steps)
