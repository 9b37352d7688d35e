from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_rl as tg
from tinygrad_rl import grad, nn


def test_derivatives_of_any_order():
    f, slopes = np.sin, []
    for _ in range(5):
        f = grad(f)
        slopes.append(f(0.0))
    assert slopes == [1, 0, -1, 0, 1]


def test_inner_and_outer_variables_are_never_confused():
    assert grad(lambda x: grad(lambda y: x * y * y)(x))(3) == 12
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0) == 1
    assert grad(lambda x: x * tg.jvp(lambda y: x * y, 2.0, 1.0)[1])(3.0) == 6
    assert tg.jvp(lambda x: tg.jvp(lambda y: x * y * y, x, x)[1], 2.0, 1.0) == (16, 24)
    assert grad(lambda x: tg.vjp(lambda y: y * y, 3.0)[1](x * x)[0])(2.0) == 24


def test_results_are_the_users_own_numpy_values():
    x = np.float32([1, 2])
    value, (by_a, by_b) = tg.value_and_grad(lambda a, b: (a + b).sum(), (0, -1))(x, x)
    by_a += 1
    assert (value, by_a.tolist(), by_b.tolist(), by_b.dtype) == (6, [2, 2], [1, 1], np.float32)
    assert type(grad(lambda x: grad(lambda y: x * y * y)(2.0))(1.0)) is np.float64


def test_a_gradient_that_depends_on_a_parameter_can_be_trained_on():
    w = tg.Parameter(3.0)
    slope = grad(lambda x: w * x * x)(2.0)
    assert w.grad is None
    (slope**2).backward()
    assert w.grad == 96
    with tg.no_grad():
        assert grad(lambda x: w * x * x)(2.0).dtype.type is type(grad(lambda x: w * x)(2.0))


def test_a_pull_back_uses_the_values_of_its_forward_pass():
    w = tg.Parameter(3.0)
    _, pull_back = tg.vjp(lambda x: w * w * x, 1.0)
    w.assign(10.0)
    (slope,) = pull_back(1.0)
    slope.backward()
    assert (slope.item(), w.grad) == (9, 6)


def test_what_the_output_does_not_depend_on_gets_zeros():
    assert grad(lambda x, y: 2.0, 1)(1.0, [1, 2]).tolist() == [0, 0]
    assert tg.hessian(np.sum)([1.0, 2.0]).tolist() == [[0, 0], [0, 0]]
    assert tg.jacobian(lambda x: x[:0])([1.0, 2.0]).shape == (0, 2)


def test_jacobian_hessian_vjp_and_jvp_match_closed_forms():
    rng = np.random.default_rng(0)
    a, x, v = rng.normal(size=(2, 3)), rng.normal(size=3), rng.normal(size=2)
    expected = np.cos(a @ x)[:, None] * a

    def f(x):
        return np.sin(a @ x)

    assert_allclose(tg.jacobian(f)(x), expected)
    assert_allclose(tg.vjp(f, x)[1](v)[0], v @ expected)
    assert_allclose(tg.jvp(f, (x,), (x,))[1], expected @ x)
    assert_allclose(tg.hessian(f)(x), -np.einsum("k,ki,kj->kij", f(x), a, a))
    assert_allclose(tg.jacobian(grad(lambda x: f(x) @ v))(x), -(a.T * (v * f(x))) @ a)


def test_hessian_by_several_arguments_is_a_table_of_blocks():
    assert tg.hessian(lambda x, y: x * x * y, (0, 1))(2.0, 3.0) == ((6, 4), (4, 0))


