"""Each kind of loop against NumPy, at sizes around the widths of vectors, tiles and blocks."""

import contextlib

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tinygrad_rl as tg
from tests.compiler.comparing import assert_same, check, normal, sampled, with_gradients
from tinygrad_rl import trees
from tinygrad_rl.compiler.codegen import machine

FLOATS = [np.float32, np.float64]
SIDES = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 33, 70, 130])
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, np.inf, -np.inf, np.nan]


@pytest.fixture(params=[(64, 32, ""), (32, 16, "avx512f"), (16, 16, "avx")], ids=str)
def any_vectors(request, monkeypatch):
    """Compile as for other processors too, with the features of this one that they would lack."""
    vector_bytes, registers, lacking = request.param
    name, features, *_ = machine.processor()
    if f"+{lacking}," in features:
        features += f",-{lacking}"
    other = machine.Processor(name, features, vector_bytes, registers)
    monkeypatch.setattr(machine, "processor", lambda: other)


def is_native(step):
    return "numpy_call" not in step.source


def sweep(dtype):
    info = np.finfo(dtype)
    sizes = np.geomspace(float(info.smallest_subnormal), float(info.max) / 2, 3000)
    near_limits = np.log([float(info.max), float(info.tiny)])[:, None] + np.linspace(-1, 1, 50)
    parts = [SPECIAL, sizes, -sizes, np.linspace(-50, 50, 4001), np.linspace(0.5, 2, 999)]
    return np.concatenate([*parts, near_limits.ravel()]).astype(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", [np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sqrt])
def test_vector_functions_are_within_four_units_in_the_last_place(function, dtype):
    x, step, info = sweep(dtype), tg.jit(function), np.finfo(dtype)
    with np.errstate(all="ignore"):
        exact = function(x.astype(np.longdouble)).astype(dtype)
    np.testing.assert_allclose(step(x), exact, rtol=4 * info.eps, atol=2 * info.smallest_subnormal)
    assert is_native(step)


def on_floats(a, b):
    unary = [np.sign, abs, np.floor, np.ceil, np.rint, np.trunc, np.isnan, np.isinf, np.isfinite]
    unary += [np.negative, np.reciprocal, np.sin, np.arctanh, tg.relu, tg.sigmoid, tg.softplus]
    binary = [np.maximum, np.minimum, np.logaddexp, np.power, np.remainder, np.floor_divide]
    binary += [np.divide, np.less, np.greater_equal, np.not_equal, np.logical_and, np.hypot]
    return [f(a) for f in unary], [f(a, b) for f in binary], [a**n for n in (0, 2, 3, -1, 0.5)]


@pytest.mark.parametrize("dtype", FLOATS)
def test_nan_and_inf_in_every_pairing(dtype):
    values = np.array(SPECIAL, dtype)
    assert is_native(check(on_floats, values[:, None], values))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integers_wrap_and_divide_as_in_numpy(dtype):
    info = np.iinfo(dtype)
    values = np.array([0, 1, 2, 7, info.max, *([-1, -7, info.min] if info.min else [])], dtype)

    def on_integers(a, b):
        arithmetic = a + b, a - b, a * b, a // b, a % b, a / b, -a, abs(a), np.sign(a), a**2
        others = a & b, a | b, ~a, a < b, a > 300, np.maximum(a, b), a.astype(np.float32), a * 0.5
        return arithmetic, others, b.sum(), b.min(), b.argmax(), (a > 1) + (b > 1), (b > 1).sum()

    assert is_native(check(on_integers, values[:, None], values))


def test_python_numbers_stay_weak():
    def step(x, rate, n, flag):
        arrays = x * rate, x + n, x * (1 - flag), x * (rate > 0), x * np.exp(rate), x * abs(rate)
        return arrays, rate * n, n // 2, n % 2, -n, n**2, flag + flag, tg.Tensor(rate) * x, n / 2

    def more(x, rate, n, flag):
        return x * +rate, x * (9 // n), 9 % n, round(rate * 17), x * (1.0 - (flag & (n > 9))), 1 | n

    for function in (step, more):
        check(function, normal(3, dtype=np.float32), 0.1, 7, True)


@pytest.mark.usefixtures("any_vectors")
def test_products_of_any_size_and_layout():
    @settings(max_examples=20)
    @given(SIDES, SIDES, SIDES, st.booleans(), st.booleans(), st.sampled_from(FLOATS))
    def compare(m, k, n, flip_a, flip_b, dtype):
        a = normal(*((k, m) if flip_a else (m, k)), dtype=dtype)
        b = normal(*((n, k) if flip_b else (k, n)), dtype=dtype, seed=1)
        product = with_gradients(lambda a, b: (a.T if flip_a else a) @ (b.T if flip_b else b))
        assert is_native(check(product, a, b))

    compare()


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 1, 20, 9), (2, 9, 18)), ((9,), (4, 9, 20)), ((4, 20, 9), (9,)), ((300, 400), (400, 500))],
)
def test_batched_and_large_products(left, right):
    check(with_gradients(np.matmul), normal(*left), normal(*right))


