import gc
import weakref

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl.core.graph import nodes_of


def leaf(value):
    return tg.Tensor(value, requires_grad=True)


def test_a_second_backward_adds_to_leaves_and_compounds_nowhere():
    x = leaf(3.0)
    middle = x * 2
    y = middle * 4
    y.backward()
    y.backward()
    assert (x.grad, middle.grad) == (16, 4)


def test_gradients_share_no_buffer():
    a, b, cotangent = leaf([1.0]), leaf([1.0]), np.ones(1)
    (a + b).backward(cotangent)
    cotangent[:] = 7
    earlier = a.grad
    (3 * a).sum().backward()
    assert (a.grad, b.grad, earlier) == ([4], [1], [1])
    a.grad = b.grad = None
    (a + b).sum().backward()
    a.grad *= 2
    a.grad[0] += 1
    assert (a.grad, b.grad) == ([3], [1])


def test_setting_grad_to_zero_resets_it():
    x = leaf([1.0, 2.0])
    x.sum().backward()
    x.grad = 0
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_many_elements_need_a_cotangent_of_their_shape():
    y = leaf(np.ones((2, 3))) * 2
    with pytest.raises(tg.ShapeError, match=r"shape \(2, 3\).*y\[0, 0\]"):
        y.backward()
    with pytest.raises(tg.ShapeError, match=r"\(2, 3\), and got shape \(3,\)"):
        y.backward(np.ones(3))


def test_a_deep_chain_is_built_differentiated_and_freed_without_the_cycle_collector():
    gc.disable()
    try:
        x = leaf(1.0)
        y = x * 1
        first = weakref.ref(y)
        for _ in range(200_000):
            y = y + x
        y.backward()
        assert x.grad == 200_001
        del y
        assert first() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("source", [lambda x: x, lambda x: x * 1])
def test_a_loop_over_rows_does_not_fill_a_whole_array_for_each(source):
    x = tg.Parameter(np.arange(2000.0).reshape(1000, 2))
    gradient = tg.grad(lambda x: sum(row @ row for row in source(x)))(x)
    np.testing.assert_array_equal(gradient.data, 2 * x.data)
    # This gradient has a graph, which holds every array of the backward pass.
    assert 1000 < sum(node.size for node in nodes_of(gradient)) < 50 * x.size
