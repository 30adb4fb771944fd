"""From a caller's texts to jobs that give a vector each, and from the vectors to an answer."""

import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from chairlift.cancellation import stop_if_cancelled
from chairlift.engine.job import Job
from chairlift.errors import RequestError, blaming, brief
from chairlift.models.head import Head, Task
from chairlift.request import SamplingParams, listed
from chairlift.text.reasoning import ReasoningSplitter, Thinking
from chairlift.text.tools.dialects import FALLBACK

if TYPE_CHECKING:
    from chairlift.engine.intake import Intake

WINDOW = 64  # of one caller's texts that are in the queue, so that others' need not wait for all
MAX_CHARACTERS = 2**20  # of a text that are looked at

_TRUNCATE = "split it, or give truncate=True, --truncate or over HTTP truncate_prompt_tokens: -1"
_NO_PROMPTS = "it has none (GGUF files never do): write any prompt before the text"
_PROMPT_ONLY = SamplingParams(max_tokens=0, temperature=0, seed=0)
_NO_TEXT = partial(ReasoningSplitter, Thinking.NO, FALLBACK.markers)
_FIELD = re.compile(r"\{(query|document|instruction)\}")


@dataclass(frozen=True)
class Ranked:
    """A document's place among those given, and how well it answers the query."""

    index: int
    score: float


@dataclass(frozen=True)
class Truncation:
    """Cuts a text so that all fits, and within any lower limits in tokens."""

    total: int | None = None  # with all that surrounds it
    own: int | None = None
    keeps_end: bool | None = None  # or else as the tokenizer says

    def __call__(self, items: Any, room: int) -> Any:
        return items[max(len(items) - room, 0) :] if self.keeps_end else items[:room]


