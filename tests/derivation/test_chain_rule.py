"""The backward pass as slides tell it, and what it says of elements that are left out."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.derivation.reading import backward_equations, evaluate
from tinygrad_rl import nn, optim


@pytest.mark.parametrize("batch", [(), (3,)])
@settings(max_examples=6)
@given(width=st.sampled_from([1, 3, 12]), seed=st.integers(0, 99))
def test_the_numbers_of_each_backward_slide_come_to_its_result(batch, width, seed):
    net = nn.MLP([2, width, 1], "tanh", dtype=np.float64, rng=seed)
    loss = (net(np.random.default_rng(seed).normal(size=(*batch, 2))) ** 2).sum()
    worked = [sides for sides in backward_equations(tg.draw(loss, "neurons")) if len(sides) == 4]
    assert len(worked) >= 5
    for _, _, numbers, result in worked:
        terms = re.sub(r"other uses, sum = ", "", numbers).replace("e−", "e-").split(" + ")
        values = [evaluate(term, {}) for term in terms]
        assert sum(values) == pytest.approx(
            float(result.replace("−", "-")), abs=2e-3 * sum(map(abs, values))
        )


#: A function, where it is taken, and its gradient there. Some slope on the way is inf or NaN.
LEFT_OUT = {
    "relu": (lambda x: np.sqrt(tg.relu(x)).sum(), [-3.0, 4.0], [0, 0.25]),
    "index": (lambda x: np.log(x)[1], [0.0, 4.0], [0, 0.25]),
    "maximum": (lambda x: np.maximum(np.sqrt(x), 1).sum(), [0.0, 4.0], [0, 0.25]),
    "clip": (lambda x: np.clip(np.log(x), -1, 5).sum(), [0.0, 4.0], [0, 0.25]),
    "max": (lambda x: np.sqrt(x).max(), [0.0, 4.0], [0, 0.25]),
    "where": (lambda x: np.where(x > 0, np.sqrt(x), x).sum(), [-1.0, 4.0], [1, 0.25]),
    "one of two paths": (lambda x: (np.sqrt(tg.relu(x)) + 2 * x).sum(), [-3.0, 4.0], [2, 2.25]),
    "within one factor": (
        lambda x: np.maximum(np.sqrt(x), x + 1).named("m").sum(),
        [0.0, 4.0],
        [1, 1],
    ),
}


@pytest.mark.parametrize("case", LEFT_OUT)
@np.errstate(all="ignore")
def test_an_element_that_is_left_out_gives_0_whatever_its_slope(case):
    function, point, gradient = LEFT_OUT[case]
    x = tg.Parameter(np.array(point), name="x")
    for k, expected in enumerate(gradient):
        d = tg.explain(function(x), (x, k))
        assert d.value == expected and d.backprop.agrees
        assert sum(path.value for path in d.paths) + d.remainder == expected
    sheet = tg.explain_step(function(x), optim.SGD([x], lr=1))
    assert [row.gradient for row in sheet.rows] == gradient


@np.errstate(all="ignore")
def test_a_derivation_and_a_slide_say_what_was_left_out():
    x = tg.Parameter(-3.0, name="x")
    y = np.sqrt(tg.relu(x)).named("y")
    assert tg.explain(y, x).reason == "y does not depend on x here: relu leaves it out."
    last = backward_equations(tg.draw(y))[-1]
    assert last == ["∂y/∂x", "(∂y/∂v₁)·relu′(x)", "0 (left out)", "0"]


@np.errstate(all="ignore")
def test_a_mere_product_with_0_stays_nan():
    x = tg.Parameter(0.0, name="x")
    assert np.isnan(tg.explain(np.sqrt(x) ** 2, x).value)


def test_the_slope_of_a_norm_is_the_element_over_the_norm():
    x = tg.Parameter([3.0, 4.0], name="x")
    (factor,) = tg.explain(np.linalg.norm(x).named("r"), "x_1").paths[0].factors
    assert (factor.symbol, factor.value) == ("x_1/r", pytest.approx(0.6))


def test_a_delta_with_no_one_formula_is_shown_for_the_largest_path():
    net = nn.MLP([2, 3, 2], "tanh", dtype=np.float64, rng=0)
    loss = nn.cross_entropy(net([[1.0, 0.5], [0.0, 2.0]]), np.array([0, 0]))
    shown = re.search(r"such as δ_2(.)⁽¹⁾ = (.*)", tg.explain(loss, "w_111").text())
    expected = {"1": "(softmax(z_2⁽¹⁾)_1 − 1)/2", "2": "softmax(z_2⁽¹⁾)_2/2"}
    assert shown[2] == expected[shown[1]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ np.arange(8.0).reshape(4, 2),
        lambda x: np.arange(3.0) @ x,
        lambda x: np.arange(6.0).reshape(2, 3) @ x,
        lambda x: x[0, 1] @ x.swapaxes(1, 2),
        lambda x: x.prod((2, 0)),
        lambda x: x.max(1, keepdims=True),
        lambda x: x[:, :1] * x[0, :, :1],
    ],
)
def test_paths_follow_products_reductions_and_broadcasts_along_any_axis(function):
    x = tg.Parameter(np.random.default_rng(0).uniform(1, 2, (2, 3, 4)), name="x")
    loss = np.sin(function(x).named("h")).sum()
    for index in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[index] = 1e-6
        above, below = (np.sin(function(x.data + way * step)).sum() for way in (1, -1))
        assert tg.explain(loss, (x, index)).value == pytest.approx((above - below) / 2e-6, abs=1e-5)
