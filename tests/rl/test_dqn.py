import copy
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import tinygrad_rl as tg
from tests.rl.toy_envs import QUICK, Corridor, Faulty, Quiz
from tinygrad_rl import nn, optim, rl


def quick(env="CartPole-v1", seed=0, jit=False, **settings):
    return rl.DQN(env, seed, jit=jit, **(QUICK | settings))


def everything(agent):
    learner = agent.learner
    weights = agent.selection.latest_weights or agent.q.state_dict()
    held = learner.target, learner.optimizer, agent.replay
    return [weights, *[x.state_dict() for x in held], agent.episodes, agent.epsilon, agent.steps]


class WithDropout(nn.Module):
    def __init__(self):
        self.first, self.last = nn.Linear(1, 32, rng=0), nn.Linear(32, 2, rng=1)
        self.drop = nn.Dropout(0.05, rng=0)

    def forward(self, x):
        return self.last(self.drop(tg.relu(self.first(x))))


FORMS = {
    "default": lambda: None,
    "per_action": lambda: rl.PerActionQ([nn.MLP([1, 16, 1], rng=k) for k in range(2)]),
    "state_action": lambda: rl.StateActionQ(nn.MLP([3, 16, 1], rng=0), 2),
    "own_module": WithDropout,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_learns_the_values_of_the_corridor(form):
    agent = quick(Corridor(), q=FORMS[form](), discount=0.5, evaluations=0, updates=16).learn(600)
    assert rl.evaluate(agent, episodes=3).mean == -4
    agent.q.eval()
    np.testing.assert_allclose(agent.q([[1], [2], [3]], 1).data, [-1.75, -1.5, -1], atol=0.15)


def test_dropout_is_off_while_acting_and_on_afterwards():
    agent = quick(Corridor(), q=WithDropout())
    states = np.linspace(-5, 5, 50, dtype=np.float32)[:, None]
    actions = [agent.actions.index(agent.act(state)) for state in states]
    assert agent.q.net.drop.training
    assert actions != agent.q(states).data.argmax(1).tolist()
    assert actions == agent.q.eval()(states).data.argmax(1).tolist()


QUIZZES = {
    "Box": (spaces.Box(100, 101, (2, 2)), lambda x: x[1, 0] > 100.5),
    "Discrete": (spaces.Discrete(4, start=7), lambda x: x % 2),
    "MultiDiscrete": (spaces.MultiDiscrete([3, 3]), lambda x: x[1] == 1),
    "MultiBinary": (spaces.MultiBinary(3), lambda x: x[2]),
    "Tuple": (spaces.Tuple([spaces.Box(0, 1, (1,)), spaces.Discrete(2)]), lambda x: x[1]),
    "Dict": (spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(-1, 1, ())), lambda x: x["b"] > 0),
}


@pytest.mark.parametrize("name", QUIZZES)
def test_it_learns_from_every_kind_of_space_and_reloads(name, tmp_path):
    env = Quiz(*QUIZZES[name])
    quick(env).learn(600).save(tmp_path / "agent")
    assert rl.evaluate(rl.DQN.load(tmp_path / "agent"), env).mean > 0.9


def test_a_table_learns_from_replay():
    agent = quick(Quiz(*QUIZZES["Discrete"]), q=rl.QTable(4, 2)).learn(600)
    np.testing.assert_allclose(agent.q.form.table.data, [[0, 1], [1, 0]] * 2, atol=0.02)


def test_a_reused_observation_array_is_stored_step_by_step():
    agent = quick(Corridor()).learn(50)
    for state, action, _, next_state, *_ in agent.replay:
        assert next_state == state + action


def test_a_time_limit_is_not_the_end_of_the_future():
    agent = quick(Corridor(length=10**6, limit=1), discount=0.5, lr=0.05)
    agent.env.step = lambda action: (np.zeros(1, np.float32), -1.0, False, True, {})
    np.testing.assert_allclose(agent.learn(600).q([0]).data, -2, atol=0.02)


@pytest.mark.parametrize("double", [False, True])
def test_an_update_is_adam_on_the_huber_loss_and_then_a_soft_copy(double):
    net = nn.MLP([4, 5, 2], "tanh", dtype=np.float64, rng=0)
    agent = quick(q=net, double=double, evaluations=0).learn(100)
    learner, batch = agent.learner, agent.replay.sample(16, 0)
    now, following = agent.encoder(batch.states), agent.encoder(batch.next_states)
    next_q = learner.target(following).data
    best = (net(following).data if double else next_q).argmax(1)
    target = batch.rewards + batch.discounts * ~batch.terminated * next_q[range(16), best]

    def by_hand(net):
        error = abs(net(now)[range(16), batch.actions] - target)
        return np.where(error < 1, error**2 / 2, error - 0.5).mean()

    tg.check_grad(lambda: learner.loss(*batch), wrt=net.parameters())
    twin, optimizer, slow = copy.deepcopy((net, learner.optimizer, learner.target))
    loss = by_hand(twin)
    optimizer.minimize(loss)
    assert learner.update(*batch) == pytest.approx(loss.item())
    for p, expected, new, old in zip(
        *[m.parameters() for m in (net, twin, learner.target, slow)], strict=True
    ):
        np.testing.assert_allclose(p.data, expected.data)
        np.testing.assert_allclose(new.data, 0.8 * old.data + 0.2 * expected.data)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {}),
        ("Blackjack-v1", {"double": False, "target_every": 10, "max_grad_norm": 0.1}),
    ],
)
def test_compiled_training_equals_eager_training(env, settings):
    eager, compiled = (
        quick(env, jit=jit, evaluations=0, **settings).learn(100) for jit in (False, True)
    )
    assert compiled.updates == 24
    for ours, theirs in zip(eager.q.parameters(), compiled.q.parameters(), strict=True):
        np.testing.assert_allclose(ours.data, theirs.data, atol=2e-4)