def test_arguments_may_be_dicts_and_lists_of_arrays():
    weights = {"layers": [(np.ones((1, 2)), np.ones(2))], "scale": 2.0}

    def f(weights):
        ((w, b),) = weights["layers"]
        return ([3.0] @ w + b).sum() * weights["scale"]

    result = grad(f)(weights)
    ((by_w, by_b),) = result["layers"]
    assert (by_w.tolist(), by_b.tolist(), result["scale"]) == ([[6, 6]], [2, 2], 8)
    assert tg.jvp(f, (weights,), (weights,)) == (16, 32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: grad(np.sin)([1.0, 2.0]), r"shape \(2,\).*tg.jacobian"),
        (lambda: grad(np.sin, 1)(1.0), "argnums=1"),
        (lambda: grad(np.add, (0, -2))(1.0, 2.0), "distinct"),
        (lambda: grad(lambda x: None)(1.0), "returned None"),
        (lambda: tg.jvp(np.sin, [1.0, 2.0], [1.0]), r"\(1,\) for a primal of shape \(2,\)"),
        (lambda: tg.jvp(np.add, (1.0, 2.0), (1.0,)), "2 tangents"),
        (lambda: tg.vjp(np.sin, [1.0, 2.0])[1](1.0), r"\(2,\), and got shape \(\)"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(tg.ArgumentError, match=message):
        call()


class Line(NamedTuple):
    slope: float
    offset: float


@dataclass(frozen=True)
class Weights:
    line: Line
    scale: np.ndarray
    unused: None = None


def test_a_gradient_has_the_structure_of_its_argument():
    weights = Weights(Line(2.0, 1.0), np.array([1.0, 3.0]))
    result = grad(lambda w: ((w.line.slope * 5 + w.line.offset) * w.scale).sum())(weights)
    assert (type(result.line), result.line, result.unused) == (Line, (20, 4), None)
    assert result.scale.tolist() == [11, 11]
    assert grad(lambda pair: pair[0] ** 2)([3.0, None]) == [6, None]


def test_a_function_may_return_a_tree():
    def f(x):
        return x.sum() ** 2, {"double": 2 * x}

    x = np.array([1.0, 2.0])
    first, rest = tg.jacobian(f)(x)
    assert (first.tolist(), rest["double"].tolist()) == ([6, 6], [[2, 0], [0, 2]])
    assert tg.vjp(f, x)[1]((1.0, {"double": [1.0, 0.0]}))[0].tolist() == [8, 6]
    first, rest = tg.jvp(f, x, [1.0, 0.0])[1]
    assert (first, rest["double"].tolist()) == (6, [2, 0])


def test_a_hessian_that_cannot_fit_in_memory_is_refused():
    with pytest.raises(tg.LimitError, match=r"100,000 × 100,000.*tg.jvp"):
        tg.hessian(lambda x: (x**3).sum())(np.ones(100_000))


def assigned(w, v):
    w.assign(2 * v)
    return (w * w).sum()


def assigned_and_used(w, v):
    return assigned(w, v) + v.sum()


def assigned_under_no_grad(w, v):
    with tg.no_grad():
        w.assign(v)
    return (w * w).sum()


@pytest.mark.parametrize("f", [assigned, assigned_and_used, assigned_under_no_grad])
@pytest.mark.parametrize("trainable", [True, False])
def test_a_gradient_through_assign_is_refused(f, trainable):
    w = tg.Parameter([0.0, 0.0], requires_grad=trainable)
    with pytest.raises(tg.UnsupportedError, match=r"assign.*Compute with the argument itself"):
        grad(f, 1)(w, [1.0, 2.0])


def test_a_gradient_through_load_state_dict_or_by_unused_parameters_is_refused():
    net = nn.Linear(2, 1, rng=0)

    def loaded(state):
        net.load_state_dict(state)
        return net([1.0, 2.0]).sum()

    with pytest.raises(tg.UnsupportedError, match="load_state_dict"):
        grad(loaded)(net.state_dict())
    with pytest.raises(tg.UnsupportedError, match="uses the Parameter w_1 directly"):
        grad(lambda parameters: net([1.0, 2.0]).sum())(net.parameters())


def test_a_gradient_is_not_lost_in_a_new_parameter():
    with pytest.raises(tg.UnsupportedError, match="Parameter"):
        grad(lambda x: tg.Parameter(x) ** 2)(3.0)


def test_a_function_may_store_a_statistic_of_its_argument():
    mean = tg.Parameter(0.0, requires_grad=False)

    def f(x):
        mean.assign(0.5 * mean + 0.5 * x.mean())
        return (x * x).sum()

    assert (grad(f)([1.0, 3.0]).tolist(), mean.item()) == ([2, 6], 1)


def test_writing_into_an_array_names_np_stack():
    def f(x):
        out = np.zeros(2)
        out[0] = x[0] * x[1]
        return out.sum()

    with pytest.raises(tg.UnsupportedError, match=r"np\.stack"):
        grad(f)([1.0, 2.0])


def test_has_aux_passes_on_what_is_not_differentiated():
    def f(x):
        return (x**3).sum(), {"twice": 2 * x, "note": "kept"}

    x, aux = np.array([2.0]), {"twice": [4], "note": "kept"}
    assert grad(f, has_aux=True)(x) == ([12], aux)
    assert tg.value_and_grad(f, has_aux=True)(x) == ((8, aux), [12])
    assert tg.jacobian(f, has_aux=True)(x) == ([12], aux)
    assert tg.hessian(f, has_aux=True)(x) == ([[12]], aux)
    assert tg.vjp(f, x, has_aux=True)[2] == aux
    assert type(grad(f, has_aux=True)(x)[1]["twice"]) is np.ndarray
    with pytest.raises(tg.ArgumentError, match="must return a pair"):
        grad(np.sum, has_aux=True)(x)


def test_a_jacobian_too_large_for_one_walk_is_put_together_from_several():
    x = np.linspace(0, 1, 1500)
    assert_allclose(tg.jacobian(np.sin)(x), np.diag(np.cos(x)))
