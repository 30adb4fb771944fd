"""Holds the end of a reply back until it is known to meet its schemas.

A grammar may allow a little more than its schema does. Validation can be slow, so it has a thread
of its own, and no other request waits for it.
"""

from chairlift.errors import RequestError
from chairlift.messages import EngineOutput, GenerationRequest, OnOutput
from chairlift.request import Choice
from chairlift.text.tokenizer import Tokenizer


class Validation:
    def __init__(self, request: GenerationRequest, tokenizer: Tokenizer) -> None:
        self._request, self._tokenizer = request, tokenizer
        self._held: list[EngineOutput] = []
        self._waiting: set[int] = set()  # the choices that have a delta held

    def holds(self, output: EngineOutput) -> bool:
        """A client may act on a call, or on a finish reason, as soon as it has it."""
        assert output.delta
        if output.delta.tool_calls or output.delta.finish_reason:
            self._waiting.add(output.delta.choice)
        if waits := output.delta.choice in self._waiting:
            self._held.append(output)
        return waits

    def finish(self, last: EngineOutput, on_output: OnOutput) -> None:
        assert last.result
        try:
            flaw = next(filter(None, map(self._flaw_in, last.result.choices)), None)
        except BaseException as error:  # the request is owed its last output, whatever happens
            flaw = f"the answer could not be validated: {type(error).__name__}"
        if not flaw:
            return on_output([*self._held, last])
        last.result.error = flaw
        for choice in last.result.choices:
            choice.finish_reason, choice.tool_calls = "error", []
        on_output([last._replace(error=RequestError(flaw, code="invalid_answer"))])

    def _flaw_in(self, choice: Choice) -> str | None:
        params, answer = self._request.params, choice.text
        if params.include_stop_str_in_output and not params.skip_special_tokens:
            ending = self._tokenizer.special_ids.intersection(choice.token_ids[-1:])
            answer = answer.removesuffix(self._tokenizer.decode([*ending]))
        return self._request.form.flaw_in(choice, answer, params.json_schema)
