"""Checks by pydantic, which is imported on first use so that `chairlift --help` stays quick."""

from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from typing import Annotated, Any

from chairlift.errors import OptionError, brief


class Rule:
    """A type with the `limits` of pydantic's Field. Inside `Annotated`, it is part of another."""

    def __init__(
        self,
        kind: Any,
        expected: str = "",
        prepare: Callable[[Any], Any] | None = None,
        **limits: Any,
    ) -> None:
        self._kind, self._expected, self._prepare, self._limits = kind, expected, prepare, limits

    def check(self, name: str, value: Any, strict: bool | None = None) -> Any:
        """Raises a ValueError of one line, in pydantic's words unless there is an `expected`."""
        try:
            return self._adapter.validate_python(value, strict=strict)
        except ValueError as error:
            first = error.errors()[0]  # type: ignore[attr-defined]
        if not self._expected:
            raise ValueError(locate(first, name))
        expected = self._expected
        if first["type"] == "string_unicode":
            expected += " with no lone surrogate"
        raise ValueError(f"{name} must be {expected}, not {brief(first['input'])}")

    def parse(self, name: str, value: Any) -> Any:
        """For an option, where a number, a switch or a choice may be given as text."""
        try:
            if isinstance(value, str):
                return self.check(name, value.strip().lower(), strict=False)
            return self.check(name, value)
        except ValueError as error:
            raise OptionError(str(error)) from None

    @cached_property
    def _adapter(self) -> Any:
        from pydantic import TypeAdapter

        return TypeAdapter(Annotated[Any, self])

    def __get_pydantic_core_schema__(self, _: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator, Field

        before = self._prepare and BeforeValidator(self._prepare)
        return handler.generate_schema(Annotated[self._kind, Field(**self._limits), before])


def keyed(**kinds: Any) -> Any:
    """The type of a mapping with these keys. Any others are left out of the checked value."""
    from typing_extensions import TypedDict  # pydantic refuses that of Python 3.11

    return TypedDict("Object", kinds)  # type: ignore[operator]


def number(kind: type, least: float, most: float) -> Rule:
    noun = "a whole number" if kind is int else "a number"
    if most < 2**63 - 1:
        expected = f"{noun} from {least:,} to {most:,}"
    elif least >= 0:
        expected = f"{noun} of {least} or more within 64 bits"
    else:
        expected = f"{noun} within 64 bits"
    return Rule(kind, expected, _builtin, strict=True, ge=least, le=most)


def locate(problem: Any, name: str = "") -> str:
    """One of a ValidationError's problems, as in `tools[0].function.name: Field required`."""
    for step in problem["loc"]:
        if not isinstance(step, str):
            name += f"[{step}]"
        elif step.isidentifier():
            name += f".{step}"
    place = name.lstrip(".")[:80]
    return f"{place}: {problem['msg']}" if place else problem["msg"]


def _builtin(value: Any) -> Any:
    """Strict mode would refuse NumPy's integers."""
    return int(value) if not isinstance(value, int) and isinstance(value, Integral) else value
