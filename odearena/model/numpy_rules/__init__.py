"""What the functions of NumPy, SciPy and `math` do on traced values."""
