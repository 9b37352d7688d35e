"""The lab of an agent, through the requests that the front end sends."""

import gc
import tracemalloc

import gymnasium
import numpy as np
import pytest

import tinygrad_rl as tg
from tests.laboratory.test_function import do
from tinygrad_rl import nn, optim, rl
from tinygrad_rl.laboratory import gridworld, timeline
from tinygrad_rl.laboratory.experiment import typed_number
from tinygrad_rl.laboratory.learning import new_agent


def advance(lab, updates):
    for _ in range(updates):
        lab.session.timeline.advance()
    return do(lab, "pause")


def results(state):
    """Return the number that ends each card: the target, δ and the new weight."""
    cards = state["scene"]["cards"][1:]
    return [typed_number(card["lines"][-1]["sides"][-1]) for card in cards]


def linear_agent():
    net = nn.Linear(2, 4, dtype=np.float64, rng=0)
    learner = rl.QLearner(net, optim.SGD(net.parameters(), lr=0.1, momentum=0.5), 0.9)
    return net, rl.OnlineAgent(gridworld.GridWorld(), learner, epsilon=0.5)


@pytest.mark.parametrize("stop", [True, False])
def test_the_cards_and_the_world_show_the_update_of_a_linear_q_in_closed_form(stop):
    net, agent = linear_agent()
    lab = tg.lab(agent, highlight="w_112", show=False)
    state = do(lab, "set", "stop_gradient", str(stop).lower())
    w = np.vstack([net.weight.data, net.bias.data])
    velocity = np.zeros_like(w)
    for _ in range(25):
        now = lab.session.experiment.transition
        s, s2 = np.append(now.state, 1), np.append(now.next_state, 1)
        future = 0.9 * (not now.terminated)
        target = now.reward + future * (s2 @ w).max()
        delta, slope = target - (s @ w)[now.action], np.outer(s, np.eye(4)[now.action])
        if not stop:
            slope -= future * np.outer(s2, np.eye(4)[(s2 @ w).argmax()])
        velocity = 0.5 * velocity + 0.1 * delta * slope
        assert results(state) == pytest.approx([target, delta, (w + velocity)[0, 1]], rel=1e-3)
        corner, at = state["lab"]["world"]["cells"][0], np.array([-1.5, 1, 1])
        for kind, expected in [("values", at @ w), ("changes", at @ velocity)]:
            factor = state["lab"]["world"]["headings"][kind].partition("× ")[2][:-1] or "1"
            shown = [typed_number(x["text"]) for x in corner[kind]]
            assert shown == pytest.approx(expected / typed_number(factor), abs=0.0051)
        assert corner["best"] == (at @ w).argmax()
        w, state = w + velocity, do(lab, "apply")
    assert np.array_equal(net.weight.data, linear_agent()[0].weight.data) and agent.steps == 0


def test_a_table_moves_one_value_where_a_network_moves_many():
    q = rl.QTable(48, 4)
    agent = rl.OnlineAgent("CliffWalking-v1", rl.QLearner(q, optim.SGD(q.parameters(), lr=0.5)))
    assert "in no other state" in tg.lab(agent, show=False).session.state["lab"]["world"]["note"]
    assert "in 8 other states" in tg.lab(show=False).session.state["lab"]["world"]["note"]


#: The actions that begin a shortest way to the goal, cell by cell.
SHORTEST = ["→", "→", "→", "↑", "↑", "↑→", "→", "↑", "←"]


def test_the_default_world_is_learned_in_6000_updates():
    state = advance(tg.lab(show=False), 6000)
    arrows = ["↑→↓←"[cell["best"]] for cell in state["lab"]["world"]["cells"] if "best" in cell]
    assert all(arrow in best for arrow, best in zip(arrows, SHORTEST, strict=True)), arrows


