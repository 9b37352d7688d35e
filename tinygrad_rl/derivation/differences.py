"""The finite-difference check of one derivative, on the recorded graph and in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor, backpropagate, enable_grad, seed_for
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.stops import Element
from tinygrad_rl.ops.elementwise import cast

_STEPS = (1e-6, 1e-4, 1e-8, 1e-10)


@dataclass(frozen=True)
class Check:
    """A second opinion on a derivative. ``agrees`` is None where it cannot judge."""

    value: float
    agrees: bool | None
    remark: str = ""


def _is_float(value: Any) -> bool:
    return isinstance(value, (np.ndarray, np.floating)) and value.dtype.kind == "f"


@np.errstate(all="ignore")
def rerun(graph: ElementGraph, variable: Element, step: Any) -> dict[Tensor, Any]:
    """Run again, in float64, all that depends on a variable which has moved by a step."""
    start = variable.stop.node
    direction = np.zeros(variable.stop.shape)
    direction[variable.index] = 1
    shift = direction * step
    values = {start: variable.stop.value + shift}
    for node in graph.nodes:
        inputs, reached = list(node._saved), False
        for position, source in enumerate(node.inputs):
            if isinstance(source, Tensor) and source in values:
                changed = source is start and inputs[position] is not variable.stop.value
                inputs[position] = inputs[position] + shift if changed else values[source]
                reached = True
        if reached and node.op is not None:
            values[node] = inputs[0] if node.op is cast else node.op(*inputs, **node.params)
    return values


def agree(a: float, b: float, tolerance: float) -> bool:
    """Tell whether two numbers are within a tolerance, or are the same inf or NaN."""
    if math.isfinite(a) and math.isfinite(b):
        return abs(a - b) <= tolerance
    return a == b or (math.isnan(a) and math.isnan(b))


def _output_after(graph: ElementGraph, variable: Element, step: float) -> tuple[float, float]:
    """Return the output after a step, and the rounding error that it may hold."""
    output: float = rerun(graph, variable, step).get(graph.root, graph.root._data).item()
    return output, 8 * float(np.finfo(float).eps) * abs(output)


def _in_float64(graph: ElementGraph, variable: Element) -> float:
    """Return what backprop gives when no step rounds to float32."""
    with enable_grad():
        step = Tensor(0.0, requires_grad=True)
        output = rerun(graph, variable, step)[graph.root]
    return float(backpropagate(output, seed_for(output)).get(step, 0.0))


@np.errstate(all="ignore")
def _kink(graph: ElementGraph, variable: Element, step: float) -> str | None:
    """Return the name of an operation whose value or slope jumps within a step, if there is one."""
    wide, narrow = (
        [rerun(graph, variable, sign * size) for sign in (-1, 1)] for size in (step, step / 100)
    )

    def gaps(node: Tensor, sides: list[dict[Tensor, Any]]) -> list[Any]:
        """How far the value and each slope of a node lie apart on the two sides."""
        assert node.op is not None
        found = []
        for values in sides:
            pairs = zip(node.inputs, node._saved, strict=True)
            inputs = [
                values.get(x, saved) if isinstance(x, Tensor) else saved for x, saved in pairs
            ]
            g = np.random.default_rng(0).uniform(1, 2, node.shape)
            arguments, rules = (g, values[node], *inputs), node.op.vjp
            if callable(rules):
                slopes = list(rules(*arguments, **node.params))
            else:
                slopes = [rule(*arguments, **node.params) for rule in rules if rule]
            found.append([values[node], *slopes])
        return [(np.abs(a - b), np.abs(a) + np.abs(b)) for a, b in zip(*found, strict=True)]

    for node in wide[0]:
        if node.op is not None and node is not variable.stop.node:
            for (far, _), (near, size) in zip(gaps(node, wide), gaps(node, narrow), strict=True):
                if np.any((near > far / 2) & (near > 1e-3 * size + 1e-12)):  # smooth gaps shrink
                    return node.op.name
    return None


def finite_differences(graph: ElementGraph, variable: Element, value: float, size: float) -> Check:
    """Compare a derivative with central differences. ``size`` is the sum of |path|."""
    unit = max(abs(variable.value), 1.0)
    estimates = []
    for step in (unit * step for step in _STEPS):
        (low, _), (high, noise) = (_output_after(graph, variable, h) for h in (-step, step))
        estimate = (high - low) / (2 * step)
        estimates.append((estimate, noise / step))
        if not math.isfinite(value):
            return Check(estimate, None, "cannot judge a derivative that is not finite")
        if noise / step > 1e-2 * max(abs(value), abs(estimates[0][0])) and len(estimates) > 2:
            estimates.pop()  # so small a step may round to no change at all
        elif agree(estimate, value, 2e-5 * abs(value) + 1e-9 * size):
            return Check(estimate, True)

    estimate = estimates[0][0]
    narrow = {node.dtype.name for node in graph.nodes if _is_float(node._data)} - {"float64"}
    exact = _in_float64(graph, variable) if narrow else value
    for other, _ in estimates:
        if narrow and agree(other, exact, 2e-5 * abs(exact) + 1e-9 * size):
            if agree(exact, value, 1e-2 * size):
                return Check(other, True, f"to {min(narrow)} rounding")
            estimate = other
            break
    if kink := _kink(graph, variable, unit * (1e-4 if narrow else 1e-8)):
        return Check(estimate, None, f"cannot judge: {kink} has no derivative at this point")
    if not math.isfinite(estimate):
        return Check(estimate, None, "cannot judge: the output is not finite nearby")
    if narrow and agree(estimate, exact, 2e-5 * abs(exact) + 1e-9 * size):
        return Check(estimate, None, f"in float64; {min(narrow)} rounding loses this gradient")
    # Rounding in the largest value on the way can hide a small change of the output.
    moved = rerun(graph, variable, 0.0).values()
    largest = max(float(np.max(np.abs(v), initial=0, where=np.isfinite(v))) for v in moved)
    estimate, noise = estimates[1]
    noise = max(noise, 8 * float(np.finfo(float).eps) * largest / (unit * _STEPS[1]))
    if agree(estimate, exact, noise):
        if noise < 1e-2 * abs(value) or value == 0:
            return Check(estimate, True)
        return Check(estimate, None, "cannot measure a slope this small")
    return Check(estimates[0][0], False, "a rule is wrong: tg.diagnose finds which")
