"""One line tests a layer, or a hand-written backward pass at many shapes."""

import numpy as np
import pytest
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.checking.layers_by_hand import LAYERS, planted
from tinygrad_rl import nn, testing


class Custom(nn.Module):
    def __init__(self, body):
        self.body, self.w, self.b = body, tg.Parameter(np.ones(4)), tg.Parameter(np.zeros(4))

    def forward(self, x):
        return self.body(self, x)


def with_a_secret():
    secret = np.random.default_rng().normal(size=4)

    class Secretive(Custom):
        def forward(self, x):
            return x * self.w + self.b + secret

    return Secretive(None)


def failure(check, *args, **kwargs):
    with pytest.raises(tg.GradientError) as caught:
        check(*args, **kwargs)
    return caught.value.report


@pytest.mark.parametrize(
    ("make", "shape", "settings"),
    [
        (lambda: nn.MLP([3, 4, 2], "tanh"), 3, {}),
        (lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Dropout(0.3)), (2, 3), {}),
        (lambda: nn.Conv2d(1, 2, 2), (1, 3, 3), {}),
        (lambda: nn.Embedding(5, 2), (2,), {"integers": 5}),
        (lambda: nn.Softmax(), (4,), {}),
        (lambda: Custom(lambda m, x: (x * m.w, {"b": x + m.b})), (4,), {}),
    ],
)
def test_right_modules_pass(make, shape, settings):
    assert testing.check_module(make, shape, **settings).checked


WRONG = tg.primitive("cube", lambda x: x**3, lambda g, y, x: 2 * g * x**2)
LOOSE = tg.Tensor(np.ones(4), requires_grad=True)
NOISE = nn.Dropout(0.5, rng=0)


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (lambda m, x: WRONG(x * m.w + m.b), "gradient"),
        (lambda m, x: x * x.detach() * m.w + m.b, "gradient"),
        (lambda m, x: x * m.w, "unreached"),
        (lambda m, x: x * m.w + m.b.data, "unreached"),
        (lambda m, x: x * m.w * LOOSE + m.b, "unlisted"),
        (lambda m, x: (x - x.mean()) * m.w + m.b, "mixing"),
        (lambda m, x: tg.softmax(x * m.w, 0) + m.b, "mixing"),
        (lambda m, x: x.T.reshape(x.shape) * m.w + m.b, "mixing"),
        (lambda m, x: (x * m.w + m.b).sum(0), "mixing"),
        (lambda m, x: NOISE(x * m.w + m.b), "eval"),
        (lambda m, x: x * m.w + m.b if x.sum() > -99 else x, "compiled"),
    ],
)
def test_a_wrong_module_fails_the_check_that_it_breaks(body, kind):
    assert failure(testing.check_module, lambda: Custom(body), 4).fault.kind == kind


def test_state_that_is_not_saved_is_found():
    assert [f.kind for f in failure(testing.check_module, with_a_secret, 4).faults] == ["saved"]


def test_a_module_in_place_of_its_maker_is_refused():
    with pytest.raises(tg.ArgumentError, match="makes a new Module"):
        testing.check_module(nn.Linear(2, 2), 2)


AXES = {
    "affine": ("N D", "D M", "M"),
    "relu": ("N D",),
    "softmax": ("N C", "N < C"),
    "batchnorm": ("N D", "D", "D", {"eps": 1e-5}),
    "conv": ("N C H+1 W+1", "F C 2 2", "F", st.integers(1, 2)),
    "rnn": ("N D", "N H", "D H", "H H", "H"),
    "embedding": ("N < V", "V D"),
}


@pytest.mark.parametrize("layer", AXES)
def test_right_backward_passes_hold_at_every_shape(layer):
    assert testing.check_backward(*LAYERS[layer][:2], *AXES[layer], max_examples=20).checked


def test_a_search_shrinks_to_the_least_batch_that_shows_a_mean():
    passes = planted("affine", "dout.sum(0)", "dout.mean(0)")[:2]
    report = failure(testing.check_backward, *passes, *AXES["affine"])
    assert [x.tolist() for x in report.inputs] == [[[0], [0]], [[0]], [0]]
    assert (report.fault.variable, report.fault.kind) == ("b", "factor")


def test_a_search_finds_the_repeated_index():
    passes = planted("embedding", "np.add.at(dtable, words, dout)", "dtable[words] += dout")[:2]
    report = failure(testing.check_backward, *passes, *AXES["embedding"])
    assert (report.inputs[0].tolist(), report.fault.kind) == ([0, 0], "overwritten")


def test_axes_that_cannot_be_read_are_refused():
    with pytest.raises(tg.ArgumentError, match="described by its axes"):
        testing.check_backward(*LAYERS["relu"][:2], "N-1 D")
