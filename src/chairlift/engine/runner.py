"""One model in the engine: its requests, from their arrival to their end, and its steps."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Protocol

from chairlift.backends.base import Footprint
from chairlift.engine.active import ActiveRequest, RunnerReport, sequences_for, unforeseen
from chairlift.engine.guides import GuideMaker
from chairlift.engine.stats import ModelStatus, Stats
from chairlift.engine.stepper import Step, Stepper, clock
from chairlift.engine.writer import ChoiceText
from chairlift.errors import ChairliftError, EngineError, ModelError, OptionError, RequestError
from chairlift.inputs.description import ModelDescription
from chairlift.messages import WINDOW, EngineRequest, GenerationRequest, PoolingRequest
from chairlift.scheduling.batch import SampledToken
from chairlift.scheduling.sequence import Guide, Sequence

log = logging.getLogger("chairlift")

_STARTS = 128  # of one submission's sequences between two steps, since more would stall the streams

Guides = dict[ActiveRequest, list[Guide | None]]


class Resources(Protocol):
    """The memory, threads and files that a loaded model holds."""

    footprint: Footprint
    kv_cache_tokens: int

    def check(self) -> None:
        """Raises EngineError if the weights have changed."""

    def interrupt(self) -> None:
        """Cuts the current step short, from any thread. No step can follow."""

    def close(self) -> None: ...


class ModelRunner:
    """Other threads use `post`, `fail` and `status`. All else runs on the engine's loop."""

    def __init__(
        self, model: ModelDescription, stepper: Stepper, guides: GuideMaker, resources: Resources
    ) -> None:
        self.model, self.guides, self.resources = model, guides, resources
        self.stepper, self.scheduler = stepper, stepper.scheduler
        self.failure: EngineError | None = None
        self.stopped = threading.Event()  # set once every request has ended, after a failure
        self._inbox: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()  # no request may slip in behind a failure
        self._by_request: dict[EngineRequest, ActiveRequest] = {}
        self._by_id: dict[int, ActiveRequest] = {}
        self._stop_finders: dict[Sequence, ChoiceText] = {}
        self._report = RunnerReport()
        self._warned_of_gap = False

    def post(self, message: Callable[[], None]) -> bool:
        """Has it called between two steps. False if the model has failed."""
        with self._lock:
            if not self.failure:
                self._inbox.append(message)
            return not self.failure

    def fail(self, failure: EngineError) -> None:
        with self._lock:
            if not self.failure:
                self.failure = failure
                self.resources.interrupt()

    def status(self, longest_gap: float) -> ModelStatus:
        scheduler, footprint = self.scheduler, self.resources.footprint
        stats = Stats(
            **vars(scheduler.counters),
            model=self.model.root,
            weights=footprint.weights,
            isa=footprint.isa,
            threads=footprint.threads,
            slots=scheduler.options.slots,
            kv_cache_tokens=self.resources.kv_cache_tokens,
            max_model_len=self.model.max_model_len,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=scheduler.kv_usage,
            swapped_bytes=scheduler.counters.swapped_blocks * footprint.layout.swap_bytes,
            slot_utilization=self.stepper.slot_utilization,
            longest_decode_gap=longest_gap,
            cost_model_error=scheduler.cost.error,
        )
        clients = {
            name: (len(queue.running), len(queue.waiting))
            for name, queue in scheduler.queue.clients.copy().items()
        }
        return ModelStatus(stats, scheduler.pacer.max_gap, scheduler.cost.slowdown, clients)

    @property
    def busy(self) -> bool:
        return self.scheduler.busy and not self.failure

    @property
    def has_messages(self) -> bool:
        return bool(self._inbox)

    def read_inbox(self) -> None:
        if not self._inbox or self.stepper.unfinished:
            return
        was_idle = not self.scheduler.busy
        for _ in range(len(self._inbox)):
            self._inbox.popleft()()
        if was_idle:
            self.resources.check()  # before a step reads the weights

    def step(self, deadline: float) -> None:
        if not (step := self.stepper.step_until(deadline)):
            return
        self.resources.check()  # before anyone sees what the weights gave
        self._report.step = step
        self._settle(step)
        self._warn_of_gap()

    def take_report(self) -> RunnerReport | None:
        report = self._report
        if not (report.step or report.started or report.ended):
            return None
        self._report = RunnerReport()
        return report

    def stop(self) -> None:
        """After a failure. It leaves the scheduler alone, since that may be what failed."""
        with self._lock:
            while self._inbox:
                self._inbox.popleft()()
        for active in list(self._by_id.values()):
            self._end(active, self.failure)

    # The messages that can be posted. After a failure they only note who is owed an output.

    def accept(self, requests: list[ActiveRequest]) -> None:
        for active in requests:
            self._by_request[active.request] = self._by_id[active.id] = active

    def start(self, arrivals: deque[ActiveRequest], guides: Guides) -> None:
        if isinstance(arrivals[0].request, PoolingRequest):
            for _ in range(min(len(arrivals), WINDOW)):
                self._start_next(arrivals)
            return
        started = 0
        while arrivals and started < _STARTS:
            active = arrivals.popleft()
            self._start(active, guides.pop(active, None))
            started += len(active.sequences)
        if arrivals:
            self._inbox.append(partial(self.start, arrivals, guides))

    def abort(self, requests: Iterable[EngineRequest], error: ChairliftError | None) -> None:
        """Ends them all first, or a backlog could start a request that is being aborted."""
        if self.failure:
            return
        aborted = [self._by_request[each] for each in requests if each in self._by_request]
        for active in aborted:
            for sequence in active.sequences:
                self.scheduler.abort(sequence, "error" if error else "abort")
            self._end(active, error)
        for active in aborted:
            self._start_next(active.backlog)

    def _start(self, active: ActiveRequest, guides: list[Guide | None] | None = None) -> None:
        request = active.request
        if self.failure or active.id not in self._by_id:
            return
        finders = {}
        try:
            first, *others = sequences = sequences_for(active, self.model, guides)
            if isinstance(request, GenerationRequest) and request.params.stop:
                finders = {each: ChoiceText(request, self.model.tokenizer) for each in sequences}
        except BaseException as error:
            return self.abort([request], unforeseen(error))
        choices = request.choices if isinstance(request, GenerationRequest) else 1
        try:
            self.scheduler.add(first, choices=choices)
        except OptionError as error:  # a user's policy cannot rank it: no fault of the request
            return self.abort([request], EngineError(str(error)))
        active.sequences = sequences
        self._report.started.append(active)
        self._stop_finders |= finders
        for sequence in others:
            self.scheduler.add(sequence, parent=first, choices=choices)

    def _start_next(self, backlog: deque[ActiveRequest] | None) -> None:
        while backlog:
            if (active := backlog.popleft()).id in self._by_id:
                active.backlog = backlog
                return self._start(active)

    def _settle(self, step: Step) -> None:
        """Ends what the step has finished. All other work on its tokens is the output thread's."""
        for progress, vector in zip(step.progress, step.vectors, strict=False):
            self._by_id[progress.sequence.request_id].vector = vector
        if self._stop_finders:
            for sequence, _, sampled in step.progress:
                self._find_stop(sequence, sampled)
        finished = {s: s.finish_reason for s, _, _ in step.progress if s.finish_reason}
        self._report.finish_reasons = finished
        for sequence, reason in finished.items():
            if not (active := self._by_id.get(sequence.request_id)):
                continue  # it has ended with another of its choices
            if reason == "error":
                self.abort([active.request], _cause_of_failure(sequence))
            elif all(choice.finish_reason for choice in active.sequences):
                self._end(active, None)
                self._start_next(active.backlog)

    def _find_stop(self, sequence: Sequence, sampled: list[SampledToken]) -> None:
        """Before the next step is planned, or how far a request runs would depend on timing."""
        if sequence.finish_reason or not (text := self._stop_finders.get(sequence)):
            return
        for token, _, _ in sampled:
            try:
                text.push(token)
            except BaseException as error:
                sequence.fault = error
                return self.scheduler.abort(sequence, "error")
            if text.stop_string:
                return self.scheduler.abort(sequence, "stop")

    def _end(self, active: ActiveRequest, error: ChairliftError | None) -> None:
        del self._by_id[active.id]
        self._by_request.pop(active.request, None)
        for sequence in active.sequences:
            self._stop_finders.pop(sequence, None)
        self.stepper.masker.forget(active.id)
        active.ended_at, active.error = clock(), error
        self._report.ended.append(active)

    def _warn_of_gap(self) -> None:
        pacer, cost = self.scheduler.pacer, self.scheduler.cost
        if not self._warned_of_gap and not pacer.attainable:
            self._warned_of_gap = True
            log.warning(
                "a gap of %.0f ms cannot be held: one decode step takes %.0f ms here",
                pacer.max_gap * 1000,
                cost.predict(cost.lone_decode) * 1000,
            )


def _cause_of_failure(sequence: Sequence) -> ChairliftError:
    if isinstance(sequence.fault, ModelError):
        return sequence.fault
    if sequence.fault:
        return unforeseen(sequence.fault)
    if cause := sequence.guide and sequence.guide.failure:
        return RequestError(f"the model gave no usable token: {cause}")
    return ModelError("the model's logits are not finite")
