"""The rules, by family. Importing this package fills the table of primitives."""

from tinygrad_rl.ops import (
    activations,
    choices,
    elementwise,
    indexing,
    joining,
    matmul,
    reductions,
    sampling,
    shapes,
)

__all__ = [
    "activations",
    "choices",
    "elementwise",
    "indexing",
    "joining",
    "matmul",
    "reductions",
    "sampling",
    "shapes",
]
