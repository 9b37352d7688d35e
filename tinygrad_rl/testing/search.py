"""The checks at inputs that Hypothesis searches for."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
import numpy as np
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from tinygrad_rl import checking
from tinygrad_rl.arguments import whole
from tinygrad_rl.checking import Report, check_grad
from tinygrad_rl.checking.differences import RTOL
from tinygrad_rl.errors import ArgumentError, GradientError
from tinygrad_rl.ops.shapes import Shape
from tinygrad_rl.testing.signatures import Signature
from tinygrad_rl.testing.values import DOMAIN, Domain, arrays, broadcastable_shapes, is_bounds

Shapes = Sequence[Shape] | st.SearchStrategy[Sequence[Shape]]


def check_op(
    f: Callable[..., Any],
    n_inputs: int = 1,
    *,
    domain: Domain | Sequence[Domain] = DOMAIN,
    shapes: Shapes | None = None,
    order: int = 1,
    hold_detached: bool = False,
    rtol: float = RTOL,
    max_examples: int = 200,
    seed: int = 0,
) -> Report:
    """Check the gradient of f at many inputs, and shrink a failure to the simplest one.

    ``domain`` is (low, high) or a strategy for one number; a list gives one for each input.
    ``shapes`` lists the shape of each input, or is a strategy for such lists. By default they
    are small and broadcast together. A failure's inputs are in ``error.report.inputs``.

    >>> import numpy as np
    >>> check_op(np.log, domain=(0.1, 10), order=2, max_examples=10).passed
    True
    """
    if n_inputs < 1 or max_examples < 1:
        raise ArgumentError(
            f"check_op needs at least one input and one example, and got n_inputs={n_inputs}, "
            f"max_examples={max_examples}."
        )

    def check(*inputs: Any) -> Report:
        return check_grad(f, *inputs, order=order, hold_detached=hold_detached, rtol=rtol)

    advice = "If the function needs others, give them, as in shapes=[(2, 3), (3,)]."
    return _search(check, _inputs(n_inputs, domain, shapes), advice, max_examples, seed).or_raise()


def check_backward(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    /,
    *args: Any,
    domain: Domain = (-3, 3),
    max_side: int = 4,
    rtol: float = RTOL,
    max_examples: int = 50,
    seed: int = 0,
    **kwargs: Any,
) -> Report:
    """Do ``tg.check_backward`` at many shapes and values, and shrink a failure to the simplest.

    Text stands for an array: "N D" has two axes, and a name has one length throughout a call.
    "N < C" holds N integers below C. A strategy is drawn from, and anything else is passed on.

    >>> forward = lambda x, w: (x @ w, (x, w))
    >>> backward = lambda dout, cache: (dout @ cache[1].T, cache[0].T @ dout)
    >>> check_backward(forward, backward, "N D", "D M", max_examples=10).passed
    True
    """

    def check(*inputs: Any) -> Report:
        return checking.check_backward(forward, backward, *inputs, rtol=rtol, **kwargs)

    signature = Signature(args, domain, max_side)
    advice = 'If it needs longer axes, add to them, as in "N C H+2 W+2".'
    report = _search(check, signature.strategy(), advice, max_examples, seed)
    if report.faults:
        # Among zeros and axes of length 1 many patterns look alike, so name them elsewhere.
        typical = signature.typical(report.inputs, np.random.default_rng(seed))
        try:
            check(*typical)
        except GradientError as error:
            if error.report.faults:
                shapes = ", ".join(str(x.shape) for x in typical if isinstance(x, np.ndarray))
                error.report.notes += [f"That is at the shapes {shapes}.", report.notes[-1]]
                error.report.inputs, report = report.inputs, error.report
        except (ValueError, TypeError, IndexError):
            pass  # the function does not take those shapes, and the report stands as it is
    return report.or_raise()


def _search(
    check: Callable[..., Report],
    strategy: st.SearchStrategy[tuple[Any, ...]],
    advice: str,
    max_examples: int,
    seed: int,
) -> Report:
    """Return the sum of a check's reports, or that of the simplest inputs with a fault."""
    reports: list[Report] = []

    def report_at(inputs: Sequence[Any]) -> Report:
        try:
            return check(*inputs)
        except GradientError as error:
            return error.report  # type: ignore[no-any-return]
        except (ValueError, TypeError, IndexError) as error:
            shapes = [x.shape for x in inputs if isinstance(x, np.ndarray)]
            error.add_note(f"The search tried the shapes {shapes}. {advice}")
            raise

    def fails(inputs: Sequence[Any]) -> bool:
        reports.append(report_at(inputs))
        return reports[-1].fault is not None

    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=whole("max_examples", max_examples),
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    try:
        inputs = hypothesis.find(strategy, fails, settings=settings, random=random.Random(seed))
    except NoSuchExample:
        return _summary(reports)
    report = report_at(inputs)
    report.inputs = inputs
    shown = (repr(x.tolist() if isinstance(x, np.ndarray) else x) for x in inputs)
    report.notes.append(f"The simplest failing input: {', '.join(shown)}")
    return report


def check_example(f: Callable[..., Any], *arrays: Any, **settings: Any) -> Report:
    """Do ``check_grad`` inside ``@given``: an example where all is skipped is discarded.

    Hypothesis favours zeros and ties, where a correct function may have nothing but kinks. If it
    has to discard most examples, it fails the test.
    """
    try:
        return check_grad(f, *arrays, **settings)
    except GradientError as error:
        hypothesis.assume(error.report.fault is not None or not error.report.skips)
        raise


def _inputs(count: int, domain: Any, shapes: Shapes | None) -> st.SearchStrategy[tuple[Any, ...]]:
    several = isinstance(domain, (list, tuple)) and not is_bounds(domain)
    domains = domain if several else [domain] * count
    if shapes is None:
        shapes = broadcastable_shapes(count, max_dims=2, max_side=4)
    elif count == 1 and isinstance(shapes, tuple) and all(type(n) is int for n in shapes):
        shapes = [shapes]

    def filled(drawn: Sequence[Shape]) -> st.SearchStrategy[tuple[Any, ...]]:
        if len(drawn) != count or len(domains) != count:
            raise ArgumentError(
                f"check_op needs a shape and a domain for each of n_inputs={count}, and got "
                f"shapes={drawn!r} and domain={domain!r}."
            )
        return st.tuples(*[arrays(s, domain=d) for s, d in zip(drawn, domains, strict=True)])

    return shapes.flatmap(filled) if isinstance(shapes, st.SearchStrategy) else filled(shapes)


def _summary(reports: Sequence[Report]) -> Report:
    """Add the reports up. An input at which all was skipped is no failure, unless all are such."""
    total = Report(reports[0].order, checked=sum(report.checked for report in reports))
    for report in reports:
        for skip in report.skips:
            total.add_skip(skip._replace(element=""))
        total.verdicts |= {k: x for k, x in report.verdicts.items() if x == "right"}
    total.notes.append(f"Tried {len(reports)} inputs.")
    if not any(report.passed and report.checked for report in reports):
        total.failure = "Nothing was checked: every input was skipped or empty. Try another domain."
    return total
