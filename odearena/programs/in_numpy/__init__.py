"""The drivers for libraries that take NumPy arrays, with or without sensitivities."""
