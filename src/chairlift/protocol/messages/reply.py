"""A message, whole or as events."""

import json
import secrets

from chairlift.chat.events import Call, Reasoning, Text
from chairlift.messages import Usage
from chairlift.protocol.blocks import Block, BlocksWriter
from chairlift.protocol.errors import ApiError
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import Object
from chairlift.protocol.sealed import seal
from chairlift.protocol.writer import Prepared

_ERROR_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_EMPTY: dict[type, Object] = {
    Text: {"text": ""},
    Reasoning: {"thinking": "", "signature": ""},
    Call: {"input": {}},
}


def anthropic_error(error: ApiError) -> Object:
    kind = _ERROR_TYPES.get(error.status, error.kind)
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessagesWriter(BlocksWriter):
    def __init__(self, prepared: Prepared, context: Context, omits_thinking: bool) -> None:
        super().__init__(prepared, context, include_reasoning=True)
        self._omits_thinking = omits_thinking
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": self.name,
        }

    def _first_chunks(self) -> list[Object]:
        usage = _usage(Usage(prompt=len(self.requests[0].tokens)))
        rest: Object = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | rest}]

    def _last_chunks(self) -> list[Object]:
        last = {"type": "message_delta", "delta": self._stop(), "usage": _usage(self.usage)}
        return [last, {"type": "message_stop"}]

    def ping(self) -> str:
        return self._frame({"type": "ping"})

    def failure(self, error: ApiError) -> str:
        return self._frame(anthropic_error(error))

    def _opened(self, index: int, block: Block) -> list[Object]:
        empty = self._content(block) | _EMPTY[type(block)]
        return [{"type": "content_block_start", "index": index, "content_block": empty}]

    def _grown(self, index: int, piece: Block) -> list[Object]:
        match piece:
            case Text(text):
                return [_delta(index, "text", text=text)]
            case Reasoning(text):
                return [] if self._omits_thinking else [_delta(index, "thinking", thinking=text)]
            case Call():
                return [_delta(index, "input_json", partial_json=piece.arguments)]

    def _closed(self, index: int, block: Block) -> list[Object]:
        stop = {"type": "content_block_stop", "index": index}
        if isinstance(block, Reasoning):
            return [_delta(index, "signature", signature=self._content(block)["signature"]), stop]
        return [stop]

    def _whole(self) -> Object:
        content = list(map(self._content, self._blocks))
        return self._head | {"content": content, **self._stop(), "usage": _usage(self.usage)}

    def _content(self, block: Block) -> Object:
        match block:
            case Text(text):
                return {"type": "text", "text": text}
            case Call(identity, name, arguments):
                call = {"id": f"toolu_{identity}", "name": name, "input": json.loads(arguments)}
                return {"type": "tool_use", **call}
            case Reasoning(text):
                shown, hidden = ("", seal(text)) if self._omits_thinking else (text, "")
                return {"type": "thinking", "thinking": shown, "signature": hidden}

    def _stop(self) -> Object:
        assert self._finished
        reason, stop = self._finished
        if reason == "length":
            asked = self.usage.output == self.requests[0].params.max_tokens
            reason = "max_tokens" if asked else "model_context_window_exceeded"
        elif reason == "tool_calls":
            reason, stop = "tool_use", None
        else:
            reason = "stop_sequence" if stop else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop}


def _delta(index: int, kind: str, **fields: str) -> Object:
    delta = {"type": f"{kind}_delta", **fields}
    return {"type": "content_block_delta", "index": index, "delta": delta}


def _usage(usage: Usage) -> Object:
    """The three counts of input add up to the prompt. Clients compact early if they overlap."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output,
    }
