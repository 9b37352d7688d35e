"""Plots of training. Each returns a matplotlib Axes, and draws on ``ax`` if one is given."""

from tinygrad_rl.training.plots.curves import hidden_codes, learning_curves, weights
from tinygrad_rl.training.plots.functions import activations, decision_boundary
from tinygrad_rl.training.plots.landscape import error_landscape

__all__ = [
    "activations",
    "decision_boundary",
    "error_landscape",
    "hidden_codes",
    "learning_curves",
    "weights",
]
