"""Thinking models: where the reasoning ends and the answer begins."""

from enum import Enum, auto

from chairlift.text.stream import Scanner

OPEN, CLOSE = "<think>", "</think>"


class Thinking(Enum):
    NO = auto()
    MAYBE = auto()  # if the model opens with the tag
    YES = auto()


def thinking_after(prompt: str, template: str) -> Thinking:
    """Read from the rendered prompt, since a template may ignore any flag of the request."""
    ending = prompt.rstrip()
    if ending.endswith(OPEN):
        return Thinking.YES
    return Thinking.MAYBE if CLOSE in template and not ending.endswith(CLOSE) else Thinking.NO


def thinking_from(start: str) -> Thinking:
    """Whether an answer that starts so has opened the tag, cannot any more, or still may."""
    start = start.lstrip()
    if start.startswith(OPEN):
        return Thinking.YES
    return Thinking.MAYBE if OPEN.startswith(start) else Thinking.NO


class ReasoningSplitter:
    def __init__(self, thinking: Thinking) -> None:
        self.thinking = thinking
        self._undecided = ""
        self._end = Scanner([CLOSE])
        self._after_tag = thinking is Thinking.YES  # newlines there are only layout
        self.done = thinking is Thinking.NO  # all that follows is answer, as it stands

    def push(self, text: str) -> tuple[str, str]:
        """Returns what is now known to be reasoning, and what is known to be answer."""
        if self.thinking is Thinking.MAYBE:
            text = self._undecided = self._undecided + text
            self.thinking = thinking_from(text)
            if self.thinking is Thinking.MAYBE:
                return "", ""
            if self.thinking is Thinking.YES:
                text, self._after_tag = text.partition(OPEN)[2], True
        reasoning = ""
        if self.thinking is Thinking.YES:
            reasoning = self._end.push(self._trim(text))
            if not self._end.found:
                return reasoning, ""
            self.thinking, self._after_tag, text = Thinking.NO, True, self._end.rest
        text = self._trim(text)
        self.done = not self._after_tag
        return reasoning, text

    def flush(self) -> tuple[str, str]:
        return self._end.flush(), self._undecided if self.thinking is Thinking.MAYBE else ""

    def _trim(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
