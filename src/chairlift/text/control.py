"""Control tokens come only from a template. Where a caller's text spells one, it stays text.

Such a spelling gets a break after its first character, so the tokenizer does not find it. The
tokenizer's normaliser then removes the break, and what is left is tokenised like any other text.
"""

import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter

BREAK = f"{secrets.randbelow(10**20):020}"  # digits outlast any filter, and nobody can guess them

# A model writes these in its own messages, which come back as history.
OWN_TAGS = re.compile(r"</?(think|tool_call)>|<\|tool_call\|>")
# Some tokenizers leave the markers of turns unmarked.
LOOKS_SPECIAL = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class SpecialTokenEscaper:
    def __init__(self, spellings: Iterable[str]) -> None:
        by_first = groupby(sorted(text for text in spellings if len(text) > 1), itemgetter(0))
        starts = [
            f"{re.escape(first)}(?={_any_of([text[1:] for text in texts])})"
            for first, texts in by_first
        ]
        self._starts = re.compile("|".join(starts) or "(?!)")

    def escaped(self, text: str, keep_tags: bool = False) -> str:
        """What a model wrote itself keeps its tags for reasoning and calls."""

        def mark(start: re.Match[str]) -> str:
            kept = keep_tags and OWN_TAGS.match(text, start.start())
            return start[0] if kept else start[0] + BREAK

        return self._starts.sub(mark, text)


def _any_of(texts: list[str]) -> str:
    """A trie of sorted texts as a pattern, since a thousand alternatives would each be tried."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    branches = (
        re.escape(first) + _any_of([text[1:] for text in group])
        for first, group in groupby(texts, itemgetter(0))
    )
    return f"(?:{'|'.join(branches)})"
