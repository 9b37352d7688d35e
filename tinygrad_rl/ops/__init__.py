"""The rules, by family. Importing this package fills the table of primitives."""

from tinygrad_rl.ops import (  # noqa: F401
    activations,
    choices,
    decompositions,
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
    sampled_curves,
    sampling,
    scans,
    shapes,
    special,
    spread,
)
