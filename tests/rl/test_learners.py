import copy
import pickle
import signal

import gymnasium
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tinygrad_rl as tg
from tinygrad_rl import nn, optim, rl
from tinygrad_rl.compiler import policy

STATES = np.eye(3)


def mlp(*sizes, rng=0):
    return nn.MLP(sizes, "tanh", dtype=np.float64, rng=rng)


class Bilinear(nn.Module):
    def __init__(self, rng=0):
        self.a, self.b = map(tg.Parameter, np.random.default_rng(rng).normal(size=(2, 3, 2)))

    def forward(self, x):
        return (x @ self.a) * (x @ self.b)


def table(rng):
    q = rl.QTable(3, 2)
    q.table.assign(np.random.default_rng(rng).normal(size=(3, 2)))
    return q


FORMS = {
    "outputs": lambda rng: rl.QNetwork(mlp(3, 2, 2, rng=rng)),
    "per_action": lambda rng: rl.PerActionQ([mlp(3, 2, 1, rng=rng + k) for k in range(2)]),
    "state_action": lambda rng: rl.StateActionQ(mlp(5, 2, 1, rng=rng), 2),
    "table": table,
    "own_module": Bilinear,
}


def flat(module):
    return np.concatenate([p.data.ravel() for p in module.parameters()])


def set_flat(module, weights):
    for p in module.parameters():
        p.assign(weights[: p.size].reshape(p.shape))
        weights = weights[p.size :]


def slope(module, f):
    """∇f by central differences, with no help from the engine's gradients."""
    w, result = flat(module), []
    for step in np.eye(len(w)) * 1e-6:
        set_flat(module, w + step)
        above = f()
        set_flat(module, w - step)
        result.append((above - f()) / 2e-6)
    set_flat(module, w)
    return np.array(result)


def experiences(rng, count):
    for _ in range(count):
        s, following = STATES[rng.integers(3, size=2)]
        a, next_action = rng.integers(2, size=2)
        yield s, a, rng.normal(), following, next_action, *(rng.random(2) < 0.15)


def feed(learner, s, a, r, following, next_action, terminated, truncated):
    if isinstance(learner, rl.TDLearner):
        return learner.update(s, r, following, terminated, truncated)
    more = [next_action] if isinstance(learner, rl.SarsaLearner) else []
    return learner.update(s, a, r, following, *more, terminated, truncated)


def follows_the_formula(kind, model, decay, seed):
    twin = copy.deepcopy(model)
    learner = kind(model, optim.SGD(model.parameters(), lr=0.1), 0.9, decay)
    trace = 0
    for step in experiences(np.random.default_rng(seed), 6):
        s, a, r, following, next_action, terminated, truncated = step
        a = 0 if kind is rl.TDLearner else a
        values, ahead = twin(s).data, twin(following).data
        future = ahead[next_action] if kind is rl.SarsaLearner else ahead.max()
        delta = r + (0 if terminated else 0.9 * future) - values[a]
        if kind is rl.QLearner and values[a] < values.max():
            trace = 0
        trace = 0.9 * decay * trace + slope(twin, lambda s=s, a=a: twin(s).data[a])
        set_flat(twin, flat(twin) + 0.1 * delta * trace)
        if terminated or truncated:
            trace = 0
        assert feed(learner, *step) == pytest.approx(delta, abs=1e-6)
        np.testing.assert_allclose(flat(model), flat(twin), atol=1e-6)


@pytest.mark.parametrize("kind", [rl.QLearner, rl.SarsaLearner])
@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=6)
@given(st.sampled_from([0.0, 0.8]), st.integers(0, 1000))
def test_control_equals_the_formula_with_finite_differences(kind, form, decay, seed):
    follows_the_formula(kind, FORMS[form](seed), decay, seed)


@given(st.sampled_from([0.0, 0.5, 1.0]), st.integers(0, 1000))
def test_td_equals_the_formula_with_finite_differences(decay, seed):
    follows_the_formula(rl.TDLearner, mlp(3, 2, 1, rng=seed), decay, seed)


def test_the_residual_update_descends_the_true_gradient_of_the_loss():
    v = mlp(3, 2, 1)
    expected = flat(v) - 0.1 * slope(
        v, lambda: 0.5 * (1 + 0.9 * v(STATES[1]).item() - v(STATES[0]).item()) ** 2
    )
    learner = rl.TDLearner(v, optim.SGD(v.parameters(), lr=0.1), 0.9, semi_gradient=False)
    learner.update(STATES[0], 1.0, STATES[1], False)
    np.testing.assert_allclose(flat(v), expected, atol=1e-8)


