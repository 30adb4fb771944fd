"""From what a caller gives to requests for the engine. It needs no weights, and no NumPy."""
