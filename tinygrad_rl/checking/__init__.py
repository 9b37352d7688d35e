"""Gradients against finite differences."""

from tinygrad_rl.checking.check import check_grad

__all__ = ["check_grad"]
