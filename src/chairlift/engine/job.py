"""A request inside the engine: its sequences, and the text and logprobs that they have given."""

import hashlib
import secrets
from collections.abc import Callable, Iterable
from itertools import count
from typing import NamedTuple

from chairlift.backends.noise import mix
from chairlift.engine.writer import Writer
from chairlift.errors import ChairliftError
from chairlift.request import Delta, Result, SamplingParams, Timings
from chairlift.scheduling.batch import Pick
from chairlift.scheduling.client import ANYONE
from chairlift.scheduling.plan import Progress
from chairlift.scheduling.sequence import Guide, Sequence
from chairlift.text.reasoning import ReasoningSplitter
from chairlift.text.reply import RAW, ReplyForm
from chairlift.text.tokenizer import Tokenizer

_ids = count()


class Update(NamedTuple):
    """News of a job. Exactly one update has a result, and it is the last."""

    job: "Job"
    delta: Delta | None
    result: Result | None


Mailbox = Callable[[list[Update]], None]  # called at most once a step, or by a `Validation`


class Job:
    """Checked and ready to run. It is cheap until `start`, so that many can wait."""

    def __init__(
        self,
        prompt: list[int],
        params: SamplingParams,
        limit: int,
        stop_ids: frozenset[int],
        splitter: Callable[[], ReasoningSplitter],
        guides: Iterable[Guide] = (),
        namespace: bytes = b"",
        form: ReplyForm = RAW,
    ) -> None:
        self.id = next(_ids)
        self.index = 0
        self.streaming = False
        self.client = ANYONE
        self.successor: Job | None = None  # which starts when this one ends
        self.follows = False  # whether it is another's successor
        self.boundary = 0  # as a sequence's
        self.vector: object = None  # from a model that does not generate
        self.prompt = prompt
        self.params = params
        self.splitter = splitter
        # Whether the answer has a form, which a part of it would not have.
        self.structured = form.constrains(params)
        self.failure: ChairliftError | None = None
        self.scored: list[Pick] = []  # prompt logprobs, from the second token on
        self.writers: dict[Sequence, Writer] = {}
        self.arrived_at = 0.0
        self.form = form
        self._reader = form.reader_maker(params)
        self._limit = limit
        self._namespace = namespace
        self._stop_ids = stop_ids
        self._guides = iter(guides)  # one for each choice
        self._prompt_tops: list[dict[int, float] | None] = [None]
        self._first_token_at: float | None = None

    def start(self, tokenizer: Tokenizer) -> list[Sequence]:
        seed = secrets.randbits(64) if self.params.seed is None else self.params.seed
        namespace = self._namespace  # the adapter first, so that sorting brings its rows together
        if salt := self.params.cache_salt:
            namespace += b"salt" + hashlib.sha256(salt.encode()).digest()
        for choice in range(self.params.n):
            sequence = Sequence(
                tokens=list(self.prompt),
                limit=self._limit,
                params=self.params,
                stop_ids=self._stop_ids,
                seed=mix(seed, choice),
                request_id=self.id,
                arrived_at=self.arrived_at,
                namespace=namespace,
                client=self.client,
                boundary=self.boundary,
                guide=next(self._guides, None),
            )
            if choice:
                sequence.unscored = 0  # the first choice scores the prompt for all of them
            self.writers[sequence] = Writer(
                choice,
                sequence,
                tokenizer,
                self.splitter(),
                self._reader() if self._reader else None,
            )
        return list(self.writers)

    @property
    def finished(self) -> bool:
        return all(writer.whole.finish_reason for writer in self.writers.values())

    def absorb(self, progress: Progress, now: float) -> Delta:
        if progress.scored:
            self.scored += progress.scored
            self._prompt_tops += [dict(top) for _, _, top in progress.scored]  # a chunk at a time
        if progress.sampled and self._first_token_at is None:
            self._first_token_at = now
        return self.writers[progress.sequence].write(progress.sampled, now)

    def result(self, now: float) -> Result:
        first = next(iter(self.writers), None)
        admitted = now if first is None or first.admitted_at is None else first.admitted_at
        result = Result(
            index=self.index,
            prompt_token_ids=self.prompt,
            cached_tokens=first.cached if first else 0,
            timings=Timings(
                queued=admitted - self.arrived_at,
                first_token=(self._first_token_at or now) - self.arrived_at,
                total=now - self.arrived_at,
                longest_gap=max((w.longest_gap for w in self.writers.values()), default=0.0),
            ),
            error=str(self.failure) if self.failure else None,
        )
        if self.writers:
            result.choices = [writer.close() for writer in self.writers.values()]
        if self.params.prompt_logprobs is not None:
            result.prompt_logprobs = [None, *(logprob for _, logprob, _ in self.scored)]
            result.prompt_top_logprobs = self._prompt_tops
        return result
