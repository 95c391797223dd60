"""Each measure over many commits or runs, and where it changed."""
