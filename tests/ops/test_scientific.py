"""SciPy's ufuncs, decompositions and sampled curves: their values, slopes and edges."""

import math
import subprocess
import sys

import numpy as np
import pytest
from numpy import linalg
from scipy import linalg as scipy_linalg
from scipy import special, stats

import tinygrad_rl as tg
from tinygrad_rl import trees
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.ops import error_function
from tinygrad_rl.ops.registry import SCIPY_SPECIAL

RNG = np.random.default_rng(0)
V, W, M = RNG.uniform(0.1, 0.9, 6), RNG.uniform(0.1, 0.9, 4), RNG.normal(size=(4, 3))
KNOTS, STACK = np.array([0.25, 0.4, 0.55, 0.7]), RNG.normal(size=(2, 3, 3))
POSITIVE = STACK + 5 * np.eye(3)

CALLS = {
    **{name: (f := getattr(special, name), *[V, V[::-1]][: f.nin]) for name in SCIPY_SPECIAL},
    "gammaln below 0": (special.gammaln, -V - 1),
    "cholesky": (linalg.cholesky, POSITIVE),
    "cholesky, upper": (lambda a: linalg.cholesky(a, upper=True), POSITIVE),
    "eigh": (linalg.eigh, STACK),
    "eigvalsh, upper": (lambda a: linalg.eigvalsh(a, "U"), STACK),
    "svd, tall": (linalg.svd, M),
    "svd, wide": (linalg.svd, M.T),
    "svd, reduced": (lambda a: linalg.svd(a, False), M[:, :2].T),
    "svd, the first of all columns": (lambda a: linalg.svd(a).U[:, :2], M[:, :2]),
    "norms": (lambda a: [linalg.norm(a, k, (2, 0), True) for k in (2, -2, "nuc")], STACK),
    "slogdet": (linalg.slogdet, STACK),
    "pinv": (linalg.pinv, M),
    "pinv of rank 1": (lambda a, b: linalg.pinv(np.outer(a, b), 1e-4), V, W),
    "interp": (np.interp, V, KNOTS, W),
    "interp, ends": (lambda x, fp, end: np.interp(x, KNOTS, fp, end[0], end[1]), V, W, W),
    "interp, period": (lambda x, xp: np.interp(x, xp, W, period=0.5), V, KNOTS),
    "interp, one knot": (np.interp, V, KNOTS[:1], W[:1]),
    **{
        f"{f.__name__}, {mode}": (
            lambda a, b, f=f, m=mode: (f(a, b, m), f(b, a, m), f(a, a**2, m)),
            V,
            W,
        )
        for f in (np.convolve, np.correlate)
        for mode in ("full", "same", "valid")
    },
    "trapezoid": (lambda y, x: (np.trapezoid(y, x, axis=0), np.trapezoid(y, dx=x[0])), M, W),
    "gradient": (lambda f: np.gradient(f, 0.5), M),
    "gradient, uneven": (lambda f, x: np.gradient(f, x**2, 2.0, edge_order=2), M, KNOTS),
    "linspace": (lambda a: np.linspace(a, 2, 4, retstep=True, axis=1), W),
    "linspace, short": (lambda a: [np.linspace(*a[:2], n, n != 2) for n in (1, 2)], W),
    "rot90": (lambda a: [np.rot90(a, k, (2, 0)) for k in range(-1, 3)], STACK),
    "partition": (lambda a: (np.partition(a, 2, 0), np.partition(a, [1, 7], None)), M),
}


def assert_trees_close(ours, theirs, **tolerance):
    for a, b in zip(trees.flatten(ours), trees.flatten(theirs), strict=True):
        np.testing.assert_allclose(tg.Tensor(a).data, tg.Tensor(b).data, **tolerance, strict=True)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-12), (np.float32, 2e-5)])
def test_values_and_dtypes_are_those_for_arrays(name, dtype, error):
    f, *arrays = CALLS[name]
    arrays = [x.astype(dtype) for x in arrays]
    assert_trees_close(f(*map(tg.Parameter, arrays)), f(*arrays), rtol=error, atol=error)


