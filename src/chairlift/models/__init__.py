"""From a checkpoint to a model: its graph, its tokenizer and its defaults."""
