"""Fits a model's integer weights, and shows how far that has got."""

import logging
import time

from chairlift.backends.base import Footprint
from chairlift.backends.native.precision import INTEGERS
from chairlift.backends.native.sample import sample_for
from chairlift.models.model import Model

log = logging.getLogger("chairlift")

_QUIET_SECONDS = 1  # a fit that ends sooner says nothing
_LOG_SECONDS = 30


def fitted_weights(model: Model, footprint: Footprint) -> memoryview | None:
    """None unless the weights are integers. A terminal gets a bar, and a log gets a few lines."""
    if footprint.weights not in INTEGERS:
        return None
    from rich.console import Console  # a start from the cache needs none of these
    from rich.progress import Progress

    from chairlift.backends.native.fitting import fit

    console, title = Console(stderr=True), f"fitting {footprint.weights} weights"
    bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
    task, due = bar.add_task(title, total=1), time.monotonic() + _QUIET_SECONDS

    def report(done: float) -> None:
        nonlocal due
        bar.update(task, completed=done)
        if time.monotonic() < due:
            return
        if console.is_terminal:
            bar.start()
        else:
            log.info("%s: %s, %.0f%% done", model.name, title, 100 * done)
            due = time.monotonic() + _LOG_SECONDS

    try:
        return fit(model.graph, footprint, sample_for(model, footprint.weights), report)
    finally:
        if console.is_terminal:
            bar.stop()
