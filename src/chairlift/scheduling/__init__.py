"""What runs in each step. No tensors, no I/O and no clock."""
