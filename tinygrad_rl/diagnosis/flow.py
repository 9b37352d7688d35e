"""Gradients that shrink or grow by orders of magnitude on their way back through the layers."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.diagnosis.findings import Finding, label
from tinygrad_rl.diagnosis.units import weighted_sum_behind
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.elementwise import flat

#: How much smaller or larger than at a later layer the gradient at a layer may be.
_SHRINK, _GROW = 1e-4, 1e3
#: The largest gradient that a weight may have.
_HUGE = 1e6


def _weight_in(node: Tensor) -> Tensor | None:
    """Return the weight that a node multiplies by, if it does."""
    if node.op is None or node.op.name not in ("matmul", "multiply"):
        return None
    for source in sources_of(node):
        while source.op is not None and source.op.name in ("transpose", "reshape"):
            source = source.inputs[0]
        if source.op is None and source.requires_grad:
            return source
    return None


def _layers(nodes: Sequence[Tensor], grads: Mapping[Tensor, Value]) -> list[tuple[float, Tensor]]:
    """For each layer from the last to the first, return the size of its gradient and its weight."""
    depths = dict.fromkeys(nodes, 0)
    strongest: dict[int, tuple[float, Tensor]] = {}
    for node in reversed(nodes):
        depth = depths[node]
        if node in grads and (weight := _weight_in(node)) is not None:
            size = float(np.linalg.norm(np.asarray(grads[node], float)))
            if size > strongest.get(depth, (0.0,))[0]:
                strongest[depth] = (size, weight)
            depth += 1
        for source in sources_of(node):
            depths[source] = max(depths[source], depth)
    return [strongest[depth] for depth in sorted(strongest)]


def _blocked(nodes: Sequence[Tensor], grads: Mapping[Tensor, Value]) -> Iterator[Finding]:
    for node in nodes:
        if node.op is None or node.op.vjp != (flat,) or not np.any(grads.get(node, 0)):
            continue
        z = weighted_sum_behind(node)
        if z is not None and not np.any(grads[z]):
            yield Finding(
                "vanishing",
                f"{node.op.name} has slope 0, so no gradient reaches {label(z)} or the weights "
                "before it. Use a smooth activation, such as tanh.",
                node,
            )


def uneven_flow(nodes: Sequence[Tensor], grads: Mapping[Tensor, Value]) -> Iterator[Finding]:
    """Compare the gradient at the first layer with that at the last."""
    yield from _blocked(nodes, grads)
    layers = _layers(nodes, grads)
    if len(layers) >= 3:
        (last_size, last), (first_size, first) = layers[0], layers[-1]
        ratio = first_size / last_size
        change = (
            f"Over {len(layers)} layers, from {label(last)} back to {label(first)}, the gradient "
            f"goes from {last_size:.2g} to {first_size:.2g}"
        )
        if ratio < _SHRINK:
            mend = "Use relu, He or orthogonal initialisation, LayerNorm or skip connections."
            yield Finding("vanishing", f"{change}, so the first layers barely learn. {mend}", first)
        elif ratio > _GROW:
            mend = "Start from smaller weights, or clip it with optim.clip_grad_norm_."
            yield Finding("exploding", f"{change}. {mend}", first)
            return
    sizes = {x: np.max(np.abs(g), initial=0) for x, g in grads.items() if x.op is None}
    if sizes and max(sizes.values()) > _HUGE:
        weight = max(sizes, key=sizes.__getitem__)
        yield Finding(
            "exploding",
            f"The gradient of {label(weight)} reaches {sizes[weight]:.2g}. Scale the inputs and "
            "targets, lower lr, or clip it with optim.clip_grad_norm_.",
            weight,
        )
