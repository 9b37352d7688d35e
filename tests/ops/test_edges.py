"""Right values at the points where other engines go wrong, and our conventions at kinks."""

import numpy as np
import pytest

import tinygrad_rl as tg

inf, nan = np.inf, np.nan


def gradients(f, *inputs):
    """Return the gradients of the sum of f, after checking that both routes agree on them."""
    leaves = [tg.Tensor(x, requires_grad=True) for x in inputs]
    np.sum(f(*leaves)).backward()
    nested = tg.grad(lambda *x: np.sum(f(*x)) + tg.Parameter(0.0), range(len(inputs)))(*inputs)
    for leaf, on_tensors in zip(leaves, nested, strict=True):
        np.testing.assert_allclose(on_tensors, leaf.grad, atol=1e-12, strict=True)
    return [leaf.grad for leaf in leaves]


def ramp(*shape):
    return np.arange(np.prod(shape), dtype=float).reshape(shape)


def used_twice(x):
    u = x * x
    return u * u + u


ONE_INPUT = {
    "node used twice": (used_twice, 3.0, 114),
    "broadcasting": (lambda x: x * [[1, 2, 3]], np.ones((2, 1)), [[6], [6]]),
    "negative axis": (
        lambda x: np.tensordot(x, ramp(3, 2), ([-1], [0])),
        np.ones((2, 3)),
        [[1, 5, 9], [1, 5, 9]],
    ),
    "matrix times vector": (lambda x: x @ [1, 2], np.ones((2, 2)), [[1, 2], [1, 2]]),
    "vector times matrix": (lambda x: [1, 2] @ x, np.ones((2, 2)), [[1, 1], [2, 2]]),
    "empty axis": (lambda x: x[:, None] + np.zeros((2, 0)), [1.0, 2.0], [0, 0]),
    "repeated index": (lambda x: x[[2, 0, 2, 2]], np.ones(3), [1, 0, 3]),
    "repeated row": (lambda x: x[[-1, 0, 1]], np.ones((2, 2)), [[1, 1], [2, 2]]),
    "repeated subscript": (lambda x: np.einsum("ii,i->", x, [2, 5]), np.eye(2), [[2, 0], [0, 5]]),
    "square of a negative": (lambda x: x**2, -3.0, -6),
    "zeroth power at 0": (lambda x: x**0, 0.0, 0),
    "integer input": (lambda x: x / 2, 3, 0.5),
    "small integers in arctan2": (lambda x: np.arctan2(x, np.int16([200])), 1.0, 200 / 40001),
    "small integer base": (lambda x: np.int8([3]) ** x, 1.0, 3 * np.log(3)),
    "unsigned in fmin": (lambda x: np.fmin(x, np.uint8([2])), [1.0, 3.0], [1, 0]),
    "clip with crossed bounds": (lambda x: np.clip(x, 2, 1), [0.0, 1.0, 2.0], [0, 0, 0]),
    "norm at 0": (np.linalg.norm, [0.0, 0.0], [0, 0]),
    "3-norm at 0": (lambda x: np.linalg.norm(x, 3), [0.0, 0.0], [0, 0]),
    "norm with a zero row": (
        lambda x: np.linalg.norm(x, axis=1),
        [[0, 0], [3, 4]],
        [[0, 0], [0.6, 0.8]],
    ),
    "hypot at 0": (lambda x: np.hypot(x[0], x[1]), [0.0, 0.0], [0, 0]),
    "std of equal values": (np.std, [2, 2, 2], [0, 0, 0]),
    "std of equal values whose mean rounds": (np.std, [0.1, 0.1, 0.1], [0, 0, 0]),
    "product with a zero": (np.prod, [4, 0, 5], [0, 20, 0]),
    "product with two zeros": (np.prod, [4, 0, 0], [0, 0, 0]),
    "product that underflows": (np.prod, [1e-200, 1e-200], [1e-200, 1e-200]),
    "running product with zeros": (np.cumprod, [2, 0, 3, 5, 0], [1, 38, 0, 0, 0]),
    "singular det": (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
    "det of zeros": (np.linalg.det, np.zeros((3, 3)), np.zeros((3, 3))),
    "det of one zero": (np.linalg.det, [[0.0]], [[1]]),
    "tie with itself": (lambda x: np.max(np.stack([x, x])), 2.0, 1),
    "ties in max": (np.max, [1, 3, 3, 3], [0, 1 / 3, 1 / 3, 1 / 3]),
    "ties in min": (np.min, [1, 1, 3], [0.5, 0.5, 0]),
    "tie in maximum": (lambda x: np.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "tie in minimum": (lambda x: np.minimum(1, x), [0, 1, 2], [1, 0.5, 0]),
    "relu at 0": (tg.relu, [-1, 0, 1], [0, 0, 1]),
    "abs at 0": (abs, [-1, 0, 1], [-1, 0, 1]),
    "sign at 0": (np.sign, [-1, 0, 1], [0, 0, 0]),
    "clip on a bound": (lambda x: np.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "sqrt at 0": (np.sqrt, [0.0, -0.0], [inf, inf]),
    "square of sqrt at 0": (lambda x: np.sqrt(x) ** 2, 0.0, nan),
    "sigmoid far out": (tg.sigmoid, [-1000, 0, 1000], [0, 0.25, 0]),
    "softplus far out": (tg.softplus, [-1000, 0, 1000], [0, 0.5, 1]),
    "masked logsumexp": (tg.logsumexp, [0, -inf, 0], [0.5, 0, 0.5]),
    "logsumexp with all masked": (tg.logsumexp, [-inf, -inf], [0, 0]),
    "huge logsumexp": (tg.logsumexp, [1e300, 1e300], [0.5, 0.5]),
    "masked logaddexp": (lambda x: np.logaddexp(x, [0, -inf, -inf]), [-inf, -inf, 0], [0, 0, 1]),
    "masked softmax": (lambda x: tg.softmax(x)[0], [0, -inf, 0], [0.25, 0, -0.25]),
    "masked log_softmax": (lambda x: tg.log_softmax(x)[0], [0, -inf, 0], [0.5, 0, -0.5]),
    "softmax with all masked": (lambda x: tg.softmax(x)[0], [-inf, -inf], [0, 0]),
}


@pytest.mark.parametrize(("f", "x", "expected"), ONE_INPUT.values(), ids=ONE_INPUT)
def test_gradient_is_right_and_raises_no_warning(f, x, expected):
    np.testing.assert_allclose(gradients(f, x)[0], expected, rtol=1e-12, atol=1e-300)


@pytest.mark.parametrize(
    ("point", "value", "expected"),
    [((0, 2), 0, (0, 0)), ((0, 1), 0, (1, 0)), ((0, 0), 1, (0, 0)), ((-2, 3), -8, (12, nan))],
)
def test_power_at_zero_and_below(point, value, expected):
    assert (tg.Tensor(point[0], True) ** tg.Tensor(point[1], True)).item() == value
    np.testing.assert_array_equal(gradients(lambda x, y: x**y, *point), expected)


def test_mixed_second_derivative_of_power_at_exponent_zero():
    assert tg.grad(tg.grad(lambda x, y: x**y, 0), 1)(4.0, 0.0) == 0.25


def test_second_derivatives_survive_zeros_and_singular_matrices():
    assert tg.hessian(np.prod)([4.0, 0.0, 0.0]).tolist() == [[0, 0, 0], [0, 0, 4], [0, 4, 0]]
    of_ad_minus_bc = [[0, 0, 0, 1], [0, 0, -1, 0], [0, -1, 0, 0], [1, 0, 0, 0]]
    assert tg.hessian(np.linalg.det)(np.zeros((2, 2))).reshape(4, 4).tolist() == of_ad_minus_bc


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_sigmoid_reaches_its_limits_and_is_accurate_near_zero(dtype):
    y = tg.sigmoid(np.array([-1000, -8, 1000, nan], dtype))
    expected = np.array([0, 3.3535013046647827e-4, 1, nan], dtype)
    np.testing.assert_allclose(y, expected, rtol=4 * np.finfo(dtype).eps, strict=True)


def shared_by_two_wheres(x):
    root = np.sqrt(x)
    return np.where(x > 5, root, 0) + np.where((x > 0) & (x < 5), 2 * root, 0)


def also_used_unguarded(x):
    root = np.sqrt(x)
    return np.where(x > 0, root, 0) + root


UNCHOSEN = {
    "first branch": (lambda x: np.where(x > 0, np.sqrt(x), 0), [-4, 9], [0, 1 / 6]),
    "second branch": (lambda x: np.where(x == 0, 0, x * np.log(x)), [0, 1], [0, 1]),
    "overflow": (lambda x: np.where(x > 9, x, np.log(1 + np.exp(x))), [1000, 0], [1, 0.5]),
    "scalar": (lambda x: np.where(x > 0, np.sqrt(x), x), -4, 1),
    "nested": (
        lambda x: np.where(x > 0, np.where(x < 5, np.sqrt(x * (5 - x)), x), 0),
        [-1, 1, 6],
        [0, 0.75, 1],
    ),
    "broadcast branch": (lambda x: np.where([[0, 1], [0, 0]], np.sqrt(x), 0), [-4, 9], [0, 1 / 6]),
    "broadcast condition": (lambda x: np.where(False, np.sqrt(x), 0), [-4, 9], [0, 0]),
    "through moves": (
        lambda x: np.where([[True], [False]], np.stack(list(np.sqrt(x)[::-1]))[:, None], 0),
        [-4, 9],
        [0, 1 / 6],
    ),
    "row by row": (
        lambda x: sum(np.where(r > 0, r, 0) for r in np.sqrt(x)),
        [-4, 9, -1],
        [0, 1 / 6, 0],
    ),
    "two wheres": (shared_by_two_wheres, [-4, 1, 9], [0, 1, 1 / 6]),
    "a chosen NaN stays": (lambda x: np.where(x < 0, np.sqrt(x), 0), [-4, 9], [nan, 0]),
    "another use stays": (also_used_unguarded, [-4, 9], [nan, 1 / 3]),
    "times zero is no guard": (lambda x: (x > 0) * np.sqrt(x), [-4, 9], [nan, 1 / 6]),
}


@pytest.mark.parametrize(("f", "x", "expected"), UNCHOSEN.values(), ids=UNCHOSEN)
@np.errstate(all="ignore")
def test_only_what_where_did_not_choose_is_shielded(f, x, expected):
    np.testing.assert_allclose(gradients(f, x)[0], expected)


@np.errstate(all="ignore")
def test_where_shields_higher_and_forward_derivatives_too():
    def f(x):
        return np.where(x > 0, np.sqrt(x), 0)

    np.testing.assert_allclose(tg.hessian(lambda x: f(x).sum())([-4, 4]), [[0, 0], [0, -1 / 32]])
    np.testing.assert_allclose(tg.jvp(f, [-4, 4], [1, 1])[1], [0, 0.25])


@np.errstate(all="ignore")
def test_where_passes_an_infinite_gradient_only_to_what_it_chose_in_a_large_array():
    x = np.resize([0.0, -1.0, 4.0], 6000)
    for f in (lambda x: np.where(x < 0, 0, x), lambda x: np.where(x >= 0, x, 0)):
        assert gradients(f, x)[0][:3].tolist() == [1, 0, 1]
        assert gradients(lambda x, f=f: np.sqrt(f(x)), x)[0][:3].tolist() == [inf, 0, 0.25]


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("scale", [1e19, 1e-30])
@pytest.mark.parametrize(
    ("f", "gradient"),
    [
        (np.linalg.norm, [0.6, 0.8]),
        (lambda x: np.linalg.norm(x, 3), np.array([9, 16]) / 91 ** (2 / 3)),
        (np.std, [-0.5, 0.5]),
    ],
)
def test_a_norm_keeps_its_gradient_where_squares_leave_float32(f, gradient, scale, wrap):
    x = np.array([3 * scale, 4 * scale], np.float32)
    value, slopes = wrap(tg.value_and_grad(f))(x)
    np.testing.assert_allclose(value, f(x.astype(float)), rtol=1e-5)
    np.testing.assert_allclose(slopes, gradient, rtol=1e-5)


def test_arctan2_keeps_its_gradient_where_squares_leave_float32():
    slopes = tg.grad(np.arctan2, (0, 1))(np.float32(3e-30), np.float32(4e-30))
    np.testing.assert_allclose(slopes, [1.6e29, -1.2e29], rtol=1e-5)


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["gelu", "silu"])
def test_a_gated_activation_is_relu_far_from_zero(name, wrap):
    f, x = getattr(tg.nn.functional, name), np.array([1e20, -1e20, np.inf, -np.inf], np.float32)
    assert f(x).tolist() == np.maximum(x, 0).tolist()
    assert wrap(tg.grad(lambda x: f(x).sum()))(x).tolist() == [1, 0, 1, 0]
    assert not wrap(tg.hessian(lambda x: f(x).sum()))(x).any()


@pytest.mark.parametrize("pos_weight", [None, 1.0])
def test_a_logit_that_is_sure_and_right_costs_nothing(pos_weight):
    def loss(x, t=(0, 1, 1)):
        return tg.nn.binary_cross_entropy_with_logits(x, t, reduction="sum", pos_weight=pos_weight)

    x = np.array([-np.inf, 0, np.inf])
    for wrap in (lambda f: f, tg.jit):
        value, slopes = wrap(tg.value_and_grad(loss))(x)
        assert (value, slopes.tolist()) == (pytest.approx(np.log(2)), [0, -0.5, 0])
    assert np.diag(tg.hessian(loss)(x)).tolist() == [0, 0.25, 0]
    assert loss(x, (1, 1, 1)).item() == np.inf


@pytest.mark.parametrize(
    "dtypes", [(bool, bool, bool), (np.int8,) * 3, (bool, bool, float), (np.int8, np.int8, float)]
)
@pytest.mark.parametrize("subscripts", ["ij,jk,kl->il", "ij,ij,ij->", "ij,kl,ii->k"])
def test_einsum_of_flags_and_small_integers_follows_numpy(subscripts, dtypes):
    arrays = [np.array([[100, 90], [0, 80]]).astype(dtype) for dtype in dtypes]
    result = np.einsum(subscripts, *map(tg.Tensor, arrays))
    np.testing.assert_array_equal(result.data, np.einsum(subscripts, *arrays), strict=True)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_arrays_whose_meaning_would_be_lost_are_refused():
    matrix, masked = np.matrix(np.eye(2)), np.ma.array([1.0, 2.0], mask=[False, True])
    for product in (lambda t: matrix * t, lambda t: t * matrix):
        with pytest.raises(tg.UnsupportedError, match=r"np\.asarray\(matrix\)"):
            product(tg.Tensor(np.ones((2, 2))))
    for data in ([masked, masked], [[masked]], [1.0, np.ma.masked], [tg.Tensor([0, 0]), masked]):
        with pytest.raises(tg.DTypeError, match="mask"):
            tg.Tensor(data)


@pytest.mark.parametrize("value", [1.0, [1.0, 2.0]])
def test_a_step_in_the_style_of_micrograd_names_assign(value):
    p = tg.Parameter(value)
    with pytest.raises(tg.UnsupportedError, match=r"p\.assign\(p\.data - step\)"):
        p.data -= 0.1
    assert p.tolist() == value


@pytest.mark.parametrize("wrap", [lambda f: f, tg.jit], ids=["eager", "compiled"])
@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_the_slope_of_sqrt_at_zero_is_inf_and_falling(zero, wrap):
    x = np.array(zero)
    assert (wrap(tg.grad(np.sqrt))(x), wrap(tg.hessian(np.sqrt))(x)) == (np.inf, -np.inf)


def test_many_repeated_and_negative_positions_each_count_in_the_gradient():
    rows, columns = np.tile([0, -1, 1], 100)[:, None], np.tile([0, -1, -1, 2], 10)
    slopes = tg.grad(lambda x: x[rows, columns].sum())(np.zeros((2, 3)))
    np.testing.assert_array_equal(slopes, np.outer([100, 200], [10, 0, 30]))
