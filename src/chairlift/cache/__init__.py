"""What sequences keep between steps, and the prefix cache. Block ids only: no tensors."""
