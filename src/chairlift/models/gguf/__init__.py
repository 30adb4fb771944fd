"""A GGUF file in the terms of a transformers folder, which is what the families read."""
