"""Makes grammars' masks on other threads, so that a slow one delays only its own request."""

import time
from collections import defaultdict
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from chairlift.scheduling.masks import Drafts, Masks, fill
from chairlift.scheduling.sequence import Sequence

_PATIENCE = 0.01  # seconds that a step waits. Most masks take a hundredth of this
_HOGGING = 0.1  # seconds of slow masks in a row, after which a request's slots are for others
_THREADS = 4


@dataclass(slots=True)
class _Request:
    """Its choices share one task at a time, so that it holds one thread however many they are."""

    sequence: Sequence  # any of them
    task: "Future[tuple[float, bool]] | None" = None
    slow: float = 0.0  # seconds that its latest masks took, if those were slow


class Masker(Masks):
    """Requests that are known to be slow share one thread, and no step waits for them."""

    def __init__(self) -> None:
        self._quick = ThreadPoolExecutor(_THREADS, "chairlift-masks")
        self._slow = ThreadPoolExecutor(1, "chairlift-slow-masks")
        self._requests: dict[int, _Request] = {}  # those that have a task, or are slow
        self._suspects: set[object] = set()  # grammars whose latest mask was slow
        self._bills: list[tuple[Sequence, float]] = []

    def make(self, drafts: Drafts, idle: bool = False) -> None:
        self._collect()
        wanted: dict[int, dict[Sequence, list[int]]] = defaultdict(dict)
        for sequence, draft in drafts.items():
            if _grammar(sequence) and (draft or sequence.late):
                wanted[sequence.request_id][sequence] = draft
            elif draft or sequence.late:
                fill(sequence, draft)
        if awaited := [task for own in wanted.values() if (task := self._submit(own))]:
            wait(awaited, _PATIENCE)
        elif idle and all(sequence.late for sequence in drafts):
            tasks = [request.task for request in self._requests.values() if request.task]
            wait(tasks, _PATIENCE, FIRST_COMPLETED)

    def hogs(self, sequence: Sequence) -> bool:
        request = self._requests.get(sequence.request_id)
        return request is not None and request.slow > _HOGGING

    def bills(self) -> list[tuple[Sequence, float]]:
        bills, self._bills = self._bills, []
        return bills

    def forget(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        if self._suspects:
            self._suspects &= {_grammar(request.sequence) for request in self._requests.values()}

    def close(self) -> None:
        for pool in (self._quick, self._slow):
            pool.shutdown(cancel_futures=True)

    def _submit(self, drafts: Drafts) -> "Future[tuple[float, bool]] | None":
        """The task, if it is worth waiting for. Guesses are not worth a slow mask."""
        first = next(iter(drafts))
        request = self._requests.setdefault(first.request_id, _Request(first))
        if request.task or (request.slow and drafts[first]):
            return None
        for sequence in drafts:
            sequence.masked = 0
        request.sequence = first
        lane = self._slow if request.slow else self._quick
        request.task = lane.submit(self._fill, drafts, patient=bool(request.slow))
        return None if request.slow else request.task

    def _fill(self, drafts: Drafts, patient: bool) -> tuple[float, bool]:
        """One slow mask sends all requests with that grammar to the slow thread."""
        grammar = _grammar(next(iter(drafts)))
        if grammar in self._suspects and not patient:
            return _PATIENCE, True
        seconds, slow = _fill_some(drafts)
        if slow:
            self._suspects.add(grammar)
        elif patient:
            self._suspects.discard(grammar)
        return seconds, slow

    def _collect(self) -> None:
        for key, request in list(self._requests.items()):
            if request.task and request.task.done():
                seconds, slow = request.task.result()
                request.task, request.slow = None, (request.slow + seconds) * slow
                if slow:
                    self._bills.append((request.sequence, seconds))
            if not request.task and not request.slow:
                del self._requests[key]


def _grammar(sequence: Sequence) -> object:
    return sequence.guide.grammar if sequence.guide else None


def _fill_some(drafts: Drafts) -> tuple[float, bool]:
    """What a step would wait for, longest waiting first. Gives the seconds, and if one was slow."""
    began = latest = time.thread_time()
    for sequence in sorted(drafts, key=lambda sequence: sequence.sampled_at or 0.0):
        if not sequence.finish_reason:
            fill(sequence, drafts[sequence])
        before, latest = latest, time.thread_time()
        if latest - began > _PATIENCE:
            return latest - began, latest - before > _PATIENCE
    return latest - began, False