def test_the_reference_network_takes_the_published_step():
    net = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", dtype=np.float64, rng=0)
    set_flat(net, np.array([0.3, -0.2, 0.5, 0.4, 0.1, -0.1, 0.7, -0.6, 0.2]))
    q = rl.StateActionQ(net, 2, encoding=[0.0, 0.5])
    assert q([1.0], 1).item() == pytest.approx(0.592641211847, abs=1e-9)
    # r + 0.9 · 0.8 is given as the reward of a last step, since max Q' = 0.8 is only assumed.
    delta = rl.QLearner(q, optim.SGD(q.parameters(), lr=0.5)).update([1.0], 1, 1.72, None, True)
    assert delta == pytest.approx(1.127358788153, abs=1e-9)
    assert net.layers[0].weight.data[0, 0] == pytest.approx(0.321466057864, abs=1e-9)


def test_td_equals_the_lectures_rule_for_a_linear_output():
    v = nn.MLP([3, 4, 1], "sigmoid", dtype=np.float64, rng=1)
    w_ih, b_h, w_ho, _ = (p.data for p in v.parameters())
    inputs = np.array([0.5, -1.0, 2.0])
    hidden = 1 / (1 + np.exp(-(inputs @ w_ih + b_h)))
    delta_o = 1 + 0.9 * v(STATES[0]).item() - v(inputs).item()
    delta_h = delta_o * w_ho[:, 0] * hidden * (1 - hidden)
    rl.TDLearner(v, optim.SGD(v.parameters(), lr=0.1), 0.9).update(inputs, 1, STATES[0], False)
    np.testing.assert_allclose(v.layers[1].weight.data[:, 0], w_ho[:, 0] + 0.1 * delta_o * hidden)
    np.testing.assert_allclose(v.layers[0].weight.data, w_ih + 0.1 * np.outer(inputs, delta_h))


def test_a_time_limit_keeps_the_next_value():
    q = rl.QTable(2, 2)
    q.table.assign([[0, 0], [2, 5]])
    learner = rl.QLearner(q, optim.SGD(q.parameters(), lr=1.0), discount=0.9)
    assert learner.update(0, 0, 1.0, 1, terminated=False, truncated=True) == 5.5


@pytest.mark.parametrize("jit", [False, True])
def test_only_the_taken_actions_network_changes_even_with_momentum(jit):
    q = FORMS["per_action"](0)
    learner = rl.QLearner(q, optim.SGD(q.parameters(), lr=0.1, momentum=0.9), jit=jit)
    learner.update(STATES[0], 0, 1.0, STATES[1], False)
    first, second = map(flat, q.nets)
    learner.update(STATES[0], 1, 1.0, STATES[1], False)
    assert (flat(q.nets[0]) == first).all() and (flat(q.nets[1]) != second).any()


@pytest.mark.parametrize(
    ("kind", "form", "decay"),
    [
        *[(rl.QLearner, FORMS[name], 0.8) for name in ("outputs", "table", "own_module")],
        (rl.SarsaLearner, FORMS["state_action"], 0.0),
        (rl.SarsaLearner, FORMS["per_action"], 0.8),
        (rl.TDLearner, lambda rng: mlp(3, 2, 1), 0.8),
    ],
)
def test_compiled_updates_equal_eager_ones(kind, form, decay):
    results = []
    for jit in (False, True):
        model = form(0)
        learner = kind(model, optim.Adam(model.parameters(), lr=0.01), 0.9, decay, jit=jit)
        deltas = [feed(learner, *step) for step in experiences(np.random.default_rng(0), 30)]
        results.append([*deltas, *flat(model)])
    np.testing.assert_allclose(*results, atol=1e-9)


class Branching(nn.Module):
    def __init__(self):
        self.w = tg.Parameter([0.0, 0.0])

    def forward(self, x):
        return self.w[0] if x[0] > 0 else self.w[1]


@pytest.fixture
def compiles_early(monkeypatch):
    monkeypatch.setattr(policy, "COMPILING_COST", 50)
    monkeypatch.setattr(policy, "COMPILING_COST_PER_OPERATION", 0)


def learn_two_values():
    v = Branching()
    learner = rl.TDLearner(v, optim.SGD(v.parameters(), lr=0.5))
    for x in [1.0, -1.0] * 30:
        learner.update([x], x, None, True)
    return v.w.data