def test_it_learns_without_the_jit_extra():
    program = (
        "import sys; sys.modules.update(numba=None, llvmlite=None, scipy=None)\n"
        "from tests.rl.toy_envs import *; from tinygrad_rl import rl\n"
        "print(rl.evaluate(rl.DQN(Corridor(), **QUICK).learn(600), episodes=1).mean)"
    )
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=root)
    assert done.stdout == "-4.0\n" and 'pip install ".[jit]"' in done.stderr


def test_the_same_seed_gives_the_same_run_and_another_does_not():
    first, second, other = (quick(seed=seed).learn(200) for seed in (np.int64(1), 1, 2))
    np.testing.assert_equal(everything(first), everything(second))
    assert first.episodes != other.episodes


def saved_and_loaded(agent, path):
    agent.save(path)
    return rl.DQN.load(path, "CartPole-v1", jit=True)


@pytest.mark.parametrize(
    "carry_over",
    [
        saved_and_loaded,
        lambda agent, path: copy.deepcopy(agent),
        lambda agent, path: pickle.loads(pickle.dumps(agent)),
        lambda agent, path: rl.evaluate(agent, episodes=1) and agent,
    ],
    ids=["load", "deepcopy", "pickle", "evaluate"],
)
def test_a_resumed_run_equals_an_unbroken_one(carry_over, tmp_path):
    whole, part = (quick(jit=True, replay_size=150).learn(steps) for steps in (400, 205))
    resumed = carry_over(part, tmp_path / "agent").learn(195)
    np.testing.assert_equal(everything(resumed), everything(whole))


def test_a_checkpoint_from_the_middle_of_learn_resumes_too(tmp_path):
    whole = quick().learn(400, lambda agent: agent.steps == 304 and agent.save(tmp_path / "a"))
    resumed = rl.DQN.load(tmp_path / "a", jit=False).learn(96)
    np.testing.assert_equal(everything(resumed), everything(whole))
    assert resumed.scores == whole.scores


def test_an_episode_that_cannot_be_replayed_is_cut_off_in_replay():
    class Unseeded(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    agent = quick(Unseeded(gymnasium.make("CartPole-v1"))).learn(3).learn(3)
    assert [step.truncated for step in agent.replay] == [False, False, True, False, False, False]


def test_ctrl_c_waits_for_the_end_of_the_round():
    class Interrupted(gymnasium.Wrapper):
        def step(self, action):
            if agent.steps == 100:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    agent = quick(Interrupted(Corridor()))
    with pytest.raises(KeyboardInterrupt):
        agent.learn(400)
    assert agent.steps == 112
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    np.testing.assert_equal(everything(agent.learn(288)), everything(quick(Corridor()).learn(400)))


def test_the_best_evaluated_weights_are_kept_and_a_users_edit_is_not_undone():
    agent, seen = quick(Corridor()), {}
    agent.learn(400, lambda agent: seen.update({agent.steps: agent.q.state_dict()}))
    best = agent.best

    def spoil(agent):
        agent.q.net.layers[-1].bias.assign([50, -50])

    agent.learn(200, spoil)
    assert agent.best == best and agent.scores[-1].mean < best.mean
    np.testing.assert_equal(agent.q.state_dict(), seen[best.step])

    agent.q.net.layers[-1].bias.assign([7, 7])
    assert agent.learn(0).q.net.layers[-1].bias.tolist() == [7, 7]


def test_options_of_the_environment_are_saved_and_a_wrapper_is_not_guessed(tmp_path):
    path = tmp_path / "agent"
    quick(gymnasium.make("FrozenLake-v1", is_slippery=False, max_episode_steps=7)).save(path)
    spec = rl.DQN.load(path).environment().spec
    assert (spec.kwargs["is_slippery"], spec.max_episode_steps) == (False, 7)

    quick(gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), abs)).save(path)
    with pytest.raises(tg.ArgumentError, match="Give one"):
        rl.DQN.load(path).learn(1)
    with pytest.raises(tg.ShapeError, match=r"shape \(4,\).*shape \(6,\)"):
        rl.DQN.load(path, "Acrobot-v1")


