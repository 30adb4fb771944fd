"""From a checkpoint and options to a model that an engine can run."""
