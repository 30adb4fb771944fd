"""A grammar that the caller wrote, in Lark or GBNF, as one rule of a larger one."""

from functools import lru_cache

from chairlift.errors import RequestError, brief


@lru_cache(maxsize=32)
def nested_rule(grammar: str) -> str:
    """The right-hand side of a Lark rule."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return f"%lark {{\n{any_to_lark(grammar)}\n}}"
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(
            f"the grammar is neither Lark with a rule `start` nor GBNF: {brief(str(error))}",
            param="grammar",
        ) from None
