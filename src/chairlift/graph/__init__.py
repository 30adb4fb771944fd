"""A model as a list of ops: the one description from which every backend and cost follows."""
