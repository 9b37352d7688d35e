"""Stage 5: run a program on arguments and weights, natively or on NumPy."""
