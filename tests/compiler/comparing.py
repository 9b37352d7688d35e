"""Running a function both ways, and comparing all that it gives."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import trees
from tinygrad_rl.compiler.tracing.leaves import is_leaf


def assert_same(compiled, eager, tolerance=None):
    """Kinds, shapes and dtypes are equal, and so are the values, to rounding."""
    for ours, expected in zip(
        trees.flatten(compiled, is_leaf), trees.flatten(eager, is_leaf), strict=True
    ):
        assert isinstance(ours, tg.Tensor) == isinstance(expected, tg.Tensor)
        if isinstance(expected, tg.Tensor):
            ours, expected = ours.data, expected.data
        if expected is None:
            assert ours is None
            continue
        assert (type(ours) in (float, int, bool)) == (type(expected) in (float, int, bool))
        ours, expected = np.asarray(ours), np.asarray(expected)
        assert (ours.shape, ours.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(ours, expected)
            continue
        error = tolerance or 300 * np.finfo(expected.dtype).eps
        scale = np.max(abs(expected), where=np.isfinite(expected), initial=1)
        np.testing.assert_allclose(ours, expected, rtol=error, atol=error * scale)


def sampled(quick, full):
    """Run a property on a few examples, and on many under ``-m exhaustive``."""
    return pytest.mark.parametrize(
        "examples", [quick, pytest.param(full, marks=pytest.mark.exhaustive)]
    )


def check(function, *args, tolerance=None):
    """Compare a function that changes nothing with its compiled self. Return the latter."""
    step = tg.jit(function)
    with np.errstate(all="ignore"):
        assert_same(step(*args), function(*args), tolerance)
    return step


def with_gradients(function):
    """Return the function that also gives the gradient of a weighted sum of the result."""

    def both(*arrays):
        inputs = [tg.Tensor(x, requires_grad=True) for x in arrays]
        out = tg.Tensor(function(*inputs))
        if out.requires_grad:
            out.backward(np.cos(np.arange(out.size)).reshape(out.shape))
        return out.data, [x.grad for x in inputs]

    return both


def state_of(optimizer):
    """Return the weights, their gradients and the optimizer's memory."""
    return [(p.data, p.grad) for p in optimizer.params], optimizer.state_dict()


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)
