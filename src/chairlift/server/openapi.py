"""The description that /docs shows."""

import re
from typing import Any

from fastapi import FastAPI

from chairlift.protocol.route import Route
from chairlift.protocol.schemas import Object


def operation(route: Route) -> Object:
    """FastAPI reads none of a route's input, since a worker does."""
    if not route.body:
        in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
        return {"parameters": [in_path | {"name": n} for n in re.findall("{(.*?)}", route.path)]}
    schema = route.body.model_json_schema()
    parts, (example,) = schema.pop("$defs", {}), schema.pop("examples")
    content = {"application/json": {"schema": _inlined(schema, parts), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def describe(app: FastAPI, keyed: bool) -> Object:
    """With no key the scheme is optional, since a proxy in front may still want one."""
    description = app.openapi()
    schemes = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
    return description | {
        "servers": [{"url": "."}],  # right under any prefix
        "components": description.get("components", {}) | schemes,
        "security": [{"key": []}, *([] if keyed else [{}])],
    }


def _inlined(schema: Any, parts: Object) -> Any:
    """Inside the description, a reference to `$defs` would lead nowhere."""
    if isinstance(schema, list):
        return [_inlined(item, parts) for item in schema]
    if not isinstance(schema, dict):
        return schema
    referred = parts.get(str(schema.get("$ref")).rpartition("/")[2], {})
    return {key: _inlined(v, parts) for key, v in (referred | schema).items() if key != "$ref"}
