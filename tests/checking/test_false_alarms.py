"""Seeded checks of correct rules: primitives, random graphs and random networks."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.primitive_cases import CASES
from tinygrad_rl.testing import expression_graphs, networks

# Each strategy draws (f, arrays, wrt).
SOURCES = {
    "primitives": (0.6, st.one_of(*CASES.values()).map(lambda call: (call, call.arrays, None))),
    "graphs": (0.3, expression_graphs().map(lambda f: (f, f.inputs, None))),
    "networks": (0.1, networks().map(lambda net: (net.model, [net.x], net.model.parameters()))),
}


@pytest.mark.parametrize("total", [400, pytest.param(10_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("source", SOURCES)
def test_correct_rules_raise_no_alarm_at_either_order(source, total):
    share, strategy = SOURCES[source]
    counts = Counter()

    @seed(0)
    @settings(max_examples=round(share * total), phases=[Phase.generate, Phase.shrink])
    @given(strategy)
    def check(drawn):
        f, arrays, wrt = drawn
        try:
            report = tg.check_grad(f, *arrays, wrt=wrt, order=2)
        except tg.GradientError as error:
            report = error.report
        assert report.fault is None, report
        counts.update(checks=1, all_skipped=int(not report.passed))
        counts.update(elements_checked=report.checked, elements_skipped=report.skipped)

    check()
    print(source, dict(counts))
    assert counts["checks"] == round(share * total)
    assert counts["elements_skipped"] < 0.15 * counts["elements_checked"]


def fault_of(f, *arrays):
    try:
        return tg.check_grad(f, *arrays).fault
    except tg.GradientError as error:
        return error.report.fault


def test_matrices_whose_entries_span_thirty_orders_of_magnitude_raise_no_alarm():
    rng = np.random.default_rng(0)
    for _ in range(100):
        a, b = (rng.normal(size=s) * 10.0 ** rng.integers(-15, 16, s) for s in ((3, 3), 3))
        if np.linalg.det(a):
            assert fault_of(np.linalg.inv, a) is fault_of(np.linalg.det, a) is None
            assert fault_of(np.linalg.solve, a, b) is None


@pytest.mark.parametrize("x", [5.0, -65.38])
def test_a_remainder_by_less_than_the_rounding_of_x_raises_no_alarm(x):
    for period in [*np.geomspace(1e-24, 1e-6, 19), 2.0**-64]:
        assert fault_of(np.remainder, x, period) is fault_of(np.fmod, x, period) is None
