"""/tokenize and /detokenize, as vLLM and llama.cpp have them."""

from typing import Any

from chairlift.errors import RequestError
from chairlift.protocol.chat import chat_request
from chairlift.protocol.models import NotLoaded
from chairlift.protocol.prompt import ChatPrompt
from chairlift.protocol.route import Context, Route
from chairlift.protocol.schemas import ChatBody, DetokenizeBody, Object, TokenizeBody


def tokenize(context: Context, given: Any) -> Object:
    target, body = context.parse(TokenizeBody, given)
    if body.messages is not None:
        tokens = ChatPrompt(target.inputs, chat_request(target, ChatBody.parse(given))).tokens()
    elif body.prompt is not None:
        tokens = target.inputs.encode(body.prompt, body.add_special_tokens)
    else:
        raise RequestError("either prompt or messages is needed", param="prompt")
    length = target.inputs.model.max_model_len
    return {"tokens": tokens, "count": len(tokens), "max_model_len": length}


def detokenize(context: Context, given: Any) -> Object:
    target, body = context.parse(DetokenizeBody, given)
    return {"prompt": target.inputs.detokenize(body.tokens)}


def tokenizer_info(context: Context, given: Any) -> Object:
    try:
        template = context.models.resolve(given.get("model")).inputs.model.template
    except NotLoaded as model:  # any web page can send a GET, so that must load nothing
        raise RequestError(f"{model} is not loaded", param="model") from None
    return {**template.special_tokens, "chat_template": template.sources.get("default")}


ROUTES = [
    Route("/tokenizer_info", "tokenizer_info", tokenizer_info, method="GET"),
    Route("/tokenize", "tokenize", tokenize, TokenizeBody),
    Route("/detokenize", "detokenize", detokenize, DetokenizeBody),
]
