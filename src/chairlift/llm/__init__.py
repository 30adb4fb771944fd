"""The library: `LLM`, `AsyncLLM`, and labelling."""
