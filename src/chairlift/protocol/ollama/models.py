"""The routes that tell of models, and /api/pull. None of them loads one."""

import hashlib
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar

from pydantic import Field

from chairlift.checkpoint.names import plain_name
from chairlift.inputs.description import ModelOutline
from chairlift.protocol.errors import ApiError
from chairlift.protocol.route import Context, Pull
from chairlift.protocol.schemas import Body, Neutral, Object, example

VERSION = "0.24.0"  # of Ollama, since clients choose features by it
PULLED = {"status": "success"}

_NEVER = timedelta(days=36500)
_CAPABILITIES = {"generate": ["completion"], "embed": ["embedding"], "rerank": ["rerank"]}


class ModelBody(Body):
    model_config = example({})
    not_honoured: ClassVar[Neutral] = {}

    name: str | None = Field(None, description="the older name of `model`")
    stream: bool = True


def version(context: Context, given: Any) -> Object:
    return {"version": VERSION}


def tags(context: Context, given: Any) -> Object:
    entries = []
    for name in context.models.names:
        outline = context.models.find(name)[0].outline
        entries.append(_entry(name, outline) | _about(outline) | {"size": outline.bytes})
    return {"models": entries}


def running(context: Context, given: Any) -> Object:
    listings = {listing.name: listing for listing in context.models.listings}
    entries = []
    for name, size, seconds_left in context.running:
        if listing := listings.get(name):  # or else its files have been removed
            left = timedelta(seconds=min(seconds_left, _NEVER.total_seconds()))
            state = {
                "size": size,
                "size_vram": 0,
                "expires_at": (datetime.now(UTC) + left).isoformat(),
                "context_length": context.models.context_of(listing),
            }
            entries.append(_entry(name, listing.outline) | state)
    return {"models": entries}


def show(context: Context, given: Any) -> Object:
    body = ModelBody.parse(given)
    listing, _ = context.models.find(body.model or body.name)
    outline, length = listing.outline, context.models.context_of(listing)
    return {
        "details": _details(outline),
        "model_info": {
            "general.architecture": outline.family,
            "general.basename": listing.name.rpartition("/")[2],
            "general.parameter_count": outline.parameters,
            f"{outline.family}.context_length": length,
            f"{outline.family}.embedding_length": outline.width,
            f"{outline.family}.vocab_size": outline.vocabulary,
        },
        "template": outline.chat_template or "",
        "parameters": f"num_ctx {length}",
        "modelfile": f"FROM {outline.root}\n",
        **_about(outline),
    }


def pull(context: Context, given: Any) -> Object | Pull:
    body = ModelBody.parse(given)
    name = body.model or body.name
    try:
        context.models.find(name)
    except ApiError:
        if not name:
            raise
        return Pull(plain_name(name), body.stream)
    return PULLED


def _entry(name: str, outline: ModelOutline) -> Object:
    """Its digest changes with the files, and is no checksum of them."""
    digest = hashlib.sha256(repr((name, outline.bytes, outline.modified)).encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "details": _details(outline)}


def _about(outline: ModelOutline) -> Object:
    capabilities = [*_CAPABILITIES[outline.task]]
    if outline.chat_template:
        capabilities.append("tools")
    if outline.thinks:
        capabilities.append("thinking")
    if outline.sees:
        capabilities.append("vision")
    modified = datetime.fromtimestamp(outline.modified, UTC)
    return {"modified_at": modified.isoformat(), "capabilities": capabilities}


def _details(outline: ModelOutline) -> Object:
    return {
        "parent_model": "",
        "format": outline.format,
        "family": outline.family,
        "families": [outline.family],
        "parameter_size": outline.parameter_size,
        "quantization_level": outline.precision,
    }
