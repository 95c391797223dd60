"""The driver for integrators that Numba compiles together with the model."""
