import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import tinygrad_rl as tg
from tests.rl.test_dqn import everything, quick
from tests.rl.toy_envs import Corridor
from tests.training.models import register
from tinygrad_rl import nn, rl


@pytest.fixture
def path(tmp_path):
    yield tmp_path / "agent.safetensors"
    gymnasium.registry.pop("Options-v0", None)


class Noisy(nn.Module):
    def __init__(self, seed, last=nn.Identity):
        self.features = np.random.default_rng(seed).normal(size=(1, 8)).astype(np.float32)
        self.tail = nn.Sequential(nn.Dropout(0.2, rng=seed), nn.Linear(8, 2, rng=seed), last())

    def forward(self, x):
        return self.tail(x @ self.features)


@pytest.mark.parametrize("jit", [False, True])
def test_a_resumed_run_with_dropout_and_plain_arrays_equals_an_unbroken_one(path, jit):
    whole, part = (quick(Corridor(), q=Noisy(0), jit=jit).learn(steps) for steps in (300, 150))
    part.save(path)
    resumed = rl.DQN.load(path, Corridor(), q=Noisy(1), jit=jit).learn(150)
    np.testing.assert_equal(everything(resumed), everything(whole))


def test_a_resumed_run_on_a_vector_environment_equals_one_that_paused_there(path):
    paused = quick(gymnasium.make_vec("CartPole-v1", 3)).learn(150)
    paused.save(path)
    resumed = rl.DQN.load(path, gymnasium.make_vec("CartPole-v1", 3), jit=False)
    np.testing.assert_equal(everything(resumed.learn(150)), everything(paused.learn(150)))


def test_another_network_is_refused_and_left_as_it_was(path):
    quick(Corridor(), q=Noisy(0)).save(path)
    net = Noisy(1, nn.Tanh)
    with pytest.raises(tg.CheckpointError, match=r"Identity.*Tanh"):
        rl.DQN.load(path, q=net)
    assert net(np.ones(1)).tolist() == Noisy(1, nn.Tanh)(np.ones(1)).tolist()


def test_an_environment_is_made_again_with_exactly_its_options(path):
    options = {"goal": (2, 2), "rewards": {0: 0.25}, "walls": {(0, 1)}, "limit": np.inf}
    options |= {"grid": np.eye(2, dtype=np.int8), "start": np.array(1), "map": np.array(["SG"])}
    quick(gymnasium.make(register(shape=abs), **options)).save(path)
    for env in (None, "Options-v0"):
        again = rl.DQN.load(path, env).environment().unwrapped.options
        assert repr(again) == repr({"shape": abs} | options)


def test_an_option_that_cannot_be_known_is_asked_for(path):
    quick(gymnasium.make(register(), shape=abs, size=3)).save(path)
    agent = rl.DQN.load(path)
    with pytest.raises(tg.ArgumentError, match="--env-option shape="):
        agent.environment()
    assert agent.make_environment(shape=abs).unwrapped.options == {"size": 3, "shape": abs}
    register(slippery=True)
    with pytest.raises(tg.ArgumentError, match="--env-option slippery="):
        agent.make_environment(shape=abs)


def test_a_module_is_imported_only_when_the_user_names_it(path, monkeypatch):
    (path.parent / "my_envs.py").write_text("from tests.training.models import *\nregister()")
    monkeypatch.syspath_prepend(path.parent)
    quick(rl.make_env("my_envs:Options-v0", goal=(1, 2))).save(path)
    del sys.modules["my_envs"], gymnasium.registry["Options-v0"]
    with pytest.raises(tg.ArgumentError, match="--env my_envs:Options-v0"):
        rl.DQN.load(path).environment()
    assert "my_envs" not in sys.modules
    assert rl.DQN.load(path, "my_envs:Options-v0").env.unwrapped.options == {"goal": (1, 2)}
    del sys.modules["my_envs"]


def test_the_options_of_layout_1_are_repaired_or_asked_for(path):
    register(goal=(2, 2), rewards={0: 0.25})
    q = nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 2))
    agent = rl.DQN.load(Path(__file__).with_name("dqn_version_1_options.safetensors"), q=q)
    with pytest.raises(tg.ArgumentError, match="what costs was"):
        agent.environment()
    options = agent.make_environment(costs={1: 2}).unwrapped.options
    assert (agent.steps, options) == (80, {"goal": (2, 2), "rewards": {0: 0.25}, "costs": {1: 2}})


def test_a_target_network_does_not_follow_a_lambda_to_the_online_weights():
    class Net(nn.Module):
        def __init__(self):
            self.layer, self.head = nn.Linear(1, 2, rng=0), lambda x: self.layer(x)

        def forward(self, x):
            return self.head(x)

    target = quick(Corridor(), q=(net := Net())).learner.target
    before = target([1.0]).tolist()
    net.layer.bias.assign([5, 5])
    assert target([1.0]).tolist() == before


def test_a_network_that_reaches_its_weights_from_outside_is_refused():
    layer = nn.Linear(1, 2, bias=False, rng=0)

    class Net(nn.Module):
        def __init__(self):
            self.layer = layer

        def forward(self, x):
            return layer(x)

    before = layer.state_dict()
    with pytest.raises(tg.ArgumentError, match="through self"):
        quick(Corridor(), q=Net())
    np.testing.assert_equal(layer.state_dict(), before)


def test_a_callback_that_evaluates_the_agent_does_not_disturb_its_episode():
    watched = quick().learn(200, lambda agent: rl.evaluate(agent, episodes=1))
    np.testing.assert_equal(everything(watched), everything(quick().learn(200)))


def test_a_checkpoint_of_layout_2_resumes_in_its_environment(path):
    register()
    agent = rl.DQN.load(Path(__file__).with_name("dqn_version_2.safetensors"), jit=False).learn(20)
    assert (agent.steps, agent.env.unwrapped.options) == (100, {"goal": (2, 2)})


class Statistics:
    def __init__(self):
        self.total = np.zeros(1, np.float32)

    def add(self):
        self.total += 1


class Counting(nn.Module):
    """Keeps running values in plain attributes."""

    def __init__(self):
        self.layer, self.statistics, self.calls = nn.Linear(1, 2, rng=0), Statistics(), 0

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.statistics.add()
        return self.layer(x) + self.statistics.total / 1000


def counts(net):
    return net.calls, net.statistics.total.item()


def test_the_best_network_has_the_running_values_that_it_was_scored_with(path):
    net, seen = Counting(), {}

    def note(agent):
        seen[agent.steps] = counts(net)
        agent.save(path)
        return agent.steps == 400

    agent = quick(Corridor(), q=net, jit=False, evaluations=3, schedule_steps=1000).learn(500, note)
    assert counts(net) == seen[agent.best.step] != seen[400]
    loaded = rl.DQN.load(path, Corridor(), q=Counting(), jit=False)
    assert counts(loaded.q.net) == counts(net)
    for each in (agent, loaded):
        each.learn(50, lambda agent: seen.update(last=counts(agent.q.net)))
        assert seen["last"] == (each.updates, each.updates)


def test_the_target_network_follows_running_values():
    agent = quick(Corridor(), q=Counting(), jit=False)
    agent.learn(400)
    behind = agent.updates - agent.settings.updates
    assert counts(agent.learner.target.net) == (behind, behind)


def test_a_value_that_the_user_sets_between_calls_of_learn_stays():
    agent = quick(Corridor(), q=Counting(), jit=False).learn(400)
    agent.q.net.calls = -5
    assert agent.learn(0).q.net.calls == -5
