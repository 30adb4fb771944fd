"""The routes under /v1/responses/ID. A key sees only its own responses."""

from typing import Literal

from pydantic import BaseModel, Field

from chairlift.errors import RequestError, brief
from chairlift.protocol.history import item_id
from chairlift.protocol.route import Context
from chairlift.protocol.schemas import Object, validated


class _Retrieval(BaseModel):
    stream: bool = False


class _Page(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def retrieve_response(context: Context, query: Object) -> Object:
    if validated(_Retrieval, query).stream:
        raise RequestError("a stored response cannot be streamed again", param="stream")
    return context.history.response(query["response_id"])


def delete_response(context: Context, query: Object) -> Object:
    context.history.delete(response_id := query["response_id"])
    return {"id": response_id, "object": "response", "deleted": True}


def list_input_items(context: Context, query: Object) -> Object:
    page, response_id = validated(_Page, query), query["response_id"]
    items = _with_ids(list(map(_in_full, context.history.input(response_id))), response_id)
    if page.order == "desc":
        items.reverse()
    if page.after is not None:
        ids = [item["id"] for item in items]
        if page.after not in ids:
            raise RequestError(f"{brief(page.after)} is no item of this response", param="after")
        items = items[ids.index(page.after) + 1 :]
    data = items[: page.limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(items) > len(data),
    }


def _in_full(item: Object) -> Object:
    """A listed item has the fields that a request may leave out."""
    item = item | {"type": item.get("type") or "message"}
    item["status"] = item.get("status") or "completed"
    match item:
        case {"type": "message", "role": "assistant", "content": str(text)}:
            item["content"] = [{"type": "output_text", "text": text, "annotations": []}]
        case {"type": "message", "content": str(text)}:
            item["content"] = [{"type": "input_text", "text": text}]
    return item


def _with_ids(items: list[Object], response_id: str) -> list[Object]:
    """No two are the same, or a client that pages by them could go round for ever."""
    taken = set()
    for index, item in enumerate(items):
        if not isinstance(item.get("id"), str) or item["id"] in taken:
            item["id"] = item_id("input", response_id, index)
        taken.add(item["id"])
    return items
