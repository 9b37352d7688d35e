"""A target in which one network chooses the action and another values it."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.derivation.matrix.reader import assert_true_as_written, close, run_code
from tinygrad_rl import nn, rl

ROWS = np.arange(4)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def by_hand(online, target, s2):
    with tg.no_grad():
        return 1 + 0.9 * target(s2)[ROWS, online(s2).argmax(1)]


def with_detach(online, target, s2):
    best = np.argmax(online(s2), axis=1, keepdims=True)
    return (1 + 0.9 * np.take_along_axis(target(s2), best, 1)[:, 0]).detach()


def built_in(online, target, s2):
    return rl.double_q_target(np.ones(4), target(s2), online(s2), False, discount=0.9)


def double_dqn(target_of, next_states):
    online, target = (nn.MLP([3, 5, 3], "tanh", rng=k, dtype=np.float64) for k in (0, 1))
    online.named("online"), target.named("target").freeze()
    s, s2 = tg.Tensor(normal(4, 3), name="s"), tg.Tensor(next_states, name="s2")
    return online, lambda: rl.td_loss(online(s)[ROWS, [0, 2, 1, 0]], target_of(online, target, s2))


@pytest.mark.parametrize("target_of", [by_hand, with_detach, built_in])
def test_double_dqn_shows_the_network_that_chooses_and_its_code_chooses_anew(target_of):
    _, loss = double_dqn(target_of, normal(4, 3, seed=1))
    d = tg.explain(loss)
    assert "argmax(z′_2, axis=-1" in d.text()
    assert "z_prime_2 = " in d.code()
    assert_true_as_written(d)
    online, other_loss = double_dqn(target_of, fresh := -normal(4, 3, seed=1))
    other_loss().backward()
    assert close(run_code(d, s2=fresh)["w_1"], online.parameters()[0].grad)
    assert "argmax(z′_2" in tg.explain(loss, "w_111").text()
    assert "argmax(z′" in tg.draw(loss, "matrix").source


def test_the_true_gradient_passes_the_chosen_value_and_not_the_choice():
    w = tg.Parameter([1.0, 2.0], name="w")

    def loss():
        return (w[0] - (3 * w)[np.argmax(5 * w)].detach()) ** 2 / 2

    assert tg.explain(loss, "w").true_gradient.value.tolist() == [-5, 15]
    assert tg.explain(loss, "w_2").true_gradient.value == 15


def test_actions_that_are_greedy_by_chance_stay_data():
    w = tg.Parameter([[1.0, 2.0]], name="w")

    def loss():
        with tg.no_grad():
            (2 * w).argmax(1)
        return np.sum(np.tanh(np.sin(np.exp(w)))[[0], [1]])

    assert "argmax" not in tg.explain(loss).text()


def test_a_weight_is_found_under_its_networks_name_and_an_input_behind_a_stop_has_slope_zero():
    _, loss = double_dqn(built_in, normal(4, 3, seed=1))
    whole = tg.explain(loss, "online.w_1").value
    assert whole[0, 1] == pytest.approx(tg.explain(loss, "online.w_112").value)
    assert not tg.explain(loss, "s2").value.any()
