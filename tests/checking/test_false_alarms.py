"""Seeded checks of correct rules: primitives, random graphs and random networks."""

from collections import Counter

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
