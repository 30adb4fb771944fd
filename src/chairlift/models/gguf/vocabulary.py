"""What every kind of vocabulary in a file has: its tokens, and the roles of some."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from chairlift.models.gguf.metadata import Keys

Json = dict[str, Any]

NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's

# A file names one or two of its stop tokens, so the others are known by their spelling.
_STOPS = (
    *("<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|return|>", "<|call|>"),
)
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


class Vocabulary(ABC):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._architecture = Keys(metadata, "general").get("architecture", str)
        self._keys = keys = Keys(metadata, "tokenizer.ggml")
        self._model = keys.get("model", str)
        self._tokens = keys.array("tokens", str)
        self._types = keys.array("token_type", int, len(self._tokens))

    def special_tokens(self) -> dict[str, str]:
        """As a chat template names them."""
        ids = {f"{ours}_token": self._id(theirs) for theirs, ours in _ROLES.items()}
        return {name: self._tokens[index] for name, index in ids.items() if index is not None}

    def stop_ids(self) -> set[int]:
        stops = set(_STOPS) - ({"<|end|>"} if self._architecture == "gpt-oss" else set())
        named = {i for i in self._of_type(CONTROL) if self._tokens[i] in stops}
        return named | {i for role in ("eos", "eot", "eom") if (i := self._id(role)) is not None}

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
            for index in self._of_type(UNKNOWN, CONTROL, USER_DEFINED)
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
