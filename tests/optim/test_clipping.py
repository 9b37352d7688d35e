import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import optim


def with_gradients(scale=1.0):
    params = [tg.Parameter(value, dtype=np.float32) for value in ([0, 0], 0, 0)]
    params[0].grad, params[1].grad = [3 * scale, -4 * scale], 12 * scale
    return params


@pytest.mark.parametrize(("scale", "limit"), [(1, 6.5), (1e25, 6.5), (1e-25, 6.5e-25), (1e36, 1)])
def test_clipping_keeps_the_direction_even_where_squares_leave_float32(scale, limit):
    a, b, unused = params = with_gradients(scale)
    np.testing.assert_allclose(optim.clip_grad_norm_(params, limit), 13 * scale, rtol=1e-6)
    np.testing.assert_allclose([*a.grad, b.grad], np.array([3, -4, 12]) * limit / 13, rtol=1e-6)
    assert (a.grad.dtype, b.grad.dtype, unused.grad) == (np.float32, np.float32, None)


@pytest.mark.parametrize(("scale", "limit"), [(1, 14), (1, np.inf), (0, 1)])
def test_a_short_gradient_stays(scale, limit):
    params = with_gradients(scale)
    assert optim.clip_grad_norm_(params, limit) == 13 * scale
    assert params[1].grad == 12 * scale


def test_a_nan_is_reported_and_not_hidden():
    params = with_gradients(np.nan)
    assert np.isnan(optim.clip_grad_norm_(params, 1.0))
    assert np.isnan(params[0].grad).all()


def test_gradients_that_share_memory_are_scaled_once():
    a, b = tg.Parameter([0.0, 0.0]), tg.Parameter([0.0, 0.0])
    optim.SGD([a, b], lr=1.0).minimize((a + b).sum(), max_norm=1.0)
    assert a.tolist() == b.tolist() == [-0.5, -0.5]


def test_clipping_by_value():
    a, b, _ = params = with_gradients()
    optim.clip_grad_value_(params, 3.5)
    assert [*a.grad, b.grad] == [3, -3.5, 3.5]


def test_a_compiled_step_clips_only_when_it_should():
    w = tg.Parameter([0.0, 0.0], dtype=np.float32)
    opt = optim.SGD([w], lr=1.0)
    step = tg.jit(lambda g: opt.minimize((w * g).sum(), max_norm=5.0))
    for gradient in ([0, 1], [30, 40], [0, 0], [3e25, 4e25]):
        step(np.float32(gradient))
    np.testing.assert_allclose(w.data, [-6, -9], rtol=1e-6)


@pytest.mark.parametrize("limit", [0, -1, np.nan, None])
def test_a_limit_must_be_above_zero(limit):
    with pytest.raises(tg.ArgumentError, match="max_norm"):
        optim.clip_grad_norm_(with_gradients(), limit)
