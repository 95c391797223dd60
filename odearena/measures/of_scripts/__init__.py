"""The rows of a script: its own call, and the backends that are set against it."""
