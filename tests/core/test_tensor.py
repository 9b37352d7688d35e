import contextvars
import copy
import math
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import tinygrad_rl as tg


def leaf(value):
    return tg.Tensor(value, requires_grad=True)


def test_editing_an_operand_or_an_index_afterwards_leaves_the_gradient_alone():
    start, factor, index = np.ones(2), np.array([3.0, 4.0]), np.array([0, 1, 1])
    x = leaf(start)
    y = (x * x * factor)[index].sum()
    start[:], factor[:], index[:] = 9, 0, 0
    y.backward()
    assert x.grad.tolist() == [6, 16]


def test_a_graph_keeps_the_value_that_a_parameter_had():
    w = tg.Parameter([3.0])
    before, y = w.data, w * w
    w.assign([5.0])
    y.backward()
    assert (before, w.grad, w.data) == ([3], [6], [5])


@pytest.mark.parametrize("make", [leaf, tg.Parameter, lambda v: (leaf(v) * 1)[::-1]])
def test_data_cannot_be_written_through(make):
    x = make([1.0, 1.0])
    with pytest.raises(ValueError, match="read-only"):
        x.data[0] = 2
    with pytest.raises(tg.UnsupportedError, match="assign"):
        x.data = np.zeros(2)
    with pytest.raises(tg.UnsupportedError, match="in place"):
        x[0] = 2
    with tg.no_grad(), pytest.raises(tg.UnsupportedError, match="in place"):
        np.add.at(x, [0], 1)
    with tg.no_grad(), pytest.raises(ValueError, match="read-only"):
        np.add(x, 1, out=x)
    assert x.tolist() == [1, 1]


def test_augmented_assignment_rebinds_a_tensor():
    x = y = leaf(2.0)
    y += 1
    y *= x
    y.backward()
    assert (x.item(), y.item(), x.grad) == (2, 6, 5)


def test_augmented_assignment_never_detaches_a_parameter():
    w = same = tg.Parameter([2.0])
    with pytest.raises(tg.UnsupportedError, match="assign"):
        w -= 1
    with tg.no_grad():
        w -= 0.5
    assert w is same
    assert w.data == [1.5]


def test_assign_keeps_the_dtype_and_refuses_another_shape():
    w = tg.Parameter([1, 2], name="w", dtype=np.float32)
    w.assign([3, 4])
    with pytest.raises(tg.ShapeError, match=r"of w needs shape \(2,\), and got shape \(3,\)"):
        w.assign([1, 2, 3])
    np.testing.assert_array_equal(w.data, np.float32([3, 4]), strict=True)


def set_element(t):
    np.zeros(2)[0] = t[0]


def add_into_array(t):
    total = np.zeros(2)
    total += t


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (np.asarray, "np.asarray"),
        (lambda t: float(t[0]), r"float\(t\)"),
        (lambda t: math.exp(t[0]), "math.exp"),
        (lambda t: np.sum([t, t]), "np.stack"),
        (lambda t: np.array([t[0], t[1]]), "np.stack"),
        (lambda t: np.ones(2).dot(t), "array @ t"),
        (np.fft.fft, "np.fft.fft"),
        (np.spacing, "np.spacing"),
        (np.subtract.reduce, "np.subtract.reduce"),
        (lambda t: np.pad(t, 1, mode="median"), "np.pad.*median"),
        (lambda t: t.sum(where=[True, False]), "np.sum.*where"),
        (add_into_array, r"array = array \+ t"),
    ],
)
def test_a_call_that_would_drop_the_gradient_says_so_and_gives_the_way_out(call, named):
    with pytest.raises(tg.UnsupportedError, match=named) as error:
        call(leaf([1.0, 2.0]))
    assert all(way in str(error.value) for way in (".data", ".item()", "tg.primitive"))


def test_storing_a_tracked_scalar_in_an_array_is_refused():
    with pytest.raises((tg.UnsupportedError, ValueError)) as error:
        set_element(leaf([1.0, 2.0]))
    assert "drop the gradient" in f"{error.value} {error.value.__cause__}"


def test_untracked_values_convert_freely():
    x = leaf([1.0, 2.0])
    assert np.fft.fft(x.detach()).real.tolist() == [3, -1]
    assert np.arange(5)[tg.Tensor([3, 1])].tolist() == [3, 1]
    with tg.no_grad():
        assert (float(x[1]), np.asarray(x).tolist()) == (2, [1, 2])


def test_formatting_and_repr():
    assert f"{leaf(2.0) / 3:.3f} {leaf([1.0, 2.0]):.1f}" == "0.667 [1.0 2.0]"
    assert repr(tg.Parameter([1.5], "w")) == "Parameter([1.5], name='w', requires_grad=True)"
    assert repr(leaf(np.float32(1)) * 2) == "Tensor(2., dtype=float32, op=multiply)"


def test_numpy_on_the_left_gives_nodes_and_gradients_in_the_tensors_dtype():
    x = leaf(np.float32([1, 2]))
    y = (np.float64(3) * x).sum() + np.ones(2) @ x
    y.backward()
    assert (y.dtype, (x * 0.5).dtype) == (np.float64, np.float32)
    np.testing.assert_array_equal(x.grad, np.float32([4, 4]), strict=True)


