"""Several models in one process: on one set of threads, and within one memory budget."""

from collections.abc import Sequence
from contextlib import ExitStack

from chairlift import machine
from chairlift.config import EngineOptions
from chairlift.engine.engine import Engine
from chairlift.engine.loading import Host, spare_for
from chairlift.engine.turns import Turns
from chairlift.errors import ModelError, OptionError
from chairlift.models.model import Model

SHARED_OPTIONS = ("backend", "isa", "threads")


def start_engines(models: Sequence[tuple[Model, EngineOptions]]) -> list[Engine]:
    """For serving. What all the weights leave is divided evenly, and what one leaves goes on."""
    if len(models) == 1:
        return [Engine(*models[0], serving=True)]
    for name in SHARED_OPTIONS:
        if len({getattr(options, name) for _, options in models}) > 1:
            raise OptionError(f"the models run on the same threads, so they need the same {name}")
    free, needs = machine.available_memory(), []
    for model, options in models:
        try:
            needs.append(free - spare_for(model.graph, options, free))
        except ModelError as error:
            raise ModelError(f"{model.name}, beside the models before it: {error}") from None
        free -= needs[-1]

    # Those that keep no KV take next to nothing, so they go first.
    order = sorted(range(len(models)), key=lambda i: not models[i][0].graph.needs_whole_texts)
    engines: dict[int, Engine] = {}
    turns, neighbour = Turns(), None
    with ExitStack() as cleanup:
        for index in order:
            host = Host(needs[index] + free // (len(models) - len(engines)), neighbour)
            engines[index] = engine = Engine(*models[index], serving=True, host=host, turns=turns)
            cleanup.callback(engine.close)
            free -= engine.loaded.extra_bytes
            neighbour = engine.backend
        cleanup.pop_all()
    return [engines[index] for index in range(len(models))]
