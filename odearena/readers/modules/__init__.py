"""[modules]: a user's networks in PyTorch, Equinox or Flax, traced into the graph."""
