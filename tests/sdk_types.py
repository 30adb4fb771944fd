"""Values of the types in which the openai and anthropic SDKs describe a request."""

import types
from collections.abc import Mapping
from os import PathLike
from typing import IO, Annotated, Literal, Union, get_args, get_origin

from typing_extensions import NotRequired, Required, get_type_hints, is_typeddict  # noqa: UP035

_PLAIN = {int: 1, float: 1.5, bool: False, object: {}}


def marked(field):
    """The text that a field gets, so that a prompt shows which fields have reached it."""
    return f"my-{field}-text"


def samples(hint, full, field="", inside=()):
    """Between them they have every alternative. Only if `full` do they have the optional fields."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Required, NotRequired, Annotated):
        return samples(arguments[0], full, field, inside)
    if origin is Literal:
        return list(arguments if field in ("type", "role", "execution") else arguments[:1])
    if origin in (Union, types.UnionType):
        return [value for each in arguments for value in samples(each, full, field, inside)]
    if is_typeddict(hint):
        return [] if hint in inside else _records(hint, full, (*inside, hint))
    if origin and issubclass(origin, Mapping):
        return [{}]
    if origin and origin not in (IO, PathLike):
        return [[value] for value in samples(arguments[0], full, field, inside)]
    if hint is str:
        return [marked(field)]
    return [_PLAIN[hint]] if hint in _PLAIN else []  # and not None, a file or a reply's model


def _records(hint, full, inside):
    choices = {
        name: values
        for name, inner in get_type_hints(hint, include_extras=True).items()
        if full or get_origin(inner) is Required
        if (values := samples(inner, full, name, inside))
    }
    first = {name: values[0] for name, values in choices.items()}
    return [first, *(first | {n: v} for n, values in choices.items() for v in values[1:])]


def by_type(hint, default=None, key="type"):
    """The samples of a union, with and without their optional fields."""
    found = {}
    for value in (*samples(hint, full=False), *samples(hint, full=True)):
        found.setdefault(value.get(key, default), []).append(value)
    return found
