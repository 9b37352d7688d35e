"""``check_grad`` at inputs that Hypothesis searches for."""

import random
from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import NoSuchExample

from tinygrad_rl.checking import Report, check_grad
from tinygrad_rl.checking.differences import RTOL
from tinygrad_rl.errors import ArgumentError, GradientError
from tinygrad_rl.ops.shapes import Shape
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
    reports: list[Report] = []

    def report_at(inputs: Sequence[Any]) -> Report:
        try:
            return check_grad(f, *inputs, order=order, hold_detached=hold_detached, rtol=rtol)
        except GradientError as error:
            return error.report  # type: ignore[no-any-return]
        except (ValueError, TypeError, IndexError) as error:
            error.add_note(
                f"check_op tried the shapes {[x.shape for x in inputs]}. If the function needs "
                "others, give them, as in shapes=[(2, 3), (3,)]."
            )
            raise

    def fails(inputs: Sequence[Any]) -> bool:
        reports.append(report_at(inputs))
        return reports[-1].fault is not None

    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=max_examples,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    try:
        inputs = hypothesis.find(
            _inputs(n_inputs, domain, shapes), fails, settings=settings, random=random.Random(seed)
        )
    except NoSuchExample:
        return _summary(reports, order).or_raise()
    report = report_at(inputs)
    report.inputs = inputs
    report.notes.append(
        f"The simplest failing input: {', '.join(repr(x.tolist()) for x in inputs)}"
    )
    return report.or_raise()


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


def _summary(reports: Sequence[Report], order: int) -> Report:
    """Add the reports up. An input at which all was skipped is no failure, unless all are such."""
    total = Report(order, checked=sum(report.checked for report in reports))
    for report in reports:
        for skip in report.skips:
            total.add_skip(skip._replace(element=""))
    total.notes.append(f"Tried {len(reports)} inputs.")
    if not any(report.passed and report.checked for report in reports):
        total.failure = "Nothing was checked: every input was skipped or empty. Try another domain."
    return total
