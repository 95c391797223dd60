"""Capturing a call in JAX, and making it again."""
