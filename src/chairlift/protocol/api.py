"""The OpenAI interface of one engine."""

import logging
import time
from collections.abc import Sequence
from typing import Any, TypeVar

from chairlift.engine.intake import Intake
from chairlift.errors import ChairliftError, OptionError, RequestError, brief
from chairlift.protocol.chat import ChatExchange, conversation
from chairlift.protocol.completions import CompletionExchange
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Exchange
from chairlift.protocol.schemas import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Object,
    TokenizeBody,
)
from chairlift.text.tools.definitions import checked_tools

log = logging.getLogger("chairlift")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"

B = TypeVar("B", bound=Body)


class Api:
    """It answers to each of `names`, and calls itself by the first. Adapters' names come last."""

    def __init__(self, intake: Intake, names: Sequence[str] = ()) -> None:
        self._intake = intake
        self._model = intake.model
        self.names = list(names) or [intake.model.name]
        for name in intake.adapters.keys() & self.names:
            raise OptionError(f"{name} names both the model and an adapter")
        self.names += intake.adapters
        self._created = int(time.time())

    def open(self, url: Any, body: Any) -> Exchange:
        """Checks and tokenises, which can take a while: keep it off an event loop."""
        try:
            if url == CHAT:
                return ChatExchange(
                    self._intake, chat := self._parse(ChatBody, body), self._own_name(chat)
                )
            if url == COMPLETIONS:
                return CompletionExchange(
                    self._intake, text := self._parse(CompletionBody, body), self._own_name(text)
                )
        except ChairliftError:
            raise
        except Exception as error:  # a library's own objection must not stop a whole batch job
            log.warning("a request was refused after an unforeseen %s", type(error).__name__)
            raise RequestError(f"the request cannot be used: {brief(repr(error))}") from error
        raise ApiError(
            404, f"the url must be {CHAT} or {COMPLETIONS}, not {brief(url)}", param="url"
        )

    def model(self, name: str) -> Object:
        if name not in self.names:
            message = f"the model {brief(name)} is not served here: use {self.names[0]}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "chairlift",
            "root": name if name in self._intake.adapters else self._model.name,
            "parent": self.names[0] if name in self._intake.adapters else None,
            "max_model_len": self._intake.max_model_len,
        }

    def tokenize(self, given: Any) -> Object:
        body = self._parse(TokenizeBody, given)
        if body.messages is not None:
            template = self._model.template
            messages, variables, _ = conversation(template, body, checked_tools(body.tools or []))
            text = template.render(messages, variables)
            tokens = self._intake.encode(text, add_special_tokens=False)
        elif body.prompt is not None:
            tokens = self._intake.encode(body.prompt, body.add_special_tokens)
        else:
            raise RequestError("either prompt or messages is needed", param="prompt")
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._intake.max_model_len}

    def detokenize(self, given: Any) -> Object:
        tokens = self._parse(DetokenizeBody, given).tokens
        return {"prompt": self._model.tokenizer.decode(self._intake.checked_ids(tokens, "tokens"))}

    def tokenizer_info(self) -> Object:
        template = self._model.template
        return {**template.special_tokens, "chat_template": template.sources.get("default")}

    def _own_name(self, body: Body) -> str:
        return body.model if body.model and body.model in self._intake.adapters else self.names[0]

    def _parse(self, schema: type[B], given: Any) -> B:
        body = schema.parse(given)
        self.model(body.model or self.names[0])
        return body
