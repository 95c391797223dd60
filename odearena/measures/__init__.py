"""What happens inside a timed process: timing and scoring."""
