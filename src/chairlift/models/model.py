"""Everything that a checkpoint says, short of reading its matrices."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import chairlift.models.families  # noqa: F401  (they register themselves)
from chairlift.checkpoint.folder import Source, read_json, read_text
from chairlift.checkpoint.gguf_source import GgufSource, locate
from chairlift.checkpoint.inventory import Inventory, Placeholders
from chairlift.checkpoint.safetensors import list_tensors
from chairlift.errors import ModelError, RequestError
from chairlift.graph.graph import Graph
from chairlift.models.family import build_graph
from chairlift.models.generation import sampling_defaults
from chairlift.models.gguf.config import sampling_of
from chairlift.models.gguf.graph import graph_of
from chairlift.models.gguf.tokenizer import templates, vocabulary_of
from chairlift.models.head import Head, Task
from chairlift.models.sentence_transformers import read_head
from chairlift.text.chat import ChatTemplate
from chairlift.text.tokenizer import Tokenizer

Check = Callable[[Graph], object]


@dataclass(frozen=True)
class Model:
    name: str
    config_text: str
    graph: Graph
    tokenizer: Tokenizer
    template: ChatTemplate
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    head: Head | None = None  # of a model that does not generate

    @property
    def task(self) -> Task:
        return self.head.task if self.head else "generate"

    def require(self, task: Task) -> None:
        if task != self.task:
            raise RequestError(
                f"{self.name} cannot {task}: it is a model to {self.task} with", param="model"
            )


def load_model(
    model: str | os.PathLike[str],
    chat_template: str | None = None,
    check: Check | None = None,
    revision: str | None = None,
) -> Model:
    """`check` sees a graph without weights before any are downloaded, and may raise."""
    source = locate(model, revision)
    if isinstance(source, GgufSource):
        return _from_gguf(source, chat_template, check)
    return _from_folder(source, chat_template, check)


def _from_gguf(source: GgufSource, chat_template: str | None, check: Check | None) -> Model:
    if source.remote and (header := source.preview()):
        with _blaming(source.name):
            outline = graph_of(header, outline=True)[0]
            vocabulary_of(header.metadata)
        if check:
            check(outline)
    source.fetch_rest()
    header = source.header()
    with _blaming(source.name):
        graph, config, head = graph_of(header)
        vocabulary = vocabulary_of(header.metadata)
        sources = {"default": chat_template} if chat_template else templates(header.metadata)
        template = ChatTemplate(sources, vocabulary.special_tokens())
        return Model(
            source.name,
            json.dumps(config, sort_keys=True),
            graph,
            Tokenizer(vocabulary.definition(), template.markup),
            template,
            frozenset(i for i in vocabulary.stop_ids() if i < graph.vocabulary),
            sampling_defaults(source.name, sampling_of(header.metadata), graph.vocabulary),
            head,
        )


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """What a folder has in its JSON files, a GGUF file has in its metadata."""
    try:
        yield
    except ModelError as error:
        fault = re.sub(r"\b\w*config\.json", "the metadata", str(error))
        raise ModelError(f"{name}: {fault.replace('tokenizer.json', 'the vocabulary')}") from None


def _from_folder(source: Source, chat_template: str | None, check: Check | None) -> Model:
    folder = source.folder
    config = read_json(folder / "config.json")
    outline = build_graph(config, Placeholders(_stored_as(config)))
    if check and source.remote:
        check(outline)
    # A cached decoder starts without asking the hub whether it is an embedder after all.
    asks = source.remote or outline.pool or (folder / "modules.json").exists()
    head = read_head(source.name, config, source.file if asks else folder.joinpath)
    if outline.pool and not head:
        head = Head(task="embed")
    source.fetch_rest()
    generation = read_json(folder / "generation_config.json", optional=True)
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if head and not head.max_length and type(stated := settings.get("model_max_length")) is int:
        head = replace(head, max_length=max(stated, 0))
    graph = build_graph(config, Inventory(list_tensors(folder), folder), head)
    special = _special_tokens(read_json(folder / "special_tokens_map.json", optional=True))
    special |= _special_tokens(settings)
    sources = {"default": chat_template} if chat_template else _templates(folder, settings)
    template = ChatTemplate(sources, special)
    tokenizer = Tokenizer(read_text(folder / "tokenizer.json"), template.markup, settings)

    eos = [tokenizer.token_id(special["eos_token"])] if "eos_token" in special else []
    for part in (generation, config, config.get("text_config") or {}):
        eos += ids if isinstance(ids := part.get("eos_token_id"), list) else [ids]
    eos_ids = frozenset(i for i in eos if isinstance(i, int) and 0 <= i < graph.vocabulary)
    return Model(
        source.name,
        json.dumps(config, sort_keys=True),
        graph,
        tokenizer,
        template,
        eos_ids,
        sampling_defaults(source.name, generation, graph.vocabulary),
        head,
    )


def _stored_as(config: dict[str, Any]) -> str:
    stated = config.get("dtype") or config.get("torch_dtype")
    return "F32" if stated in ("float32", "float16") else "BF16"


def _special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: v.get("content") if isinstance(v, dict) else v for key, v in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _templates(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        others = (folder / "additional_chat_templates").glob("*.jinja")
        named = {path.stem: read_text(path) for path in others}
        return named | {"default": read_text(folder / "chat_template.jinja")}
    found = settings.get("chat_template")
    found = found or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(found, str):
        return {"default": found}
    try:
        return {entry["name"]: entry["template"] for entry in found or []}
    except (KeyError, TypeError):
        raise ModelError("chat_template must be text, or a list of names and templates") from None
