"""One judge lies beneath check_grad and explain, and it needs no Tensor."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn
from tinygrad_rl.checking.comparison import Comparison
from tinygrad_rl.checking.differences import ROUNDING
from tinygrad_rl.checking.flat_function import FlatFunction, Variable, joined, length
from tinygrad_rl.checking.graph_function import ReplayedFunction
from tinygrad_rl.checking.rerun import replay
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.state.isolation import Isolation

RNG = np.random.default_rng(0)


def sine(error):
    return tg.primitive("sine", np.sin, lambda g, out, x: g * np.cos(x) * (1 + error))


def mismatches(function):
    judgements = list(Comparison(function, np.random.default_rng(0)).judgements())
    assert not any(x.reason for x in judgements)
    return {function.locate(x.mismatch.position)[1] for x in judgements if x.mismatch}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("error", [0, 1e-8, 5e-7, 3e-6, 1e-5, -1e-5, 1e-3])
def test_a_rule_that_is_slightly_off_gets_one_verdict(error, dtype):
    net = nn.MLP([2, 3, 1], sine(error), dtype=dtype, rng=0)
    try:
        passed = tg.check_grad(lambda: net([1.0, 0.5]), wrt=net).passed
    except tg.GradientError:
        passed = False
    explained = tg.explain(net([1.0, 0.5])[0], "w_111").finite_differences.agrees
    assert passed is explained is (abs(error) < 1e-6)


def test_a_weight_that_was_assigned_between_two_uses_moves_in_both():
    w = tg.Parameter(2.0, name="w")
    first = w * w
    w.assign(5.0)
    check = tg.explain(first + w * w, w).finite_differences
    assert check.agrees and check.value == pytest.approx(2 * 2 + 2 * 5)


class Affine(FlatFunction):
    """x @ w + b in plain NumPy, with a backward pass that finds db in some way."""

    def __init__(self, reduce):
        shapes = {"x": (4, 3), "w": (3, 2), "b": (2,)}
        super().__init__([Variable(name, RNG.normal(size=s)) for name, s in shapes.items()])
        self.reduce, self.value = reduce, self.forward(self.point)

    def forward(self, point):
        x, w, b = self.split(point)
        return x @ w + b

    def backward(self, seed):
        x, w, _ = self.split(self.point)
        gradient = joined([seed @ w.T, x.T @ seed, self.reduce(seed, axis=0)])
        return gradient, ROUNDING * length(seed * self.value)


def test_a_plain_numpy_backward_pass_is_judged():
    assert mismatches(Affine(np.sum)) == set()
    assert mismatches(Affine(np.mean)) == {"b[0]", "b[1]"}


@pytest.mark.parametrize(("error", "wrong"), [(0, set()), (1e-4, {"z[1, 2]"})])
def test_a_whole_tensor_inside_a_recorded_graph_is_judged(error, wrong):
    errors = np.zeros((2, 3))
    errors[1, 2] = error
    z = tg.Parameter(RNG.normal(size=(2, 3))) * 0.5
    nodes = nodes_of(np.sum(sine(errors)(z)))
    with Isolation() as isolation:
        assert mismatches(ReplayedFunction(nodes, {z: Variable("z", z.data)}, isolation)) == wrong


def test_replay_gives_what_a_change_reaches_and_leaves_the_graph():
    a, b = tg.Parameter(2.0), tg.Parameter(3.0)
    square = b * b
    root = a * square + a.detach()
    values = replay(nodes_of(root), {a: np.float64(10)})
    assert (values[root], square in values, root.item()) == (92, False, 20)
