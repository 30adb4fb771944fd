"""The library: `LLM` and `AsyncLLM`."""
