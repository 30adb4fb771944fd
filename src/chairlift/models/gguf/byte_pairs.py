"""The vocabularies of decoders, as a tokenizer.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from chairlift.errors import ModelError, brief
from chairlift.models.gguf.vocabulary import NORMAL, SPACE, USER_DEFINED, Json, Vocabulary

_LONGEST_PIECE = 512  # SentencePiece's

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_NFC = {"type": "NFC"}
_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}


def _isolate(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _split(*alternatives: str) -> list[Json]:
    return [_isolate("|".join([*alternatives, _BLANKS])), _BYTE_LEVEL | {"use_regex": False}]


def _by_letters(digits: str, letters: str = r"\p{L}") -> list[Json]:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return _split(_CONTRACTION, f"{_LEAD}[{letters}]+", digits, signs)


def _by_case(digits: str, ending: str = "") -> list[Json]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return _split(*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*")


class _Scheme(NamedTuple):
    """What a file leaves to the name of its byte-level tokenizer."""

    pre_tokenizers: list[Json]
    composes: bool = False  # to NFC
    ignores_merges: bool = False  # for a word that is a token
    adds_bos: bool = False  # unless the file says otherwise


_GPT2 = [_BYTE_LEVEL | {"use_regex": True}]
_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # threes, counted from the right
_SCHEMES = {
    name: scheme
    for names, scheme in {
        "gpt-2 phi-2 gigachat a.x-4.0 mellum exaone4 trillion granite-docling": _Scheme(_GPT2),
        "smollm starcoder refact codeshell exaone minerva-7b mellum2": _Scheme(
            [{"type": "Digits", "individual_digits": True}, *_GPT2]
        ),
        "llama-bpe llama3 llama-v3 lfm2 falcon3 midm-2.0 jina-v5-nano": _Scheme(
            _by_letters(_THREE), ignores_merges=True, adds_bos=True
        ),
        "dbrx smaug-bpe": _Scheme(_by_letters(_THREE)),
        "minicpm5": _Scheme([_isolate(_THREE), *_by_letters(r"\p{N}+")], ignores_merges=True),
        "qwen2 deepseek-r1-qwen f2llmv2": _Scheme(_by_letters(_ONE), composes=True),
        "kormo megrez domyn-edge stablelm2": _Scheme(_by_letters(_ONE)),
        "qwen35": _Scheme(_by_letters(_ONE, r"\p{L}\p{M}"), composes=True),
        "gpt-4o llama4 kanana2 talkie": _Scheme(_by_case(_THREE, f"{_CONTRACTION}?")),
        "tekken pixtral": _Scheme(_by_case(_ONE), ignores_merges=True, adds_bos=True),
        "tekken-num3": _Scheme(_by_case(_THOUSANDS), ignores_merges=True, adds_bos=True),
    }.items()
    for name in names.split()
}


class BytePairs(Vocabulary):
    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        keys, self._scheme = self._keys, None
        if self._model not in ("gpt2", "llama", "gemma4"):
            raise keys.refusal("model", "gpt2, llama, gemma4, bert or t5")
        if self._model == "gpt2":
            # Files from before this key, as Ollama has of Llama 3, are known by a token.
            llama3 = self._tokens[128_000:128_001] == ["<|begin_of_text|>"]
            name = keys.get("pre", str, "llama-bpe" if llama3 else None)
            if name == "refact" and self._architecture.startswith("granite"):
                name = "gpt-2"  # the converter cannot tell that Granite leaves digits together
            self._scheme = _SCHEMES.get(name)
            if not self._scheme:
                raise keys.refusal("pre", f"one of {', '.join(sorted(_SCHEMES))}")
        for key in ("remove_extra_whitespaces", "precompiled_charsmap", "normalizer.lowercase"):
            if keys.unread.get(key):
                raise keys.refusal(key, "unset")
        if not self._scheme:  # the converter spells added tokens with real spaces
            self._tokens = [token.replace(" ", SPACE) for token in self._tokens]

    def _parts(self, ids: dict[str, int]) -> Json:
        merges = self._derived_merges(ids) if self._model == "llama" else self._stored_merges(ids)
        parts = self._byte_level(self._scheme) if self._scheme else self._sentence_piece()
        parts["model"] |= {"type": "BPE", "vocab": ids, "merges": merges}
        return parts | {"post_processor": self._framing()}

    def _byte_level(self, scheme: _Scheme) -> Json:
        composes = self._keys.get("normalizer.nfc", bool, scheme.composes)
        return {
            "normalizer": _NFC if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": scheme.pre_tokenizers},
            "model": {"ignore_merges": scheme.ignores_merges},
            "decoder": _GPT2[0],
        }

    def _sentence_piece(self) -> Json:
        keys, parts = self._keys, {}
        normalizers: list[Json] = [_NFC] if keys.get("normalizer.nfc", bool, False) else []
        decoders: list[Json] = [_replace(SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
        scheme = keys.get("metaspace.prepend_scheme", str, "")
        if keys.get("add_space_prefix", bool, self._model == "llama") and scheme != "never":
            if scheme:
                spaces = {"replacement": SPACE, "prepend_scheme": scheme, "split": False}
                parts["pre_tokenizer"] = {"type": "Metaspace"} | spaces
            else:  # as in Llama 2: after every special token too
                normalizers.append({"type": "Prepend", "prepend": SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        normalizers.append(_replace(" ", SPACE))
        unknown = self.special_tokens().get("unk_token")
        return parts | {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": unknown},
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _stored_merges(self, ids: dict[str, int]) -> list[str]:
        merges = self._keys.array("merges", str)
        for merge in merges:
            if merge.replace(" ", "") not in ids:  # on which the tokenizers library can panic
                raise ModelError(f"the merge {brief(merge)} makes no token")
        return merges

    def _derived_merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        """Every cut of a token into two others, by its score. User-defined ones go first."""
        scores = self._keys.array("scores", float, len(self._tokens))
        if len({scores[i] for i in self._of_type(NORMAL)}) == 1:  # the converter did not have them
            scores = [-1.0 - index for index in range(len(scores))]
        ranked = sorted(
            (-scores[i] if self._types[i] == NORMAL else 0, -cut, -len(token), token)
            for token, i in ids.items()
            if self._types[i] in (NORMAL, USER_DEFINED) and len(token) <= _LONGEST_PIECE
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        )
        return [(token[:-cut], token[-cut:]) for _, cut, _, token in ranked]

    def _framing(self) -> Json | None:
        """The tokens around a raw text. A chat template writes its own."""
        usual = {"bos": self._scheme.adds_bos if self._scheme else True, "eos": False}
        ends = {}
        for role, default in usual.items():
            index = self._id(role)
            stated = self._keys.get(f"add_{role}_token", bool, default)
            if (stated or (role == "bos" and self._needs_bos)) and index is not None:
                ends[role] = {"id": role, "ids": [index], "tokens": [self._tokens[index]]}
        if not ends:
            return None
        before, after = (
            [{"SpecialToken": {"id": role, "type_id": 0}}] if role in ends else [] for role in usual
        )
        first, second = ([*before, {"Sequence": {"id": s, "type_id": 0}}, *after] for s in "AB")
        framing = {"single": first, "pair": first + second, "special_tokens": ends}
        return {"type": "TemplateProcessing"} | framing


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}
