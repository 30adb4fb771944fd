"""Constraints as llguidance grammars, and their compilation."""

import json
import threading
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from chairlift.errors import RequestError
from chairlift.request import SamplingParams
from chairlift.text.tokenizer import Tokenizer

MAX_GRAMMAR = 2**18  # characters

# With no free whitespace a model cannot pad forever, and more of the text is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NOTES = ("description", "title", "$comment", "examples", "default")
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right-hand side of a Lark rule."""
    try:
        return "%json " + json.dumps(
            {**_without_notes(schema), "x-guidance": _LAYOUT}, allow_nan=False
        )
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"the schema is not JSON: {error}", param="json_schema") from None


def _without_notes(schema: Any) -> Any:
    """Notes are never generated, so they may spell a special token and count to no limit."""
    if isinstance(schema, list):
        return list(map(_without_notes, schema))
    if not isinstance(schema, Mapping):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in _BY_NAME and isinstance(value, Mapping):
            kept[key] = {name: _without_notes(inner) for name, inner in value.items()}
        elif key in ("const", "enum"):
            kept[key] = value
        elif key not in _NOTES or isinstance(value, Mapping):  # a $ref may lead to any mapping
            kept[key] = _without_notes(value)
    return kept


def answer_rule(params: SamplingParams) -> str | None:
    if params.json_schema is not None:
        return json_rule(params.json_schema)
    if params.choice is not None:
        return " | ".join(json.dumps(option) for option in params.choice)
    if params.regex is not None:
        from llguidance import regex_to_lark

        if (len(params.regex) - len(params.regex.rstrip("\\"))) % 2:
            raise RequestError("the regex ends in a lone backslash", param="regex")
        return f"/{regex_to_lark(params.regex, '')}/"
    return None


def check_size(characters: int) -> None:
    if characters > MAX_GRAMMAR:
        raise RequestError(
            f"the constraint has {characters:,} characters, and the limit is {MAX_GRAMMAR:,}"
        )


class Compiler:
    """llguidance compiles without the GIL, so on a caller's thread it stalls no stream."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int, eos_ids: frozenset[int]) -> None:
        self._arguments = tokenizer.definition, max(vocabulary, tokenizer.size), sorted(eos_ids)
        self._special = [text for text, i in tokenizer.added.items() if i in tokenizer.special_ids]
        self._vocabulary: Any = None
        self._building = threading.Lock()
        self.compile = lru_cache(maxsize=32)(self._compile)

    def prepare(self) -> None:
        """Indexes the vocabulary. That does hold the GIL, so a server does it when first idle."""
        from llguidance import LLTokenizer

        definition, size, eos_ids = self._arguments
        with self._building:
            try:
                if not eos_ids:
                    raise ValueError("it has no end-of-sequence token")
                self._vocabulary = self._vocabulary or LLTokenizer(definition, size, eos_ids)
            except ValueError as error:
                raise RequestError(f"this model's output cannot be constrained: {error}") from None

    def _compile(self, lark: str) -> Any:
        """A matcher at the start of the grammar, to be copied and never advanced."""
        from llguidance import LLMatcher

        check_size(len(lark))
        for text in (
            text for text in self._special if json.dumps(text)[1:-1] in lark or text in lark
        ):
            raise RequestError(
                f"the constraint spells the special token {text}, which gives no text"
            )
        self.prepare()
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(lark), log_level=0)
        matcher.compute_bitmask()
        if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
            problem = problem.partition("<state>")[0]
            lines = [line for line in problem.splitlines() if line.strip() and " | " not in line]
            reason = " ".join(" ".join(lines or [problem]).split())[:300]
            raise RequestError(f"the constraint is not supported: {reason}")
        return matcher
