"""A file's vocabulary and chat templates."""

import re
from collections.abc import Mapping
from typing import Any

from chairlift.models.gguf.byte_pairs import BytePairs
from chairlift.models.gguf.metadata import Keys
from chairlift.models.gguf.pieces import Unigrams, WordPieces
from chairlift.models.gguf.vocabulary import Vocabulary

_KINDS: dict[str, type[Vocabulary]] = {"bert": WordPieces, "t5": Unigrams}


def templates(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = Keys(metadata, "tokenizer")
    named = (re.fullmatch(r"chat_template(?:\.(\w+))?", key) for key in list(keys.unread))
    return {match[1] or "default": keys.get(match[0], str) for match in named if match}


def vocabulary_of(metadata: Mapping[str, Any]) -> Vocabulary:
    model = Keys(metadata, "tokenizer.ggml").get("model", str)
    return _KINDS.get(model, BytePairs)(metadata)
