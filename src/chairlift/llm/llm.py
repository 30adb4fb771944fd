"""The blocking interface."""

import inspect
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import closing
from itertools import repeat
from numbers import Integral, Number
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from chairlift.chat.tools.functions import ToolChoice, Tools, read_tools, with_plain_calls
from chairlift.config import ENGINE_OPTIONS, EngineOptions, default_model
from chairlift.engine.engine import Engine
from chairlift.engine.rounds import run_each, run_one
from chairlift.engine.session import PIXELS_AHEAD, Session, run_all
from chairlift.engine.stats import Stats
from chairlift.engine.vectors import Ranked, checked_top_n, ranking_of, vectors_of
from chairlift.environment import check_environment
from chairlift.errors import ChairliftError, RequestError, blaming
from chairlift.inputs.pooling import Truncation
from chairlift.inputs.processor import InputProcessor
from chairlift.labelling.defaults import default_models, load_embedder, pins_model
from chairlift.labelling.method import Classification
from chairlift.labelling.problem import Problem
from chairlift.llm.classify import Call, Examples, Labels, Priors
from chairlift.llm.keywords import EngineKeywords
from chairlift.llm.pictures import with_local_files
from chairlift.llm.progress import progress_bar
from chairlift.loading.loader import load, open_model
from chairlift.messages import EngineOutput, EngineRequest, GenerationRequest, pixel_bytes
from chairlift.request import Conversation, Delta, Prompt, Result, SamplingParams, listed

Params = SamplingParams | Iterable[SamplingParams] | None
# Of a prompt, its params and its index.
RequestMaker = Callable[[Prompt, Any, int], GenerationRequest]


class BaseLLM:
    """What the blocking and the asyncio interface share: an engine, and its lifetime."""

    def __init__(
        self, model: str | os.PathLike[str] | None = None, **options: Unpack[EngineKeywords]
    ) -> None:
        """Loads a model, and downloads it first if need be.

        `model` is a hub id, a folder, or for GGUF a file or owner/name:TAG. With none, it is
        CHAIRLIFT_MODEL, or else SmolLM2-360M-Instruct. An option that is left out is read from
        CHAIRLIFT_<NAME>, or else has its default.
        """
        check_environment()
        resolved = EngineOptions.resolve(options)
        self._picks_models = model is None and not pins_model(resolved)
        model = default_model() if model is None else model
        self.loaded = load(open_model(model, resolved), resolved)
        self.inputs = self.loaded.inputs
        self.engine = Engine([self.loaded.runner])
        self._embedders: dict[str, InputProcessor] = {}  # loaded when labels first need them
        self._loading = threading.Lock()
        self._finalizer = weakref.finalize(self, self.engine.close)

    @property
    def stats(self) -> Stats:
        return self.engine.status(self.inputs.model.name).stats

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that the model would get. A list of messages goes through the chat template."""
        return self.inputs.tokenize(_in_api_form(prompt))

    def detokenize(self, ids: Iterable[int]) -> str:
        return self.inputs.detokenize(ids)

    def close(self) -> None:
        """Gives memory and threads back. Requests still running end with an error."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _labelling_models(self, problem: Problem, sample: Sequence[str]) -> list[InputProcessor]:
        if not self._picks_models:
            return [self.inputs]
        *language, name = default_models(problem, sample)
        with self._loading:
            if name not in self._embedders:
                loaded = load_embedder(name, self.loaded)
                self.engine.add(loaded.runner)
                self._embedders[name] = loaded.inputs
        return [self.inputs, self._embedders[name]] if language else [self._embedders[name]]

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
            return self.inputs.request(
                _in_api_form(prompt), params, variables, calling, index=index, stream=stream
            )

        return make


# For help() and a notebook's tooltip, which do not unpack `EngineKeywords`.
BaseLLM.__init__.__doc__ = inspect.cleandoc(BaseLLM.__init__.__doc__ or "") + "\n\nOptions:\n"
BaseLLM.__init__.__doc__ += "\n".join(f"  {o.name}: {o.help}" for o in ENGINE_OPTIONS.values())


