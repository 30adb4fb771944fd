"""The models that answer requests, and which one a request means."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from chairlift.errors import OptionError, RequestError, brief
from chairlift.inputs.processor import InputProcessor
from chairlift.protocol.errors import ApiError
from chairlift.protocol.schemas import Object
from chairlift.request import Task


class Target(NamedTuple):
    inputs: InputProcessor
    name: str  # as replies give it
    adapter: str | None = None


class Models:
    """A model answers to each of its names, and calls itself by the first. It can be pickled."""

    def __init__(
        self, models: Mapping[InputProcessor, Sequence[str]], embeds_ids: bool = False
    ) -> None:
        self.embeds_ids = embeds_ids  # whether token ids may be embedded
        self._targets: dict[str, Target] = {}
        self._first_names: dict[InputProcessor, str] = {}
        for inputs, given in models.items():
            names = [*dict.fromkeys(given or [inputs.model.name])]
            for name in inputs.model.adapters.keys() & names:
                raise OptionError(f"{name} names both the model and an adapter")
            targets = dict.fromkeys(names, Target(inputs, names[0]))
            targets |= {name: Target(inputs, name, name) for name in inputs.model.adapters}
            for name in targets.keys() & self._targets.keys():
                raise OptionError(f"{name} names two models: add ,name=NAME after one of them")
            self._targets |= targets
            self._first_names[inputs] = names[0]
        self.names = list(self._targets)
        self._created = int(time.time())

    def resolve(self, name: str | None, task: Task | None = None) -> Target:
        """The one place that knows what a request's `model` means.

        With neither a name nor a task it is the model of completions, where tokens will be sent.
        """
        name = name or (self._able_to(task or "generate") or self.names)[0]
        if not (target := self._targets.get(name)):
            message = f"the model {brief(name)} is not served here: {self._remedy(task)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        if task not in (None, target.inputs.model.task):
            raise RequestError(f"{target.name} cannot {task}: {self._remedy(task)}", param="model")
        return target

    def describe(self, name: str) -> Object:
        inputs, _, adapter = self.resolve(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "chairlift",
            "root": adapter or inputs.model.root,
            "parent": self._first_names[inputs] if adapter else None,
            "max_model_len": inputs.model.max_model_len,
            "task": inputs.model.task,
        }

    def tokenizer_info(self) -> Object:
        template = self.resolve(None).inputs.model.template
        return {**template.special_tokens, "chat_template": template.sources.get("default")}

    def _able_to(self, task: Task | None) -> list[str]:
        names = self._first_names.items()
        return [name for inputs, name in names if task in (None, inputs.model.task)]

    def _remedy(self, task: Task | None) -> str:
        able = self._able_to(task)
        return f"use {' or '.join(able)}" if able else f"no model here can {task}"
