"""Finding and reading a checkpoint, and describing its decoder."""
