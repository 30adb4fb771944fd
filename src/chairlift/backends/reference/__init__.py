"""The same model in plain NumPy, written to be read."""
