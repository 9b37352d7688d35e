import subprocess
import sys

import numpy as np
import pytest
from hypothesis import find, given
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

import tinygrad_rl as tg
from tinygrad_rl import testing
from tinygrad_rl.testing import check_example, check_op

relu6 = tg.primitive("relu6", lambda x: np.clip(x, 0, 6), lambda g, out, x: g * (x > 0))


def failure(*args, **kwargs):
    with pytest.raises(tg.GradientError) as caught:
        check_op(*args, **kwargs)
    return caught.value.report


def test_a_failure_shrinks_to_the_simplest_input():
    report = failure(relu6)
    assert [x.tolist() for x in report.inputs] == [7.0]
    assert report.fault.operation == "relu6"
    assert "The simplest failing input: 7.0" in str(report)


def test_the_domain_limits_the_search():
    assert check_op(relu6, domain=(-5, 5), max_examples=30).passed
    assert 6 < failure(relu6, domain=(0, np.inf)).inputs[0] <= 1000
    assert failure(relu6, domain=st.just(8.5)).inputs[0] == 8.5


def test_each_input_may_have_its_own_domain_and_shape():
    seen = []

    def f(a, b):
        seen.append((a.shape, b.shape, a.data.min() > 0, b.data.max() < 0))
        return a @ b

    check_op(f, 2, domain=[(1, 2), (-2, -1)], shapes=[(2, 3), (3,)], order=2, max_examples=5)
    assert set(seen) == {((2, 3), (3,), True, True)}


def test_a_rule_that_only_broadcasting_breaks_is_found():
    def by_b(g, out, a, b):
        return g if np.shape(b) == out.shape else 0 * g

    plus = tg.primitive("plus", np.add, (lambda g, out, a, b: g, by_b))
    assert [x.tolist() for x in failure(plus, 2).inputs] == [[0.0], 0.0]


def test_kinks_are_counted_but_a_search_of_nothing_else_fails():
    assert check_op(abs, max_examples=20).skipped > 0
    assert "Nothing was checked" in failure(np.sqrt, domain=(-2, -1), max_examples=5).failure


def test_a_function_that_needs_other_shapes_is_told_how_to_get_them():
    with pytest.raises(IndexError) as caught:
        check_op(lambda x: x[1, 2])
    assert "shapes=[(2, 3), (3,)]" in "".join(caught.value.__notes__)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"domain": (2, 1)}, r"low < high.* got \(2, 1\)"),
        ({"domain": "positive"}, "or a strategy, and got 'positive'"),
        ({"shapes": [(2,), (2,)]}, "a shape and a domain for each of n_inputs=1"),
        ({"n_inputs": 0}, "at least one input.* got n_inputs=0"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(tg.ArgumentError, match=words):
        check_op(np.sin, **arguments)


@given(testing.tensors((2, 1), domain=(1, 2), dtype=np.float32))
def test_tensors_follow_their_arguments(x):
    assert (x.shape, x.dtype, x.requires_grad) == ((2, 1), np.float32, True)
    assert np.all((x >= 1) & (x <= 2))


@given(testing.broadcastable_shapes(3, max_dims=2))
def test_broadcastable_shapes_broadcast(shapes):
    assert len(shapes) == 3
    assert len(np.broadcast_shapes(*shapes)) <= 2


@given(testing.expression_graphs())
def test_an_expression_prints_as_code_that_computes_what_the_engine_does(f):
    names = {"np": np, "tg": tg}
    exec(repr(f), names)
    on_arrays = names["f"](*map(np.array, names["inputs"]))
    on_tensors = f(*[tg.Tensor(x, requires_grad=True) for x in f.inputs])
    assert on_tensors.item() == pytest.approx(on_arrays, rel=1e-9, abs=1e-9)


@given(testing.expression_graphs(smooth=True, max_inputs=1))
def test_smooth_expressions_have_symmetric_hessians(f):
    (x,) = f.inputs
    hessian = np.reshape(tg.hessian(f)(x), (x.size, x.size))
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-9 * (1 + abs(hessian).max()))


def test_networks_expose_a_wrong_activation():
    squash = tg.primitive("squash", np.tanh, lambda g, out, x: g * (1 - out))

    def fails(net):
        try:
            tg.check_grad(lambda: net.model(net.x), wrt=net.model)
        except tg.GradientError as error:
            return error.report.fault.operation == "squash"
        return False

    assert repr(find(testing.networks(activations=[squash]), fails)).startswith("MLP([1, 1")


def test_without_hypothesis_the_import_says_what_to_install():
    code = "import sys; sys.modules['hypothesis'] = None; import tinygrad_rl.testing"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].endswith('pip install ".[testing]"')
    assert "During handling" not in error


def test_check_example_discards_kinks_and_keeps_faults():
    def search(f, strategy):
        given(strategy)(lambda x: check_example(f, x) and None)()

    search(np.abs, st.sampled_from([0.0, 1.0]))
    with pytest.raises(Unsatisfiable):
        search(np.abs, st.just(0.0))
    with pytest.raises(tg.GradientError, match="The rule of wrong"):
        search(tg.primitive("wrong", np.abs, lambda g, out, x: g), st.sampled_from([0.0, -1.0]))
