import functools
import math

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tinygrad_rl import nn
from tinygrad_rl.testing import arrays, check_example, shapes

bce = nn.binary_cross_entropy_with_logits
ELEMENTWISE = [nn.half_sse_loss, nn.mse_loss, nn.l1_loss, nn.huber_loss, nn.smooth_l1_loss, bce]
REDUCTIONS = st.sampled_from(["mean", "sum", "none"])
LN2, LN3 = math.log(2), math.log(3)
few = settings(max_examples=settings().max_examples // 2)


@pytest.mark.parametrize("loss", ELEMENTWISE)
@few
@given(data=st.data(), shape=shapes(max_dims=2), reduction=REDUCTIONS)
def test_gradients_match_finite_differences(loss, data, shape, reduction):
    x, target = data.draw(arrays(shape)), data.draw(arrays(shape, domain=(0.1, 0.9)))
    assume(abs(x - target).min() > 1e-3)  # l1_loss has a kink there
    assert check_example(lambda x, t: loss(x, t, reduction=reduction), x, target, order=2)


@given(
    data=st.data(),
    batch=shapes(max_dims=2),
    reduction=REDUCTIONS,
    weight=st.sampled_from([None, [1.0, 0.5, 2.0]]),
    ignore_index=st.sampled_from([None, 1]),
    label_smoothing=st.sampled_from([0.0, 0.2]),
    soft=st.booleans(),
)
def test_cross_entropy_matches_finite_differences(data, batch, soft, **options):
    logits, scores = (data.draw(arrays((*batch, 3))) for _ in range(2))
    target = tg.softmax(scores + np.sqrt([2, 3, 5])) if soft else scores.argmax(-1)
    assert check_example(lambda x: nn.cross_entropy(x, target, **options), logits, order=2)


@pytest.mark.parametrize(
    ("loss", "each"),
    [
        (nn.half_sse_loss, [0.125, 4.5]),
        (nn.mse_loss, [0.25, 9]),
        (nn.l1_loss, [0.5, 3]),
        (nn.huber_loss, [0.125, 2.5]),
        (functools.partial(nn.huber_loss, delta=2), [0.125, 4]),
        (functools.partial(nn.smooth_l1_loss, beta=2), [0.0625, 2]),
        (bce, [math.log1p(math.exp(0.5)), math.log1p(math.exp(2))]),
        (
            functools.partial(bce, pos_weight=3),
            [math.log1p(math.exp(0.5)), 3 * math.log1p(math.exp(2))],
        ),
    ],
)
def test_values_and_reductions(loss, each):
    for reduction, expected in [("none", each), ("sum", sum(each)), ("mean", sum(each) / 2)]:
        value = loss(np.float32([0.5, -2]), np.array([0.0, 1.0]), reduction=reduction)
        np.testing.assert_allclose(value.data, expected, rtol=1e-6)
        assert value.dtype == np.float32


def test_only_the_lectures_loss_sums_by_default():
    assert nn.half_sse_loss([1, 1], [0, 0]).item() == nn.mse_loss([1, 1], [0, 0]).item() == 1


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ([0, 1], {}, (2 * LN2 + LN2) / 2),
        ([0.0, 1.0], {}, 1.5 * LN2),
        (np.array([False, True]), {}, 1.5 * LN2),
        ([[1, 0], [0, 1]], {}, 1.5 * LN2),
        ([[0.5, 0.5], [0, 1]], {"reduction": "sum"}, 3 * LN2 - LN3 / 2),
        ([0, 1], {"weight": [3, 1]}, (6 * LN2 + LN2) / 4),
        ([0, -100], {"ignore_index": -100}, 2 * LN2),
        ([-100, -100], {"ignore_index": -100}, 0),
        ([0, 1], {"label_smoothing": 1.0, "reduction": "sum"}, 3 * LN2 - LN3 / 2),
    ],
)
def test_cross_entropy_of_known_probabilities(target, options, expected):
    logits = np.log(np.float32([[1, 3], [1, 1]]))
    value = nn.cross_entropy(logits, target, **options)
    assert (value.item(), value.dtype) == (pytest.approx(expected, abs=1e-6), np.float32)


@pytest.mark.parametrize("target", [0, [1, 0, 0]])
@pytest.mark.parametrize("options", [{}, {"weight": [1, 1, 0]}])
def test_cross_entropy_passes_over_a_masked_class(target, options):
    loss = tg.value_and_grad(lambda x: nn.cross_entropy(x, target, **options))
    value, gradient = loss(np.array([0, 0, -np.inf]))
    assert (value, gradient.tolist()) == (pytest.approx(LN2), [-0.5, 0.5, 0])


def test_huge_logits_give_finite_losses_and_gradients():
    x = np.array([1000.0, -1000.0, 1000.0])
    value, gradient = tg.value_and_grad(lambda x: bce(x, [0, 1, 1], reduction="sum"))(x)
    assert (value, gradient.tolist()) == (2000, [1, -1, 0])
    assert nn.cross_entropy(x[:2], 1).item() == 2000


