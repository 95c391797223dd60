"""The right answers. Each stands only when two independent solves agree on it."""
