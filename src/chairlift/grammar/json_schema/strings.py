"""The strings that a case allows, as closely as the lexer can follow them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from chairlift.grammar.json_schema import lexer
from chairlift.grammar.json_schema.cases import Case
from chairlift.grammar.json_schema.document import Document
from chairlift.grammar.json_schema.errors import Unenforceable
from chairlift.grammar.json_schema.matching import check_searchable
from chairlift.grammar.json_schema.negation import Own
from chairlift.grammar.json_schema.scalars import LONGEST, Search, Text, barred, searches, text_of

_TRIAL_STEPS = 400  # what trying a pattern out counts as
_COUNT = re.compile(r"\{[0-9,]")  # without one, a pattern cannot outgrow its own size


class Strings:
    def __init__(self, document: Document) -> None:
        self._spend = document.spend
        self._tried: set[Text] = set()

    def of(
        self, case: Case, also: Sequence[Search] = (), taken: Sequence[str] = ()
    ) -> Iterator[Text]:
        """One shape or none. A key has to pass more searches, and some names are taken."""
        sought = [*searches(case), *also]
        words = [*(value for value in barred(case) if isinstance(value, str)), *taken]
        written = case.stated("pattern") + case.stated(Own.NOT_PATTERN) + [p for p, _ in also]
        counted = any(map(_COUNT.search, written))
        for kept, rough in ((sought, False), (sought, True), ([], True)):
            text = text_of(case, kept, words, rough)
            if rough or not all(pattern.exact for pattern in text.patterns):
                for pattern in written:
                    check_searchable(pattern)
            with suppress(Unenforceable):
                if self._possible(text, counted and not rough):
                    yield text
                return
        yield text_of(case, [], [])

    def _possible(self, text: Text, counted: bool) -> bool:
        if text.least > (LONGEST if text.most is None else text.most):
            return False
        if not text.patterns:
            return True
        if text not in self._tried:
            self._tried.add(text)
            self._spend(min(len(text.terminal()) // 8, 1000) + (_TRIAL_STEPS if counted else 0))
        if not lexer.has_text(text.terminal()):
            return False
        if counted:
            lexer.try_out(text.terminal(), not all(pattern.regex for pattern in text.patterns))
        return True
