"""From a chat request to the engine's request."""

from typing import Any

from chairlift.chat.request import ChatRequest
from chairlift.errors import RequestError
from chairlift.inputs.processor import InputProcessor
from chairlift.messages import GenerationRequest
from chairlift.request import altered

_THINKING_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048}


class ChatPrompt:
    def __init__(self, inputs: InputProcessor, chat: ChatRequest) -> None:
        if not chat.messages:
            raise RequestError("the conversation has no content", param="messages")
        self._inputs, self._chat, self._params = inputs, chat, chat.params
        tools = chat.tools if chat.calling.tools else ()
        self._variables: dict[str, Any] = {"tools": tools or None, **chat.variables}
        if effort := chat.effort:
            template = inputs.model.template_for(chat.params.lora)
            told = template.variables_for(effort, self._variables)
            self._variables = told | self._variables
            if self._params.thinking_token_budget is None and effort not in told.values():
                budget = _THINKING_TOKENS.get(effort)
                self._params = altered(self._params, thinking_token_budget=budget)

    def tokens(self) -> list[int]:
        """Those of `request`, whether or not they fit the context."""
        chat = self._chat
        if self._params.truncate_prompt_tokens:
            return self.request().tokens
        return self._inputs.tokenize(
            chat.messages, self._variables, chat.calling, self._params.lora
        )

    def request(self) -> GenerationRequest:
        chat = self._chat
        return self._inputs.request(chat.messages, self._params, self._variables, chat.calling)
