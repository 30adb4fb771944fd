"""The engine's thread: it takes jobs in, steps while there are any, and sends updates out."""

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue

from chairlift import machine
from chairlift.backends.base import ModelBackend
from chairlift.backends.native.backend import NativeBackend
from chairlift.backends.reference.backend import ReferenceBackend
from chairlift.config import BLOCK, EngineOptions
from chairlift.engine.calibration import WARM_UP, guess_costs, probe
from chairlift.engine.intake import Intake
from chairlift.engine.job import Job, Mailbox, Update
from chairlift.engine.profile import Profile
from chairlift.engine.record import Recorder
from chairlift.engine.sizing import choose_size, spare_memory
from chairlift.engine.stats import Pulse, Stats
from chairlift.engine.stepper import Stepper
from chairlift.errors import ChairliftError, EngineError, ModelError, RequestError
from chairlift.models.model import Model
from chairlift.request import Delta
from chairlift.scheduling.cost import CostModel
from chairlift.scheduling.pacing import LONE_DECODE, streaming_gap
from chairlift.scheduling.plan import Progress
from chairlift.scheduling.scheduler import Scheduler

log = logging.getLogger("chairlift")

clock = time.perf_counter


class Engine:
    """The public methods may be called from any thread. All else runs on the engine's own."""

    def __init__(self, model: Model, options: EngineOptions, serving: bool = False) -> None:
        kind = NativeBackend if options.backend == "native" else ReferenceBackend
        self.model, self.options = model, options
        self.footprint = footprint = kind.footprint(model, options)
        self._spare_memory = spare_memory(footprint, machine.available_memory())
        size = choose_size(options, model.spec.context, footprint.block_bytes, self._spare_memory)
        self.intake = Intake(model, size.max_model_len)
        try:
            self.backend: ModelBackend = kind(model, footprint, size.blocks, size.max_model_len)
        except MemoryError:
            raise ModelError(
                "the system refused the memory for the model and its KV pool"
            ) from None

        self.first_guess = guess_costs(model.spec, footprint)
        cost = CostModel(self.first_guess)
        self.scheduler = Scheduler(options, size.blocks, cost, size.scratch_blocks)
        if serving or options.max_gap_ms:
            probe(self.backend, cost, size.blocks, WARM_UP)
        if serving and options.max_gap_ms is None and options.policy == "continuous":
            self.scheduler.pacer.max_gap = streaming_gap(cost)
        self.stepper = Stepper(self.scheduler, self.backend, clock)
        self.pulse = Pulse(self.scheduler)
        self.stepper.observers.append(self.pulse)
        self._recorder = options.record and Recorder(options.record, self.stepper, model.name)
        self._save_profile()  # now too, so that a bad path shows at once

        self.failure: EngineError | None = None
        self.step_began: float | None = None  # of the step in progress
        self._jobs: dict[int, tuple[Job, Mailbox]] = {}
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._outbox: dict[Mailbox, list[Update]] = defaultdict(list)
        self._door = threading.RLock()  # no job may slip in behind a failure
        self._warned_of_gap = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="chairlift", daemon=True)
        self._thread.start()
        log.info("%s", self.summary)

    def submit(self, jobs: Iterable[Job], mailbox: Mailbox) -> None:
        """The jobs arrive together, so that their schedule does not depend on timing."""
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive a fork: create it in the child process")
        with self._door:
            if self.failure:
                raise EngineError(str(self.failure))
            self._inbox.put(partial(self._start, list(jobs), mailbox, clock()))

    def abort(self, jobs: Iterable[Job], failure: ChairliftError | None = None) -> None:
        """Jobs that have already ended are left alone."""
        for job in jobs:
            self._inbox.put(partial(self._end, job, failure))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._fail(EngineError("the engine is closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=10)  # only a step that hangs takes that long

    @property
    def stats(self) -> Stats:
        scheduler, counters = self.scheduler, self.scheduler.counters
        return Stats(
            **vars(counters),
            model=self.model.name,
            weights=self.footprint.weights,
            isa=self.footprint.isa,
            threads=self.footprint.threads,
            slots=self.options.slots,
            kv_cache_tokens=scheduler.pool.size * BLOCK,
            max_model_len=self.intake.max_model_len,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=scheduler.pool.used / scheduler.pool.size,
            swapped_bytes=counters.swapped_blocks * self.footprint.block_bytes,
            slot_utilization=self.pulse.slot_steps / (counters.steps * self.options.slots or 1),
            longest_decode_gap=self.pulse.longest_gap,
            cost_model_error=scheduler.cost.error,
        )

    @property
    def profile(self) -> Profile:
        return Profile(
            model=self.model.name,
            weights=self.footprint.weights,
            isa=self.footprint.isa,
            threads=self.footprint.threads,
            processor=machine.processor(),
            context=self.model.spec.context,
            block_bytes=self.footprint.block_bytes,
            spare_memory=self._spare_memory,
            costs=self.scheduler.cost.costs,
            move=self.scheduler.cost.move,
        )

    @property
    def summary(self) -> str:
        s = self.stats
        return (
            f"{s.model}: {s.weights} weights, {s.isa}, {s.threads} thread{'s' * (s.threads > 1)}, "
            f"{s.slots} slots, a KV pool of {s.kv_cache_tokens:,} tokens, "
            f"context {s.max_model_len:,}"
        )

    def _run(self) -> None:
        try:
            while not self.failure:
                if not self.scheduler.busy:
                    self._inbox.get()()
                self._read_inbox()
                if self.scheduler.busy:
                    self._step()
                self._deliver()
        except Exception as error:
            if not self.failure:
                log.exception("the engine failed")
            self._fail(EngineError(f"the engine failed: {type(error).__name__}: {error}"))
        self._shut_down()

    def _step(self) -> None:
        self.step_began = clock()
        step = self.stepper.step()
        self.step_began = None
        for progress in step.progress:
            self._absorb(progress, step.end)
        if not self._warned_of_gap and not self.scheduler.pacer.attainable:
            self._warned_of_gap = True
            log.warning(
                "a gap of %.0f ms cannot be held: one decode step takes %.0f ms here",
                self.scheduler.pacer.max_gap * 1000,
                self.scheduler.cost.predict(LONE_DECODE) * 1000,
            )

    def _absorb(self, progress: Progress, now: float) -> None:
        sequence = progress.sequence
        if sequence.request_id not in self._jobs:
            return  # another of its choices has failed in this step
        job, mailbox = self._jobs[sequence.request_id]
        if sequence.finish_reason == "error":
            cause = "the constraint allows none" if sequence.guide else "its logits are not finite"
            self._end(job, RequestError(f"the model gave no usable token: {cause}"))
            return
        delta = job.absorb(progress, now)
        if delta.finish_reason:
            self.scheduler.abort(sequence, delta.finish_reason)  # after a stop string
        if delta.finish_reason and job.finished:
            self._finish(job, delta if job.streaming else None)
        elif job.streaming and (delta.token_ids or delta.finish_reason):
            self._outbox[mailbox].append(Update(job, delta, None))

    def _start(self, jobs: list[Job], mailbox: Mailbox, arrived_at: float) -> None:
        for job in jobs:
            job.arrived_at = arrived_at
            self._jobs[job.id] = job, mailbox
        for job in jobs if not self.failure else ():
            for sequence in job.start(self.model.tokenizer):
                self.scheduler.add(sequence)

    def _end(self, job: Job, failure: ChairliftError | None) -> None:
        if job.id in self._jobs and not self.failure:
            job.failure = failure
            for sequence in job.writers:
                self.scheduler.abort(sequence, "error" if failure else "abort")
            self.pulse.settle()
            self._finish(job, None)

    def _finish(self, job: Job, delta: Delta | None) -> None:
        _, mailbox = self._jobs.pop(job.id)
        self._outbox[mailbox].append(Update(job, delta, job.result(clock())))
        job.writers.clear()

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _deliver(self) -> None:
        while self._outbox:
            mailbox, updates = self._outbox.popitem()
            mailbox(updates)

    def _fail(self, failure: EngineError) -> None:
        with self._door:
            if not self.failure:
                self.failure = failure
                self.backend.interrupt()
                self._inbox.put(lambda: None)  # wakes an idle engine

    def _shut_down(self) -> None:
        with self._door:
            self._read_inbox()
            self.backend.close()
        for job, _ in list(self._jobs.values()):
            job.failure = self.failure
            self._finish(job, None)
        self._deliver()
        if self._recorder:
            self._recorder.close()
        self._save_profile()

    def _save_profile(self) -> None:
        if self.options.save_profile:
            self.profile.save(self.options.save_profile)
