"""A grammar that the caller wrote, in Lark or GBNF, as one rule of a larger one."""

from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import Any

from chairlift.errors import RequestError, brief
from chairlift.memo import client_cache


@client_cache(maxsize=32)
def nested_rule(grammar: str) -> str:
    """The right-hand side of a Lark rule."""
    from llguidance import gbnf_to_lark as gbnf

    written = "\n".join(filter(str.strip, grammar.split("\n")))
    if not gbnf.is_lark_syntax(written):  # which holds the GIL for the square of the blank lines
        try:
            rules = gbnf.GrammarParser().parse(grammar)
            gbnf.resolve(_used_first(rules))
            grammar = "\n".join(map(str, rules.values()))
        except Exception as error:  # the converter raises nothing narrower
            raise RequestError(
                f"the grammar is neither Lark with a rule `start` nor GBNF: {brief(str(error))}",
                param="grammar",
            ) from None
    return f"%lark {{\n{grammar}\n}}"


def _used_first(rules: dict[str, Any]) -> dict[str, Any]:
    """In any other order, llguidance may pass over all the rules once for each of them."""
    sorter = TopologicalSorter({name: _used(rule) & rules.keys() for name, rule in rules.items()})
    with suppress(CycleError):  # recursive rules never become ready, and their order is no matter
        sorter.prepare()
    ordered: dict[str, Any] = {}
    while ready := sorter.get_ready():
        ordered |= {name: rules[name] for name in ready}
        sorter.done(*ready)
    return ordered | rules


def _used(rule: Any) -> set[str]:
    nodes = list(rule.children())
    for node in nodes:
        nodes += node.children()
    return {node.name for node in nodes if hasattr(node, "name")}
