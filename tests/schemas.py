"""Schemas as generators write them."""

import collections
import datetime as dt
import decimal
import enum
import fractions
import ipaddress
import pathlib
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple, NotRequired

import pydantic
from pydantic import BaseModel, Field
from typing_extensions import TypedDict


class Colour(enum.Enum):
    RED, GREEN = "red", "grün"


class Bus(BaseModel):
    kind: Literal["bus"] = "bus"
    line: int = 1


class Train(BaseModel):
    kind: Literal["train", "tram"] = "train"
    line: str = "S"


class Walk(BaseModel, extra="allow"):
    mode: Literal["foot"] = "foot"


class Tree(BaseModel):
    """A description with <|im_end|> in it."""

    title: str = Field("<eos>", alias="the title", examples=["<eos>"], deprecated=True)
    left: "Tree | None" = Field(None, description="the left one")
    twigs: list["Tree"] = Field([], max_length=1)


class Point(NamedTuple):
    x: float
    y: int = 0


class Options(TypedDict):
    type: str
    required: NotRequired[bool]


def bounded(kind, **bounds):
    return Annotated[kind, Field(**bounds)]


Ride = Annotated[Bus | Train, Field(discriminator="kind")]

# A grammar allows more than these do.
INEXACT = [
    bounded(dict[str, int], min_length=3, max_length=4),
    bounded(set[str], min_length=2, max_length=3),
    bounded(int, gt=0, multiple_of=2**30),
]
# pydantic itself must accept the answers for these.
PARSED = [
    *(str, int, float, bool, None, Any, bytes, Colour, Tree, Point, Options, Walk, Ride),
    *(dt.date, dt.time, dt.datetime, pydantic.AwareDatetime, pathlib.Path),
    *(uuid.UUID, pydantic.UUID4, ipaddress.IPv4Address, ipaddress.IPv6Address),
    *(pydantic.IPvAnyAddress, pydantic.SecretStr, pydantic.JsonValue, pydantic.Base64Bytes),
    *(pydantic.PositiveInt, pydantic.NegativeFloat, pydantic.FiniteFloat),
    *(Literal[1, "1", True, None], Literal["only"], int | str | None, Bus | Train, Ride | None),
    *(list[Ride], list[list[int]], tuple[int, str], tuple[()], tuple[bool, ...]),
    *(set[str], set[int], frozenset[Colour], set[tuple[int, int]], set[uuid.UUID], set[float]),
    *(dict, dict[str, int], dict[Colour, bool], dict[Literal["a", "b"], Bus], dict[uuid.UUID, int]),
    *(collections.deque[int], collections.Counter[str], collections.OrderedDict[str, list[str]]),
    dict[bounded(str, pattern="^x_[a-z]+$"), int],
    dict[bounded(str, min_length=2, max_length=3), int],
    *INEXACT,
    bounded(set[Colour], min_length=2),
    bounded(list[Colour], min_length=2, max_length=5),
    bounded(int, ge=-(2**63), le=2**63 - 1),
    bounded(int, gt=3, lt=100, multiple_of=7),
    bounded(float, gt=0, lt=1),
    bounded(float, ge=-90, le=90),
    bounded(float, ge=0.25, multiple_of=0.25, le=9),
    bounded(str, min_length=1, max_length=2**31 - 1),
    bounded(str, pattern=r"^\+?[1-9]\d{1,14}$"),
    bounded(str, pattern=r"^[\w.-]+@\S+$"),
    bounded(str, pattern="^cat|dog$", max_length=9),
    bounded(str, pattern=re.compile(r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*\W).{8,64}$")),
]
# And these have rules that their schemas do not state.
OTHERS = [
    *(decimal.Decimal, fractions.Fraction, complex, re.Pattern, pydantic.ByteSize),
    *(pydantic.AnyUrl, pydantic.HttpUrl, pydantic.PostgresDsn, pydantic.FilePath),
    *(ipaddress.IPv4Network, pydantic.Json[list[int]], pydantic.PastDate, dict[int, str]),
    dt.timedelta,
    bounded(decimal.Decimal, max_digits=5, decimal_places=2, ge=0),
]


def model_of(kind):
    return pydantic.create_model("Record", x=(kind, ...))


def text(**more):
    return {"type": "string", **more}


def record(required=(), **properties):
    return {"type": "object", "properties": properties, "required": [*required]}


NULL, INTEGER, NUMBER = {"type": "null"}, {"type": "integer"}, {"type": "number"}
SAFE = 2**53 - 1
CAT, DOG = record(name=text(), lives=INTEGER), record(["bark"], name=text(), bark=text())

ZOD = [
    text(
        format="email",
        pattern=r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]"
        r"@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
    ),
    text(format="cuid", pattern=r"^[cC][^\s-]{8,}$"),
    text(format="starts_with", pattern=r"^https:\/\/.*"),
    text(contentEncoding="base64", pattern=r"^$|^(?:[0-9a-zA-Z+/]{4})*(?:[0-9a-zA-Z+/]{3}=)?$"),
    text(pattern=r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$"),
    text(pattern=r"^(?!-)[a-z0-9-]{1,63}(?<!-)$"),
    text(pattern=r"\bid\b", maxLength=6),
    text(allOf=[{"pattern": "^a"}, {"pattern": "0$"}]),
    INTEGER | {"minimum": -SAFE, "maximum": SAFE},
    NUMBER | {"exclusiveMinimum": 0, "maximum": 1.7976931348623157e308},
    {"anyOf": [{"not": {}}, text()]},
    {"type": "object", "propertyNames": text(), "additionalProperties": NUMBER},
    {"type": "object", "propertyNames": text(enum=["a", "b"]), "required": ["a", "b"]},
    {"allOf": [record(["a"], a=text()), record(["b"], b=NUMBER)]},
    {"oneOf": [record(["t"], t={"const": n}, v=v) for n, v in enumerate([NULL, text()])]},
    record(["a", "b"], a=text(maxLength=2), b={"$ref": "#/properties/x/properties/a"}),
    {"anyOf": [NULL, {"type": "array", "items": {"$ref": "#/properties/x/anyOf/0"}}]},
    {"const": {"a": [1, {"b": None}]}},
]
GO = [
    {"$id": "https://example.com/t"} | record(["n"], n=INTEGER | {"minimum": 0, "maximum": 2**64}),
    {"type": ["null", "array"], "items": True},
    {"type": "object", "patternProperties": {"^[0-9]+$": text()}, "additionalProperties": False},
    {"type": "object", "patternProperties": {".*": INTEGER}},
    {"type": "object", "additionalProperties": {"not": {}}, "properties": {"any": True}},
    record(a=text(), b=text()) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
]
OPENAPI = [
    text(nullable=True, example="a", readOnly=True, xml={"name": "a"}) | {"x-order": 1},
    *(text(format=name) for name in ("byte", "binary", "password", "uri-reference", "hostname")),
    *(INTEGER | {"format": "int32"}, NUMBER | {"format": "double"}),
    {"oneOf": [CAT, DOG], "discriminator": {"propertyName": "name"}},
    {"oneOf": [{"const": f"c{n}", "title": str(n)} for n in range(300)]},
    {"oneOf": [INTEGER, NUMBER | {"minimum": 2}, text(), text(maxLength=2)]},
    {"allOf": [CAT, {"required": ["lives"]}], "unevaluatedProperties": False},
    CAT | {"minProperties": 1, "maxProperties": 1},
    CAT | {"dependentRequired": {"name": ["lives"]}},
    record(["us"], us={"type": "boolean"}, zip=text())
    | {
        "if": {"properties": {"us": {"const": True}}},
        "then": record(["zip"], zip=text(pattern=r"^\d{5}$")),
        "else": {"not": {"required": ["zip"]}},
    },
    {"type": "array", "contains": {"const": 1}, "maxContains": 1, "items": {"enum": [1, 2]}},
    text(maxLength=1) | {"not": {"enum": ["", '"']}},
    {"enum": ["3", 3, "null", None, [3], "a\nb", ""]},
]
OLD_DRAFTS = [
    NUMBER | {"minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": False},
    {"type": "array", "items": [text(), INTEGER], "additionalItems": False},
    CAT | {"dependencies": {"name": ["lives"], "lives": {"required": ["name"]}}},
]


def random_schema(rng, depth):
    def inner():
        return random_schema(rng, depth - 1)

    def some(make, most=2):
        return [make() for _ in range(rng.randint(1, most))]

    def count():
        return rng.randrange(4)

    def value():
        return rng.choice([0, 1, 2.5, -3, True, None, "", "a", "1", "null", "ab", [1], {"a": 0}])

    def name():
        return rng.choice(["a", "b", "ab"])

    def pattern():
        return rng.choice(["^a", "b$", r"^\d*$", r"\W", "^(?!a)", "a|^$"])

    kinds = ["string", "integer", "number", "boolean", "null", "array", "object"]
    sizes = [side + what for side in ("min", "max") for what in ("Length", "Items", "Properties")]
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    makers = {
        "enum": lambda: some(value, 4),
        "const": value,
        "pattern": pattern,
        "required": lambda: list({*some(name)}),
        "multipleOf": lambda: rng.choice([0.5, 2, 3]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {name(): [name()]},
        **dict.fromkeys(sizes, count),
        **dict.fromkeys(bounds, lambda: rng.choice([-2.5, -1, 0, 0.125, 1, 10, 99.99])),
    }
    single = ["not", "if", "then", "else", "items", "contains", "propertyNames"]
    single += ["additionalProperties", "unevaluatedProperties", "unevaluatedItems"]
    nested = {
        **dict.fromkeys(single, inner),
        **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], lambda: some(inner, 3)),
        "properties": lambda: {name(): inner(), name(): rng.choice([inner(), {"$ref": "#"}])},
        "patternProperties": lambda: {pattern(): inner()},
    }
    chosen = rng.sample([*makers.items()], rng.randrange(3))
    chosen += rng.sample([*nested.items()], rng.randint(1, 3) * (depth > 0))
    typed = {"type": rng.sample(kinds, rng.randint(1, 2))} if rng.random() < 0.6 else {}
    return typed | {key: make() for key, make in chosen}
