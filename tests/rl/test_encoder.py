import numpy as np
import pytest
from gymnasium import spaces

import tinygrad_rl as tg
from tinygrad_rl import rl

SPACES = [
    spaces.Box(-1, 1, (2, 3)),
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Box(-5, 5, (2,), np.int64),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 1], [-3, 10**9]]),
    spaces.MultiBinary((2, 2)),
    spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,)), spaces.MultiBinary(2)]),
    spaces.Dict(z=spaces.Discrete(2), a=spaces.Dict(b=spaces.Tuple([spaces.Box(0, 1, (1,))]))),
]


@pytest.mark.parametrize("space", SPACES, ids=str)
def test_features_equal_gymnasiums_flatten_and_packing_loses_nothing(space):
    encoder = rl.Encoder(space)
    space.seed(0)
    for _ in range(10):
        observation = space.sample()
        expected = spaces.flatten(space, observation)
        np.testing.assert_allclose(encoder(observation), expected, rtol=1e-6)
        again = encoder.from_packed(encoder.pack(observation))
        np.testing.assert_allclose(encoder(again), expected, rtol=1e-6)


@pytest.mark.parametrize("space", SPACES[:7], ids=str)
def test_a_batch_gives_a_row_for_each_observation(space):
    encoder, batch = rl.Encoder(space), [space.sample() for _ in range(3)]
    np.testing.assert_array_equal(encoder(batch), [encoder(one) for one in batch])


def test_a_tuple_of_python_integers_is_packed_and_checked_like_any_other():
    encoder = rl.Encoder(spaces.Tuple([spaces.Discrete(2, start=1), spaces.Discrete(3)]))
    assert encoder.pack((2, 0)).tolist() == encoder.pack([2, 0]).tolist() == [1, 0]
    with pytest.raises(tg.ArgumentError, match="from 1 to 2"):
        encoder.pack((0, 0))


def test_each_state_has_its_own_row_in_a_table():
    encoder = rl.Encoder(spaces.Tuple([spaces.Discrete(2, start=1), spaces.Discrete(3)]))
    rows = [encoder.index(encoder.pack((a, b))) for a in (1, 2) for b in range(3)]
    assert rows == list(range(encoder.n_states))


@pytest.mark.parametrize("bound", [np.inf, np.finfo(np.float32).max, 1e10])
def test_scaling_ignores_placeholder_bounds_and_survives_constants(bound):
    encoder = rl.Encoder(spaces.Box(-bound, bound, (3,)))
    sample = np.random.default_rng(0).normal([1000, 0, 7], [10, 1e-3, 0], (500, 3))
    encoder.fit(sample.astype(np.float32))
    np.testing.assert_allclose(encoder(sample).mean(0), 0, atol=1e-3)
    np.testing.assert_allclose(encoder(sample).std(0), [1, 1, 0], atol=1e-3)


@pytest.mark.parametrize(
    ("space", "observation", "message"),
    [
        (SPACES[0], np.zeros(6, np.float32), r"shape \(6,\).*shape \(2, 3\)"),
        (SPACES[0], np.full((2, 3), np.nan, np.float32), "finite"),
        (SPACES[0], np.full((2, 3), 1e300), "float32"),
        (SPACES[0], (np.zeros((2, 3)), {}), r"\(observation, info\)"),
        (SPACES[2], np.full((2, 2, 3), 0.5), "uint8"),
        (SPACES[4], 2, "from -2 to 1"),
        (SPACES[4], 0.5, "integers"),
        (SPACES[4], None, "numbers"),
        (SPACES[7], (0, [0, 0]), "3 parts"),
        (SPACES[8], {"z": 0}, "keys"),
        (SPACES[8], {"z": 0, "a": {"b": ([0, 0],)}}, r"\['a'\]\['b'\]\[0\] has shape"),
    ],
)
def test_a_bad_observation_is_refused_with_its_place(space, observation, message):
    with pytest.raises(tg.ArgumentError, match=message):
        rl.Encoder(space).pack(observation)


def test_spaces_that_no_network_can_take_are_refused():
    with pytest.raises(tg.ArgumentError, match="not supported"):
        rl.Encoder(spaces.Text(5))
    with pytest.raises(tg.LimitError, match="1,000,000"):
        rl.Encoder(spaces.Discrete(10**12))
