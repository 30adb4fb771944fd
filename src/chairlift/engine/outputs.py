"""From the loop's reports to callers' outputs. It runs on the output thread, during a step."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from threading import Thread
from typing import Any

from chairlift.engine.active import ActiveRequest, RunnerReport, unforeseen
from chairlift.engine.stepper import Step, work_in
from chairlift.engine.validation import Validation
from chairlift.engine.writer import RequestWriter
from chairlift.errors import ChairliftError
from chairlift.inputs.description import ModelDescription
from chairlift.messages import (
    EngineOutput,
    EngineRequest,
    GenerationRequest,
    OnOutput,
    SequenceStats,
    StepStats,
    Usage,
)
from chairlift.request import Result, Timings
from chairlift.scheduling.sequence import Sequence

log = logging.getLogger("chairlift")

OnStep = Callable[[StepStats], None]  # it must not block
Abort = Callable[[list[EngineRequest], ChairliftError], None]


@dataclass(eq=False, slots=True)
class _Answer:
    """What the output thread keeps for a request that has started."""

    active: ActiveRequest
    writer: RequestWriter | None = None  # of a generation
    validation: Validation | None = None
    error: ChairliftError | None = None  # in writing it
    first_token_at: float | None = None
    longest_gap: float = 0.0


@dataclass(eq=False, slots=True)
class _Choice:
    answer: _Answer
    number: int
    sampled_at: float | None = None


class OutputProcessor:
    """One model's. Nothing that it does steers a step, so no answer depends on its timing."""

    def __init__(self, model: ModelDescription, abort: Abort) -> None:
        self.longest_gap = 0.0
        self._model, self._abort = model, abort
        self._answers: dict[ActiveRequest, _Answer] = {}
        self._choices: dict[Sequence, _Choice] = {}
        self._outbox: dict[OnOutput, list[EngineOutput]] = defaultdict(list)
        self._validations: list[Callable[[], None]] = []  # to start once the outbox is empty

    def process(self, report: RunnerReport, subscribers: Collection[OnStep]) -> None:
        try:
            for active in report.started:
                self._start(active)
            if report.step:
                self._take_step(report.step, report.finish_reasons, subscribers)
        finally:  # whatever happens, a request gets its last output
            for active in report.ended:
                self._end(active)
            self._deliver()

    def _take_step(
        self, step: Step, finish_reasons: dict[Sequence, str], subscribers: Collection[OnStep]
    ) -> None:
        gaps = self._time(step)
        self._write(step, finish_reasons)
        if subscribers:
            stats = self._stats(step, gaps)
            for subscriber in subscribers:
                _tell(subscriber, stats)

    def _deliver(self) -> None:
        while self._outbox:
            _tell(*self._outbox.popitem())
        while self._validations:
            validate = self._validations.pop()
            try:
                Thread(target=validate, daemon=True).start()
            except RuntimeError:  # no thread can start, and the request is owed its last output
                validate()

    def _start(self, active: ActiveRequest) -> None:
        self._answers[active] = answer = _Answer(active)
        for number, sequence in enumerate(active.sequences):
            self._choices[sequence] = _Choice(answer, number)
        if isinstance(request := active.request, GenerationRequest):
            try:
                answer.writer = RequestWriter(request, self._model.tokenizer)
                if request.form.promises(request.params):
                    answer.validation = Validation(request, self._model.tokenizer)
            except BaseException as error:
                self._give_up(answer, error)

    def _time(self, step: Step) -> list[float]:
        """The gaps between tokens that this step has closed."""
        gaps = []
        for sequence, _, sampled in step.progress:
            if not sampled:
                continue
            choice = self._choices[sequence]
            answer = choice.answer
            if choice.sampled_at is not None:
                gaps.append(step.end - choice.sampled_at)
                answer.longest_gap = max(answer.longest_gap, gaps[-1])
            choice.sampled_at = step.end
            answer.first_token_at = answer.first_token_at or step.end
        self.longest_gap = max([self.longest_gap, *gaps])
        return gaps

    def _write(self, step: Step, finish_reasons: dict[Sequence, str]) -> None:
        for sequence, scored, sampled in step.progress:
            choice, reason = self._choices[sequence], finish_reasons.get(sequence)
            answer = choice.answer
            if not answer.writer or answer.error or reason == "error":
                continue
            try:
                output = answer.writer.write(choice.number, scored, sampled, reason)
            except BaseException as error:
                self._give_up(answer, error)
                continue
            if output and not (answer.validation and answer.validation.holds(output)):
                self._outbox[answer.active.on_output].append(output)

    def _give_up(self, answer: _Answer, error: BaseException) -> None:
        answer.error = unforeseen(error)
        self._abort([answer.active.request], answer.error)

    def _end(self, active: ActiveRequest) -> None:
        answer = self._answers.pop(active, None) or _Answer(active)
        for sequence in active.sequences:
            self._choices.pop(sequence, None)
        try:
            last = _last_output(answer)
        except BaseException as error:
            last = _last_output(_Answer(active, error=unforeseen(error)))
        if answer.validation and not last.error:
            self._validations.append(partial(answer.validation.finish, last, active.on_output))
        else:
            self._outbox[active.on_output].append(last)

    def _stats(self, step: Step, gaps: list[float]) -> StepStats:
        picks = {progress.sequence: progress.sampled for progress in step.progress}
        work = []
        for sequence, slot, kind, start, tokens in work_in(step.plan):
            choice, sampled = self._choices[sequence], [p[0] for p in picks.get(sequence, ())]
            request, serial = choice.answer.active.request, sequence.serial
            work.append(
                SequenceStats(request, choice.number, serial, slot, kind, start, tokens, sampled)
            )
        return StepStats(
            model=self._model.name,
            start=step.start,
            end=step.end,
            shape=step.plan.shape,
            work=work,
            gaps=gaps,
            running={sequence.serial: slot for sequence, slot in step.running.items()},
            waiting=step.waiting,
            kv_usage=step.kv_usage,
        )


