"""The grammar that holds calls to their tools' schemas."""

import json
import re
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
    first = "opening"
    rules.append(f"opening: {' | '.join(map(tag, dialect.openings))}")
    if prose:
        first = " | ".join(f"lead_{index}" for index in range(len(dialect.openings)))
        # In brackets, the first letter keeps a special token from being spelled in the grammar.
        spelled = "|".join(f"[{text[0]}]{re.escape(text[1:])}" for text in dialect.openings)
        rules.append(f"PROSE: /(?s:.+)/ & ~/(?s:.*)({spelled})(?s:.*)/")
        for index, text in enumerate(dialect.openings):
            rules.append(f"lead_{index}{'' if text in added else '[lazy]'}: PROSE? {tag(text)}")
    more = f"{{0,{MAX_FORCED_CALLS - 1}}}"
    if dialect.listed:
        calls = '"[" body' + f' (", " body){more}' * several + ' "]"'
    else:
        calls = "rest" + f' ("\\n" opening rest){more}' * several
        rules.append(f'rest: "\\n" body "\\n" {tag(dialect.closing)}')
    return "\n".join([f"calls: ({first}) {calls}", *rules])
