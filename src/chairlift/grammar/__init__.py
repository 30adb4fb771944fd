"""Constraints on an answer, from a schema or a pattern to a mask for each token."""
