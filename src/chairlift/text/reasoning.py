"""Thinking models: where the reasoning ends and the answer begins."""

import re
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Self

from chairlift.text.stream import Scanner


class Thinking(Enum):
    NO = auto()
    MAYBE = auto()  # if the model opens with the marker
    YES = auto()


@dataclass(frozen=True)
class Markers:
    """How a model sets its reasoning apart."""

    opening: str
    closing: str
    gap: str = ""  # between the closing and the answer
    margin: str = ""  # between each marker and the reasoning
    answer_closing: str = ""  # set where an answer has one too, after which more may follow
    # Some models write messages, each of which has a header and ends with `closing`.
    header: str = ""  # how every header starts
    answer: str = ""  # how an answer's header goes on

    def begin(self, start: str) -> tuple[Thinking, str]:
        """Whether text that starts so is reasoning, is not, or still may be, and what to show."""
        if start.lstrip().startswith(self.opening):
            return Thinking.YES, start.partition(self.opening)[2]
        if self.opening.startswith(start.lstrip()):
            return Thinking.MAYBE, "" if ">" in start else start  # a whole tag is never text
        return Thinking.NO, start

    def written(self, reasoning: str, answer: str) -> str:
        """A turn, as the model would have written it."""
        inner = self.margin + reasoning.strip("\n") + self.margin
        return f"{self.opening}{inner}{self.closing}{self.gap}{answer}{self.answer_closing}"

    def as_empty_in(self, prompt: str) -> Self | None:
        """With the line breaks of the empty reasoning that this prompt ends with, if it does."""
        empty = rf"{re.escape(self.opening)}(\n?)\n?{re.escape(self.closing)}(\n*)\Z"
        found = re.search(empty, prompt)
        return replace(self, margin=found[1], gap=found[2]) if found else None


THINK = Markers("<think>", "</think>", gap="\n\n", margin="\n")


def thinking_after(prompt: str, markers: Markers, able: bool) -> Thinking:
    """Read from the rendered prompt, since a template may ignore any flag of the request."""
    ending = prompt.rstrip()
    if ending.endswith(markers.opening):
        return Thinking.YES
    over = ending.endswith(markers.closing) and not markers.header
    return Thinking.MAYBE if able and not over else Thinking.NO


def thinking_within(said: str, markers: Markers) -> Thinking:
    """At the end of a message that the model is to continue."""
    unclosed = said.rfind(markers.opening) > said.rfind(markers.closing)
    return Thinking.YES if unclosed else Thinking.NO


class ReasoningSplitter:
    """A `constrained` answer runs to the end, whatever markers its strings spell."""

    def __init__(
        self, thinking: Thinking, markers: Markers = THINK, constrained: bool = False
    ) -> None:
        self.thinking = thinking
        self.answered: list[tuple[int, str]] = []  # the last answer's parts, and where each stood
        self._seen = 0  # characters pushed
        self._at: int | None = None  # where the rest of this message's text starts
        self._markers = markers
        self._answers_close = bool(markers.answer_closing) and not constrained
        self._undecided = ""
        self._thought: list[str] = []  # the reasoning since the last opening
        self._closings = [*{markers.closing, markers.answer_closing} - {""}]
        self._end = Scanner(self._closings)
        self._after_tag = thinking is Thinking.YES  # newlines there are only layout
        self._breaks: dict[Thinking, str] = {}  # what is due before more text of each kind

    @property
    def done(self) -> bool:
        """All that follows is answer, as it stands."""
        return self.thinking is Thinking.NO and not (self._after_tag or self._answers_close)

    def push(self, text: str) -> tuple[str, str]:
        """Returns what is now known to be reasoning, and what is known to be answer."""
        known = {Thinking.YES: "", Thinking.NO: ""}
        self.answered, self._seen = [], self._seen + len(text)
        while text := self._begin(text):
            kind = self.thinking
            if self._after_tag:
                text = text.lstrip("\n")
                self._after_tag = not text
            if text and self._at is None:
                self._at = self._seen - len(text)
            closes = kind is Thinking.YES or self._answers_close
            known[kind] += self._spaced(self._end.push(text) if closes else text)
            if not self._end.found:
                break
            if kind in self._breaks:
                self._breaks[kind] = "\n\n"
            text, self._end = self._end.rest, Scanner(self._closings)
            self.thinking = Thinking.MAYBE if self._markers.answer_closing else Thinking.NO
            self._after_tag, self._at, self._thought = True, None, []
        return known[Thinking.YES], known[Thinking.NO]

    def flush(self, ended: bool = False) -> tuple[str, str]:
        """A model that has `ended` its turn without closing its reasoning has answered there."""
        self.answered = []
        if self.thinking is Thinking.MAYBE:
            text = self._markers.begin(self._undecided)[1]
            self.answered.append((self._seen - len(text), text))
            return "", text
        held = self._spaced(self._end.flush())
        if self.thinking is Thinking.NO:
            return "", held
        answer = "".join(self._thought) if ended and not self._markers.header else ""
        self.answered.append((self._seen - len(answer), answer))
        return held, answer

    def _begin(self, text: str) -> str:
        """Holds text back until its kind is known."""
        if self.thinking is not Thinking.MAYBE:
            return text
        self._undecided += text
        self.thinking, text = self._markers.begin(self._undecided)
        if self.thinking is Thinking.MAYBE:
            return ""
        self._undecided, self._after_tag = "", self.thinking is Thinking.YES
        return text

    def _spaced(self, text: str) -> str:
        if text:
            self._at = (self._at or 0) + len(text)
            text, self._breaks[self.thinking] = self._breaks.get(self.thinking, "") + text, ""
            if self.thinking is Thinking.NO:
                self.answered.append((self._at - len(text), text))
            else:
                self._thought.append(text)
        return text
