"""The asyncio interface."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, closing
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.classify import Classification, Examples, Labels, classify_async
from chairlift.engine.job import Job, Update
from chairlift.engine.llm import BaseLLM, JobMaker
from chairlift.engine.session import AsyncSession
from chairlift.engine.texts import Ranked, Truncation, checked_top_n
from chairlift.request import Delta, Prompt, Result, SamplingParams
from chairlift.text.tools.functions import ToolChoice, Tools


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
        make = self._job_maker(tools, tool_choice, template_variables)
        (update,) = [each async for each in self._updates(make, prompt, params, streaming=False)]
        assert update.result
        return update.result

    async def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice = None,
        **template_variables: Any,
    ) -> AsyncIterator[Delta]:
        make = self._job_maker(tools, tool_choice, template_variables)
        async with aclosing(self._updates(make, prompt, params, streaming=True)) as updates:
            async for update in updates:
                if update.delta:
                    yield update.delta

    async def embed(
        self, texts: Iterable[str] | str, *, prompt_name: str | None = None, truncate: bool = False
    ) -> NDArray[np.float32]:
        own, cut = self._engine.intake.texts, Truncation() if truncate else None
        jobs = await asyncio.to_thread(own.to_embed, texts, prompt_name, cut)
        return own.vectors(await self._completed(jobs))

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        top_n: int | None = None,
        *,
        instruction: str | None = None,
        truncate: bool = False,
    ) -> list[Ranked]:
        own, cut = self._engine.intake.texts, Truncation() if truncate else None
        top_n = checked_top_n(top_n)
        jobs = await asyncio.to_thread(own.to_rerank, query, documents, instruction, cut)
        return own.ranking(await self._completed(jobs), top_n)

    async def classify(
        self, prompts: Iterable[str] | str, labels: Labels, *, examples: Examples | None = None
    ) -> list[Classification]:
        return await classify_async(self._engine, prompts, labels, examples)

    async def _completed(self, jobs: list[Job]) -> list[Job]:
        with closing(AsyncSession(self._engine, jobs)) as session:
            while session.open:
                await session.updates()
        return jobs

    async def _updates(
        self, make: JobMaker, prompt: Prompt, params: SamplingParams | None, streaming: bool
    ) -> AsyncGenerator[Update, None]:
        job = await asyncio.to_thread(make, prompt, params, 0)
        job.streaming = streaming
        with closing(AsyncSession(self._engine, [job])) as session:
            while session.open:
                for update in await session.updates():
                    yield update
        if job.failure:
            raise job.failure

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)
