import functools

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn


def blank(*shape):
    return tg.Parameter(np.zeros(shape))


@pytest.mark.parametrize(
    ("shape", "inputs", "outputs"), [((300, 100), 300, 100), ((40, 80, 3, 3), 720, 360)]
)
def test_each_initialiser_has_its_variance(shape, inputs, outputs):
    for function, variance in [
        (nn.init.uniform_, 0.3**2 / 3),
        (nn.init.normal_, 1),
        (nn.init.glorot_uniform_, 2 / (inputs + outputs)),
        (functools.partial(nn.init.xavier_normal_, gain=2), 8 / (inputs + outputs)),
        (nn.init.he_uniform_, 2 / inputs),
        (functools.partial(nn.init.he_normal_, a=1), 1 / inputs),
        (functools.partial(nn.init.kaiming_normal_, mode="fan_out"), 2 / outputs),
    ]:
        values = function(blank(*shape), rng=0).data
        assert np.mean(values**2) == pytest.approx(variance, rel=0.03)
        assert abs(values.mean()) < 0.03 * variance**0.5


@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (4, 4), (3, 2, 2, 2)])
def test_orthogonal_has_every_singular_value_equal_to_the_gain(shape):
    values = nn.init.orthogonal_(blank(*shape), 2.0, rng=0).data
    np.testing.assert_allclose(np.linalg.svd(values.reshape(shape[0], -1), compute_uv=False), 2)


def test_orthogonal_favours_no_sign():
    corners = [nn.init.orthogonal_(blank(3, 3), rng=seed).data[0, 0] for seed in range(100)]
    assert 30 < np.sum(np.array(corners) > 0) < 70


@pytest.mark.parametrize(("init", "bound"), [("uniform", 0.3), (0.1, 0.1)])
def test_the_lectures_start_covers_weights_and_biases(init, bound):
    for p in nn.MLP([200, 200], init=init, rng=0).parameters():
        assert 0.9 * bound < abs(p.data).max() <= np.float32(bound)


def test_a_function_may_fill_the_weights_or_return_them():
    for init in (lambda w, rng: w.assign(np.eye(2)), lambda w, rng: np.eye(2)):
        assert nn.Linear(2, 2, init=init)([3, 4]).tolist() == [3, 4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.init.he_normal_(blank(3)), "For a bias"),
        (lambda: nn.init.zeros_(blank(3).data), "not its .data"),
        (lambda: nn.init.uniform_(blank(3), 1, 0), "a ≤ b"),
        (lambda: nn.init.he_normal_(blank(3, 3), mode="in"), "fan_in"),
        (lambda: nn.init.calculate_gain("swish"), "Unknown nonlinearity"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(tg.ArgumentError, match=message):
        call()
