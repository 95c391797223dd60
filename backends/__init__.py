"""The built-in backends: one file per solver library."""
