"""``check_grad``: compare each order, find the cause of a mismatch, and report."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl.checking.causes import Cause
from tinygrad_rl.checking.comparison import Comparison, Mismatch
from tinygrad_rl.checking.differences import RTOL
from tinygrad_rl.checking.flat_function import element_name
from tinygrad_rl.checking.graph_function import GraphFunction
from tinygrad_rl.checking.report import Fault, Report, Skip, at_order
from tinygrad_rl.checking.rule_checks import (
    blame,
    rule_tests,
    rule_without_derivative,
    second_order,
)
from tinygrad_rl.checking.variables import function_of
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import dependents_of
from tinygrad_rl.errors import ArgumentError, UnsupportedError
from tinygrad_rl.state.isolation import Isolation


def check_grad(
    f: Callable[..., Any],
    *arrays: Any,
    wrt: Tensor | Iterable[Tensor] | Mapping[str, Tensor] | None = None,
    order: int = 1,
    hold_detached: bool = False,
    rtol: float = RTOL,
    seed: int = 0,
) -> Report:
    """Compare the gradient of ``f(*arrays)`` with finite differences, in float64.

    It is checked by each array, and by the leaves ``wrt`` that f finds by itself, such as weights.
    ``order=2`` checks second derivatives too. TD targets and Dropout's draws are held fixed; with
    ``hold_detached``, so is every other value that is cut from the graph.

    Return a report, or raise a ``GradientError`` that names the fault and has ``.report``.

    >>> check_grad(lambda x: np.sum(abs(x) * np.exp(x)), [-1.0, 0.0, 2.0])
    Gradient check passed: 2 checked, 1 skipped.
      Skipped x[1]: a kink or a jump.
    """
    if order not in (1, 2):
        raise ArgumentError(
            f"check_grad got order={order!r}. Use 1 or 2; for more, check tg.grad(f) at order 2."
        )
    if not 0 < rtol < 1:
        raise ArgumentError(f"rtol must lie between 0 and 1, and got {rtol!r}.")
    report, started = Report(order), Tensor(0.0).order
    with np.errstate(all="ignore"), Isolation(f, wrt, arrays) as isolation:
        function = function_of(f, arrays, wrt, isolation)
        _refuse_stale_graph(function, started)
        held = function.with_cuts_held() if hold_detached else function
        first = Comparison(held, np.random.default_rng(seed), rtol)
        if not first.is_repeatable():
            raise ArgumentError(
                "The function gave two results for the same input, so it has no finite "
                "differences. Draw its random numbers from a generator that is made outside it "
                "or has a seed, and read files, clocks and environments outside it."
            )
        _tally(first, report, 1, lambda: None)
        unused = [
            function.variables[k].label for k, x in function.weights.items() if x in function.unused
        ]
        if report.passed and len(unused) == len(function.variables):
            report.failure = "Nothing was checked: the function uses none of the tensors in wrt."
        elif report.passed and unused:
            report.notes.append(f"The function does not use {', '.join(unused)}.")
        if report.passed and order == 2:
            _second_order(first, report)
    return report.or_raise()


def _second_order(first: Comparison[GraphFunction], report: Report) -> None:
    culprit = functools.cache(lambda: rule_without_derivative(first.function, first.rtol))
    try:
        second = second_order(first)
    except UnsupportedError as error:
        if (cause := culprit()) is None:
            raise
        report.failure = f"Its second derivative raised: {error}"
        report.faults.append(Fault("wrong rule", cause.text, "", np.nan, np.nan, cause.node))
    else:
        _tally(second, report, 2, culprit)


def _refuse_stale_graph(function: GraphFunction, started: int) -> None:
    """A part of the graph that was computed before the check cannot follow the perturbations."""
    for node in dependents_of(function.base.root, function.weights.values()):
        if node.op is not None and node.order < started:
            raise ArgumentError(
                f"The function uses a Tensor (from {node.op.name}) that was computed from wrt "
                "before the check. Do the whole forward pass inside the function."
            )


def _tally(
    comparison: Comparison[GraphFunction],
    report: Report,
    order: int,
    culprit: Callable[[], Cause | None],
) -> None:
    """Add the outcomes of one order to the report, up to the first fault.

    ``culprit`` finds a rule that goes wrong on Tensors.
    """
    function, test_rules = comparison.function, rule_tests(comparison)
    counted = function.starts[-order]  # the cotangent of order 2 is not one of the user's elements
    checked = 0
    for positions, reason, mismatch in comparison.judgements():
        if mismatch is not None:
            cause = blame(comparison, mismatch, test_rules)
            if isinstance(cause, Cause) and cause.may_be_a_rule:
                cause = culprit() or cause
            if isinstance(cause, Fault) or cause.kind is not None:
                _fail(report, comparison, mismatch, order, cause)
                return
            reason = cause.text
        positions = positions[positions < counted]
        if not reason:
            checked += len(positions)
        elif len(positions):
            k, element = function.locate(int(positions.min()))
            label = function.variables[k].label
            report.add_skip(Skip(label, element, len(positions), reason, order))

    report.checked += checked
    if faults := test_rules():  # a fault that is too small to show beside the rest of the function
        report.faults.append(faults[0])
        report.failure = "The gradient of the whole function does not show it at this point."
    elif counted and not checked:
        report.failure = (
            f"Nothing was checked{at_order(order)}: every element was skipped. Try another point."
        )


def _fail(
    report: Report,
    comparison: Comparison[GraphFunction],
    mismatch: Mismatch,
    order: int,
    cause: Fault | Cause,
) -> None:
    function, output = comparison.function, mismatch.output
    element = function.locate(mismatch.position)[1]
    expected, actual = mismatch.expected, mismatch.actual
    if output is None:
        slope = f"∂(Σ g·{'f' if order == 1 else '∇f'})/∂{element}, for a random g,"
    elif order == 1:
        slope = f"∂{element_name('f', comparison.value.shape, output)}/∂{element}"
    else:
        slope = f"∂²(Σ g·f)/∂{function.locate(output)[1]}∂{element}, for a random g,"
    report.failure = (
        f"At {element} = {function.point[mismatch.position]:.6g}, {slope} should be {expected:.7g} "
        f"(finite differences) and is {actual:.7g} (backpropagation)."
    )
    if isinstance(cause, Fault):
        report.faults.append(cause)
        return
    assert cause.kind is not None
    report.faults.append(Fault(cause.kind, cause.text, element, expected, actual, cause.node))
    if cause.site is not None:
        file, line = os.path.basename(cause.site[0]), cause.site[1]
        report.notes.append(f"That {report.faults[0].operation} is in {file}, line {line}.")
