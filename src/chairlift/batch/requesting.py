"""What a job asks of the model, from the options that its user gives."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chairlift.batch.fields import schema_of
from chairlift.batch.spec import JobSpec
from chairlift.config import ENGINE_OPTIONS, EngineOptions
from chairlift.errors import OptionError
from chairlift.files.json import parse_json
from chairlift.files.text import read_text


def with_fields(spec: JobSpec, fields: str) -> JobSpec:
    """The model is told the fields, and answers greedily unless a temperature is given."""
    asked = f"Extract these fields from the message, as JSON: {fields}"
    spec = _with_schema(spec, schema_of(fields))
    return replace(
        spec,
        system=f"{spec.system}\n\n{asked}" if spec.system else asked,
        defaults={"temperature": 0.0} | spec.defaults,
    )


def with_schema_file(spec: JobSpec, path: str) -> JobSpec:
    text = read_text(path)
    try:
        if not isinstance(schema := parse_json(text), dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise OptionError(f"{path} is not a JSON Schema: {error}") from None
    return _with_schema(spec, schema)


def as_begun(options: EngineOptions, begun_with: Mapping[str, Any]) -> EngineOptions:
    """A job that resumes keeps the context and the precision that were chosen for it."""
    if not (options.max_model_len or options.kv_cache_tokens):  # or it would follow free memory
        options = replace(options, max_model_len=begun_with.get("max_model_len"))
    precisions = ENGINE_OPTIONS["weights"].choices
    if options.weights == "auto" and begun_with.get("precision") in precisions:
        options = replace(options, weights=begun_with["precision"])
    return options


def _with_schema(spec: JobSpec, schema: dict[str, Any]) -> JobSpec:
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    return replace(spec, defaults=spec.defaults | {"response_format": form})
