"""tg.scan, run eagerly. tests/compiler/test_loops.py holds the compiled loop equal to this one."""

import numpy as np
import pytest

import tinygrad_rl as tg


def add(total, x):
    return total + x, total + x


def test_a_running_sum_is_cumsum():
    xs = np.arange(6.0).reshape(3, 2)
    total, sums = tg.scan(add, np.zeros(2), xs)
    assert np.array_equal(sums, np.cumsum(xs, 0))
    assert np.array_equal(total, xs.sum(0))


def test_reverse_gives_discounted_returns_beside_their_rewards():
    first, returns = tg.scan(lambda g, r: (r + g / 2,) * 2, 0.0, [1.0, 2.0, 4.0], reverse=True)
    assert (first, returns.tolist()) == (3.0, [3.0, 4.0, 4.0])


def test_pytrees_and_a_length_with_no_xs():
    def fibonacci(pair, x):
        assert x is None
        return {"b": pair["a"] + pair["b"], "a": pair["b"]}, (pair["a"], None)

    pair, (numbers, nothing) = tg.scan(fibonacci, {"a": 0, "b": 1}, length=7)
    assert (pair, numbers.tolist(), nothing) == ({"a": 13, "b": 21}, [0, 1, 1, 2, 3, 5, 8], None)


def test_derivatives_of_a_power_reach_what_the_function_closes_over():
    def fifth(w):
        return tg.scan(lambda product, _: (product * w, None), 1.0, length=5)[0]

    assert (tg.grad(fifth)(2.0), tg.grad(tg.grad(fifth))(2.0)) == (80.0, 160.0)


def test_a_python_number_does_not_widen_float32():
    total, before = tg.scan(lambda c, x: (c + x, c), 0.0, np.ones(100, np.float32))
    assert total.dtype == before.dtype == np.float32


def test_an_edit_in_place_changes_neither_the_start_nor_earlier_ys():
    def step(total, x):
        total += x
        return total, total

    start = np.zeros(1)
    assert tg.scan(step, start, np.ones((3, 1)))[1].tolist() == [[1], [2], [3]]
    assert start == 0


def test_a_dict_in_the_carry_may_be_edited():
    def step(state, x):
        state["total"] += x
        return state, state

    start = {"total": 0.0}
    assert tg.scan(step, start, [1.0, 2.0])[1]["total"].tolist() == [1, 3]
    assert start == {"total": 0.0}


def test_a_parameter_is_collected_as_it_was_at_each_step():
    w = tg.Parameter(1.0)
    _, seen = tg.scan(lambda c, _: (w.assign(w.data * 2), w), None, length=3)
    assert seen.tolist() == [2, 4, 8]


@pytest.mark.parametrize(
    ("f", "carry", "xs", "error", "message"),
    [
        (add, 0.0, np.ones((3, 2)), tg.ShapeError, r"carry of shape \(\), and got back shape \(2,"),
        (add, np.float32(0), np.ones(3), tg.DTypeError, "carry of float32, and got back float64"),
        (lambda c, x: ((c, c), x), 0.0, np.ones(3), tg.ArgumentError, r"from _ to \(_, _\)"),
        (lambda c, x: c, 0.0, np.ones(3), tg.ArgumentError, r"must return \(carry, y\)"),
        (add, 0.0, None, tg.ArgumentError, "length="),
        (add, 0.0, np.ones(0), tg.ShapeError, "one row or more"),
        (add, 0.0, (np.ones(2), np.ones(3)), tg.ShapeError, r"2 for xs\[0\], 3 for xs\[1\]"),
        (lambda c, n: (c, np.ones(n)), 0.0, range(3), tg.ShapeError, "y whose shape changes"),
        (lambda c, x: (c, "text"), 0.0, np.ones(3), tg.DTypeError, "stacks numbers"),
    ],
)
def test_misuse_is_named(f, carry, xs, error, message):
    with pytest.raises(error, match=message):
        tg.scan(f, carry, xs)
