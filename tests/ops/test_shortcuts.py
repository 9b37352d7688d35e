"""Each quicker way against NumPy's own, on arrays that are large enough to take it."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_rl as tg
from tinygrad_rl.ops import shortcuts

RNG = np.random.default_rng(0)


def in_every_layout(shape):
    x = RNG.normal(size=shape)
    for order in itertools.permutations(range(len(shape))):
        yield x.transpose(order).copy().transpose(np.argsort(order))
    yield from (x[::-1], np.repeat(x, 2, -1)[..., ::2], np.broadcast_to(x[:1], shape))


@pytest.mark.parametrize("shape", [(7, 32, 48), (3, 1, 5000), (4099, 2), (5000,)])
@pytest.mark.parametrize("keepdims", [False, True])
def test_reductions_agree_with_numpy_in_every_layout(shape, keepdims):
    axes = [c for n in range(4) for c in itertools.combinations(range(len(shape)), n)]
    for x, axis in itertools.product(in_every_layout(shape), axes):
        if x.flags.writeable:
            x.flat[77] = np.nan if x.size > 5000 else 0
        for ours, right in [
            (shortcuts.total(x, axis, keepdims), x.sum(axis, keepdims=keepdims)),
            (
                shortcuts.total_of_products(x, x, axis, keepdims),
                (x * x).sum(axis, None, None, keepdims),
            ),
            (shortcuts.extremes(np.minimum, x, axis, keepdims), x.min(axis, keepdims=keepdims)),
            (
                shortcuts.extremes(np.maximum, x, axis, keepdims, initial=2.0),
                x.max(axis, keepdims=keepdims, initial=2.0),
            ),
        ]:
            assert type(ours) is type(right)
            assert_allclose(ours, right, 1e-9, 1e-9, strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_choice_passes_every_value_on_as_where_does(dtype):
    a, b = RNG.choice([np.nan, np.inf, -np.inf, -0.0, 0.0, 1.5], (2, 70, 90)).astype(dtype)
    choices = [a, b.T.copy().T, b[0], b.astype(np.float32), 0, -0.0, -np.inf, np.float64(2)]
    for flags in (a > 0, a[0] > 0):
        for first, second in itertools.product(choices, repeat=2):
            ours, right = shortcuts.picked(flags, first, second), np.where(flags, first, second)
            assert_array_equal(ours, right, strict=True)
            assert_array_equal(np.signbit(ours), np.signbit(right))


def test_a_long_sum_of_float32_keeps_its_accuracy():
    x = tg.Tensor(np.full(2**22, 0.1, np.float32))
    assert x.sum().item() == pytest.approx(0.1 * 2**22, rel=2e-6)


def test_stacks_and_pads_keep_their_values_in_every_layout():
    for x in in_every_layout((7, 32, 48)):
        assert_array_equal(np.stack([tg.Tensor(x), x * 2]).data, np.stack([x, x * 2]))
        assert_array_equal(np.pad(tg.Tensor(x), 1).data, np.pad(x, 1))


def test_repeated_rows_of_a_large_table_add_up_their_gradients():
    table, rows = tg.Parameter(np.zeros((50, 40))), RNG.integers(-50, 50, (20, 9))
    g, right = RNG.normal(size=(20, 9, 40)), np.zeros((50, 40))
    table[rows].backward(g)
    np.add.at(right, rows, g)
    assert_allclose(table.grad, right, atol=1e-12)
