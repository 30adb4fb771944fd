"""The engine: one loop that steps every model, and a thread that turns its steps into outputs."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from queue import SimpleQueue

from chairlift.engine.active import ActiveRequest, unforeseen
from chairlift.engine.guides import needs_guides
from chairlift.engine.outputs import OnStep, OutputProcessor
from chairlift.engine.rotation import Rotation
from chairlift.engine.runner import Guides, ModelRunner
from chairlift.engine.stats import ModelStatus
from chairlift.engine.stepper import clock
from chairlift.errors import ChairliftError, EngineError, OptionError, RequestError
from chairlift.messages import EngineRequest, GenerationRequest, OnOutput

log = logging.getLogger("chairlift")

_REPORTS_AHEAD = 8  # of the output thread, after which the loop waits for it


class Engine:
    """Its methods may be called from any thread, and only `remove` and `close` wait."""

    def __init__(self, runners: Iterable[ModelRunner] = ()) -> None:
        self.step_began: float | None = None  # of the step in progress, to tell if it hangs
        self.fault: EngineError | None = None  # why it takes no more models
        self._runners: dict[str, ModelRunner] = {}
        self._processors: dict[ModelRunner, OutputProcessor] = {}
        self._subscribers: list[OnStep] = []
        self._closed = False
        self._pid = os.getpid()
        self._lock = threading.RLock()  # for the list of runners
        self._wake: SimpleQueue[None] = SimpleQueue()  # unlike an Event, safe in a finaliser
        self._output_work: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        for runner in runners:
            self.add(runner)
        self._output_thread = _started(self._write_outputs, "chairlift-outputs")
        self._loop_thread = _started(self._loop, "chairlift")

    def submit(self, requests: Sequence[EngineRequest], on_output: OnOutput) -> None:
        """Of one kind, for one model. They arrive together, so timing cannot change their order."""
        if os.getpid() != self._pid:
            raise EngineError("an engine does not survive a fork: create it in the child process")
        if not requests:
            return
        runner, now = self._runner(requests[0].model), clock()
        arrivals = [ActiveRequest(request, on_output, now) for request in requests]
        if not runner.post(partial(runner.accept, arrivals)):
            raise EngineError(str(runner.failure))
        if not any(map(needs_guides, requests)):
            return self._post(runner, partial(runner.start, deque(arrivals), {}))
        try:
            _started(partial(self._start_guided, runner, arrivals), "chairlift-guides")
        except RuntimeError as error:  # no thread can start
            self.abort(requests, unforeseen(error))

    def abort(self, requests: Iterable[EngineRequest], error: ChairliftError | None = None) -> None:
        """They end between the same two steps. Those that have already ended are left alone."""
        for model, of_model in groupby(requests, lambda request: request.model):
            if runner := self._runners.get(model):
                self._post(runner, partial(runner.abort, list(of_model), error))

    def subscribe(self, on_step: OnStep) -> Callable[[], None]:
        """It is called on the output thread after every step. Returns what ends that."""
        self._subscribers.append(on_step)
        return partial(self._subscribers.remove, on_step)

    def status(self, model: str) -> ModelStatus:
        with self._lock:
            runner = self._runner(model)
            return runner.status(self._processors[runner].longest_gap)

    def failure(self, model: str) -> EngineError | None:
        """Why the model takes no more requests. Its text may quote one."""
        return self._runner(model).failure

    def add(self, runner: ModelRunner) -> None:
        """The engine closes it from now on."""
        with self._lock:
            if self._closed:
                raise EngineError("the engine is closed")
            if runner.model.name in self._runners:
                raise OptionError(f"{runner.model.name} names two models")
            self._processors[runner] = OutputProcessor(runner.model, self.abort)
            self._runners[runner.model.name] = runner

    def remove(self, model: str) -> None:
        """Its requests end with an error, and its memory is given back."""
        runner = self._runner(model)
        runner.fail(EngineError(f"{model} has been unloaded"))
        self._wake.put(None)
        runner.stopped.wait()
        with self._lock:
            if self._closed or not self._processors.pop(runner, None):
                return  # somebody else closes it
            del self._runners[model]
        runner.resources.close()

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self._fail_all(EngineError("the engine is closed"))
        if threading.current_thread() not in (self._loop_thread, self._output_thread):
            self._loop_thread.join(timeout=10)  # only a step that hangs takes that long

    def _loop(self) -> None:
        rotation = Rotation()
        try:
            while not self._closed:
                while not self._wake.empty():
                    self._wake.get()
                if not self._turn(rotation) and not self._closed:
                    self._wake.get()
        except BaseException as error:
            self._fail_all(_logged(error))
        self._shut_down()

    def _turn(self, rotation: Rotation) -> bool:
        """Takes in what has been posted, and steps one model. False if none has work."""
        runners = [*self._runners.values()]
        for runner in runners:
            self._run(runner, runner.read_inbox)
        if not (turn := rotation.next(runners)):
            return any(runner.has_messages for runner in runners)
        self.step_began = clock()
        self._run(turn.runner, partial(turn.runner.step, turn.deadline))
        self.step_began = None
        return True

    def _run(self, runner: ModelRunner, work: Callable[[], None]) -> None:
        """A failure ends this model's requests, and spares the others."""
        try:
            if not runner.failure:
                work()
        except BaseException as error:  # a panic in Rust is no Exception
            runner.fail(runner.failure or _logged(error))
        if runner.stopped.is_set():
            return
        if failed := bool(runner.failure):
            runner.stop()
        if report := runner.take_report():
            process = self._processors[runner].process
            self._output_work.put(partial(process, report, tuple(self._subscribers)))
            while self._output_work.qsize() > _REPORTS_AHEAD:
                time.sleep(0.001)  # a bounded queue would cost every step more than this rare wait
        if failed:
            runner.stopped.set()

    def _write_outputs(self) -> None:
        """It gets the GIL when the loop enters native code, so it works while a step runs."""
        while work := self._output_work.get():
            try:
                work()
            except BaseException as error:
                self._fail_all(_logged(error))
            del work  # so that an idle engine holds nobody's request

    def _start_guided(self, runner: ModelRunner, arrivals: list[ActiveRequest]) -> None:
        guides: Guides = {}
        for active in arrivals:
            if not isinstance(request := active.request, GenerationRequest) or active.ended_at:
                continue
            try:
                guides[active] = runner.guides.guides(request)
            except RequestError as error:
                self.abort([request], error)
            except BaseException as error:
                self.abort([request], unforeseen(error))
        self._post(runner, partial(runner.start, deque(arrivals), guides))

    def _post(self, runner: ModelRunner, message: Callable[[], None]) -> None:
        runner.post(message)
        self._wake.put(None)

    def _runner(self, model: str) -> ModelRunner:
        if not (runner := self._runners.get(model)):
            raise EngineError(f"{model} is not loaded")
        return runner

    def _fail_all(self, failure: EngineError) -> None:
        with self._lock:
            for runner in self._runners.values():
                runner.fail(failure)
            self._closed, self.fault = True, self.fault or failure
        self._wake.put(None)

    def _shut_down(self) -> None:
        for runner in self._runners.values():
            self._run(runner, runner.read_inbox)
        self._output_work.put(None)
        self._output_thread.join()
        with ExitStack() as closing:  # every one, even if another cannot be closed
            for runner in self._runners.values():
                closing.callback(runner.resources.close)


def _started(work: Callable[[], None], name: str) -> threading.Thread:
    (thread := threading.Thread(target=work, name=name, daemon=True)).start()
    return thread


def _logged(error: BaseException) -> EngineError:
    if isinstance(error, EngineError):
        return error
    log.error("the engine failed", exc_info=error)
    return EngineError(f"the engine failed: {type(error).__name__}: {error}")
