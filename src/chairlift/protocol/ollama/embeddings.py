"""/api/embed, and the older /api/embeddings."""

from functools import partial
from typing import Annotated, Any, ClassVar

from pydantic import Field

from chairlift.files.json import to_json
from chairlift.inputs.pooling import Truncation
from chairlift.protocol.durations import keep_alive_seconds
from chairlift.protocol.embeddings import VectorWriter, check_dimensions, counted
from chairlift.protocol.ollama.reply import durations
from chairlift.protocol.route import Context, KeepLoaded
from chairlift.protocol.schemas import Body, Neutral, Object, example
from chairlift.protocol.writer import MakeWriter, Prepared
from chairlift.request import Task


class _TextsBody(Body):
    not_honoured: ClassVar[Neutral] = {}

    truncate: bool | None = Field(None, description="by default, as --truncate-embeddings says")


class EmbedBody(_TextsBody):
    model_config = example({"input": ["A chairlift never stops to load."]})

    input: str | Annotated[list[str], Field(fail_fast=True)] = ""
    dimensions: int = Field(0, ge=0, description="0 for all")


class EmbeddingsBody(_TextsBody):
    model_config = example({"prompt": "A chairlift never stops to load."})

    prompt: str = ""


def keep_loaded(context: Context, body: Body, task: Task | None, reply: Object) -> KeepLoaded:
    """What a request with no input asks for."""
    listing, _ = context.models.find(body.model, task)
    return KeepLoaded(listing.name, keep_alive_seconds(body.keep_alive), to_json(reply).encode())


def prepare_embed(context: Context, given: Any) -> Prepared | KeepLoaded:
    body = EmbedBody.parse(given)
    if not body.input:
        return keep_loaded(context, body, "embed", {"model": body.model, "embeddings": []})
    check_dimensions(context.target(body, "embed"), body.dimensions)
    writer = partial(EmbedWriter, asked_for=body.model, dimensions=body.dimensions or None)
    texts = [body.input] if isinstance(body.input, str) else counted(body.input, "input")
    return _prepared(context, body, texts, writer)


def prepare_embeddings(context: Context, given: Any) -> Prepared | KeepLoaded:
    body = EmbeddingsBody.parse(given)
    if not body.prompt:
        return keep_loaded(context, body, "embed", {"embedding": []})
    return _prepared(context, body, [body.prompt], EmbeddingsWriter)


def _prepared(context: Context, body: _TextsBody, texts: list[str], writer: MakeWriter) -> Prepared:
    target = context.target(body, "embed")
    truncates = context.models.truncates if body.truncate is None else body.truncate
    requests = target.inputs.pooling.to_embed(texts, cut=Truncation() if truncates else None)
    return Prepared.of(context, target, requests, writer)


class EmbedWriter(VectorWriter):
    def __init__(
        self, prepared: Prepared, context: Context, asked_for: str | None, dimensions: int | None
    ) -> None:
        super().__init__(prepared, context)
        self._asked_for, self._dimensions = asked_for or self.name, dimensions

    def _lazy_reply(self) -> Object:
        vectors = (vector.tolist() for vector in self.unit_vectors(self._dimensions))
        return {"model": self._asked_for, "embeddings": vectors, **durations(self)}


class EmbeddingsWriter(VectorWriter):
    def _lazy_reply(self) -> Object:
        """As the model gives it, whatever its length."""
        return {"embedding": self.ended[self.requests[0]].vector.tolist()}