class LLM(BaseLLM):
    """A model behind a continuous-batching scheduler. Calls from several threads share steps."""

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        params: Params = None,
        *,
        sampling_params: Params = None,
        progress: bool = False,
    ) -> list[Result]:
        """Results in input order. Every prompt is checked before any is run."""
        params = _either(params, sampling_params)
        return _in_order(self._finishing(prompts, params, self._request_maker(), progress))

    def chat(
        self,
        conversations: Iterable[str | Conversation] | str | Conversation,
        params: Params = None,
        *,
        sampling_params: Params = None,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        progress: bool = False,
        **template_variables: Any,
    ) -> list[Result]:
        """Like `generate`, with tools and the template's variables. A text is a user's message."""
        prompts = []
        for index, item in enumerate(_each_conversation(conversations)):
            if isinstance(item, Number):  # as is a table's empty cell
                with blaming("prompt", index):
                    raise RequestError(
                        f"chat takes text or a list of messages, not the number {item}",
                        param="prompt",
                    )
            prompts.append(as_conversation(item))
        make = self._request_maker(tools, tool_choice, template_variables)
        return _in_order(self._finishing(prompts, _either(params, sampling_params), make, progress))

    def as_completed(
        self,
        prompts: Iterable[Prompt],
        params: Params = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        progress: bool = False,
        **template_variables: Any,
    ) -> Iterator[Result]:
        """Results as they finish. It reads only a little ahead, and a bad prompt fails alone."""
        prompts = _each_prompt(prompts)
        make = self._request_maker(tools, tool_choice, template_variables)
        total = len(prompts) if isinstance(prompts, Sized) else None
        with (
            progress_bar(progress, total, "prompt") as advance,
            closing(self._completing(prompts, params, make)) as results,
        ):
            for result in results:
                advance()
                yield result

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
        self,
        texts: Iterable[str] | str,
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        progress: bool = False,
    ) -> NDArray[np.float32]:
        """A row for each text. One that is too long is refused, unless it may be truncated."""
        cut = Truncation() if truncate else None
        requests = self.inputs.pooling.to_embed(texts, prompt_name, cut)
        return vectors_of(self._run_all(requests, progress, "text"), self.inputs.model.width)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        top_n: int | None = None,
        *,
        instruction: str | None = None,
        truncate: bool = False,
        progress: bool = False,
    ) -> list[Ranked]:
        """The documents' indices and scores, best first."""
        cut, top_n = Truncation() if truncate else None, checked_top_n(top_n)
        requests = self.inputs.pooling.to_rerank(query, documents, instruction, cut)
        outputs = self._run_all(requests, progress, "document")
        return ranking_of(outputs, top_n, self.inputs.model.head.raw_scores)

    def classify(
        self,
        prompts: Iterable[str] | str,
        labels: Labels | None = None,
        *,
        examples: Examples | None = None,
        priors: Priors | None = None,
        multi_label: bool = False,
        progress: bool = False,
    ) -> list[Classification]:
        """Each prompt's likeliest label, and every label's probability.

        `labels` is a list, or a mapping to their descriptions. `examples` are pairs of a text and
        its label, or a table with `text` and `label`. `priors` are the labels' shares of the
        prompts, which are otherwise estimated. With `multi_label`, any number of labels may fit.
        If this LLM was given no model, an embedder helps it.
        """
        call = Call(prompts, labels, examples, priors, multi_label)
        works, found = run_one(self.engine, call.start(self._labelling_models)), {}
        with progress_bar(progress, len(works), "prompt") as advance:
            for index, outcome in run_each(self.engine, enumerate(works), self.stats.slots):
                if isinstance(outcome, ChairliftError):
                    raise outcome
                found[index] = outcome
                advance()
        return [found[index] for index in range(len(works))]

    def _deltas(self, request: GenerationRequest) -> Generator[Delta, None, None]:
        with closing(Session(self.engine)) as session:
            session.submit([request])
            for output in session.outputs():
                if output.error:
                    raise output.error
                if output.delta:
                    yield output.delta

    def _completing(
        self, prompts: Iterable[Any], params: Params, make: RequestMaker
    ) -> Generator[Result, None, None]:
        window = 2 * self.loaded.options.slots
        requests: list[GenerationRequest] = []
        pixels = 0
        with closing(Session(self.engine)) as session:
            try:
                for index, (prompt, settings) in enumerate(_paired(prompts, params)):
                    try:
                        requests.append(make(prompt, settings, index))
                        pixels += pixel_bytes(requests[-1:])
                    except RequestError as error:
                        yield Result(index=index, error=str(error))
                    # A list's first prompts arrive together, so their schedule is predictable.
                    gathering = index < window and isinstance(prompts, Sized)
                    if not gathering or pixels > PIXELS_AHEAD:
                        session.submit(requests)
                        requests, pixels = [], 0
                        yield from _results(session.outputs(keep=window))
            except Exception:  # from the caller's iterable: what has begun is not thrown away
                yield from _results(session.outputs())
                raise
            session.submit(requests)
            yield from _results(session.outputs())

    def _finishing(
        self, prompts: Any, params: Params, make: RequestMaker, progress: bool = False
    ) -> list[Result]:
        """Results in finishing order."""
        pairs = list(_paired(list(_each_prompt(prompts)), params))
        requests, postponed = _checked(pairs, make)
        results: list[Result] = []
        with (
            progress_bar(progress, len(pairs), "prompt") as advance,
            closing(Session(self.engine)) as session,
        ):

            def collect(keep: int) -> None:
                for result in _results(session.outputs(keep)):
                    results.append(result)
                    advance()

            session.submit(requests)
            del requests  # or their pictures would stay until the call ends
            for index in postponed:
                collect(keep=len(pairs))  # which waits until there is room for more pictures
                try:
                    session.submit([make(*pairs[index], index)])
                except RequestError as error:  # its file has changed since it was checked
                    results.append(Result(index=index, error=str(error)))
                    advance()
            collect(keep=0)
        return results

    def _run_all(
        self, requests: Sequence[EngineRequest], progress: bool, unit: str
    ) -> list[EngineOutput]:
        with progress_bar(progress, len(requests), unit) as advance:
            return run_all(self.engine, requests, advance)


