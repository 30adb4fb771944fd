"""Text as it is generated: whole characters only, and nothing of a stop string."""

import codecs
from collections.abc import Sequence

from chairlift.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._opening = not prompt or prompt[-1] in tokenizer.special_ids

    def push(self, token: int) -> str:
        if token in self._tokenizer.special_ids:
            return ""
        spell = self._tokenizer.opening_piece if self._opening else self._tokenizer.piece
        self._opening = False
        return self._utf8.decode(spell(token))

    def flush(self) -> str:
        """U+FFFD if the text ended inside a character."""
        return self._utf8.decode(b"", final=True)


class Scanner:
    """Passes text on up to the first of some markers, holding back what may be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self._held = ""
        self.found: str | None = None
        self.rest = ""  # what came after the marker

    def push(self, text: str) -> str:
        if not self._markers:
            return text
        text = self._held + text
        # The first to be completed wins, so the result does not depend on how the text was cut.
        hits = [(at + len(m), at, m) for m in self._markers if (at := text.find(m)) >= 0]
        if hits:
            end, start, self.found = min(hits)
            self._held, self.rest = "", text[end:]
        else:
            start = min(_unfinished(text, marker) for marker in self._markers)
            self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished(text: str, marker: str) -> int:
    """Where the longest ending of `text` begins that could grow into `marker`."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at
