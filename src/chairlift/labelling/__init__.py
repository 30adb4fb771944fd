"""Labels for texts, from an embedder, a language model or both."""
