"""The vocabularies of encoders, as a tokenizer.json."""

from base64 import b64encode
from collections.abc import Mapping
from typing import Any

from chairlift.errors import ModelError
from chairlift.models.gguf.vocabulary import CONTROL, SPACE, UNKNOWN, Json, Vocabulary


class WordPieces(Vocabulary):
    """BERT's. A file marks the start of a word, where the tokenizer marks its continuation."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        self._tokens = [
            token if kind == CONTROL else token[1:] if token[:1] == SPACE else f"##{token}"
            for token, kind in zip(self._tokens, self._types, strict=True)
        ]

    def _parts(self, ids: dict[str, int]) -> Json:
        lowercase = self._keys.get("normalizer.lowercase", bool, True)
        cls, sep = self._id("bos"), self._id("seperator")  # as the format spells it
        if cls is None:
            cls = ids.get("[CLS]")
        if cls is None or sep is None or "[UNK]" not in ids:
            raise ModelError("the vocabulary lacks one of [CLS], [SEP] and [UNK]")
        return {
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": True,
                "strip_accents": self._keys.get("normalizer.strip_accents", bool, lowercase),
                "lowercase": lowercase,
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "type": "WordPiece",
                "vocab": ids,
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
            "post_processor": _framing("BertProcessing", self._tokens, cls, sep),
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        }


class Unigrams(Vocabulary):
    """XLM-RoBERTa's."""

    def _parts(self, ids: dict[str, int]) -> Json:
        keys, unknown = self._keys, self._of_type(UNKNOWN)
        cls, sep = self._id("bos"), self._id("eos")
        if cls is None or sep is None or not unknown:
            raise ModelError("the vocabulary lacks one of <s>, </s> and <unk>")
        normalizers = []
        if "precompiled_charsmap" in keys:
            table = bytes(byte & 255 for byte in keys.array("precompiled_charsmap", int))
            normalizers = [
                {"type": "Precompiled", "precompiled_charsmap": b64encode(table).decode()}
            ]
        scheme = "always" if keys.get("add_space_prefix", bool, True) else "never"
        spaces = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme}
        scores = keys.array("scores", float, len(self._tokens))
        vocabulary = list(zip(self._tokens, scores, strict=True))
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {
                "type": "Sequence",
                "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
            },
            "model": {"type": "Unigram", "vocab": vocabulary, "unk_id": unknown[0]},
            "post_processor": _framing("RobertaProcessing", self._tokens, cls, sep),
            "decoder": spaces,
        }


def _framing(kind: str, tokens: list[str], cls: int, sep: int) -> Json:
    offsets = {"trim_offsets": False, "add_prefix_space": False} if "Roberta" in kind else {}
    return {"type": kind, "cls": [tokens[cls], cls], "sep": [tokens[sep], sep]} | offsets
