import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_rl as tg
from tinygrad_rl import rl

REWARDS, ENDS = np.array([1.0, -2.0, 0.5]), np.array([False, True, False])
TARGETS = {
    "td": lambda q, **k: rl.td_target(REWARDS, q[:, 0], ENDS, 0.9, **k),
    "q": lambda q, **k: rl.q_target(REWARDS, q, ENDS, 0.9, **k),
    "double": lambda q, **k: rl.double_q_target(REWARDS, q, -q, ENDS, 0.9, **k),
    "sarsa": lambda q, **k: rl.sarsa_target(REWARDS, q, [1, 0, 0], ENDS, 0.9, **k),
    "expected": lambda q, **k: rl.expected_sarsa_target(REWARDS, q, tg.softmax(q), ENDS, 0.9, **k),
    "n_step": lambda q, **k: rl.n_step_target(REWARDS, q[:, 0], ENDS, 0.9, n=2, **k),
    "lambda": lambda q, **k: rl.lambda_return(REWARDS, q[:, 0], ENDS, 0.9, trace_decay=0.6, **k),
}
seeds = st.integers(0, 2**32 - 1)


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_is_a_constant_to_the_gradient(name):
    q = tg.Tensor(np.arange(6.0).reshape(3, 2), requires_grad=True)
    target = TARGETS[name](q)
    assert not target.requires_grad and target.stopped == "TD target"
    rl.td_loss(q[:, 1], target).backward()
    np.testing.assert_allclose(q.grad, np.column_stack([[0] * 3, (q.data[:, 1] - target.data) / 3]))


@pytest.mark.parametrize("name", TARGETS)
@given(seeds)
def test_the_residual_gradient_equals_finite_differences(name, seed):
    q = np.random.default_rng(seed).normal(size=(3, 2))
    residual = TARGETS[name](tg.Tensor(q, requires_grad=True), semi_gradient=False)
    assert residual.requires_grad and residual.name == "residual target"
    np.testing.assert_allclose(residual.data, TARGETS[name](q).data)
    tg.check_grad(lambda q: rl.td_loss(q[:, 1], TARGETS[name](q, semi_gradient=False)), q)


@pytest.mark.parametrize("name", TARGETS)
def test_float64_rewards_do_not_widen_a_float32_target(name):
    assert TARGETS[name](np.ones((3, 2), np.float32)).dtype == np.float32


def test_each_one_step_target_on_a_batch():
    q = np.array([[2.0, 5.0], [7.0, 1.0], [4.0, 0.0]])
    for name, following in {"td": [2, 4], "q": [5, 4], "double": [2, 0], "sarsa": [5, 4]}.items():
        expected = [1 + 0.9 * following[0], -2, 0.5 + 0.9 * following[1]]
        np.testing.assert_allclose(TARGETS[name](q).data, expected)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
def test_the_value_of_a_terminal_state_is_ignored(junk):
    assert rl.q_target(1.0, [junk, junk], True).item() == 1
    assert rl.td_target([1, 1], [junk, 2], [1, 0], discount=0.5).tolist() == [1, 2]


def test_a_masked_action_does_not_spoil_the_expectation():
    assert rl.expected_sarsa_target(0.0, [-np.inf, 2], [0, 1], False, 0.5).item() == 1


def by_definition(rewards, values, terminated, truncated, n, t):
    total = 0.0
    for k, step in enumerate(range(t, len(rewards))):
        total += 0.9**k * rewards[step]
        if terminated[step]:
            return total
        if truncated[step] or k == n - 1 or step == len(rewards) - 1:
            break
    return total + 0.9 ** (k + 1) * values[step]


@given(seeds, st.integers(1, 9), st.floats(0, 1))
def test_n_step_and_lambda_returns_equal_their_definitions(seed, n, decay):
    rng = np.random.default_rng(seed)
    (rewards, values), (terminated, truncated) = rng.normal(size=(2, 7)), rng.random((2, 7)) < 0.2
    steps = rewards, values, terminated
    table = np.array(
        [[by_definition(*steps, truncated, k, t) for t in range(7)] for k in range(1, 10)]
    )
    got = rl.n_step_target(*steps, 0.9, n=n, truncated=truncated)
    np.testing.assert_allclose(got.data, table[n - 1], atol=1e-12)
    weights = [*((1 - decay) * decay ** np.arange(8)), decay**8]
    got = rl.lambda_return(*steps, 0.9, trace_decay=decay, truncated=truncated)
    np.testing.assert_allclose(got.data, weights @ table, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rl.td_loss(np.ones((32, 1)), np.ones(32)), r"\(32, 32\). Use prediction\[:, 0\]"),
        (lambda: rl.td_target(np.ones(4), np.ones((4, 1)), False), r"next value with \[:, 0\]"),
        (lambda: rl.q_target(np.ones((4, 1)), np.ones((4, 2)), False), r"reward with \[:, 0\]"),
        (lambda: rl.q_target(np.ones(4), np.ones((4, 2)), np.ones((4, 1))), "terminated"),
        (lambda: rl.td_target(np.ones(4), 1.0, False), r"\(4,\)"),
        (lambda: rl.q_target(1.0, 2.0, False), "td_target"),
        (lambda: rl.sarsa_target(0.0, np.ones((4, 2)), np.ones((4, 1), int), False), r"\(4, 1\)"),
        (lambda: rl.sarsa_target(0.0, [1.0, 2.0], -1, False), "0 to 1"),
        (lambda: rl.td_target(0.0, 1.0, False, discount=99.0), "discount"),
        (lambda: rl.q_target(1.0, [2.0, 5.0], 0.9), "true or false"),
        (lambda: rl.td_target([1, 1], [2, 5], [0, np.nan]), "true or false"),
        (lambda: rl.lambda_return([1], [2], False, trace_decay=1, truncated=2), "true or false"),
        (lambda: rl.expected_sarsa_target(0, [2, 5], [3, 4], False), "add up to 1"),
        (lambda: rl.n_step_target([], [], False, n=2), "one or more steps"),
        (lambda: rl.td_loss([], []), "needs an example"),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, message):
    with pytest.raises(tg.ArgumentError, match=message):
        call()
