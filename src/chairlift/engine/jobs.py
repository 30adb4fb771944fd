"""The jobs that an engine holds, from their start to their one result."""

from collections import defaultdict
from threading import Thread

from chairlift.engine.job import Job, Mailbox, Update
from chairlift.engine.loading import Loaded
from chairlift.engine.stepper import clock
from chairlift.engine.validation import Validation
from chairlift.errors import ChairliftError, ModelError, RequestError, log_unforeseen
from chairlift.request import Delta, Result
from chairlift.scheduling.plan import Progress


class OpenJobs:
    """Used only on the engine's thread. Updates gather until `deliver`."""

    def __init__(self, loaded: Loaded) -> None:
        self._scheduler = loaded.stepper.scheduler
        self._masker = loaded.stepper.masker
        self._tokenizer = loaded.model.tokenizer
        self._jobs: dict[int, tuple[Job, Mailbox]] = {}
        self._outbox: dict[Mailbox, list[Update]] = defaultdict(list)
        self._validations: dict[Job, Validation] = {}
        self._validators: list[Thread] = []  # to start once the earlier updates are out

    def register(self, jobs: list[Job], mailbox: Mailbox, arrived_at: float) -> None:
        for job in jobs:
            job.arrived_at = arrived_at
            self._jobs[job.id] = job, mailbox
            if job.form.promises(job.params):
                self._validations[job] = Validation(job, mailbox, self._tokenizer)

    def start(self, job: Job) -> None:
        try:
            first, *others = job.start(self._tokenizer)
        except Exception as error:
            job.writers.clear()  # the scheduler has none of them
            return self.abort([job], _unforeseen(error))
        self._scheduler.add(first)
        for sequence in others:
            self._scheduler.add(sequence, parent=first)

    def absorb(self, progress: Progress, now: float, vector: object = None) -> None:
        sequence = progress.sequence
        if sequence.request_id not in self._jobs:
            return  # another of its choices has failed in this step
        job, mailbox = self._jobs[sequence.request_id]
        if sequence.fault:
            return self.abort([job], _unforeseen(sequence.fault))
        if sequence.finish_reason == "error":
            if cause := sequence.guide and sequence.guide.failure:
                return self.abort([job], RequestError(f"the model gave no usable token: {cause}"))
            return self.abort([job], ModelError("the model's logits are not finite"))
        job.vector = vector
        try:
            delta = job.absorb(progress, now)
        except Exception as error:
            return self.abort([job], _unforeseen(error))
        if delta.finish_reason:
            self._scheduler.abort(sequence, delta.finish_reason)  # after a stop string
        validation = self._validations.get(job)
        due = job.streaming and not (validation and validation.holds(delta))
        if delta.finish_reason and job.finished:
            self._finish(job, delta if due else None, validation)
            self._start_successor(job)
        elif due and (delta.token_ids or delta.finish_reason):
            self._outbox[mailbox].append(Update(job, delta, None))

    def abort(self, jobs: list[Job], failure: ChairliftError | None) -> None:
        """All of them end before any successor starts, since that may be one of them."""
        for job in jobs:
            if job.id in self._jobs:
                job.failure = failure
                for sequence in job.writers:
                    self._scheduler.abort(sequence, "error" if failure else "abort")
                self._finish(job, None)
        for job in jobs:
            self._start_successor(job)

    def fail_all(self, failure: ChairliftError | None) -> None:
        """Leaves the scheduler alone, since it may be what failed."""
        for job, _ in list(self._jobs.values()):
            job.failure = failure
            self._finish(job, None)

    def deliver(self) -> None:
        while self._outbox:
            mailbox, updates = self._outbox.popitem()
            mailbox(updates)
        while self._validators:
            self._validators.pop().start()

    def _finish(self, job: Job, delta: Delta | None, validation: Validation | None = None) -> None:
        _, mailbox = self._jobs.pop(job.id)
        self._validations.pop(job, None)
        result = _result(job)
        if validation and not job.failure:
            self._validators.append(Thread(target=validation.finish, args=[result], daemon=True))
        else:
            self._outbox[mailbox].append(Update(job, delta, result))
        job.writers.clear()
        self._masker.forget(job.id)

    def _start_successor(self, job: Job) -> None:
        successor, job.successor = job.successor, None
        if successor and successor.id in self._jobs:
            self.start(successor)


def _result(job: Job) -> Result:
    try:
        return job.result(clock())
    except Exception as error:
        job.failure = job.failure or _unforeseen(error)
        return Result(index=job.index, error=str(job.failure))


def _unforeseen(error: Exception) -> ChairliftError:
    """A bug that one request runs into ends only that one."""
    return ChairliftError(f"the answer could not be written: an unforeseen {log_unforeseen(error)}")
