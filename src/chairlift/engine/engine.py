"""The engine's thread: it takes jobs in, steps while there are any, and sends updates out."""

import logging
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from queue import SimpleQueue

from chairlift.config import EngineOptions
from chairlift.engine.intake import Intake
from chairlift.engine.job import Job, Mailbox
from chairlift.engine.jobs import OpenJobs
from chairlift.engine.loading import Host, load
from chairlift.engine.profile import Profile
from chairlift.engine.record import Recorder
from chairlift.engine.reports import profile_of, stats_of, summary_of
from chairlift.engine.stats import Stats
from chairlift.engine.stepper import clock
from chairlift.engine.turns import Member, Turns
from chairlift.errors import ChairliftError, EngineError, OptionError, RequestError
from chairlift.models.model import Model

log = logging.getLogger("chairlift")


class Engine:
    """The public methods may be called from any thread. All else runs on the engine's own."""

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        serving: bool = False,
        host: Host | None = None,
        turns: Turns | None = None,
    ) -> None:
        if options.lora and model.task != "generate":
            raise OptionError(f"lora does not work with {model.name}, which does not generate")
        if options.lora:
            model = model.with_adapters(options.lora)
        self.model, self.options = model, options
        self.loaded = loaded = load(model, options, serving, host)
        self.footprint, self.backend, self.meter = loaded.footprint, loaded.backend, loaded.meter
        self.stepper, self.scheduler = loaded.stepper, loaded.stepper.scheduler
        self.intake = Intake(model, loaded.size.max_model_len, options.control_tokens_in_messages)
        if model.task == "generate" and (self.scheduler.pacer.max_gap or turns):
            with suppress(RequestError):  # a request with a constraint will be told why
                self.intake.compiler.prepare()  # later, it would stall the streams
        self._member = Member(turns, self.stepper) if turns else None
        try:
            self._recorder = options.record and Recorder(options.record, self.stepper, model.name)
            self._save_profile()  # now too, so that a bad path shows at once
        except BaseException:
            loaded.flush()
            raise

        self.failure: EngineError | None = None
        self.step_began: float | None = None  # of the step in progress, up to its updates
        self._jobs = OpenJobs(loaded)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._submit_lock = threading.RLock()  # no job may slip in behind a failure
        self._warned_of_gap = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="chairlift", daemon=True)
        self._thread.start()
        log.info("%s", self.summary)

    def submit(self, jobs: Iterable[Job], mailbox: Mailbox) -> None:
        """The jobs arrive together, so that their schedule does not depend on timing."""
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive a fork: create it in the child process")
        with self._submit_lock:
            if self.failure:
                raise EngineError(str(self.failure))
            self._inbox.put(partial(self._start, list(jobs), mailbox, clock()))

    def abort(self, jobs: Iterable[Job], failure: ChairliftError | None = None) -> None:
        """They end between the same two steps. Those that have already ended are left alone."""
        if listed := list(jobs):
            self._inbox.put(partial(self._abort, listed, failure))

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._fail(EngineError("the engine is closed"))
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=10)  # only a step that hangs takes that long

    @property
    def stats(self) -> Stats:
        return stats_of(self.loaded)

    @property
    def profile(self) -> Profile:
        return profile_of(self.loaded)

    @property
    def summary(self) -> str:
        return summary_of(self.stats, self.options, self.model.graph)

    def _run(self) -> None:
        try:
            while not self.failure:
                if self.scheduler.busy:
                    self._take_turn()
                else:
                    self._leave_turns()
                    self._inbox.get()()
                    self._check_weights()  # before a step reads them
                self._jobs.deliver()
                self.step_began = None
        except EngineError as error:
            self._fail(error)
        except BaseException as error:  # a panic in Rust is no Exception
            if not self.failure:
                log.exception("the engine failed")
            self._fail(EngineError(f"the engine failed: {type(error).__name__}: {error}"))
        self._leave_turns()
        self._shut_down()

    def _take_turn(self) -> None:
        if self._member:
            self._member.wait()
        self.step_began = clock()
        self._read_inbox()
        if self.scheduler.busy and not self.failure:
            self._step()

    def _leave_turns(self) -> None:
        if self._member:
            self._member.leave()

    def _step(self) -> None:
        step = self.stepper.step(*self._member.turn()) if self._member else self.stepper.step()
        self._check_weights()  # before anyone sees what they gave
        for progress, vector in zip_longest(step.progress, step.vectors):
            self._jobs.absorb(progress, step.end, vector)
        if not self._warned_of_gap and not self.scheduler.pacer.attainable:
            self._warned_of_gap = True
            log.warning(
                "a gap of %.0f ms cannot be held: one decode step takes %.0f ms here",
                self.scheduler.pacer.max_gap * 1000,
                self.scheduler.cost.predict(self.scheduler.cost.lone_decode) * 1000,
            )

    def _check_weights(self) -> None:
        for kept in self.loaded.kept:
            kept.check_weights()

    def _start(self, jobs: list[Job], mailbox: Mailbox, arrived_at: float) -> None:
        self._jobs.register(jobs, mailbox, arrived_at)
        if self.failure:
            return  # they are registered, so the shutdown gives each its result
        for job in jobs:
            if not job.follows:
                self._jobs.start(job)

    def _abort(self, jobs: list[Job], failure: ChairliftError | None) -> None:
        if not self.failure:
            self._jobs.abort(jobs, failure)

    def _read_inbox(self) -> None:
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _fail(self, failure: EngineError) -> None:
        with self._submit_lock:
            if not self.failure:
                self.failure = failure
                for backend in self.loaded.backends:
                    backend.interrupt()
                if self._member:
                    self._member.interrupt()
                self._inbox.put(lambda: None)  # wakes an idle engine

    def _shut_down(self) -> None:
        with self._submit_lock:
            self._read_inbox()
            for backend in self.loaded.backends:
                backend.close()
        self._jobs.fail_all(self.failure)
        self._jobs.deliver()
        self.stepper.masker.close()
        if self._recorder:
            self._recorder.close()
        self.loaded.flush()
        self._save_profile()

    def _save_profile(self) -> None:
        if self.options.save_profile:
            self.profile.save(self.options.save_profile)
