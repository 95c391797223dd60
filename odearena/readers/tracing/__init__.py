"""Traces a user's code in NumPy, JAX or PyTorch into the graph."""
