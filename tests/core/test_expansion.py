"""A compound node against its steps, which backprop differentiates one by one."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rl as tg
from tinygrad_rl import nn
from tinygrad_rl.core import apply, backpropagate, intercept
from tinygrad_rl.core.expansion import expanded_nodes
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.ops.compound import Compound

DOUBLE = {"dtype": np.float64}
SEEDED = {**DOUBLE, "rng": 0}


def first(layer):
    return nn.Sequential(layer, lambda pair: pair[0])


#: Between them, the sizes take every layout, with one block and with several.
LAYERS = {
    "convolution": (lambda: nn.Conv2d(2, 3, 2, **SEEDED), (3, 2, 4, 5)),
    "batch last": (lambda: nn.Conv2d(8, 5, 3, padding=1, **SEEDED), (17, 8, 15, 13)),
    "in pieces": (lambda: nn.Conv2d(4, 6, 3, padding=1, groups=2, **SEEDED), (16, 4, 9, 8)),
    "tiles": (lambda: nn.MaxPool2d((2, 3)), (9, 4, 21, 20)),
    "mean of tiles": (lambda: nn.AvgPool2d(2), (9, 4, 20, 20)),
    "batch first": (lambda: nn.Conv2d(8, 2, (2, 3), 1, "same", **SEEDED), (5, 8, 30, 31)),
    "strides": (lambda: nn.Conv2d(4, 6, 3, (2, 3), (3, 1), (2, 1), 2, **SEEDED), (16, 4, 13, 14)),
    "signal": (lambda: nn.Conv1d(6, 6, 5, 2, groups=6, bias=False, **SEEDED), (20, 6, 600)),
    "max": (lambda: nn.MaxPool2d(3, 2, 1), (3, 2, 5, 6)),
    "mean": (lambda: nn.AvgPool1d(3, 2), (3, 2, 9)),
    "stack of layers": (
        lambda: nn.Sequential(
            nn.Conv2d(1, 4, 3, **SEEDED),
            nn.BatchNorm2d(4, track_running_stats=False, **DOUBLE),
            nn.ReLU(),
            nn.MaxPool2d(2, 2, 1),
            nn.AvgPool2d(2, 1),
        ),
        (32, 1, 22, 19),
    ),
    "layer norm": (lambda: nn.LayerNorm((2, 4), **DOUBLE), (3, 2, 4)),
    "large layer norm": (lambda: nn.LayerNorm(70, bias=False, **DOUBLE), (9, 11, 70)),
    "batch norm": (lambda: nn.BatchNorm1d(2, **DOUBLE), (3, 2, 4)),
    "lstm": (lambda: first(nn.LSTM(2, 3, 2, bidirectional=True, **SEEDED)), (4, 3, 2)),
    "lstm with no bias": (lambda: first(nn.LSTM(2, 3, bias=False, **SEEDED)), (4, 3, 2)),
    "gru": (lambda: first(nn.GRU(2, 3, batch_first=True, **SEEDED)), (4, 3, 2)),
    "cross entropy": (
        lambda: nn.Sequential(lambda x: nn.cross_entropy(x, np.eye(3, 2, dtype=int))[None]),
        (3, 2, 4),
    ),
}


def made(name):
    make, shape = LAYERS[name]
    layer, rng = make(), np.random.default_rng(0)
    for p in layer.parameters():
        p.assign(rng.normal(size=p.shape))
    return layer, rng.normal(size=shape)


def compounds(y):
    return [node for node in nodes_of(y) if type(node.op) is Compound]


@np.errstate(all="ignore")
def assert_same_as_steps(layer, data, kept=...):
    x = tg.Parameter(data)
    whole = layer(x)[kept]
    with intercept(apply):
        steps = layer(x)[kept]
    assert not compounds(steps)
    assert_allclose(whole.data, steps.data, 1e-9, 1e-9)
    seed = np.random.default_rng(1).normal(size=whole.shape)
    ours, right = (backpropagate(y, seed) for y in (whole, steps))
    for leaf in (x, *layer.parameters()):
        finite = np.isfinite(right[leaf])
        assert_array_equal(np.isfinite(ours[leaf]), finite)
        assert_allclose(ours[leaf][finite], right[leaf][finite], 1e-8, 1e-8)
    return whole


@pytest.mark.parametrize("name", LAYERS)
def test_a_compound_node_has_the_value_and_the_gradients_of_its_steps(name):
    assert compounds(assert_same_as_steps(*made(name)))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", LAYERS)
def test_an_inf_or_nan_that_is_left_out_spoils_no_more_than_in_the_steps(name, bad):
    layer, data = made(name)
    data.flat[-1] = bad
    assert_same_as_steps(layer, data, kept=slice(1))


@pytest.mark.parametrize("name", ["convolution", "max", "layer norm", "lstm", "cross entropy"])
def test_an_expanded_graph_keeps_its_gradients_though_the_weights_have_changed(name):
    layer, data = made(name)
    x = tg.Parameter(data)
    loss = np.sin(layer(x)).sum()
    before = backpropagate(loss, np.float64(1))
    for p in (x, *layer.parameters()):
        p.assign(p.data + 1)
    nodes = expanded_nodes(loss, before)
    assert not compounds(loss)
    assert all(source.order < node.order for node in nodes for source in sources_of(node))
    after = backpropagate(loss, np.float64(1))
    assert after.keys() == before.keys()
    for node, gradient in after.items():
        assert_allclose(gradient, before[node], 1e-9, 1e-9)


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_an_inf_weight_behind_a_gate_gives_0_to_an_example_that_is_left_out(name):
    layer, data = made(name)
    w = layer.parameters()[0]
    w.assign(np.where(np.arange(w.size).reshape(w.shape) == 0, np.inf, w.data))
    x, axis = tg.Parameter(data), int(name == "lstm")
    with np.errstate(all="ignore"):
        np.take(layer(x), 0, axis).sum().backward()
    assert_array_equal(np.take(x.grad, 1, axis), 0)


def test_a_mask_from_a_compound_node_is_derived_as_a_given_one():
    x = tg.Parameter([[[1.0, -2.0], [3.0, 0.5]]], name="x")
    text = tg.explain((x * (nn.MaxPool2d(2)(x) > 0)).sum()).text()
    assert "L = sum(x ⊙ m)" in text and "backprop ✓" in text


def test_a_convolution_never_holds_all_its_patches():
    layer, x = nn.Conv2d(8, 8, 7, padding=3), tg.Parameter(np.ones((16, 8, 64, 64), np.float32))
    tracemalloc.start()
    try:
        layer(x).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 15 * x.data.nbytes  # the patches are 49 times as large as x
