"""Builds a file's graph with the family that a folder of the same model would use."""

from chairlift.checkpoint.gguf import GgufHeader
from chairlift.checkpoint.inventory import Inventory
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Pooling
from chairlift.models.family import build_graph
from chairlift.models.gguf.config import architecture_of, config_of
from chairlift.models.gguf.hyperparameters import Hyperparameters, Settings
from chairlift.models.gguf.metadata import Keys
from chairlift.models.gguf.refusals import refuse_incomplete_embedder, refuse_ollamas_own
from chairlift.models.gguf.tensors import tensors_of
from chairlift.models.gguf.tokenizer import templates
from chairlift.models.head import Head

_POOLINGS: dict[int, Pooling] = {1: "mean", 2: "first", 3: "last"}
_RANK = 4


def graph_of(
    header: GgufHeader, outline: bool = False, feature_parts: int = 0
) -> tuple[Graph, Settings, Head | None]:
    """With the config and any head behind it. An `outline` reads nothing past the header."""
    refuse_ollamas_own(header)
    stated = Hyperparameters(header, architecture_of(header.metadata), outline)
    if (head := _head_of(stated, header)) and head.task == "embed":
        refuse_incomplete_embedder(header)
    config, path = config_of(stated), header.tensors["token_embd.weight"].path
    inventory = Inventory(tensors_of(stated), path, quantised=True)
    built = config | _for_pictures(header, stated.architecture, config) if feature_parts else config
    return build_graph(built, inventory, head, feature_parts), config, head


def generates(header: GgufHeader) -> bool:
    return not _head_of(Hyperparameters(header, architecture_of(header.metadata), True), header)


def _for_pictures(header: GgufHeader, architecture: str, config: Settings) -> Settings:
    """What changes nothing for text, and so is no part of the config that names a batch job."""
    if architecture == "gemma4" and not config.get("hidden_size_per_layer_input"):
        return {"use_bidirectional_attention": "vision"}  # a file has no key for it
    keys = Keys(header.metadata, architecture)
    if "rope.dimension_sections" not in keys:
        return {}
    sections = keys.array("rope.dimension_sections", int, 4)[:3]
    return {"rope_parameters": config["rope_parameters"] | {"mrope_section": sections}}


def _head_of(h: Hyperparameters, header: GgufHeader) -> Head | None:
    """A file does not say whether its vectors are normalised. llama.cpp's server does so."""
    if not 0 <= (kind := h.get("pooling_type", int, 0)) <= _RANK:
        raise h.refusal("pooling_type", f"from 0 to {_RANK}")
    if kind == _RANK or "cls.output.weight" in h.tensors:
        if h.encodes:
            return Head(task="rerank")
        h.tensor("cls.output.weight", 2)
        template = templates(header.metadata).get("rerank")
        return Head(task="rerank", answers=(0, 1), pair_template=template)
    if kind or h.encodes:
        return Head(task="embed", pooling=_POOLINGS.get(kind), normalises=True)
    return None
