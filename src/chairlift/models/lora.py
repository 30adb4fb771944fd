"""Reads a LoRA adapter in PEFT's format, and fits it to a graph."""

import hashlib
import logging
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat

from chairlift.checkpoint.folder import read_json
from chairlift.checkpoint.hub import HUB_ID, Repository
from chairlift.checkpoint.inventory import TOWERS
from chairlift.checkpoint.safetensors import tensors_in
from chairlift.checkpoint.tensor import FLOATS, Tensor
from chairlift.errors import ModelError, brief
from chairlift.graph.adapter import Adapter, Term
from chairlift.graph.graph import Graph
from chairlift.graph.ops import DeltaRule, Linear, Op
from chairlift.models.family import explaining_config

MAX_RANK = 512

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"(?:base_model\.model\.)?(?P<path>.+)\.lora_(?P<half>[AB])\.weight")
_DECODER = re.compile(r"^((model|language_model)\.)*")
_TOWER = re.compile(rf"\b({TOWERS})\.")
# Each of these makes an adapter something other than a term of low rank.
_REFUSED = (
    *("use_dora", "modules_to_save", "lora_bias", "fan_in_fan_out", "target_parameters"),
    *("trainable_token_indices", "layer_replication", "alora_invocation_tokens", "use_qalora"),
    *("arrow_config", "use_bdlora"),
)

log = logging.getLogger("chairlift")


class _Settings(BaseModel):
    model_config = ConfigDict(defer_build=True)

    peft_type: Literal["LORA"]
    bias: Literal["none"] = "none"
    # PEFT's other initialisations change the base model's weights as well.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    alpha_pattern: Annotated[dict[re.Pattern[str], FiniteFloat], Field(max_length=4096)] | None = (
        None
    )

    def scale(self, path: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        matching = (a for key, a in patterns if re.fullmatch(rf"(.*\.)?({key.pattern})", path))
        return next(matching, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)


def load_adapter(name: str, source: str, graph: Graph) -> tuple[Adapter, Path]:
    """The adapter and its folder. `source` is a folder or a hub id."""
    try:
        folder = _folder(source)
        terms = _terms(_settings(folder / _CONFIG), tensors_in(folder / _WEIGHTS), graph)
        digest = hashlib.sha256()
        for op in (op for op in graph.each(Linear) if op in terms):
            down, up = terms[op].down.read(), terms[op].read_up()
            if not (np.isfinite(down).all() and np.isfinite(up).all()):
                raise ModelError(
                    f"it has values that are not finite, for {op.origin and op.origin.module}"
                )
            digest.update(repr((op.origin, down.shape)).encode() + down.tobytes() + up.tobytes())
    except ModelError as error:
        raise ModelError(f"the adapter {brief(name)} cannot be used: {error}") from None
    return Adapter(name, digest.digest(), terms), folder


def _folder(source: str) -> Path:
    if (folder := Path(source).expanduser()).is_dir():
        return folder
    if "/" not in source or not re.fullmatch(HUB_ID, source):
        raise ModelError(f"there is no folder {brief(source)}, and it is not a hub id")
    repository = Repository(source, None)
    if not repository.download(_CONFIG):
        raise ModelError(f"{source} has no {_CONFIG} on the hub")
    if not (weights := repository.download(_WEIGHTS, optional=True)):
        raise ModelError(f"{source} has no {_WEIGHTS} on the hub")
    for name in ("chat_template.jinja", "tokenizer_config.json"):
        if (weights.parent / name).exists():
            continue
        if (listed := repository.has(name)) is None:
            log.warning("the hub does not say whether %s also has a %s", source, name)
        elif listed:
            repository.download(name)
    return weights.parent


def _settings(path: Path) -> _Settings:
    given = read_json(path)
    if key := next(filter(given.get, _REFUSED), None):
        raise ModelError(f"it sets {key}, which chairlift does not implement")
    with explaining_config(_CONFIG):
        return _Settings.model_validate(given)


def _terms(settings: _Settings, tensors: dict[str, Tensor], graph: Graph) -> dict[Op, Term]:
    """The tensors say what is tuned, and at which rank, whatever the config does."""
    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if _TOWER.search(name):
            continue
        if not (parsed := _TENSOR.fullmatch(name)) or tensor.dtype not in FLOATS:
            raise ModelError(f"its tensor {brief(name)} is not a lora_A or lora_B of floats")
        halves[parsed["path"]][parsed["half"]] = tensor
    modules = defaultdict(list)
    for op in graph.each(Linear):
        if op.origin:
            modules[op.origin.module].append((op, op.origin))
    reordered = any(op.tiled and op.key_heads < op.beta.width for op in graph.each(DeltaRule))

    terms: dict[Op, Term] = {}
    for path, pair in halves.items():
        if not (parts := modules.get(_DECODER.sub("", path))):
            raise ModelError(
                f"it tunes {brief(path)}, which is none of the model's dense projections"
            )
        if reordered and ".linear_attn." in path:
            raise ModelError(f"it tunes {path}, whose heads a GGUF file has in another order")
        if len(pair) < 2:
            raise ModelError(f"it has only lora_{min(pair)} for {path}")
        down, up = pair["A"], pair["B"]
        for op, origin in parts:
            rank = down.shape[0] if down.shape else 0
            if (down.shape, up.shape) != ((rank, op.x.width), (origin.outputs, rank)):
                raise ModelError(
                    f"it has shapes {down.shape} and {up.shape} for {path}, which takes "
                    f"{op.x.width} inputs to {origin.outputs} outputs: it is another model's"
                )
            if not 0 < rank <= MAX_RANK:
                raise ModelError(f"its rank for {path} is {rank}, and the limit is {MAX_RANK}")
            terms[op] = Term(down, up, origin.rows, settings.scale(path, rank))
    if not terms:
        raise ModelError("it tunes nothing that text passes through")
    return terms