@pytest.mark.parametrize("name", CALLS)
def test_slopes_match_finite_differences_and_compile_and_batch(name):
    f, *arrays = CALLS[name]

    def total(*xs):
        return sum(np.sin(y + 1).sum() for y in trees.flatten(f(*xs)))

    tg.check_grad(total, *arrays, order=2)
    slopes = tg.grad(total)
    assert_trees_close(tg.jit(slopes)(*arrays), slopes(*arrays), atol=1e-10)
    batched = tg.vmap(slopes)(*[np.stack([x * 0.99, x]) for x in arrays])
    assert_trees_close(batched[1], slopes(*arrays), atol=1e-10)


@pytest.mark.parametrize(("dtype", "last", "error"), [("f8", 26, 1e-13), ("f4", 9, 1e-5)])
def test_erf_and_erfc_agree_with_the_c_library_far_into_the_tail(dtype, last, error):
    x = np.r_[np.linspace(-last, last, 4001), 1e-30, np.inf, -np.inf, np.nan, 1e30].astype(dtype)
    for name, rtol in (("erf", 8 * np.finfo(dtype).eps), ("erfc", error)):
        ours, expected = getattr(error_function, name), [getattr(math, name)(v) for v in x]
        np.testing.assert_allclose(ours(x), expected, rtol=rtol)
        np.testing.assert_allclose(tg.jit(ours)(x), expected, rtol=rtol)


def test_the_slope_of_digamma_is_scipys_trigamma_on_both_sides_of_0():
    x = np.r_[np.linspace(-5, 30, 999), 1e-9, 1e9, 0.0]
    slopes = tg.grad(lambda x: special.digamma(x).sum())(x)
    np.testing.assert_allclose(slopes, special.polygamma(1, x), rtol=1e-13)


def test_xlogy_is_0_with_finite_slopes_where_x_is_0():
    x, y = tg.Parameter([0.0, 0.0, 2.0]), tg.Parameter([0.0, np.e, 1.0])
    z = special.xlogy(x, y)
    assert special.xlogy(0, y).tolist() == [0, 0, 0]
    z.sum().backward()
    np.testing.assert_allclose([z.data, x.grad, y.grad], [[0, 0, 0], [0, 1, 0], [0, 0, 2]])


def test_scipy_is_not_loaded_for_exact_gelu():
    code = "from tinygrad_rl import nn; nn.GELU('none')([1.0]); import sys; print(*sys.modules)"
    assert b"scipy" not in subprocess.check_output([sys.executable, "-c", code])


Q = linalg.qr(RNG.normal(size=(3, 3)))[0]
REPEATED, RANK_1 = Q * [1.0, 1.0, 3.0] @ Q.T, np.outer(W, V[:3])


@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: np.exp(linalg.eigh(a)[0]).sum(), REPEATED),
        (lambda a: np.exp(linalg.eigvalsh(a)).sum(), np.eye(3)),
        (lambda a: linalg.eigh(a)[1][:, 2] ** 2 * linalg.eigh(a)[0].sum(), REPEATED),
        (lambda a: (linalg.svdvals(a) ** 2).sum(), RANK_1),
        (lambda a: ((linalg.svdvals(a) - 1) ** 2).sum(), Q),
        (lambda a: (r := linalg.svd(a)).U[:, :1] * r.S[0] @ r.Vh[:1], RANK_1),
        (lambda a: np.exp(linalg.eigh(a)[0]).sum(), np.eye(3)),
        (lambda a: linalg.eigh(a)[1][:, 2] * linalg.eigh(a)[1][2, 2], np.diag([1.0, 1.0, 3.0])),
        (lambda a: (u := linalg.svd(a).U[:, 2:]) @ u.T, M[:3, :2]),
        (lambda a: matrix_function(np.log, a), np.diag([1.0, 2.0, 3.0])),
    ],
)
def test_a_result_that_ties_leave_smooth_has_its_true_gradient(f, a):
    def total(a):
        y = f(a)
        return (y * np.random.default_rng(1).normal(size=y.shape)).sum()

    steps = 1e-6 * np.eye(a.size).reshape(-1, *a.shape)
    expected = [(total(a + h) - total(a - h)) / 2e-6 for h in steps]
    np.testing.assert_allclose(tg.grad(total)(a).ravel(), expected, atol=1e-7)


