"""The finite-difference check of one derivative, on the recorded graph and in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.core import Tensor, backpropagate, enable_grad, seed_for
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.ops.elementwise import cast

_USUAL_STEP, _OTHER_STEPS = 1e-6, (1e-4, 1e-8, 1e-10)
_ROUNDING = 8 * float(np.finfo(float).eps)
_AT_A_KINK = "cannot judge: {} has no derivative at this point"


@dataclass(frozen=True)
class Check:
    """A second opinion on a derivative. ``agrees`` is None where it cannot judge."""

    value: float
    agrees: bool | None
    remark: str = ""


@np.errstate(all="ignore")
def rerun(graph: ElementGraph, variable: Element, step: Any) -> dict[Tensor, Any]:
    """Run again, in float64, all that depends on a variable which has moved by a step."""
    start = variable.quantity.node
    direction = np.zeros(variable.quantity.shape)
    direction[variable.index] = 1
    shift = direction[()] * step
    values = {start: variable.quantity.value + shift}
    for node in graph.nodes:
        inputs, reached = list(node._saved), False
        for position, source in enumerate(node.inputs):
            if isinstance(source, Tensor) and source in values:
                changed = source is start and inputs[position] is not variable.quantity.value
                inputs[position] = inputs[position] + shift if changed else values[source]
                reached = True
        if reached and node.op is not None:
            values[node] = inputs[0] if node.op is cast else node.op(*inputs, **node.params)
    return values


def agree(a: float, b: float, tolerance: float) -> bool:
    """Tell whether two numbers are within a tolerance, or are the same inf."""
    if math.isfinite(a) and math.isfinite(b):
        return abs(a - b) <= tolerance
    return a == b


class _Estimate(NamedTuple):
    slope: float
    #: The most that the rounding of the output can have added to the slope.
    noise: float


def _estimate(graph: ElementGraph, variable: Element, step: float) -> _Estimate:
    root = graph.root
    runs = (rerun(graph, variable, h) for h in (-step, step))
    low, high = (values[root].item() if root in values else 0.0 for values in runs)
    return _Estimate((high - low) / (2 * step), _ROUNDING * abs(high) / step)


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
        if node.op is not None and node is not variable.quantity.node:
            for (far, _), (near, size) in zip(gaps(node, wide), gaps(node, narrow), strict=True):
                if np.any((near > far / 2) & (near > 1e-3 * size + 1e-12)):  # smooth gaps shrink
                    return node.op.name
    return None


def _confirms(estimate: _Estimate, value: float, size: float) -> bool:
    allowed = 2e-5 * abs(value) + 1e-9 * size + min(estimate.noise, 1e-3 * abs(value))
    return agree(estimate.slope, value, allowed)


def finite_differences(graph: ElementGraph, variable: Element, value: float, size: float) -> Check:
    """Compare a derivative with central differences. ``size`` is the sum of |path|."""
    unit = max(abs(variable.value), 1.0)
    usual = _estimate(graph, variable, unit * _USUAL_STEP)
    if not math.isfinite(value):
        return Check(usual.slope, None, "cannot judge a derivative that is not finite")
    if _confirms(usual, value, size):
        return Check(usual.slope, True)

    # A long step drowns rounding, and a short one stays clear of a kink nearby.
    long, *short = (_estimate(graph, variable, unit * step) for step in _OTHER_STEPS)
    audible = [e for e in short if e.noise <= 1e-2 * max(abs(value), abs(usual.slope))]
    estimates = [usual, long, *audible]
    for estimate in estimates:
        if _confirms(estimate, value, size):
            return Check(estimate.slope, True)
    if size == 0 and abs(usual.slope) <= abs(long.slope) / 5:
        return Check(usual.slope, True)  # it falls toward 0 with the step, as for x³ at 0

    exact = value
    if narrow := {
        node.dtype.name for node in graph.nodes if node.dtype in (np.float16, np.float32)
    }:
        exact = _in_float64(graph, variable)
        for estimate in (e for e in estimates if _confirms(e, exact, size)):
            if agree(exact, value, 1e-2 * size):
                return Check(estimate.slope, True, f"to {min(narrow)} rounding")
            if kink := _kink(graph, variable, unit * 1e-4):
                return Check(estimate.slope, None, _AT_A_KINK.format(kink))
            return Check(estimate.slope, None, f"{min(narrow)} rounding loses this gradient")
    if kink := _kink(graph, variable, unit * 1e-8):
        return Check(usual.slope, None, _AT_A_KINK.format(kink))
    if not math.isfinite(usual.slope):
        return Check(usual.slope, None, "cannot judge: the output is not finite nearby")

    # Rounding in the largest value on the way can hide a small change of the output.
    values = rerun(graph, variable, 0.0).values()
    largest = max(float(np.max(np.abs(v), initial=0, where=np.isfinite(v))) for v in values)
    if agree(long.slope, exact, _ROUNDING * largest / (unit * _OTHER_STEPS[0])):
        if value == 0 or agree(long.slope, value, 1e-3 * abs(value)):
            return Check(long.slope, True)
        return Check(long.slope, None, "cannot measure a slope this small")
    if not any(agree(usual.slope, e.slope, abs(usual.slope - exact) / 2) for e in estimates[1:]):
        return Check(usual.slope, None, "cannot judge: the result depends on the step")
    return Check(usual.slope, False, "a rule is wrong: tg.diagnose finds which")
