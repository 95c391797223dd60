"""The checks of `odearena conform`."""
