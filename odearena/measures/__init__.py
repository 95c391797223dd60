"""What odearena measures. Each measure is one file, written to the contract in contract.py."""
