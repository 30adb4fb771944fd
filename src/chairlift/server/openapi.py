"""The description of the routes, and the page that shows it."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from chairlift.protocol.schemas import Body, Object

# The live page keeps its API key on this origin, so the browser may run only these very files.
_SWAGGER = "https://cdn.jsdelivr.net/npm/swagger-ui-dist@5.36.0"
_STYLE_HASH = "sha384-z/AtSaOHGn5MJ5auAHXUypohywlIWLBZo1jeGmhdpVIbCnFhxAH92cwdV41oyINc"
_SCRIPT_HASH = "sha384-fUpRgC19yPykTqzdrUbdAg8NTiu16NEKf9U12J+IJWCg8/1mEI8f2+PEIz60Wyd+"
PAGE = f"""<!DOCTYPE html>
<title>chairlift</title>
<link rel="stylesheet" href="{_SWAGGER}/swagger-ui.css" integrity="{_STYLE_HASH}" crossorigin>
<div id="routes"></div>
<script src="{_SWAGGER}/swagger-ui-bundle.js" integrity="{_SCRIPT_HASH}" crossorigin></script>
<script>SwaggerUIBundle({{ url: 'openapi.json', dom_id: '#routes', deepLinking: true }})</script>
"""
_RESPONSES = {
    "200": {"description": "The reply"},
    "4XX": {"description": "An error in the shape of the route's API"},
}

Operation = tuple[str, str, str, type[Body] | None]  # a path, a method, a name and a body


def describe(operations: Iterable[Operation], keyed: bool) -> Object:
    """With no key the scheme is optional, since a proxy in front may still want one."""
    from importlib.metadata import version

    paths: dict[str, Object] = defaultdict(dict)
    for path, method, name, body in operations:
        path = path.replace(":path}", "}")
        about = {"summary": name.replace("_", " ").title(), "responses": _RESPONSES}
        paths[path][method.lower()] = about | _input(path, body)
    return {
        "openapi": "3.1.0",
        "info": {"title": "chairlift", "version": version("chairlift")},
        "servers": [{"url": "."}],  # right under any prefix
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, *([] if keyed else [{}])],
    }


def _input(path: str, body: type[Body] | None) -> Object:
    if not body:
        in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
        return {"parameters": [in_path | {"name": n} for n in re.findall("{(.*?)}", path)]}
    schema = body.model_json_schema()
    parts, (example,) = schema.pop("$defs", {}), schema.pop("examples")
    content = {"application/json": {"schema": _inlined(schema, parts), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def _inlined(schema: Any, parts: Object) -> Any:
    """Inside the description, a reference to `$defs` would lead nowhere."""
    if isinstance(schema, list):
        return [_inlined(item, parts) for item in schema]
    if not isinstance(schema, dict):
        return schema
    referred = parts.get(str(schema.get("$ref")).rpartition("/")[2], {})
    return {key: _inlined(v, parts) for key, v in (referred | schema).items() if key != "$ref"}
