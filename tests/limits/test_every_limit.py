import ast
import re
from pathlib import Path

from helpers import ROOT

WITH_TESTS_OF_THEIR_OWN = (
    *("a prompt's text", "waiting requests", "live pages", "workers", "preparing a request"),
    *("a call's arguments", "a silent connection", "tokens in a text"),
    *("a namespace of tools", "tools added", "validating an answer"),
    *("a picture", "pictures", "a PDF", "a folder"),  # in tests/pictures
)


def limits_with_a_case():
    """Each module here has a list of cases, and a case starts with the words of its limit."""
    for path in Path(__file__).parent.glob("test_limits_of_*.py"):
        for statement in ast.parse(path.read_text()).body:
            match statement:
                case ast.Assign([ast.Name("CALLS" | "COMMANDS" | "FILES" | "REQUESTS")], cases):
                    yield from (case.elts[0].value for case in cases.elts)


def test_no_documented_limit_is_left_untried():
    lists = (ROOT / "docs/limits.md").read_text().split("## Pauses")[0]
    tried = tuple(map(str.lower, (*WITH_TESTS_OF_THEIR_OWN, *limits_with_a_case())))
    rows = re.findall(r"^- (.*?):", lists.lower(), re.M)
    assert rows and [row for row in rows if not row.startswith(tried)] == []
