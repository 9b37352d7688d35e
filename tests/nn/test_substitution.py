"""A network runs on other weights, and counts as its weights under ``grad``."""

import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rl as tg
from tinygrad_rl import nn

X = np.random.default_rng(0).normal(size=(5, 2))


class Awkward(nn.Module):
    """It ties a weight, reaches a layer through a lambda, and counts its calls in a buffer."""

    def __init__(self):
        self.layers = {"a": nn.Linear(2, 2, rng=0, dtype=np.float64)}
        self.tied = [self.layers["a"].weight]
        self.last = nn.Linear(2, 1, rng=1, dtype=np.float64)
        self.head = lambda x: self.last(np.tanh(x))
        self.register_buffer("calls", 0.0)

    def forward(self, x):
        self.calls = self.calls + 1
        return self.head(self.layers["a"](x) @ self.tied[0])


def loss(net):
    return (net(X) ** 2).sum() + sum((p**2).sum() for p in net.parameters())


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "jit"])
def test_the_gradient_by_a_module_is_a_dict_of_what_backward_gives(wrap):
    net = Awkward()
    if wrap is tg.jit:  # a closure that must be rebound makes the step run eagerly
        net.head = net.last
    gradients = wrap(tg.grad(loss))(net)
    assert all(p.grad is None for p in net.parameters())
    loss(net).backward()
    assert list(gradients) == ["layers.a.weight", "layers.a.bias", "last.weight", "last.bias"]
    for name, parameter in net.named_parameters():
        assert_allclose(gradients[name].data, parameter.grad)
    assert net.calls.item() == 2


def test_modules_may_stand_anywhere_in_a_tree():
    a, b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    a.weight.assign([[2.0]])
    b.weight.assign([[3.0]])
    with tg.no_grad():
        result = tg.grad(lambda t: t["nets"][1](t["nets"][0](t["x"]))[0])(
            {"nets": [a, b], "x": [5.0]}
        )
    assert result == {"nets": [{"weight": [[15]]}, {"weight": [[10]]}], "x": [6]}


def test_functional_call_leaves_the_network_as_it_was_and_can_be_differentiated_twice():
    net = Awkward()
    before = net(X).data
    tg.check_grad(
        lambda w: nn.functional_call(net, {"last.weight": w}, X), np.ones((2, 1)), order=2
    )
    assert not nn.functional_call(net, {"last.weight": np.zeros((2, 1))}, X).data.any()
    assert_array_equal(net(X).data, before)


def test_a_step_inside_a_loss_gets_its_second_order_gradient():
    net = nn.Linear(1, 1, bias=False, dtype=np.float64)
    net.weight.assign([[3.0]])

    def error(net):
        return (net([1.0])[0] - 1) ** 2

    adapted = {"weight": net.weight - 0.25 * tg.grad(error)(net)["weight"]}
    error(net.with_parameters(adapted)).backward()  # (w − ½(w − 1) − 1)² = (w − 1)² / 4
    assert net.weight.grad.tolist() == [[1]]


def test_dropout_goes_on_drawing_from_the_networks_own_generator():
    ours, theirs = (nn.Sequential(nn.Linear(2, 8, rng=0), nn.Dropout(rng=1)) for _ in range(2))
    for _ in range(2):
        assert_array_equal(nn.functional_call(ours, ours.state_dict(), X).data, theirs(X).data)


def test_scipy_fits_a_network_through_one_vector():
    net, y = nn.Linear(2, 1, rng=0), X @ [[2.0], [-1.0]] + 0.5
    objective = tg.value_and_grad(lambda v: nn.mse_loss(nn.functional_call(net, v, X), y))
    start = nn.parameters_to_vector(net.parameters()).astype(float)
    nn.vector_to_parameters(scipy.optimize.minimize(objective, start, jac=True).x, net.parameters())
    assert_allclose(nn.parameters_to_vector(net.parameters()), [2, -1, 0.5], atol=1e-4)


def test_stacked_networks_each_give_their_own_output():
    nets = [nn.MLP([2, 3, 1], rng=seed) for seed in range(3)]
    outputs = tg.vmap(lambda w: nn.functional_call(nets[0], w, X))(nn.stack_parameters(nets))
    assert_allclose(outputs.data, [net(X).data for net in nets], rtol=1e-5)


def test_each_member_of_an_ensemble_keeps_its_own_running_statistics():
    nets = [nn.BatchNorm1d(1, eps=1e-12).eval() for _ in range(3)]
    assert list(nn.stack_parameters(nets)) == ["weight", "bias"]
    for k, net in enumerate(nets):
        net.running_mean.assign([k])
    ensemble = tg.vmap(lambda w: nn.functional_call(nets[0], w, [[5.0]]))
    assert_allclose(ensemble(nn.stack_parameters(nets)).data.ravel(), [5, 4, 3])


def test_networks_that_differ_in_a_plain_array_are_not_stacked():
    class Features(nn.Module):
        def __init__(self, k):
            self.mix = np.full(2, k)

    with pytest.raises(tg.ArgumentError, match="differ in the plain array mix"):
        nn.stack_parameters([Features(0), Features(1)])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"wieght": 0}, "has no 'wieght'.*'weight'"),
        ({"weight": np.ones((1, 2))}, r"weight needs shape \(2, 1\), and got shape \(1, 2\)"),
        (np.ones(4), r"all 3 weights, and got shape \(4,\)"),
    ],
)
def test_values_that_do_not_fit_are_refused(values, message):
    with pytest.raises(tg.ArgumentError, match=message):
        nn.functional_call(nn.Linear(2, 1), values, X)


def test_a_weight_keeps_its_name_in_the_graph_of_a_gradient_by_its_module():
    net = nn.Linear(1, 1, bias=False, dtype=np.float64)
    slope = tg.grad(lambda net: net([2.0])[0] ** 2)(net)["weight"].sum()
    assert tg.explain(slope, "w_111").value == 8
