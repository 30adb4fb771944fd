"""From a chat request to the engine's job."""

from typing import Any

from chairlift.chat.request import ChatRequest
from chairlift.engine.intake import Intake
from chairlift.engine.job import Job
from chairlift.errors import RequestError
from chairlift.request import altered

_THINKING_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048}


class ChatPrompt:
    def __init__(self, intake: Intake, request: ChatRequest) -> None:
        if not request.messages:
            raise RequestError("the conversation has no content", param="messages")
        self._intake, self._request, self._params = intake, request, request.params
        tools = request.tools if request.calling.tools else ()
        self._variables: dict[str, Any] = {"tools": tools or None, **request.variables}
        if effort := request.effort:
            template = intake.model.template_for(request.params.lora)
            told = template.variables_for(effort, self._variables)
            self._variables = told | self._variables
            if self._params.thinking_token_budget is None and effort not in told.values():
                budget = _THINKING_TOKENS.get(effort)
                self._params = altered(self._params, thinking_token_budget=budget)

    def tokens(self) -> list[int]:
        """Those of `job`, whether or not they fit the context."""
        request = self._request
        if self._params.truncate_prompt_tokens:
            return self.job().prompt
        return self._intake.tokenize(
            request.messages, self._variables, request.calling, self._params.lora
        )

    def job(self) -> Job:
        request = self._request
        return self._intake.job(request.messages, self._params, self._variables, request.calling)