@pytest.mark.usefixtures("any_vectors")
@pytest.mark.parametrize(("rows", "k", "n"), [((9,), 33, 2), ((3, 8), 70, 4), ((40,), 49, 3)])
def test_products_with_few_columns(rows, k, n):
    for b in (normal(k, n), normal(*rows[:-1], k, n)):
        check(with_gradients(np.matmul), normal(*rows, k), b)


@pytest.mark.usefixtures("any_vectors")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "k", "n"), [((115,), 40, 256), ((2, 113), 33, 70), ((113,), 50, 3), ((113,), 2100, 2)]
)
def test_products_whose_rows_would_crowd_the_cache(rows, k, n, dtype):
    a, b = normal(*rows[:-1], k, rows[-1], dtype=dtype), normal(*rows[:-1], k, 256, dtype=dtype)
    step = check(lambda a, b: np.maximum(a.swapaxes(-1, -2) @ b[..., :n], 0), a, b)
    assert n < 8 or "panel" in step.source


def test_rows_that_meet_one_matrix_share_a_product_unless_one_needs_another():
    def products(x, y, w):
        first = x @ w
        return first, y[::-1] @ w + 1, np.tanh(first) @ w, np.ones(21) @ w

    step = check(products, normal(21), normal(21, seed=1), normal(21, 21))
    assert step.source.count("    matmul_") == 2


@pytest.mark.parametrize(
    "function",
    [
        np.sin,
        lambda x: (np.sin(x.T), np.sin(x.T), x),
        lambda x: np.cumsum(np.sin(x[::-1]) * 2, axis=1),
        lambda x: (np.argmax(x), np.argmin(x, axis=1), np.argmax(x, axis=-1, keepdims=True)),
    ],
)
def test_large_arguments_and_results_go_to_numpy_as_they_are(function):
    xs = normal(3, 130, 140)
    step = check(function, xs[0])
    results = [step(x) for x in xs]
    assert_same(results, [function(x) for x in xs])
    assert_same(
        step.scan(xs), [np.stack(x) for x in zip(*map(trees.flatten, results), strict=True)]
    )


def test_reductions_over_any_axes():
    @settings(max_examples=12)
    @given(st.data(), st.lists(st.sampled_from([1, 2, 7, 16, 37]), min_size=1, max_size=3))
    def compare(data, shape):
        axes = data.draw(hnp.valid_tuple_axes(len(shape)))
        order = data.draw(st.permutations(range(len(shape))))
        x = normal(*shape, dtype=np.float32).round(1)
        x.flat[-1] = data.draw(st.sampled_from([0, np.nan]))

        def reductions(x):
            x = x.transpose(order)
            extremes = x.max(axes), x.min(axes), x.argmax(-1), np.argmin(x, axis=0), x.argmax()
            return extremes, (x * 2).sum(axes), (x > 0).any(axes), (x > 0).all(axes), x.ravel()

        assert is_native(check(reductions, x))

    compare()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "length",
    [
        3,
        7,
        19,
        *[pytest.param(n, marks=pytest.mark.exhaustive) for n in range(20, 70)],
        2,
        5,
        10,
        13,
    ],
)
def test_the_unused_lanes_of_a_vector_change_no_result(length, dtype):
    def totals(a, b):
        terms = a / b, b / a[::-1], np.log(a), 1 / a, a * np.inf, np.sqrt(a - 0.5), a % b, -a - b
        return [
            reduce(x) for x, reduce in zip(terms, [np.sum] * 6 + [np.prod, np.max], strict=True)
        ]

    a, b = (1 + abs(normal(length, dtype=dtype, seed=k)) for k in (0, 1))
    check(totals, a, b)
    check(lambda a, b: (np.where(a > 1.1, b, a), a > 1.1), a, b)


STEPS = [
    lambda a, b: np.tanh(a) * b,
    lambda a, b: np.log(1 + a * a) - b,
    lambda a, b: a / (1.5 + tg.sigmoid(b)),
    lambda a, b: np.where(a > 0.1, b, a),
    lambda a, b: np.sqrt(1 + abs(a)).sum(0),
    lambda a, b: a.mean(-1, keepdims=True),
    lambda a, b: a.max(-1),
    lambda a, b: a @ b.T,
    lambda a, b: a.T @ b,
    lambda a, b: a.T[::-1],
    lambda a, b: a[..., ::2].reshape(-1),
    lambda a, b: a[..., [0, -1, 0]],
    lambda a, b: tg.softmax(a),
    lambda a, b: np.concatenate([a, b], -1),
    lambda a, b: np.stack([a, b], 1),
    lambda a, b: np.pad(a, 1),
    lambda a, b: a.astype(np.float64),
]


