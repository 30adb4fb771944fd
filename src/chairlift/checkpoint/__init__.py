"""Finding a model's files, and reading the tensors in them."""
