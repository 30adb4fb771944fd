"""A grammar that the caller wrote, in Lark or GBNF, as one rule of a larger one."""

from chairlift.errors import RequestError, brief
from chairlift.memo import client_cache


@client_cache(maxsize=32)
def nested_rule(grammar: str) -> str:
    """The right-hand side of a Lark rule."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        lark = any_to_lark(grammar).removeprefix("%llguidance {}\n\n")
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(
            f"the grammar is neither Lark with a rule `start` nor GBNF: {brief(str(error))}",
            param="grammar",
        ) from None
    return f"%lark {{\n{lark}\n}}"
