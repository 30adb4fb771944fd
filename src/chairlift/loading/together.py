"""Several models in one process: on one set of threads, and within one memory budget."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack

from chairlift import machine
from chairlift.config import EngineOptions
from chairlift.errors import ModelError, OptionError
from chairlift.loading.loaded import LoadedModel
from chairlift.loading.loader import carry_out, plan_load
from chairlift.loading.memory import spare_for
from chairlift.models.model import Model

SHARED_OPTIONS = ("backend", "isa", "threads")


def check_shared_options(each: Sequence[EngineOptions]) -> None:
    for name in SHARED_OPTIONS:
        if len({getattr(options, name) for options in each}) > 1:
            raise OptionError(f"the models run on the same threads, so they need the same {name}")


def load_together(
    models: Sequence[tuple[Model, EngineOptions, str]],
    memory: int | None = None,
    fetches: bool = False,
) -> list[LoadedModel]:
    """Loads models for a server, each under the name that is given with it.

    The memory that all the weights leave is divided evenly. What one model does not take of its
    share goes to the models after it.
    """
    if len(models) == 1:
        ((model, options, name),) = models
        return [carry_out(plan_load(model, options, name, memory, fetches=fetches), serving=True)]
    check_shared_options([options for _, options, _ in models])
    for name, count in Counter(name for _, _, name in models).items():
        if count > 1:
            raise OptionError(f"{name} names two models: add ,name=NAME after one of them")
    free, needs = memory or machine.available_memory(), []
    for model, options, _ in models:
        try:
            needs.append(free - spare_for(model.graph, options, free))
        except ModelError as error:
            raise ModelError(f"{model.name}, beside the models before it: {error}") from None
        free -= needs[-1]

    # Those that keep no KV take next to nothing, so they go first.
    order = sorted(range(len(models)), key=lambda i: not models[i][0].graph.needs_whole_texts)
    loaded: dict[int, LoadedModel] = {}
    device = None
    with ExitStack() as cleanup:
        for index in order:
            model, options, name = models[index]
            share = needs[index] + free // (len(models) - len(loaded))
            latest = carry_out(
                plan_load(model, options, name, share, fetches=fetches), serving=True, device=device
            )
            cleanup.callback(latest.runner.resources.close)
            free -= latest.memory.extra
            loaded[index], device = latest, latest.backend.device
        cleanup.pop_all()
    return [loaded[index] for index in range(len(models))]
