"""Replies made of choices, as chat completions and completions have them."""

import secrets
import time
from abc import abstractmethod
from collections import Counter
from typing import ClassVar

from chairlift.files.json import to_json
from chairlift.messages import GenerationRequest
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Encode, Streamable
from chairlift.protocol.schemas import ChoicesBody, Object
from chairlift.protocol.target import Target
from chairlift.request import Choice


class ChoicesExchange(Streamable):
    prefix: ClassVar[str]
    reply_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    ending = "data: [DONE]\n\n"

    def __init__(self, target: Target, body: ChoicesBody, jobs: list[GenerationRequest]) -> None:
        super().__init__(target, jobs, body.stream)
        self._tokenizer = target.inputs.model.tokenizer
        self._wants_usage = body.include_usage
        self._usage_so_far = body.include_usage and body.continuous_usage
        self._written: Counter[int] = Counter()  # tokens of each choice
        self._wants_ids = body.return_token_ids
        identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": target.name}

    def closing(self) -> list[Object]:
        return [self._chunk() | {"usage": self._usage()}] if self._wants_usage else []

    def lazy_reply(self) -> Object:
        each = ((job, choice) for job in self.requests for choice in self.results[job].choices)
        choices = (self._reply_choice(job, i, choice) for i, (job, choice) in enumerate(each))
        return self._head | {"object": self.reply_kind, "choices": choices, "usage": self._usage()}

    def frame(self, chunk: Object, encode: Encode = to_json) -> str:
        return f"data: {encode(chunk)}\n\n"

    def ping(self) -> str:
        return ": waiting\n\n"

    def failure(self, error: ApiError) -> str:
        return self.frame(error.body)

    @abstractmethod
    def _reply_choice(self, job: GenerationRequest, index: int, choice: Choice) -> Object: ...

    def _chunk(self, *choices: Object) -> Object:
        return self._head | {"object": self.chunk_kind, "choices": list(choices)}

    def _delta_chunk(self, job: GenerationRequest, choice: Object, tokens: int) -> Object:
        """With vLLM's running usage, which is that of the one choice."""
        self._written[choice["index"]] += tokens
        if not self._usage_so_far:
            return self._chunk(choice)
        prompt, output = len(job.tokens), self._written[choice["index"]]
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        return self._chunk(choice) | {"usage": usage | {"total_tokens": prompt + output}}

    def _vllm_fields(self, choice: Choice) -> Object:
        fields: Object = {"token_ids": choice.token_ids} if self._wants_ids else {}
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
