"""``check_grad``: compare each order, find the cause of a mismatch, and report."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from tinygrad_rl.checking.causes import Cause, cause_of
from tinygrad_rl.checking.comparison import Comparison, Mismatch
from tinygrad_rl.checking.graph_function import (
    Subject,
    element_name,
    gradient_of,
    with_constants_held,
)
from tinygrad_rl.checking.report import Fault, Report, Skip, at_order
from tinygrad_rl.checking.rule_checks import RTOL, rule_without_derivative, wrong_rules
from tinygrad_rl.checking.variables import subject_of
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import dependents_of
from tinygrad_rl.errors import ArgumentError, UnsupportedError

_UNEXPLAINED = Cause("unexplained", "The gradient is wrong, but no single rule could be blamed.")
_ON_TENSORS = (
    "cannot be differentiated again. Write it with NumPy functions of g, out and the inputs, "
    "which are Tensors at second order: no .data, .item() or np.asarray."
)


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
    report = Report(order)
    with np.errstate(all="ignore"):
        _check(subject_of(f, arrays, wrt), report, hold_detached, rtol, np.random.default_rng(seed))
    return report.or_raise()


def _check(
    subject: Subject, report: Report, hold: bool, rtol: float, rng: np.random.Generator
) -> None:
    started = Tensor(0.0).order
    first = Comparison(with_constants_held(subject) if hold else subject, rng, rtol)
    _refuse_stale_graph(subject, started)
    if not first.is_repeatable():
        raise ArgumentError(
            "The function gave two results for the same input, so it has no finite differences. "
            "Draw random numbers and change state outside it, or seed a new generator inside it."
        )
    unused = [
        x.label for x in subject.variables if x.leaf is not None and x.leaf not in subject.used
    ]
    _tally(first, report, 1, lambda: None)
    if report.passed and len(unused) == len(subject.variables):
        report.failure = "Nothing was checked: the function uses none of the tensors in wrt."
    elif report.passed and unused:
        report.notes.append(f"The function does not use {', '.join(unused)}.")
    if not report.passed or report.order == 1:
        return

    culprit = functools.cache(lambda: rule_without_derivative(first.base.root, rtol))
    try:
        second = Comparison(gradient_of(first.subject, first.claim.seed, first.live), rng, rtol)
    except UnsupportedError as error:
        if (node := culprit()) is None:
            raise
        report.failure = f"Its second derivative raised: {error}"
        report.fault = Fault("wrong rule", _on_tensors(node).text, "", np.nan, np.nan, node)
    else:
        _tally(second, report, 2, culprit)


def _refuse_stale_graph(subject: Subject, started: int) -> None:
    """A part of the graph that was computed before the check cannot follow the perturbations."""
    weights = [x.leaf for x in subject.variables if x.leaf is not None]
    if weights:
        for node in dependents_of(subject.run(subject.point).root, weights):
            if node.op is not None and node.order < started:
                raise ArgumentError(
                    f"The function uses a Tensor (from {node.op.name}) that was computed from wrt "
                    "before the check. Do the whole forward pass inside the function."
                )


def _on_tensors(node: Tensor) -> Cause:
    assert node.op is not None
    return Cause("wrong rule", f"The rule of {node.op.name} {_ON_TENSORS}", node)


def _tally(
    comparison: Comparison, report: Report, order: int, culprit: Callable[[], Tensor | None]
) -> None:
    """Add the outcomes of one order to the report, up to the first fault.

    ``culprit`` finds a node whose rule goes wrong on Tensors.
    """
    subject = comparison.subject
    test_rules = functools.cache(
        functools.partial(wrong_rules, comparison.base.root, rtol=comparison.rtol)
    )

    def blame(mismatch: Mismatch) -> Fault | Cause:
        """Try the explanations from the cheapest to the dearest."""
        if faults := test_rules() or test_rules(builtins=True):
            return faults[0]
        cause = cause_of(comparison, mismatch)
        if cause is None:
            faults = test_rules(builtins=True, sample=None)
            return faults[0] if faults else _UNEXPLAINED
        if cause.may_be_a_rule and (node := culprit()) is not None:
            return _on_tensors(node)
        return cause

    counted = subject.starts[-order]  # the cotangent of order 2 is not one of the user's elements
    checked = 0
    for positions, reason, mismatch in comparison.outcomes():
        if mismatch is not None:
            cause = blame(mismatch)
            if isinstance(cause, Fault) or cause.kind is not None:
                _fail(report, comparison, mismatch, order, cause)
                return
            reason = cause.text
        positions = positions[positions < counted]
        if not reason:
            checked += len(positions)
        elif len(positions):
            k, element = subject.locate(int(positions.min()))
            label = subject.variables[k].label
            report.add_skip(Skip(label, element, len(positions), reason, order))

    report.checked += checked
    if faults := test_rules():  # a fault that is too small to show beside the rest of the function
        report.fault = faults[0]
        report.failure = "The gradient of the whole function does not show it at this point."
    elif counted and not checked:
        report.failure = (
            f"Nothing was checked{at_order(order)}: every element was skipped. Try another point."
        )


def _fail(
    report: Report, comparison: Comparison, mismatch: Mismatch, order: int, cause: Fault | Cause
) -> None:
    subject, output = comparison.subject, mismatch.output
    element = subject.locate(mismatch.position)[1]
    expected, actual = mismatch.expected, mismatch.actual
    if output is None:
        slope = f"∂(Σ g·{'f' if order == 1 else '∇f'})/∂{element}, for a random g,"
    elif order == 1:
        slope = f"∂{element_name('f', comparison.value.shape, output)}/∂{element}"
    else:
        slope = f"∂²(Σ g·f)/∂{subject.locate(output)[1]}∂{element}, for a random g,"
    report.failure = (
        f"At {element} = {subject.point[mismatch.position]:.6g}, {slope} should be {expected:.7g} "
        f"(finite differences) and is {actual:.7g} (backpropagation)."
    )
    if isinstance(cause, Fault):
        report.fault = cause
        return
    assert cause.kind is not None
    report.fault = Fault(cause.kind, cause.text, element, expected, actual, cause.node)
    if cause.line is not None:
        report.notes.append(f"That {report.fault.operation} is in {cause.line}.")
