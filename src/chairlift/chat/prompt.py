"""From a chat request to the engine's job."""

from typing import Any

from chairlift.chat.request import ChatRequest
from chairlift.errors import RequestError
from chairlift.inputs.processor import InputProcessor
from chairlift.messages import GenerationRequest
from chairlift.request import altered

_THINKING_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048}


class ChatPrompt:
    def __init__(self, inputs: InputProcessor, request: ChatRequest) -> None:
        if not request.messages:
            raise RequestError("the conversation has no content", param="messages")
        self._inputs, self._request, self._params = inputs, request, request.params
        tools = request.tools if request.calling.tools else ()
        self._variables: dict[str, Any] = {"tools": tools or None, **request.variables}
        if effort := request.effort:
            template = inputs.model.template_for(request.params.lora)
            told = template.variables_for(effort, self._variables)
            self._variables = told | self._variables
            if self._params.thinking_token_budget is None and effort not in told.values():
                budget = _THINKING_TOKENS.get(effort)
                self._params = altered(self._params, thinking_token_budget=budget)

    def tokens(self) -> list[int]:
        """Those of `job`, whether or not they fit the context."""
        request = self._request
        if self._params.truncate_prompt_tokens:
            return self.job().tokens
        return self._inputs.tokenize(
            request.messages, self._variables, request.calling, self._params.lora
        )

    def job(self) -> GenerationRequest:
        request = self._request
        return self._inputs.request(
            request.messages, self._params, self._variables, request.calling
        )
