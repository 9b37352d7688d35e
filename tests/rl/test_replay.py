from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_rl as tg
from tests.rl.toy_envs import Quiz
from tinygrad_rl import rl


def test_the_next_state_survives_the_end_of_its_episode():
    replay = rl.ReplayBuffer(10, n_step=3)
    replay.add(1, 0, 0.0, 2, True)
    replay.add(0, 0, 0.0, 1, False)
    assert replay[0].next_state == 2
    assert replay.batch(np.arange(2)).next_states.tolist() == [2, 1]


def test_a_reused_array_is_copied():
    replay, state = rl.ReplayBuffer(10), np.zeros(1)
    replay.add(state, 0, 0.0, state + 1, False)
    state += 5
    assert (replay[0].state, replay[0].next_state) == (0, 1)


def test_whole_first_states_do_not_round_later_ones():
    replay = rl.ReplayBuffer(10)
    replay.add([0], 0, 0, [1], False)
    assert replay[0].state == 0
    replay.add([0.5], 0, 0.25, [1], False)
    assert (replay[1].state, replay[1].reward) == (0.5, 0.25)


@given(st.integers(0, 1000), st.integers(1, 20), st.integers(1, 5), st.integers(1, 60))
def test_runs_equal_their_definition_however_the_buffer_wraps(seed, capacity, n, count):
    rng = np.random.default_rng(seed)
    rewards, (terminated, truncated, exploring) = (
        rng.normal(size=count),
        rng.random((3, count)) < 0.2,
    )
    replay = rl.ReplayBuffer(capacity, n_step=n, discount=0.5)
    for t in range(count):
        replay.add([t], t, rewards[t], [t + 0.5], terminated[t], truncated[t], exploring[t])
        if rng.random() < 0.2:
            replay.sample(1, rng)
    restored = rl.ReplayBuffer(capacity, n_step=n, discount=0.5)
    restored.load_state_dict(replay.state_dict())
    np.testing.assert_equal(restored.sample(9, 0), replay.sample(9, 0))

    batch = replay.batch(np.arange(len(replay)))
    assert batch.actions.tolist() == list(range(count))[-capacity:]
    for _, first, total, following, ended, discount in zip(*batch, strict=True):
        last = first
        while last < min(first + n, count) - 1 and not (
            terminated[last] or truncated[last] or exploring[last + 1]
        ):
            last += 1
        assert total == pytest.approx(
            sum(0.5**k * r for k, r in enumerate(rewards[first : last + 1]))
        )
        assert (following, ended, discount) == (
            last + 0.5,
            terminated[last],
            0.5 ** (last - first + 1),
        )


@given(st.integers(0, 1000), st.integers(1, 30), st.integers(1, 3), st.integers(1, 3))
def test_stacks_from_several_environments_come_back_as_they_were(seed, capacity, stack, streams):
    rng, replay, added = np.random.default_rng(seed), rl.ReplayBuffer(capacity, n_step=2), []
    replay.stack, states = stack, rng.random((streams, stack, 2))
    for k, ends in zip(rng.integers(streams, size=80), rng.random(80) < 0.2, strict=True):
        following = np.concatenate([states[k][1:], rng.random((1, 2))])
        replay.add(states[k], k, 1.0, following, ends, stream=k)
        added.append((states[k].copy(), k, 1.0, following, ends, False))
        states[k] = rng.random((stack, 2)) if ends else following
    kept, batch = added[-capacity:], replay.batch(np.arange(capacity))
    np.testing.assert_equal([tuple(step) for step in replay], kept)
    for t, step in enumerate(kept):
        last = step if step[4] else next((s for s in kept[t + 1 :] if s[1] == step[1]), step)
        np.testing.assert_equal(batch.next_states[t], last[3])


def test_each_frame_of_a_stack_is_stored_once():
    class Noise(Quiz):
        def step(self, action):
            return self.observation_space.sample(), 0.0, False, False, {}

    env = FrameStackObservation(Noise(Box(0, 255, (20, 20), np.uint8), None), 4)
    agent = rl.DQN(env, replay_size=100).learn(300)
    assert agent.replay.state_dict()["pool"]["frames"].nbytes <= 105 * 20 * 20


