"""The fast backend: Python records the model once, and C++ replays it at every step."""
