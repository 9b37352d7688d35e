"""The lectures' numbers, and networks that learn."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

PAIRS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


def test_the_worked_delta_rule_example():
    net = nn.Linear(2, 1, dtype=np.float64)
    net.load_state_dict({"weight": [[0.3], [0.5]], "bias": [0.0]})
    opt, x = optim.SGD(net.parameters(), lr=0.5), [0.5, 0.5]
    assert net(x).item() == pytest.approx(0.4, abs=1e-9)
    assert nn.half_sse_loss(net(x), 1).item() == pytest.approx(0.18, abs=1e-9)
    for expected in ([0.45, 0.65, 0.3, 0.85], [0.4875, 0.6875, 0.375, 0.9625]):
        opt.minimize(nn.half_sse_loss(net(x), 1))
        found = [*net.weight.data[:, 0], net.bias.item(), net(x).item()]
        assert found == pytest.approx(expected, abs=1e-9)


def test_the_reference_network():
    net = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", dtype=np.float64)
    values = [[[0.3, -0.2], [0.5, 0.4]], [0.1, -0.1], [[0.7], [-0.6]], [0.2]]
    net.load_state_dict(dict(zip(net.state_dict(), values, strict=True)))
    q = net([1.0, 0.5])[0]
    q.backward()
    found = [q.item(), net.layers[1].weight.grad[0, 0], net.layers[0].weight.grad[0, 0]]
    assert found == pytest.approx([0.592641211847, 0.158613892929, 0.038082034024], abs=1e-9)


@pytest.mark.parametrize("activation", ["Tanh", np.tanh, nn.Tanh, nn.Tanh()])
def test_an_activation_may_be_a_name_a_function_a_class_or_a_module(activation):
    net, x = nn.MLP([2, 3, 1], activation, rng=0), np.float32([1, 2])
    first, second = (layer.weight.data for layer in net.layers)
    np.testing.assert_allclose(net(x).data, np.tanh(x @ first) @ second, rtol=1e-6)
    assert net.sizes == [2, 3, 1]


def test_one_seed_gives_one_network_whose_layers_differ():
    a, b = (nn.MLP([3, 3, 3], rng=7).state_dict() for _ in range(2))
    np.testing.assert_equal(a, b)
    assert (a["layers.0.weight"] != a["layers.1.weight"]).all()


def test_plain_input_takes_the_dtype_of_the_weights():
    assert nn.MLP([2, 2])(np.ones(2)).dtype == np.float32
    assert nn.MLP([2, 2])(tg.Tensor([1, 2])).dtype == np.float32


def test_the_perceptron_rule_moves_by_the_error_times_the_input():
    net = nn.Perceptron(2, init="zeros", dtype=np.float64)
    assert net([1, 2]).item() == 0  # a sum of exactly 0 is not above 0
    assert net.learn([1, 2], 1, lr=0.5) == 1
    assert (net.weight.tolist(), net.bias.tolist()) == ([[0.5], [1.0]], [0.5])
    assert net.learn([1, 2], 1) == 0
    with pytest.raises(tg.ArgumentError, match="0 or 1"):
        net.learn([1, 2], -1)


@pytest.mark.parametrize(("truth", "learns"), [([0, 0, 0, 1], True), ([0, 1, 1, 0], False)])
def test_a_perceptron_learns_and_but_not_xor(truth, learns):
    net = nn.Perceptron(2, rng=0)
    for _ in range(30):
        for x, target in zip(PAIRS, truth, strict=True):
            net.learn(x, target)
    assert (net(PAIRS)[:, 0].tolist() == truth) is learns


def test_a_convolutional_network_tells_horizontal_bars_from_vertical_ones():
    rng = np.random.default_rng(0)
    labels, images = rng.integers(2, size=200), rng.normal(0, 0.3, (200, 1, 6, 6))
    for image, label in zip(images[:, 0], labels, strict=True):
        (image.T if label else image)[rng.integers(6)] += 1
    net = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1, rng=rng),
        nn.ReLU(),
        nn.MaxPool2d(3),
        nn.Flatten(),
        nn.Linear(16, 2, rng=rng),
    )
    opt = optim.Adam(net.parameters(), lr=0.05)
    for _ in range(60):
        opt.minimize(nn.cross_entropy(net(images[:120]), labels[:120]))
    assert (net(images[120:]).argmax(1) == labels[120:]).mean() > 0.9


@pytest.mark.parametrize("activation", ["relu", "sigmoid", "tanh", "elu", None])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_the_shortcut_under_no_grad_gives_what_a_tensor_input_gets(activation, bias, frozen):
    net = nn.MLP([2, 3, 2], "tanh", activation, bias=bias, init=1.0, rng=0)
    net.requires_grad_(not frozen)
    for x in (PAIRS / 3, PAIRS[1] / 3):
        with tg.no_grad():
            quick, usual = net(x), net(tg.Tensor(x, dtype=np.float32))
        np.testing.assert_array_equal(quick.data, usual.data, strict=True)
        assert (quick.name, quick.stopped) == (usual.name, usual.stopped)


def test_a_compiled_target_follows_the_weights():
    net, x = nn.MLP([2, 2, 1], "tanh", rng=0), np.ones(2)
    compiled = tg.jit(tg.no_grad()(lambda: net(x)))
    before = compiled().item()
    net.layers[1].bias.assign([10.0])
    assert compiled().item() == pytest.approx(before + 10)


def test_an_mlp_with_a_wrapped_layer_gives_one_answer_for_an_array_and_a_list():
    net, x = nn.MLP([2, 3, 1], "tanh", dtype=np.float64, rng=0), np.array([0.5, -1.0])
    first, second = net.layers
    forward = first.forward
    first.forward = lambda x: 2 * forward(x)
    expected = np.tanh(2 * (x @ first.weight.data)) @ second.weight.data  # the biases start at 0
    with tg.no_grad():
        for given in (x, x.tolist(), tg.Tensor(x)):
            np.testing.assert_allclose(net(given).data, expected)
