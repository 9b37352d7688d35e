"""Hand-written backward passes: right ones pass, and each planted bug is caught and named."""

import copy
import json

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.checking import more_layers_by_hand as more
from tests.checking.layers_by_hand import BUGS, LAYERS, normal, planted

SPELLINGS = [
    (layer, wrong, kind, right, way) for layer, wrong, kind, right, *ways in BUGS for way in ways
]


def failure(*args, **kwargs):
    with pytest.raises(tg.GradientError) as caught:
        tg.check_backward(*args, **kwargs)
    return caught.value.report


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("seed", range(3))
def test_a_right_backward_pass_passes_and_its_arguments_stay_as_they_were(layer, seed):
    forward, backward, args = LAYERS[layer]
    before = copy.deepcopy(args)
    report = tg.check_backward(forward, backward, *args, seed=seed)
    floats = [x for x in args if isinstance(x, np.ndarray) and x.dtype.kind == "f"]
    assert report.checked == sum(x.size for x in floats)
    np.testing.assert_equal(args, before)


@pytest.mark.parametrize(("layer", "wrong", "kind", "right", "way"), SPELLINGS)
def test_a_planted_bug_is_caught_and_named(layer, wrong, kind, right, way):
    report = failure(*planted(layer, right, way))
    assert [(f.variable, f.kind) for f in report.faults] == [(x, kind) for x in wrong.split()]


@pytest.mark.parametrize(
    ("layer", "right", "way", "wrong", "words"),
    [
        ("rnn", '(1 - c["out"] ** 2)', '(1 - np.tanh(c["out"]) ** 2)', "x h wx wh b", "slope"),
        ("rnn", "dz.sum(0)", "dout.sum(0)", "b", "slope"),
        ("softmax", "p[np.arange(n), y] -= 1", "pass", "scores", "off by +0.2 at 5 of its 15"),
        ("softmax", "p[np.arange(n), y] -= 1", "p[:, y] -= 1", "scores", "off by -0.2 at 10 of"),
        ("embedding", "np.zeros(shape)", "np.ones(shape)", "table", "even when dout is 0"),
        ("relu", "return dout", "return dout.astype(int)", "x", "array of integers"),
        ("affine", "dout.sum(0)", "np.int64(dout).sum(0) * 1.0", "b", "array of integers"),
        ("affine", "dout.sum(0)", "dout.sum(0) / 15", "b", "shape (5, 3) of the output"),
        ("batchnorm", " - unit * (dunit * unit).mean(0)", "", "x", "x is wrong."),
    ],
)
def test_a_message_says_what_the_evidence_shows_and_no_more(layer, right, way, wrong, words):
    faults = failure(*planted(layer, right, way)).faults
    assert [f.variable for f in faults] == wrong.split()
    assert all(words in f.message for f in faults), faults


def test_a_wrong_slope_is_given_as_its_ratio_to_the_right_one():
    report = failure(lambda x: (np.exp(x), None), lambda dout, _: dout, np.log([2.0, 1.0]))
    assert "0.5 for dout[0]" in report.fault.message


@pytest.mark.parametrize("layer", dict.fromkeys(bug[0] for bug in more.BUGS))
def test_a_right_backward_pass_in_another_style_passes(layer):
    forward, backward, args = layer(None)
    assert tg.check_backward(forward, backward, *args).checked


@pytest.mark.parametrize(("layer", "bug", "wrong", "kind"), more.BUGS)
def test_a_bug_in_another_style_is_caught_and_named(layer, bug, wrong, kind):
    forward, backward, args = layer(bug)
    faults = failure(forward, backward, *args).faults
    found = [(f.variable.removeprefix("params['").removesuffix("']"), f.kind) for f in faults]
    assert found == [(x, kind) for x in wrong.split()]


@pytest.mark.parametrize(
    ("right", "way", "kind"),
    [
        ("dunit - dunit.mean(0) -", "dunit -", "missing path"),
        ("(dout * unit).sum(0)", "(dout * unit).sum() + 0 * gamma", "wrong axis"),
    ],
)
def test_a_mean_left_out_and_a_sum_too_many_are_named(right, way, kind):
    assert [f.kind for f in failure(*planted("batchnorm", right, way)).faults] == [kind]