def test_a_module_that_cannot_be_traced_still_learns(compiles_early):
    with pytest.warns(UserWarning, match="without jit"):
        np.testing.assert_allclose(learn_two_values(), [1, -1], atol=1e-6)


def test_a_copy_learns_on_its_own_weights():
    q = rl.QTable(3, 2)
    learner = rl.QLearner(q, optim.SGD(q.parameters(), lr=0.5), 0.5, trace_decay=1.0, jit=True)
    learner.update(0, 0, 0.0, 1, False)
    for twin in (copy.deepcopy(learner), pickle.loads(pickle.dumps(learner))):
        twin.update(1, 0, 4.0, 2, True)
        assert twin.q.table.data[:, 0].tolist() == [1, 2, 0]
    assert not q.table.data.any()


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("experience", "message"),
    [
        ((0, 0, np.nan, 1), "reward"),
        ((0, 0, [1.0, 2.0], 1), "reward"),
        ((0, 2, 1.0, 1), "0 to 1"),
        ((0, -1, 1.0, 1), "0 to 1"),
        ((0, 0.5, 1.0, 1), "0 to 1"),
        ((-1, 0, 1.0, 1), "0 to 2"),
        ((0, 0, 1.0, 3), "0 to 2"),
        (([np.nan, 0, 0], 0, 1.0, [0.0, 1, 0]), "finite"),
        (([0, 1], 0, 1.0, [1, 2]), "one state at a time"),
        ((0, [0, 1], 1.0, 1), "one"),
    ],
)
def test_bad_experience_is_refused_and_changes_nothing(experience, message, jit):
    q = rl.QTable(3, 2)
    learner = rl.QLearner(q, optim.SGD(q.parameters(), lr=0.5), jit=jit)
    with pytest.raises(tg.ArgumentError, match=message):
        learner.update(*experience, False)
    assert not q.table.data.any()


def test_a_flag_is_true_false_0_or_1():
    q = rl.QTable(2, 2, initial=1.0)
    learner = rl.QLearner(q, optim.SGD(q.parameters(), lr=0.5))
    with pytest.raises(tg.ArgumentError, match="true or false"):
        learner.update(0, 0, 1.0, 1, 0.9)
    assert learner.update(0, 0, 3.0, 1, 1.0, 0) == 2


def test_an_optimizer_of_another_network_is_refused():
    with pytest.raises(tg.ArgumentError, match="nothing would be learned"):
        rl.QLearner(mlp(3, 2), optim.SGD(mlp(3, 2).parameters(), lr=0.1))


def test_divergence_stops_with_its_cause():
    v = nn.Linear(1, 1, rng=0)
    learner = rl.TDLearner(v, optim.SGD(v.parameters(), lr=50.0))
    with pytest.raises(tg.DivergenceError, match="lr=50"):
        for _ in range(1000):
            learner.update([1.0], 1.0, [0.0], True)


@pytest.mark.parametrize("form", ["outputs", "per_action", "state_action", "table"])
def test_every_form_gives_the_same_values_singly_and_in_batches(form):
    q, actions = FORMS[form](0), np.array([1, 0, 1])
    singly = np.array([[q(s, a).item() for a in range(2)] for s in STATES])
    np.testing.assert_allclose(q(STATES).data, singly)
    np.testing.assert_allclose(q(STATES[None]).data, singly[None])
    np.testing.assert_allclose(q(STATES, actions).data, singly[range(3), actions])
    np.testing.assert_allclose(q(STATES, 1).data, singly[:, 1])
    tg.check_grad(lambda: q(STATES, actions).sum(), wrt=q.parameters())


class Pixels(nn.Linear):
    def forward(self, x):
        x /= 255
        return super().forward(x)


@pytest.mark.parametrize("kind", [rl.TDLearner, rl.QLearner, rl.SarsaLearner])
def test_a_model_that_scales_in_place_sees_each_state_once_and_leaves_it_alone(kind):
    net = Pixels(1, 1, bias=False, dtype=np.float64)
    net.weight.assign([[1.0]])
    learner = kind(net, optim.SGD(net.parameters(), lr=0.5), 1.0, trace_decay=0.5)
    state, following = np.array([255.0]), np.array([510.0])
    experience = {
        rl.TDLearner: (state, 3.0, following),
        rl.QLearner: (state, 0, 3.0, following),
        rl.SarsaLearner: (state, 0, 3.0, following, 0),
    }[kind]
    assert (learner.update(*experience, False), net.weight.item()) == (3 + 2 - 1, 1 + 0.5 * 4)
    assert (state.tolist(), following.tolist()) == ([255], [510])


