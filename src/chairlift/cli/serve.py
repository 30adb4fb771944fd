"""Serve a model through OpenAI's HTTP interface."""

import os
from dataclasses import fields, replace
from typing import Any

from chairlift.cli.flags import Flags, Parser, add_engine, add_ray, engine_given, flag, number
from chairlift.config import DEFAULT_MODEL, EngineOptions
from chairlift.errors import OptionError
from chairlift.files.text import TextFile
from chairlift.server.settings import Settings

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
        help="a hub id or a folder (default: %(default)s)",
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


def run(flags: Flags) -> int:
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
        from chairlift.server.run import serve

        serve(flags.model, options, settings)
    return 0
