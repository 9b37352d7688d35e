"""DQN's defaults on environments and networks that they were not made for."""

import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformReward

import tinygrad_rl as tg
from tests.rl.test_dqn import everything, quick
from tests.rl.toy_envs import Corridor, Counted, Doors, Lottery, Quiz
from tinygrad_rl import nn, optim, rl
from tinygrad_rl.rl.evaluation import Rollout
from tinygrad_rl.rl.model_selection import Selection, doubt_about, measure


@pytest.mark.parametrize("size", [1e-3, 1e3])
def test_values_and_their_derivations_are_in_the_units_of_the_rewards(size, tmp_path):
    env = TransformReward(Corridor(), lambda reward: size * reward)
    quick(env, discount=0.5, evaluations=0, updates=16).learn(600).save(tmp_path / "agent")
    q = rl.DQN.load(tmp_path / "agent").q
    np.testing.assert_allclose(q([[1], [2], [3]], 1).data / size, [-1.75, -1.5, -1], atol=0.15)
    before, bias = q([2], 1).item(), q.net.layers[-1].bias
    slope = tg.explain(q([2], 1), "b_22").value
    bias.assign(bias.data + 1)
    assert slope == pytest.approx(q([2], 1).item() - before, rel=1e-3) == pytest.approx(size)


def test_the_scale_follows_a_prize_that_the_warm_up_never_saw():
    replay = rl.ReplayBuffer(5)
    for reward, scale in ((0.0, 1), (-0.001, 0.001), (0.0, 0.001), (50.0, 30)):
        replay.add(0, 0, reward, 0, True)
        assert replay.rewards.scale(1.0) == scale


@pytest.mark.parametrize("settings", [{}, {"double": False, "n_step": 3, "max_hold": 30}])
def test_a_mask_is_obeyed_in_acting_exploring_and_targets(settings, tmp_path):
    agent = quick(Doors(), discount=0.5, updates=16, **settings).learn(600)
    np.testing.assert_allclose(agent.q(0).data[[0, 1]], [-1.5, -2.5], atol=0.1)
    agent.save(tmp_path / "agent")
    agent = rl.DQN.load(tmp_path / "agent")
    agent.q.net.layers[-1].bias.assign([0, 0, 99])  # the door that is never open
    for policy in (agent, agent.policy, lambda observation: agent.act(observation)):
        assert rl.evaluate(policy, Doors(), episodes=1).mean == -2
    assert agent.act(0, {"action_mask": [0, 1, 0]}) == agent.policy(0, [0, 1, 0]) == 1


@pytest.mark.parametrize("kind", [rl.QLearner, rl.SarsaLearner])
def test_online_agents_obey_masks_too(kind):
    q = rl.QTable(2, 3)
    learner = kind(q, optim.SGD(q.parameters(), lr=0.5), discount=0.5)
    rl.OnlineAgent(Doors(), learner, epsilon=0.5).learn(300)
    np.testing.assert_allclose(q.table.data[0], [-1.5, -2.5, 0], atol=1e-3)


def test_acting_without_the_mask_warns_where_states_cannot_be_counted():
    agent = quick(Doors(in_observation=True)).learn(5)
    with pytest.warns(UserWarning, match=r"act\(observation, info\)"):
        agent.act(np.ones(4))


class Masking(nn.Module):
    def __init__(self, fill):
        self.layers, self.fill = nn.MLP([4, 16, 3], rng=0), fill

    def forward(self, x):
        return np.where(x[:, 1:] == 1, self.layers(x), self.fill)


@pytest.mark.parametrize(("fill", "jit"), [(-np.inf, False), (-np.inf, True), (-1e9, False)])
def test_a_network_may_mask_actions_by_flags_in_its_observation(fill, jit):
    env = Doors(in_observation=True)
    agent = quick(env, q=Masking(fill), action_masks=False, discount=0.5, jit=jit).learn(600)
    np.testing.assert_allclose(agent.q([0, 1, 1, 0]).data, [-1.5, -2.5, fill], atol=0.1)


