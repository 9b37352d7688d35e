"""Units that pass no gradient: ReLUs that are far from firing, and sigmoids at their limits."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.core.notes.names import LayerName
from tinygrad_rl.diagnosis.anatomy import op_name
from tinygrad_rl.diagnosis.findings import Finding, Kind, layer_label
from tinygrad_rl.operation import Value

#: Past this |z|, the slope is below a thousandth of its peak.
_FLAT_FROM = {"sigmoid": 8.3, "tanh": 4.15}
#: A unit is saturated if it is that flat on this share of the examples.
_SATURATED_SHARE = 0.75
#: Healthy ReLUs are often off for a whole batch. A dead one is off by this many times the typical
#: size of the layer's live sums, or else most of its layer is off too.
_DEAD_MARGIN = 4.5
_MOST_LISTED = 12


def weighted_sum_behind(activation: Tensor) -> Tensor | None:
    """Return the input of an activation, if that is a layer's weighted sum and not, say, a loss."""
    z = next(x for x in sources_of(activation) if x.requires_grad)
    return z if isinstance(z.name, LayerName) or _is_weighted(z) else None


def _is_weighted(z: Tensor, depth: int = 3) -> bool:
    name, parts = op_name(z), sources_of(z)
    has_weight = any(x.op is None and x.requires_grad for x in parts)
    if name == "matmul" or (name in ("add", "multiply") and has_weight):
        return True
    return name == "add" and depth > 0 and any(_is_weighted(x, depth - 1) for x in parts)


def _unit_axis(z: Tensor) -> int:
    """Return the axis along which the bias runs; without one, the last, or an image's channels."""
    if op_name(z) == "add":
        bias = min(z.saved, key=np.size)
        if len(axes := [k - np.ndim(bias) for k, n in enumerate(np.shape(bias)) if n > 1]) == 1:
            return axes[0]
    return -3 if z.ndim >= 3 and op_name(z) == "reshape" else -1


def _by_unit(value: Value, axis: int) -> Value:
    """Return a table with a row for each example and a column for each unit."""
    value = np.moveaxis(np.atleast_1d(value), axis, -1)
    return value.reshape(-1, value.shape[-1])


def _is_relu(node: Tensor) -> bool:
    at_zero = any(np.ndim(x) == 0 and x == 0 for x in node.saved)
    return op_name(node) == "relu" or (op_name(node) == "maximum" and at_zero)


def idle_by_example(activation: Tensor) -> Value:
    """Mark where a ReLU, sigmoid or tanh is flat, with a column for each unit. Else return None."""
    assert activation.op is not None
    if not (activation.op.name in _FLAT_FROM or _is_relu(activation)) or not activation.size:
        return None
    source = next(x for x in sources_of(activation) if x.requires_grad)
    z = _by_unit(source.data, _unit_axis(source))
    return z <= 0 if _is_relu(activation) else abs(z) > _FLAT_FROM[activation.op.name]


def _dead(z: Value) -> Value:
    off = z.max(0) <= 0
    examples, width = z.shape
    if (off.all() and z.size >= 16) or (examples >= 32 and width >= 16 and off.mean() > 0.6):
        return off
    typical = np.sqrt(np.mean(z[:, ~off] ** 2)) if not off.all() else 1
    return off & (z.mean(0) < -_DEAD_MARGIN * max(typical, 0.5))


def _finding(kind: Kind, activation: Tensor, z: Tensor, flags: Value, how: str) -> Finding:
    units = tuple(map(int, np.flatnonzero(flags)))
    listed = ", ".join(map(str, units[:_MOST_LISTED]))
    if len(units) > _MOST_LISTED:
        listed += f" and {len(units) - _MOST_LISTED} more"
    verb, noun = ("is", "index") if len(units) == 1 else ("are", "indices")
    who = (
        f"In {layer_label(z)}, {len(units)} of {len(flags)} units (0-based {noun} {listed}) {verb}"
    )
    return Finding(kind, f"{who} {how}", activation, units)


def idle_units(nodes: Sequence[Tensor], grads: Mapping[Tensor, Value]) -> Iterator[Finding]:
    """Report the dead and the saturated units of each layer."""
    hidden = {x for n in nodes if n.op and n.op.name == "matmul" for x in sources_of(n)}
    for node in nodes:
        if node.op is None or node not in grads or (flat := idle_by_example(node)) is None:
            continue
        if (source := weighted_sum_behind(node)) is None:
            continue
        axis = _unit_axis(source)
        z = _by_unit(source.data, axis)
        if node.op.name in _FLAT_FROM:
            if node not in hidden:  # an output that is flat because it is right has done its job
                flat &= _by_unit(grads[node], axis) * z > 0
            if (flags := flat.mean(0) >= _SATURATED_SHARE).any():
                how = (
                    f"saturated: with |z| up to {abs(z[:, flags]).max():.3g}, {node.op.name} is "
                    "almost flat. Scale the inputs, or start from smaller weights."
                )
                yield _finding("saturated", node, source, flags, how)
        elif (flags := _dead(z)).any():
            given = "this example" if len(z) == 1 else f"all {len(z)} examples"
            how = (
                f"dead: relu is off for {given}, so no gradient can mend them. "
                "Lower lr, reset their biases, or use leaky_relu."
            )
            yield _finding("dead", node, source, flags, how)
