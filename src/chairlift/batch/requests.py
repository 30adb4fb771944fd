"""Work that is a request for each row, through the same code as the server."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from chairlift.batch.fields import Fields
from chairlift.batch.recipe import Recipe
from chairlift.batch.tasks import Answer, Answerer
from chairlift.engine.rounds import Rounds
from chairlift.inputs.processor import InputProcessor
from chairlift.protocol.api import CHAT, EMBEDDINGS, Api
from chairlift.protocol.schemas import Object
from chairlift.request import Choice


class Requests:
    """A row is a URL and a body, as in OpenAI's Batch JSONL."""

    rows_per_slot = 2

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    @property
    def columns(self) -> Sequence[str]:
        return ()

    def request(self, text: str, ordinal: int) -> tuple[str, Object]:
        system = [{"role": "system", "content": self._recipe.system}] if self._recipe.system else []
        body = {"messages": [*system, {"role": "user", "content": text}]}
        return CHAT, self._recipe.complete(body, ordinal)

    def start(self, inputs: InputProcessor, api: Api) -> Rounds[Answerer]:
        yield from ()
        return partial(self._answer, api)

    def _answer(self, api: Api, request: tuple[Any, Any]) -> Rounds[Answer]:
        exchange = api.open(*request)
        exchange.absorb((yield exchange.requests))
        reply, job = exchange.reply(), exchange.requests[0]
        flaws: Iterable[str | None] = ()
        if exchange.results and job.form.constrains(job.params):
            written = (each for job in exchange.requests for each in exchange.results[job].choices)
            is_json = job.params.json_schema is not None
            flaws = map(partial(_cut_off, is_json), reply["choices"], written)
        error, usage = next(filter(None, flaws), None), exchange.usage
        cells = self._cells(reply, whole=not error)
        return Answer(cells, error, usage.prompt, usage.output)

    def _cells(self, reply: Object, whole: bool) -> Object:
        return {"status_code": 200, "body": reply}


class Generation(Requests):
    """A row is a prompt. Each of `fields` gets a column beside the answer."""

    def __init__(self, recipe: Recipe, fields: Fields) -> None:
        super().__init__(recipe)
        self._fields = fields

    @property
    def columns(self) -> Sequence[str]:
        return "answer", *self._fields.columns, "finish_reason"

    def start(self, inputs: InputProcessor, api: Api) -> Rounds[Answerer]:
        url, body = self.request("Hi", 0)
        api.open(url, body | {"max_tokens": 0})  # only to refuse a bad setting
        return super().start(inputs, api)

    def _cells(self, reply: Object, whole: bool) -> Object:
        choice = reply["choices"][0]
        message = choice["message"]
        cells = {"answer": message.get("content"), "finish_reason": choice["finish_reason"]}
        cells |= {"reasoning": message["reasoning"]} if "reasoning" in message else {}
        return cells | self._fields.cells(cells["answer"]) if whole else cells


class Embedding(Requests):
    """A row is a text, and its answer a vector."""

    @property
    def columns(self) -> Sequence[str]:
        return ("answer",)

    def request(self, text: str, ordinal: int) -> tuple[str, Object]:
        return EMBEDDINGS, {
            "input": text,
            "truncate_prompt_tokens": -1 if self._recipe.truncates else None,
        }

    def start(self, inputs: InputProcessor, api: Api) -> Rounds[Answerer]:
        api.open(*self.request("Hi", 0))  # only to refuse the wrong model
        return super().start(inputs, api)

    def _cells(self, reply: Object, whole: bool) -> Object:
        return {"answer": reply["data"][0]["embedding"]}


def _cut_off(is_json: bool, choice: Object, written: Choice) -> str | None:
    what = "its JSON" if is_json else "its answer"
    if written.finish_reason == "length":
        return f"{what} is cut off: raise --max-tokens or --max-model-len, with --retry-failed"
    # JSON that a stop string cuts short has failed already, since it does not meet its schema.
    if not is_json and isinstance(written.stop_reason, str) and choice["finish_reason"] == "stop":
        return f"{what} is cut off by a stop string"
    return None
