"""What every kind of vocabulary in a file has: its tokens, and the roles of some."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, Self

from chairlift.models.gguf.metadata import Keys
from chairlift.models.turn_ends import USUAL_ENDS

Json = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
_WHOLE = (UNKNOWN, CONTROL, USER_DEFINED)  # which are found in a text before it is split
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's

# How the markers of turns are spelled: <|a|>, <|a>, <a|>, <start_of_a>, [A] and [|a|].
_MARKER = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|<(start|end)_of_\w+>|\[(/?[A-Z_]{4,}|\|\w+\|)\]")
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


class Vocabulary(ABC):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._architecture = Keys(metadata, "general").get("architecture", str)
        self._keys = keys = Keys(metadata, "tokenizer.ggml")
        self._model = keys.get("model", str)
        self._tokens = keys.array("tokens", str)
        self._types = keys.array("token_type", int, len(self._tokens))
        self._needs_bos = False

    def special_tokens(self) -> dict[str, str]:
        """As a chat template names them."""
        ids = {f"{ours}_token": self._id(theirs) for theirs, ours in _ROLES.items()}
        return {name: self._tokens[index] for name, index in ids.items() if index is not None}

    def stop_ids(self) -> set[int]:
        """A file names only one or two, so the others are known by their spelling."""
        stops = set(USUAL_ENDS) - ({"<|end|>"} if self._architecture == "gpt-oss" else set())
        named = {i for i in self._of_type(CONTROL) if self._tokens[i] in stops}
        return named | {i for role in ("eos", "eot", "eom") if (i := self._id(role)) is not None}

    def corrected(self, templates: Iterable[str]) -> Self | None:
        """Without the faults of published files, or None if this one has none.

        A marker that a template writes is a control token, whatever type the converter gave it.
        """
        text = "\n".join(templates)
        ends = {end for end in USUAL_ENDS if end in text}
        for role in ("bos_token", "eos_token"):
            if role in text and (token := self.special_tokens().get(role, "")).startswith("<"):
                ends.add(token)
        markers = ends | {marker[0] for marker in _MARKER.finditer(text)}
        # One that is user-defined is whole already, and unless it frames turns it has to be seen.
        frames = ends | (markers & {"<start_of_turn>"})
        types = [
            CONTROL if token in (frames if kind in _WHOLE else markers) else kind
            for token, kind in zip(self._tokens, self._types, strict=True)
        ]
        needs_bos = self._model == "gemma4"  # some files turn it off, and llama.cpp overrules them
        if types == self._types and (not needs_bos or self._keys.get("add_bos_token", bool, True)):
            return None
        other = copy(self)
        other._types, other._needs_bos = types, needs_bos
        return other

    def definition(self) -> str:
        # The converter fills the ids that the tokenizer does not have.
        ids = {t: i for i, t in enumerate(self._tokens) if t[:4] != "[PAD" or t != f"[PAD{i}]"}
        parts = {"version": "1.0", "added_tokens": self._added(ids)} | self._parts(ids)
        return json.dumps(parts, ensure_ascii=False)

    @abstractmethod
    def _parts(self, ids: dict[str, int]) -> Json: ...

    def _added(self, ids: dict[str, int]) -> list[Json]:
        # Phi-3's markers swallow the white space after them, which the file does not say.
        strips = self._architecture == "phi3" and self._model == "llama"
        return [
            {
                "id": index,
                "content": token,
                "special": self._types[index] != USER_DEFINED,
                "rstrip": strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }
            for index in self._of_type(*_WHOLE)
            if ids.get(token := self._tokens[index]) == index
        ]

    def _id(self, role: str) -> int | None:
        index = self._keys.get(key := f"{role}_token_id", int, -1)
        if index in (-1, 2**32 - 1):
            return None
        if not 0 <= index < len(self._tokens):
            raise self._keys.refusal(key, f"under {len(self._tokens):,}")
        return index

    def _of_type(self, *types: int) -> list[int]:
        return [index for index, kind in enumerate(self._types) if kind in types]
