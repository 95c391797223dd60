"""Prints part of a graph as the Python function that a worker runs and that `export` writes."""
