"""Training loops, checkpoints, sweeps and plots."""

from tinygrad_rl.training.fitting import fit
from tinygrad_rl.training.history import History
from tinygrad_rl.training.runs import Run, Runs
from tinygrad_rl.training.saving import load, save
from tinygrad_rl.training.sweeping import sweep

__all__ = ["History", "Run", "Runs", "fit", "load", "save", "sweep"]
