"""The models that `serve` is given, each as MODEL or MODEL,OPTION=VALUE,..."""

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from chairlift.cli.flags import reader_of
from chairlift.config import SPECS, EngineOptions
from chairlift.errors import OptionError, brief
from chairlift.server.settings import Offer

MAX_MODELS = 16

# These describe one model, so a flag or a variable sets them for the first alone.
_OF_ONE = {"revision", "draft_model", "lora", "max_model_len", "kv_cache_tokens"}
_OF_ONE |= {"prefix_cache_dir", "record", "save_profile"}
_SETTING = re.compile(r",\s*([A-Za-z_-]+)=")


def read_offers(
    models: Sequence[str], given: Mapping[str, Any], names: Sequence[str], template: str | None
) -> list[Offer]:
    """`given` has the engine's flags. The names and the chat template are the first model's."""
    if len(models) > MAX_MODELS:
        raise OptionError(f"{len(models)} models are too many: the limit is {MAX_MODELS}")
    offers: list[Offer] = []
    for text in models:
        model, own = _split(text)
        named = [own.pop("name")] if "name" in own else []
        if offers:
            options = EngineOptions.resolve({**given, **own}, unset=_OF_ONE - own.keys())
            offers.append(Offer(model, options, named or [model]))
        else:
            options = EngineOptions.resolve({**given, **own})
            offers.append(Offer(model, options, [*named, *names] or [model], template))
    return offers


def is_on_this_machine(text: str) -> bool:
    """Whether it is certainly a model. Nobody else is asked."""
    from huggingface_hub import try_to_load_from_cache

    model = _SETTING.split(text)[0]
    with suppress(OSError, ValueError):
        path = Path(model)
        if (path / "config.json").is_file() or (path.suffix == ".gguf" and path.is_file()):
            return True
        return isinstance(try_to_load_from_cache(model, "config.json"), str)
    return False


def _split(text: str) -> tuple[str, dict[str, Any]]:
    if os.path.lexists(text):  # unlike Path.exists, it takes a text of any length
        return text, {}
    model, *parts = _SETTING.split(text)
    own: dict[str, Any] = {}
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        if (name := key.replace("-", "_")) in own or not value:
            raise OptionError(f"{brief(text)} must give {key} one value")
        try:
            own[name] = reader_of(name)(value) if name in SPECS else value
        except ArgumentTypeError as error:
            raise OptionError(f"{key} of {brief(model)}: {error}") from None
    return model, own
