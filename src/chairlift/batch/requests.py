"""Work that is a request for each row, through the same code as the server."""

from collections.abc import Sequence
from functools import partial

from chairlift.batch.fields import Fields
from chairlift.batch.spec import JobSpec
from chairlift.batch.tasks import Answer, Answerer
from chairlift.engine.rounds import Rounds
from chairlift.inputs.processor import InputProcessor
from chairlift.protocol import chat, embeddings
from chairlift.protocol.api import prepare_row
from chairlift.protocol.models import Models
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import Object
from chairlift.protocol.writer import Prepared, StreamWriter
from chairlift.request import Choice


class Requests:
    """A row is a URL and a body, as in OpenAI's Batch JSONL."""

    rows_per_slot = 2

    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec

    @property
    def columns(self) -> Sequence[str]:
        return ()

    def request(self, content: str | list[Object], ordinal: int) -> tuple[str, Object]:
        """A prompt with pictures is a list of parts."""
        system = [{"role": "system", "content": self._spec.system}] if self._spec.system else []
        body = {"messages": [*system, {"role": "user", "content": content}]}
        return chat.PATH, self._spec.complete(body, ordinal)

    def start(self, loaded: Sequence[InputProcessor], models: Models) -> Rounds[Answerer]:
        yield from ()
        return Answerer(partial(prepare_row, models), partial(self._answer, models), self._trial())

    def _trial(self) -> tuple[str, Object] | None:
        return None

    def _answer(self, models: Models, prepared: Prepared) -> Rounds[Answer]:
        writer = prepared.writer(Context(models))
        writer.absorb((yield writer.requests))
        reply, usage = writer.reply(), writer.usage
        error = _first_cut_off(writer, reply) if isinstance(writer, StreamWriter) else None
        return Answer(self._cells(reply, whole=not error), error, usage.prompt, usage.output)

    def _cells(self, reply: Object, whole: bool) -> Object:
        return {"status_code": 200, "body": reply}


class Generation(Requests):
    """A row is a prompt. Each of `fields` gets a column beside the answer."""

    def __init__(self, spec: JobSpec, fields: Fields) -> None:
        super().__init__(spec)
        self._fields = fields

    @property
    def columns(self) -> Sequence[str]:
        return "answer", *self._fields.columns, "finish_reason"

    def _trial(self) -> tuple[str, Object]:
        url, body = self.request("Hi", 0)
        return url, body | {"max_tokens": 0}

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

    def request(self, content: str | list[Object], ordinal: int) -> tuple[str, Object]:
        return embeddings.PATH, {
            "input": content,
            "truncate_prompt_tokens": -1 if self._spec.truncates else None,
        }

    def _trial(self) -> tuple[str, Object]:
        return self.request("Hi", 0)  # which the wrong model refuses

    def _cells(self, reply: Object, whole: bool) -> Object:
        return {"answer": reply["data"][0]["embedding"]}


def _first_cut_off(writer: StreamWriter, reply: Object) -> str | None:
    """An answer that has a form is of no use without its end."""
    first = writer.requests[0]
    if not first.form.constrains(first.params):
        return None
    is_json = first.params.json_schema is not None
    written = (choice for request in writer.requests for choice in writer.choices(request))
    return next(filter(None, map(partial(_cut_off, is_json), reply["choices"], written)), None)


def _cut_off(is_json: bool, choice: Object, written: Choice) -> str | None:
    what = "its JSON" if is_json else "its answer"
    if written.finish_reason == "length":
        return f"{what} is cut off: raise --max-tokens or --max-model-len, with --retry-failed"
    # JSON that a stop string cuts short has failed already, since it does not meet its schema.
    if not is_json and isinstance(written.stop_reason, str) and choice["finish_reason"] == "stop":
        return f"{what} is cut off by a stop string"
    return None
