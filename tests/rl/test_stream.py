import copy

import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

import tinygrad_rl as tg
from tests.rl.toy_envs import Corridor, Doors
from tinygrad_rl import nn, optim, rl
from tinygrad_rl.rl.stream import RunningMoments


@pytest.mark.parametrize(
    ("reward", "lr", "step"),
    [(4.0, 1.0, 1 / (2 * 4 * 3)), (-0.5, 1.0, 1 / (2 * 3)), (0.5, 0.01, 0.01), (0.0, 1.0, 0.0)],
)
def test_the_step_is_the_smaller_of_lr_and_the_bound(reward, lr, step):
    v = nn.Linear(2, 1, bias=False, init="zeros")
    learner = rl.TDLearner(v, optim.ObGD(v.parameters(), lr), trace_decay=0.8)
    learner.update([1.0, -2.0], reward, None, True)
    np.testing.assert_allclose(v.weight.data[:, 0], step * reward * np.array([1, -2]), rtol=1e-6)


def test_running_moments_equal_those_of_the_whole_sample():
    sample, moments = np.random.default_rng(0).normal(1e6, [1, 0], (50, 2)), RunningMoments(2)
    mean, deviation = [moments(row) for row in sample][-1]
    np.testing.assert_allclose(mean, sample.mean(0))
    np.testing.assert_allclose(deviation, [sample[:, 0].std(ddof=1), 1])


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_it_learns_values_in_the_units_of_the_rewards(size):
    env = TransformReward(Corridor(), lambda reward: size * reward)
    agent = rl.StreamQ(env, discount=0.5, exploration_steps=2000).learn(5000)
    assert rl.evaluate(agent, episodes=1).mean == pytest.approx(-4 * size)
    np.testing.assert_allclose(agent.q([[1], [2], [3]], 1).data / size, [-1.75, -1.5, -1], atol=0.1)
    assert np.isfinite(tg.explain(agent.q([1], 1), "w_111").value)


def test_it_obeys_masks():
    agent = rl.StreamQ(Doors(), discount=0.5).learn(3000)
    np.testing.assert_allclose(agent.q(0).data[:2], [-1.5, -2.5], atol=0.1)


def test_compiled_steps_equal_eager_ones_and_a_run_in_parts_equals_a_whole_one():
    eager, whole, part = (rl.StreamQ("CartPole-v1", jit=jit) for jit in (False, True, True))
    for ours, theirs in zip(*[a.learn(30).q.parameters() for a in (eager, whole)], strict=True):
        np.testing.assert_allclose(ours.data, theirs.data, atol=1e-4)
    resumed = copy.deepcopy(part.learn(47)).learn(53)
    np.testing.assert_equal(resumed.q.state_dict(), whole.learn(70).q.state_dict())
