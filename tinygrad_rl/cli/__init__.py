"""The ``tinygrad-rl`` command."""

from tinygrad_rl.cli.entry_point import main

__all__ = ["main"]
