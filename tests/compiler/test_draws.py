"""A compiled step draws what eager code would, and leaves its generator in the same state."""

import copy

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, check, normal

X = np.array([0.2, 0.3, 0.5])
NATIVE = [
    "rng.random()",
    "rng.random((2, 3), np.float32)",
    "rng.standard_normal()",
    "rng.standard_normal(size=5, dtype=np.float32)",
    "rng.uniform()",
    "rng.uniform(-x, x[2], (4, 3))",
    "rng.normal(x[0])",
    "rng.normal(tg.Tensor(x.astype(np.float32)), [[1], [2]])",
    "rng.normal(scale=x, size=(2, 3))",
    "rng.integers(5)",
    "rng.integers(-3, n, 7, endpoint=True)",
    "rng.integers(n * 2**40, size=(2, 2))",
    "rng.integers(n, n + 1)",
    "rng.choice(7)",
    "rng.choice(3, p=x)",
    "rng.choice([5, 6, 7], (2, 4), p=x.astype(np.float32))",
    "rng.choice(x)",
    "rng.choice(np.stack([x, -x]), 4, axis=1)",
    "rng.permutation(9)",
    "rng.permutation(1)",
    "rng.permutation(x)",
    "rng.permutation(np.arange(12.0).reshape(3, 4), axis=1)",
    "(y := x * 1, rng.shuffle(y))[0]",
]
OTHERS = [
    "rng.integers([1, 5], 9 + n)",
    "rng.integers(200, size=3, dtype=np.uint8)",
    "rng.choice(n, 2)",
    "rng.choice(9, 4, replace=False)",
    "rng.choice(99, p=np.tile(x, 33) / 33)",
    "rng.exponential(x)",
    "rng.binomial(n, x[0])",
    "rng.dirichlet(x)",
    "rng.random(0)",
]


def compare(function, *args, bits=np.random.PCG64):
    ours, theirs = np.random.Generator(bits(0)), np.random.Generator(bits(0))
    step = tg.jit(function)
    for _ in range(3):
        assert_same(step(ours, *args), function(theirs, *args))
    assert str(ours.bit_generator.state) == str(theirs.bit_generator.state)
    assert step.traces == 1
    return step


@pytest.mark.parametrize("text", NATIVE + OTHERS)
def test_each_draw_alone_and_in_a_scan(each_runner, text):
    draw = eval(f"lambda rng, x, n: {text}")

    def both(rng, x, n):
        return draw(rng, x, n), tg.scan(lambda c, _: (c, draw(rng, x, n)), None, length=3)

    step = compare(both, X, 4)
    assert text in OTHERS or "numpy_call" not in step.source


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.Philox, np.random.SFC64])
def test_other_bit_generators(bits):
    compare(lambda rng: (rng.integers(9, size=3), rng.normal(), rng.permutation(5)), bits=bits)


def test_a_draw_that_is_not_used_still_moves_the_generator():
    compare(lambda rng: tg.scan(lambda c, _: (c, (rng.random(), 1)[1]), None, length=4))


def test_a_generator_that_is_seeded_again_or_replaced():
    rng = np.random.default_rng(0)
    step, state = tg.jit(lambda: rng.random()), rng.bit_generator.state
    first = step()
    rng.bit_generator.state = state
    assert step() == first != step()
    rng = np.random.default_rng(1)
    assert step() == np.random.default_rng(1).random()


def test_a_generator_that_the_step_seeds_starts_afresh_on_each_call(each_runner):
    def run(x):
        rng = np.random.default_rng(0)

        def outer(carry, _):
            own = np.random.default_rng(1)
            _, ys = tg.scan(lambda c, _: (c, own.random() + rng.normal()), None, length=3)
            return carry, ys + np.random.default_rng(2).random()

        return rng.random(), tg.scan(outer, None, length=3), rng.normal(x), rng.random()

    assert_same(check(run, X)(X), run(X))


@pytest.mark.parametrize(
    "text", ["rng.normal(0, x)", "rng.uniform(0, x)", "rng.choice(3, p=x)", "rng.gamma(x)"]
)
def test_a_bad_argument_raises_on_its_call_and_uses_no_draw(each_runner, text):
    rng, step = np.random.default_rng(0), tg.jit(eval(f"lambda rng, x: (rng.random(), {text})"))
    step(rng, X)
    before = copy.deepcopy(rng)
    with pytest.raises(ValueError):
        step(rng, -X)
    assert rng.random() == before.random()


@pytest.mark.parametrize("high", [lambda i: 5, lambda i: 2 ** (30 + 2 * i)])
def test_the_rows_before_a_failure_keep_their_draws(high):
    def run(rng, i):
        return rng.integers(high(i)) + tg.Tensor(X)[i]

    ours, theirs = np.random.default_rng(0), np.random.default_rng(0)
    with pytest.raises(IndexError):
        tg.jit(run).scan(ours, range(5))
    for i in range(3):
        run(theirs, i)
    assert ours.bit_generator.state == theirs.bit_generator.state


def test_a_call_that_meets_a_nan_inside_a_scan_draws_once():
    def run(rng, xs):
        def step(w, x):
            slope = tg.grad(lambda w: np.where(x > 0, np.sqrt(x * w), w))(w)
            return w + slope * rng.random(), None

        return tg.scan(step, np.float64(1), xs)

    ours, theirs, step = np.random.default_rng(0), np.random.default_rng(0), tg.jit(run)
    for xs in (X, X * [1, 1, -1], X):
        with np.errstate(all="ignore"):
            assert_same(step(ours, xs), run(theirs, xs))


@pytest.mark.parametrize(
    "text", ["rng.random(n)", "rng.normal(size=(n, 2))", "rng.permutation(n)", "rng.choice(5, n)"]
)
def test_a_size_that_is_an_input_is_refused(text):
    with pytest.raises(tg.TraceError, match="converts a value"):
        tg.jit(eval(f"lambda rng, n: {text}"))(np.random.default_rng(0), 3)


def test_a_method_that_was_taken_before_the_trace_is_refused():
    draw = np.random.default_rng(0).random
    with pytest.raises(tg.TraceError, match="draws random numbers"):
        tg.jit(lambda: draw())()
    assert draw() == np.random.default_rng(0).random()


def test_a_subclass_with_a_method_of_its_own():
    class Dice(np.random.Generator):
        def integers(self):
            return 1 + super().integers(6)

    ours, theirs = Dice(np.random.PCG64(0)), Dice(np.random.PCG64(0))
    step = tg.jit(lambda: ours.integers() + ours.random())
    assert [step() for _ in range(3)] == [theirs.integers() + theirs.random() for _ in range(3)]
    assert step.traces == 1


def test_a_tracked_argument_is_refused_as_it_is_eagerly():
    rng, w = np.random.default_rng(0), tg.Parameter(1.0)
    with pytest.raises(tg.UnsupportedError):
        tg.jit(lambda: rng.normal(w))()


def test_shuffling_a_plain_array_runs_eagerly():
    def run(rng):
        order = np.arange(5)
        rng.shuffle(order)
        return order

    with pytest.warns(UserWarning, match="Use rng.permutation"):
        assert_same(tg.jit(run)(np.random.default_rng(0)), run(np.random.default_rng(0)))


def test_numpys_class_is_left_as_it_was():
    before = dict(vars(np.random.Generator))
    compare(lambda rng: rng.random())
    assert dict(vars(np.random.Generator)) == before


def test_a_reduction_of_one_number_needs_no_numpy_call():
    step = check(lambda x: (x.sum(), x.max(), np.all(x > 0), x.argmax(), x.prod(0)), normal()[()])
    assert "numpy_call" not in step.source
