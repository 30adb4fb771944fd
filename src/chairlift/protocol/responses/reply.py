"""A response, whole or as events."""

import json
import secrets
import time
from collections.abc import Mapping
from itertools import count

from chairlift.chat.events import Call, Reasoning, Text
from chairlift.protocol.blocks import Block, BlocksWriter
from chairlift.protocol.encoding import Encoded, joined_json
from chairlift.protocol.errors import ApiError
from chairlift.protocol.history import item_id
from chairlift.protocol.responses.built_in import BUILT_IN, call_item
from chairlift.protocol.responses.tools import Origin
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import Object
from chairlift.protocol.sealed import seal
from chairlift.protocol.toolbox import custom_input
from chairlift.protocol.writer import Prepared, ToJson

# For each type of item: the prefix of its id, the name of its deltas, and the field that they fill.
_KINDS = {
    "message": ("msg", "output_text", "text"),
    "reasoning": ("rs", "reasoning_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesWriter(BlocksWriter):
    def __init__(
        self,
        prepared: Prepared,
        context: Context,
        echoed: Mapping[str, Encoded],  # the request's fields that a response repeats
        items_to_store: Encoded | None,
        origins: Mapping[str, Origin],
        include_reasoning: bool,
        seals: bool,
    ) -> None:
        super().__init__(prepared, context, include_reasoning)
        self._history, self._items_to_store = context.history, items_to_store
        self._origins, self._seals = origins, seals
        self._numbers = count()
        self._id = f"resp_{secrets.token_hex(16)}"
        self._response: Object = {
            **echoed,
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + (len(self._items_to_store.text) if self._items_to_store else 0)

    def _first_chunks(self) -> list[Object]:
        return [_event(name, response=self._response) for name in ("created", "in_progress")]

    def _last_chunks(self) -> list[Object]:
        response = self._whole()
        return [_event(response["status"], response=response)]

    def _frame(self, chunk: Object, to_json: ToJson = joined_json) -> str:
        return super()._frame(chunk | {"sequence_number": next(self._numbers)}, to_json)

    def ping(self) -> str:
        """Codex does not take a comment for a sign of life."""
        return self._frame(_event("in_progress", response=self._brief_response()))

    def failure(self, error: ApiError) -> str:
        # The SDK's list of codes is closed.
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._frame(_event("failed", response=self._brief_response() | failed))

    def _brief_response(self) -> Object:
        return self._response | {"tools": [], "instructions": None, "text": {}, "metadata": {}}

    def _opened(self, index: int, block: Block) -> list[Object]:
        item: Object = self._item(index, block) | {"status": "in_progress"}
        if isinstance(block, Call):
            if item["type"] in _KINDS:
                item[_KINDS[item["type"]][2]] = ""
            return [_event("output_item.added", output_index=index, item=item)]
        item.pop("encrypted_content", None)
        part = item["content"][0] | {"text": ""}
        return [
            _event("output_item.added", output_index=index, item=item | {"content": []}),
            _event("content_part.added", **_place(index, item), part=part),
        ]

    def _grown(self, index: int, piece: Block) -> list[Object]:
        return _filling(index, self._item(index, piece), "delta")

    def _closed(self, index: int, block: Block) -> list[Object]:
        item = self._item(index, block)
        parts = item.get("content", ())
        return [
            *_filling(index, item, "done"),
            *(_event("content_part.done", **_place(index, item), part=part) for part in parts),
            _event("output_item.done", output_index=index, item=item),
        ]

    def _whole(self) -> Object:
        output, usage = [self._item(*each) for each in enumerate(self._blocks)], self.usage
        response = self._response | {
            "status": "incomplete" if self._cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if self._cut else None,
            "output": output,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }
        if self._items_to_store:
            self._history.save(response, self._items_to_store)
        return response

    @property
    def _cut(self) -> bool:
        return self._finished is not None and self._finished.reason == "length"

    def _item(self, index: int, block: Block) -> Object:
        item: Object
        match block:
            case Text(text):
                part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
                item = {"type": "message", "role": "assistant", "content": [part]}
            case Reasoning(text):
                part = {"type": "reasoning_text", "text": text}
                item = {"type": "reasoning", "summary": [], "content": [part]}
                if self._seals:  # some clients send back nothing else
                    item["encrypted_content"] = seal(text)
            case Call():
                item = self._call(block)
        cut = self._cut and index == len(self._blocks) - 1 and not isinstance(block, Call)
        prefix = _KINDS[item["type"]][0] if item["type"] in _KINDS else "tc"
        identity = item_id(prefix, self._id, index)
        return item | {"id": identity, "status": "incomplete" if cut else "completed"}

    def _call(self, call: Call) -> Object:
        kind, name, namespace = self._origins[call.name]
        item = {"call_id": f"call_{call.id}"}
        if kind in BUILT_IN:
            return item | call_item(kind, json.loads(call.arguments))
        item |= {"name": name, "namespace": namespace} if namespace else {"name": name}
        if kind == "custom":
            return item | {"type": "custom_tool_call", "input": custom_input(call.arguments)}
        return item | {"type": "function_call", "arguments": call.arguments}


def _event(name: str, **fields: object) -> Object:
    return {"type": f"response.{name}", **fields}


def _place(index: int, item: Object) -> Object:
    place = {"item_id": item["id"], "output_index": index}
    return place | {"content_index": 0} if "content" in item else place


def _filling(index: int, item: Object, stage: str) -> list[Object]:
    """The event that brings an item's text: a piece of it, or all. A built-in tool has none."""
    if item["type"] not in _KINDS:
        return []
    _, name, field = _KINDS[item["type"]]
    holder = item["content"][0] if "content" in item else item
    fields = {"delta" if stage == "delta" else field: holder[field]}
    fields |= {"logprobs": []} if "logprobs" in holder else {}
    return [_event(f"{name}.{stage}", **_place(index, item), **fields)]
