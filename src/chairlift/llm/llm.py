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

from chairlift.chat.tools.functions import ToolChoice, Tools, read_tools, with_plain_calls
from chairlift.config import EngineOptions, default_model
from chairlift.engine.engine import Engine
from chairlift.engine.session import Session, run_all
from chairlift.engine.stats import Stats
from chairlift.engine.vectors import Ranked, checked_top_n, ranking_of, vectors_of
from chairlift.environment import check_environment
from chairlift.errors import RequestError, blaming
from chairlift.inputs.pooling import Truncation
from chairlift.llm.classify import Classification, Examples, Labels, classify
from chairlift.loading.loader import load, open_model
from chairlift.messages import EngineOutput, GenerationRequest
from chairlift.request import Conversation, Delta, Prompt, Result, SamplingParams, listed

Params = SamplingParams | Iterable[SamplingParams] | None
RequestMaker = Callable[
    [Prompt, Any, int], GenerationRequest
]  # of a prompt, its params and its index


class BaseLLM:
    """What the blocking and the asyncio interface share: an engine, and its lifetime."""

    def __init__(self, model: str | os.PathLike[str] | None = None, **options: Any) -> None:
        check_environment()
        model = default_model() if model is None else model
        resolved = EngineOptions.resolve(options)
        self.loaded = load(open_model(model, resolved), resolved)
        self.inputs = self.loaded.inputs
        self.engine = Engine([self.loaded.runner])
        self._finalizer = weakref.finalize(self, self.engine.close)

    @property
    def stats(self) -> Stats:
        return self.engine.status(self.inputs.model.name).stats

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the model would get. A list of messages goes through the chat template."""
        return self.inputs.tokenize(prompt)

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.inputs.detokenize(ids)

    def close(self) -> None:
        """Gives memory and threads back. Requests still running end with an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request_maker(
        self,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        variables: Mapping[str, Any] = {},
        stream: bool = False,
    ) -> RequestMaker:
        shown, calling = read_tools(tools, tool_choice)
        variables = {**variables, "tools": shown} if calling.tools else variables

        def make(prompt: Prompt, params: Any, index: int) -> GenerationRequest:
            if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
                prompt = list(map(with_plain_calls, prompt))
            return self.inputs.request(
                prompt, params, variables, calling, index=index, stream=stream
            )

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
        return self._run_all(prompts, _either(params, sampling_params), self._request_maker())

    def chat(
        self,
        conversations: Iterable[Conversation] | Conversation,
        params: Params = None,
        *,
        sampling_params: Params = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        **template_variables: Any,
    ) -> list[Result]:
        """Like `generate`, with tools and the template's variables. A text is a user's message."""
        prompts = [as_conversation(item) for item in _each_prompt(conversations)]
        make = self._request_maker(tools, tool_choice, template_variables)
        return self._run_all(prompts, _either(params, sampling_params), make)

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
        prompts, window = _each_prompt(prompts), 2 * self.loaded.options.slots
        make = self._request_maker(tools, tool_choice, template_variables)
        requests: list[GenerationRequest] = []
        with closing(Session(self.engine)) as session:
            try:
                for index, (prompt, settings) in enumerate(_paired(prompts, params)):
                    try:
                        requests.append(make(prompt, settings, index))
                    except RequestError as error:
                        yield Result(index=index, error=str(error))
                    # A list's first prompts arrive together, so their schedule is predictable.
                    if index >= window or not isinstance(prompts, Sized):
                        session.submit(requests)
                        requests = []
                        yield from _results(session.outputs(keep=window))
            except Exception:  # from the caller's iterable: what has begun is not thrown away
                yield from _results(session.outputs())
                raise
            session.submit(requests)
            yield from _results(session.outputs())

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
        make = self._request_maker(tools, tool_choice, template_variables, stream=True)
        return self._deltas(make(prompt, params, 0))

    def embed(
        self, texts: Iterable[str] | str, *, prompt_name: str | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        """A row for each text. One that is too long is refused, unless it may be truncated."""
        cut = Truncation() if truncate else None
        requests = self.inputs.pooling.to_embed(texts, prompt_name, cut)
        return vectors_of(run_all(self.engine, requests), self.inputs.model.width)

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
        cut, top_n = Truncation() if truncate else None, checked_top_n(top_n)
        requests = self.inputs.pooling.to_rerank(query, documents, instruction, cut)
        return ranking_of(run_all(self.engine, requests), top_n, self.inputs.model.head.raw_scores)

    def classify(
        self, prompts: Iterable[str] | str, labels: Labels, *, examples: Examples | None = None
    ) -> list[Classification]:
        """Each prompt's likeliest label, and every label's probability."""
        return classify(self.engine, self.inputs, prompts, labels, examples)

    def _deltas(self, request: GenerationRequest) -> Generator[Delta, None, None]:
        with closing(Session(self.engine)) as session:
            session.submit([request])
            for output in session.outputs():
                if output.error:
                    raise output.error
                if output.delta:
                    yield output.delta

    def _run_all(self, prompts: Any, params: Params, make: RequestMaker) -> list[Result]:
        return sorted(self._finishing(prompts, params, make), key=lambda result: result.index)

    def _finishing(self, prompts: Any, params: Params, make: RequestMaker) -> list[Result]:
        requests = []
        for index, (prompt, settings) in enumerate(_paired(list(_each_prompt(prompts)), params)):
            with blaming("prompt", index):
                requests.append(make(prompt, settings, index))
        return list(_results(run_all(self.engine, requests)))


def _results(outputs: Iterable[EngineOutput]) -> Iterator[Result]:
    return (output.result for output in outputs if output.result)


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
        results = llm._finishing(prompts, SamplingParams(temperature=0), llm._request_maker())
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
        if (settings := next(rest, rest)) is rest:
            raise RequestError(f"there are no SamplingParams for prompt {index}", index=index)
        yield prompt, settings
