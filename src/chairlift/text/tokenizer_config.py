"""What transformers changes in a tokenizer.json as it loads it, going by tokenizer_config.json."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from chairlift.text.vocabulary import steps

Json = dict[str, Any]
Settings = Mapping[str, Any]

_TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPACE = "\u2581"  # SentencePiece's
_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
_STAGES = ("normalizer", "pre_tokenizer")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# These classes take the file as it is. The others build some of its steps from the settings.
_PLAIN = ("PreTrainedTokenizer", "TokenizersBackend")


def with_tokens(definition: str, loaded: Any, settings: Settings) -> str:
    """With the added tokens that only the settings have, or that they describe otherwise.

    `loaded` is the same tokenizer, which spares most starts from parsing a large file again.
    """
    known = {token.content: token for token in loaded.get_added_tokens_decoder().values()}
    stored = {text: {flag: getattr(t, flag) for flag in _FLAGS} for text, t in known.items()}
    changed = {t: flags for t, flags in _tokens(settings, stored).items() if flags != stored.get(t)}
    if not changed:
        return definition
    parts, size = json.loads(definition), loaded.get_vocab_size()
    added = {token["content"]: token for token in parts.get("added_tokens") or ()}
    for text, flags in changed.items():
        if (index := loaded.token_to_id(text)) is None:
            index, size = size, size + 1
        added[text] = {"id": index, "content": text, **flags}
    return json.dumps(parts | {"added_tokens": sorted(added.values(), key=lambda t: t["id"])})


def _tokens(settings: Settings, stored: Mapping[str, Json]) -> dict[str, Json]:
    """Each added token's flags, in the order in which new ones get their ids."""
    listed = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda t: int(t[0]))
    tokens = dict(stored) | {token["content"]: _flags(token, False) for _, token in listed}
    special = {token["content"]: token for token in _special_tokens(settings)}
    older = settings.get("added_tokens") or {}  # from added_tokens.json
    for text in [*sorted(older, key=older.__getitem__), *special]:
        tokens.setdefault(text, _flags(special.get(text, {}), text in special))
    for token in _spelled(map(settings.get, _ROLES)):
        tokens[token["content"]] = tokens[token["content"]] | {"special": True}
    return tokens


def _special_tokens(settings: Settings) -> Iterator[Json]:
    others = (key for key in settings if key.endswith("_token") and key not in _ROLES)
    yield from _spelled(map(settings.get, (*_ROLES, *others)))
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or ()
    yield from _spelled(extra.values() if isinstance(extra, dict) else extra)


def _spelled(values: Iterable[Any]) -> Iterator[Json]:
    """A token is given as its text, or as an object with its flags."""
    tokens = (value if isinstance(value, dict) else {"content": value} for value in values)
    return (token for token in tokens if token.get("content") and type(token["content"]) is str)


def _flags(token: Json, special: bool) -> Json:
    special = token.get("special", special)
    usual = {"special": special, "normalized": not special}
    return {flag: bool(token.get(flag, usual.get(flag))) for flag in _FLAGS}


def with_steps(definition: str, loaded: Any, settings: Settings) -> str:
    """With the normaliser and the pre-tokenizer that the settings describe."""
    if not (edits := list(_edits(definition, loaded, settings))):
        return definition
    parts = json.loads(definition)
    before = deepcopy([parts.get(stage) for stage in _STAGES])
    for edit in edits:
        edit(parts)
    # Most files agree with their settings, and then the tokenizer need not be built again.
    return definition if before == [parts.get(stage) for stage in _STAGES] else json.dumps(parts)


def _edits(definition: str, loaded: Any, settings: Settings) -> Iterator[Callable[[Json], None]]:
    kind = (settings.get("tokenizer_class") or "").removesuffix("Fast")
    prefix = settings.get("add_prefix_space")
    legacy = settings.get("legacy", kind != "LlamaTokenizer")
    respaced = legacy is False or (prefix is False and kind == "LlamaTokenizer")
    if respaced and loaded.token_to_id(_SPACE) is not None:
        yield partial(_drop_legacy_spaces, prefix=prefix is not False)
    if settings and kind not in _PLAIN and loaded.token_to_id("[CLS]") is not None:
        yield partial(_normalise_as_bert, settings=settings)
    usual = {"RobertaTokenizer": None, "XLMRobertaTokenizer": True}
    if prefix is not None and kind in usual and prefix != usual[kind]:
        yield partial(_set_prefix_space, prefix=prefix)
    elif prefix and kind in ("GPT2Tokenizer", "Qwen2Tokenizer"):
        yield partial(_set_prefix_space, prefix=True)
    # Mistral Small 3 was published with Llama 3's pattern, of which transformers only warns.
    tekken = loaded.token_to_id("[INST]") == 3 and loaded.get_vocab_size() >= 2**17
    if settings.get("fix_mistral_regex", tekken) and "(?i:'s|'t|" in definition:
        yield _split_as_tekken


def _drop_legacy_spaces(parts: Json, prefix: bool) -> None:
    """Llama 2's file puts a space after every special token, where transformers puts none."""
    spaces, first = parts.get("pre_tokenizer"), (parts.get("normalizer") or {}).get("normalizers")
    if not spaces and [step["type"] for step in first or ()] == ["Prepend", "Replace"]:
        parts["normalizer"] = None
        spaces = {"type": "Metaspace", "replacement": _SPACE, "split": False}
    if spaces and spaces["type"] == "Metaspace" and spaces.get("prepend_scheme") != "never":
        parts["pre_tokenizer"] = spaces | {"prepend_scheme": "first" if prefix else "never"}


def _normalise_as_bert(parts: Json, settings: Settings) -> None:
    if (step := parts.get("normalizer")) and step["type"] == "BertNormalizer":
        step["lowercase"] = settings.get("do_lower_case", True)
        step["strip_accents"] = settings.get("strip_accents")
        step["handle_chinese_chars"] = settings.get("tokenize_chinese_chars", True)


def _set_prefix_space(parts: Json, prefix: bool) -> None:
    for step in steps(parts.get("pre_tokenizer")):
        if step["type"] == "ByteLevel":
            step["add_prefix_space"] = prefix
        elif step["type"] == "Metaspace":
            step.pop("add_prefix_space", None)
            step["prepend_scheme"] = "always" if prefix else "never"


def _split_as_tekken(parts: Json) -> None:
    for step in steps(parts.get("pre_tokenizer")):
        if step["type"] == "Split":
            step["pattern"] = {"Regex": _TEKKEN_WORDS}
