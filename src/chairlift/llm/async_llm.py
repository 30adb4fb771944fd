"""The asyncio interface."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Sequence
from contextlib import aclosing, closing
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from chairlift.chat.tools.functions import ToolChoice, Tools
from chairlift.engine.rounds import await_one, together
from chairlift.engine.session import AsyncSession, await_all
from chairlift.engine.vectors import Ranked, checked_top_n, ranking_of, vectors_of
from chairlift.inputs.pooling import Truncation
from chairlift.labelling.method import Classification
from chairlift.llm.classify import Call, Examples, Labels, Priors
from chairlift.llm.llm import BaseLLM, RequestMaker
from chairlift.llm.progress import progress_bar
from chairlift.messages import EngineOutput, EngineRequest
from chairlift.request import Delta, Prompt, Result, SamplingParams


class AsyncLLM(BaseLLM):
    """One request a call, and all calls batched together. Cancelling a call aborts its request."""

    async def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        **template_variables: Any,
    ) -> Result:
        """The finished request. A list of messages goes through the chat template."""
        make = self._request_maker(tools, tool_choice, template_variables)
        (last,) = [output async for output in self._outputs(make, prompt, params)]
        assert last.result
        return last.result

    async def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        **template_variables: Any,
    ) -> AsyncIterator[Delta]:
        """Text as it is made."""
        make = self._request_maker(tools, tool_choice, template_variables, stream=True)
        async with aclosing(self._outputs(make, prompt, params)) as outputs:
            async for output in outputs:
                if output.delta:
                    yield output.delta

    async def embed(
        self,
        texts: Iterable[str] | str,
        *,
        prompt_name: str | None = None,
        truncate: bool = False,
        progress: bool = False,
    ) -> NDArray[np.float32]:
        """A row for each text. One that is too long is refused, unless it may be truncated."""
        cut = Truncation() if truncate else None
        requests = await asyncio.to_thread(self.inputs.pooling.to_embed, texts, prompt_name, cut)
        return vectors_of(
            await self._await_all(requests, progress, "text"), self.inputs.model.width
        )

    async def rerank(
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
        make = self.inputs.pooling.to_rerank
        requests = await asyncio.to_thread(make, query, documents, instruction, cut)
        outputs = await self._await_all(requests, progress, "document")
        return ranking_of(outputs, top_n, self.inputs.model.head.raw_scores)

    async def classify(
        self,
        prompts: Iterable[str] | str,
        labels: Labels | None = None,
        *,
        examples: Examples | None = None,
        priors: Priors | None = None,
        multi_label: bool = False,
        progress: bool = False,
    ) -> list[Classification]:
        """Each prompt's likeliest label, and every label's probability, as in `LLM.classify`."""
        call = Call(prompts, labels, examples, priors, multi_label)
        works, found = await await_one(self.engine, call.start(self._labelling_models)), []
        slots = self.stats.slots
        with progress_bar(progress, len(works), "prompt") as advance:
            for first in range(0, len(works), slots):
                for each in await await_one(self.engine, together(works[first : first + slots])):
                    found.append(each)
                    advance()
        return found

    async def _await_all(
        self, requests: Sequence[EngineRequest], progress: bool, unit: str
    ) -> list[EngineOutput]:
        with progress_bar(progress, len(requests), unit) as advance:
            return await await_all(self.engine, requests, advance)

    async def _outputs(
        self, make: RequestMaker, prompt: Prompt, params: SamplingParams | None
    ) -> AsyncGenerator[EngineOutput, None]:
        request = await asyncio.to_thread(make, prompt, params, 0)
        with closing(AsyncSession(self.engine, [request])) as session:
            while session.open:
                for output in await session.outputs():
                    if output.error:
                        raise output.error
                    yield output

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
