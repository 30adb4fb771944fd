"""Text as it is generated: whole characters only, and nothing of a stop string."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence

from chairlift.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool = True
    ) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._opening = not prompt or prompt[-1] in tokenizer.special_ids

    def push(self, token: int) -> str:
        if token in self._skipped:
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
        self._markers = sorted(markers)
        self._initials = {marker[0] for marker in markers}
        self._longest = max(map(len, markers), default=0)
        self._held = ""
        self.found: str | None = None
        self.rest = ""  # what came after the marker

    def push(self, text: str, listening: bool = True) -> str:
        """Unless it is `listening`, a marker that this text completes passes as text."""
        if not self._markers:
            return text
        known, text = len(self._held), self._held + text
        # The first to be completed wins, so the result does not depend on how the text was cut.
        hits = [
            (at + len(marker), at, marker)
            for marker in self._markers
            if marker in text and (at := text.find(marker, max(known - len(marker) + 1, 0))) >= 0
        ]
        if hits and listening:
            end, start, self.found = min(hits)
            self._held, self.rest = "", text[end:]
        else:
            start = self._unfinished(text)
            self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _unfinished(self, text: str) -> int:
        """Where the longest ending begins that could grow into a marker.

        What comes before it is never looked at again, so a whole answer takes linear time.
        """
        markers = self._markers
        for at in range(max(len(text) - self._longest + 1, 0), len(text)):
            if text[at] in self._initials:
                index = bisect_right(markers, ending := text[at:])
                if index < len(markers) and markers[index].startswith(ending):
                    return at
        return len(text)