def matrix_function(f, a):
    w, v = linalg.eigh(a)
    return v * f(w) @ v.T


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit])
@pytest.mark.parametrize(
    ("f", "a"),
    [
        (lambda a: linalg.eigh(a)[1][0, 0], REPEATED),
        (lambda a: matrix_function(np.sqrt, a)[1, 0], REPEATED),
        (lambda a: matrix_function(np.sqrt, a)[1, 0], np.eye(3)),
        (lambda a: (matrix_function(np.log, a) * Q).sum(), np.eye(3)),
        (lambda a: ((r := linalg.svd(a, False)).U * r.S @ r.Vh)[0, 1], RANK_1),
        (lambda a: matrix_function(np.log, a)[1, 0], np.eye(3)),
        (lambda a: matrix_function(np.log, a).sum(), np.eye(3)),
        (lambda a: matrix_function(np.log, a)[1, 0], np.diag([1.0, 1.0, 3.0])),
        (lambda a: matrix_function(np.log, a)[1, 0], REPEATED),
        (lambda a: matrix_function(np.sin, a)[1, 0], np.zeros((2, 2))),
        (lambda a: ((v := linalg.eigh(a)[1]) * np.log(linalg.eigvalsh(a)) @ v.T)[1, 0], np.eye(2)),
        (lambda a: tg.grad(lambda a: ((linalg.eigvalsh(a) - 1) ** 2).sum())(a)[1, 0], np.eye(2)),
        (lambda a: ((r := linalg.svd(a)).U * np.log(r.S) @ r.Vh)[0, 1], np.eye(3)),
        (lambda a: ((r := linalg.svd(a, False)).U * r.S @ r.Vh)[2, 1], np.eye(3, 2) * [1, 0]),
        (lambda a: linalg.svd(a).U[0, 3], M[:, :2]),
        (lambda a: ((v := linalg.eigh(a)[1]) * np.exp(linalg.eigvalsh(a)) @ v.T).sum(), REPEATED),
    ],
)
def test_a_gradient_that_needs_vectors_which_are_not_unique_is_nan(f, a, wrap):
    assert np.isnan(wrap(tg.grad(f))(a)).any()


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit])
def test_cholesky_refuses_a_matrix_that_is_not_positive_definite(wrap):
    f = wrap(lambda a: linalg.cholesky(tg.Tensor(a)))
    f(POSITIVE)
    with pytest.raises(linalg.LinAlgError, match="positive definite"):
        f(-POSITIVE)


def test_a_singular_matrix_spoils_only_its_own_slogdet_gradient():
    a = np.stack([np.ones((2, 2)), np.diag([2.0, 4.0])])
    slopes = tg.grad(lambda a: linalg.slogdet(a).logabsdet[1])(a)
    np.testing.assert_allclose(slopes, [np.zeros((2, 2)), np.diag([0.5, 0.25])])


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (special.logsumexp, "tg.logsumexp"),
        (special.softmax, "tg.softmax"),
        (stats.norm.logpdf, "distributions.Normal"),
        (stats.norm(0, 1).cdf, "distributions.Normal"),
        (stats.entropy, "Categorical"),
        (lambda t: scipy_linalg.cholesky(np.diag(t)), "np.linalg"),
        (lambda t: np.r_[0.0, t], "np.hstack"),
        (lambda t: np.c_[t, t], "np.column_stack"),
    ],
)
def test_a_function_that_does_not_dispatch_is_told_our_way(call, advice):
    with pytest.raises(UnsupportedError, match=advice):
        call(tg.Parameter(V))


def test_complex_values_in_a_compiled_step_keep_their_imaginary_parts():
    def f(a):
        z = np.fft.fft(a)
        return [
            abs(y)
            for y in (
                linalg.svdvals(z),
                linalg.eigvalsh(z),
                np.gradient(z[0]),
                np.correlate(z[0], z[1]),
            )
        ]

    assert_trees_close(tg.jit(f)(STACK[0]), f(STACK[0]))