def test_integers_become_float64_only_to_be_differentiated():
    assert (tg.Tensor([1]).dtype, leaf([1]).dtype, tg.Parameter(1).dtype) == (int, float, float)
    assert not leaf([1.5]).astype(int).requires_grad


@pytest.mark.parametrize("bad", [1j, [1j], np.ones(1, complex), "1", None, np.ma.ones(1)])
def test_what_is_not_real_numbers_is_refused(bad):
    for call in (tg.Tensor, leaf([1.0]).__mul__, tg.sigmoid, tg.Parameter([1.0]).assign):
        with pytest.raises(tg.DTypeError, match=r"Expected real numbers|would lose its mask"):
            call(bad)


def test_lists_of_tensors_stay_on_the_graph():
    x = leaf(2.0)
    y = tg.Tensor([[x, 1.0], [x * x, 3]]).sum() + (leaf([1.0, 1.0]) @ [x, x]) + tg.Tensor(x)
    y.backward()
    assert x.grad == 8


def test_no_grad_stays_out_of_a_thread_that_inherits_its_context():
    program = """
import contextvars, sys, types
from concurrent.futures import ThreadPoolExecutor
flags = {name: getattr(sys.flags, name) for name in dir(sys.flags) if name[0] != "_"}
sys.flags = types.SimpleNamespace(**flags | {"thread_inherit_context": 1})
import tinygrad_rl as tg
records = lambda: (tg.Parameter(1.0) * 2).requires_grad
with tg.no_grad(), ThreadPoolExecutor() as pool:
    print(pool.submit(contextvars.copy_context().run, records).result(), records(), end=" ")
print(records())
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["True", "False", "True"]


def test_no_grad_holds_for_its_own_thread_only_and_ends_on_an_error():
    x, seen = leaf(1.0), []
    with pytest.raises(KeyError), tg.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
        raise KeyError
    assert [*seen, (x * 2).requires_grad] == [True, False, True]


def test_a_cut_is_remembered_and_named_when_backward_has_nothing_to_do():
    x = leaf(1.0)
    for cause, y in [("detach", x.detach() * 2), ("no_grad", tg.no_grad()(np.exp)(x) + 1)]:
        with pytest.raises(tg.NoGraphError, match=f"cut by {cause}"):
            y.backward()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_leaf_copies_whole_and_a_computed_node_refuses(clone):
    w = tg.Parameter(np.float32([3]), name="w")
    (w * 2).backward()
    twin = clone(w)
    (twin * twin).backward()
    assert (type(twin), twin.name, twin.dtype) == (tg.Parameter, "w", np.float32)
    assert (twin.grad, w.grad) == ([8], [2])
    with pytest.raises(tg.UnsupportedError, match="detach"):
        clone(w * 2)


def test_naming_a_named_node_keeps_both_names():
    y = (leaf(1.0) * 2).named("y")
    assert (y.named("Q").name, y.name) == ("Q", "y")


def test_slice_bounds_are_part_of_the_snapshot():
    x, start = leaf([1.0, 2.0, 3.0]), np.array(1)
    y = x[start:2].sum()
    start += 1
    y.backward()
    assert x.grad.tolist() == [0, 1, 0]


def test_one_no_grad_object_serves_overlapping_contexts():
    shared, first, second = tg.no_grad(), contextvars.copy_context(), contextvars.copy_context()
    for context in (first, second):
        context.run(shared.__enter__)
    for context in (first, second):
        context.run(shared.__exit__, None, None, None)
        assert context.run(lambda: leaf(1.0) * 2).requires_grad


def test_no_grad_refuses_to_decorate_a_generator_whose_body_it_would_miss():
    with pytest.raises(tg.UnsupportedError, match="with"):
        tg.no_grad()(lambda: (yield))


def test_an_integer_parameter_never_rounds_an_update_away():
    count = tg.Parameter([1], requires_grad=False)
    with pytest.raises(tg.DTypeError, match="cut floats"):
        count.assign([0.5])
    count.requires_grad = True
    with pytest.raises(tg.DTypeError, match="int64"):
        (count * 0.5).backward()


def test_a_masked_array_on_the_left_cannot_cut_the_graph():
    with pytest.raises(tg.UnsupportedError, match="drop the gradient"):
        np.ma.ones(2) * leaf([1.0, 2.0])


@pytest.mark.parametrize(
    ("habit", "advice"),
    [
        (lambda t: t.relu(), r"tg\.relu\(t\)"),
        (lambda t: t.detach().numpy(), r"t\.data"),
        (lambda t: t.max(dim=0), "axis and keepdims"),
        (lambda t: t * (np.ones(2), {}), r"env\.reset"),
    ],
)
def test_a_habit_from_another_library_is_told_our_spelling(habit, advice):
    t = leaf([1.0, 2.0])
    with pytest.raises((AttributeError, tg.TinygradError), match=advice):
        habit(t)
    assert not hasattr(t, "relu") and "relu" not in dir(t)
