"""What a job asks of the model, from the options that its user gives."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from chairlift.batch.fields import schema_of
from chairlift.batch.spec import JobSpec
from chairlift.config import ENGINE_OPTIONS, EngineOptions
from chairlift.errors import OptionError
from chairlift.files.json import parse_json
from chairlift.files.text import read_text

_EXTRACT = "Extract these fields from the message, as JSON: "
_LIST_TOKENS = 1024  # a small model can go on with a list until the context is full


def with_fields(spec: JobSpec, fields: str) -> JobSpec:
    """The model is told the fields, and answers greedily unless a temperature is given."""
    spec = _with_schema(spec, schema := schema_of(fields))
    defaults: dict[str, Any] = {"temperature": 0.0}
    lists = [name for name, field in schema["properties"].items() if field.get("type") == "array"]
    optional = [name for name, field in schema["properties"].items() if "anyOf" in field]

    # Unless it is shown how to say that there is nothing, a small model invents a value. It would
    # even copy `text?` as one. No wording is a cure: whatever makes the model invent less, such as
    # an example with no values, also makes it miss more.
    lines = [re.sub(r"(:\s*text\s*)?\?(?=\s*(,|$))", "", fields)]
    lines += (f'If the message has a {x}, copy it. If not, write "{x}": null' for x in optional)
    if lists:
        empty = json.dumps({name: [] for name in lists}, ensure_ascii=False)
        lines.append(f"Copy only what the message says. If it has none of this, answer {empty}")
    if "[]" in fields and not spec.thinking:
        defaults["max_tokens"] = _LIST_TOKENS

    asked = f"{spec.system}\n\n{_EXTRACT}" if spec.system else _EXTRACT
    return replace(
        spec,
        extracts=True,
        system=asked + "\n".join(lines),
        former_system=asked + fields,
        defaults=defaults | spec.defaults,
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
