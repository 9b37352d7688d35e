"""The ``tinygrad-rl`` command."""

from tinygrad_rl.cli.program import main

__all__ = ["main"]
