"""Guesses at the coming tokens, which a step checks with compute that it has to spare."""
