"""Makes grammars' masks on other threads, so that a slow one delays only its own request."""

import time
from collections import defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from chairlift.scheduling.plan import Drafts
from chairlift.scheduling.scheduler import Scheduler
from chairlift.scheduling.sequence import Sequence

PATIENCE = 0.01  # seconds that a step waits. Most masks take a hundredth of this
HOGGING = 0.1  # seconds of slow masks in a row, after which a request's slots are for others
_THREADS = 4

_Task = Future[tuple[float, bool]]  # gives its seconds, and whether a single mask was slow


@dataclass(slots=True)
class _Request:
    """Its choices share one task at a time, so that it holds one thread however many they are."""

    sequence: Sequence  # any of them
    task: _Task | None = None
    slow_seconds: float = 0.0  # that its latest masks took, if those were slow


class Masker:
    """Requests that are known to be slow share one thread, and no step waits for them.

    A thread writes a sequence's `masks` only while it has none, and so sits out every step.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._quick = ThreadPoolExecutor(_THREADS, "chairlift-masks")
        self._slow = ThreadPoolExecutor(1, "chairlift-slow-masks")
        self._requests: dict[int, _Request] = {}  # those that have a task, or are slow
        self._slow_grammars: set[object] = set()  # those whose latest mask was slow

    def prepare(self) -> None:
        """Gives each running sequence with a guide the mask for its next token, if it can."""
        guided = [sequence for sequence in self._scheduler.running if sequence.guide]
        if not guided:
            return
        self._collect()
        waited = self._make({sequence: [] for sequence in guided if sequence.mask_pending})
        if not waited and not self._scheduler.ready():  # the step has nothing else to do
            tasks = [request.task for request in self._requests.values() if request.task]
            wait(tasks, PATIENCE, FIRST_COMPLETED)
        for sequence in guided:
            request = self._requests.get(sequence.request_id)
            is_slow = request is not None and request.slow_seconds > HOGGING
            self._scheduler.queue.mark_slow(sequence, is_slow)

    def cover(self, drafts: Drafts) -> Drafts:
        """Makes the masks of guided sequences' guesses. Gives the drafts, cut to their masks."""
        guided = {sequence: draft for sequence, draft in drafts.items() if sequence.masks}
        if not guided:
            return drafts
        for sequence in guided:
            assert sequence.masks
            del sequence.masks[1:]  # of guesses that came too late for an earlier step
        self._collect()
        self._make(guided)
        covered = dict(drafts)
        for sequence, draft in guided.items():
            masks = sequence.masks
            covered[sequence] = draft[: len(masks) - 1] if masks else []
        return covered

    def forget(self, request_id: int) -> None:
        """The request has ended."""
        self._requests.pop(request_id, None)
        if self._slow_grammars:
            self._slow_grammars &= {_grammar(each.sequence) for each in self._requests.values()}

    def close(self) -> None:
        for pool in (self._quick, self._slow):
            pool.shutdown(cancel_futures=True)

    def _make(self, drafts: Drafts) -> bool:
        """Says whether it has waited for other threads."""
        by_request: dict[int, dict[Sequence, list[int]]] = defaultdict(dict)
        for sequence, draft in drafts.items():
            if _grammar(sequence):
                by_request[sequence.request_id][sequence] = draft
            else:
                _fill(sequence, draft)
        awaited = [task for choices in by_request.values() if (task := self._submit(choices))]
        wait(awaited, PATIENCE)
        return bool(awaited)

    def _submit(self, drafts: Drafts) -> _Task | None:
        """The task, if it is worth waiting for. Guesses are not worth a slow mask."""
        first = next(iter(drafts))
        request = self._requests.setdefault(first.request_id, _Request(first))
        is_slow = request.slow_seconds > 0
        if request.task or (is_slow and drafts[first]):
            return None
        for sequence in drafts:
            sequence.masks = None
        request.sequence = first
        threads = self._slow if is_slow else self._quick
        request.task = threads.submit(self._run_task, drafts, on_slow_thread=is_slow)
        return None if is_slow else request.task

    def _run_task(self, drafts: Drafts, on_slow_thread: bool) -> tuple[float, bool]:
        """One slow mask sends all requests with that grammar to the slow thread."""
        grammar = _grammar(next(iter(drafts)))
        if grammar in self._slow_grammars and not on_slow_thread:
            return PATIENCE, True
        seconds, was_slow = _fill_some(drafts)
        if was_slow:
            self._slow_grammars.add(grammar)
        elif on_slow_thread:
            self._slow_grammars.discard(grammar)
        return seconds, was_slow

    def _collect(self) -> None:
        """The time of slow masks is spent beside the steps, and counts against the client."""
        for request_id, request in list(self._requests.items()):
            if request.task and request.task.done():
                seconds, was_slow = request.task.result()
                request.task = None
                if was_slow:
                    request.slow_seconds += seconds
                    self._scheduler.queue.shares.charge_to(request.sequence, seconds)
                else:
                    request.slow_seconds = 0.0
            if not request.task and not request.slow_seconds:
                del self._requests[request_id]


def _grammar(sequence: Sequence) -> object:
    return sequence.guide.grammar if sequence.guide else None


def _fill(sequence: Sequence, draft: list[int]) -> None:
    assert sequence.guide
    try:
        sequence.masks = sequence.guide.masks(sequence.tokens, draft)
    except BaseException as error:
        sequence.fault = error
        sequence.masks = [b""]  # what it samples next is thrown away


def _fill_some(drafts: Drafts) -> tuple[float, bool]:
    """As many as a step would wait for. The choice with the shortest answer goes first."""
    began = latest = time.thread_time()
    for sequence in sorted(drafts, key=lambda sequence: len(sequence.tokens)):
        if not sequence.finish_reason:
            _fill(sequence, drafts[sequence])
        before, latest = latest, time.thread_time()
        if latest - began > PATIENCE:
            return latest - began, latest - before > PATIENCE
    return latest - began, False
