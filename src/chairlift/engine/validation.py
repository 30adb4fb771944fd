"""Holds the end of a reply back until it is known to meet its schemas.

A grammar may allow a little more than its schema does. Validation can be slow, so it has a thread
of its own, and no other request waits for it.
"""

from dataclasses import dataclass, field

from chairlift.engine.job import Job, Mailbox, Update
from chairlift.errors import RequestError
from chairlift.request import Choice, Delta, Result
from chairlift.text.tokenizer import Tokenizer


@dataclass
class Validation:
    job: Job
    mailbox: Mailbox
    tokenizer: Tokenizer
    held: list[Delta] = field(default_factory=list)
    _waiting: set[int] = field(default_factory=set)  # the choices that have a delta held

    def holds(self, delta: Delta) -> bool:
        """A client may act on a call, or on a finish reason, as soon as it has it."""
        if delta.tool_calls or delta.finish_reason:
            self._waiting.add(delta.choice)
        if waits := delta.choice in self._waiting:
            self.held.append(delta)
        return waits

    def finish(self, result: Result) -> None:
        job = self.job
        try:
            flaw = next(filter(None, map(self._flaw_in, result.choices)), None)
        except Exception as error:  # the request is owed its result, whatever happens
            flaw = f"the answer could not be validated: {type(error).__name__}"
        if flaw:
            job.failure = RequestError(flaw, code="invalid_answer")
            result.error, self.held = flaw, []
            for choice in result.choices:
                choice.finish_reason, choice.tool_calls = "error", []
        updates = [Update(job, delta, None) for delta in self.held]
        self.mailbox([*updates, Update(job, None, result)])

    def _flaw_in(self, choice: Choice) -> str | None:
        params, answer = self.job.params, choice.text
        if params.include_stop_str_in_output and not params.skip_special_tokens:
            ending = self.tokenizer.special_ids.intersection(choice.token_ids[-1:])
            answer = answer.removesuffix(self.tokenizer.decode([*ending]))
        return self.job.form.flaw_in(choice, answer, params.json_schema)