@pytest.mark.filterwarnings("ignore:.*without jit")
def test_a_forward_that_is_replaced_after_compiling_is_used(compiles_early):
    v = nn.Linear(1, 1, bias=False, dtype=np.float64)
    v.weight.assign([[1.0]])
    learner = rl.TDLearner(v, optim.SGD(v.parameters(), lr=0.0))
    assert {learner.update([1.0], 5.0, None, True) for _ in range(30)} == {4}
    v.forward = lambda x: 3 * nn.Linear.forward(v, x)
    assert learner.update([1.0], 5.0, None, True) == 2


@pytest.mark.filterwarnings("ignore:.*without jit")
def test_a_dqn_uses_a_loss_that_is_replaced_after_learning_began():
    agent = rl.DQN("CartPole-v1", hidden=(4,), warmup=64, evaluations=0).learn(200)
    agent.learner.loss = lambda *batch: 0 * agent.q.net.layers[0].bias.sum() + 7
    assert agent.learn(128).loss == 7


@pytest.mark.filterwarnings("ignore:.*without jit")
def test_a_dqn_whose_step_stops_being_traceable_applies_each_batch_once():
    agent = rl.DQN("CartPole-v1", hidden=(4,), warmup=64, evaluations=0)
    usual = agent.learner.loss

    def by_rarity(states, actions, *rest):
        return usual(states, actions, *rest) / np.bincount(actions)[actions].mean()

    twin = rl.DQN("CartPole-v1", hidden=(4,), warmup=64, evaluations=0, jit=False).learn(320)
    agent.learner.loss = by_rarity
    counts = [
        {int(n) for key, n in a.learner.optimizer.state_dict().items() if key.endswith(".steps")}
        for a in (agent.learn(320), twin)
    ]
    assert counts[0] == counts[1] != {0}


def test_ctrl_c_leaves_an_online_agent_with_an_update_for_each_step():
    class Pressing(gymnasium.Wrapper):
        def step(self, action):
            if agent.steps == 4:
                signal.raise_signal(signal.SIGINT)
            return super().step(action)

    q = rl.QTable(48, 4)
    learner = rl.QLearner(q, optim.SGD(q.parameters(), lr=0.5))
    agent = rl.OnlineAgent(Pressing(gymnasium.make("CliffWalking-v1")), learner)
    with pytest.raises(KeyboardInterrupt):
        agent.learn(100)
    assert (agent.steps, learner.updates) == (5, 5)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("trace_decay", [0.0, 0.5])
@pytest.mark.parametrize("bad_state", [-1.0, 0.0], ids=["NaN value", "NaN gradient"])
def test_an_update_that_diverges_changes_nothing(jit, trace_decay, bad_state):
    def learner():
        w = tg.Parameter(4.0)
        optimizer = optim.SGD([w], lr=0.1, momentum=0.9)
        return w, rl.TDLearner(lambda s: np.sqrt(w * s), optimizer, 0.9, trace_decay, jit=jit)

    (w, disturbed), (expected, undisturbed) = learner(), learner()
    for each in (disturbed, undisturbed):
        each.update(1.0, 1.0, 2.0, False)
    with pytest.raises(tg.DivergenceError, match="at update 2"), np.errstate(all="ignore"):
        disturbed.update(bad_state, 1.0, 2.0, False)
    for each in (disturbed, undisturbed):
        each.update(2.0, 1.0, 1.0, False)
    assert w.item() == expected.item() != 4.0


@pytest.mark.parametrize("by", ["callback", "wrapper", "caller"])
def test_a_dqn_follows_a_change_to_its_network_whoever_makes_it(by):
    def freeze(*_):
        if agent.steps >= 64:
            agent.learner.optimizer.eps = 1e30  # a plain attribute, which only a guard can notice

    env = gymnasium.make("CartPole-v1")
    if by == "wrapper":
        env = gymnasium.wrappers.TransformReward(env, lambda reward: freeze() or reward)
    agent = rl.DQN(env, hidden=4, warmup=16, train_every=16, updates=1, evaluations=0)
    twin = rl.DQN("CartPole-v1", **vars(agent.settings)).learn(64)
    if by == "caller":
        freeze(agent.learn(64))
    agent.learn(128, freeze if by == "callback" else None)
    np.testing.assert_allclose(agent.q.net.layers[1].bias.data, twin.q.net.layers[1].bias.data)
