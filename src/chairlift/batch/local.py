"""Answers rows on an engine in this process."""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any

from chairlift import machine
from chairlift.backends.base import FLOATING, Footprint
from chairlift.batch.preparation import RowPreparation
from chairlift.batch.tasks import Answer, Task, Work
from chairlift.config import EngineOptions
from chairlift.engine.engine import Engine
from chairlift.engine.rounds import Rounds, await_one, run_each, run_one
from chairlift.errors import OptionError, RequestError
from chairlift.labelling.defaults import load_embedder
from chairlift.loading.loader import load, open_model
from chairlift.models.fingerprint import fingerprint
from chairlift.protocol.errors import ApiError
from chairlift.protocol.models import Models
from chairlift.protocol.schemas import Object


class LocalRunner:
    def __init__(
        self, model: str, options: EngineOptions, names: Sequence[str], embedder: str | None = None
    ) -> None:
        """An `embedder` is loaded beside the model, to help it with labels."""
        with ExitStack() as cleanup:
            self._rows = cleanup.enter_context(closing(RowPreparation()))  # starts during the load
            loaded = load(open_model(model, options), options)
            self._engine = cleanup.enter_context(closing(Engine([loaded.runner])))
            self._models = Models({loaded.inputs: names})
            self._loaded, helper = [loaded.inputs], None
            if embedder:
                helper = load_embedder(embedder, loaded)
                self._engine.add(helper.runner)
                self._loaded.append(helper.inputs)
            self._cleanup = cleanup.pop_all()
        self._inputs, self._slots = loaded.inputs, options.slots
        described, footprint = loaded.inputs.model, loaded.memory.footprint
        self.identity: Object = {
            "model": fingerprint(loaded.model),
            "precision": footprint.weights,
            "embedder": helper and [fingerprint(helper.model), helper.memory.footprint.weights],
            "backend": options.backend,
            "max_model_len": described.max_model_len,
            "kv_cache_dtype": options.kv_cache_dtype,
            "adapters": {name: d.hex() for name, d in described.adapters.items()} or None,
            "control_tokens_in_messages": options.control_tokens_in_messages or None,
            "max_image_tokens": options.max_image_tokens,
            "arithmetic": footprint.arithmetic,
            "instruction set": _instruction_set(footprint),
        }

    def begin(self, work: Work, sample: Any) -> str | None:
        self._window = work.rows_per_slot * self._slots
        try:
            self._answerer = run_one(self._engine, work.start(self._loaded, self._models))
            self.identity |= self._answerer.decided
            self._rows.start(self._answerer.prepare)
            if self._answerer.trial:
                self._try(self._answerer.trial)
        except (RequestError, ApiError) as error:
            raise OptionError(str(error)) from None
        return sample and self._prompt_of(sample)

    def answer(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Answer]]:
        works = ((task, self._rounds(prepared)) for task, prepared in self._rows.of_tasks(tasks))
        for task, outcome in run_each(self._engine, works, self._window):
            yield task, Answer.failed(outcome) if isinstance(outcome, Exception) else outcome

    async def answer_one(self, request: Any) -> Answer:
        try:
            prepared = await asyncio.to_thread(self._rows.of_one, request)
            return await await_one(self._engine, self._rounds(prepared))
        except Exception as error:
            return Answer.failed(error)

    def close(self) -> None:
        self._cleanup.close()

    def _try(self, request: Any) -> None:
        if isinstance(prepared := self._rows.of_one(request), Answer):
            raise OptionError(prepared.error)
        self._inputs.check(prepared.requests[0])

    def _rounds(self, prepared: Any) -> Rounds[Answer]:
        if isinstance(prepared, Answer):
            return prepared
        try:
            return (yield from self._answerer.answer(prepared))
        except Exception as error:  # whatever it is, the other rows go on
            return Answer.failed(error)

    def _prompt_of(self, request: Any) -> str | None:
        try:
            prepared = self._rows.of_one(request)
            if self._answerer.shown:
                return self._answerer.shown(prepared)
            with closing(self._rounds(prepared)) as rounds:
                return self._inputs.shown(next(rounds)[0])
        except Exception:  # which the row will report
            return None


def _instruction_set(footprint: Footprint) -> str | None:
    """None where all give the same bits."""
    if footprint.weights not in FLOATING:
        return None
    has_own_products = footprint.isa == "avx512" and machine.has_feature("avx512_bf16")
    return "avx512-bf16" if has_own_products and footprint.weights == "bf16" else footprint.isa