@pytest.mark.parametrize("env", [None, "CartPole-v1", "FrozenLake-v1"])
def test_going_back_gives_that_update_exactly_across_edits_and_settings(env, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_SNAPSHOTS", 4)
    lab, seen = tg.lab(new_agent(env), show=False), {}

    def present():
        return lab.output.item(), lab.session.state["scene"]["cards"]

    for change in [("set", "momentum", "0.5"), ("edit", "w_111", "1"), ("set", "epsilon", "1")]:
        do(lab, *change)
        advance(lab, 37)
        seen[lab.session.experiment.updates] = present()
        advance(lab, 13)
    for update in [37, 137, 87]:
        do(lab, "go", text=str(update))
        assert present() == seen[update]
    advance(lab, 50)  # forward again, through the change of ε
    assert present() == seen[137]
    do(lab, "go", text="37")
    assert do(lab, "set", "lr", "0.001")["lab"]["timeline"]["furthest"] == 37
    assert do(lab, "undo")["lab"]["timeline"]["furthest"] == 150


def test_divergence_pauses_the_run_and_the_way_back_is_open():
    lab = tg.lab(lr=3.0, show=False)
    first, state = lab.output.item(), do(lab, "run")
    while state["lab"]["running"]:
        state = do(lab, "tick")
    assert "diverged" in state["lab"]["notice"] and "step size" in state["lab"]["notice"]
    assert do(lab, "go", text="0")["lab"]["notice"] == "" and lab.output.item() == first


def test_memory_is_flat_over_a_run(monkeypatch):
    monkeypatch.setattr(timeline, "MOST_SNAPSHOTS", 8)
    lab, held = tg.lab(show=False), []
    tracemalloc.start()
    try:
        for updates in (256, 768):
            advance(lab, updates)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[1] - held[0] < 60_000  # a snapshot of each update would be 4 MB


def test_a_dqn_shows_its_own_values_and_its_observation():
    agent = rl.DQN("CartPole-v1", hidden=(8,), jit=False)
    agent.q.scale.assign(50.0)
    lab = tg.lab(agent, show=False)
    now, world = lab.session.experiment.transition, lab.session.state["lab"]["world"]
    assert lab.output.item() == pytest.approx(agent.q(now.state).data[now.action])
    assert world["name"] == "CartPole-v1" and len(world["states"]) == 6
    assert f"{abs(now.state[0]):.4g}" in world["states"][0]["observation"]


def test_an_action_that_a_mask_rules_out_is_neither_taken_nor_part_of_the_target():
    q = rl.QTable(500, 6)
    q.table.assign(np.tile([0.0, 0, 0, 0, 7, 9], (500, 1)))  # pick up and drop off look best
    lab = tg.lab(
        rl.OnlineAgent("Taxi-v4", rl.QLearner(q, optim.SGD(q.parameters(), 0))), show=False
    )
    now = lab.session.experiment.transition
    assert not now.next_mask[4:].any() and now.action < 4
    assert results(lab.session.state)[0] == -1


class Lamp(gymnasium.Env):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return action, 0.0, False, False, {}

    def render(self):
        return np.full((4, 4, 3), 255, np.uint8) if self.render_mode == "rgb_array" else None


def test_an_environment_that_can_render_shows_its_frame():
    world = tg.lab(new_agent(env := Lamp()), show=False).session.state["lab"]["world"]
    assert world["frame"].startswith("data:image/png;base64,iVBOR") and env.render_mode is None


def test_the_fixed_states_of_a_discrete_world_are_shown_by_their_numbers():
    q = rl.QTable(16, 4)
    q.table.assign(np.repeat(np.arange(16.0), 4).reshape(16, 4))
    agent = rl.OnlineAgent("FrozenLake-v1", rl.QLearner(q, optim.SGD(q.parameters(), 0.1)), seed=0)
    rows = tg.lab(agent, show=False).session.state["lab"]["world"]["states"][2:]
    assert len(rows) > 1
    assert [x["label"] for x in rows] == [f"state {float(x['values'][0]['text']):g}" for x in rows]


def test_the_cards_go_from_the_transition_to_the_new_weight():
    cards = tg.lab(show=False).session.state["scene"]["cards"]
    assert [card["title"] for card in cards] == ["Transition", "Target", "Error", "New weight"]
