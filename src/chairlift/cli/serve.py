"""Serve a model through OpenAI's HTTP interface."""

import argparse
import logging
import os
from dataclasses import fields, replace
from typing import Any

from chairlift.cli.flags import (
    Flags,
    Named,
    Parser,
    add_engine,
    add_ray,
    checked,
    engine_given,
    flag,
    number,
)
from chairlift.cli.startup import without_collections
from chairlift.config import DEFAULT_MODEL, MODEL_FORMS, SPECS, EngineOptions
from chairlift.errors import OptionError
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile
from chairlift.server.settings import Settings

log = logging.getLogger("chairlift")

_ADAPTER_LIMITS = ("max_loras", "max_cpu_loras", "max_lora_rank")
_NUMBERS = {
    "port": (number(int, 0, 65535), "0 takes any free one"),
    "max_queue": (number(int, 0), "most requests that wait for a slot; more get 429"),
    "keep_alive": (number(float, 1), "seconds for which an idle connection stays open"),
    "grace_period": (number(float, 0), "seconds for running requests to finish after SIGTERM"),
    "stall_timeout": (number(float, 0.1), "seconds in one step after which the engine is stuck"),
}


def add_flags(parser: Parser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default=DEFAULT_MODEL,
        help=f"{MODEL_FORMS} (default: %(default)s)",
    )
    parser.add_argument("--host", default=Settings.host, help="(default: %(default)s)")
    for name, (kind, text) in _NUMBERS.items():
        default = getattr(Settings, name)
        parser.add_argument(
            flag(name),
            type=kind,
            default=default,
            metavar="N",
            help=f"{text} (default: {default:g})",
        )
    parser.add_argument("--api-key", metavar="KEY", help="also read from CHAIRLIFT_API_KEY")
    several: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("--served-model-name", metavar="NAME", help="repeatable", **several)
    parser.add_argument(
        "--allowed-origins", metavar="ORIGIN", help="for CORS; repeatable", **several
    )
    parser.add_argument(
        "--chat-template", metavar="FILE", help="a Jinja file, or the template itself"
    )
    add_ray(parser)
    parser.add_argument(
        "--replicas", type=number(int, 1), metavar="N", help="with --ray (default: one a node)"
    )
    add_engine(parser)
    vllm = parser.add_argument_group("vLLM's flags for adapters")
    vllm.add_argument(
        "--lora-modules",
        dest="lora",
        nargs="+",
        type=_module,
        action=Named,
        metavar="NAME=FOLDER",
        help="as --lora, or JSON with name and path",
    )
    vllm.add_argument("--enable-lora", action="store_true", help="not needed")
    for name in _ADAPTER_LIMITS:
        vllm.add_argument(flag(name), type=number(int, 1), metavar="N", help="not needed")


def _module(text: str) -> Any:
    if text.lstrip().startswith("{"):
        try:
            text = "{name}={path}".format_map(parse_json(text))
        except (ValueError, KeyError):
            raise argparse.ArgumentTypeError("its JSON needs a name and a path") from None
    return checked(SPECS["lora"])(text)


def run(flags: Flags) -> int:
    if limits := [flag(name) for name in _ADAPTER_LIMITS if getattr(flags, name)]:
        log.info(
            "%s: no effect, since all adapters stay loaded and share each step", ", ".join(limits)
        )
    given = {field.name: getattr(flags, field.name) for field in fields(Settings)}
    if flags.api_key is None:
        given["api_key"] = os.environ.get("CHAIRLIFT_API_KEY")
    if given["api_key"] is not None and not given["api_key"].strip():
        raise OptionError("the API key is empty: give one, or leave it unset")
    if flags.chat_template and "{" not in flags.chat_template:
        with TextFile(flags.chat_template) as file:
            given["chat_template"] = "".join(file.lines())
    options, settings = EngineOptions.resolve(engine_given(flags)), Settings(**given)

    if flags.ray:
        from chairlift.cluster.connect import connect

        if not flags.port:
            raise OptionError("with --ray the port cannot be 0")
        with connect(flags.ray, flags.model, options) as (model, options):
            from chairlift.cluster.serve import serve_replicas

            named = replace(settings, served_model_name=flags.served_model_name or [flags.model])
            serve_replicas(model, options, named, flags.replicas)
    elif flags.replicas:
        raise OptionError("--replicas goes with --ray")
    else:
        with without_collections():
            from chairlift.server.run import serve

        serve(flags.model, options, settings)
    return 0
