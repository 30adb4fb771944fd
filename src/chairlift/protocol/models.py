"""The models that answer requests, and which one a request means."""

import time
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

from chairlift.checkpoint.names import naming_advice
from chairlift.checkpoint.tags import usual_spelling
from chairlift.errors import ChairliftError, OptionError, RequestError, brief
from chairlift.inputs.description import ModelOutline
from chairlift.inputs.processor import InputProcessor
from chairlift.protocol.errors import ApiError
from chairlift.protocol.schemas import Object
from chairlift.request import Task
from chairlift.text.tokenizer import Tokenizer, shared_tokenizer

_MOST_NAMED = 8  # models in a message


class Listing(NamedTuple):
    """A model on offer, loaded or not. It calls itself by the first of its names."""

    names: Sequence[str]
    adapters: Sequence[str]
    outline: ModelOutline

    @property
    def name(self) -> str:
        return self.names[0]


class Target(NamedTuple):
    inputs: InputProcessor
    name: str  # as replies give it
    adapter: str | None = None
    keep_alive: float | None = None  # the seconds for which the request wants it to stay loaded


class NotLoaded(ChairliftError):
    """Its text is the name of a model on offer. The server loads that, and tries again."""


class Models:
    """It can be pickled, and never changes: `offering`, `with_loaded` and the like make copies."""

    def __init__(
        self,
        loaded: Mapping[InputProcessor, Sequence[str]],
        embeds_ids: bool = False,
        truncates: bool = False,
    ) -> None:
        self.embeds_ids = embeds_ids  # whether token ids may be embedded
        self.truncates = truncates  # whether a text that is too long to embed is cut
        self._created = int(time.time())
        listings = [
            Listing(names or [inputs.model.name], [*inputs.model.adapters], inputs.model.outline)
            for inputs, names in loaded.items()
        ]
        self._offer(listings)
        self._tokenizers: dict[str, Tokenizer] = {}  # by model, from the start of its load on
        self._loaded = {each.name: inputs for each, inputs in zip(listings, loaded, strict=True)}

    def serving(self, loaded: Mapping[InputProcessor, Sequence[str]]) -> "Models":
        """Just these, each under its names."""
        return Models(loaded, self.embeds_ids, self.truncates)

    def offering(self, listings: Iterable[Listing]) -> Self:
        (other := copy(self))._offer(listings)
        return other

    def with_tokenizer(self, name: str, *source: Any) -> Self:
        """It only keeps the tokenizer, for the model to find when it has been loaded."""
        (other := copy(self))._tokenizers = self._tokenizers | {name: shared_tokenizer(*source)}
        return other

    def with_loaded(self, inputs: InputProcessor) -> Self:
        (other := copy(self))._loaded = self._loaded | {inputs.model.name: inputs}
        return other

    def without(self, name: str) -> Self:
        """It stays on offer."""
        other = copy(self)
        other._loaded = {n: each for n, each in self._loaded.items() if n != name}
        other._tokenizers = {n: each for n, each in self._tokenizers.items() if n != name}
        return other

    def find(self, name: str | None, task: Task | None = None) -> tuple[Listing, str | None]:
        """The one place that knows what a request's `model` means: a model, and any adapter.

        With neither a name nor a task it is the model of completions, where tokens will be sent.
        """
        name = name or next(iter(self._able_to(task or "generate") or self.names), "")
        known = name if name in self._by_name else self._spellings.get(usual_spelling(name))
        if known is None:
            message = f"the model {brief(name)} is not served here: {self._remedy(task)}"
            if all("/" in own for own in self.names) and (advice := naming_advice(name)):
                message += f" ({advice})"
            raise ApiError(404, message, param="model", code="model_not_found")
        listing = self._by_name[known]
        adapter = known if known in listing.adapters else None
        if task not in (None, listing.outline.task):
            message = f"{adapter or listing.name} cannot {task}: {self._remedy(task)}"
            raise RequestError(message, param="model")
        return listing, adapter

    def resolve(self, name: str | None, task: Task | None = None) -> Target:
        listing, adapter = self.find(name, task)
        if not (inputs := self._loaded.get(listing.name)):
            raise NotLoaded(listing.name)
        return Target(inputs, adapter or listing.name, adapter)

    def context_of(self, listing: Listing) -> int:
        """Until the model is loaded, it is the checkpoint's. The KV pool may then shorten it."""
        inputs = self._loaded.get(listing.name)
        return inputs.model.max_model_len if inputs else listing.outline.context

    def describe(self, name: str) -> Object:
        listing, adapter = self.find(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "chairlift",
            "root": adapter or listing.outline.root,
            "parent": listing.name if adapter else None,
            "max_model_len": self.context_of(listing),
            "task": listing.outline.task,
        }

    def _offer(self, listings: Iterable[Listing]) -> None:
        self.listings = list(listings)
        self._by_name: dict[str, Listing] = {}
        for listing in self.listings:
            if both := set(listing.adapters).intersection(listing.names):
                raise OptionError(f"{min(both)} names both the model and an adapter")
            for name in dict.fromkeys([*listing.names, *listing.adapters]):
                if name in self._by_name:
                    raise OptionError(f"{name} names two models: add ,name=NAME after one of them")
                self._by_name[name] = listing
        self.names = list(self._by_name)
        self._spellings = {usual_spelling(name): name for name in reversed(self.names)}

    def _able_to(self, task: Task | None) -> list[str]:
        return [each.name for each in self.listings if task in (None, each.outline.task)]

    def _remedy(self, task: Task | None) -> str:
        if not (able := self._able_to(task)):
            return f"no model here can {task or 'answer'}"
        more = " or another that /v1/models lists" if len(able) > _MOST_NAMED else ""
        return f"use {' or '.join(able[:_MOST_NAMED])}{more}"
