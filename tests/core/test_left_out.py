"""What does not reach the result gives exactly 0: eagerly, at higher order and compiled."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rl as tg
from tests.primitive_cases import CASES
from tinygrad_rl import nn
from tinygrad_rl.core.graph import share_of
from tinygrad_rl.operation import PRIMITIVES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
NAN, INF = np.nan, np.inf
ROWS = np.array([[1.0, 2.0], [NAN, INF]])
root = tg.primitive("root", np.sqrt, lambda g, y, x: g / (2 * y), elementwise=True)
row_sums = tg.primitive("row_sums", lambda x: (x * x).sum(1), lambda g, y, x: 2 * g[:, None] * x)

# A function, a point, and the gradient and the diagonal of the Hessian there.
CASES_BY_HAND = {
    "relu": (lambda x: np.sqrt(tg.relu(x)).sum(), [-3, 4], [0, 0.25], [0, -1 / 32]),
    "behind relu": (lambda x: tg.relu(np.log(x)).sum(), [0, 4], [0, 0.25], [0, -1 / 16]),
    "index": (lambda x: np.log(x)[1], [0, 4], [0, 0.25], [0, -1 / 16]),
    "slice": (lambda x: np.sqrt(x)[1:].sum(), [-1, 4], [0, 0.25], [0, -1 / 32]),
    "only the second slope is inf": (lambda x: (x**1.5)[1], [0, 4], [0, 3], [0, 0.375]),
    "maximum": (lambda x: np.maximum(np.sqrt((x * x).sum()), 1e-6), [0, 0], [0, 0], [0, 0]),
    "minimum": (lambda x: np.minimum(1 / x, 9.0).sum(), [0, 2], [0, -0.25], [0, 0.25]),
    "clip": (lambda x: np.clip(np.log(x), -5, 5).sum(), [0, 4], [0, 0.25], [0, -1 / 16]),
    "after clip": (lambda x: np.sqrt(np.clip(x, 0, 9)).sum(), [-1, 4], [0, 0.25], [0, -1 / 32]),
    "max": (lambda x: np.log(x).max(), [0, 4], [0, 0.25], [0, -1 / 16]),
    "sort": (lambda x: np.sort(np.sqrt(x))[-1], [4, 0], [0.25, 0], [-1 / 32, 0]),
    "where": (lambda x: np.where(x > 0, np.sqrt(x), 0).sum(), [-4, 4], [0, 0.25], [0, -1 / 32]),
    "rows of a product": (lambda w: ((ROWS @ w) ** 2)[0], [1, 1], [6, 12], [2, 8]),
    "columns of a product": (lambda x: ((x @ ROWS.T) ** 2)[0], [1, 1], [6, 12], [2, 8]),
    "broadcast": (lambda w: ((ROWS * w) ** 2)[0].sum(), [1, 1], [2, 8], [2, 8]),
    "cumprod": (lambda x: np.cumprod(x)[1], [2, 3, NAN], [3, 2, 0], [0, 0, 0]),
    "cumsum": (lambda x: np.cumsum(np.log(x))[0], [4, 0], [0.25, 0], [-1 / 16, 0]),
    "stack": (lambda x: np.stack([x, np.log(x)])[0].sum(), [0, 4], [1, 1], [0, 0]),
    "det": (lambda x: np.linalg.det(x[:, None, None] * np.eye(2))[0], [3, NAN], [6, 0], [2, 0]),
    "row by row": (
        lambda x: sum(list(np.log(x))[1:]),
        [0, 1, 2],
        [0, 1, 0.5],
        [0, -1, -0.25],
    ),
    "a user's elementwise": (lambda x: root(x)[1], [0, 4], [0, 0.25], [0, -1 / 32]),
    "a user's reduction": (lambda w: row_sums(ROWS * w)[0], [1, 1], [2, 8], [2, 8]),
    "an ignored label": (
        lambda w: nn.cross_entropy(ROWS * w, [0, -1], ignore_index=-1),
        [0, 0],
        [-0.5, 1],
        [0.25, 1],
    ),
}


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CASES_BY_HAND)
def test_an_element_that_is_left_out_gets_zero(name, wrap):
    f, x, gradient, curvature = CASES_BY_HAND[name]
    x = np.array(x, float)
    assert_allclose(wrap(tg.grad(f))(x), gradient, rtol=1e-12)
    assert_allclose(np.diag(wrap(tg.hessian(f))(x)), curvature, rtol=1e-12)


def test_backward_clears_the_nodes_in_between_too():
    x = tg.Tensor([0.0, 4.0], requires_grad=True)
    doubled = 2 * x
    np.log(doubled)[1].backward()
    assert (x.grad.tolist(), doubled.grad.tolist()) == ([0, 0.25], [0, 0.125])


def test_a_compiled_step_is_right_on_the_calls_before_and_after_one_with_a_nan():
    step = tg.jit(tg.grad(lambda x: np.sqrt(tg.relu(x)).sum()))
    results = [step(np.array(x)).tolist() for x in ([1.0, 4.0], [-3.0, 4.0], [4.0, 1.0])]
    assert results == [[0.5, 0.25], [0, 0.25], [0.25, 0.5]]


@pytest.mark.parametrize("treat", [np.nan_to_num, np.asarray_chkfinite])
def test_a_users_rule_that_clears_or_refuses_nan_keeps_its_gradient(treat):
    checked = tg.primitive("checked", treat, lambda g, y, x: g)
    double = tg.primitive("double", lambda x: 2 * x, lambda g, y, x: 2 * checked(g))
    assert tg.hessian(lambda x: double(x * x)[0])([1.0, 2.0]).tolist() == [[4, 0], [0, 0]]


def test_one_row_of_a_jacobian_does_not_spoil_the_others():
    assert tg.jacobian(np.sqrt)([0.0, 4.0]).tolist() == [[INF, 0], [0, 0.25]]


@pytest.mark.parametrize(
    "f",
    [
        lambda x: (np.sqrt(x) ** 2)[0],
        lambda x: (0 * np.sqrt(x))[0],
        lambda x: (np.sqrt(x) @ np.array([[0.0, 1.0], [1.0, 1.0]]))[0],
        lambda x: (tg.relu(np.log(x - 1)) ** 2)[0],  # relu passes a NaN on, so it must show
        lambda x: (np.maximum(np.log(x - 1), 0) ** 2)[0],
    ],
)
def test_what_reaches_the_result_keeps_its_nan(f):
    assert np.isnan(tg.grad(f)([0.0, 4.0])[0])


@pytest.mark.parametrize("name", [name for name, op in PRIMITIVES.items() if op.differentiable])
@given(data=st.data())
def test_a_call_that_is_left_out_changes_no_gradient(name, data):
    """One copy of a call counts. Beside it stands one on NaNs, which shares the variables."""
    call = data.draw(CASES[name])

    def kept(*xs):
        return np.sin(call(*xs)).sum()

    def beside_a_dead_one(*xs):
        return np.stack([kept(*xs), kept(*[x * NAN for x in xs])])[0]

    every = tuple(range(len(call.arrays)))
    expected = tg.grad(kept, every)(*call.arrays)
    assume(all(np.isfinite(g).all() for g in expected))
    for ours, right in zip(tg.grad(beside_a_dead_one, every)(*call.arrays), expected, strict=True):
        assert_array_equal(ours, right)


@pytest.mark.parametrize("name", [name for name, op in PRIMITIVES.items() if op.chosen])
@given(data=st.data())
def test_an_input_is_chosen_just_where_its_slope_is_not_zero(name, data):
    call = data.draw(CASES[name])
    # Rounded, so that ties and bounds come up.
    y = call(*[tg.Tensor(np.round(x), requires_grad=True) for x in call.arrays])
    for position in call.positions:
        slopes = share_of(y, np.ones(y.shape), position)
        assert_array_equal(np.broadcast_to(y.op.chosen(position, *y.saved), y.shape), slopes != 0)
