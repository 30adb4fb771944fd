"""Serve models through OpenAI's and Anthropic's HTTP interfaces."""

import argparse
import os
import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

from chairlift.cli import vllm
from chairlift.cli.flags import (
    MODEL_HELP,
    Flags,
    Parser,
    add_engine,
    add_ray,
    checked,
    engine_given,
    flag,
    number,
)
from chairlift.cli.keys import read_keys
from chairlift.cli.offers import is_on_this_machine, read_offers
from chairlift.cli.paths import check_outputs
from chairlift.cli.startup import without_collections
from chairlift.config import Spec, default_model
from chairlift.errors import OptionError
from chairlift.files.json import parse_json
from chairlift.files.text import TextFile
from chairlift.server.settings import Offer, Settings

_KEY_REMEDY = "give the models first, or repeat --api-key for each key"
_USUAL_PORTS = {"http": ":80", "https": ":443"}


class _Setting(NamedTuple):
    metavar: str
    help: str
    parse: Callable[[str], Any] = str
    action: Any = "store"  # argparse's, or "several" for many values after one flag


def _names(text: str) -> list[str]:
    """One, several with commas, or vLLM's JSON list, whose quotes a shell may have taken."""
    text = text.strip()
    if re.fullmatch(r"\[(?![\da-f]*:[\da-f:]*\])[^\"]*\]", text, re.I):  # not an IPv6 address
        text = text[1:-1].replace("'", "")
    try:
        names = parse_json(text) if re.match(r'\[\s*"', text) else text.split(",")
        return [name.strip() for name in names if name.strip()]
    except (ValueError, AttributeError):
        raise argparse.ArgumentTypeError("it must be a JSON list of texts") from None


def _origins(text: str) -> list[str]:
    """As a browser writes them, since they are compared letter for letter."""
    names = (name.lower().rstrip("/") for name in _names(text))
    return [name.removesuffix(_USUAL_PORTS.get(name.partition(":")[0], "")) for name in names]


def _root_path(text: str) -> str:
    return f"/{text.strip('/')}".rstrip("/")


_boolean = checked(Spec("", bool))
_SWITCH = argparse.BooleanOptionalAction
_SETTINGS = {
    "host": _Setting("HOST", "where to listen"),
    "port": _Setting("N", "0 takes any free one", number(int, 0, 65535)),
    "root_path": _Setting("PATH", "a prefix that a proxy leaves on each path", _root_path),
    "api_key": _Setting("KEY", "keys that need no name", lambda text: [text], "several"),
    "named_key": _Setting("NAME[:WEIGHT]=KEY", "keys with a name", lambda text: [text], "several"),
    "operator": _Setting(
        "NAME", "a key's name that may read /metrics; repeatable", _names, "append"
    ),
    "no_auth": _Setting("", "listen off loopback with no key", _boolean, "store_true"),
    "share_prefix_cache": _Setting("", "among keys that trust each other", _boolean, _SWITCH),
    "served_model_name": _Setting("NAME", "names to answer to", lambda text: [text], "several"),
    "chat_template": _Setting("FILE", "a Jinja file, or the template itself"),
    "allowed_origins": _Setting(
        "ORIGIN", "web pages that may call; repeatable", _origins, "append"
    ),
    "allowed_hosts": _Setting("HOST", "more names for a server with no key", _names, "append"),
    "log_format": _Setting(
        "text|json", "of every line", checked(Spec("", choices=("text", "json")))
    ),
    "log_requests": _Setting("", "a line for each request", _boolean, _SWITCH),
    "embed_token_ids": _Setting("", "take ids in /v1/embeddings", _boolean, _SWITCH),
    "max_queue": _Setting("N", "most requests that wait for a slot; more get 429", number(int, 0)),
    "keep_alive": _Setting("N", "seconds for which an idle connection stays", number(float, 1)),
    "grace_period": _Setting("N", "seconds for requests to end after SIGTERM", number(float, 0)),
    "stall_timeout": _Setting("N", "seconds in one step that count as stuck", number(float, 0.1)),
}
VARIABLES = tuple(_SETTINGS)


def add_flags(parser: Parser) -> None:
    parser.set_defaults(after_key_flags=())  # which the parser fills
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help=f"{MODEL_HELP}. One of several may end in options of its own: ,weights=int8,name=NAME",
    )
    group = parser.add_argument_group("server options, also read from CHAIRLIFT_<NAME>")
    for name, (metavar, text, parse, action) in _SETTINGS.items():
        if default := getattr(Settings, name, None):
            text += f" (default: {default})"
        if action in (_SWITCH, "store_true"):
            group.add_argument(flag(name), action=action, default=None, help=text)
        elif action == "several":
            group.add_argument(flag(name), action="append", nargs="+", metavar=metavar, help=text)
        else:
            group.add_argument(flag(name), action=action, type=parse, metavar=metavar, help=text)
    add_ray(parser)
    parser.add_argument(
        "--replicas", type=number(int, 1), metavar="N", help="with --ray (default: one a node)"
    )
    add_engine(parser)
    vllm.add_flags(parser)


