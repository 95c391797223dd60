"""The driver for libraries that are written in PyTorch."""
