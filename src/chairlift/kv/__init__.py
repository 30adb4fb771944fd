"""The paged KV pool and the prefix cache. Block ids only: no tensors."""
