"""What a job asks of the model, from the options that its user gives."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chairlift.batch.fields import schema_of
from chairlift.batch.recipe import Recipe
from chairlift.config import ENGINE_OPTIONS, EngineOptions
from chairlift.errors import OptionError
from chairlift.files.json import parse_json
from chairlift.files.text import read_text


def with_fields(recipe: Recipe, fields: str) -> Recipe:
    """The model is told the fields, and answers greedily unless a temperature is given."""
    asked = f"Extract these fields from the message, as JSON: {fields}"
    recipe = _with_schema(recipe, schema_of(fields))
    return replace(
        recipe,
        system=f"{recipe.system}\n\n{asked}" if recipe.system else asked,
        defaults={"temperature": 0.0} | recipe.defaults,
    )


def with_schema_file(recipe: Recipe, path: str) -> Recipe:
    text = read_text(path)
    try:
        if not isinstance(schema := parse_json(text), dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise OptionError(f"{path} is not a JSON Schema: {error}") from None
    return _with_schema(recipe, schema)


def as_begun(options: EngineOptions, begun_with: Mapping[str, Any]) -> EngineOptions:
    """A job that resumes keeps the context and the precision that were chosen for it."""
    if not (options.max_model_len or options.kv_cache_tokens):  # or it would follow free memory
        options = replace(options, max_model_len=begun_with.get("max_model_len"))
    precisions = ENGINE_OPTIONS["weights"].choices
    if options.weights == "auto" and begun_with.get("precision") in precisions:
        options = replace(options, weights=begun_with["precision"])
    return options


def _with_schema(recipe: Recipe, schema: dict[str, Any]) -> Recipe:
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return replace(recipe, defaults=recipe.defaults | {"response_format": form})
