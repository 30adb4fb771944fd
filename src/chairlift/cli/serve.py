"""`chairlift serve`."""

import os
from contextlib import closing
from typing import Any

from chairlift import machine
from chairlift.cli import vllm
from chairlift.cli.flags import (
    MODEL_HELP,
    Flags,
    Parser,
    add_engine,
    add_options,
    add_ray,
    engine_given,
    given,
    number,
)
from chairlift.config import default_model
from chairlift.errors import OptionError
from chairlift.options import options_of, with_environment
from chairlift.server.keys import check_access, read_keys
from chairlift.server.model_specs import options_for_downloads, read_specs
from chairlift.server.settings import (
    SERVER_OPTIONS,
    WORKER_MODULE,
    ModelSpec,
    Settings,
    StartOptions,
)
from chairlift.workers.pool import WorkerPool

_KEY_REMEDY = "give the models first, or repeat --api-key for each key"


def add_flags(parser: Parser) -> None:
    parser.set_defaults(after_key_flags=())  # which the parser fills
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"{MODEL_HELP}. Options for one model follow it: MODEL,slots=8,name=NAME",
    )
    add_options(parser, "server options, also read from CHAIRLIFT_<NAME>", SERVER_OPTIONS.values())
    add_ray(parser)
    parser.add_argument(
        "--replicas", type=number(int, 1), metavar="N", help="with --ray (default: one a node)"
    )
    add_engine(parser)
    vllm.add_flags(parser)


def run(flags: Flags) -> int:
    values = given(flags, SERVER_OPTIONS)
    chosen = with_environment(options_of(Settings), values)
    models = _models(flags, on_demand=chosen.get("on_demand", False))
    start = StartOptions(**with_environment(options_of(StartOptions), values))
    specs = read_specs(models, engine_given(flags), start.served_model_name, start.chat_template)
    keys = read_keys(start.api_key, start.named_key)
    if not models and (start.served_model_name or start.chat_template):
        raise OptionError("--served-model-name and --chat-template describe one model: name it too")
    for_downloads = options_for_downloads(engine_given(flags), alone=not models)
    settings = Settings(keys=keys, for_downloads=for_downloads, **chosen)
    check_access(settings)
    if flags.ray:
        _start_log(flags, start)
        _serve_on_ray(flags, specs, settings)
    elif flags.replicas:
        raise OptionError("--replicas goes with --ray")
    else:
        # The workers' imports take as long as our own, so they begin first, on another core.
        with closing(WorkerPool[Any](WORKER_MODULE)) as workers:
            with machine.without_collections():
                from chairlift.server.run import serve
            _start_log(flags, start)
            serve(specs, settings, workers)
    return 0


def _start_log(flags: Flags, start: StartOptions) -> None:
    from chairlift.server.logs import format_log

    format_log(start.log_format)
    vllm.report_idle(flags)


def _serve_on_ray(flags: Flags, specs: list[ModelSpec], settings: Settings) -> None:
    from chairlift.cluster.connect import connect

    if not settings.port:
        raise OptionError("with --ray the port cannot be 0")
    if settings.on_demand:
        raise OptionError("with --ray, name the models: each node has other downloads on offer")
    with connect(flags.ray, *((spec.model, spec.options) for spec in specs)) as portable:
        from chairlift.cluster.serve import serve_replicas  # Ray is there, as `connect` has seen

        specs = [
            spec._replace(model=model, options=options)
            for spec, (model, options) in zip(specs, portable, strict=True)
        ]
        serve_replicas(specs, settings, flags.replicas, local=flags.ray == "local")


def _models(flags: Flags, on_demand: bool) -> list[str]:
    """A line is refused if a key could go to the hub as a model, or a model become a key."""
    if flags.models and flags.named_model:
        raise OptionError("the model is given twice: leave --model out")
    if any(model in flags.after_key_flags and _may_be_a_key(model) for model in flags.models):
        raise OptionError(f"what follows the key may be a key or a model: {_KEY_REMEDY}")
    later_keys = [key for keys in flags.api_key or () for key in keys[1:]]
    if any(map(_looks_like_a_model, later_keys)):
        raise OptionError(f"a model after --api-key would become a key: {_KEY_REMEDY}")
    if flags.models or flags.named_model:
        return flags.models or [flags.named_model]
    if later_keys and not on_demand:
        raise OptionError(f"the last value of --api-key may be a key or a model: {_KEY_REMEDY}")
    if any(len(names) > 1 for names in flags.served_model_name or ()):
        raise OptionError("it is unclear which value is the model: give the model first")
    if on_demand and not os.environ.get("CHAIRLIFT_MODEL"):
        return []
    return [default_model()]


def _may_be_a_key(text: str) -> bool:
    """After --api-key=KEY, argparse takes a second key for a model."""
    model = text.partition(",")[0]
    return not os.path.lexists(model) and ("/" not in model or "=" in model)


def _looks_like_a_model(text: str) -> bool:
    """No key in base64 has both a slash and a hyphen."""
    return os.path.lexists(text) or ("/" in text and "-" in text)
