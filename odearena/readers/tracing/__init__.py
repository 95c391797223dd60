"""Traces a user's code in NumPy, JAX or PyTorch into the graph."""

import odearena.model.numpy_rules.table  # noqa: F401 (NumPy's functions work on traced values)
