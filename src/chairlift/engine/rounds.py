"""Work that takes rounds of requests, written once for callers that block and callers that await.

It is a generator, which yields a round's requests, is sent their last outputs, and returns its
outcome. It never waits. If one of its requests fails, that error is its outcome.
"""

import asyncio
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from chairlift.engine.engine import Engine
from chairlift.engine.session import AsyncSession, Session
from chairlift.errors import ChairliftError, EngineError
from chairlift.messages import EngineOutput, EngineRequest, GenerationRequest
from chairlift.request import Result

K = TypeVar("K")
T = TypeVar("T")
Rounds = Generator[Sequence[EngineRequest], list[EngineOutput], T]


def generate(requests: Sequence[GenerationRequest]) -> Rounds[list[Result]]:
    """One round."""
    outputs = (yield requests) if requests else []
    return [output.result for output in outputs if output.result]


def together(works: Iterable[Rounds[T]]) -> Rounds[list[T]]:
    """Several in step, as one."""
    runs = [_Run(rounds) for rounds in works]
    active = runs
    while active:
        for run in active:
            run.advance()
            if isinstance(run.outcome, ChairliftError):
                raise run.outcome
        active = [run for run in active if run.requests]
        requests = [request for run in active for request in run.requests]
        outputs = dict(zip(requests, (yield requests) if requests else (), strict=True))
        for run in active:
            run.outputs = {request: outputs[request] for request in run.requests}
    return [run.outcome for run in runs]


@dataclass(eq=False)
class _Run(Generic[T]):
    rounds: Rounds[T]
    requests: Sequence[EngineRequest] = ()  # of the current round: none once it has ended
    outputs: dict[EngineRequest, EngineOutput] = field(default_factory=dict)
    outcome: Any = None

    def advance(self) -> None:
        outputs: Any = [self.outputs.pop(request) for request in self.requests] or None
        try:
            self.requests = self.rounds.send(outputs)
        except StopIteration as end:
            self.requests, self.outcome = [], end.value
        except ChairliftError as error:
            self.requests, self.outcome = [], error

    def absorb(self, output: EngineOutput) -> bool:
        """Whether this ends the round."""
        if output.error:
            self.requests, self.outcome = [], output.error
            return True
        if output.last:
            self.outputs[output.request] = output
        return len(self.outputs) == len(self.requests)


def run_each(
    engine: Engine, works: Iterable[tuple[K, Rounds[T]]], window: int
) -> Iterator[tuple[K, T | ChairliftError]]:
    """Outcomes as they come. The next work is taken when at most `window` requests are open."""
    owners: dict[EngineRequest, tuple[K, _Run[T]]] = {}

    def advance(key: K, run: _Run[T]) -> Iterator[tuple[K, T | ChairliftError]]:
        if run.outcome is None:
            run.advance()
        if run.requests:
            owners.update(dict.fromkeys(run.requests, (key, run)))
            session.submit(run.requests)
        elif isinstance(run.outcome, EngineError):  # no fault of this work
            raise run.outcome
        else:
            yield key, run.outcome

    def finished(keep: int) -> Iterator[tuple[K, T | ChairliftError]]:
        for output in session.outputs(keep):
            if output.request not in owners:
                continue  # another request of its round has failed
            key, run = owners[output.request]
            requests = run.requests
            if run.absorb(output):
                engine.abort(requests if output.error else ())
                for request in requests:
                    del owners[request]
                yield from advance(key, run)

    with closing(Session(engine)) as session:
        for key, rounds in works:
            yield from advance(key, _Run(rounds))
            yield from finished(keep=window)
        yield from finished(keep=0)


def run_one(engine: Engine, rounds: Rounds[T]) -> T:
    ((_, outcome),) = run_each(engine, [(None, rounds)], window=0)
    if isinstance(outcome, ChairliftError):
        raise outcome
    return outcome


async def await_one(engine: Engine, rounds: Rounds[T]) -> T:
    """The work's own code, which may tokenise, stays off the event loop."""
    run = _Run(rounds)
    await asyncio.to_thread(run.advance)
    while run.requests:
        with closing(AsyncSession(engine, run.requests)) as session:
            while not any(map(run.absorb, await session.outputs())):
                pass
        if run.requests:
            await asyncio.to_thread(run.advance)
    if isinstance(run.outcome, ChairliftError):
        raise run.outcome
    return run.outcome
