"""The files that `odearena new` writes."""
