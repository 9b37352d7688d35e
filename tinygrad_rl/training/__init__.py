"""Training loops, checkpoints, sweeps and plots."""