def _last_output(answer: _Answer) -> EngineOutput:
    active, request, writer = answer.active, answer.active.request, answer.writer
    error, timings = answer.error or active.error, _timings(answer)
    cached = active.sequences[0].cached if active.sequences else 0
    result, usage = None, Usage(_prompt_read(active), cached)
    if isinstance(request, GenerationRequest):
        result = Result(index=request.index, prompt_token_ids=request.tokens)
        if writer:
            result = writer.result("error" if error else "abort")
        result.cached_tokens, result.timings = cached, timings
        result.error = str(error) if error else None
        usage = usage._replace(
            output=sum(len(choice.token_ids) for choice in result.choices),
            reasoning=sum(choice.reasoning_tokens for choice in result.choices),
        )
    scored = writer.scored if writer else ()
    return EngineOutput(request, None, scored, True, result, active.vector, error, usage, timings)


def _prompt_read(active: ActiveRequest) -> int:
    length = len(active.request.tokens)
    if any(len(sequence.tokens) > length for sequence in active.sequences):
        return length  # though it may have been preempted since
    return max((sequence.computed for sequence in active.sequences), default=0)


def _timings(answer: _Answer) -> Timings:
    active = answer.active
    admitted_at = active.sequences[0].admitted_at if active.sequences else None
    return Timings(
        queued=(admitted_at or active.ended_at) - active.arrived_at,
        first_token=(answer.first_token_at or active.ended_at) - active.arrived_at,
        total=active.ended_at - active.arrived_at,
        longest_gap=answer.longest_gap,
    )


def _tell(callback: Callable[[Any], None], news: Any) -> None:
    try:
        callback(news)
    except Exception:  # the other callers are owed theirs
        log.exception("a caller of the engine failed to take its news")
