"""Everything that a checkpoint says, short of reading its matrices."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import chairlift.models.families  # noqa: F401  (they register themselves)
from chairlift.chat.template import ChatTemplate
from chairlift.checkpoint.folder import FolderSource, read_json, read_text
from chairlift.checkpoint.fp8 import is_fp8, widened
from chairlift.checkpoint.gguf import GgufHeader
from chairlift.checkpoint.gguf_source import GgufSource, locate, projector_of
from chairlift.checkpoint.inventory import Inventory, Placeholders
from chairlift.checkpoint.safetensors import list_tensors
from chairlift.errors import ModelError, RequestError
from chairlift.graph.graph import Graph
from chairlift.models.family import build_graph
from chairlift.models.generation import Rules, rules_of, sampling_defaults
from chairlift.models.gguf.config import sampling_of
from chairlift.models.gguf.graph import generates, graph_of
from chairlift.models.gguf.tokenizer import templates, vocabulary_of
from chairlift.models.head import Head
from chairlift.models.lora import load_adapter
from chairlift.models.seeing import Found, lacking_token, vision_in_folder
from chairlift.models.sentence_transformers import read_head
from chairlift.models.tokenizer_files import TokenizerFiles
from chairlift.models.towers.vision import Vision
from chairlift.models.turn_ends import turn_ends
from chairlift.request import Task
from chairlift.text.tokenizer import Tokenizer

Check = Callable[[Graph], object]
MakeTokenizer = Callable[..., Tokenizer]  # from the arguments of `Tokenizer`


@dataclass(frozen=True)
class Model:
    name: str
    config_text: str
    graph: Graph
    tokenizer: Tokenizer
    template: ChatTemplate
    eos_ids: frozenset[int]  # as the checkpoint states them. See `turn_ends`
    sampling_defaults: dict[str, Any]
    tokenizer_text: Callable[[], str]  # as it is stored, before any correction
    head: Head | None = None  # of a model that does not generate
    rules: Rules = field(default_factory=Rules)
    keeps_template: bool = False  # the user gave the template, so no adapter replaces it
    adapter_templates: Mapping[str, ChatTemplate] = field(default_factory=dict)
    vision: Vision | None = None
    why_blind: str = ""  # why a model that was made for pictures has no `vision`

    @property
    def task(self) -> Task:
        return self.head.task if self.head else "generate"

    def require(self, task: Task) -> None:
        if task != self.task:
            raise RequestError(
                f"{self.name} cannot {task}: it is a model to {self.task} with", param="model"
            )

    def blinded(self, why: str) -> "Model":
        return replace(self, vision=None, why_blind=why)

    def as_tower(self) -> "Model":
        """This model with the tower for its graph, so that the tower's weights can be cached."""
        assert self.vision
        return replace(self, graph=self.vision.tower)

    def with_adapters(self, sources: Mapping[str, str]) -> "Model":
        """`sources` has the folder or the hub id of each, by name."""
        loaded = {name: load_adapter(name, source, self.graph) for name, source in sources.items()}
        templates = {}
        for name, (_, folder) in loaded.items():
            files = TokenizerFiles(folder)
            if not self.keeps_template and (found := files.chat_templates()):
                special = {**self.template.special_tokens, **files.special_tokens()}
                templates[name] = ChatTemplate(found, special, self.template.placeholder)
        markup = {token for template in templates.values() for token in template.markup}
        return replace(
            self,
            graph=self.graph.with_adapters(adapter for adapter, _ in loaded.values()),
            tokenizer=self.tokenizer.with_markup(markup),
            adapter_templates=templates,
        )

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """The markers that end an assistant's turn, which a checkpoint may fail to state."""
        templates = (self.template, *self.adapter_templates.values())
        ends = {token for each in templates for token in turn_ends(each, self.tokenizer)}
        return frozenset(token for token in ends if token < self.graph.vocabulary)


def load_model(
    model: str | os.PathLike[str],
    chat_template: str | None = None,
    check: Check | None = None,
    revision: str | None = None,
    make_tokenizer: MakeTokenizer = Tokenizer,
) -> Model:
    """`check` sees a graph without weights before any are downloaded, and may raise."""
    source = locate(model, revision)
    if isinstance(source, GgufSource):
        return _from_gguf(source, chat_template, check, make_tokenizer)
    return _from_folder(source, chat_template, check, make_tokenizer)


def _from_gguf(
    source: GgufSource,
    chat_template: str | None,
    check: Check | None,
    make_tokenizer: MakeTokenizer,
) -> Model:
    if source.remote and (header := source.preview()):
        with _blaming(source.name):
            outline = graph_of(header, outline=True)[0]
            vocabulary_of(header.metadata)
        if check:
            check(outline)
    source.fetch_rest()
    header = source.header()
    with _blaming(source.name):
        vision, why_blind = vision_for_gguf(header)
        graph, config, head = graph_of(header, feature_parts=vision.feature_parts if vision else 0)
        vocabulary = vocabulary_of(header.metadata)
        sources = {"default": chat_template} if chat_template else templates(header.metadata)
        placeholder = vision.tiling.placeholder if vision else ""
        template = ChatTemplate(sources, vocabulary.special_tokens(), placeholder)
        corrected = vocabulary.corrected(sources.values())
        definition = (corrected or vocabulary).definition()
        tokenizer = make_tokenizer(definition, template.markup)
        if vision and (lacking := lacking_token(vision, tokenizer)):
            vision, why_blind = None, lacking
        return Model(
            source.name,
            json.dumps(config, sort_keys=True),
            graph,
            tokenizer,
            template,
            frozenset(i for i in vocabulary.stop_ids() if i < graph.vocabulary),
            sampling_defaults(source.name, sampling_of(header.metadata), graph.vocabulary),
            partial(_stored_vocabulary, source) if corrected else partial(str, definition),
            head,
            keeps_template=bool(chat_template),
            vision=vision,
            why_blind=why_blind,
        )


