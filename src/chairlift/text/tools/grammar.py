"""The grammar that holds calls to their tools' schemas."""

import json
from collections.abc import Mapping, Sequence

from chairlift.text.grammar import json_rule
from chairlift.text.tools.definitions import Tool
from chairlift.text.tools.dialects import Dialect, to_text

MAX_FORCED_CALLS = 16


def calls_grammar(
    dialect: Dialect, tools: Sequence[Tool], several: bool, prose: bool, added: Mapping[str, int]
) -> str:
    """Lark rules, the first named `calls`. `added` has the tags that are tokens of their own.

    With `prose`, text may come before the calls, and `PROSE` is any text that opens none.
    """

    def tag(text: str) -> str:
        return f"<[{added[text]}]>" if text in added else json.dumps(text)

    options, rules = [], []
    for index, function in enumerate(tool["function"] for tool in tools):
        head = f'{{"name": {to_text(function["name"])}, "{dialect.arguments_key}": '
        options.append(f'{json.dumps(head)} arguments_{index} "}}"')
        schema = {"type": "object", **(function.get("parameters") or {"properties": {}})}
        if "properties" in schema:  # a function takes no arguments beyond those that it declares
            schema.setdefault("additionalProperties", False)
        rules.append(f"arguments_{index}: {json_rule(schema)}")
    rules.append(f"body: {' | '.join(options)}")
    if not dialect.opening:
        return "\n".join(["calls: body", *rules, *[r"PROSE: /\s*[^{\s](?s:.*)/"] * prose])
    first = opening = tag(dialect.opening)
    if prose:
        first = "lead"
        rules.append(f"PROSE: /(?s:.+)/ & ~/(?s:.*)[<]{dialect.opening[1:]}(?s:.*)/")
        whole = dialect.opening in added
        rules.append(f"lead: PROSE? {opening}" if whole else f"lead[lazy]: /(?s:.*)/ {opening}")
    more = f' ("\\n" {opening} rest){{0,{MAX_FORCED_CALLS - 1}}}' if several else ""
    rest = f'rest: "\\n" body "\\n" {tag(dialect.closing)}'
    return "\n".join([f"calls: {first} rest{more}", rest, *rules])
