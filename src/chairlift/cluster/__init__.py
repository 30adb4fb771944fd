"""Several machines, through Ray."""
