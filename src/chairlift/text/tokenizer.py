"""A tokenizer.json, with the bytes behind every token."""

import re
from collections.abc import Collection
from typing import Any

import tokenizers

from chairlift.errors import ModelError, RequestError, brief

# These have to reach the parsers, even where they are special.
_MARKUP = re.compile(r"</?(think|tool_call)>|<\|tool_call\|>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes a printable byte as itself, and numbers the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Tokenizer:
    """`markup` names more tokens that have to reach the parsers."""

    def __init__(self, definition: str, markup: Collection[str] = ()) -> None:
        self.definition = definition
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(definition)
            if hasattr(loaded, "compile"):  # tokenizers 1.x
                loaded.truncation = loaded.padding = None
                self._inner = loaded.compile()
                added = self._inner.added_tokens
            else:
                loaded.no_truncation()
                loaded.no_padding()
                self._inner = loaded
                added = loaded.get_added_tokens_decoder()
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(f"tokenizer.json cannot be read: {error}") from None
        self.added = {token.content: index for index, token in added.items()}
        self.special_ids = frozenset(
            index
            for index, token in added.items()
            if token.special
            and not _MARKUP.fullmatch(token.content)
            and token.content not in markup
        )
        self.size: int = self._inner.get_vocab_size()
        decoder = repr(loaded.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder
        self._anchor = self.encode("a", add_special_tokens=False)[-1:]
        self._pieces: dict[int, bytes] = {}

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        check_unicode(text)
        # Unlike encode, this lets go of the GIL, so a huge prompt holds up no stream.
        return self._inner.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids

    def decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def differs_from(self, other: "Tokenizer") -> str | None:
        """The first id that the two spell differently, in words."""
        for token in range(max(self.size, other.size)):
            own, theirs = (each._inner.id_to_token(token) for each in (self, other))
            if own != theirs:
                return f"id {token} is {brief(theirs)}, not {brief(own)}"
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

    def _spell(self, token: int) -> bytes:
        if (name := self._inner.id_to_token(token)) is None:
            return b""  # models often have more logits than the tokenizer has tokens
        if self._byte_level and all(letter in _BYTE_OF for letter in name):
            return bytes(_BYTE_OF[letter] for letter in name)
        if self._byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        return self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :].encode()


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"the text is not valid Unicode: a lone surrogate at character {error.start}"
        ) from None


def _indent(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))
