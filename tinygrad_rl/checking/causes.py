"""Why a gradient mismatches although its rules are right: a kink inside, a cut, or an inf.

The function is recorded at five points along the element, and the graphs are read side by side.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.checking.comparison import Comparison, Mismatch, Probe
from tinygrad_rl.checking.differences import ILL_CONDITIONED, offsets, slopes_from
from tinygrad_rl.checking.graph_function import CallSite, GraphFunction, RecordedRun, tracked_inputs
from tinygrad_rl.checking.infinities import origin_of_inf
from tinygrad_rl.core import Tensor, backpropagate
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.elementwise import flat

_BRANCH = "a kink inside: the function takes another branch beside the point"
_NUMBERS = (int, float, np.ndarray, np.generic)
_HOLD = "If that is meant, pass hold_detached=True."


class Cause(NamedTuple):
    """A fault of some kind, or with no kind a reason to skip the element."""

    kind: str | None
    text: str
    node: Tensor | None = None
    #: Where the user's code made the node.
    site: CallSite | None = None

    @property
    def may_be_a_rule(self) -> bool:
        """Whether, at second order, a rule that goes wrong on Tensors would look like this."""
        return self.kind == "cut" or self.text == ILL_CONDITIONED


class _Reading(NamedTuple):
    """A value in a graph: a node's result, or an input or setting that no gradient reaches."""

    node: Tensor
    value: Value
    is_constant: bool = False
    #: The position of the input, or None for a result or a setting.
    position: int | None = None


def _readings(run: RecordedRun) -> list[_Reading]:
    found = []
    for node in nodes_of(run.root):
        if node.op is not None:
            tracked = tracked_inputs(node)
            found += [
                _Reading(node, x, True, k) for k, x in enumerate(node.saved) if k not in tracked
            ]
            settings = trees.flatten(list(node.params.values()))
            found += [_Reading(node, x, True) for x in settings if isinstance(x, _NUMBERS)]
            found.append(_Reading(node, node.data))
    return found or [_Reading(run.root, run.root.data, not run.root.requires_grad)]


def _outline(readings: list[_Reading]) -> list[Any]:
    return [(r.node.op and r.node.op.name, np.shape(r.value)) for r in readings]


def _finite(values: Value) -> Value:
    return np.where(np.isfinite(values), values, 0)[()]


def _name(node: Tensor) -> str:
    return node.op.name if node.op else "the result"


def read_along(
    comparison: Comparison[GraphFunction], probe: Probe, step: float
) -> Cause | tuple[RecordedRun, list[tuple[_Reading, Value]]]:
    """Return a kink within a step, or else the graph and the slope of each value that moves."""
    places, record = offsets(step, probe.size), comparison.function.record
    runs = [
        comparison.along(probe, t, functools.partial(record, with_sites=not t))
        for t in (0, *places)
    ]
    graphs = [_readings(run) for run in runs if run is not None]
    if len(graphs) < 5 or any(_outline(g) != _outline(graphs[0]) for g in graphs):
        return Cause(None, _BRANCH)

    moving: list[tuple[_Reading, Value]] = []
    largest = 0.0
    for reading, *others in zip(*graphs, strict=True):
        if all(other.value is reading.value for other in others):
            continue
        value = np.asarray(reading.value, np.float64)
        changes = [_finite(other.value - value) for other in others]
        found = slopes_from(changes, places)
        if not np.any(found.outer):
            continue
        largest = max(largest, np.max(np.abs(value), where=found.outer > 0, initial=0))
        roughness = found.drift + found.corner
        # A slope that fades with the step, as that of x³ at 0, is smooth however much it drifts.
        rough = (roughness > 0.01 * found.outer) & (found.inner > 0.2 * found.outer)
        op = reading.node.op
        if np.any(rough & (roughness * places[0] > 1e-13 * largest)) or (
            op and not reading.is_constant and isinstance(op.vjp, tuple) and flat in op.vjp
        ):
            return Cause(None, f"a kink inside, at {_name(reading.node)}", reading.node)
        moving.append((reading, found.slope))
    return runs[0], moving


def cause_of(comparison: Comparison[GraphFunction], mismatch: Mismatch) -> Cause | None:
    """Return what explains a mismatch, or None if nothing but a wrong rule could."""
    probe = comparison.probe(np.array([mismatch.position]))
    found = read_along(comparison, probe, mismatch.estimate.step)
    if isinstance(found, Cause):
        return found
    (root, leaves, sites), moving = found
    nodes = nodes_of(root)
    floats = {node for node in nodes if node.dtype.kind == "f"}
    grads = backpropagate(root, mismatch.claim.seed[()], within=floats)
    gap = abs(mismatch.actual - mismatch.expected)
    if not math.isfinite(gap):
        leaf = leaves[comparison.function.locate(mismatch.position)[0]]
        return _source_of_inf(origin_of_inf(leaf, nodes, grads)[0], sites)

    def flow(node: Any, slope: Value) -> Value:
        return _finite(grads.get(node, 0) * slope) if isinstance(node, Tensor) else 0

    paths = [np.sum(np.abs(flow(r.node, slope))) for r, slope in moving if not r.is_constant]
    results = [slope for r, slope in moving[-1:] if r.node is root and r.position is None]
    recorded = sum(np.sum(flow(root, slope)) for slope in results)
    # Large terms cancel in the gradient, or a rule rounds otherwise on Tensors than on arrays.
    if min(gap, abs(recorded - mismatch.actual)) <= comparison.rtol * max(paths, default=0):
        return Cause(None, ILL_CONDITIONED)

    held = Comparison(comparison.function.with_cuts_held(), comparison.rng, comparison.rtol)
    if held.judge(probe, mismatch.claim).outcome == "wrong":
        return None

    def weight(entry: tuple[_Reading, Value]) -> float:
        source = _source(entry[0])
        known = isinstance(source, Tensor) and source in grads and not source.requires_grad
        return float(abs(np.sum(flow(source, entry[1])))) if known else 0.1 * gap

    cuts = [entry for entry in moving if entry[0].is_constant]
    cause = _cut(max(cuts, key=weight)[0] if cuts else None)
    return cause._replace(site=sites.get(cause.node) if cause.node is not None else None)


def _source(reading: _Reading) -> Any:
    if reading.position is None:
        return None if reading.node.op else reading.node
    return reading.node.inputs[reading.position]


def _cut(reading: _Reading | None) -> Cause:
    """Say what took a value off the graph, and where that value is used."""
    if reading is None:
        return Cause("cut", f"The gradient is cut: a value is read outside the graph. {_HOLD}")
    source, node = _source(reading), reading.node
    if isinstance(source, Tensor) and source.requires_grad:
        how = "a rule of None"
    else:
        how = getattr(source, "stopped", None) or ".data or .item()"
    if node.op is None:
        what = "the result"
    else:
        part = "a setting" if reading.position is None else f"input {reading.position}"
        what = f"{part} of {node.op.name}"
    text = f"The gradient is cut by {how}: {what} moves with the element, and passes no gradient."
    return Cause("cut", f"{text} {_HOLD}", node)


def _source_of_inf(node: Tensor, sites: dict[Tensor, CallSite]) -> Cause:
    advice = "Keep its input away from that point"
    if node.op is not None and node.op.kind == "custom":
        advice += ", or declare it elementwise=True if np.where discards those elements"
    text = f"The slope of {_name(node)} is inf or NaN here, although the whole has a finite one."
    return Cause("not finite", f"{text} {advice}.", node, sites.get(node))
