"""The built-in problems: one TOML file each, with its data beside it."""
