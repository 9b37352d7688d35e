"""``check_grad``: its arguments, and the verdict."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.checking.causes import Cause, cause_of
from tinygrad_rl.checking.comparison import Comparison, Mismatch
from tinygrad_rl.checking.report import Fault, Report, Skip, at_order
from tinygrad_rl.checking.rules import RTOL, rule_without_derivative, wrong_rules
from tinygrad_rl.checking.subject import (
    Subject,
    Variable,
    element_name,
    gradient_of,
    with_constants_held,
)
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.graph import dependents_of
from tinygrad_rl.core.structure import leaves_of, rebuilt
from tinygrad_rl.errors import ArgumentError, UnsupportedError
from tinygrad_rl.ops.operands import real_array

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
        _check(_subject(f, arrays, wrt), report, hold_detached, rtol, np.random.default_rng(seed))
    return report.or_raise()


def _subject(f: Callable[..., Any], arrays: Sequence[Any], wrt: Any) -> Subject:
    if isinstance(f, Tensor) or not callable(f):
        raise ArgumentError(
            f"check_grad needs a function to call again and again, and got a {type(f).__name__}. "
            "Write check_grad(lambda: loss(net), wrt=net.parameters())."
        )
    arguments = [
        Variable(label, real_array(x.data if isinstance(x, Tensor) else x, np.float64))
        for name, array in zip(_argument_names(f, len(arrays)), arrays, strict=True)
        for label, x in _labelled(name, array)
    ]
    variables = arguments + _weights(wrt)
    if not variables:
        raise ArgumentError(
            "check_grad has nothing to differentiate by. Give arrays for f, or wrt= with at least "
            "one Parameter that is not frozen."
        )

    def function(leaves: Sequence[Tensor]) -> Tensor:
        remaining = iter(leaves)
        result = f(*[rebuilt(array, remaining) for array in arrays])
        if result is None:
            raise ArgumentError("The function returned None. Return a number or an array.")
        parts = [as_tensor(part) for part in leaves_of(result)]
        return parts[0] if len(parts) == 1 else as_tensor(np.concatenate(parts, axis=None))

    return Subject(function, variables)


def _argument_names(f: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # some of NumPy's functions do not tell
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(names) >= count:
        return names[:count]
    return ["x"] if count == 1 else [f"x{k}" for k in range(count)]


def _labelled(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the arrays in an argument, each with its path: params['w']."""
    leaves = leaves_of(value)
    if len(leaves) == 1 and leaves[0] is value:
        yield label, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from _labelled(f"{label}[{key!r}]", item)


def _weights(wrt: Any) -> list[Variable]:
    if hasattr(wrt, "parameters"):
        wrt = wrt.parameters()
    given = wrt if isinstance(wrt, Iterable) and not isinstance(wrt, Tensor) else [wrt]
    entries = given.items() if isinstance(given, Mapping) else ((None, x) for x in given)
    labels: dict[Tensor, str] = {}
    taken: set[str] = set()
    for k, (key, leaf) in enumerate([] if wrt is None else entries):
        if not isinstance(leaf, Tensor) or leaf.op is not None:
            got = "a computed Tensor" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise ArgumentError(
                f"wrt takes Parameters and other leaf Tensors, and got {got}. Pass plain values "
                "as arguments: check_grad(f, x)."
            )
        if leaf.requires_grad and leaf not in labels:
            label = str(key or leaf.name or f"wrt[{k}]")
            labels[leaf] = f"wrt[{k}]" if label in taken else label
            taken.add(label)
    return [Variable(label, leaf.data, leaf) for leaf, label in labels.items()]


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
    """Add the outcomes of one order to the report, up to the first fault."""
    subject, root, rtol = comparison.subject, comparison.base.root, comparison.rtol
    own_faults = wrong_rules(root, rtol=rtol)
    sampled = functools.cache(lambda: wrong_rules(root, builtins=True, rtol=rtol))
    counted = subject.starts[-order]  # the cotangent of order 2 is not one of the user's elements
    checked = 0

    for positions, reason, mismatch in comparison.outcomes():
        if mismatch is not None:
            faults = own_faults or sampled()
            cause = None if faults else cause_of(comparison, mismatch)
            if cause is None or cause.kind is not None:
                if cause is None:
                    faults = faults or wrong_rules(root, builtins=True, sample=None, rtol=rtol)
                elif cause.kind == "cut" and (node := culprit()) is not None:
                    cause = _on_tensors(node)
                _fail(report, comparison, mismatch, order, faults[0] if faults else cause)
                return
            reason = cause.text
        positions = positions[positions < counted]
        if not reason:
            checked += len(positions)
        elif len(positions):
            k, element = subject.locate(int(positions.min()))
            report.add_skip(
                Skip(subject.variables[k].label, element, len(positions), reason, order)
            )

    report.checked += checked
    if own_faults:
        report.fault = own_faults[0]
        report.failure = "The gradient of the whole function does not show it at this point."
    elif counted and not checked:
        report.failure = (
            f"Nothing was checked{at_order(order)}: every element was skipped. Try another point."
        )


def _fail(
    report: Report,
    comparison: Comparison,
    mismatch: Mismatch,
    order: int,
    cause: Fault | Cause | None,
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
    if not isinstance(cause, Fault):
        kind, text, node = cause or (
            None,
            "The gradient is wrong, and no one rule is at fault.",
            None,
        )
        cause = Fault(kind or "unexplained", text, element, expected, actual, node)
    report.fault = cause
