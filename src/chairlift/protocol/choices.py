"""Replies made of choices, as chat completions and completions have them."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from typing import ClassVar, NamedTuple, Self

from chairlift.messages import GenerationRequest
from chairlift.protocol.encoding import joined_json
from chairlift.protocol.errors import ApiError, openai_error
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import ChoicesBody, Object
from chairlift.protocol.writer import Prepared, StreamWriter, ToJson
from chairlift.request import Choice


class Extras(NamedTuple):
    """What a reply is to have besides its text."""

    token_ids: bool
    usage_at_end: bool  # of a stream
    usage_so_far: bool  # in each of its chunks

    @classmethod
    def asked_by(cls, body: ChoicesBody) -> Self:
        usage = bool(body.include_usage)
        return cls(body.return_token_ids, usage, usage and bool(body.continuous_usage))


class ChoicesWriter(StreamWriter):
    prefix: ClassVar[str]
    reply_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    _ending = "data: [DONE]\n\n"

    def __init__(self, prepared: Prepared, context: Context, extras: Extras) -> None:
        super().__init__(prepared, context)
        self._tokenizer, self._extras = self.model.tokenizer, extras
        self._written: Counter[int] = Counter()  # tokens of each choice
        identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": self.name}

    def ping(self) -> str:
        return ": waiting\n\n"

    def failure(self, error: ApiError) -> str:
        return self._frame(openai_error(error))

    def _frame(self, chunk: Object, to_json: ToJson = joined_json) -> str:
        return f"data: {to_json(chunk)}\n\n"

    def _last_chunks(self) -> list[Object]:
        return [self._chunk() | {"usage": self._usage()}] if self._extras.usage_at_end else []

    def _lazy_reply(self) -> Object:
        pairs = ((request, choice) for request in self.requests for choice in self.choices(request))
        choices = (self._reply_choice(request, i, c) for i, (request, c) in enumerate(pairs))
        return self._head | {"object": self.reply_kind, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _reply_choice(self, request: GenerationRequest, index: int, choice: Choice) -> Object: ...

    def _chunk(self, *choices: Object) -> Object:
        return self._head | {"object": self.chunk_kind, "choices": list(choices)}

    def _delta_chunk(self, request: GenerationRequest, choice: Object, tokens: int) -> Object:
        """With vLLM's running usage, which is that of the one choice."""
        self._written[choice["index"]] += tokens
        if not self._extras.usage_so_far:
            return self._chunk(choice)
        prompt, output = len(request.tokens), self._written[choice["index"]]
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        return self._chunk(choice) | {"usage": usage | {"total_tokens": prompt + output}}

    def _vllm_fields(self, choice: Choice) -> Object:
        fields: Object = {"token_ids": choice.token_ids} if self._extras.token_ids else {}
        stop = choice.stop_reason
        return fields if stop is None else fields | {"stop_reason": stop}

    def _usage(self) -> Object:
        usage = self.usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def token_text(piece: bytes) -> str:
    """A piece of a character is spelled out, so that no two tokens share a name."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
