"""The pytest-benchmark files: one per measure."""
