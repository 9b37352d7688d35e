import copy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

import tinygrad_rl as tg
from tests.rl.toy_envs import Corridor, Counted, Doors, Lottery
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
    assert agent.scores[-1].mean == pytest.approx(-4 * size) and agent.doubt is None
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


@pytest.mark.parametrize("env", ["CartPole-v1", Doors()])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, env):
    settings = {"hidden": 8, "discount": 0.9, "trace_decay": 0.5, "lr": 0.01, "kappa": 3}
    settings |= {"final_epsilon": 0.1, "exploration_steps": 60, "jit": False}
    whole, part = (rl.StreamQ(env, 3, **settings).learn(steps) for steps in (80, 45))
    part.save(tmp_path)
    resumed = rl.StreamQ.load(tmp_path, None if isinstance(env, str) else env, jit=False).learn(35)
    np.testing.assert_equal(resumed.policy.state_dict(), whole.policy.state_dict())
    assert (resumed.episodes, resumed.learner.updates) == (whole.episodes, 80)


def test_a_checkpoint_of_layout_1_resumes_and_is_no_dqn():
    path = Path(__file__).with_name("stream_version_1.safetensors")
    assert rl.StreamQ.load(path).learn(5).steps == 35
    with pytest.raises(tg.CheckpointError, match="kind 'stream'"):
        rl.DQN.load(path)
    with pytest.raises(tg.ShapeError, match="made for"):
        rl.StreamQ.load(path, Corridor())
    with pytest.raises(tg.ArgumentError, match="vector"):
        rl.StreamQ.load(path, gymnasium.make_vec("CartPole-v1", 2)).learn(1)


def test_it_says_once_that_it_has_learned_nothing_and_counts_the_steps_that_told(tmp_path):
    env = Counted(gymnasium.wrappers.DtypeObservation(Lottery(), np.int64))
    with pytest.warns(UserWarning, match="StreamQ seems to have learned nothing in 5,000 steps"):
        agent = rl.StreamQ(env, hidden=4).learn(5000)
    assert agent.learn(10).total_steps == env.steps == 5010 + 4 * 500
    agent.save(tmp_path)
    assert "learned nothing" in repr(agent) == repr(rl.StreamQ.load(tmp_path))
