"""Asks the judge of ``check_grad`` about one derivative, on the recorded graph and in float64."""

import contextlib
import itertools
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.checking.causes import Cause, read_along
from tinygrad_rl.checking.comparison import Comparison, Mismatch
from tinygrad_rl.checking.differences import KINK, ladder
from tinygrad_rl.checking.flat_function import Variable
from tinygrad_rl.checking.graph_function import GraphFunction, ReplayedFunction
from tinygrad_rl.checking.rerun import replay
from tinygrad_rl.checking.rule_checks import blame, rule_tests
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.state.isolation import Isolation

#: What may be left of paths that cancel, as a share of their size.
_CANCELLATION = 1e-9
WRONG_RULE = "a rule is wrong: tg.diagnose finds which"


@dataclass(frozen=True)
class Check:
    """A second opinion on a derivative. ``agrees`` is None where it cannot judge."""

    value: float
    agrees: bool | None
    remark: str = ""

    @property
    def mark(self) -> str:
        """What follows its name or its value: the tick, and the remark."""
        tick = {True: " ✓", False: " ✗", None: ""}[self.agrees]
        return tick + f" ({self.remark})" * bool(self.remark)


def moving(graph: ElementGraph, variables: Container[Tensor] = ()) -> list[Tensor]:
    """Return the nodes to run again when some variables move. What is stopped is held fixed."""
    if graph.root.stopped and graph.root not in variables:
        return [Tensor(graph.root.data)]
    nodes = [x for x in graph.nodes if x.order <= graph.root.order]
    return [x for x in nodes if not (x.stopped and x.op) or x in variables]


@np.errstate(all="ignore")
def rerun(graph: ElementGraph, variable: Element, step: float) -> dict[Tensor, Any]:
    """Run again, in float64, all that depends on a variable which has moved by a step."""
    node, value = variable.quantity.node, variable.quantity.value
    moved = np.array(value, np.float64)
    moved[variable.index] += step
    with Isolation({node.op for node in graph.nodes}):
        return replay(
            moving(graph, {node}), {node: moved[()]}, recorded={node: value}, in_float64=True
        )


@contextlib.contextmanager
def compared(
    graph: ElementGraph, values: Mapping[Tensor, Any]
) -> Iterator[Comparison[GraphFunction]]:
    """Put the output before the judge, as a function of some nodes at these values."""
    variables = {node: Variable("", value) for node, value in values.items()}
    with Isolation({node.op for node in graph.nodes}) as isolation:
        function = ReplayedFunction(
            moving(graph, values), variables, isolation, recorded=values, in_float64=True
        )
        yield Comparison(function, np.random.default_rng(0), seed=np.ones(graph.root.shape))


def agree(a: float, b: float, tolerance: float) -> bool:
    """Tell whether two numbers are within a tolerance, or are the same inf."""
    if math.isfinite(a) and math.isfinite(b):
        return abs(a - b) <= tolerance
    return a == b


@np.errstate(all="ignore")
def finite_differences(graph: ElementGraph, variable: Element, value: float, size: float) -> Check:
    """Compare a derivative with finite differences. ``size`` is the sum of |path|."""
    position = variable.flat
    with compared(graph, {variable.quantity.node: variable.quantity.value}) as comparison:
        probe = comparison.probe(np.array([position]))
        outcome, estimate, reason, guess = comparison.judge(probe, comparison.claim)
        if not math.isfinite(value):
            slope = estimate.rounded if estimate else guess
            return Check(slope, None, "cannot judge a derivative that is not finite")
        if estimate is None:
            kink = read_along(comparison, probe, ladder(probe.size)[0]) if reason == KINK else None
            return _undecided(guess, kink if isinstance(kink, Cause) else Cause(None, reason))
        if outcome == "wrong":
            mismatch = Mismatch(position, comparison.claim, estimate, None)
            cause = blame(comparison, mismatch, rule_tests(comparison))
            if isinstance(cause, Cause) and cause.kind is None:
                return _undecided(estimate.rounded, cause)
            return Check(estimate.rounded, False, WRONG_RULE)
        # The judge may accept a tiny slope as level. To print it, look for a step that shows it.
        exact = float(comparison.claim.gradient[position])
        for shown in itertools.chain([estimate], comparison.estimates(probe, comparison.claim)):
            slope = shown.slope if exact else shown.rounded
            if agree(slope, exact, 1e-3 * abs(exact) + _CANCELLATION * size):
                return _as_recorded(graph, value, size, slope, exact)
    return Check(estimate.slope, None, "cannot measure a slope this small")


def _undecided(slope: float, cause: Cause) -> Check:
    if cause.node is not None and cause.node.op is not None:
        return Check(
            slope, None, f"cannot judge: {cause.node.op.name} has no derivative at this point"
        )
    return Check(slope, None, f"cannot judge: {cause.text.partition(':')[0]}")


def _as_recorded(
    graph: ElementGraph, value: float, size: float, slope: float, exact: float
) -> Check:
    """The rules are right, and give ``exact`` in float64. See what rounding did to ``value``."""
    if agree(value, exact, 2e-5 * abs(value) + _CANCELLATION * size):
        return Check(slope, True)
    narrow = {node.dtype.name for node in graph.nodes if node.dtype.char in "ef"}
    if not narrow:
        return Check(slope, agree(value, slope, 1e-3 * abs(slope)))
    if agree(value, exact, 1e-2 * size):
        return Check(slope, True, f"to {min(narrow)} rounding")
    return Check(slope, None, f"{min(narrow)} rounding loses this gradient")