def test_patterns_are_found_in_large_arrays_too():
    args = normal((64, 100), (100, 100), 100)
    forward, backward, _ = LAYERS["affine"]
    assert tg.check_backward(forward, backward, *args).checked == 16_500
    (fault,) = failure(*planted("affine", "rows.T @ dout", "rows.T @ dout / 64")[:2], *args).faults
    assert "factor of 64, which is the batch size" in fault.message
    assert failure(*planted("affine", "w.T", "w")[:2], *args).fault.kind == "transpose"


def test_a_report_is_plain_data():
    data = failure(*planted("affine", "dout.sum(0)", "dout.mean(0)")).to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert data["verdicts"] == {"x": "right", "w": "right", "b": "wrong"}
    (fault,) = data["faults"]
    assert (fault["expected"], fault["actual"]) == pytest.approx((1, 1 / 5))


def test_other_forms_of_the_two_functions():
    def split(x, *, scale):
        return x * scale, x**2, (x, scale)

    for backward in (
        lambda da, db, c: da * c[1] + 2 * c[0] * db,
        lambda d, c: d[0] * c[1] + 2 * c[0] * d[1],
    ):
        assert tg.check_backward(split, backward, [1, 2], scale=3).verdicts == {"x": "right"}
    assert tg.check_backward(lambda x: (x @ x, x), lambda x: 2 * x, np.float32([1, 2]))
    assert tg.check_backward(
        lambda a, b: (a * b, (a, b)), lambda g, c: (g * c[1], g * c[0]), 2.0, 3.0
    )
    report = tg.check_backward(
        lambda x, p: (p["w"] * x, (x, p)),
        lambda g, c: (g * c[1]["w"], {"w": g * c[0]}),
        np.ones(2),
        {"w": tg.Parameter([2.0, 3.0])},
    )
    assert list(report.verdicts) == ["x", "p['w']"]


def test_random_draws_and_objects_start_each_call_afresh():
    class Dropout:
        def forward(self, x):
            self.mask = np.random.rand(*x.shape) < 0.5  # noqa: NPY002
            return x * self.mask, None

        def backward(self, dout, _):
            return dout * self.mask

    layer = Dropout()
    assert tg.check_backward(layer.forward, layer.backward, np.ones(20)).checked == 20
    assert not vars(layer)


def test_a_gradient_that_is_left_out_is_a_fault():
    for way in ("dx, dw, None", "dx, dw"):
        (fault,) = failure(*planted("affine", "dx, dw, db", way)).faults
        assert (fault.variable, fault.kind) == ("b", "missing")
    forward, backward = lambda y, t: ((y - t) @ (y - t), y - t), lambda g, error: 2 * g * error
    assert "Not checked: t" in repr(tg.check_backward(forward, backward, *normal(3, 3)))


def test_a_backward_pass_that_raises_still_gets_a_report():
    report = failure(*planted("affine", "w.T", "w"))
    assert [(fault.variable, fault.kind) for fault in report.faults] == [
        (x, "raised") for x in "xwb"
    ]
    assert "ValueError" in report.failure


def test_kinks_are_skipped_and_a_check_of_nothing_does_not_pass():
    forward, backward, _ = LAYERS["relu"]
    assert tg.check_backward(forward, backward, [-1.0, 0.0, 2.0]).skipped == 1
    report = failure(forward, backward, [0.0])
    assert (report.faults, report.verdicts) == ([], {"x": "unknown"})


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (np.sin, np.cos, r"must return \(out, cache\)"),
        (lambda x: (x.astype("f"), x), lambda g, x: g, "too few digits"),
        (lambda x: (x, x), lambda g, x: (g, g), "2 gradients"),
        (lambda x: (x, x), lambda g, x: {"y": g}, "keys"),
        (lambda x: (tg.Tensor(x), x), lambda g, x: g, "check_grad"),
        (lambda x: (x * np.random.default_rng().random(), x), lambda g, x: g, "two results"),
        (np.sin, 1.0, "two functions.*lambda dx: dx"),
    ],
)
def test_what_is_not_such_a_pair_is_refused(forward, backward, message):
    with pytest.raises(tg.ArgumentError, match=message):
        tg.check_backward(forward, backward, np.ones(2))


@pytest.mark.parametrize("args", [("N D", "D M", "M"), ("N D", 0.5, {})])
def test_shapes_in_place_of_arrays_point_to_the_search(args):
    with pytest.raises(tg.ArgumentError, match=r"testing\.check_backward"):
        tg.check_backward(*LAYERS["affine"][:2], *args)
