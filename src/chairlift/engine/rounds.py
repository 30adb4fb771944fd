"""Work that takes rounds of jobs, written once for callers that block and callers that await.

It is a generator, which yields a round's jobs, is sent their results, and returns its outcome.
It never waits. If one of its jobs fails, that error is its outcome.
"""

import asyncio
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from chairlift.engine.engine import Engine
from chairlift.engine.job import Job, Update
from chairlift.engine.session import AsyncSession, Session
from chairlift.errors import ChairliftError, EngineError
from chairlift.request import Result

K = TypeVar("K")
T = TypeVar("T")
Rounds = Generator[list[Job], list[Result], T]


def together(works: Iterable[Rounds[T]]) -> Rounds[list[T]]:
    """Several in step, as one."""
    runs = [_Run(rounds) for rounds in works]
    active = runs
    while active:
        for run in active:
            run.advance()
            if isinstance(run.outcome, ChairliftError):
                raise run.outcome
        active = [run for run in active if run.jobs]
        jobs = [job for run in active for job in run.jobs]
        results = dict(zip(jobs, (yield jobs) if jobs else (), strict=True))
        for run in active:
            run.results = {job: results[job] for job in run.jobs}
    return [run.outcome for run in runs]


@dataclass(eq=False)
class _Run(Generic[T]):
    rounds: Rounds[T]
    jobs: list[Job] = field(default_factory=list)  # of the current round: none once it has ended
    results: dict[Job, Result] = field(default_factory=dict)
    outcome: Any = None

    def advance(self) -> None:
        results: Any = [self.results.pop(job) for job in self.jobs] or None
        try:
            self.jobs = self.rounds.send(results)
        except StopIteration as end:
            self.jobs, self.outcome = [], end.value
        except ChairliftError as error:
            self.jobs, self.outcome = [], error

    def absorb(self, update: Update) -> bool:
        """Whether this ends the round."""
        if update.result and update.job.failure:
            self.jobs, self.outcome = [], update.job.failure
            return True
        if update.result:
            self.results[update.job] = update.result
        return len(self.results) == len(self.jobs)


def run_each(
    engine: Engine, works: Iterable[tuple[K, Rounds[T]]], window: int
) -> Iterator[tuple[K, T | ChairliftError]]:
    """Outcomes as they come. The next work is taken when no more than `window` jobs are open."""
    owners: dict[Job, tuple[K, _Run[T]]] = {}

    def advance(key: K, run: _Run[T]) -> Iterator[tuple[K, T | ChairliftError]]:
        if run.outcome is None:
            run.advance()
        if run.jobs:
            owners.update(dict.fromkeys(run.jobs, (key, run)))
            session.submit(run.jobs)
        elif isinstance(run.outcome, EngineError):  # no fault of this work
            raise run.outcome
        else:
            yield key, run.outcome

    def finished(keep: int) -> Iterator[tuple[K, T | ChairliftError]]:
        for update in session.updates(keep):
            if update.job not in owners:
                continue  # another job of its round has failed
            key, run = owners[update.job]
            jobs = run.jobs
            if run.absorb(update):
                engine.abort(jobs if update.job.failure else ())
                for job in jobs:
                    del owners[job]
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
    while run.jobs:
        with closing(AsyncSession(engine, run.jobs)) as session:
            while not any(map(run.absorb, await session.updates())):
                pass
        if run.jobs:
            await asyncio.to_thread(run.advance)
    if isinstance(run.outcome, ChairliftError):
        raise run.outcome
    return run.outcome
