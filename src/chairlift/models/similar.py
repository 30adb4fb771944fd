"""For a model that is refused, one of about its kind and size that runs."""

from collections.abc import Mapping
from typing import Any

from chairlift.models.head import classifies

_EMBEDDER = "sentence-transformers/all-mpnet-base-v2"
_MULTILINGUAL_EMBEDDER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_GENERATORS = {  # by width
    1024: "Qwen/Qwen3-0.6B",
    2048: "Qwen/Qwen3-1.7B",
    2560: "Qwen/Qwen3-4B",
    4096: "Qwen/Qwen3-8B",
}
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_MULTILINGUAL_VOCABULARY = 100_000


def suggestion(config: Mapping[str, Any]) -> str:
    return f"A similar model that works is {_similar(config)}, and docs/models.md lists the others"


def _similar(config: Mapping[str, Any]) -> str:
    names = [str(name) for name in config.get("architectures") or ()]
    if classifies(names):
        return _RERANKER
    if names and not names[0].endswith(_GENERATING):
        multilingual = _size(config, "vocab_size") > _MULTILINGUAL_VOCABULARY
        return _MULTILINGUAL_EMBEDDER if multilingual else _EMBEDDER
    width = _size(config.get("text_config") or config, "hidden_size")
    return _GENERATORS[min(_GENERATORS, key=lambda own: abs(own - width))]


def _size(config: Mapping[str, Any], key: str) -> int:
    return value if isinstance(value := config.get(key), int) else 0
