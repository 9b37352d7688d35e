"""``check_backward``: judge each gradient of a hand-written backward pass, and name its fault."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tinygrad_rl.arguments import number
from tinygrad_rl.checking.comparison import Comparison, Mismatch
from tinygrad_rl.checking.differences import RTOL
from tinygrad_rl.checking.error_patterns import Pattern, pattern_of
from tinygrad_rl.checking.evidence import Evidence
from tinygrad_rl.checking.flat_function import Array, Variable, element_name
from tinygrad_rl.checking.hand_written import BackwardRaisedError, HandWritten, OneGradient
from tinygrad_rl.checking.report import Fault, Report, Skip
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.state.isolation import Isolation


def check_backward(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    /,
    *args: Any,
    rtol: float = RTOL,
    seed: int = 0,
    **kwargs: Any,
) -> Report:
    """Compare a backward pass in plain NumPy with finite differences of its forward pass.

    They are called as ``out, cache = forward(*args, **kwargs)`` and ``backward(dout, cache)``,
    which returns a gradient for each array of floats, in order. Both get copies, in float64.

    Return a report, or raise a ``GradientError`` whose ``.report.faults`` has each wrong gradient.

    >>> check_backward(lambda x: (x * x, x), lambda dout, x: 2 * x * dout, [1.0, 3.0])
    Gradient check passed: 2 checked, 0 skipped.
    """
    if not (callable(forward) and callable(backward)):
        raise ArgumentError(
            "check_backward needs two functions and then forward's arguments, as in "
            f"check_backward(forward, backward, x, w, b), and got a {type(forward).__name__} and a "
            f"{type(backward).__name__}. For one function that returns (loss, dx), write "
            "check_backward(softmax_loss, lambda dx: dx, x, y)."
        )
    if not 0 < number("rtol", rtol) < 1:
        raise ArgumentError(f"rtol must lie between 0 and 1, and got {rtol!r}.")
    try:
        with np.errstate(all="ignore"), Isolation(forward, backward, args, kwargs) as isolation:
            passes = HandWritten(forward, backward, args, kwargs, isolation)
            report = _report_on(passes, np.random.default_rng(seed), rtol)
    except BackwardRaisedError as raised:
        cause, names = raised.__cause__, raised.args[0]
        report = Report(1, failure=f"backward raised {type(cause).__name__}: {cause}")
        for name in names:
            report.verdicts[name] = "wrong"
            message = f"The gradient of {name} was not returned."
            report.faults.append(Fault("raised", message, name, math.nan, math.nan, None, name))
        return report.or_raise(cause)
    return report.or_raise()


def _report_on(passes: HandWritten, rng: np.random.Generator, rtol: float) -> Report:
    report = Report(1)
    if not np.array_equal(passes.output({}), passes.value, equal_nan=True):
        raise ArgumentError(
            "forward gave two results for the same input, so it has no finite differences. "
            "Draw its random numbers from a generator that is made outside it or has a seed."
        )
    for variable in passes.variables:
        report.verdicts[variable.label] = _judged(passes, variable, report, rng, rtol)
    report.notes += [
        f"Not checked: {name}, for which backward gives no gradient." for name in passes.left_out
    ]
    unknown = [label for label, verdict in report.verdicts.items() if verdict == "unknown"]
    if report.faults:
        wrong = ", ".join(fault.variable for fault in report.faults)
        report.failure = f"The backward pass is wrong for {wrong}."
    elif unknown or not report.checked:
        report.failure = (
            f"Nothing was checked of {', '.join(unknown) or 'any argument'}: every element was "
            "skipped. Try another point."
        )
    return report


def _judged(
    passes: HandWritten, variable: Variable, report: Report, rng: np.random.Generator, rtol: float
) -> str:
    """Add what is found of one gradient to the report, and return its verdict."""
    label, shape = variable.label, np.shape(variable.value)

    def fail(pattern: Pattern, mismatch: Mismatch | None = None) -> str:
        message = f"The gradient of {label} {pattern.text}"
        element, expected, actual = label, math.nan, math.nan
        if mismatch is not None:
            element = element_name(label, shape, mismatch.position)
            expected, actual = mismatch.expected, mismatch.actual
            message += (
                f" For {passes.dout_text(mismatch.output)}, it is {actual:.7g} at {element}, and "
                f"should be {expected:.7g}."
            )
        report.faults.append(Fault(pattern.kind, message, element, expected, actual, None, label))
        return "wrong"

    given = passes.gradients(np.ones(passes.value.shape))[label]
    fits = isinstance(given, np.ndarray) and given.shape == shape

    def claim(seed: Array) -> Array:
        return passes.gradients(seed)[label] if fits else np.zeros(shape)

    comparison = Comparison(OneGradient(passes, variable, claim), rng, rtol)
    if not isinstance(given, np.ndarray):
        if not any(judgement.mismatch for judgement in comparison.judgements()):
            return "right"  # it has no effect on the output, as a running mean has none
        text = (
            f"is missing: backward gave {given!r:.40} in place of an array of shape {shape}. If it "
            "needs none, pass it by keyword."
        )
        return fail(Pattern("missing", text))
    if not fits:
        return fail(pattern_of(Evidence(passes, comparison, 0)))
    checked = 0
    for positions, reason, mismatch in comparison.judgements(one_by_one=False):
        if mismatch is not None:
            evidence = Evidence(passes, comparison, mismatch.position)
            return fail(pattern_of(evidence), mismatch)
        if not reason:
            checked += len(positions)
        elif len(positions):
            element = comparison.function.locate(int(positions.min()))[1]
            report.add_skip(Skip(label, element, len(positions), reason, 1))
    report.checked += checked
    return "right" if checked or not given.size else "unknown"
