"""The routes of Ollama's API."""

from functools import partial
from typing import Any

from chairlift.errors import RequestError, brief
from chairlift.messages import GenerationRequest
from chairlift.protocol.durations import keep_alive_seconds
from chairlift.protocol.errors import ApiError
from chairlift.protocol.models import Target
from chairlift.protocol.ollama import embeddings, models
from chairlift.protocol.ollama.reply import (
    AnswerWriter,
    ChatWriter,
    GenerateWriter,
    ollama_error,
    stamp,
)
from chairlift.protocol.ollama.request import (
    AnswerBody,
    ChatBody,
    GenerateBody,
    chat_request,
    params_of,
)
from chairlift.protocol.prompt import ChatPrompt
from chairlift.protocol.route import Context, KeepLoaded, Route
from chairlift.protocol.writer import Prepared


def prepare_chat(context: Context, given: Any) -> Prepared | KeepLoaded:
    body = ChatBody.parse(given)
    if not body.messages:
        return _only_load(context, body, ChatWriter)
    target = context.target(body, "generate")
    prompt = ChatPrompt(target.inputs, chat_request(target, body, body.messages, body.tools))
    return _prepared(context, target, body, prompt.request(), ChatWriter)


def prepare_generate(context: Context, given: Any) -> Prepared | KeepLoaded:
    body = GenerateBody.parse(given)
    if not (body.prompt or body.images):
        return _only_load(context, body, GenerateWriter)
    target = context.target(body, "generate")
    if target.inputs.model.template_for(target.adapter).sources and not body.raw:
        chat = chat_request(target, body, body.messages(), [])
        request = ChatPrompt(target.inputs, chat).request()
    elif body.system or body.images:
        param = "system" if body.system else "images"
        raise RequestError(f"{param} needs a chat template, and a raw prompt has none", param=param)
    else:
        request = target.inputs.request(body.prompt, params_of(target, body))
    return _prepared(context, target, body, request, GenerateWriter)


def _prepared(
    context: Context,
    target: Target,
    body: AnswerBody,
    request: GenerationRequest,
    kind: type[AnswerWriter],
) -> Prepared:
    writer = partial(kind, asked_for=body.model or target.name)
    return Prepared.of(context, target, [request], writer, stream=body.stream)


def _only_load(context: Context, body: AnswerBody, kind: type[AnswerWriter]) -> KeepLoaded:
    reason = "unload" if keep_alive_seconds(body.keep_alive) == 0 else "load"
    reply = stamp(body.model or "") | kind.spell() | {"done": True, "done_reason": reason}
    return embeddings.keep_loaded(context, body, None, reply)


def _refuse(context: Context, given: Any) -> None:
    raise ApiError(
        404,
        f"there is no {brief('/api/' + given['rest'])} here: on the server, `chairlift pull` and "
        "`chairlift rm` manage the models, and `chairlift serve MODEL,name=NAME` names one",
    )


_route = partial(Route, error_body=ollama_error)

ROUTES = [
    _route("/api/chat", "ollama_chat", prepare_chat, ChatBody),
    _route("/api/generate", "ollama_generate", prepare_generate, GenerateBody),
    _route("/api/embed", "ollama_embed", embeddings.prepare_embed, embeddings.EmbedBody),
    _route(
        "/api/embeddings",
        "ollama_embeddings",
        embeddings.prepare_embeddings,
        embeddings.EmbeddingsBody,
    ),
    _route("/api/version", "ollama_version", models.version, method="GET"),
    _route("/api/tags", "ollama_tags", models.tags, method="GET", lists=True),
    _route("/api/ps", "ollama_ps", models.running, method="GET"),
    _route("/api/show", "ollama_show", models.show, models.ModelBody, lists=True),
    _route("/api/pull", "ollama_pull", models.pull, models.ModelBody, lists=True),
    *(_route("/api/{rest:path}", None, _refuse, method=method) for method in ("POST", "DELETE")),
]
