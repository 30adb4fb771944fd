"""What a model's or an adapter's folder says of its tokenizer, besides tokenizer.json."""

from functools import cached_property
from pathlib import Path
from typing import Any

from chairlift.checkpoint.folder import read_json, read_text
from chairlift.errors import ModelError


class TokenizerFiles:
    """`config` is the content of tokenizer_config.json, where the caller has read it already."""

    def __init__(self, folder: Path, config: dict[str, Any] | None = None) -> None:
        self._folder = folder
        self._config = self._read("tokenizer_config.json") if config is None else config

    def settings(self) -> dict[str, Any]:
        """Before tokenizer_config.json listed the added tokens, two more files did."""
        if "added_tokens_decoder" in self._config:
            return self._config
        return self._config | self._token_map | {"added_tokens": self._read("added_tokens.json")}

    def special_tokens(self) -> dict[str, str]:
        """As a chat template names them."""
        found = {}
        for key, value in (*self._token_map.items(), *self._config.items()):
            text = value.get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                found[key] = text
        return found

    def chat_templates(self) -> dict[str, str]:
        if (default := self._folder / "chat_template.jinja").exists():
            others = (self._folder / "additional_chat_templates").glob("*.jinja")
            return {path.stem: read_text(path) for path in others} | {"default": read_text(default)}
        found = self._config.get("chat_template")
        found = found or self._read("chat_template.json").get("chat_template")
        if isinstance(found, str):
            return {"default": found}
        try:
            return {entry["name"]: entry["template"] for entry in found or []}
        except (KeyError, TypeError):
            message = "chat_template must be text, or a list of names and templates"
            raise ModelError(message) from None

    @cached_property
    def _token_map(self) -> dict[str, Any]:
        return self._read("special_tokens_map.json")

    def _read(self, name: str) -> dict[str, Any]:
        return read_json(self._folder / name, optional=True)
