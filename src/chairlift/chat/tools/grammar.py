"""The grammar of a reply: calls held to their tools' schemas, an answer, or either."""

import re
from collections.abc import Mapping, Sequence

from chairlift.chat.tools.definitions import Tool, arguments_of, parameters
from chairlift.chat.tools.dialect import Dialect
from chairlift.errors import RequestError, brief
from chairlift.grammar.json_schema.document import Budget
from chairlift.grammar.json_schema.errors import Refused
from chairlift.grammar.json_schema.rules import Rules

MAX_FORCED_CALLS = 16

PROSE = "PROSE?"  # as an answer: any text that opens no call, which may also come before calls


def reply_grammar(
    dialect: Dialect,
    added: Mapping[str, int],
    answer: str | None,
    tools: Sequence[Tool] = (),
    several: bool = True,
) -> str:
    """`answer` is the right-hand side of a rule, or None where a call is the only way to reply."""
    rules, header = Rules(added), dialect.markers.answer
    each = [_call(rules, dialect, tool, forced=answer is None) for tool in tools]
    prose = answer == PROSE and not header
    replies = [_calls(rules, dialect, each, several, prose)] if tools else []
    if answer:
        replies.append(f"{rules.markup(header)} {rules.add(answer)}")
    if answer == PROSE:
        rules.define("PROSE", _prose(dialect))
    return "\n".join([f"start: {' | '.join(replies)}", *rules.lines])


def _prose(dialect: Dialect) -> str:
    if not dialect.openings:
        return rf"/\s*[^{dialect.first}\s](?s:.*)/"
    # As an escape, the first letter keeps a special token from being spelled in the grammar.
    spelled = "|".join(rf"\x{ord(tag[0]):02x}{re.escape(tag[1:])}" for tag in dialect.openings)
    return f"/(?s:.+)/ & ~/(?s:.*)({spelled})(?s:.*)/"


def _call(rules: Rules, dialect: Dialect, tool: Tool, forced: bool) -> str:
    """A tool that is neither forced nor strict was promised nothing, and need not be refused."""
    name, strict = tool["function"]["name"], forced or tool["function"].get("strict")
    try:
        try:
            with rules.attempt():
                return dialect.rule(rules, name, arguments_of(parameters(tool), rules.budget))
        except Refused:
            if strict:
                raise
        return dialect.rule(rules, name, arguments_of({}, Budget()))
    except Refused as error:
        message = f"the tool {brief(name)} is not supported: {error}"
        raise RequestError(message, param="tools") from None


def _calls(rules: Rules, dialect: Dialect, each: list[str], several: bool, prose: bool) -> str:
    call, more = rules.add(" | ".join(each)), ""
    if several and dialect.between is not None:
        more = f"({rules.markup(dialect.between)} {call}){{0,{MAX_FORCED_CALLS - 1}}}"
    leads = [_lead(rules, dialect, opening, prose) for opening in dialect.openings]
    lead = f"({' | '.join(leads)})" if leads else ""
    return f"{lead} {rules.markup(dialect.before)} {call} {more} {rules.markup(dialect.after)}"


def _lead(rules: Rules, dialect: Dialect, opening: str, prose: bool) -> str:
    """The guide writes the start of a header, since reasoning has the same."""
    tag = rules.markup(opening.removeprefix(dialect.markers.header))
    if not prose:
        return tag
    name = rules.name()
    rules.define(name if opening in rules.added else f"{name}[lazy]", f"{PROSE} {tag}")
    return name
