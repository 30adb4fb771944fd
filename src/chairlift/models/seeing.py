"""Finds a checkpoint's vision tower. A model whose tower cannot run still reads text."""

import re
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path

from chairlift.checkpoint.folder import read_json
from chairlift.checkpoint.inventory import Inventory
from chairlift.checkpoint.tensor import Tensor
from chairlift.errors import ModelError, brief
from chairlift.graph.builder import Builder
from chairlift.models.family import explaining_config
from chairlift.models.towers.vision import TOWERS, Files, Settings, Vision
from chairlift.text.tokenizer import Tokenizer

# Where a tower and its projector lie varies with the release of transformers that saved them.
_ROOT = re.compile(
    r"(model\.)?(vision_tower|vision_model|vision_embedder|visual|connector|embed_vision"
    r"|multi_modal_projector)\.(vision_model\.|multimodal_embedder\.)?"
)
_FAMILIES = ("idefics3", "qwen3_vl", "gemma3", "gemma4")

Found = tuple[Vision | None, str]  # the tower, or why a model that has one cannot use it


def vision_in_folder(
    folder: Path, file: Callable[[str], Path], config: Settings, tensors: Mapping[str, Tensor]
) -> Found:
    own = {name[root.end() :]: t for name, t in tensors.items() if (root := _ROOT.match(name))}
    if not own or not config.get("vision_config"):
        return None, ""
    try:
        require_tower(config.get("model_type"))
        processor = read_json(file("processor_config.json"), optional=True)
        settings = processor.get("image_processor") or read_json(
            file("preprocessor_config.json"), optional=True
        )
        return build_vision(config, settings, own, folder), ""
    except ModelError as error:
        return None, str(error)


def require_tower(model_type: object) -> None:
    for name in _FAMILIES:  # only now, so that a model with no tower starts without them
        import_module(f"chairlift.models.towers.{name}")
    if model_type not in TOWERS:
        raise ModelError(f"chairlift does not run the vision tower of {brief(model_type)}")


def build_vision(
    config: Settings, processor: Settings, tensors: dict[str, Tensor], path: Path
) -> Vision:
    require_tower(config["model_type"])
    inventory = Inventory(tensors, path, quantised=path.is_file())
    with explaining_config():
        files = Files(config, processor, config["text_config"]["hidden_size"])
        vision = TOWERS[config["model_type"]](Builder(inventory, "", 1e-6), files)
    inventory.refuse_leftovers()
    return vision


def lacking_token(vision: Vision, tokenizer: Tokenizer) -> str:
    """Why a prompt could not say where a picture lies, if it could not."""
    for token in map(str.strip, (vision.tiling.before, vision.tiling.after)):
        if token not in tokenizer.added:
            return f"the model's tokenizer has no {token}"
    return ""
