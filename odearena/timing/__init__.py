"""How a measure is timed: the pytest plug-in, the rounds and their points, counts and memory."""