class Dueling(nn.Module):
    def __init__(self):
        self.value, self.advantage = nn.MLP([1, 16, 1], rng=0), nn.MLP([1, 16, 2], rng=1)

    def forward(self, x):
        advantage = self.advantage(x)
        return self.value(x) + advantage - advantage.mean(1)[:, None]


def test_a_users_network_is_always_given_a_batch():
    agent = quick(Corridor(), q=Dueling()).learn(600)
    assert rl.evaluate(agent, episodes=1).mean == -4
    assert (agent.q([1]).shape, agent.q([1], 0).shape) == ((2,), ())


def test_every_step_in_the_environment_is_reported():
    env = Counted(Corridor())
    agent = quick(env).learn(301).learn(299)
    assert agent.total_steps == env.steps > 600
    assert f"600 steps ({env.steps:,} with" in repr(agent)


def test_the_policy_is_one_module_of_raw_observations(tmp_path):
    trained, fresh = quick().learn(600), quick(seed=1)
    states = np.random.default_rng(0).normal(0, 1, (30, 4)).astype(np.float32)
    actions = [trained.act(state) for state in states]
    tg.save(trained.policy, tmp_path / "policy")
    tg.load(tmp_path / "policy", into=fresh.policy)
    assert len(set(actions)) == 2
    assert fresh.policy(states).tolist() == tg.jit(fresh.policy)(states).tolist() == actions


def selected(means, seed):
    """Return the selection after a run whose weights have these true scores, with noise of 1."""
    net, selection = nn.Linear(1, 1), Selection()
    for step, mean in enumerate(means):
        net.bias.assign([mean])

        def games(number, step=step):
            rng = np.random.default_rng([seed, step, number, int(net.bias.item() * 1e6) % 2**31])
            while True:
                yield Rollout(net.bias.item() + rng.normal(), 1, False, True)

        selection.consider(net, step, games, 20, 100, is_last=step == len(means) - 1)
    return selection


def test_among_equal_weights_the_last_are_kept_and_their_score_is_unbiased():
    runs = [selected(np.arange(10) * 1e-5, seed).best for seed in range(200)]
    assert np.mean([best.step == 9 for best in runs]) > 0.94
    assert abs(np.mean([best.mean for best in runs])) < 3 / np.sqrt(20 * 200)


def test_earlier_weights_that_are_really_better_are_kept():
    assert np.mean([selected([0, 1.5, 0], seed).best.step == 1 for seed in range(50)]) > 0.94


def test_a_budget_of_steps_does_not_bias_the_mean():
    rng = np.random.default_rng(0)
    games = (Rollout(n, n, False, True) for n in iter(lambda: rng.choice([1, 9]), None))
    means = [measure(games, 100, 12).mean for _ in range(4000)]
    assert np.mean(means) == pytest.approx(5, abs=0.15)


def test_a_run_that_has_learned_nothing_says_so_and_one_that_has_does_not():
    long = {"schedule_steps": 5000, "updates": 1, "evaluation_episodes": 100, "jit": None}
    with pytest.warns(UserWarning, match="learned nothing in 5,000 steps.*random actions get"):
        assert "learned nothing" in repr(quick(Lottery(), **long).learn(5000))
    with warnings.catch_warnings(action="error"):
        assert quick(Corridor(), **long).learn(5000).doubt is None
    assert "warm-up" in repr(quick().learn(10))
    stuck, chance = (rl.Evaluation.of([Rollout(r, 200, False, False)] * 5) for r in (-200, -700))
    assert "runs out of time" in doubt_about(stuck, chance)
    good, wild = ([Rollout(r, 9, False, True) for r in rs] for rs in ([-13] * 9, [-900, -90_000]))
    assert doubt_about(rl.Evaluation.of(good), rl.Evaluation.of(wild)) is None


def test_a_policy_whose_lead_is_hidden_by_noise_plays_more_before_it_is_doubted():
    noise = np.random.default_rng(0)
    env = Quiz(spaces.Discrete(2), lambda x: x)
    env = gymnasium.wrappers.TransformReward(env, lambda reward: reward + noise.normal(0, 2))
    table = rl.QTable(2, 2)
    table.table.assign(np.eye(2))  # it earns 1, and random actions 0.5
    settings = {"warmup": 4990, "schedule_steps": 200, "evaluations": 10, "scale_rewards": False}
    agent = quick(env, q=table, lr=1e-6, **settings).learn(5008)
    assert agent.best.episodes == 20 and agent.doubt is None