def test_a_users_network_is_asked_for_on_loading(tmp_path):
    agent = quick(Corridor(), q=FORMS["per_action"]()).learn(100)
    agent.save(tmp_path / "agent")
    with pytest.raises(tg.ArgumentError, match="q="):
        rl.DQN.load(tmp_path / "agent")
    loaded = rl.DQN.load(tmp_path / "agent", q=FORMS["per_action"]())
    assert loaded.q([2]).tolist() == agent.q([2]).tolist()


def test_a_checkpoint_of_layout_1_still_acts_and_resumes():
    agent = rl.DQN.load(
        Path(__file__).with_name("dqn_version_1.safetensors"), Corridor(), jit=False
    )
    assert (agent.steps, rl.evaluate(agent, episodes=1).mean) == (300, -4)
    assert agent.learn(50).steps == 350


def test_q_takes_the_environments_observations_and_can_be_explained():
    agent = quick().learn(100)
    state = np.array([0.1, -0.5, 0.02, 0.3])
    assert agent.q(state).data.argmax() == agent.act(state)
    agent.q(state, 1).backward()
    tracked = tg.Tensor(state, requires_grad=True)
    agent.q.zero_grad()
    q = agent.q(tracked, 1)
    q.backward()
    assert tracked.grad.any()
    expected = agent.q.net.layers[0].weight.grad[0, 0]
    assert tg.explain(q, "w_111").value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.DQN("CartPol-v1"), "Did you mean: `CartPole`"),
        (lambda: rl.DQN("Pendulum-v1"), "continuous"),
        (lambda: rl.StreamQ(gymnasium.make_vec("CartPole-v1", 2)), "vector"),
        (lambda: rl.DQN(Corridor), "gymnasium.Env"),
        (lambda: rl.DQN("CartPole-v1", batchsize=3), "Did you mean batch_size"),
        (lambda: rl.DQN("CartPole-v1", lr=-1), "lr"),
        (lambda: rl.DQN("CartPole-v1", seed=-1), "seed"),
        (lambda: rl.DQN("CartPole-v1", q=nn.MLP([3, 2])), "4 inputs and 2 actions"),
        (lambda: rl.DQN("CartPole-v1", q=nn.MLP([4, 3])), "4 inputs and 2 actions"),
        (lambda: rl.DQN("CartPole-v1", q=rl.QTable(4, 2)), "use a network"),
        (lambda: rl.DQN("CartPole-v1").act([0, 0]), r"shape \(2,\)"),
        (lambda: quick(Corridor()).q([0], 5), "agent.actions"),
        (lambda: quick(Faulty(reward=np.nan)).learn(20), "step 10.*reward.*nan"),
        (lambda: quick(Faulty(observation=np.array([np.nan]))).learn(20), "step 10.*finite"),
        (lambda: quick(Faulty(observation=np.zeros(2))).learn(20), r"step 10.*shape \(2,\)"),
        (lambda: rl.evaluate(quick(), "Acrobot-v1"), "made for"),
        (lambda: rl.evaluate(nn.MLP([4, 2]), "CartPole-v1"), "action from 0 to 1.*argmax"),
        (lambda: rl.evaluate(lambda state: 0, Corridor()), "action from 5 to 6, and gave 0"),
        (lambda: rl.evaluate(lambda state: 6, Faulty(reward=np.inf)), "reward"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(tg.ArgumentError, match=message):
        call()


@pytest.mark.parametrize("lr", [1e4, 1e30])
def test_divergence_stops_the_run_with_its_cause(lr):
    with pytest.raises(tg.DivergenceError, match=r"diverged at step .* Lower lr"):
        quick(lr=lr).learn(600)


def test_evaluation_ends_without_a_time_limit_and_follows_its_seed():
    stuck = rl.evaluate(lambda state: 0, "CliffWalking-v1", episodes=1)
    assert (stuck.mean, stuck.cut) == (-10_000, 1)
    first, second, other = (
        rl.evaluate(lambda s: int(s[2] > 0), "CartPole-v1", 5, k) for k in (0, 0, 1)
    )
    assert first.returns.tolist() == second.returns.tolist() != other.returns.tolist()
    assert first.std > 0 == first.cut


@pytest.mark.parametrize("kind", [rl.QLearner, rl.SarsaLearner])
def test_an_online_run_in_parts_equals_a_whole_one(kind):
    def table_after(*parts):
        q = rl.QTable(48, 4)
        learner = kind(q, optim.SGD(q.parameters(), lr=0.5), trace_decay=0.5)
        agent = rl.OnlineAgent("CliffWalking-v1", learner)
        for steps in parts:
            rl.evaluate(agent.learn(steps), episodes=1, max_steps=5)
        return q.table.data

    whole = table_after(200)
    assert whole.any() and (table_after(33, 167) == whole).all()


@pytest.mark.parametrize(
    "seed", [1000, *[pytest.param(s, marks=pytest.mark.exhaustive) for s in range(1001, 1010)]]
)
def test_the_defaults_solve_cartpole(seed):
    assert rl.evaluate(rl.DQN("CartPole-v1", seed).learn(50_000)).mean >= 475
