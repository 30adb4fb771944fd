"""From a request's fields to SamplingParams."""

from typing import Any

from chairlift.errors import RequestError, brief
from chairlift.files.json import parse_json
from chairlift.protocol.models import Target
from chairlift.protocol.schemas import PLAIN_SAMPLING, Generation
from chairlift.request import SamplingParams

ANY_OBJECT = {"type": "object"}


def sampling_params(
    target: Target, body: Generation, schema: Any = None, /, **particular: Any
) -> SamplingParams:
    """`schema` and `particular` are what the body's API has its own way to ask for."""
    values = body.model_dump(include=set(PLAIN_SAMPLING), exclude_none=True)
    values["stop"] = [s for s in body.stop if s != ""] if isinstance(body.stop, list) else body.stop
    values["stop"] = values["stop"] or ()  # clients send "" and [""] for no stop
    values["lora"] = target.adapter
    values["logit_bias"] = {_token(key): bias for key, bias in (body.logit_bias or {}).items()}
    if body.max_tokens == -1:  # llama.cpp's word for no limit
        values["max_tokens"] = None
    if values.get("thinking_token_budget") == -1:  # and vLLM's
        del values["thinking_token_budget"]
    if "truncate_prompt_tokens" not in values:  # vLLM lets a side pass where nothing is cut
        values.pop("truncation_side", None)
    offered = [("json_schema", schema), *_constraints(body)]
    constraints = [(name, value) for name, value in offered if value is not None]
    if len(constraints) > 1:
        raise RequestError("only one output constraint can be given", param="response_format")
    values |= dict(constraints)
    if isinstance(text := values.get("json_schema"), str):  # as vLLM allows
        try:
            values["json_schema"] = parse_json(text)
        except ValueError as error:
            raise RequestError(f"the schema is not JSON: {error}", param="json_schema") from None
    return SamplingParams(**values | particular)


def _token(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 12):
        raise RequestError(
            f"logit_bias needs token ids as keys, not {brief(key)}", param="logit_bias"
        )
    return int(key)


def _constraints(body: Generation) -> list[tuple[str, Any]]:
    found: list[tuple[str, Any]] = [
        ("json_schema", body.guided_json),
        ("regex", body.guided_regex),
        ("choice", body.guided_choice),
        ("grammar", body.guided_grammar or None),
    ]
    match body.response_format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}} | {
            "type": "json_object" | "json_schema",
            "schema": dict(schema),
        }:
            found.append(("json_schema", schema))
        case {"type": "json_object"}:
            found.append(("json_schema", ANY_OBJECT))
        case {"type": "regex", "regex": str(regex)}:
            found.append(("regex", regex))
        case {"type": "choice", "choice": list(choice)}:
            found.append(("choice", choice))
        case _:
            raise RequestError(
                "response_format must be of type text, json_object, json_schema (with "
                "json_schema.schema), regex (with regex) or choice (with choice)",
                param="response_format",
            )
    for key, value in (body.structured_outputs or {}).items():
        if key == "json_object":
            found.append(("json_schema", ANY_OBJECT if value else None))
        elif key in ("json", "regex", "choice", "grammar"):
            found.append(("json_schema" if key == "json" else key, value))
        elif value:
            raise RequestError(
                f"structured_outputs has {brief(key)}, which is not supported",
                param="structured_outputs",
            )
    return found
