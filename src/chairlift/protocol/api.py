"""The APIs, over the models that answer them."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from chairlift.chat.prompt import ChatPrompt
from chairlift.errors import ChairliftError, OptionError, RequestError, brief
from chairlift.inputs.processor import InputProcessor
from chairlift.protocol import chat
from chairlift.protocol.completions import CompletionExchange
from chairlift.protocol.embeddings import (
    EmbeddingsBody,
    EmbeddingsExchange,
    RerankBody,
    RerankExchange,
)
from chairlift.protocol.errors import ApiError
from chairlift.protocol.exchange import Exchange
from chairlift.protocol.messages import request as messages
from chairlift.protocol.messages.reply import MessagesExchange
from chairlift.protocol.responses import request as responses
from chairlift.protocol.responses.reply import ResponsesExchange
from chairlift.protocol.responses.store import History, LocalStore, Store
from chairlift.protocol.schemas import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Object,
    TokenizeBody,
)
from chairlift.protocol.target import Target
from chairlift.request import Task

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EMBEDDINGS, RERANK = "/v1/embeddings", ("/v1/rerank", "/v2/rerank", "/rerank")

MAX_DETOKENIZED = 2**18  # ids, unless the context is longer. Decoding holds the GIL

B = TypeVar("B", bound=Body)


@contextmanager
def _refusing() -> Iterator[None]:
    """What nobody foresaw is not the request's fault, and must not stop a whole batch job."""
    try:
        yield
    except ChairliftError:
        raise
    except RecursionError:
        raise RequestError("the request is nested too deeply") from None
    except Exception as error:
        raise ApiError.of(error) from error


class Api:
    """A model answers to each of its names, and calls itself by the first.

    Methods that take a body can take a while: keep them off an event loop.
    """

    def __init__(
        self,
        models: Mapping[InputProcessor, Sequence[str]],
        store: Store | None = None,
        embeds_ids: bool = False,
    ) -> None:
        self._targets: dict[str, Target] = {}
        self.own_names: dict[InputProcessor, str] = {}
        for inputs, given in models.items():
            names = [*dict.fromkeys(given or [inputs.model.name])]
            for name in inputs.model.adapters.keys() & names:
                raise OptionError(f"{name} names both the model and an adapter")
            targets = dict.fromkeys(names, Target(inputs, names[0]))
            targets |= {name: Target(inputs, name, name) for name in inputs.model.adapters}
            for name in targets.keys() & self._targets.keys():
                raise OptionError(f"{name} names two models: add ,name=NAME after one of them")
            self._targets |= targets
            self.own_names[inputs] = names[0]
        self.names = list(self._targets)
        self._store, self._embeds_ids = store or LocalStore(), embeds_ids
        self._created = int(time.time())

    def resolve(self, name: str | None, task: Task | None = None) -> Target:
        """The one place that knows what a request's `model` means.

        With neither a name nor a task it is the model of completions, where tokens will be sent.
        """
        name = name or (self._able_to(task or "generate") or self.names)[0]
        if not (target := self._targets.get(name)):
            message = f"the model {brief(name)} is not served here: {self._remedy(task)}"
            raise ApiError(404, message, param="model", code="model_not_found")
        if task not in (None, target.inputs.model.task):
            raise RequestError(f"{target.name} cannot {task}: {self._remedy(task)}", param="model")
        return target

    @_refusing()
    def open(self, url: Any, body: Any, key: str | None = None) -> Exchange:
        """`key` names the caller's. With none it is a batch row, which cannot use agents' APIs."""
        if url == CHAT:
            return chat.ChatExchange(*self._parse(ChatBody, body, "generate"))
        if url == COMPLETIONS:
            return CompletionExchange(*self._parse(CompletionBody, body, "generate"))
        if url == EMBEDDINGS:
            return EmbeddingsExchange(*self._parse(EmbeddingsBody, body, "embed"), self._embeds_ids)
        if url in RERANK:
            return RerankExchange(*self._parse(RerankBody, body, "rerank"))
        if url == RESPONSES and key is not None:
            parsed = self._parse(responses.ResponsesBody, body, "generate")
            return ResponsesExchange(*parsed, self.history(key))
        if url == MESSAGES and key is not None:
            return MessagesExchange(*self._parse(messages.MessagesBody, body, "generate"))
        known = f"{CHAT}, {COMPLETIONS}, {EMBEDDINGS} or {RERANK[0]}"
        raise ApiError(404, f"the url must be {known}, not {brief(url)}", param="url")

    def history(self, key: str) -> History:
        """The stored responses of one key, which no other can reach."""
        return History(self._store, key)

    def model(self, name: str) -> Object:
        inputs, _, adapter = self.resolve(name)
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "chairlift",
            "root": adapter or inputs.model.root,
            "parent": self.own_names[inputs] if adapter else None,
            "max_model_len": inputs.model.max_model_len,
            "task": inputs.model.task,
        }

    @_refusing()
    def tokenize(self, given: Any) -> Object:
        target, body = self._parse(TokenizeBody, given)
        if body.messages is not None:
            request = chat.chat_request(target, ChatBody.parse(given))
            tokens = ChatPrompt(target.inputs, request).tokens()
        elif body.prompt is not None:
            tokens = target.inputs.encode(body.prompt, body.add_special_tokens)
        else:
            raise RequestError("either prompt or messages is needed", param="prompt")
        return {
            "tokens": tokens,
            "count": len(tokens),
            "max_model_len": target.inputs.model.max_model_len,
        }

    @_refusing()
    def count_tokens(self, given: Any) -> Object:
        target, body = self._parse(messages.CountBody, given, "generate")
        prompt = ChatPrompt(target.inputs, messages.chat_request(target, body))
        return {"input_tokens": len(prompt.tokens())}

    @_refusing()
    def count_input_tokens(self, given: Any, key: str) -> Object:
        target, body = self._parse(responses.ResponsesBody, given, "generate")
        request, _ = responses.chat_request(target, body, self.history(key))
        tokens = ChatPrompt(target.inputs, request).tokens()
        return {"object": "response.input_tokens", "input_tokens": len(tokens)}

    @_refusing()
    def detokenize(self, given: Any) -> Object:
        (inputs, _, _), body = self._parse(DetokenizeBody, given)
        if len(body.tokens) > (most := max(inputs.model.max_model_len, MAX_DETOKENIZED)):
            raise RequestError(f"tokens has over {most:,} items", param="tokens")
        return {"prompt": inputs.detokenize(body.tokens)}

    def tokenizer_info(self) -> Object:
        template = self.resolve(None).inputs.model.template
        return {**template.special_tokens, "chat_template": template.sources.get("default")}

    def _able_to(self, task: Task | None) -> list[str]:
        return [own for inputs, own in self.own_names.items() if task in (None, inputs.model.task)]

    def _remedy(self, task: Task | None) -> str:
        able = self._able_to(task)
        return f"use {' or '.join(able)}" if able else f"no model here can {task}"

    def _parse(self, schema: type[B], given: Any, task: Task | None = None) -> tuple[Target, B]:
        body = schema.parse(given)
        return self.resolve(body.model, task), body
