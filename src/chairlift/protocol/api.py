"""The APIs of one engine."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from chairlift.chat.prompt import ChatPrompt
from chairlift.engine.intake import Intake
from chairlift.errors import ChairliftError, OptionError, RequestError, brief
from chairlift.protocol import chat
from chairlift.protocol.caller import Caller, Target
from chairlift.protocol.completions import CompletionExchange
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Exchange
from chairlift.protocol.messages import request as messages
from chairlift.protocol.messages.reply import MessagesExchange
from chairlift.protocol.responses.reply import ResponsesExchange
from chairlift.protocol.responses.request import ResponsesBody
from chairlift.protocol.responses.store import History, LocalStore, Store
from chairlift.protocol.schemas import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Object,
    TokenizeBody,
)

log = logging.getLogger("chairlift")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"

MAX_DETOKENIZED = 2**18  # ids, unless the context is longer. Decoding holds the GIL

B = TypeVar("B", bound=Body)


@contextmanager
def _refusing() -> Iterator[None]:
    """A library's own objection to one request must not stop a whole batch job."""
    try:
        yield
    except ChairliftError:
        raise
    except Exception as error:
        log.warning("a request was refused after an unforeseen %s", type(error).__name__)
        raise RequestError(f"the request cannot be used: {brief(repr(error))}") from error


class Api:
    """It answers to each of `names`, and calls itself by the first. Adapters' names come last.

    Methods that take a body can take a while: keep them off an event loop.
    """

    def __init__(
        self, intake: Intake, names: Sequence[str] = (), store: Store | None = None
    ) -> None:
        self.names = list(names) or [intake.model.name]
        for name in intake.adapters.keys() & self.names:
            raise OptionError(f"{name} names both the model and an adapter")
        self._targets = dict.fromkeys(self.names, Target(intake, self.names[0]))
        self._targets |= {name: Target(intake, name, name) for name in intake.adapters}
        self.names += intake.adapters
        self._store = store or LocalStore()
        self._created = int(time.time())

    def resolve(self, name: str | None) -> Target:
        """The one place that knows what a request's `model` means."""
        if not (target := self._targets.get(name or self.names[0])):
            message = f"the model {brief(name)} is not served here: use {self.names[0]}"
            raise ApiError(404, message, param="model", code="model_not_found")
        return target

    @_refusing()
    def open(self, url: Any, body: Any, caller: Caller | None = None) -> Exchange:
        """With no `caller` it is a row of a batch, which takes only the APIs made of choices."""
        if url == CHAT:
            return chat.ChatExchange(*self._parse(ChatBody, body))
        if url == COMPLETIONS:
            return CompletionExchange(*self._parse(CompletionBody, body), caller or Caller())
        if url == RESPONSES and caller:
            history = History(self._store, caller.name)
            return ResponsesExchange(*self._parse(ResponsesBody, body), history)
        if url == MESSAGES and caller:
            return MessagesExchange(*self._parse(messages.MessagesBody, body))
        raise ApiError(
            404, f"the url must be {CHAT} or {COMPLETIONS}, not {brief(url)}", param="url"
        )

    def model(self, name: str) -> Object:
        intake, _, adapter = self.resolve(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "chairlift",
            "root": adapter or intake.model.name,
            "parent": self.names[0] if adapter else None,
            "max_model_len": intake.max_model_len,
        }

    @_refusing()
    def tokenize(self, given: Any) -> Object:
        target, body = self._parse(TokenizeBody, given)
        if body.messages is not None:
            request = chat.chat_request(target, ChatBody.parse(given))
            tokens = ChatPrompt(target.intake, request).tokens()
        elif body.prompt is not None:
            tokens = target.intake.encode(body.prompt, body.add_special_tokens)
        else:
            raise RequestError("either prompt or messages is needed", param="prompt")
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": target.intake.max_model_len,
        }

    @_refusing()
    def count_tokens(self, given: Any) -> Object:
        target, body = self._parse(messages.CountBody, given)
        prompt = ChatPrompt(target.intake, messages.chat_request(target, body))
        return {"input_tokens": len(prompt.tokens())}

    def detokenize(self, given: Any) -> Object:
        (intake, _, _), body = self._parse(DetokenizeBody, given)
        if len(body.tokens) > (most := max(intake.max_model_len, MAX_DETOKENIZED)):
            raise RequestError(f"tokens has over {most:,} items", param="tokens")
        return {"prompt": intake.detokenize(body.tokens)}

    def tokenizer_info(self) -> Object:
        template = self.resolve(None).intake.model.template
        return {**template.special_tokens, "chat_template": template.sources.get("default")}

    def _parse(self, schema: type[B], given: Any) -> tuple[Target, B]:
        body = schema.parse(given)
        return self.resolve(body.model), body
