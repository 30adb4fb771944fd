"""The blocking interface."""

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from contextlib import closing
from itertools import repeat
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from chairlift.config import EngineOptions, default_model
from chairlift.engine.classify import Classification, Examples, Labels, classify
from chairlift.engine.engine import Engine
from chairlift.engine.environment import check_environment
from chairlift.engine.job import Job
from chairlift.engine.loading import open_model
from chairlift.engine.session import Session
from chairlift.engine.stats import Stats
from chairlift.engine.texts import Ranked, Truncation, checked_top_n
from chairlift.errors import RequestError, blaming
from chairlift.request import Conversation, Delta, Prompt, Result, SamplingParams, listed
from chairlift.text.tools.functions import ToolChoice, Tools, read_tools, with_plain_calls

Params = SamplingParams | Iterable[SamplingParams] | None
JobMaker = Callable[[Prompt, Any, int], Job]  # of a prompt, its params and its index


class BaseLLM:
    """What the blocking and the asyncio interface share: an engine, and its lifetime."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        check_environment()
        model = default_model() if model is None else model
        resolved = EngineOptions.resolve(options)
        self._engine = Engine(open_model(model, resolved), resolved)
        self._finalizer = weakref.finalize(self, self._engine.close)

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the model would get. A list of messages goes through the chat template."""
        return self._engine.intake.tokenize(prompt)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self._engine.intake.detokenize(ids)

    def close(self) -> None:
        """Gives memory and threads back. Requests still running end with an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _job_maker(
        self,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        variables: Mapping[str, Any] = {},
    ) -> JobMaker:
        shown, calling = read_tools(tools, tool_choice)
        variables = {**variables, "tools": shown} if calling.tools else variables

        def make(prompt: Prompt, params: Any, index: int) -> Job:
            if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
                prompt = list(map(with_plain_calls, prompt))
            job = self._engine.intake.job(prompt, params, variables, calling)
            job.index = index
            return job

        return make


class LLM(BaseLLM):
    """A model behind a continuous-batching scheduler. Calls from several threads share steps."""

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        params: Params = None,
        *,
        sampling_params: Params = None,
    ) -> list[Result]:
        """Results in input order. Every prompt is checked before any is run."""
        return self._run_all(prompts, _either(params, sampling_params), self._job_maker())

    def chat(
        self,
        conversations: Iterable[Conversation] | Conversation,
        params: Params = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        **template_variables: Any,
    ) -> list[Result]:
        """Like `generate`, with tools and the template's variables. A text is a user's message."""
        given = template_variables.get("sampling_params")
        if isinstance(given, SamplingParams | list | tuple | Iterator):
            params = _either(params, template_variables.pop("sampling_params"))
        prompts = [as_conversation(item) for item in _each_prompt(conversations)]
        return self._run_all(
            prompts, params, self._job_maker(tools, tool_choice, template_variables)
        )

    def as_completed(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        **template_variables: Any,
    ) -> Iterator[Result]:
        """Results as they finish. It reads only a little ahead, and a bad prompt fails alone."""
        prompts, window = _each_prompt(prompts), 2 * self._engine.options.slots
        make = self._job_maker(tools, tool_choice, template_variables)
        jobs: list[Job] = []
        with closing(Session(self._engine)) as session:
            try:
                for index, (prompt, own) in enumerate(_paired(prompts, params)):
                    try:
                        jobs.append(make(prompt, own, index))
                    except RequestError as error:
                        yield Result(index=index, error=str(error))
                    # A list's first prompts arrive together, so their schedule is predictable.
                    if index >= window or not isinstance(prompts, Sized):
                        session.submit(jobs)
                        jobs = []
                        yield from session.results(keep=window)
            except Exception:  # from the caller's iterable: what has begun is not thrown away
                yield from session.results()
                raise
            session.submit(jobs)
            yield from session.results()

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        **template_variables: Any,
    ) -> Iterator[Delta]:
        """Text as it is made. Dropping the iterator aborts the request."""
        job = self._job_maker(tools, tool_choice, template_variables)(prompt, params, 0)
        job.streaming = True
        return self._deltas(job)

    def embed(
        self, texts: Iterable[str] | str, *, prompt_name: str | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """A row for each text. One that is too long is refused, unless it may be truncated."""
        own, cut = self._engine.intake.texts, Truncation() if truncate else None
        jobs = own.to_embed(texts, prompt_name, cut)
        self._results(jobs)
        return own.vectors(jobs)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        top_n: int | None = None,
        *,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        """The documents' indices and scores, best first."""
        own, cut = self._engine.intake.texts, Truncation() if truncate else None
        top_n = checked_top_n(top_n)
        jobs = own.to_rerank(query, documents, instruction, cut)
        self._results(jobs)
        return own.ranking(jobs, top_n)

    def classify(
        self, prompts: Iterable[str] | str, labels: Labels, *, examples: Examples | None = None
    ) -> list[Classification]:
        """Each prompt's likeliest label, and every label's probability."""
        return classify(self._engine, prompts, labels, examples)

    def _results(self, jobs: list[Job]) -> list[Result]:
        """In the order in which they finish."""
        with closing(Session(self._engine)) as session:
            session.submit(jobs)
            return list(session.results())

    def _deltas(self, job: Job) -> Generator[Delta, None, None]:
        with closing(Session(self._engine)) as session:
            session.submit([job])
            yield from (update.delta for update in session.updates() if update.delta)
        if job.failure:
            raise job.failure

    def _run_all(self, prompts: Any, params: Params, make: JobMaker) -> list[Result]:
        return sorted(self._finishing(prompts, params, make), key=lambda result: result.index)

    def _finishing(self, prompts: Any, params: Params, make: JobMaker) -> list[Result]:
        jobs = []
        for index, (prompt, own) in enumerate(_paired(list(_each_prompt(prompts)), params)):
            with blaming("prompt", index):
                jobs.append(make(prompt, own, index))
        return self._results(jobs)