@pytest.mark.parametrize("kind", [spaces.Dict, spaces.Tuple])
def test_the_policy_of_observations_with_parts_compiles_and_takes_a_batch(kind):
    parts = {"stock": spaces.Discrete(4, start=2), "day": spaces.Box(-9, 9, (2,))}
    space = kind(parts if kind is spaces.Dict else parts.values(), seed=0)
    agent = quick(Quiz(space, None), seed=1)
    rows, many = [space.sample() for _ in range(20)], gymnasium.vector.utils
    batch = many.concatenate(space, rows, many.create_empty_array(space, 20))
    actions, compiled = [agent.act(row) for row in rows], tg.jit(agent.policy)
    assert len(set(actions)) == 2 and [compiled(row) for row in rows] == actions
    assert agent.policy(batch).tolist() == compiled(batch).tolist() == actions
    values = [agent.q(row).data for row in rows]
    np.testing.assert_allclose(tg.jit(agent.q)(batch).data, values, atol=1e-5)
    short = {"stock": np.array([2, 3]), "day": np.zeros((3, 2))}
    with pytest.raises(tg.ShapeError, match="must have shape"):
        agent.policy(short if kind is spaces.Dict else tuple(short.values()))


def test_a_function_in_a_sequential_may_count_on_a_batch_axis():
    net = nn.Sequential(nn.Linear(4, 2, rng=0), lambda x: x - x.mean(1, keepdims=True))
    assert quick(q=net).learn(80).q(np.ones(4)).data.sum() == pytest.approx(0, abs=1e-6)


def test_a_replay_with_other_priorities_than_the_saved_is_refused(tmp_path):
    quick(replay=rl.PrioritizedReplay(50)).save(tmp_path)
    with pytest.raises(tg.ArgumentError, match=r"alpha=0\.6, and this replay has 0\.1"):
        rl.DQN.load(tmp_path, replay=rl.PrioritizedReplay(50, alpha=0.1))


def test_an_agent_of_layout_1_goes_on_with_the_settings_that_it_had():
    env = TransformReward(Corridor(), lambda reward: 100 * reward)
    agent = rl.DQN.load(Path(__file__).with_name("dqn_version_1.safetensors"), env, jit=False)
    settings = agent.learn(50).settings
    assert (settings.action_masks, settings.huber_delta, agent.q.scale.item()) == (False, 1, 1)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.parametrize("copies", [False, True])
def test_a_vector_environment_gives_only_true_transitions(mode, copies):
    envs = [Counted(Corridor(limit=limit)) for limit in (7, 8, 20)]
    makers = [lambda env=env: env for env in envs]
    vector = gymnasium.vector.SyncVectorEnv(makers, copy=copies, autoreset_mode=mode)
    agent = quick(vector, discount=0.5, updates=16).learn(600)
    assert 600 <= agent.steps == len(agent.replay) < 603
    for state, action, reward, next_state, terminated, _ in agent.replay:
        assert (next_state, reward, terminated) == (state + action, -1, next_state == 4)
    np.testing.assert_allclose(agent.q([[1], [2], [3]], 1).data, [-1.75, -1.5, -1], atol=0.15)
    assert rl.evaluate(agent, episodes=5).returns.tolist() == [-4] * 5


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_each_member_of_a_vector_environment_has_its_own_mask(mode):
    vector = gymnasium.vector.SyncVectorEnv([Doors] * 40, autoreset_mode=mode)
    agent = quick(vector, evaluations=1).learn(600)
    assert agent.best.mean == -2 and agent.updates >= 8 * (600 - 80) // 16


PICTURES = {
    "channels last": (spaces.Box(0, 255, (7, 6, 3), np.uint8), lambda x: x[..., 0]),
    "channels first": (spaces.Box(0, 255, (2, 16, 6), np.uint8), lambda x: x[0]),
    "grey": (spaces.Box(0, 255, (6, 6), np.uint8), lambda x: x),
    "stacked": (spaces.Box(0, 255, (2, 6, 6, 3), np.uint8), lambda x: x[1, ..., 2]),
}


