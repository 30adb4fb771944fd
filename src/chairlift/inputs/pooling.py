"""From a caller's texts to requests that give a vector each."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from chairlift.errors import RequestError, blaming, brief
from chairlift.inputs.description import ModelDescription
from chairlift.messages import PoolingRequest
from chairlift.request import listed

MAX_CHARACTERS = 2**20  # of a text that are looked at

_TRUNCATE = (
    "split it, or have it cut with truncate=True, --truncate, the request's "
    "truncate_prompt_tokens: -1 or the server's --truncate-embeddings"
)
_NO_PROMPTS = "it has none (GGUF files never do): write any prompt before the text"
_FIELD = re.compile(r"\{(query|document|instruction)\}")


@dataclass(frozen=True)
class Truncation:
    """Cuts a text so that all fits, and within any lower limits in tokens."""

    total: int | None = None  # with all that surrounds it
    text: int | None = None  # by itself
    keeps_end: bool | None = None  # or else as the tokenizer says

    def __call__(self, items: Any, room: int) -> Any:
        return items[max(len(items) - room, 0) :] if self.keeps_end else items[:room]


class PoolingInputs:
    def __init__(self, model: ModelDescription) -> None:
        self._model, self._tokenizer = model, model.tokenizer

    def to_embed(
        self, texts: Any, prompt: Any = None, cut: Truncation | None = None, framed: bool = True
    ) -> list[PoolingRequest]:
        """`prompt` names one of the model's. Token ids get neither that nor a frame."""
        self._model.require("embed")
        head, requests, cut = self._model.head, [], self._sided(cut)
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
            with blaming("text", index):
                if isinstance(text, list | tuple) or getattr(text, "shape", None):  # or an array
                    ids = self._model.checked_ids(text, "input")
                    requests.append(self._request(index, self._fitted(ids, 0, cut)))
                    continue
                ids = self._encode(prefix + self._checked(text, "input", cut))
                first = opening + ids[:prompt_length]  # which no truncation may take
                ids = self._fitted(ids[prompt_length:], len(first) + len(closing), cut)
                requests.append(self._request(index, first + ids + closing, boundary))
        return requests

    def to_embed_in_windows(self, text: str, most: int) -> list[PoolingRequest]:
        """A text's first `most` tokens, in as few equal parts as fit the context."""
        self._model.require("embed")
        (opening, closing), prefix = self._frame, self._encode(self._model.head.default_prompt)
        first = opening + prefix
        room = max(self._model.max_model_len - len(first) - len(closing), 1)
        ids = self._encode(self._tokenizer.clipped(text[:MAX_CHARACTERS], most))[:most]
        count = max(-(-len(ids) // room), 1)
        parts = (ids[i * len(ids) // count : (i + 1) * len(ids) // count] for i in range(count))
        fitted = (self._fitted(part, len(first) + len(closing), None) for part in parts)
        boundary = len(first) if prefix else 0
        return [self._request(0, first + part + closing, boundary) for part in fitted]

    def to_rerank(
        self,
        query: Any,
        documents: Any,
        instruction: Any = None,
        cut: Truncation | None = None,
        query_tokens: int | None = None,
    ) -> list[PoolingRequest]:
        """`cut` is for the documents alone. The query keeps its first `query_tokens`."""
        self._model.require("rerank")
        head, requests, cut = self._model.head, [], self._sided(cut)
        query = self._checked(query, "query", Truncation(keeps_end=False) if query_tokens else None)
        if query_tokens and len(ids := self._encode(query)) > query_tokens:
            query = self._tokenizer.decode(ids[:query_tokens])
        prompt = head.default_prompt
        if instruction is not None:
            prompt = self._checked(instruction, "instruction")
        if templated := bool(head.pair_template or self._model.template.takes_pairs):
            if instruction and "{instruction}" not in (head.pair_template or "{instruction}"):
                raise RequestError("this file's template has its own", param="instruction")
        elif head.needs_template:
            raise RequestError(f"{self._model.name} has no template for a query and a document")
        else:
            opening, between, closing = self._pair_frame
            first = opening + self._encode(prompt + query) + between
        for index, given in enumerate(listed(documents, "documents")):
            with blaming("document", index):
                document = self._checked(given, "documents", cut)
                if templated:
                    requests.append(
                        self._request(index, self._templated(prompt, query, document, cut))
                    )
                    continue
                ids = self._fitted(self._encode(document), len(first) + len(closing), cut)
                requests.append(self._request(index, first + ids + closing, len(first)))
        return requests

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
        limit = self._model.max_model_len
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
        tokens = self._encode(document)
        while True:
            ids = self._rendered({"instruction": prompt, "query": query, "document": document})
            if len(kept := self._fitted(tokens, len(ids) - len(tokens), cut)) == len(tokens):
                return ids
            tokens, document = kept, self._tokenizer.decode(kept)

    def _rendered(self, fields: dict[str, str]) -> list[int]:
        model = self._model
        fields = {name: self._model.quote(text) for name, text in fields.items()}
        if template := model.head.pair_template:
            text = _FIELD.sub(lambda field: fields[field[1]], template)
        else:
            text = model.template.render_pair(**fields)
        return self._tokenizer.encode(text, add_special_tokens=False)

    def _fitted(self, ids: list[int], around: int, cut: Truncation | None) -> list[int]:
        limit = self._model.max_model_len
        if cut and (limit := min(limit, cut.total or limit)) > around:
            return cut(ids, min(limit - around, cut.text or limit))
        if len(ids) + around > limit:
            remedy = "what surrounds it leaves no room" if cut else _TRUNCATE
            raise RequestError(
                f"it is too long: that makes {len(ids) + around:,} tokens, and the limit is "
                f"{limit:,}: {remedy}",
                code="context_length_exceeded",
            )
        return ids

    def _request(self, index: int, tokens: list[int], boundary: int = 0) -> PoolingRequest:
        if not tokens:
            raise RequestError("it is empty")
        param = "input" if self._model.task == "embed" else "documents"
        tokens = self._model.checked_ids(tokens, param)  # a tokenizer may know more than its model
        return PoolingRequest(model=self._model.name, tokens=tokens, index=index, boundary=boundary)


def _between(whole: list[int], *parts: list[int]) -> list[list[int]]:
    """What comes before each of these parts of a list, and after the last."""
    gaps = []
    for part in parts:
        at = next(i for i in range(len(whole) + 1) if whole[i : i + len(part)] == part)
        gaps.append(whole[:at])
        whole = whole[at + len(part) :]
    return [*gaps, whole]
