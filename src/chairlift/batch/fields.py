"""The fields of a structured answer: as columns, and as named on the command line."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from chairlift.errors import OptionError, brief
from chairlift.files.values import read_numeral
from chairlift.protocol.schemas import Object

PREFIX = "field:"  # keeps a field's cell apart from ours of the same name
MAX_FIELDS = 1024

_MAX_DEPTH = 4  # a deeper object stays JSON, in one column
_TYPES: dict[str, Object] = {
    "text": {"type": "string"},
    "int": {"type": "integer"},
    "number": {"type": "number"},
    "bool": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
}
_SYNONYMS = {
    "str": "text",
    "string": "text",
    "integer": "int",
    "float": "number",
    "boolean": "bool",
}

Path = tuple[str, ...]


class Fields:
    """A column for each property, and for a nested object one for each of its own."""

    def __init__(self, schema: Object | None = None) -> None:
        self._schema = schema
        self._paths: dict[str, Path] = {}
        for path in self._leaves([schema], (), frozenset()):
            name = PREFIX + ".".join(path)
            while name in self._paths:  # as for "a.b" beside an "a" that has a "b"
                name += "_"
            self._paths[name] = path
            if len(self._paths) > MAX_FIELDS:
                raise OptionError(f"the schema has more than {MAX_FIELDS:,} fields")

    @property
    def columns(self) -> Sequence[str]:
        return [*self._paths]

    def cells(self, answer: str) -> Object:
        if not self._paths:
            return {}
        whole = read_answer(answer)
        return {name: _at(whole, path) for name, path in self._paths.items()}

    def _leaves(self, schemas: list[Any], path: Path, above: frozenset[int]) -> Iterator[Path]:
        forms = self._alternatives(schemas)
        objects = [form for form in forms if isinstance(form.get("properties"), dict)]
        properties: dict[str, list[Any]] = {}
        if len(path) < _MAX_DEPTH and above.isdisjoint(map(id, objects)):
            for form in objects:
                for name, inner in form["properties"].items():
                    properties.setdefault(name, []).append(inner)
        others = [f for f in forms if f.get("type", "null") != "null" and "properties" not in f]
        if path and (others or not properties):
            yield path
        for name, inner in properties.items():
            yield from self._leaves(inner, (*path, name), above.union(map(id, objects)))

    def _alternatives(self, schemas: list[Any]) -> list[Object]:
        """These, and all that they refer to or combine."""
        found: dict[int, Object] = {}
        pending = list(schemas)
        for schema in pending:
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                steps = str(schema.get("$ref", "#/")).split("/")[1:]
                steps = [step.replace("~1", "/").replace("~0", "~") for step in steps]
                pending.append(_at(self._schema, steps))
                for key in ("allOf", "anyOf", "oneOf"):
                    pending += schema[key] if isinstance(schema.get(key), list) else ()
        return list(found.values())


def schema_of(text: str) -> Object:
    """From a list such as `name, age:int?, tags:text[], mood:happy|sad`, where `?` allows null."""
    properties: Object = {}
    for item in filter(str.strip, text.split(",")):
        name, _, kind = (part.strip() for part in item.strip().removesuffix("?").partition(":"))
        is_list = (kind or name).endswith("[]")
        if is_list:
            name, kind = (name, kind[:-2].strip()) if kind else (name[:-2].strip(), "")
        if "|" in kind:
            schema: Object | None = {"enum": [*dict.fromkeys(map(str.strip, kind.split("|")))]}
        else:
            schema = _TYPES.get(_SYNONYMS.get(kind.lower(), kind.lower() or "text"))
        if not name or not schema:
            raise OptionError(
                f"--fields has {brief(item.strip())}: write NAME or NAME:TYPE, where TYPE is "
                f"{', '.join(_TYPES)}, or choices such as yes|no, and [] after it makes a list"
            )
        if name in properties:
            raise OptionError(f"--fields has {brief(name)} twice")
        if is_list:
            # Two amounts may well be equal, but a name that comes twice is one name.
            distinct = {"uniqueItems": True} if "enum" in schema or schema is _TYPES["text"] else {}
            schema = {"type": "array", "items": schema, **distinct}
        optional = item.strip().endswith("?")
        properties[name] = {"anyOf": [schema, {"type": "null"}]} if optional else schema
    if not properties:
        raise OptionError("--fields is empty")
    closed = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


def item_of(field: Object) -> Object:
    """The schema of one value of a field from `schema_of`, which may be a list or optional."""
    field = field.get("anyOf", [field])[0]
    return field.get("items", field)


def names_of_type(schema: Object, kind: str) -> list[str]:
    return [name for name, field in schema["properties"].items() if item_of(field) == _TYPES[kind]]


def read_answer(answer: str) -> Any:
    return json.loads(answer, parse_float=_number)


def _at(value: Any, path: Sequence[str]) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _number(text: str) -> Any:
    """12.50 is a plain number. One with more digits than a float has keeps them."""
    return float(text) if len(text) <= 16 and "e" not in text.lower() else read_numeral(text)
