"""A family of models: the config that it reads, and the function that builds its graph."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from chairlift.checkpoint.inventory import Inventory
from chairlift.errors import ModelError, brief
from chairlift.graph.builder import Builder
from chairlift.graph.graph import Graph
from chairlift.graph.ops import Attention, Logits, Lookup, Op
from chairlift.models.config import Config
from chairlift.models.head import Head, classifies
from chairlift.models.similar import suggestion

Build = TypeVar("Build", bound=Callable[[Builder, Any], Op])

# Each of these changes what a model computes, so a family that does not read it must refuse it.
_MUST_BE_READ = (
    "quantization_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
    "attention_chunk_size",
    "clip_qkv",
    "num_experts",
    "num_local_experts",
    "llama_4_scaling_beta",
    "rope_interleaved",
)
_ENDINGS = (
    *("ForCausalLM", "Model", "TextModel"),
    *("ForSequenceClassification", "ForMaskedLM", "ForPreTraining"),
)
# Vision models that can wrap any decoder, each with the family to assume if text_config names none.
_AROUND_ANY_DECODER = {
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
    "idefics3": "llama",
    "smolvlm": "llama",
}


@dataclass(frozen=True)
class Family:
    architecture: str
    config: type[Config]
    build: Callable[[Builder, Any], Op]


FAMILIES: dict[str, Family] = {}


def family(model_type: str, architecture: str, config: type[Config]) -> Callable[[Build], Build]:
    def register(build: Build) -> Build:
        FAMILIES[model_type] = Family(architecture, config, build)
        return build

    return register


def build_graph(
    given: Mapping[str, Any], inventory: Inventory, head: Head | None = None, feature_parts: int = 0
) -> Graph:
    """Without a `head`, a decoder generates and an encoder takes the mean."""
    with explaining_config():
        found, settings = _identify(given)
        if classifies(given.get("architectures")):
            head = head or Head(task="rerank")
            if (labels := _labels(given)) != 1:
                raise ModelError(f"a reranker has one label, and this classifier has {labels}")
        if head and "lm_head.weight" not in inventory:
            settings = {**settings, "tie_word_embeddings": True}
        config = found.config.model_validate(settings)
        for key in _MUST_BE_READ:
            places = (given, settings, config.rope_parameters or {}, config.rope_scaling or {})
            read = key in found.config.model_fields or key in found.config.ROPE_EXTRAS
            if not read and any(place.get(key) for place in places):
                raise ModelError(
                    f"config.json sets {key}, which chairlift does not implement. "
                    + suggestion(given)
                )
        builder = Builder(
            inventory, inventory.decoder_prefix, config.rms_norm_eps, feature_parts=feature_parts
        )
        output = found.build(builder, config)
        if head or not isinstance(output, Logits):
            output = (head or Head(task="embed")).build(builder, output)
        graph = Graph(output, config.max_position_embeddings)
        sizes = (len(op.table) for op in graph.each(Lookup) if op.by == "position")
        graph.context = min([graph.context, *sizes])
        if not graph.each(Attention):
            raise ModelError("config.json has no attention layer, and chairlift needs one")
        causal = any(op.causal for op in graph.each(Attention))
        if causal and any(place.get("is_causal") is False for place in (given, settings)):
            raise ModelError("config.json turns is_causal off, which chairlift does not implement")
    inventory.refuse_leftovers()
    return graph


@contextmanager
def explaining_config(file: str = "config.json") -> Iterator[None]:
    """Whatever is raised while a config is read becomes an error that names the key."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"])) or "text_config"
        if fault["type"] == "missing":
            raise ModelError(f"{file} has no {key}") from None
        expected = fault["msg"].removeprefix("Input ")
        raise ModelError(f"{key} in {file} {expected}, not {brief(fault['input'])}") from None
    except KeyError as error:
        raise ModelError(f"{file} has no {error.args[0]}") from None
    except (TypeError, ValueError, IndexError, AttributeError, ArithmeticError) as error:
        raise ModelError(f"{file} has a value that makes no sense: {error}") from None


def _labels(config: Mapping[str, Any]) -> int:
    return len(config.get("id2label") or ()) or config.get("num_labels", 2)


def _identify(config: Mapping[str, Any]) -> tuple[Family, Mapping[str, Any]]:
    """The family and its settings. A model that also sees images keeps those in text_config."""
    kind, names = config.get("model_type", ""), config.get("architectures") or []
    if found := FAMILIES.get(f"{kind}_text"):
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") else {}
        return found, config["text_config"] | tied
    if kind in _AROUND_ANY_DECODER:
        text = {"model_type": _AROUND_ANY_DECODER[kind], **config["text_config"]}
        tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings", True) else {}
        return _identify(text | tied | {"architectures": None})
    if found := FAMILIES.get(kind):
        kin = [each.architecture for each in FAMILIES.values() if each.config is found.config]
        stems = [name.removesuffix("ForCausalLM").removesuffix("Model") for name in kin]
        spellings = {(stem + end).lower() for stem in stems for end in _ENDINGS}  # LFM2 is Lfm2
        if not names or spellings & {name.lower() for name in names}:
            return found, config
    name = names[0] if found else f"{kind} ({', '.join(names)})"
    raise ModelError(f"the architecture {brief(name)} is not supported. {suggestion(config)}")
