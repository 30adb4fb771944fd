"""The routes of Messages."""

from functools import partial
from typing import Any

from chairlift.errors import ContextError
from chairlift.protocol.messages.reply import MessagesWriter, anthropic_error
from chairlift.protocol.messages.request import CountBody, MessagesBody, chat_request
from chairlift.protocol.prompt import ChatPrompt
from chairlift.protocol.route import Context, Route
from chairlift.protocol.schemas import Object
from chairlift.protocol.writer import Prepared

PATH = "/v1/messages"


def prepare(context: Context, given: Any) -> Prepared:
    target, body = context.parse(MessagesBody, given, "generate")
    chat = chat_request(target, body)
    try:
        request = ChatPrompt(target.inputs, chat).request()
    except ContextError as error:  # Claude Code reads these very words
        most = target.inputs.model.max_model_len - max(chat.params.min_tokens, 1)
        error.args = (f"prompt is too long: {error.tokens} tokens > {most} maximum",)
        raise
    writer = partial(MessagesWriter, omits_thinking=body.thinking.display == "omitted")
    return Prepared.of(context, target, [request], writer, stream=body.stream)


def count_tokens(context: Context, given: Any) -> Object:
    target, body = context.parse(CountBody, given, "generate")
    return {"input_tokens": len(ChatPrompt(target.inputs, chat_request(target, body)).tokens())}


ROUTES = [
    Route(PATH, "message", prepare, MessagesBody, error_body=anthropic_error),
    Route(
        f"{PATH}/count_tokens", "count_tokens", count_tokens, CountBody, error_body=anthropic_error
    ),
]
