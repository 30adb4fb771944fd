"""The models that `serve` is given, each as MODEL or MODEL,OPTION=VALUE,..."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from chairlift.config import ENGINE_OPTIONS, EngineOptions
from chairlift.errors import OptionError, brief
from chairlift.files.paths import check_outputs
from chairlift.files.text import read_text
from chairlift.server.settings import ModelSpec

MAX_MODELS = 16

# These describe one model, so a flag or a variable sets them for the first alone.
_OF_ONE = {"revision", "draft_model", "lora", "max_model_len", "kv_cache_tokens"}
_OF_ONE |= {"prefix_cache_dir", "record", "save_profile"}
_SETTING = re.compile(r",\s*([A-Za-z_-]+)=")


def read_specs(
    models: Sequence[str], given: Mapping[str, Any], names: Sequence[str], template: str | None
) -> list[ModelSpec]:
    """`given` has the engine's flags. The names and the template, or its file, are the first's."""
    if len(models) > MAX_MODELS:
        raise OptionError(f"{len(models)} models are too many: the limit is {MAX_MODELS}")
    specs: list[ModelSpec] = []
    for text in models:
        model, overrides = _split(text)
        named = [overrides.pop("name")] if "name" in overrides else []
        if specs:
            options = EngineOptions.resolve(
                {**given, **overrides}, unset=_OF_ONE - overrides.keys()
            )
            specs.append(ModelSpec(model, options, named or [model]))
        else:
            options = EngineOptions.resolve({**given, **overrides})
            specs.append(ModelSpec(model, options, [*named, *names] or [model], _source(template)))
    written = [path for s in specs for path in (s.options.record, s.options.save_profile)]
    read = [path for s in specs for path in (s.model, s.options.draft_model)]
    check_outputs(written, [*read, template])
    return specs


def options_for_downloads(given: Mapping[str, Any], alone: bool) -> EngineOptions:
    """Of the models that --on-demand finds. They are `alone` if no model is named."""
    of_one = _OF_ONE - {"kv_cache_tokens"}
    if alone and (misplaced := of_one.intersection(given)):
        flag = min(misplaced).replace("_", "-")
        raise OptionError(f"--{flag} describes one model: name that model too")
    return EngineOptions.resolve(given, unset=of_one)


def _source(template: str | None) -> str | None:
    return template if not template or "{" in template else read_text(template)


def _split(text: str) -> tuple[str, dict[str, Any]]:
    if os.path.lexists(text):  # unlike Path.exists, it takes a text of any length
        return text, {}
    model, *parts = _SETTING.split(text)
    overrides: dict[str, Any] = {}
    for key, value in zip(parts[::2], parts[1::2], strict=True):
        if (name := key.replace("-", "_")) in overrides or not value:
            raise OptionError(f"{brief(text)} must give {key} one value")
        declared = ENGINE_OPTIONS.get(name)
        overrides[name] = declared.parse(value, f"{key} of {brief(model)}") if declared else value
    return model, overrides