@pytest.mark.parametrize("name", PICTURES)
def test_an_image_meets_a_convolution_with_its_height_and_width(name):
    space, plane = PICTURES[name]
    agent = rl.DQN(Quiz(space, None), jit=False)
    (part,) = agent.q.net.convolutions
    assert part.image.planes[1:] == plane(space.sample()).shape
    image = np.zeros(space.shape, np.uint8)
    plane(image)[0, -1] = 1
    planes = part.image.arranged(agent.encoder(image))
    assert planes[:, 0, -1].sum() == planes.sum() == 1
    assert agent.q(image).shape == (2,)


def test_an_agent_learns_from_an_image_and_the_numbers_beside_it(tmp_path):
    space = spaces.Dict(a=spaces.Discrete(2), b=spaces.Box(0, 1, (5, 5, 1), bool))
    env = Quiz(space, lambda x: x["a"] or x["b"][2, 2, 0])
    quick(env, jit=None, lr=0.005, updates=16).learn(600).save(tmp_path / "agent")
    assert rl.evaluate(rl.DQN.load(tmp_path / "agent"), env).mean > 0.9


@pytest.mark.parametrize("hidden", [(), (8, 5)])
def test_each_image_and_number_of_an_observation_reaches_the_values(hidden):
    images = {"a": (50, 5), "c": (2, 13, 14)}
    parts = {key: spaces.Box(0, 1, shape, np.uint8) for key, shape in images.items()}
    space = spaces.Dict(parts | {"b": spaces.Box(0, 1, (2,)), "d": spaces.Box(0, 1, (1,))})
    q = rl.DQN(Quiz(space, None), hidden=hidden, activation="tanh", jit=False).q
    blank = {key: np.zeros(part.shape, part.dtype) for key, part in space.items()}
    for key in space:
        assert not np.allclose(q(blank | {key: blank[key] + 1}).data, q(blank).data)


def test_a_rule_that_is_learned_in_some_rows_of_an_image_holds_in_the_others():
    def pair(row, column, upright):
        image = np.zeros((12, 8), bool)
        image[row, column] = image[row + upright, column + 1 - upright] = True
        return image

    class Top(spaces.Box):
        def sample(self):
            return pair(*self.np_random.integers([2, 2, 0], [5, 5, 2]))

    env = Quiz(Top(0, 1, (12, 8), bool), lambda x: x.any(1).sum() - 1)
    agent = quick(env, jit=None, lr=0.003, updates=16).learn(400)
    for column in (2, 3, 4):
        assert [agent.act(pair(8, column, upright)) for upright in (0, 1)] == list(agent.actions)


def test_the_background_of_each_channel_becomes_zero_for_the_default_network():
    encoder = rl.Encoder(spaces.Box(0, 255, (5, 6, 3), np.uint8))
    image = np.full((5, 6, 3), [0, 50, 100], np.uint8)
    image[1, 2] = 200
    encoder.fit(image.reshape(1, -1), keep_flags=False, images=True)
    expected = np.zeros(image.shape)
    expected[1, 2] = 1, 0.75, 0.5
    np.testing.assert_allclose(encoder(image), expected.ravel(), atol=1e-6)


def test_a_users_convolution_gets_channels_first_if_it_cannot_take_a_vector():
    env = Quiz(spaces.Box(0, 255, (5, 6, 3), np.uint8), lambda x: x[0, 1, 2] > 127)
    net = nn.Sequential(nn.Conv2d(3, 2, 3, rng=0), nn.Flatten(), nn.Linear(24, 2, rng=0))
    agent, image = quick(env, q=net).learn(100), env.observation_space.sample()
    expected = net(np.float32(image.transpose(2, 0, 1)[None] / 255))[0]
    np.testing.assert_allclose(agent.q(image).data, expected.data, atol=1e-5)


def squared(q, target_network, batch):
    next_q = target_network(batch.next_states)
    target = rl.q_target(batch.rewards, next_q, batch.terminated, batch.discounts)
    return (q(batch.states, batch.actions) - target) ** 2


