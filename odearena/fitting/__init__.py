"""The optimisers that every backend shares."""
