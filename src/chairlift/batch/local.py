"""Answers rows on an engine in this process."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from chairlift.backends.base import ARITHMETIC
from chairlift.batch.tasks import Answer, Task
from chairlift.config import EngineOptions
from chairlift.engine.engine import Engine
from chairlift.engine.job import Job
from chairlift.engine.llm import Session
from chairlift.engine.loading import open_model
from chairlift.errors import ChairliftError, EngineError
from chairlift.models.fingerprint import fingerprint
from chairlift.protocol.api import Api
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Exchange


class LocalRunner:
    def __init__(self, model: str, options: EngineOptions, names: Sequence[str]) -> None:
        self.engine = Engine(open_model(model, options), options)
        self.api = Api(self.engine.intake, names)
        self.identity = {
            "model": fingerprint(self.engine.model),
            "precision": self.engine.footprint.weights,
            "backend": options.backend,
            "max_model_len": self.engine.intake.max_model_len,
            "kv_cache_dtype": options.kv_cache_dtype,
            "adapters": {name: d.hex() for name, d in self.engine.intake.adapters.items()} or None,
            "arithmetic": ARITHMETIC,
        }

    def answer(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Answer | None]]:
        pending: dict[Job, tuple[Task, Exchange]] = {}

        def finished(keep: int) -> Iterator[tuple[Task, Answer]]:
            for update in session.updates(keep):
                if update.job not in pending:
                    continue  # another of its row's prompts has failed
                task, exchange = pending[update.job]
                try:
                    exchange.absorb([update])
                    answer = Answer(200, exchange.reply()) if exchange.done else None
                except ChairliftError as error:
                    answer = refusal(error)
                    self.engine.abort(exchange.jobs)
                if answer:
                    for job in exchange.jobs:
                        del pending[job]
                    yield task, answer

        with closing(Session(self.engine)) as session:
            for task in tasks:
                try:
                    exchange = None if task.problem else self.api.open(task.url, task.body)
                except ChairliftError as error:
                    yield task, refusal(error)
                    continue
                if exchange:
                    pending.update(dict.fromkeys(exchange.jobs, (task, exchange)))
                    session.submit(exchange.jobs)
                else:
                    yield task, None
                yield from finished(keep=2 * self.engine.options.slots)
            yield from finished(keep=0)

    def close(self) -> None:
        self.engine.close()


def refusal(error: ChairliftError) -> Answer:
    """A failed engine is no fault of the row, which has to be tried again when the job resumes."""
    if isinstance(error, EngineError):
        raise error
    error = ApiError.of(error)
    return Answer(error.status, error.body)
