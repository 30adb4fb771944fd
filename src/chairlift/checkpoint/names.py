"""Names as Ollama has them, and what they are on the hub."""

import re

_HUB_PREFIX = re.compile(r"(hf|huggingface)\.co/", re.I)
_USUAL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ON_THE_HUB = {
    "all-minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "embeddinggemma": "google/embeddinggemma-300m",
    "gemma3": "ggml-org/gemma-3-4b-it-GGUF:Q4_K_M",
    "llama3.2": "bartowski/Llama-3.2-3B-Instruct-GGUF:Q4_K_M",
    "nomic-embed-text": "nomic-ai/nomic-embed-text-v1.5",
    "qwen3": "Qwen/Qwen3-8B-GGUF:Q4_K_M",
}


def plain_name(name: str) -> str:
    """Ollama calls the hub's owner/name hf.co/owner/name:latest."""
    prefix = _HUB_PREFIX.match(name)
    return name[prefix.end() if prefix else 0 :].removesuffix(":latest")


def naming_advice(name: str) -> str | None:
    """For a name with no owner, such as llama3.2."""
    if "/" in name:
        return None
    example = _ON_THE_HUB.get(name.partition(":")[0].lower(), _USUAL)
    return (
        "models have their names on Hugging Face, owner/name or for GGUF owner/name:TAG, "
        f"such as {example}"
    )
