"""[modules]: a user's networks in PyTorch or Equinox, traced into the graph."""
