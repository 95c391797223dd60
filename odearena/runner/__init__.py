"""Plans a run and gives each cell a fresh process."""
