"""What each library's own call means: its field, its start, its times and its settings."""