@pytest.mark.parametrize(("colours", "moved"), [(1, 1), (3, 3), (1, 4)])
def test_a_stack_on_the_last_axis_stores_only_its_new_planes(colours, moved, tmp_path):
    shape, rng = (32, 33, 4 * colours), np.random.default_rng(0)
    film = rng.integers(256, size=(32, 33, 200), dtype=np.uint8)
    states = [film[..., t * moved :][..., : shape[-1]].ravel() for t in range(31)]
    agent = rl.DQN(Quiz(Box(0, 255, shape, np.uint8), None), replay_size=20, n_step=1, jit=False)
    for t in range(30):
        agent.replay.add(states[t], 0, 0.0, states[t + 1], False)
    agent.save(tmp_path / "agent")
    replay = rl.DQN.load(tmp_path / "agent", jit=False).replay
    assert len(replay.state_dict()["pool"]["frames"]) == 20 * moved + shape[-1]
    batch = replay.batch(np.arange(20))
    np.testing.assert_equal([batch.states, batch.next_states], [states[10:30], states[11:]])
    np.testing.assert_equal(replay[0].state, states[10])


def test_channels_that_share_nothing_are_refused_when_they_outgrow_the_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=400_000))
    replay, images = rl.ReplayBuffer(100), np.random.default_rng(0).random((101, 8, 100))
    replay.stack = 8
    with pytest.raises(tg.LimitError, match="Lower replay_size"):
        for t in range(100):
            replay.add(images[t], 0, 0.0, images[t + 1], False)
    np.testing.assert_equal(replay[-1].next_state, images[len(replay)])


def test_priorities_set_the_chances_and_weights_undo_them():
    replay, errors = rl.PrioritizedReplay(5, alpha=0.5, beta=0.0), np.array([1, 4, 9, 16, 100.0])
    for action in range(5):
        replay.add([0.0], action, 0.0, [0.0], True)
    replay.report(np.arange(5), -errors)
    rows, weights = replay.draw(40_000, np.random.default_rng(0), progress=1.0)
    np.testing.assert_allclose(np.bincount(rows) / 40_000, errors**0.5 / 20, atol=0.01)
    np.testing.assert_allclose(np.bincount(rows, weights) / weights.sum(), 0.2, atol=0.02)
    replay.add([0.0], 5, 0.0, [0.0], True)  # it takes the oldest's place, at the highest priority
    assert np.mean(replay.sample(40_000, 0).actions == 5) == pytest.approx(10 / 29, abs=0.01)


def test_sampling_is_uniform_and_a_large_capacity_costs_nothing():
    replay = rl.ReplayBuffer(10**12)
    for action in range(4):
        replay.add([0.0], action, 0.0, [0.0], False)
    counts = np.bincount(replay.sample((40, 100), 0).actions.ravel())
    assert len(counts) == 4 and abs(counts - 1000).max() < 120


def test_bad_use_is_refused():
    replay = rl.ReplayBuffer(10)
    with pytest.raises(tg.ArgumentError, match="empty"):
        replay.sample(1, 0)
    replay.add([0.0], 0, 0.0, [0.0], False)
    with pytest.raises(tg.ShapeError, match=r"\(1,\).*\(2,\)"):
        replay.add([0.0, 1.0], 0, 0.0, [0.0, 1.0], False)
    assert len(replay) == 1


def test_a_replay_that_cannot_fit_is_refused_at_its_first_transition():
    replay, image = rl.ReplayBuffer(10**6), np.zeros(10**7, np.uint8)
    with pytest.raises(tg.LimitError, match=r"1,000,000 transitions.* 10,000\.2 GB"):
        replay.add(image, 0, 0.0, image, False)
    assert len(replay) == 0


def test_a_sample_that_cannot_fit_is_refused():
    replay = rl.ReplayBuffer(10)
    replay.add([0.0], 0, 0.0, [0.0], False)
    with pytest.raises(tg.LimitError, match="1,000,000,000,000 transitions"):
        replay.sample((10**6, 10**6), 0)


def test_an_agent_counts_its_replay_at_the_length_that_learning_will_give_it():
    agent = rl.DQN("CartPole-v1", replay_size=10**13, jit=False).learn(10)
    with pytest.raises(tg.LimitError, match="1,000,000,000,010 transitions, at 184 bytes each"):
        agent.learn(10**12)
    assert agent.learn(10).steps == 20
