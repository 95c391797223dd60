"""Physics-informed networks: their settings, their loss, and the training around a backend."""
