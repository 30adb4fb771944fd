"""Tool calls: how a model is told about tools, held to them, and understood."""
