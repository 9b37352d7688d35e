"""A table (B, B) in which each example meets every other, by accident.

A column (B, 1) against a vector (B,) makes one, and so does ``q[:, actions]``. What tells an
accident from an outer operation is the table's use: an accident is just averaged, as an error.
"""

from collections.abc import Iterator

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis.anatomy import Anatomy, op_name
from tinygrad_rl.diagnosis.findings import Finding

_TOTALS = ("sum", "sum_of_squares", "norm", "huber_loss")
_MEASURES = ("square", "power", "absolute", "huber")
_SQUARES = ("square", "power", "sum_of_squares", "huber")
#: What losses do to an error. Other functions of a difference make a kernel or a ranking.
_IN_LOSSES = (
    *(*_MEASURES, "add", "subtract", "multiply", "divide", "negative", "sqrt", "log", "cosh"),
    *("where", "minimum", "maximum", "clip", "cast", "identity", "stop_gradient", "reshape"),
)
#: What they also do to a label times a score.
_IN_MARGINS = ("relu", "softplus", "sigmoid", "exp", "log1p", "logaddexp")
_OUTER = "each example meets every other"


def _is_squared_error(table: Tensor, anatomy: Anatomy) -> bool:
    return op_name(table) == "subtract" and any(
        op_name(x) in _SQUARES or (op_name(x) == "multiply" and x.inputs[0] is x.inputs[1])
        for x in anatomy.users[table]
    )


def _is_meant(table: Tensor, column: Tensor, vector: Tensor, anatomy: Anatomy) -> bool:
    """Tell ``t[:, None] * y``, a bias or a gain, and two values that were computed alike."""
    if column in anatomy.weights or vector in anatomy.weights:
        return True
    if op_name(column) == "index" and any(part is None for part in column.params["index"]):
        # Squared errors of all pairs pull every output to one mean, which nobody wants.
        if not (column.requires_grad and _is_squared_error(table, anatomy)):
            return column.requires_grad
        column = column.inputs[0]
    first, second = (x.inputs[0] if op_name(x) == "reshape" else x for x in (column, vector))
    is_alike = first.op is second.op and first.requires_grad == second.requires_grad
    return first is second or (is_alike and op_name(first) not in ("", "add"))


def _is_outer_sum(table: Tensor) -> bool:
    """Tell whether a square is a column plus a row, as r + γ·V(s') is when the two broadcast."""
    values = table.data * 1.0
    interaction = values - values[:, :1] - values[:1] + values[0, 0]
    return bool(np.ptp(values) and np.all(abs(interaction) <= 1e-5 * abs(values).max()))


def _is_outer_target(table: Tensor) -> bool:
    """Tell that too, if a row of flags has switched the column off, as 1 − done does."""
    corner = table.data[:16, :16].astype(float)
    if (
        len(np.unique(corner)) <= 2 * len(corner)
        or len(corner) < 4
        or not np.isfinite(corner).all()
    ):
        return _is_outer_sum(table)
    changes = (corner - corner[:1], corner - corner[:, :1])
    return any(np.linalg.matrix_rank(x, 1e-5 * abs(corner).max()) == 1 for x in changes)


def _picks_columns(table: Tensor, anatomy: Anatomy) -> bool:
    """Tell whether each column of a square is a copy of one in a narrower table of outputs."""
    assert table.op is not None
    source, values = sources_of(table)[0], table.data
    if op_name(table) == "index" and op_name(source) == "transpose":
        source, values = source.inputs[0], values.T
    is_pick = op_name(table) in ("index", "matmul") and source.ndim == 2
    if not is_pick or len(source) != len(table) or source in anatomy.weights:
        return False
    if op_name(table) == "matmul" and (
        table.inputs[1] in anatomy.weights or table.inputs[1].requires_grad
    ):
        return False
    columns = {column.tobytes() for column in values.T}
    repeats = source.shape != table.shape or len(columns) < len(table)
    return repeats and columns <= {x.tobytes() for x in source.data.T.astype(table.dtype)}


def _cause(node: Tensor, anatomy: Anatomy) -> str | None:
    """Say how a square was made of values that are one for each example, if it was."""
    assert node.op is not None
    size = len(node)
    if node.op.kind != "elementwise":
        if not _picks_columns(node, anatomy):
            return None
        return (
            f"{node.op.name} takes {size} columns from each of {size} rows, which makes "
            f"{node.shape}: each example meets the choice of every other. For one element of each "
            f"row, write x[np.arange({size}), chosen]."
        )
    by_shape = {x.shape: x for x in sources_of(node)}
    column, vector, table = (by_shape.get(s) for s in ((size, 1), (size,), node.shape))
    shapes, mend = f"shapes ({size}, 1) and ({size},)", f"{_OUTER}. Take [:, 0] of the column."
    if table is None:
        if column is None or vector is None or _is_meant(node, column, vector, anatomy):
            return None
        return f"{node.op.name} got {shapes}, which broadcast to {node.shape}: {mend}"
    is_error = node.op.name == "subtract" and len(by_shape) == 2 and table.op is None
    if is_error and (column is None) != (vector is None) and _is_outer_target(table):
        return f"Where the target was computed, {shapes} were broadcast to {node.shape}: {mend}"
    return None


def _is_only_averaged(table: Tensor, accidents: set[Tensor], anatomy: Anatomy) -> bool:
    """Follow a square to the loss, and tell whether nothing on the way treats it as a table."""
    allowed = _IN_LOSSES + _IN_MARGINS * (op_name(table) == "multiply")
    waiting, seen = [(table, False)], {table}
    while waiting:
        node, is_measured = waiting.pop()
        for user in anatomy.users[node] if node.size > 1 else ():
            name, others = op_name(user), [x for x in sources_of(user) if x is not node]
            if name in _TOTALS:
                pass
            elif node.size < table.size:  # summed along one axis, it may only be scaled
                if name not in _IN_LOSSES or any(x.size > 1 for x in others):
                    return False
            elif name not in allowed and (name != "exp" or is_measured):
                return False
            for x in others[name == "where" :]:
                if x.shape == table.shape and x not in accidents and not _is_outer_sum(x):
                    return False
            if user not in seen:
                seen.add(user)
                waiting.append((user, is_measured or name in (*_MEASURES, "multiply")))
    return True


def accidental_broadcasts(anatomy: Anatomy) -> Iterator[Finding]:
    """Report the first accidental square of each size."""
    causes: dict[Tensor, str] = {}
    accidents: set[Tensor] = set()  # those squares, and the squares that are made of them
    for node in anatomy.nodes:
        if node.op is None or node.ndim != 2 or not 2 <= node.shape[0] == node.shape[1]:
            continue
        if not accidents.isdisjoint(sources_of(node)):
            accidents.add(node)
        elif cause := _cause(node, anatomy):
            accidents.add(node)
            causes[node] = cause
    reported = set()
    for node, cause in causes.items():
        if len(node) not in reported and _is_only_averaged(node, accidents, anatomy):
            reported.add(len(node))
            yield Finding("broadcast", cause, node)