@pytest.mark.usefixtures("any_vectors")
@sampled(12, 1000)
def test_random_chains_of_loops_at_uneven_sizes(examples):
    steps = st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 9)), min_size=3, max_size=7)

    @settings(max_examples=examples)
    @given(steps, st.tuples(st.integers(1, 40), st.integers(1, 40)), st.sampled_from(FLOATS))
    def compare(steps, shape, dtype):
        def chain(*inputs):
            values = list(inputs)
            for step, other in steps:
                with contextlib.suppress(ValueError, IndexError):  # the shapes do not fit
                    values.append(step(values[-1], values[other % len(values)]))
            return sum(value.mean() for value in values[-2:])

        inputs = [normal(*shape, dtype=dtype, seed=k) for k in range(2)]
        check(with_gradients(chain), *inputs, tolerance=np.finfo(dtype).eps ** 0.5)

    compare()


def test_a_long_float32_sum_stays_accurate():
    assert tg.jit(np.sum)(np.full(4_000_000, 0.1, np.float32)) == pytest.approx(4e5, rel=1e-6)


INDICES = [
    lambda i, j: (i,),
    lambda i, j: (i[0],),
    lambda i, j: (i, j),
    lambda i, j: (i[:, None], j),
    lambda i, j: (slice(None), i, j),
    lambda i, j: (i, slice(None, None, -2), j),
    lambda i, j: (1, slice(None), j),
    lambda i, j: (..., j),
    lambda i, j: (i, None, j),
    lambda i, j: (slice(1, 3), i, ..., j),
    lambda i, j: (None, np.array([True, True, False, True]), j),
    lambda i, j: (np.arange(3), 2, i.astype(np.int8)),
]


@pytest.mark.parametrize("index", INDICES)
def test_indices_that_are_inputs(index):
    def step(x, i, j):
        return with_gradients(lambda x: x[index(i, j)])(x)

    assert is_native(check(step, normal(4, 5, 19), np.array([3, -1, 3]), np.array([0, 4, 0])))


@pytest.mark.parametrize("fill", [0.0, 1.0, 0.3])
def test_an_operand_that_is_one_constant_throughout(fill):
    def step(x, i):
        filled = np.full((20, 20), fill)
        products = filled @ x, x @ filled, filled[0] @ x, x.T @ filled[0], np.sort(x * 0 + filled)
        return products, tg.Tensor(filled)[i], np.concatenate([x, filled]), np.power(filled, x)

    check(step, normal(20, 20), np.array([1, 3]))


def test_long_rows():
    def step(x):
        return x.max(), x.argmax(1), (x > 3).any(1), np.exp(x).sum(1), x % 0.3, np.sin(x), x @ x[0]

    check(step, normal(9, 2003))


def test_an_input_can_index_a_constant():
    table = tg.Tensor(normal(6, 2))
    check(lambda i: (table[i], tg.scatter_add(np.zeros(6), i, 1.0)), np.array([5, 0, 5]))


def test_functions_with_no_loop_run_as_numpy_calls_between_the_others():
    def step(x):
        signs, logs = np.linalg.slogdet(x * 2)
        return np.sort(x + 1) * 2, scipy.special.erf(x) + logs * signs, np.percentile(x, 30)

    assert not is_native(check(step, normal(4, 4)))


def test_a_users_primitive_is_fused_like_any_other():
    softsign = tg.primitive(
        "add", lambda x: x / (1 + abs(x)), lambda g, out, x: g / (1 + abs(x)) ** 2
    )
    assert is_native(check(with_gradients(lambda x: softsign(x * 2)), normal(20)))


def test_a_users_primitive_that_needs_real_arrays_runs_as_a_numpy_call():
    def forward(a, b):
        return np.array([x * y if x > 0 else y for x, y in zip(a, b, strict=True)])

    def rules(g, out, a, b):
        return g * np.asarray(b) * (a > 0), [
            h * x if x > 0 else h for h, x in zip(g, a, strict=True)
        ]

    function = with_gradients(tg.primitive("gate", forward, rules))
    step = check(function, normal(5), normal(5, seed=1))
    assert_same(step(-normal(5), normal(5)), function(-normal(5), normal(5)))


def test_arrays_that_the_step_makes_can_be_edited():
    def step(x, i):
        y = alias = x * 2
        y += 1
        y[i, 0] = x[0, 1]
        y[y < 0] = 0
        return alias, np.multiply(y, 3, out=np.zeros_like(x))

    check(step, normal(3, 2), 1)


@pytest.mark.parametrize("dtype", [np.float16, ">f4"])
def test_dtypes_with_no_native_code_still_work(dtype):
    check(lambda x: (x * 2).sum(), np.arange(4).astype(dtype))


def test_dead_and_repeated_work_is_dropped():
    def step(x):
        np.tanh(x)
        return np.exp(x) + np.exp(x) * (tg.Tensor(3.0) - 2).data

    source = check(step, normal(9)).source
    assert (source.count("tanh("), source.count("exp("), source.count(" * ")) == (0, 1, 0)
