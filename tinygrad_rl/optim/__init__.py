"""Update rules and schedules."""

from tinygrad_rl.optim.optimizer import Optimizer
from tinygrad_rl.optim.rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]