def _in_api_form(prompt: Any) -> Any:
    """A program's messages may hold paths, Pillow's images and the `ToolCall`s of a result."""
    if not isinstance(prompt, list | tuple) or not prompt or not isinstance(prompt[0], Mapping):
        return prompt
    return [with_local_files(with_plain_calls(message)) for message in prompt]


def _in_order(results: Iterable[Result]) -> list[Result]:
    return sorted(results, key=lambda result: result.index)


def _checked(
    pairs: Sequence[tuple[Any, Any]], make: RequestMaker
) -> tuple[list[GenerationRequest], list[int]]:
    """Makes every request. Those whose pictures do not fit are dropped, and their indices given."""
    requests, dropped, pixels = [], [], 0
    for index, (prompt, settings) in enumerate(pairs):
        with blaming("prompt", index):
            request = make(prompt, settings, index)
        if request.tiles and pixels > PIXELS_AHEAD and isinstance(prompt, Sequence):
            dropped.append(index)
        else:
            requests.append(request)
            pixels += pixel_bytes([request])
    return requests, dropped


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
    with LLM(
        model,
        policy="interleaved",
        slots=batch_size,
        max_model_len=max_seq_len,
        prefill_budget=prefill_step,
        speculate="off",  # this and the next two would change the order
        prefix_cache=False,
        max_gap_ms=0,
    ) as llm:
        results = llm._finishing(prompts, SamplingParams(temperature=0), llm._request_maker())
    return [(result.index, result.text) for result in results]


def _either(params: Params, sampling_params: Params) -> Params:
    """The second is vLLM's name for the first."""
    if params is not None and sampling_params is not None:
        raise RequestError("params and sampling_params are the same thing: give one")
    return sampling_params if params is None else params


def _each_prompt(prompts: Any) -> Iterable[Any]:
    """One prompt given bare counts as a list of one."""
    return [prompts] if _is_list_of(Integral, prompts) else _each_conversation(prompts)


def _each_conversation(prompts: Any) -> Iterable[Any]:
    return [prompts] if _is_list_of(Mapping, prompts) else listed(prompts, "prompts")


def _is_list_of(kind: type, items: Any) -> bool:
    if not isinstance(items, list | tuple) or not items:
        return False
    return all(isinstance(item, kind) for item in items)


def _paired(prompts: Iterable[Any], params: Any) -> Iterator[tuple[Any, Any]]:
    if not isinstance(params, Iterable) or isinstance(params, str | Mapping):
        yield from zip(prompts, repeat(params))
        return
    if isinstance(prompts, Sized) and isinstance(params, Sized) and len(prompts) != len(params):
        raise RequestError(f"there are {len(prompts)} prompts but {len(params)} SamplingParams")
    rest = iter(params)
    for index, prompt in enumerate(prompts):
        try:
            settings = next(rest)
        except StopIteration:
            message = f"there are no SamplingParams for prompt {index}"
            raise RequestError(message, index=index) from None
        yield prompt, settings
