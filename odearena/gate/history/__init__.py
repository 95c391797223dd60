"""Follows each row over many commits or runs, and marks where it changed."""
