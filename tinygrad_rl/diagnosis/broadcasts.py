"""A column (B, 1) that met a vector (B,) and made a table (B, B), by accident."""

from collections.abc import Iterable, Iterator

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis.findings import Finding
from tinygrad_rl.ops.elementwise import subtract
from tinygrad_rl.ops.indexing import gather


def _is_meant(column: Tensor, vector: Tensor) -> bool:
    """Tell an outer operation, ``x[:, None] - y``, or a bias or gain, from an accident."""
    if column.op is gather and any(part is None for part in column.params["index"]):
        return True
    if any(x.op is None and x.requires_grad for x in (column, vector)):
        return True
    # Two values that were computed alike, as the squared lengths in a table of distances.
    first, second = (
        x.inputs[0] if x.op and x.op.name == "reshape" else x for x in (column, vector)
    )
    return first.op is not None and first.op is second.op


def _is_outer_sum(table: Tensor) -> bool:
    """Tell whether a square is a column plus a row, as r + γ·V(s') is when the two broadcast."""
    values = table.data * 1.0
    interaction = values - values[:, :1] - values[:1] + values[0, 0]
    return bool(np.ptp(values) and np.all(abs(interaction) <= 1e-5 * abs(values).max()))


def accidental_broadcasts(steps: Iterable[tuple[Tensor, Tensor]]) -> Iterator[Finding]:
    """Look at pairs of a result and the node that shows how it was computed."""
    reported = set()
    for node, step in steps:
        if step.op is None or step.op.kind != "elementwise" or step.ndim != 2:
            continue
        size, width = step.shape
        if size != width or size < 2:
            continue
        by_shape = {x.shape: x for x in sources_of(step)}
        column, vector, table = (by_shape.get(s) for s in ((size, 1), (size,), step.shape))
        shapes = f"shapes ({size}, 1) and ({size},)"
        if table is None:
            if column is None or vector is None or _is_meant(column, vector):
                continue
            cause = f"{step.op.name} got {shapes}, which broadcast to {step.shape}"
        elif size in reported or not (step.op is subtract and len(by_shape) == 2):
            continue
        elif table.op is None and (column is None) != (vector is None) and _is_outer_sum(table):
            cause = f"Where the target was computed, {shapes} were broadcast to {step.shape}"
        else:
            continue
        reported.add(size)
        yield Finding(
            "broadcast",
            f"{cause}: each example meets every other. Take [:, 0] of the column.",
            node,
        )
