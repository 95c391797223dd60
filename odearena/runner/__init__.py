"""The plan of a run, and whose turn it is."""
