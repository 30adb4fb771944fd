"""An option is declared once, as a field of a dataclass:

    slots: int = option(32, "most requests running at once", least=1, most=4096)

Its keyword `slots`, its flag `--slots`, its variable `CHAIRLIFT_SLOTS`, its check and the message
for a bad value all follow from that line. `cli/flags.py` makes the flags.
"""

import difflib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from chairlift.errors import OptionError, brief
from chairlift.validation import Rule, number

PREFIX = "CHAIRLIFT_"


@dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any
    help: str = ""  # one with no help has no flag
    choices: tuple[str, ...] = ()
    least: float = 0
    most: float = 2**63 - 1
    # Runs first, on text with a syntax of its own. A ValueError's text follows the option's name.
    convert: Callable[[Any], Any] | None = None
    rule: Rule | None = None  # for what is not a number, a bool or one of `choices`
    alias: str = ""  # a second name, for the flag and the variable
    metavar: str = ""
    several: bool = False  # one flag takes several values
    negatable: bool = True  # a bool has a flag with --no- too
    secret: bool = False

    @property
    def names(self) -> list[str]:
        return [self.name, self.alias] if self.alias else [self.name]

    @cached_property
    def type(self) -> Any:
        """The annotation without None. Of `str | Sequence[str]`, it is the latter."""
        if get_origin(self.annotation) in (Union, UnionType):
            return [member for member in get_args(self.annotation) if member is not NoneType][-1]
        return self.annotation

    @property
    def is_list(self) -> bool:
        return get_origin(self.type) is Sequence

    def check(self, value: Any) -> Any:
        """For a Python value that has to be of the very type. Raises ValueError."""
        rule = self.rule or self._rule_of_type
        return rule.check(self.name, value) if rule else value

    def parse(self, value: Any, name: str = "") -> Any:
        """For a Python value or its text. The OptionError calls the option `name`."""
        name = name or self.name
        try:
            if self.convert:
                value = self.convert(value)
            elif hasattr(self.type, "__fspath__"):  # Path, which `import chairlift` need not load
                value = self.type(text_of("a path")(value)).expanduser()
            elif self.is_list and isinstance(value, str):
                value = [value]
        except ValueError as error:
            raise OptionError(f"{name} {error}") from None
        rule = self.rule or self._rule_of_type
        if rule is None or (value is None and self.default is None):
            return value
        return rule.parse(name, value)

    def from_environment(self) -> Any:
        for variable in (PREFIX + name.upper() for name in self.names):
            text = os.environ.get(variable)
            if text is None or text.startswith("tcp://"):  # Kubernetes sets CHAIRLIFT_PORT so
                continue
            if text or self.secret:  # an empty key is a mistake that would leave a server open
                return self.parse(text, variable)
        return None

    @cached_property
    def _rule_of_type(self) -> Rule | None:
        if self.choices:
            return Rule(Literal[self.choices], f"one of {', '.join(self.choices)}")
        if self.type in (int, float):
            return number(self.type, self.least, self.most)
        if self.type is bool:
            return Rule(bool, "true or false", strict=True)
        return None


def option(default: Any, help: str = "", **details: Any) -> Any:
    """A field of a dataclass. `details` are the other fields of `Option`."""
    metadata = {"default": default, "help": help, **details}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@cache
def options_of(declared: type) -> dict[str, Option]:
    return {f.name: Option(f.name, f.type, **f.metadata) for f in fields(declared) if f.metadata}


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            hint = difflib.get_close_matches(name, known, n=1)
            remedy = f"did you mean {hint[0]}?" if hint else f"use one of {', '.join(known)}"
            raise OptionError(f"there is no option {brief(name)}: {remedy}")


def with_environment(options: Mapping[str, Option], given: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each option that is given, or else has its variable set."""
    values = {
        name: option.from_environment() if given.get(name) is None else given[name]
        for name, option in options.items()
    }
    return {name: value for name, value in values.items() if value is not None}


def text_of(what: str) -> Callable[[Any], str]:
    """Unlike pydantic's `str`, it takes a path, and one whose name is not valid Unicode."""

    def convert(value: Any) -> str:
        if not isinstance(value, str | os.PathLike):
            raise ValueError(f"must be {what}, not {brief(value)}")
        if not os.fspath(value):
            raise ValueError(f"must be {what}, and is empty")
        return os.fspath(value)

    return convert