PARTS = {
    "loss of two": lambda: {"loss": nn.mse_loss},
    "loss module": lambda: {"loss": nn.MSELoss()},
    "loss of three": lambda: {"loss": squared, "replay": rl.PrioritizedReplay(200)},
    "optimizer class": lambda: {"optimizer": optim.AdamW},
    "optimizer function": lambda: {"optimizer": lambda ps: optim.SGD(ps, 0.02, momentum=0.9)},
    "prioritized": lambda: {"replay": rl.PrioritizedReplay(200)},
}


@pytest.mark.parametrize("name", PARTS)
def test_a_part_of_ones_own_learns_compiled_and_resumes(name, tmp_path):
    whole, part = (
        quick(Corridor(), jit=True, discount=0.5, updates=16, evaluations=0, **PARTS[name]())
        for _ in range(2)
    )
    part.learn(300).save(tmp_path / "agent")
    code = {key: value for key, value in PARTS[name]().items() if key != "replay"}
    resumed = rl.DQN.load(tmp_path / "agent", Corridor(), jit=True, **code).learn(300)
    np.testing.assert_equal(everything(resumed), everything(whole.learn(600)))
    np.testing.assert_allclose(whole.q([[1], [2], [3]], 1).data, [-1.75, -1.5, -1], atol=0.15)
    assert whole.learner._step.traces
    if code:
        with pytest.raises(tg.ArgumentError, match=f"{next(iter(code))}="):
            rl.DQN.load(tmp_path / "agent")


def test_an_optimizers_own_step_size_begins_the_schedule():
    agent = rl.DQN(Corridor(), optimizer=lambda params: optim.SGD(params, lr=0.3)).learn(1)
    assert agent.settings.lr == agent.learner.optimizer.lr == 0.3


def test_the_groups_of_an_optimizer_keep_the_ratio_of_their_step_sizes():
    def grouped(params):
        return optim.Adam([{"params": params[:2]}, {"params": params[2:], "lr": 0.01}], lr=0.1)

    agent = rl.DQN(Corridor(), optimizer=grouped, schedule_steps=64, final_lr_fraction=0.5)
    groups = agent.learn(100).learner.optimizer.param_groups
    assert [group["lr"] for group in groups] == pytest.approx([0.05, 0.005])


@pytest.mark.parametrize("jit", [False, True])
def test_the_target_network_copies_counts_and_infinite_masks(jit):
    class Normalised(nn.Module):
        def __init__(self):
            self.norm, self.layers = nn.BatchNorm1d(1), nn.MLP([1, 8, 2], rng=0)
            self.register_buffer("mask", np.float32([-np.inf, 0]))

        def forward(self, x):
            return self.layers(self.norm(x)) + self.mask

    agent = quick(Corridor(), q=Normalised(), jit=jit, evaluations=0).learn(100)
    target = agent.learner.target.net
    assert target.mask.tolist() == [-np.inf, 0]
    assert target.norm.num_batches_tracked.item() == agent.updates == 24


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"loss": "mse"}, "loss must be a function"),
        ({"loss": nn.MSELoss(), "replay": rl.PrioritizedReplay()}, "for each of the 32"),
        ({"optimizer": optim.SGD(nn.Linear(1, 2).parameters())}, "agent's network"),
        ({"replay": 1000}, "must be a ReplayBuffer"),
        ({"replay": rl.ReplayBuffer(9, n_step=2), "n_step": 3}, "n_step=3.*has 2"),
    ],
)
def test_a_part_that_does_not_fit_is_refused(given, message):
    with pytest.raises(tg.ArgumentError, match=message):
        quick(Corridor(), **given).learn(64)


@pytest.mark.parametrize(("cut_returns", "longest"), [(True, 1), (False, 3)])
def test_a_return_stops_before_a_random_action_only_if_asked(cut_returns, longest):
    settings = {"n_step": 3, "discount": 0.5, "cut_returns": cut_returns, "warmup": 100}
    replay = quick(Corridor(length=20), **settings).learn(10).replay  # all at random
    assert replay.batch(np.array([0])).rewards == -sum(0.5**k for k in range(longest))
