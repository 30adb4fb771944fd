"""One OpenAI request: the jobs that it becomes, and its reply, whole or in chunks.

A whole choice is rendered as if it were one large delta, so the two forms cannot differ.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar

from chairlift.engine.intake import Intake
from chairlift.engine.job import Job, Update
from chairlift.protocol.schemas import Generation, Object
from chairlift.request import Choice, Result


class Exchange(ABC):
    prefix: ClassVar[str]
    reply_kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, intake: Intake, body: Generation, name: str, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.stream = body.stream
        self.sequences = len(jobs) * body.n
        self.results: dict[Job, Result] = {}
        self._tokenizer = intake.model.tokenizer
        self._wants_usage = body.include_usage
        identity = f"{self.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identity, "created": int(time.time()), "model": name}
        for index, job in enumerate(jobs):
            job.index, job.streaming = index, body.stream

    def absorb(self, updates: Iterable[Update]) -> list[Object]:
        """Takes the engine's news, and gives the chunks to send. Raises if a job has failed."""
        choices = []
        for job, delta, result in updates:
            if delta:
                choices += self._chunk_choices(job, job.index * job.params.n + delta.choice, delta)
            if result and job.failure:
                raise job.failure
            if result:
                self.results[job] = result
        chunks = [self._head | {"object": self.chunk_kind, "choices": [c]} for c in choices]
        if self.stream and self._wants_usage and self.done:
            chunks.append(
                self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}
            )
        return chunks

    @property
    def done(self) -> bool:
        return len(self.results) == len(self.jobs)

    def reply(self) -> Object:
        each = ((job, choice) for job in self.jobs for choice in self.results[job].choices)
        choices = [self._reply_choice(job, i, choice) for i, (job, choice) in enumerate(each)]
        return self._head | {"object": self.reply_kind, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _chunk_choices(self, job: Job, index: int, delta: Choice) -> list[Object]: ...

    @abstractmethod
    def _reply_choice(self, job: Job, index: int, choice: Choice) -> Object: ...

    def _token_text(self, token: int) -> str:
        """A piece of a character is spelled out, so that no two tokens share a name."""
        piece = self._tokenizer.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def _usage(self) -> Object:
        results = self.results.values()
        choices = [choice for result in results for choice in result.choices]
        prompt = sum(len(result.prompt_token_ids) for result in results)
        output = sum(len(choice.token_ids) for choice in choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in results)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(c.reasoning_tokens for c in choices)
            },
        }
