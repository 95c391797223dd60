"""What happens inside a cell's process: timing and scoring."""
