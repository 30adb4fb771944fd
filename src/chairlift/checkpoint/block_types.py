"""The quantised types of GGUF files, by name."""

from chairlift.checkpoint.quantised import BlockType

BLOCK_TYPES: dict[str, BlockType] = {}