def vision_for_gguf(header: GgufHeader) -> Found:
    table = header.tensors.get("token_embd.weight")
    if not (projector := table and projector_of(table.path)) or not generates(header):
        return None, ""
    from chairlift.models.gguf.mmproj import vision_beside

    return vision_beside(header, projector)


def _stored_vocabulary(source: GgufSource) -> str:
    """Only a batch job's fingerprint needs the uncorrected vocabulary, so it is read late."""
    return vocabulary_of(source.header().metadata).definition()


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Rewords an error for a GGUF file, whose metadata stands for a folder's JSON files."""
    try:
        yield
    except ModelError as error:
        fault = re.sub(r"\b\w*config\.json", "the metadata", str(error))
        raise ModelError(f"{name}: {fault.replace('tokenizer.json', 'the vocabulary')}") from None


def _from_folder(
    source: FolderSource,
    chat_template: str | None,
    check: Check | None,
    make_tokenizer: MakeTokenizer,
) -> Model:
    folder = source.folder
    config = read_json(folder / "config.json")
    outline = build_graph(_unquantised(config), Placeholders(_stored_as(config)))
    if check and source.remote:
        check(outline)
    # A cached decoder starts without asking the hub whether it is an embedder after all.
    asks = source.remote or outline.pool or (folder / "modules.json").exists()
    head = read_head(source.name, config, source.file if asks else folder.joinpath)
    source.fetch_rest()
    generation = read_json(folder / "generation_config.json", optional=True)
    files = TokenizerFiles(folder, source.tokenizer_config)
    settings = files.settings()
    graph, head, (vision, why_blind) = graph_in_folder(folder, config, head, settings, source.file)
    special, definition = files.special_tokens(), read_text(folder / "tokenizer.json")
    sources = {"default": chat_template} if chat_template else files.chat_templates()
    template = ChatTemplate(sources, special, vision.tiling.placeholder if vision else "")
    tokenizer = make_tokenizer(definition, template.markup, settings, bool(head and head.lowercase))

    eos = _stated_eos_ids(tokenizer, special, generation, config)
    eos_ids = frozenset(i for i in eos if 0 <= i < graph.vocabulary)
    rules = rules_of(generation, graph.vocabulary, eos_ids)
    if vision and (lacking := lacking_token(vision, tokenizer)):
        vision, why_blind = None, lacking
    return Model(
        source.name,
        json.dumps(config, sort_keys=True),
        graph.with_sequence_bias(rules.sequence_bias),
        tokenizer,
        template,
        eos_ids,
        sampling_defaults(source.name, generation, graph.vocabulary),
        partial(str, definition),
        head,
        rules,
        keeps_template=bool(chat_template),
        vision=vision,
        why_blind=why_blind,
    )


def _stated_eos_ids(
    tokenizer: Tokenizer,
    special: Mapping[str, str],
    generation: Mapping[str, Any],
    config: Mapping[str, Any],
) -> Iterator[int]:
    named = tokenizer.token_id(special["eos_token"]) if "eos_token" in special else None
    if named is not None and named < tokenizer.stored_size:
        yield named
    for part in (generation, config, config.get("text_config") or {}):
        stated = part.get("eos_token_id")
        ids = stated if isinstance(stated, list) else [stated]
        yield from (i for i in ids if isinstance(i, int))


def graph_in_folder(
    folder: Path,
    config: dict[str, Any],
    head: Head | None,
    tokenizer_settings: Mapping[str, Any],
    file: Callable[[str], Path],
) -> tuple[Graph, Head | None, Found]:
    """The graph, the `head` as the other files complete it, and any vision tower."""
    tensors = list_tensors(folder)
    if is_fp8(config):
        tensors = widened(tensors, _stored_as(config))
    found = (None, "") if head else vision_in_folder(folder, file, config, tensors)
    parts = found[0].feature_parts if found[0] else 0
    graph = build_graph(_unquantised(config), Inventory(tensors, folder), head, parts)
    if graph.pool and not head:  # an encoder with no modules.json
        head, found = Head(task="embed"), (None, "")
    stated = tokenizer_settings.get("model_max_length")
    if head and not head.max_length and type(stated) is int:
        head = replace(head, max_length=max(stated, 0))
    if head and head.max_length:
        graph.context = min(graph.context, head.max_length)
    return graph, head, found


def _unquantised(config: dict[str, Any]) -> dict[str, Any]:
    return config | {"quantization_config": None} if is_fp8(config) else config


def _stored_as(config: dict[str, Any]) -> str:
    stated = config.get("dtype") or config.get("torch_dtype")
    return "F32" if stated in ("float32", "float16") else "BF16"
