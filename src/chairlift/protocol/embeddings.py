"""OpenAI's embeddings, and reranking as Cohere, Jina and vLLM have it."""

import secrets
from base64 import b64encode
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from chairlift.engine.vectors import Ranked, ranking_of, vectors_of
from chairlift.errors import RequestError
from chairlift.inputs.pooling import Truncation
from chairlift.messages import WINDOW
from chairlift.protocol.models import Target
from chairlift.protocol.route import Context, Route
from chairlift.protocol.schemas import Body, Neutral, Object, example, loose
from chairlift.protocol.writer import Prepared, ReplyWriter
from chairlift.request import SamplingParams

PATH = "/v1/embeddings"
RERANK_PATHS = "/v1/rerank", "/v2/rerank", "/rerank"

MAX_TEXTS = 2048
MAX_REPEATED = 2**23  # characters of a query, times the documents: what a body could have held


class _TextsBody(Body):
    not_honoured: ClassVar[Neutral] = {"padding": ("do_not_pad",), "use_activation": (True,)}

    priority: int = 0
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1, description="-1 for what fits")
    truncation_side: Literal["left", "right"] | None = None

    def scheduling(self) -> Object:
        checked = SamplingParams(priority=self.priority, cache_salt=self.cache_salt)
        return {"priority": checked.priority, "cache_salt": checked.cache_salt}

    def truncation(self, always: bool, per_text: int | None = None) -> Truncation | None:
        if (total := self.truncate_prompt_tokens) == 0:
            raise RequestError("truncate_prompt_tokens cannot be 0", param="truncate_prompt_tokens")
        if total is None and per_text is None and not always:
            return None
        keeps_end = None if self.truncation_side is None else self.truncation_side == "left"
        return Truncation(None if total == -1 else total, per_text, keeps_end)


class EmbeddingsBody(_TextsBody):
    model_config = example({"input": ["A chairlift never stops to load."]})
    not_honoured = _TextsBody.not_honoured | {
        "chat_template": (),
        "messages": (),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "normalize": (True,),
    }

    input: Annotated[Any, loose("string", "array")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    prompt_name: str | None = None
    add_special_tokens: bool = True


class RerankBody(_TextsBody):
    model_config = example({"query": "Where can I ski?", "documents": ["In Tyrol.", "At noon."]})
    not_honoured = _TextsBody.not_honoured | {
        "add_special_tokens": (True,),  # as far as the model's form of a pair has any
        "rank_fields": ([], ["text"]),
        "relevant_spans": (False,),
    }

    query: str
    documents: list[Annotated[Any, loose("string", "object")]]
    top_n: int = Field(0, ge=0)
    return_documents: bool = True
    max_tokens_per_query: int = Field(0, ge=0, description="0 for no limit")
    max_tokens_per_doc: int = Field(0, ge=0, description="0 for no limit")
    instruction: str | None = None
    chat_template_kwargs: dict[Literal["instruction"], str] = Field(default={})


def prepare_embeddings(context: Context, given: Any) -> Prepared:
    target, body = context.parse(EmbeddingsBody, given, "embed")
    check_dimensions(target, body.dimensions)
    bare = not isinstance(body.input, list) or any(type(i) is int for i in body.input[:1])
    texts = counted([body.input] if bare else body.input, "input")
    if not context.models.embeds_ids and any(isinstance(text, list) for text in texts):
        raise RequestError(
            "input has token ids, which are seldom this model's: send text (in LangChain, set "
            "check_embedding_ctx_length=False), or serve with --embed-token-ids",
            param="input",
        )
    if "" in texts:
        raise RequestError(f"text {texts.index('')}: it is empty", param="input")
    cut, framed = body.truncation(context.models.truncates), body.add_special_tokens
    requests = target.inputs.pooling.to_embed(texts, body.prompt_name, cut, framed)
    writer = partial(EmbeddingsWriter, dimensions=body.dimensions, form=body.encoding_format)
    return Prepared.of(context, target, requests, writer, **body.scheduling())


def check_dimensions(target: Target, dimensions: int | None) -> None:
    if (dimensions or 0) > (width := target.inputs.model.width):
        raise RequestError(f"dimensions is over this model's {width}", param="dimensions")


def prepare_rerank(context: Context, given: Any) -> Prepared:
    target, body = context.parse(RerankBody, given, "rerank")
    documents = counted(body.documents, "documents")
    instruction = body.chat_template_kwargs.get("instruction", body.instruction)
    if (len(body.query) + len(instruction or "")) * len(documents) > MAX_REPEATED:
        raise RequestError(
            "the query and the instruction, repeated for each document, come to over "
            f"{MAX_REPEATED:,} characters: send fewer documents at a time",
            param="documents",
        )
    texts = [each.get("text", each) if isinstance(each, dict) else each for each in documents]
    cut = body.truncation(context.models.truncates, body.max_tokens_per_doc or None)
    requests = target.inputs.pooling.to_rerank(
        body.query, texts, instruction, cut, body.max_tokens_per_query
    )
    returned = texts if body.return_documents else []
    writer = partial(RerankWriter, top_n=body.top_n or None, texts=returned)
    return Prepared.of(context, target, requests, writer, **body.scheduling())


ROUTES = [
    Route(PATH, "embeddings", prepare_embeddings, EmbeddingsBody),
    *(Route(path, "rerank", prepare_rerank, RerankBody) for path in RERANK_PATHS),
]


class VectorWriter(ReplyWriter):
    def places(self, capacity: int) -> int:
        return min(len(self.requests), WINDOW, capacity)

    def unit_vectors(self, dimensions: int | None) -> Iterator[NDArray[np.float32]]:
        """One that has length 1 already keeps its bits."""
        for vector in vectors_of(self.ended.values(), self.model.width)[:, :dimensions]:
            if self.model.head.normalises and not dimensions:
                yield vector
            else:
                yield vector / np.float32(np.linalg.norm(vector.astype(float)) or 1)

    def _with_usage(self, **fields: Any) -> Object:
        tokens = self.usage.prompt
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"model": self.name, **fields, "usage": usage}


class EmbeddingsWriter(VectorWriter):
    def __init__(
        self, prepared: Prepared, context: Context, dimensions: int | None, form: str
    ) -> None:
        super().__init__(prepared, context)
        self._dimensions, self._form = dimensions, form

    def _lazy_reply(self) -> Object:
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(self.unit_vectors(self._dimensions))
        )
        return self._with_usage(object="list", data=data)

    def _encoded(self, vector: NDArray[np.float32]) -> Any:
        if self._form == "base64":
            return b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class RerankWriter(VectorWriter):
    def __init__(
        self, prepared: Prepared, context: Context, top_n: int | None, texts: Sequence[str]
    ) -> None:
        """`texts` are the documents, if the reply is to repeat them."""
        super().__init__(prepared, context)
        self._top_n, self._texts = top_n, texts

    def _lazy_reply(self) -> Object:
        results = map(self._result, ranking_of(self.ended.values(), self._top_n, raw=False))
        return self._with_usage(id=f"rerank-{secrets.token_hex(12)}", results=results)

    def _result(self, item: Ranked) -> Object:
        result: Object = {"index": item.index, "relevance_score": item.score}
        if self._texts:
            result["document"] = {"text": self._texts[item.index]}
        return result


def counted(texts: list[Any], param: str) -> list[Any]:
    if not 0 < len(texts) <= MAX_TEXTS:
        raise RequestError(
            f"{param} must have from 1 to {MAX_TEXTS:,} texts, not {len(texts):,}", param=param
        )
    return texts
