"""Products that apply maps or share registers, and steps with nothing to fuse."""

import numpy as np
import pytest

import tinygrad_rl as tg


def whole_numbers(*shape, dtype=np.float32):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [17, 18, 42, 81, 84, 85, 120])
def test_maps_after_a_product_reach_every_element(n, dtype):
    def function(a, b, row, column, full):
        product = a @ b
        shifted = product + row
        kept = np.where(full > 0, (a[::-1] @ b) * column, row)
        return np.maximum(shifted, 0).T + 1, (shifted * product).sum(axis=0), kept.sum(axis=1)

    shapes = (243, 9), (9, n), (n,), (243, 1), (243, n)
    arrays = [whole_numbers(*shape, dtype=dtype) for shape in shapes]
    for ours, expected in zip(tg.jit(function)(*arrays), function(*arrays), strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_product_applies_bias_and_relu_itself():
    def function(a, b, bias, c):
        return np.maximum(a @ b + bias, 0) @ c

    arrays = [whole_numbers(*shape) for shape in [(128, 9), (9, 84), (84,), (84, 20)]]
    step = tg.jit(function)
    np.testing.assert_array_equal(step(*arrays), function(*arrays))
    assert "def loop" not in step.source


def test_overlapping_tiles_update_a_weight_once():
    start, a, b = whole_numbers(67, 84), whole_numbers(67, 5), whole_numbers(5, 84)
    weight = tg.Parameter(start)
    tg.jit(lambda a, b: weight.assign(weight.detach() + a @ b))(a, b)
    np.testing.assert_array_equal(weight.data, start + a @ b)


LONE_CALLS = {
    "sin": np.sin,
    "sin of a transpose": lambda x: np.sin(x.T),
    "arcsin, out of its domain": np.arcsin,
    "sort": np.sort,
    "cumsum": np.cumsum,
    "argmax": np.argmax,
    "argmax of rows": lambda x: np.argmax(x, axis=1, keepdims=True),
    "a view": np.rot90,
    "the argument itself": np.real_if_close,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("function", LONE_CALLS.values(), ids=LONE_CALLS)
def test_a_lone_numpy_call_gives_a_result_of_its_own(function):
    step = tg.jit(function)
    for x in whole_numbers(200, 300), whole_numbers(300, 200).T:
        with np.errstate(all="ignore"):
            expected = function(x)
        first, second = step(x), step(x)
        np.testing.assert_array_equal(first, expected, strict=True)
        assert type(first) is type(expected)
        assert not np.shares_memory(first, x)
        assert not np.shares_memory(first, second)
        assert x.flags.writeable
        assert first.flags.carray or not first.shape
        np.testing.assert_array_equal(step.scan(x[None])[0], expected)


@pytest.mark.parametrize("bad", [0.0, np.inf, np.nan])
@pytest.mark.parametrize("shape", [(40, 50), (3, 2)])
@pytest.mark.parametrize("batch", [(), (20,)])
def test_a_nan_behind_a_relu_is_found_in_any_form_of_gradient(batch, shape, bad):
    """An infinite input turns every unit off, so the plain walk gives inf · 0."""

    def learner():
        w = tg.Parameter(-np.ones(shape))
        opt = tg.optim.SGD([w], lr=2**-10)
        return w, lambda x: opt.minimize(tg.relu(x @ w).sum())

    (w, eager), (compiled_w, step) = learner(), learner()
    step, x = tg.jit(step), -np.ones((*batch, shape[0]))
    for first in (-1.0, bad):
        x[..., 0] = first
        with np.errstate(all="ignore"):
            eager(x)
        step(x)
        np.testing.assert_array_equal(compiled_w.data, w.data)
        np.testing.assert_array_equal(compiled_w.grad, w.grad)
    assert step.traces == (1 if bad == 0 else 2)
