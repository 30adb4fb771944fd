"""Answers, whole or as lines of JSON."""

import json
from abc import abstractmethod
from datetime import UTC, datetime

from chairlift.chat.events import Call, EventReader, Reasoning, Text
from chairlift.messages import GenerationRequest
from chairlift.protocol.chat import logprob_entries
from chairlift.protocol.encoding import joined_json
from chairlift.protocol.errors import ApiError
from chairlift.protocol.logprobs import AnswerScores
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import Object
from chairlift.protocol.writer import Prepared, ReplyWriter, StreamWriter, ToJson
from chairlift.request import Choice

CONTENT_TYPE = "application/x-ndjson"


def ollama_error(error: ApiError) -> Object:
    return {"error": str(error)}


def line(content: Object, to_json: ToJson = joined_json) -> str:
    return to_json(content) + "\n"


def stamp(model: str) -> Object:
    return {"model": model, "created_at": datetime.now(UTC).isoformat()}


def durations(writer: ReplyWriter) -> Object:
    running = max(output.timings.total for output in writer.ended.values())
    return {
        "total_duration": _nanoseconds(writer.load_seconds + running),
        "load_duration": _nanoseconds(writer.load_seconds),
        "prompt_eval_count": writer.usage.prompt,
    }


def _nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(round(seconds * 1e9), 1)


class AnswerWriter(StreamWriter):
    content_type = CONTENT_TYPE

    def __init__(self, prepared: Prepared, context: Context, asked_for: str) -> None:
        """A reply repeats the name that the model was `asked_for` by."""
        super().__init__(prepared, context)
        (request,) = self.requests
        self._asked_for, self._events, self._calls = asked_for, EventReader(True), 0
        self._scores = None
        if request.params.logprobs is not None:
            self._scores = AnswerScores(self.model.tokenizer, request)

    @staticmethod
    @abstractmethod
    def spell(text: str = "", **others: object) -> Object:
        """The `others` are `thinking` and `tool_calls`, if there are any."""

    def ping(self) -> str:
        """Clients parse every line, so it cannot be blank."""
        return line(stamp(self._asked_for) | self.spell() | {"done": False})

    def failure(self, error: ApiError) -> str:
        return line(ollama_error(error))

    def _frame(self, chunk: Object, to_json: ToJson = joined_json) -> str:
        return line(chunk, to_json)

    def _chunks(self, request: GenerationRequest, index: int, delta: Choice) -> list[Object]:
        content = self._content(delta)
        if content == self.spell():
            return []
        return [stamp(self._asked_for) | content | {"done": False}]

    def _last_chunks(self) -> list[Object]:
        return [stamp(self._asked_for) | self.spell() | self._summary()]

    def _lazy_reply(self) -> Object:
        (choice,) = self.choices(self.requests[0])
        return stamp(self._asked_for) | self._content(choice) | self._summary()

    def _content(self, delta: Choice) -> Object:
        parts = Object()
        for event in self._events.read(0, delta):
            match event:
                case Reasoning(text):
                    parts["thinking"] = text
                case Text(text):
                    parts["text"] = text
                case Call(identity, name, arguments):
                    called = {
                        "index": self._calls,
                        "name": name,
                        "arguments": json.loads(arguments),
                    }
                    call = {"id": f"call_{identity}", "function": called}
                    parts.setdefault("tool_calls", []).append(call)
                    self._calls += 1
        content = self.spell(**parts)
        if self._scores and (entries := logprob_entries(self._scores, self.model.tokenizer, delta)):
            content["logprobs"] = entries
        return content

    def _summary(self) -> Object:
        (request,) = self.requests
        times = self.ended[request].timings
        return {
            "done": True,
            "done_reason": self.choices(request)[0].finish_reason,
            **durations(self),
            "prompt_eval_duration": _nanoseconds(times.first_token - times.queued),
            "eval_count": self.usage.output,
            "eval_duration": _nanoseconds(times.total - times.first_token),
        }


class ChatWriter(AnswerWriter):
    @staticmethod
    def spell(text: str = "", **others: object) -> Object:
        return {"message": {"role": "assistant", "content": text, **others}}


class GenerateWriter(AnswerWriter):
    @staticmethod
    def spell(text: str = "", **others: object) -> Object:
        return {"response": text, **others}
