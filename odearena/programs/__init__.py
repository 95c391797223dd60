"""What a worker times and `export` writes: the contract, and a driver for each framework."""
