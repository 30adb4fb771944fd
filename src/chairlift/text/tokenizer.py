"""A tokenizer.json, with the bytes behind every token."""

import re
from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import tokenizers
from tokenizers import normalizers

from chairlift.errors import ModelError, RequestError, brief
from chairlift.text.control import BREAK, LOOKS_SPECIAL, OWN_TAGS, SpecialTokenEscaper
from chairlift.text.tokenizer_config import with_steps, with_tokens

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

_PIECE = 2**15  # characters that are tokenised at a time, where they are only counted
_SEAM = 512  # characters on each side of a cut that show how many tokens it adds
_DOUBT = 16  # tokens that it may add further away
_MARGIN = 256  # tokens past a limit, so that none within it lies near the last cut


class Tokenizer:
    """`markup` names more tokens that have to reach the parsers.

    `settings` are those of tokenizer_config.json. `lowercase` leaves added tokens as they are.
    """

    def __init__(
        self,
        definition: str,
        markup: Collection[str] = (),
        settings: Mapping[str, Any] = {},
        lowercase: bool = False,
    ) -> None:
        files = "tokenizer.json"
        self._source = definition, settings, lowercase
        try:
            stored = _compiled(loaded := _loaded(definition, lowercase))
            files += " with its tokenizer_config.json"
            self.stored_size: int = stored.get_vocab_size()  # without what the settings add
            self.definition = with_tokens(definition, stored, settings)
            self._inner = stored
            if (amended := with_steps(self.definition, stored, settings)) != definition:
                self._inner = _compiled(loaded := _loaded(amended, lowercase))
            added = self._inner.get_added_tokens_decoder()
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"{files} cannot be read: {error}") from None
        self.added = {token.content: index for index, token in added.items()}
        self._special = {token.content for token in added.values() if token.special}
        self._markup = set(markup)
        stripping = (re.escape(t.content) for t in added.values() if t.lstrip or t.rstrip)
        self._swallowing = [re.compile(rf"{t}(\s{{99}}|(?<=\s{{99}}{t}))") for t in stripping]
        self.size: int = self._inner.get_vocab_size()
        decoder = repr(loaded.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        self.cuts_left = settings.get("truncation_side") == "left"
        self.splits_special = settings.get("split_special_tokens") is True  # they are plain text
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._pieces: dict[int, bytes] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        definition, settings, lowercase = self._source
        return shared_tokenizer, (definition, self._markup, settings, lowercase)

    def with_markup(self, more: Collection[str]) -> "Tokenizer":
        """A copy for which these tokens too have to reach the parsers."""
        other = object.__new__(Tokenizer)  # `copy` would read the definition again
        vars(other).update(vars(self))
        other._markup = self._markup | set(more)
        for name in ("special_ids", "_control", "_escaper", "_breaks_hold"):
            vars(other).pop(name, None)
        return other

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """Those that an answer's text leaves out."""
        hidden = self._special - self._markup
        return frozenset(self.added[text] for text in hidden if not OWN_TAGS.fullmatch(text))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        if BREAK in text and not self._breaks_hold:
            first, *rest = text.split(BREAK)
            later = (token for part in self._encode(rest, False) for token in part)
            return [*self._encode([first], add_special_tokens)[0], *later]
        return self._encode([text], add_special_tokens)[0]

    def overflow(self, text: str, limit: int, from_end: bool = False) -> int | None:
        """How many of a text's first characters, or its last, surely have over `limit` tokens.

        None if it takes all of them, or more. `encode` needs some hundred bytes for each character
        and token. This needs them for one piece, and never looks at the rest of a long text.
        """
        if len(text) <= max(_PIECE, limit // 4):
            return None
        # Some tokens take in the spaces beside them, which may reach into another piece.
        swallows = any(token.search(text) for token in self._swallowing)

        def count(start: int, end: int) -> int:
            # A lone surrogate is left for `encode` to name.
            piece = text[max(start, 0) : end].encode(errors="ignore").decode()
            return len(self.encode(piece.strip() if swallows else piece, add_special_tokens=False))

        total = 0
        for size in range(_PIECE, len(text), _PIECE):
            cut = len(text) - size if from_end else size
            total += count(cut, cut + _PIECE) if from_end else count(cut - _PIECE, cut)
            apart = count(cut - _SEAM, cut) + count(cut, cut + _SEAM)
            total -= max(apart - count(cut - _SEAM, cut + _SEAM), 0) + _DOUBT
            if total > limit + _MARGIN:
                return size
        return None

    def clipped(self, text: str, limit: int, from_end: bool = False) -> str:
        """Enough of a text to give its first `limit` tokens, or its last."""
        if size := self.overflow(text, limit, from_end):
            return text[-size:] if from_end else text[:size]
        return text

    def quote(self, text: str, keep_tags: bool = False) -> str:
        """Such that `encode` finds no control token in it, apart from a model's tags if kept."""
        return self._escaper.escaped(text, keep_tags)

    def encode_pair(self, first: str, second: str) -> list[int]:
        return self._inner.encode_batch([(first, second)])[0].ids

    def decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def differs_from(self, other: "Tokenizer") -> str | None:
        """The first id that the two spell differently, in words."""
        for token in range(max(self.size, other.size)):
            ours, theirs = (each._inner.id_to_token(token) for each in (self, other))
            if ours != theirs:
                return f"id {token} is {brief(theirs)}, not {brief(ours)}"
        return None

    def piece(self, token: int) -> bytes:
        """What a token adds in the middle of a text. It may be part of a character."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._spell(token)
        return piece

    def opening_piece(self, token: int) -> bytes:
        """The same at the start of a text, where SentencePiece drops the space before a word."""
        piece = self.piece(token)
        dropped = _indent(piece) - _indent(self.decode([token]).encode())
        return piece[max(dropped, 0) :]

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        """Unlike the library's encode, this lets go of the GIL, so it holds up no stream."""
        batch = self._inner.encode_batch(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in batch]

    @cached_property
    def _control(self) -> dict[str, int]:
        return {
            text: index
            for text, index in self.added.items()
            if text in self._special or text in self._markup or LOOKS_SPECIAL.fullmatch(text)
        }

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        return SpecialTokenEscaper(self._control)

    @cached_property
    def _breaks_hold(self) -> bool:
        """Some tokenizers look for their control tokens again once the text is normalised."""
        found = self._encode([self.quote(text) for text in self._control], False)
        return not any(i in ids for i, ids in zip(self._control.values(), found, strict=True))

    def _spell(self, token: int) -> bytes:
        if (name := self._inner.id_to_token(token)) is None:
            return b""  # models often have more logits than the tokenizer has tokens
        if self._byte_level and all(letter in _BYTE_OF for letter in name):
            return bytes(_BYTE_OF[letter] for letter in name)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :].encode()


_in_use: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()  # by definition


def shared_tokenizer(
    definition: str,
    markup: Collection[str] = (),
    settings: Mapping[str, Any] = {},
    lowercase: bool = False,
) -> Tokenizer:
    """An equal one that this process has already, or else a new one, which is slow to make."""
    known = _in_use.get(definition)
    if not known or (known._source[1:], known._markup) != ((settings, lowercase), set(markup)):
        known = _in_use[definition] = Tokenizer(definition, markup, settings, lowercase)
    return known


def _compiled(loaded: Any) -> Any:
    """transformers needs tokenizers 0.x, and chairlift is often installed beside it."""
    if hasattr(loaded, "compile"):  # 1.x
        loaded.truncation = loaded.padding = None
        return loaded.compile()
    loaded.no_truncation()
    loaded.no_padding()
    return loaded


def _loaded(definition: str, lowercase: bool) -> Any:
    loaded: Any = tokenizers.Tokenizer.from_str(definition)
    steps: list[Any] = [normalizers.Replace(BREAK, "")]
    if lowercase and "Lowercase" not in repr(loaded.normalizer):
        steps.append(normalizers.Lowercase())
    if loaded.normalizer is not None:
        steps.append(loaded.normalizer)
    loaded.normalizer = normalizers.Sequence(steps)
    return loaded


def check_unicode(text: str, where: str = "") -> None:
    """`where` is its place in a request, such as `messages[2]`."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        problem = f"is not valid Unicode: it has a lone surrogate at character {error.start}"
        param = where.partition("[")[0] or None
        raise RequestError(f"{where or 'the text'} {problem}", param=param) from None


def _indent(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))
