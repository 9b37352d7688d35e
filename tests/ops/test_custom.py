import numpy as np
import pytest

import tinygrad_rl as tg

cube = tg.primitive("cube", lambda x: x**3, lambda g, out, x: 3 * g * x**2)


def test_a_users_rule_differentiates_to_any_order():
    slopes = [tg.grad(cube), tg.grad(tg.grad(cube)), tg.grad(tg.grad(tg.grad(cube)))]
    assert [slope(2.0) for slope in slopes] == [12, 12, 6]
    assert tg.jvp(cube, [1.0, 2.0], [1.0, 1.0])[1].tolist() == [3, 12]


@pytest.mark.parametrize(
    "vjp",
    [
        (lambda g, out, a, b, k: g * b * k, lambda g, out, a, b, k: g * a * k),
        lambda g, out, a, b, k: (g * b * k, g * a * k),
    ],
    ids=["a tuple of rules", "a rule that returns a tuple"],
)
def test_several_inputs_broadcast_and_take_settings(vjp):
    scaled = tg.primitive("scaled", lambda a, b, k: a * b * k, vjp)
    by_a, by_b = tg.grad(lambda a, b: scaled(a, b, k=2).sum(), (0, 1))([1.0, 2.0], 5.0)
    assert (by_a.tolist(), by_b) == ([10, 10], 6)


def test_a_forward_that_reuses_its_buffer_cannot_change_the_graph():
    buffer = np.empty(1)
    exp = tg.primitive("exp", lambda x: np.exp(x, out=buffer), lambda g, out, x: g * out)
    x = tg.Tensor([0.0], requires_grad=True)
    y = exp(x)
    exp(x + 1)
    y.backward()
    assert x.grad == [1]


def test_a_rule_cannot_write_to_its_arguments():
    x = tg.Tensor([1.0], requires_grad=True)
    with pytest.raises(ValueError, match="read-only"):
        tg.primitive("double", lambda x: x.__imul__(2), lambda g, out, x: 2 * g)(x)
    with pytest.raises(ValueError, match="read-only"):
        tg.primitive("double", lambda x: 2 * x, lambda g, out, x: g.__imul__(2))(x).backward()
    assert x.data == [1]


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda g, out, x: g[:, None] * x, r"shape \(3, 3\) for input 0, which has shape \(3,\)"),
        (lambda g, out, x: None, "returned None"),
        (lambda g, out, x: (g, g), r"2 gradient\(s\) for 1 input"),
    ],
)
def test_a_malformed_gradient_names_the_primitive_and_changes_no_grad(vjp, message):
    x = tg.Tensor(np.ones(3), requires_grad=True)
    with pytest.raises(tg.ArgumentError, match=f"VJP of odd .*{message}"):
        (tg.primitive("odd", np.sin, vjp)(x) + x).sum().backward()
    assert x.grad is None


def test_a_tensor_passed_by_keyword_is_refused_not_cut():
    with pytest.raises(tg.ArgumentError, match="by position"):
        cube(1.0, x=tg.Parameter(2.0))


@np.errstate(all="ignore")
def test_where_shields_a_primitive_that_says_it_is_elementwise():
    root = tg.primitive("root", np.sqrt, lambda g, out, x: g / (2 * out), elementwise=True)
    assert tg.grad(lambda x: np.where(x > 0, root(x), 0).sum())([-4, 4]).tolist() == [0, 0.25]


def test_a_parameter_that_is_no_input_is_refused_not_cut():
    w, x = tg.Parameter(2.0), tg.Parameter(1.0)
    with pytest.raises(tg.ArgumentError, match="Pass it as an input"):
        tg.primitive("scale", lambda x: x * w, lambda g, out, x: g * 2)(x)
    with pytest.raises(tg.ArgumentError, match="Pass it as an input"):
        tg.primitive("scale", lambda x: x * 2, lambda g, out, x: g * w)(x).backward()


def test_editing_a_setting_afterwards_leaves_the_gradient_alone():
    scale = tg.primitive("scale", lambda x, by: x * by[0], lambda g, out, x, by: g * by[0])
    x, by = tg.Parameter(1.0), [3.0]
    y = scale(x, by=by)
    by[0] = 0
    y.backward()
    assert x.grad == 3


def test_a_rule_that_works_only_on_arrays_is_named_when_it_must_be_differentiated():
    sine = tg.primitive("sine", np.sin, lambda g, out, x: g * np.cos(np.asarray(x)))
    assert tg.grad(sine)(0.0) == 1
    with pytest.raises(tg.UnsupportedError, match=r"VJP of sine .*no_grad"):
        tg.grad(tg.grad(sine))(0.0)
