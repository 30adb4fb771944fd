"""The routes of Responses."""

from functools import partial
from typing import Any, NoReturn

from chairlift.protocol.encoding import Encoded
from chairlift.protocol.errors import ApiError
from chairlift.protocol.prompt import ChatPrompt
from chairlift.protocol.responses import stored
from chairlift.protocol.responses.reply import ResponsesWriter
from chairlift.protocol.responses.request import ResponsesBody, chat_request
from chairlift.protocol.route import Context, Route
from chairlift.protocol.schemas import Object
from chairlift.protocol.writer import Prepared

PATH = "/v1/responses"

_STORED = PATH + "/{response_id}"
_ECHOED = {
    *("instructions", "metadata", "parallel_tool_calls", "previous_response_id", "reasoning"),
    *("store", "temperature", "text", "tool_choice", "tools", "top_p"),
}


def prepare(context: Context, given: Any) -> Prepared:
    target, body = context.parse(ResponsesBody, given, "generate")
    chat, conversation = chat_request(target, body, context.history)
    request = ChatPrompt(target.inputs, chat).request()
    echoed = body.model_dump(include=_ECHOED) | {"max_output_tokens": body.max_tokens}
    writer = partial(
        ResponsesWriter,
        echoed={name: Encoded.of(value) for name, value in echoed.items()},
        items_to_store=Encoded.of(conversation.items) if body.store else None,
        origins=conversation.toolbox.origins,
        include_reasoning=body.include_reasoning,
        seals="reasoning.encrypted_content" in body.include,
    )
    return Prepared.of(context, target, [request], writer, stream=body.stream)


def count_input_tokens(context: Context, given: Any) -> Object:
    target, body = context.parse(ResponsesBody, given, "generate")
    chat, _ = chat_request(target, body, context.history)
    tokens = ChatPrompt(target.inputs, chat).tokens()
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


def compact(context: Context, given: Any) -> NoReturn:
    raise ApiError(404, "compaction is not supported: have the model write a summary")


ROUTES = [
    Route(PATH, "response", prepare, ResponsesBody),
    Route(f"{PATH}/input_tokens", "count_input_tokens", count_input_tokens, ResponsesBody),
    Route(f"{PATH}/compact", None, compact),
    Route(_STORED, "retrieve_response", stored.retrieve_response, method="GET"),
    Route(_STORED, "delete_response", stored.delete_response, method="DELETE"),
    Route(f"{_STORED}/input_items", "list_input_items", stored.list_input_items, method="GET"),
]
