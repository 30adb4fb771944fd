"""Each kind of constraint as the right-hand side of a Lark rule."""

import json

from chairlift.errors import RequestError, brief
from chairlift.grammar.json_schema import lexer
from chairlift.grammar.json_schema.errors import Refused, Unenforceable
from chairlift.grammar.json_schema.repeats import sets_of
from chairlift.grammar.json_schema.rules import Rules, check_size
from chairlift.grammar.json_schema.scalars import literal
from chairlift.grammar.json_schema.shaping import shape_of
from chairlift.grammar.json_schema.writer import Writer
from chairlift.memo import client_cache
from chairlift.request import SamplingParams
from chairlift.text.tokenizer import check_unicode


def answer_rule(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        try:
            schema = json.dumps(params.json_schema, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"the schema is not JSON: {error}", param="json_schema") from None
        return _json_rule(schema)
    if params.choice is not None:
        check_size(sum(map(len, params.choice)) + len(params.choice))
        return _nested("CHOICE", [f"CHOICE: {' | '.join(map(literal, params.choice))}"])
    if params.regex is not None:
        return _regex_rule(params.regex)
    return None


@client_cache(maxsize=8)
def _json_rule(schema: str) -> str:
    check_unicode(schema)
    rules, parsed = Rules({}), json.loads(schema)
    try:
        root = sets_of(parsed) or shape_of(parsed, rules.budget)  # which spares shaping sets twice
        return _nested(Writer(rules).value(root), rules.lines)
    except Refused as error:
        raise RequestError(f"the schema is not supported: {error}", param="json_schema") from None


def _regex_rule(regex: str) -> str:
    from llguidance import regex_to_lark

    check_size(len(regex))
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise RequestError("the regex ends in a lone backslash", param="regex")
    terminal = f"/{regex_to_lark(regex, '')}/"
    try:
        lexer.try_out(terminal)
    except Unenforceable as error:
        raise RequestError(f"the regex is not supported: {error}", param="regex") from None
    return terminal


def _nested(start: str, lines: list[str]) -> str:
    return "\n".join(["%lark {", f"start: {start}", *lines, "}"])


@client_cache(maxsize=32)
def nested_rule(grammar: str) -> str:
    """For a grammar that the caller wrote, in Lark or GBNF."""
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        lark = any_to_lark(grammar).removeprefix("%llguidance {}\n\n")
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(
            f"the grammar is neither Lark with a rule `start` nor GBNF: {brief(str(error))}",
            param="grammar",
        ) from None
    return f"%lark {{\n{lark}\n}}"