def run(flags: Flags) -> int:
    models = _models(flags)
    _check_keys(flags)
    given = {name: value for name in _SETTINGS if (value := _setting(flags, name)) is not None}
    names, template = given.get("served_model_name", ()), _template(given.get("chat_template"))
    offers, settings = read_offers(models, engine_given(flags), names, template), _settings(given)
    _check_outputs(offers, given.get("chat_template"))
    with without_collections():
        from chairlift.server.logs import format_log
        from chairlift.server.origins import is_loopback
        from chairlift.server.run import serve

    if not (settings.keys or settings.no_auth or is_loopback(settings.host)):
        raise OptionError(
            f"anyone who can reach {settings.host} could use this server: set CHAIRLIFT_API_KEY "
            "or --api-key, or pass --no-auth if that is what you want"
        )
    format_log(given.get("log_format", "text"))
    vllm.report_idle(flags)
    if flags.ray:
        from chairlift.cluster.connect import connect

        if not settings.port:
            raise OptionError("with --ray the port cannot be 0")
        with connect(flags.ray, *((offer.model, offer.options) for offer in offers)) as portable:
            from chairlift.cluster.serve import serve_replicas

            offers = [
                offer._replace(model=model, options=options)
                for offer, (model, options) in zip(offers, portable, strict=True)
            ]
            serve_replicas(offers, settings, flags.replicas, local=flags.ray == "local")
    elif flags.replicas:
        raise OptionError("--replicas goes with --ray")
    else:
        serve(offers, settings)
    return 0


def _check_outputs(offers: list[Offer], template_file: str | None) -> None:
    written = [path for o in offers for path in (o.options.record, o.options.save_profile)]
    read = [path for o in offers for path in (o.model, o.options.draft_model)]
    check_outputs(written, [*read, template_file])


def _models(flags: Flags) -> list[str]:
    """With no other, models that follow a flag of several values are taken back from it.

    A value that might be a key never is, since the hub would be asked for it.
    """
    if flags.models and flags.named_model:
        raise OptionError("the model is given twice: leave --model out")
    if any(model in flags.after_key_flags and _may_be_a_key(model) for model in flags.models):
        raise OptionError(f"what follows the key may be a key or a model: {_KEY_REMEDY}")
    if flags.models or flags.named_model:
        return flags.models or [flags.named_model]
    taken = [
        *([names.pop()] for names in flags.served_model_name or () if len(names) > 1),
        *(_take_last(keys, is_on_this_machine) for keys in flags.api_key or ()),
        *(_take_last(keys, is_on_this_machine) for keys in flags.named_key or ()),
    ]
    found = [models for models in taken if models]
    if len(found) > 1:
        raise OptionError("it is unclear which value is the model: give the model first")
    last_keys = [keys[-1] for keys in flags.api_key or () if len(keys) > 1]
    named_elsewhere = found or os.environ.get("CHAIRLIFT_MODEL")
    if last_keys and (not named_elsewhere or any("/" in key for key in last_keys)):
        raise OptionError(f"the last value of --api-key may be a key or a model: {_KEY_REMEDY}")
    return found[0] if found else [default_model()]


def _take_last(values: list[str], is_model: Callable[[str], bool]) -> list[str]:
    models: list[str] = []
    while len(values) > 1 and is_model(values[-1]):
        models.insert(0, values.pop())
    return models


def _may_be_a_key(text: str) -> bool:
    """After --api-key=KEY, argparse takes a second key for a model."""
    model = text.partition(",")[0]
    return not os.path.lexists(model) and ("/" not in model or "=" in model)


def _check_keys(flags: Flags) -> None:
    if any(_looks_like_a_model(text) for keys in flags.api_key or () for text in keys[1:]):
        raise OptionError(f"a model after --api-key would become a key: {_KEY_REMEDY}")


def _looks_like_a_model(text: str) -> bool:
    """No key in base64 has both a slash and a hyphen."""
    return os.path.lexists(text) or ("/" in text and "-" in text)


def _setting(flags: Flags, name: str) -> Any:
    setting, variable = _SETTINGS[name], f"CHAIRLIFT_{name.upper()}"
    if (value := getattr(flags, name)) is not None:
        repeated = setting.action in ("append", "several")
        return [item for items in value for item in items] if repeated else value
    text = os.environ.get(variable)
    # An empty key is a mistake that would leave the server open. Kubernetes sets the other.
    if text is None or (not text and not name.endswith("_key")) or text.startswith("tcp://"):
        return None
    try:
        return setting.parse(text)
    except argparse.ArgumentTypeError as error:
        raise OptionError(f"{variable}: {error}") from None


def _settings(given: dict[str, Any]) -> Settings:
    values = {field.name: given[field.name] for field in fields(Settings) if field.name in given}
    keys = read_keys(given.get("api_key", ()), given.get("named_key", ()))
    settings, names = Settings(keys=keys, **values), dict.fromkeys(key.name for key in keys)
    if keys and settings.no_auth:
        raise OptionError("--no-auth contradicts the API key: leave one of them out")
    if not names.keys() >= set(settings.operator):  # it is not quoted, since it may be the key
        known = f"these are: {', '.join(names)}" if names else "there is none"
        raise OptionError(f"--operator takes the name of a key, and {known}")
    return settings


def _template(given: str | None) -> str | None:
    if not given or "{" in given:
        return given
    with TextFile(given) as file:
        return "".join(file.lines())
