"""The rules, by family. Importing this package fills the table of primitives."""

from tinygrad_rl.ops import (
    activations,
    choices,
    elementwise,
    indexing,
    joining,
    linalg,
    losses,
    matmul,
    ordering,
    patterns,
    products,
    reductions,
    sampling,
    scans,
    shapes,
    spread,
)

__all__ = [
    "activations",
    "choices",
    "elementwise",
    "indexing",
    "joining",
    "linalg",
    "losses",
    "matmul",
    "ordering",
    "patterns",
    "products",
    "reductions",
    "sampling",
    "scans",
    "shapes",
    "spread",
]
