"""Files that look like those of a supported model, and would not give its results."""

import re

from chairlift.checkpoint.gguf import GgufHeader
from chairlift.errors import ModelError
from chairlift.models.gguf.metadata import Keys

# llama.cpp's converter drops these without a trace, so only the model's name can tell.
_LEFT_OUT = {
    "labse|distiluse|clip vit|stella (en|mrl|.*1792d)|conan embedding|xiaobu embedding v2": (
        "the dense layer after its pooling"
    ),
    "colbert|splade": "the layer that makes its vectors",
    r"gte qwen": "that it attends both ways",
}


def refuse_incomplete_embedder(header: GgufHeader) -> None:
    general, keys = Keys(header.metadata, "general"), Keys(header.metadata, "tokenizer.ggml")
    names = [general.get(key, str, "") for key in ("name", "basename")]
    names += [tensor.path.stem for tensor in list(header.tensors.values())[:1]]
    name = re.sub(r"[\W_]+", " ", " ".join(names).lower())
    missing = [part for pattern, part in _LEFT_OUT.items() if re.search(rf"\b({pattern})", name)]
    if "qwen3 embedding" in name:  # its first files were made before the converter knew of this
        index = keys.get("eos_token_id", int, 0)
        ends = keys.array("tokens", str)[index : index + 1] == ["<|endoftext|>"]
        if not (ends and keys.get("add_eos_token", bool, False)):
            missing.append("that each text ends in <|endoftext|>")
    if missing:
        raise ModelError(
            f"the converter has left out {missing[0]}, without which this embedder's vectors are "
            "wrong: use the model's own folder"
        )


def refuse_ollamas_own(header: GgufHeader) -> None:
    """Ollama converts some models itself, with other names, and with the vision tower inside."""
    metadata = header.metadata
    architecture = metadata.get("general.architecture")
    if (
        architecture == "gptoss"
        or (architecture == "gemma3" and "gemma3.attention.layer_norm_rms_epsilon" not in metadata)
        or ("token_embd.weight" in header.tensors and any(map(_is_tower, header.tensors)))
    ):
        raise ModelError(
            "it is in Ollama's own layout, which is not llama.cpp's: use a GGUF file of the same "
            "model from Hugging Face, as owner/name:Q4_K_M"
        )


def _is_tower(tensor: str) -> bool:
    return tensor.startswith(("v.", "a.", "mm.", "mtp."))
