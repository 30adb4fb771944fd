"""Prepares rows in a worker process, so that none can hang a job or take all its memory."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from threading import Lock
from typing import Any

from chairlift.batch.tasks import Answer, Task
from chairlift.errors import WorkerError
from chairlift.workers.pool import OverLimit, WorkerPool

_ROWS_AT_ONCE = 16  # for a short text, the trip to the worker costs as much as the work

Prepare = Callable[[Any], Any]


class RowPreparation:
    """What it gives for a row is what `prepare` gave, or else the row's failed `Answer`."""

    def __init__(self) -> None:
        self._pool = WorkerPool[Prepare](__name__)
        self._turn = Lock()  # so that one worker is enough

    def start(self, prepare: Prepare) -> None:
        self._pool.start(prepare)

    def of_tasks(self, tasks: Iterable[Task]) -> Iterator[tuple[Task, Any]]:
        for is_large, run in groupby(tasks, lambda task: task.is_large):
            while some := list(islice(run, 1 if is_large else _ROWS_AT_ONCE)):
                yield from zip(some, self._of_several([each.request for each in some]), strict=True)

    def of_one(self, request: Any) -> Any:
        return self._of_several([request])[0]

    def close(self) -> None:
        self._pool.close()

    def _of_several(self, requests: list[Any]) -> list[Any]:
        try:
            with self._turn:
                return self._pool.run(_in_a_worker, requests)
        except (OverLimit, WorkerError) as error:
            if len(requests) == 1:
                return [Answer.failed(error)]
        return list(map(self.of_one, requests))  # to find the row that is at fault, if one is


def _in_a_worker(prepare: Prepare, requests: list[Any]) -> list[Any]:
    def prepared(request: Any) -> Any:
        try:
            return prepare(request)
        except Exception as error:  # whatever it is, the other rows go on
            return Answer.failed(error)

    return list(map(prepared, requests))
