"""The checks of `odearena conform`, which tell whether a backend keeps the contract."""