def as_conversation(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) and prompt else prompt


def batch_generate(
    model: str | os.PathLike[str],
    prompts: Iterable[Prompt],
    *,
    batch_size: int = 5,
    max_seq_len: int = 512,
    prefill_step: int = 128,
) -> list[tuple[int, str]]:
    """The textbook loop: greedy and interleaved. Gives (prompt index, text) in finishing order."""
    options = {"slots": batch_size, "max_model_len": max_seq_len, "prefill_budget": prefill_step}
    plain = {"speculate": "off", "prefix_cache": False, "max_gap_ms": 0}  # these change the order
    with LLM(model, policy="interleaved", **plain, **options) as llm:
        results = llm._finishing(prompts, SamplingParams(temperature=0), llm._job_maker())
    return [(result.index, result.text) for result in results]


def _either(params: Params, sampling_params: Params) -> Params:
    """The second is vLLM's name for the first."""
    if params is not None and sampling_params is not None:
        raise RequestError("params and sampling_params are the same thing: give one")
    return sampling_params if params is None else params


def _each_prompt(prompts: Any) -> Iterable[Any]:
    """One prompt given bare counts as a list of one."""
    if isinstance(prompts, list | tuple) and prompts:
        ids = all(isinstance(item, Integral) for item in prompts)
        if ids or all(isinstance(item, Mapping) for item in prompts):
            return [prompts]
    return listed(prompts, "prompts")


def _paired(prompts: Iterable[Any], params: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(params, Iterable) or isinstance(params, str | Mapping):
        yield from zip(prompts, repeat(params))
        return
    if isinstance(prompts, Sized) and isinstance(params, Sized) and len(prompts) != len(params):
        raise RequestError(f"there are {len(prompts)} prompts but {len(params)} SamplingParams")
    rest = iter(params)
    for index, prompt in enumerate(prompts):
        if (own := next(rest, rest)) is rest:
            raise RequestError(f"there are no SamplingParams for prompt {index}", index=index)
        yield prompt, own
