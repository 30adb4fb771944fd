"""What carries out a plan: the native kernels, plain NumPy, or only a cost model."""
