"""Layers and losses."""

from tinygrad_rl.nn.linear import MLP, Linear
from tinygrad_rl.nn.module import Module

__all__ = ["MLP", "Linear", "Module"]
