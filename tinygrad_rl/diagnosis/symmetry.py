"""Hidden units with equal weights and equal gradients, which no step can ever tell apart."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.diagnosis.anatomy import Anatomy, is_weight
from tinygrad_rl.diagnosis.findings import Finding, layer_label
from tinygrad_rl.operation import Value


def _by_unit(values: Value, position: int) -> Value:
    """Return a row for each unit. They are the columns of x @ w, and the rows of w @ x."""
    values = np.moveaxis(values, -1 if position or values.ndim == 1 else -2, 0)
    return values.reshape(len(values), -1)


def symmetric_units(anatomy: Anatomy, grads: Mapping[Tensor, Value]) -> Iterator[Finding]:
    """Report the first hidden layer in which most units have a twin."""
    layers = [(x, anatomy.weight_position(x)) for x in anatomy.nodes if x in grads and x.size]
    is_first = True
    for node, position in layers:
        if position is None or node not in anatomy.hidden or np.ndim(node.saved[position]) != 2:
            continue
        weights, slopes = _by_unit(node.saved[position], position), _by_unit(grads[node], position)
        first_with: dict[bytes, int] = {}
        if weights.size and len(np.unique(weights[:, 0])) < len(weights):
            twins = [first_with.setdefault(row.tobytes(), k) for k, row in enumerate(weights)]
            noise = 1e-6 * max(abs(grads[x]).max() for x, k in layers if k is not None)
            alike = abs(slopes - slopes[twins]).max(1) <= noise + 1e-4 * abs(slopes).max()
            counts = Counter(np.compress(alike, twins).tolist())
            units = tuple(k for k, twin in enumerate(twins) if alike[k] and counts[twin] > 1)
            # Behind a layer that starts at 0 on purpose, gradients are 0 for one step only.
            if 2 * len(units) >= len(weights) > 1 and (is_first or slopes.any()):
                weight = next(x for x in nodes_of(node.inputs[position]) if is_weight(x))
                yield Finding(
                    "symmetric",
                    f"In {layer_label(weight)}, {len(units)} of {len(weights)} units have the same "
                    f"weights{'' if weights.any() else ', all 0,'} and the same gradients as "
                    "another, so they can never come to differ. Start from random weights.",
                    weight,
                    units,
                )
                return
        is_first = False
