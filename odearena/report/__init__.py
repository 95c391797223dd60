"""Tables and figures, made from a run on disk."""
