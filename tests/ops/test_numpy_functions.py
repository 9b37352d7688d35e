"""Each NumPy call gives NumPy's own value, shape and dtype, and a gradient that checks out."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import tinygrad_rl as tg
from tinygrad_rl.operation import Primitive
from tinygrad_rl.ops.registry import DIFFERENTIABLE

# Each line is a call, and then the shapes of a and b to try it on.
ANY = [(), (0,), (3,), (2, 0), (2, 3), (2, 1, 3)]
FULL = [(), (3,), (2, 3), (2, 1, 3)]
CUBE = [(2, 3, 4)]
SQUARE = [(1, 1), (3, 3), (2, 3, 3)]
PAIRS = [((), ()), ((2, 1), (3,)), ((2, 0), (1,))]
CALLS = {
    "np.linalg.cholesky(a @ a.mT + np.eye(a.shape[-1], dtype=a.dtype))": SQUARE,
    "np.linalg.svd(a).S, np.linalg.svdvals(a), np.linalg.slogdet(a)[1]": SQUARE,
    "np.linalg.eigh(a)[0], np.linalg.eigvalsh(a)": SQUARE,
    "np.linalg.pinv(a), np.rot90(a), np.partition(a, 1), np.trapezoid(a), *np.gradient(a)": [
        (2, 3)
    ],
    "np.convolve(a, a), np.correlate(a, a), np.linspace(a, 1, 3), np.interp(0.5, range(3), a)": [
        (3,)
    ],
    "+a, -a, abs(a), a.copy(), np.copy(a), np.positive(a), np.conjugate(a), np.real(a)": ANY,
    "np.fabs(a), np.fix(a), np.deg2rad(a), np.radians(a), np.rad2deg(a), np.degrees(a)": ANY,
    "*np.modf(a), round(a.sum(), 1), a.round(), np.round(a, 1), np.around(a * 50, -1)": ANY,
    "2 + a, 2 - a, 2 * a, 2 / a, 2**a, a**2, a**0, a**-1, a % 0.7, 3 % a, a // 0.7": ANY,
    "*divmod(a, b), *np.divmod(a, b), np.float_power(abs(a), b), np.logaddexp2(a, b)": PAIRS,
    "np.fmax(a, b), np.fmin(a, b), np.copysign(a, b), np.multiply.outer(a, b)": PAIRS,
    "np.where(a > 0, a, b), np.where(a > b, 1.5, b), np.select([a > 1, a < 0], [a, b], a)": PAIRS,
    "a.clip(-1, 1), np.clip(a, None, b), np.clip(a, min=b), np.clip(a, b, -b)": PAIRS,
    "np.nan_to_num(a), np.nan_to_num(a + np.where(a > 0, np.nan, 0).astype(a.dtype))": ANY,
    "np.exp(a, dtype=float), np.stack([a], dtype=float), a.copy(order='C')": FULL,
    "a.astype(np.float64), np.astype(a, a.dtype), np.full_like(a, a.sum())": ANY,
    "a.sum(), np.sum(a, keepdims=True), a.prod(), a.cumsum(), np.cumprod(a), np.nansum(a)": ANY,
    "a.mean(), a.var(), a.std(), a.max(), np.amin(a), np.ptp(a), np.nanmean(a)": FULL,
    "a.sum(-1), a.sum((0, 2)), np.sum(a, axis=()), np.add.reduce(a), a.sum(dtype=float)": CUBE,
    "np.mean(a, (-1, 0), keepdims=True), np.var(a, 1, ddof=1), np.std(a, (0, 2), ddof=1)": CUBE,
    "np.max(a, (0, 1)), np.amax(a, -1), np.min(a, -2, keepdims=True), np.prod(a, (2, 0))": CUBE,
    "np.cumsum(a, 1), a.cumprod(-1), np.add.accumulate(a), np.maximum.reduce(a, 1)": CUBE,
    "np.average(a), np.average(a, 1, abs(a[0, :, 0])), np.average(a, weights=a * a)": CUBE,
    "np.diff(a), np.diff(a, 2, 1), np.diff(a, 0), np.diff(a, 1, 0, a[0, 0, 0], a)": CUBE,
    "np.sort(a), np.sort(a, 0), np.sort(a, None), np.median(a), np.median(a, (0, 1))": CUBE,
    "a[0], a[-1, 1:, ::-2], a[..., None, 1], a[[1, 0, 1]], a[a > 0], a[[]], a[()]": CUBE,
    "a[[0, 1], :, [2, 2]], a[:, [True, False, True]], a[np.int64(1)], a[True], a[0, 1, 2]": CUBE,
    "a[np.ix_([0, 0], [2, 1])], a[np.array([[1, -1], [0, 1]])], a[:, [0, 0]], *a": CUBE,
    "np.take(a, [[5, 5]]), a.take(1, -1), np.take(a, [7, -9], 1, mode='wrap')": CUBE,
    "np.take(a, [7, -9], 1, mode='clip'), np.take_along_axis(a, np.argsort(a, 1), 1)": CUBE,
    "a.reshape(-1), a.reshape(1, -1), np.ravel(a), a.flatten(), a.T, np.transpose(a)": FULL,
    "np.squeeze(a), np.expand_dims(a, (0, -1)), np.broadcast_to(a, (2, *a.shape))": ANY,
    "np.atleast_1d(a), np.atleast_2d(a), *np.atleast_3d(a, a), np.flip(a), np.roll(a, 2)": ANY,
    "np.reshape(a, (4, 6), order='F'), a.transpose(1, -1, 0), a.transpose((2, 0, 1)), a.mT": CUBE,
    "np.swapaxes(a, 0, -1), np.moveaxis(a, (0, 1), (-1, 0)), a[:1].squeeze(0)": CUBE,
    "np.matrix_transpose(a), np.linalg.matrix_transpose(a), np.flipud(a), np.fliplr(a)": CUBE,
    "*np.broadcast_arrays(a, b), np.append(a, b), np.concatenate([a, b], None)": PAIRS,
    "np.stack([a, 2 * a], -1), np.hstack([a, a]), np.vstack([a, a]), np.dstack([a, a])": ANY,
    "np.concatenate([a, a[:, :1], a.astype(float)], -2), np.column_stack([a[0, 0], a[1].T])": CUBE,
    "*np.split(a, 2, -1), *np.split(a, [1, 5], 1), *np.array_split(a, 3, 2), *np.unstack(a)": CUBE,
    "*np.hsplit(a, 3), *np.vsplit(a, 2), *np.dsplit(a, [1]), *np.hsplit(a[0, 0], 2)": CUBE,
    "np.tile(a, 2), np.tile(a, (2, 1, 0, 3)), np.repeat(a, 2), np.diagflat(a, 1)": ANY,
    "a.repeat(2, 1), np.repeat(a, [2, 0, 1], -2), np.flip(a, (0, -1)), np.roll(a, -1, 1)": CUBE,
    "np.roll(a, (1, 2), (0, -1)), np.pad(a, 1), np.pad(a, (1, 2), constant_values=(3, 4))": CUBE,
    "*[np.pad(a, ((0, 5), (1, 2)), m) for m in ('edge', 'reflect', 'symmetric', 'wrap')],": [
        (2, 3)
    ],
    "np.diag(a), np.diag(a, 1), np.diag(a, -4), np.tril(a), np.triu(a, 1)": [(3,), (2, 3)],
    "a.diagonal(), np.diagonal(a, -1, 2, 0), a.trace(), np.trace(a, 1, -1, -2)": CUBE,
    "np.linalg.diagonal(a, offset=1), np.linalg.trace(a), np.tril(a, -1), np.triu(a)": CUBE,
    "sliding_window_view(a, (1, 2, 3)), sliding_window_view(a, (2, 2), (-1, -1))": CUBE,
    "a @ b, np.matmul(a, b), np.linalg.matmul(a, b), np.dot(a, b), a.dot(b)": [
        ((3,), (3,)),
        ((3,), (3, 2)),
        ((2, 3), (3,)),
        ((2, 0), (0, 2)),
        ((3,), (2, 3, 4)),
        ((4, 2, 3), (3,)),
        ((4, 2, 3), (3, 2)),
        ((2, 3), (4, 3, 2)),
        ((2, 1, 2, 3), (4, 3, 2)),
    ],
    "np.inner(a, b), np.outer(a, b), np.tensordot(a, b, 0), np.kron(a, b)": [
        ((), (3,)),
        ((3,), (3,)),
        ((2, 3), (4, 1, 3)),
    ],
    "np.vdot(a, b), np.vecdot(a, b), np.linalg.vecdot(a, b, axis=0)": [((2, 3), (2, 3))],
    "np.linalg.multi_dot([a, b.T, a]), np.dot(a, a[0, 0]), np.cross(a, b[0])": [((2, 3), (2, 3))],
    "np.tensordot(a, b), np.tensordot(a, b, ([-1, 1], [1, 0])), np.tensordot(a, b, (0, 2))": [
        ((2, 3, 4), (3, 4, 2))
    ],
    "*[np.einsum(s, a) for s in ('ii', 'ii->i', 'ij->', 'ji', 'ij->j', '...i->i...')],": [(3, 3)],
    "np.einsum('iji->j', a), np.einsum('iii', a), np.einsum(a, [0, ..., 1], [1, ..., 0])": [
        (2, 2, 2)
    ],
    "*[np.einsum(s, a, b) for s in ('ij,jk', 'ij,ij->i', 'ij,kl->li', 'ii,ij->', 'Ba,aA')],": [
        ((3, 3), (3, 3))
    ],
    "np.einsum('...ij,...jk->...ki', a, b), np.einsum('abij,bjk->', a, b)": [
        ((2, 1, 2, 3), (4, 3, 2)),
        ((2, 4, 2, 1), (4, 3, 2)),
        ((2, 4, 2, 0), (4, 0, 2)),
    ],
    "np.einsum('i, ij, j, ->', a, b, a, a[0]), np.einsum('i,j,k', a, a, a, optimize=True)": [
        ((3,), (3, 3))
    ],
    "np.linalg.norm(a), np.linalg.norm(a, keepdims=True), np.linalg.vector_norm(a)": ANY,
    "*[np.linalg.norm(a, p, -1) for p in (0, 0.5, 1, 2, 3, -1, np.inf, -np.inf)],": CUBE,
    "*[np.linalg.norm(a, p, (2, 0)) for p in ('fro', 1, -1, np.inf, -np.inf)],": CUBE,
    "np.linalg.matrix_norm(a), np.linalg.matrix_norm(a, ord=1, keepdims=True)": CUBE,
    "np.linalg.det(a), np.linalg.inv(shift(a)), np.linalg.solve(shift(a), a)": SQUARE,
    "np.linalg.solve(shift(a), b),": [((2, 3, 3), (3,)), ((3, 3), (2, 3, 1))],
}
NAMES = {
    "np": np,
    "sliding_window_view": sliding_window_view,
    "shift": lambda a: a + 9 * np.eye(a.shape[-1], dtype=a.dtype),
}
CASES = [
    pytest.param(text, shapes if shapes and type(shapes[0]) is tuple else (shapes,), id=text[:40])
    for text, cases in CALLS.items()
    for shapes in cases
]


def function_of(text):
    return eval(f"lambda a, b=None: ({text})", NAMES)


def samples(shapes, seed, dtype=np.float64):
    rng = np.random.default_rng(seed)
    signed = [rng.uniform(0.2, 2, shape) * rng.choice([-1, 1], shape) for shape in shapes]
    return [np.asarray(x, dtype)[()] for x in signed]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("text", "shapes"), CASES)
def test_values_shapes_and_dtypes_are_numpys(text, shapes, dtype):
    arrays = samples(shapes, 0, dtype)
    tensors = [tg.Tensor(x, requires_grad=True) for x in arrays]
    f = function_of(text)
    for ours, numpys in zip(f(*tensors), f(*arrays), strict=True):
        np.testing.assert_allclose(ours.data, numpys, rtol=2e-5, atol=1e-6, strict=True)
        ours.backward(np.ones(ours.shape))
    assert (tensors[0].grad.shape, tensors[0].grad.dtype) == (shapes[0], dtype)


@pytest.mark.parametrize(("text", "shapes"), CASES)
@settings(max_examples=2)
@given(seed=st.integers(0, 2**32 - 1))
def test_first_and_second_derivatives_match_finite_differences(text, shapes, seed):
    f = function_of(text)
    arrays = samples(shapes, seed)
    direction = samples(shapes, seed + 1)

    def mixed(t):  # one number that every output and every input element takes part in
        outputs = f(*[x + t * d for x, d in zip(arrays, direction, strict=True)])
        weights = samples([np.shape(y) for y in outputs], seed + 2)
        return sum(np.sum(np.sin(y) * w) for y, w in zip(outputs, weights, strict=True))

    step, t = 1e-7, np.float64(0)
    for g in (mixed, tg.grad(mixed)):
        slope = (g(t + step) - g(t - step)) / (2 * step)
        assert tg.grad(g)(t) == pytest.approx(slope, rel=1e-4, abs=1e-5)


def test_every_composed_function_is_tried_above(monkeypatch):
    untried = {f for f, ours in DIFFERENTIABLE.items() if not isinstance(ours, Primitive)}
    for function in list(untried):

        def spy(*args, function=function, ours=DIFFERENTIABLE[function], **kwargs):
            untried.discard(function)
            return ours(*args, **kwargs)

        monkeypatch.setitem(DIFFERENTIABLE, function, spy)
    for case in CASES:
        text, shapes = case.values
        function_of(text)(*map(tg.Tensor, samples(shapes, 0)))
    assert untried == set()


@pytest.mark.parametrize(
    "text",
    [
        "a + 1, a / 2, a**2, a.sum(), a.mean(), a.var(), a.std(), a.prod(), a.cumsum(), a @ a",
        "a.clip(2), a.round(-1), np.sqrt(a), np.linalg.norm(a), np.diff(a), np.tril(a), a & 1",
        "np.pad(a, 1), np.sort(a), a.max(), np.einsum('i,i', a, a), np.diff(a > 2), ~a",
    ],
)
def test_integers_follow_numpy(text):
    array, f = np.array([3, 1, 26]), function_of(text)
    for ours, numpys in zip(f(tg.Tensor(array)), f(array), strict=True):
        np.testing.assert_allclose(np.asarray(ours), numpys, strict=True)


def test_flags_positions_and_fresh_arrays_are_plain_values():
    f = function_of(
        "a > 0, 0 >= a, a == a, a != 1, a.argmax(), np.argmin(a, 1), a.argsort(), np.isnan(a),"
        "np.zeros_like(a), np.ones_like(a), np.allclose(a, a), np.nonzero(a)[0], np.where(a)[1]"
    )
    (array,) = samples([(2, 3)], 0)
    for ours, numpys in zip(f(tg.Tensor(array, requires_grad=True)), f(array), strict=True):
        assert not isinstance(ours, tg.Tensor)
        np.testing.assert_array_equal(ours, numpys, strict=True)


def test_scatter_add_adds_at_repeated_positions_and_differentiates_both_ways():
    x, values = tg.Tensor([1.0, 2.0, 3.0], True), tg.Tensor([10.0, 20.0, 30.0], True)
    y = tg.scatter_add(x, [2, 0, 2], values)
    y.backward([1.0, 2.0, 3.0])
    assert (y.tolist(), x.grad.tolist(), values.grad.tolist()) == (
        [21, 2, 43],
        [1, 2, 3],
        [3, 1, 3],
    )


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("a + b", ((2, 3), (4,))),
        ("a @ b", ((2, 3), (4, 5))),
        ("a @ b", ((), ())),
        ("np.where(a > 0, a, b)", ((2, 3), (4,))),
        ("np.concatenate([a, b])", ((2, 3), (2, 4))),
        ("np.stack([a, b])", ((2,), (3,))),
        ("np.stack([a, b], 1)", ((2,), (3,))),
        ("np.tensordot(a, b, 1)", ((2, 3), (4, 5))),
        ("np.inner(a, b)", ((2, 3), (4,))),
        ("np.einsum('ij,jk', a, b)", ((2, 3), (4, 5))),
        ("np.einsum('ii', a)", ((2, 3),)),
        ("np.linalg.solve(a, b)", ((2, 2), (3,))),
        ("a.reshape(b.shape)", ((2, 3), (4,))),
        ("np.broadcast_to(a, b.shape)", ((2, 3), (4,))),
        ("tg.scatter_add(a, ..., b)", ((2, 3), (4,))),
        ("a.max(1)", ((2, 0),)),
    ],
)
def test_shapes_that_do_not_fit_are_all_named(text, shapes):
    tensors = dict(zip("ab", map(tg.Parameter, samples(shapes, 0)), strict=False))
    with pytest.raises(tg.ShapeError) as error:
        eval(text, {"np": np, "tg": tg, **tensors})
    assert all(str(shape) in str(error.value) for shape in shapes)