def test_huber_does_not_overflow_on_a_huge_error():
    value, gradient = tg.value_and_grad(lambda x: nn.huber_loss(x, 0))(np.float32(1e30))
    assert (value, gradient) == (np.float32(1e30), 1)


@pytest.mark.parametrize("loss", ELEMENTWISE)
@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (
            (32, 1),
            (32,),
            r"\(32, 1\).*\(32,\)\. They would broadcast to \(32, 32\). Use prediction\[:, 0\]",
        ),
        ((32,), (32, 1), r"Use target\[:, 0\]"),
        ((3,), (), "np.full"),
        ((3,), (4,), "must be equal"),
    ],
)
def test_shapes_that_differ_are_refused_with_the_mend(loss, ours, theirs, message):
    with pytest.raises(tg.ShapeError, match=f"^{loss.__name__} .*{message}"):
        loss(np.ones(ours), np.ones(theirs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.mse_loss([1], [1], reduction="avg"), "reduction must be"),
        (lambda: nn.mse_loss([], []), "needs an example"),
        (lambda: nn.huber_loss([1], [1], delta=0), "delta must be above 0"),
        (lambda: bce([1, 1], [-1, 1]), "labels of ±1"),
        (lambda: bce([[1], [1]], [[0], [1]], pos_weight=[1, 2]), "pos_weight needs shape"),
        (lambda: nn.cross_entropy(np.ones((2, 3)), [0, 3]), "from 0 to 2, and got 3"),
        (lambda: nn.cross_entropy(np.ones((2, 3)), [0, -1]), "from 0 to 2, and got -1"),
        (lambda: nn.cross_entropy(np.ones((2, 3)), [0, 0.5]), "whole numbers"),
        (lambda: nn.cross_entropy(np.ones((2, 3)), [[0], [1]]), r"Use target\[..., 0\]"),
        (lambda: nn.cross_entropy(np.ones((2, 1)), [0, 0]), "For one output"),
        (lambda: nn.cross_entropy(np.ones(3), [1, 0, 1]), "add up to 1"),
        (lambda: nn.cross_entropy(np.ones(3), 0, weight=[1, 2]), r"weight needs shape \(3,\)"),
        (lambda: nn.MSELoss([1], [1]), r"MSELoss\(\)\(prediction, target\)"),
        (lambda: nn.MSELoss(delta=1), "takes the keywords reduction"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(tg.ArgumentError, match=message):
        call()


def test_each_class_is_its_function_with_the_settings_kept():
    x, target = [[0.5, -2.0]], [[0.0, 1.0]]
    kinds = [
        nn.HalfSSELoss,
        nn.MSELoss,
        nn.L1Loss,
        nn.HuberLoss,
        nn.SmoothL1Loss,
        nn.BCEWithLogitsLoss,
    ]
    for kind, loss in [
        *zip(kinds, ELEMENTWISE, strict=True),
        (nn.CrossEntropyLoss, nn.cross_entropy),
    ]:
        assert (
            kind(reduction="none")(x, target).tolist() == loss(x, target, reduction="none").tolist()
        )


@pytest.mark.parametrize(
    ("loss", "target"),
    [
        *[(loss, np.eye(2)) for loss in (*ELEMENTWISE, nn.cross_entropy)],
        (nn.cross_entropy, np.array([1, 0])),
        (nn.CrossEntropyLoss(weight=[1, 2], ignore_index=9, label_smoothing=0.1), np.array([1, 9])),
    ],
)
def test_a_compiled_loss_has_the_eager_value_and_gradient(loss, target):
    eager, x = tg.value_and_grad(loss), np.array([[0.3, -2.0], [1.5, 0.2]])
    compiled = tg.jit(eager)
    for arguments in ((x, target), (x * 2, target[::-1].copy())):
        for ours, expected in zip(compiled(*arguments), eager(*arguments), strict=True):
            np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("label", [-1, 2])
def test_a_compiled_cross_entropy_still_refuses_a_class_out_of_range(label):
    compiled = tg.jit(nn.cross_entropy)
    compiled(np.eye(2), np.array([0, 1]))
    with pytest.raises(tg.ArgumentError, match="from 0 to 1"):
        compiled(np.eye(2), np.array([0, label]))


@pytest.mark.parametrize("loss", [bce, nn.cross_entropy])
def test_a_compiled_loss_still_refuses_targets_that_are_not_probabilities(loss):
    compiled = tg.jit(loss)
    compiled(np.eye(2), np.eye(2))
    with pytest.raises(tg.ArgumentError, match="1"):
        compiled(np.eye(2), 2 * np.eye(2) - 1)


@pytest.mark.parametrize("loss", [*ELEMENTWISE, nn.cross_entropy])
@pytest.mark.parametrize("rows", [1, 2])
def test_explain_and_draw_follow_a_loss(loss, rows):
    net = nn.Linear(2, 2, dtype=np.float64, rng=0)
    error = loss(net(np.eye(2)[:rows] + 2), np.eye(2)[:rows]).named("E")
    error.backward()
    assert tg.explain(error, "w_121").value == pytest.approx(net.weight.grad[1, 0])
    assert "E" in tg.draw(error, highlight="w_121").source
