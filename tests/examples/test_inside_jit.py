"""The examples that train wholly inside one compiled call reach the results that they state."""

import gymnasium as gym
import numpy as np
import pytest

from examples.rl import ppo, pqn


def test_the_cart_moves_as_gymnasiums_does():
    env = gym.make("CartPole-v1")
    state, _ = env.reset(seed=0)
    for action in (0, 1, 1):
        ours, _, _ = pqn.cartpole(state[None], np.zeros(1), np.array([action]), state[None])
        state, *_ = env.step(action)
        np.testing.assert_allclose(ours[0], state, atol=1e-6)


def test_the_pendulum_swings_as_gymnasiums_does():
    env = gym.make("Pendulum-v1").unwrapped
    env.reset(seed=0)
    for torque in (0.5, -3.0):
        state, reward = ppo.swing(*env.state, torque)
        assert reward == pytest.approx(env.step(np.array([torque]))[1])
        np.testing.assert_allclose(state, env.state)


@pytest.mark.parametrize(
    ("steps", "least"), [(100_000, 150), pytest.param(500_000, 475, marks=pytest.mark.exhaustive)]
)
def test_pqn_learns_to_hold_the_pole(steps, least):
    assert pqn.main(steps) >= least


def test_ppo_learns_to_swing_the_pendulum_up():
    returns = ppo.main()
    assert returns[0] < -1000 < -250 < returns[-5:].mean()
