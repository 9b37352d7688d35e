"""Masks and indices are known by where they came from, so the code is right at other inputs."""

import gc

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.derivation.matrix.reader import assert_true_as_written, close, run_code
from tinygrad_rl import nn
from tinygrad_rl.ops.provenance import ORIGINS

HERE, FRESH = np.random.default_rng(0).normal(size=(2, 4, 3))
ROWS, ALL = np.arange(4), np.ones((4, 3), bool)
SOME = np.arange(12).reshape(4, 3) % 3 > 0
CAUTION = "may have been computed outside the graph"


def explained(f, whole, at=HERE):
    x = tg.Parameter(at, name="x")
    return tg.explain((lambda: f(x).sum()) if whole else f(x).sum())


def gradient(f, at=FRESH):
    x = tg.Parameter(at)
    with np.errstate(all="ignore"):
        f(x).sum().backward()
    return x.grad


def kept(x):
    mask, _ = x > 0, x > 1e-9
    return np.where(mask, x**2, 0) + x * mask


DIRECT = [
    kept,
    lambda x: x * (x > 0),
    lambda x: np.where(abs(x - 0.1) < 0.5, x**2, x),
    lambda x: x[ROWS, x.argmax(1)] ** 2,
    lambda x: x.ravel()[x.argmax()] ** 2,
    lambda x: np.take_along_axis(x, x.argmin(1)[:, None], 1) ** 2,
    lambda x: np.take_along_axis(x, x.argsort(0), 0)[:2] ** 2,
]
COMBINED = [
    lambda x: x * ~(x > 0),
    lambda x: x * ((x > -0.5) & (x < 0.5)),
    lambda x: np.where((x < -0.5) | (x > 0.5), x**2, x),
    lambda x: (x > 0).astype(float) * x,
    lambda x: x * (1 - (x > 0)),
    lambda x: x * ((x > 0) + (x > 0.5)),
    lambda x: x * np.where(x > 0, 1.0, 0.1),
    lambda x: x * (x > 0) / (x > 0).sum(),
    lambda x: x * (x > 0).any(1)[:, None],
    lambda x: np.where(x[1, 0] > 0, x**2, x),
]


@pytest.mark.parametrize(
    ("f", "whole"), [(f, False) for f in DIRECT] + [(f, True) for f in DIRECT + COMBINED]
)
def test_a_mask_or_an_index_of_known_origin_is_computed(f, whole):
    d = explained(f, whole)
    assert list(d.inputs) == ["x"]
    assert CAUTION not in d.text() + d.code()
    assert d.backprop.agrees
    assert close(run_code(d, x=FRESH)["x"], gradient(f))


@pytest.mark.parametrize("f", COMBINED)
def test_what_was_computed_from_a_mask_unseen_is_an_input_and_is_said_to_be(f):
    d = explained(f, whole=False)
    assert len(d.inputs) > 1
    assert CAUTION in d.text() and CAUTION in d.code()
    assert close(run_code(d)["x"], gradient(f, HERE))


@pytest.mark.parametrize("whole", [False, True])
def test_labels_that_equal_an_argmax_stay_labels(whole):
    def loss(z, t):
        assert (z.argmax(1) == t).mean() <= 1
        return nn.cross_entropy(z, t)

    d, t = explained(lambda z: loss(z, HERE.argmax(1)), whole), FRESH.argmin(1)
    assert "argmax" not in d.code()
    assert close(run_code(d, x=FRESH, t=t)["x"], gradient(lambda z: loss(z, t)))


def narrowed_in_place(x, valid):
    mask = x > 0
    mask &= valid
    return x * mask


def narrowed_by_the_caller(x, valid):
    mask = (lambda: x > 0)()
    mask &= valid
    return x * mask


def cleared_in_place(x, valid):
    mask = x > 0
    mask[~valid] = False
    return x * mask


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    "f",
    [
        lambda x, valid: x * ((x > 0) & valid),
        narrowed_in_place,
        narrowed_by_the_caller,
        cleared_in_place,
    ],
)
def test_a_mask_that_makes_no_difference_here_is_not_dropped(f, whole):
    d = explained(lambda x: f(x, ALL), whole)
    assert_true_as_written(d)
    mask = SOME if d.inputs["m"].all() else SOME & (FRESH > 0)
    assert close(run_code(d, x=FRESH, m=mask)["x"], gradient(lambda x: f(x, SOME)))


