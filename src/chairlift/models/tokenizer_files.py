"""What a model's or an adapter's folder says of its tokenizer, besides tokenizer.json."""

from pathlib import Path
from typing import Any

from chairlift.checkpoint.folder import read_json, read_text
from chairlift.errors import ModelError


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    """tokenizer_config.json. Before it listed the added tokens, two more files did."""
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    if "added_tokens_decoder" in settings:
        return settings
    settings |= read_json(folder / "special_tokens_map.json", optional=True)
    return settings | {"added_tokens": read_json(folder / "added_tokens.json", optional=True)}


def special_tokens(folder: Path) -> dict[str, str]:
    """As a chat template names them."""
    found = {}
    for file in ("special_tokens_map.json", "tokenizer_config.json"):
        for key, value in read_json(folder / file, optional=True).items():
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                found[key] = text
    return found


def chat_templates(folder: Path) -> dict[str, str]:
    if (folder / "chat_template.jinja").exists():
        others = (folder / "additional_chat_templates").glob("*.jinja")
        named = {path.stem: read_text(path) for path in others}
        return named | {"default": read_text(folder / "chat_template.jinja")}
    found = read_json(folder / "tokenizer_config.json", optional=True).get("chat_template")
    found = found or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(found, str):
        return {"default": found}
    try:
        return {entry["name"]: entry["template"] for entry in found or []}
    except (KeyError, TypeError):
        raise ModelError("chat_template must be text, or a list of names and templates") from None
