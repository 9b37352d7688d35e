"""Training loops, checkpoints, sweeps and plots."""

from tinygrad_rl.training.runs import Run, Runs
from tinygrad_rl.training.sweeping import sweep

__all__ = ["Run", "Runs", "sweep"]