@pytest.mark.parametrize("whole", [False, True])
def test_data_that_equals_a_comparison_stays_data(whole):
    d = explained(lambda x: (x > 0, np.where(HERE > 0, x, 0))[1], whole)
    assert close(run_code(d, x=FRESH, m=SOME)["x"], SOME)


def test_a_mask_from_before_an_assignment_is_an_input():
    x = tg.Parameter(HERE, name="x")
    mask = x > 0
    x.assign(2 * HERE)
    assert list(tg.explain((x * mask).sum()).inputs) == ["x", "m"]


def test_a_number_computed_from_the_data_of_a_step_is_not_written_out():
    d = explained(lambda x: (y := np.exp(x)) / y.data.max(), whole=False)
    assert CAUTION in d.code()
    assert close(run_code(d, x=FRESH, c=2.0)["x"], np.exp(FRESH) / 2)


def test_an_index_that_counts_only_some_rows_is_an_input():
    assert len(explained(lambda x: x[np.array([0, 1]), np.array([2, 2])], False).inputs) == 3


def test_a_comparison_is_a_plain_array_and_its_note_goes_with_it():
    x = tg.Parameter(HERE)
    mask = x > 0
    assert type(mask) is np.ndarray and mask.flags.writeable
    key = id(mask)
    assert key in ORIGINS
    del mask
    gc.collect()
    assert key not in ORIGINS


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sqrt(2 * tg.relu(x)),
        lambda x: np.sqrt((tg.relu(x) ** 2)[:, 2:].sum(1)),
        lambda x: np.sqrt(np.clip(x + 0.5, 0, 5)),
        lambda x: np.where(x > 0, x * np.log(x), 0),
        lambda x: np.where(x > 0, 1 + np.sqrt(x), x),
        lambda x: np.where(x < 5, np.exp(x) - 1, x),
        lambda x: np.sqrt(x)[ROWS, x.argmax(1)],
        lambda x: np.log(x)[:, 0],
    ],
)
def test_the_code_keeps_exact_zeros_that_matter_only_at_other_inputs(f):
    fresh = np.array([[1.0, 0, -1], [2, 800, 0], [3, -2, 1], [1, -1, 0]])
    expected = gradient(f, fresh)
    assert np.isfinite(expected).all()
    assert close(run_code(explained(f, False, abs(HERE)), x=fresh)["x"], expected)


def test_a_root_that_cannot_be_zero_needs_no_care():
    assert "errstate" not in explained(lambda x: np.sqrt(tg.relu(x) ** 2 + 1e-5), False).code()


BRANCHES = {
    "item": lambda h: h * 2 if h.sum().item() > 0 else h * 3,
    "comparison": lambda h: h * 2 if h.sum() > 0 else h * 3,
    "any": lambda h: h * 2 if (h > 0).any() else h * 3,
    "truth": lambda h: h * 2 if h[0] else h * 3,
    "list": lambda h: h / max(h.tolist()),
    "data": lambda h: h / float(h.data.max()),
}


@pytest.mark.parametrize("as_function", [False, True])
@pytest.mark.parametrize("way", BRANCHES)
def test_the_code_says_that_it_keeps_a_branch_or_a_number_that_python_chose(way, as_function):
    x = tg.Parameter([1.0, -0.5], name="x")

    def loss():
        return np.sum(BRANCHES[way](np.tanh(x)))

    assert "the code keeps it" in " ".join(
        tg.explain(loss if as_function else loss()).code().split()
    )


def test_a_computed_mask_and_a_look_at_the_finished_loss_need_no_caution():
    x = tg.Parameter([1.0, -0.5], name="x")
    h = np.tanh(x)
    loss = np.sum(np.where(abs(h) > 0.5, h, 0.1 * h))
    loss.item()
    assert "outside the graph" not in tg.explain(loss).code()
