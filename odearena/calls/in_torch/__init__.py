"""Capturing a call in PyTorch, and making it again."""
