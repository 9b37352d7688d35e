"""Runs a recorded graph again, with some of its values replaced."""

from collections.abc import Iterable, Mapping

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.operation import Value, handler_of
from tinygrad_rl.ops.elementwise import cast


def replay(
    nodes: Iterable[Tensor],
    changed: Mapping[Tensor, Value],
    *,
    recorded: Mapping[Tensor, Value] | None = None,
    hold_cuts: bool = False,
    in_float64: bool = False,
) -> dict[Tensor, Value]:
    """Return the new value of each of the nodes, oldest first, that the change reaches.

    The new values may be arrays, or Tensors, which record a new graph. The old one stays as it is.

    A Parameter may have been assigned between two of its uses. Given its ``recorded`` value, each
    use moves by as much as that one. ``hold_cuts`` keeps the inputs that have no rule fixed, and
    ``in_float64`` leaves out the casts to narrower floats.
    """
    values, recorded = dict(changed), recorded or {}
    on_arrays = handler_of(list(changed.values())) is None
    for node in nodes:
        op, inputs = node.op, None
        if op is None or node in changed:
            continue
        for k, x in enumerate(node.inputs):
            if isinstance(x, Tensor) and x in values and (not hold_cuts or op.has_rule(k)):
                inputs = inputs or list(node.saved)
                assigned = x in recorded and _differ(inputs[k], recorded[x])
                inputs[k] = values[x] + (inputs[k] - recorded[x]) if assigned else values[x]
        if inputs is None:
            continue
        if node.params:
            skipped = in_float64 and op is cast and node.dtype.kind == "f"
            values[node] = inputs[0] if skipped else op(*inputs, **node.params)
        else:
            values[node] = op.forward(*inputs) if on_arrays else op(*inputs)
    return values


def _differ(a: Value, b: Value) -> bool:
    return a is not b and not np.array_equal(a, b, equal_nan=True)