class Texts:
    """The part of an intake for a model that does not generate."""

    def __init__(self, intake: "Intake") -> None:
        self._intake, self._model, self._tokenizer = intake, intake.model, intake.model.tokenizer

    def to_embed(
        self, texts: Any, prompt: Any = None, cut: Truncation | None = None, framed: bool = True
    ) -> list[Job]:
        """`prompt` names one of the model's. Token ids get neither that nor a frame."""
        head, jobs, cut = self._head("embed"), [], self._sided(cut)
        if prompt is not None and not (isinstance(prompt, str) and prompt in head.prompts):
            known = f"these are: {', '.join(head.prompts)}" if head.prompts else _NO_PROMPTS
            raise RequestError(
                f"{self._model.name} has no prompt {brief(prompt)}; {known}", param="prompt_name"
            )
        prefix = head.default_prompt if prompt is None else head.prompts[prompt]
        opening, closing = self._frame if framed else ([], [])
        prompt_length = len(self._encode(prefix))
        boundary = len(opening) + prompt_length if prefix else 0
        for index, text in enumerate(listed(texts, "texts")):
            stop_if_cancelled()
            with blaming("text", index):
                if isinstance(text, list | tuple | np.ndarray):
                    ids = self._intake.checked_ids(text, "input")
                    jobs.append(self._job(index, self._fitted(ids, 0, cut)))
                    continue
                ids = self._encode(prefix + self._checked(text, "input", cut))
                first = opening + ids[:prompt_length]  # which no truncation may take
                ids = self._fitted(ids[prompt_length:], len(first) + len(closing), cut)
                jobs.append(self._job(index, first + ids + closing, boundary))
        return _windowed(jobs)

    def to_rerank(
        self,
        query: Any,
        documents: Any,
        instruction: Any = None,
        cut: Truncation | None = None,
        query_tokens: int | None = None,
    ) -> list[Job]:
        """`cut` is for the documents alone. The query keeps its first `query_tokens`."""
        head, jobs, cut = self._head("rerank"), [], self._sided(cut)
        query = self._checked(query, "query", Truncation(keeps_end=False) if query_tokens else None)
        if query_tokens and len(ids := self._encode(query)) > query_tokens:
            query = self._tokenizer.decode(ids[:query_tokens])
        prompt = head.default_prompt
        if instruction is not None:
            prompt = self._checked(instruction, "instruction")
        if templated := bool(head.pair_template or self._model.template.takes_pairs):
            if instruction and "{instruction}" not in (head.pair_template or "{instruction}"):
                raise RequestError("this file's template has its own", param="instruction")
        elif head.answers:
            raise RequestError(f"{self._model.name} has no template for a query and a document")
        else:
            opening, between, closing = self._pair_frame
            first = opening + self._encode(prompt + query) + between
        for index, given in enumerate(listed(documents, "documents")):
            stop_if_cancelled()
            with blaming("document", index):
                document = self._checked(given, "documents", cut)
                if templated:
                    jobs.append(self._job(index, self._templated(prompt, query, document, cut)))
                    continue
                ids = self._fitted(self._encode(document), len(first) + len(closing), cut)
                jobs.append(self._job(index, first + ids + closing, len(first)))
        return _windowed(jobs)

    def vectors(self, jobs: list[Job]) -> NDArray[np.float32]:
        """Of jobs that have ended. It raises the first one's failure."""
        for job in jobs:
            if job.failure:
                raise job.failure
        rows = np.array([job.vector for job in jobs], np.float32)
        rows = rows.reshape(len(jobs), self._model.graph.output.width)
        for row in np.flatnonzero(~np.isfinite(rows).all(1)):
            with blaming("text", jobs[row].index):
                raise RequestError("the model gave a value that is not finite")
        return rows

    def ranking(self, jobs: list[Job], top_n: int | None, bounded: bool = False) -> list[Ranked]:
        """Scores are as the model's makers give them, or if `bounded` always from 0 to 1."""
        logits = self.vectors(jobs)[:, 0].astype(float)
        raw = self._head("rerank").raw_scores and not bounded
        scores = (logits if raw else np.exp(-np.logaddexp(0, -logits))).tolist()
        order = np.argsort(-logits, kind="stable")[:top_n].tolist()
        return [Ranked(index, scores[index]) for index in order]

    def _head(self, task: Task) -> Head:
        self._model.require(task)
        assert self._model.head
        return self._model.head

    @cached_property
    def _frame(self) -> list[list[int]]:
        """The special tokens around a text."""
        return _between(self._tokenizer.encode("a"), self._encode("a"))

    @cached_property
    def _pair_frame(self) -> list[list[int]]:
        return _between(self._tokenizer.encode_pair("a", "b"), self._encode("a"), self._encode("b"))

    def _sided(self, cut: Truncation | None) -> Truncation | None:
        if cut and cut.keeps_end is None:
            return replace(cut, keeps_end=self._tokenizer.cuts_left)
        return cut

    def _checked(self, text: Any, param: str, cut: Truncation | None = None) -> str:
        """Of a long text, no more is tokenised than it takes to cut it or to refuse it."""
        if not isinstance(text, str):
            raise RequestError(f"{param} takes text, not {brief(text)}", param=param)
        limit = self._intake.max_model_len
        if cut:
            return self._tokenizer.clipped(cut(text, MAX_CHARACTERS), limit, bool(cut.keeps_end))
        if len(text) > MAX_CHARACTERS:
            size = f"{len(text):,} characters, and the limit is {MAX_CHARACTERS:,}"
        elif self._tokenizer.overflow(text, limit):
            size = f"more than {limit:,} tokens, which is the limit"
        else:
            return text
        remedy = "shorten it" if param in ("query", "instruction") else _TRUNCATE
        raise RequestError(
            f"it is too long: {param} has a text of {size}: {remedy}",
            param=param,
            code="context_length_exceeded",
        )

    def _encode(self, text: str) -> list[int]:
        if self._tokenizer.splits_special:
            text = self._tokenizer.quote(text)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _templated(
        self, prompt: str, query: str, document: str, cut: Truncation | None
    ) -> list[int]:
        """A cut document can merge with its surroundings, so it shrinks until the whole fits."""
        own = self._encode(document)
        while True:
            ids = self._rendered({"instruction": prompt, "query": query, "document": document})
            if len(kept := self._fitted(own, len(ids) - len(own), cut)) == len(own):
                return ids
            own, document = kept, self._tokenizer.decode(kept)

    def _rendered(self, fields: dict[str, str]) -> list[int]:
        model = self._model
        fields = {name: self._intake.quote(text) for name, text in fields.items()}
        if model.head and (template := model.head.pair_template):
            text = _FIELD.sub(lambda field: fields[field[1]], template)
        else:
            text = model.template.render_pair(**fields)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _fitted(self, ids: list[int], around: int, cut: Truncation | None) -> list[int]:
        limit = self._intake.max_model_len
        if cut and (limit := min(limit, cut.total or limit)) > around:
            return cut(ids, min(limit - around, cut.own or limit))
        if len(ids) + around > limit:
            remedy = "what surrounds it leaves no room" if cut else _TRUNCATE
            raise RequestError(
                f"it is too long: that makes {len(ids) + around:,} tokens, and the limit is "
                f"{limit:,}: {remedy}",
                code="context_length_exceeded",
            )
        return ids

    def _job(self, index: int, tokens: list[int], boundary: int = 0) -> Job:
        if not tokens:
            raise RequestError("it is empty")
        param = "input" if self._model.task == "embed" else "documents"
        tokens = self._intake.checked_ids(tokens, param)  # a tokenizer may know more than its model
        job = Job(tokens, _PROMPT_ONLY, len(tokens), frozenset(), _NO_TEXT)
        job.index, job.boundary = index, boundary
        return job


def checked_top_n(top_n: Any) -> int | None:
    if top_n is not None and (not isinstance(top_n, int | np.integer) or top_n < 0):
        raise RequestError(f"top_n must be a count, not {brief(top_n)}", param="top_n")
    return int(top_n) if top_n else None


def _windowed(jobs: list[Job]) -> list[Job]:
    for earlier, later in zip(jobs, jobs[WINDOW:], strict=False):
        earlier.successor, later.follows = later, True
    return jobs


def _between(whole: list[int], *parts: list[int]) -> list[list[int]]:
    """What comes before each of these parts of a list, and after the last."""
    gaps = []
    for part in parts:
        at = next(i for i in range(len(whole) + 1) if whole[i : i + len(part)] == part)
        gaps.append(whole[:at])
        whole = whole[at + len(part) :]
    return [*gaps, whole]
