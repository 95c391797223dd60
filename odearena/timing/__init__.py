"""What happens inside a timed process: the pytest plug-in, rounds, counts and memory."""
