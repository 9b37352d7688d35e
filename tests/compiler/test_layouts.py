"""Random programs on arrays in any layout, whole and in parts, and copies that are not made."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import tinygrad_rl as tg
from tests.compiler.comparing import check, normal, sampled, with_gradients
from tinygrad_rl import nn


def weights(*shape):
    return normal(*shape) / shape[-2] ** 0.5


def convolved(x):
    windows = np.moveaxis(sliding_window_view(x, (2, 3), (1, 2)), 3, -1)
    rows = windows.reshape(-1, 6 * x.shape[3]) @ weights(6 * x.shape[3], 9)
    return rows.reshape(*windows.shape[:3], 9)


def pooled(x):
    n, c, h, w = x.shape
    return x[..., : h // 2 * 2, : w // 2 * 2].reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))


def padded(x):
    return np.pad(x, [(0, 0), (1, 1), (2, 1), (1, 0)])


#: Each takes an array with four axes, and gives another.
MOVES = [
    lambda x: x.transpose(0, 3, 1, 2),
    lambda x: x.transpose(0, 2, 3, 1),
    lambda x: x.transpose(2, 1, 0, 3),
    lambda x: x.mT,
    lambda x: x[::-1] + x,
    lambda x: x[:, ::2, ::-1],
    lambda x: x.reshape(x.shape[::-1]),
    lambda x: x.reshape(-1, 1, *x.shape[2:]),
    lambda x: np.tanh(x + normal(x.shape[1], 1, 1)),
    lambda x: x * normal(*x.shape),
    lambda x: x - x.mean((0, 2, 3), keepdims=True),
    lambda x: x * x.sum(0).sum(1)[:, None] / x.size,
    lambda x: x + x.max(1, keepdims=True),
    lambda x: tg.softmax(x, 2),
    lambda x: tg.relu(x @ weights(x.shape[3], 20) + normal(20)),
    lambda x: weights(x.shape[1], 5, x.shape[2]) @ x,
    lambda x: x @ x.mT / x.shape[3],
    lambda x: (x.mT @ x).sum(1, keepdims=True) / x.size,
    lambda x: (x.reshape(len(x), -1) @ weights(x[0].size, 24)).reshape(-1, 2, 3, 4),
    lambda x: np.concatenate([x, np.sin(x)], 1),
    lambda x: np.stack([x[:, 0], x[:, -1]], 2),
    lambda x: x[:, [0, -1, 0]],
    lambda x: convolved(padded(x)),
    lambda x: pooled(padded(x)),
]


@sampled(12, 600)
@pytest.mark.usefixtures("whole_or_in_parts")
def test_random_programs_in_any_layout_and_their_gradients(examples):
    side = st.sampled_from([1, 2, 3, 4, 6, 7, 17])
    shapes = st.tuples(st.sampled_from([1, 4, 6, 37]), side, side, side)

    @settings(max_examples=examples)
    @given(shapes, st.lists(st.sampled_from(MOVES), min_size=2, max_size=5))
    def compare(shape, moves):
        def function(x, gain):
            x = x * gain
            for move in moves:
                x = move(x) if x.size < 30_000 and max(x.shape) < 200 else x
            return x

        check(with_gradients(function), normal(*shape), normal(*shape[1:]), tolerance=1e-9)

    compare()


LAYERS = {
    "strided": lambda: nn.Conv2d(6, 20, (3, 4), 2, 1, dtype=float, rng=0),
    "dilated": lambda: nn.Conv2d(6, 3, 3, 1, "same", 2, dtype=float, rng=0),
    "grouped": lambda: nn.Conv2d(6, 18, 3, groups=2, dtype=float, rng=0),
    "depthwise": lambda: nn.Conv2d(6, 6, (2, 3), (1, 2), 1, groups=6, dtype=float, rng=0),
    "tiles": lambda: nn.MaxPool2d(2),
    "overlapping": lambda: nn.MaxPool2d(3, 2, 1),
}


@pytest.mark.usefixtures("whole_or_in_parts")
@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_sliding_layers_on_either_layout_of_channels(layer):
    layer = layer()

    def passes(first, last):
        layer.zero_grad()
        both = with_gradients(lambda a, b: layer(a) * layer(b.transpose(0, 3, 1, 2)))(first, last)
        return both, [p.grad for p in layer.parameters()]

    check(passes, normal(5, 6, 9, 19), normal(5, 9, 19, 6))


@pytest.mark.parametrize(
    ("shape", "product", "terms"),
    [
        ((500_009, 4), lambda x: x.T @ x, 500_009),
        ((131_000, 16), lambda x: x.T @ x, 131_000),
        ((300, 400, 8), lambda x: (x.mT @ x).sum(0), 120_000),
        (
            (2, 700, 700),
            lambda x: (w := sliding_window_view(x, (2, 2), (1, 2)).reshape(-1, 4)).T @ w,
            2 * 699**2,
        ),
    ],
)
def test_a_long_float32_product_stays_accurate(shape, product, terms):
    x = np.full(shape, 0.7, np.float32)
    np.testing.assert_allclose(tg.jit(product)(x), terms * 0.49, rtol=3e-5)


def test_every_term_of_a_long_product_counts_once():
    a, b = np.round(normal(3, 5, 4999, dtype=np.float32)), np.round(normal(3, 4999, 20, dtype="f"))
    np.testing.assert_array_equal(tg.jit(lambda a, b: (a @ b).sum(0))(a, b), (a @ b).sum(0))


def largest_scratch(step):
    shapes = re.findall(r"# scratch, shape \((.*?),?\)", step.source)
    return max(np.prod([int(n) for n in shape.split(",")]) for shape in shapes)


def test_a_convolution_and_its_weights_gradient_copy_no_windows():
    layer, x = nn.Conv2d(8, 16, 3, rng=0), normal(4, 8, 12, 12, dtype=np.float32)

    def gradient(x):
        layer.zero_grad()
        (layer(x) ** 2).sum().backward()
        return layer.weight.grad

    assert largest_scratch(check(gradient, x)) == 4 * 16 * 10 * 10  # the windows are 4.5 times that


def test_maps_and_reductions_read_a_transposed_array_as_it_is_stored():
    step = check(lambda x: np.tanh(x.transpose(2, 0, 1)).max(1).sum(), normal(8, 9, 10))
    assert "transpose" not in step.source


def test_maps_fuse_across_a_reshape():
    step = check(lambda x, b: np.tanh(x + b).reshape(6, 2, 2, 5) * b, normal(24, 5), normal(5))
    assert step.source.count("def loop") == 1
