import statistics
from types import SimpleNamespace

import numpy as np
import pytest

import tinygrad_rl as tg
from examples.rl import (
    baird,
    cliff_walking,
    distributional,
    dueling,
    frozen_lake,
    network_forms,
    noisy,
    random_walk,
    scores,
    table_or_network,
)
from tests.rl.toy_envs import Lottery
from tinygrad_rl import optim, rl


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_frozen_lake_reaches_70_percent_and_explains_a_weight(tmp_path, capsys):
    assert frozen_lake.main() >= 0.70
    assert "finite differences" in capsys.readouterr().out
    assert "<svg" in (tmp_path / "frozen_lake.svg").read_text("utf-8")


def test_baird_diverges_to_the_known_weights_and_the_residual_gradient_does_not():
    np.testing.assert_allclose(
        baird.sweep_states(True)[-1], [114.434] * 6 + [6.85, 335.001], atol=5e-4
    )
    lengths = baird.main()["residual gradient"]
    assert lengths[-1] < lengths[0] == lengths.max()


def test_q_learning_walks_the_edge_and_sarsa_a_safer_path():
    bold, safe = cliff_walking.main().values()
    assert -20 < rl.evaluate(safe, episodes=1).mean < rl.evaluate(bold, episodes=1).mean == -13
    falling, steady = (np.mean([e.reward for e in agent.episodes[-500:]]) for agent in (bold, safe))
    assert steady > falling + 10


def test_td_lambda_finds_the_values_of_the_random_walk():
    learner, rng = random_walk.learner_for(0.8), np.random.default_rng(0)
    for episode in range(600):
        learner.optimizer.lr = 0.1 / (1 + episode / 20)
        random_walk.walk(learner, rng)
    np.testing.assert_allclose(learner.v.table.data[1:20], np.arange(1, 20) / 10 - 1, atol=0.08)


def test_a_middle_lambda_learns_the_random_walk_soonest():
    best = {label: min(errors) for label, errors in random_walk.main(runs=3).items()}
    assert best["λ = 0.8"] < min(best["λ = 0"], best["λ = 1"])


@pytest.mark.parametrize("example", [dueling, distributional, noisy])
def test_an_extension_of_dqn_learns_in_compiled_code(example):
    agent = example.main(steps=4000)
    assert agent.learner._step.traces == 1 and agent.best.mean > 50  # random actions get 22


def test_the_quantile_loss_is_least_at_the_quantiles():
    env = Lottery()
    q, loss = distributional.Quantiles(2, 2, 0), distributional.quantile_loss
    agent = rl.DQN(env, q=q, loss=loss, jit=True, evaluations=0, schedule_steps=4000).learn(4000)
    normal = [statistics.NormalDist().inv_cdf(level) for level in distributional.LEVELS]
    np.testing.assert_allclose(q.quantiles(agent.encoder([0])).data[0], [normal] * 2, atol=0.2)


def test_the_exact_value_of_the_best_blackjack_policy_is_the_known_one():
    def act(state):
        total, shown, is_soft = state
        if is_soft:
            return total < (19 if shown in (1, 9, 10) else 18)
        return total < (12 if shown in (4, 5, 6) else 13 if shown in (2, 3) else 17)

    assert scores.blackjack_value(SimpleNamespace(act=act))[0] == pytest.approx(-0.043, abs=5e-4)


def q_iteration(env, discount):
    """Sweep a table with q_target over the environment's own model, until it settles."""
    model = env.unwrapped.P
    q = rl.QTable(len(model), len(model[0]))
    rows = [(s, a, *outcome) for s in model for a in model[s] for outcome in model[s][a]]
    states, actions, chances, following, rewards, ended = map(np.array, zip(*rows, strict=True))
    optimizer = optim.SGD(q.parameters(), lr=1.0)
    for _ in range(800):
        delta = rl.q_target(rewards, q(following), ended, discount) - q(states, actions)
        optimizer.minimize((0.5 * chances * delta**2).sum())
    return q.table.data


def test_the_known_optima_of_frozen_lake_and_taxi():
    lake, taxi = rl.make_env("FrozenLake-v1"), rl.make_env("Taxi-v4")
    q = rl.QTable(16, 4)
    q.table.assign(q_iteration(lake, 0.99))
    assert q(0).data.max() == pytest.approx(0.542026, abs=1e-6)
    agent = rl.OnlineAgent(lake, rl.QLearner(q, optim.SGD(q.parameters(), lr=0.1)))
    assert table_or_network.exact_success(agent) == pytest.approx(0.740, abs=5e-4)
    mean = taxi.unwrapped.initial_state_distrib @ q_iteration(taxi, 1.0).max(axis=1)
    assert mean == pytest.approx(7.93, abs=5e-3)


def test_the_table_and_the_network_both_learn_the_lake():
    for (curve,) in table_or_network.main(seeds=1).values():
        assert max(curve) > 0.7


def test_each_network_form_beats_a_random_policy():
    for (curve,) in network_forms.main(seeds=1, steps=25_000).values():
        assert max(curve) > 60  # random actions last about 22 steps


def test_the_score_table_marks_a_run_that_diverged(capsys, monkeypatch):
    learn = rl.DQN.learn

    def diverge_halfway(agent, steps):
        learn(agent, steps // 2)
        raise tg.DivergenceError("the values ran away")

    monkeypatch.setattr(rl.DQN, "learn", diverge_halfway)
    scores.main(["CartPole-v1", "--steps", "400", "--seeds", "1", "--workers", "0"])
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert cells[1] == "200" and cells[5].endswith("*")


def test_the_score_table_has_a_row_with_each_seed(capsys):
    scores.main(["CartPole-v1", "--steps", "1500", "--seeds", "2", "--workers", "0"])
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert cells[5].split() == [
        f"{scores.score('CartPole-v1', 1500, s)[0]:.4g}" for s in (1000, 1001)
    ]
