import re

from helpers import ROOT
from test_limits_of_calls import CALLS
from test_limits_of_commands import COMMANDS
from test_limits_of_files import FILES
from test_limits_of_requests import REQUESTS

WITH_TESTS_OF_THEIR_OWN = (
    *("a prompt's text", "waiting choices", "live pages", "ids to detokenize"),
    *("a call's arguments", "[`cache_dir`", "a silent connection", "tokens in a text"),
    *("a namespace of tools", "the text that tells of tools", "validating an answer"),
)


def test_no_documented_limit_is_left_untried():
    table = (ROOT / "docs/limits.md").read_text().split("## Platforms")[0]
    cases = REQUESTS + COMMANDS + CALLS + FILES
    tried = (*WITH_TESTS_OF_THEIR_OWN, *(case[0] for case in cases))
    _, *rows = re.findall(r"^\| (.*?) \|", table, re.M)
    assert rows and [row for row in rows if not row.startswith(tried)] == []
