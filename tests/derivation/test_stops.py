"""TD targets, recorded functions, and what a derivation says where the gradient stops."""

import copy

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.derivation.reading import reference_network
from tinygrad_rl import nn, optim, rl

NEXT = [2.0, 6.0]
#: Each target for a reward of 1 and a discount of 0.5, with the line that shows it.
TARGETS = {
    "r + γ·V′ = 1 + 0.5·6 = 4": lambda q, end: rl.td_target(1.0, q[1], end, 0.5),
    "r + γ·max Q′ = 1 + 0.5·6 = 4": lambda q, end: rl.q_target(1.0, q, end, 0.5),
    "r + γ·Q′ = 1 + 0.5·2 = 2": lambda q, end: rl.double_q_target(1.0, q, [7, 3], end, 0.5),
    "r + γ·Q′ = 1 + 0.5·6 = 4": lambda q, end: rl.sarsa_target(1.0, q, 1, end, 0.5),
    "r + γ·V′ = 1 + 0.5·3 = 2.5": lambda q, end: rl.expected_sarsa_target(
        1.0, q, [0.75, 0.25], end, 0.5
    ),
    "r_1 + γ·G′_1 = 1 + 0.5·4 = 3": lambda q, end: rl.n_step_target([1, 1], q, end, 0.5, n=2),
    "r_1 + γ·G′_1 = 1 + 0.5·3 = 2.5": lambda q, end: rl.lambda_return(
        [1, 1], q, end, 0.5, trace_decay=0.5
    ),
}


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize(("line", "target"), TARGETS.items())
def test_each_target_shows_its_numbers_its_flag_and_the_stop(line, target, recorded):
    w = tg.Parameter(1.0, name="w")

    def text(ended):
        def loss():
            return ((w - target(w * np.array(NEXT), ended)) ** 2).sum()

        return tg.explain(loss if recorded else loss(), w).text()

    going, ended = text(False), text(True)
    assert f"{line}        terminated = False" in going and "The gradient stops at" in going
    assert "✓ (target held fixed)" in going
    assert "= 1        terminated = True" in ended and "γ·" not in ended.partition("TD target")[2]


def test_a_target_keeps_its_numbers_when_the_callers_arrays_change():
    w, reward, ended = tg.Parameter([1.0, 1.0], name="w"), np.ones(2), np.zeros(2, bool)
    loss = rl.td_loss(w, rl.td_target(reward, np.array(NEXT), ended, 0.5))
    reward[:], ended[:] = 9, True
    assert "= 1 + 0.5·2 = 2" in tg.explain(loss, "w_1").text()


@pytest.mark.parametrize("stop", ["detach", "no_grad", "rl"])
def test_the_semi_gradient_stands_beside_the_true_gradient(stop):
    w = tg.Parameter(2.0, name="w")

    def loss():  # V(s) = 3w and V(s′) = 5w, so δ = 0.5 + 2.5w − 3w
        if stop == "rl":
            target = rl.td_target(0.5, 5 * w, False, discount=0.5)
        elif stop == "detach":
            target = (0.5 + 0.5 * (5 * w)).detach()
        else:
            with tg.no_grad():
                target = 0.5 + 0.5 * (5 * w)
        return 0.5 * (target - 3 * w) ** 2

    d, delta = tg.explain(loss, w, true_gradient=True), -0.5
    assert (d.value, d.true_gradient.value) == (-delta * 3, delta * (2.5 - 3))
    for one in (d, d.true_gradient):
        assert one.backprop.agrees and one.finite_differences.agrees
    assert d.finite_differences.remark == "target held fixed"
    assert d.true_gradient.finite_differences.remark == ""
    assert d.text().splitlines()[-1].split() == ["∂f/∂w", "1.5", "0.25", "-1.25"]
    with pytest.raises(tg.NoGraphError, match="Give a function"):
        tg.explain(loss(), w, true_gradient=True)


def test_a_target_network_is_shown_behind_the_stop_and_takes_no_name_from_the_online_one():
    net = reference_network()
    frozen = copy.deepcopy(net)

    def loss():
        with tg.no_grad():
            done = tg.Tensor(0.0, name="done")
            target = 1 + 0.9 * (1 - done) * frozen([0.0, 1.0])[0]
        return nn.functional.mse_loss(net([1.0, 0.5])[0], target)

    d = tg.explain(loss, "w_111")
    assert d.value == tg.explain(loss(), "w_111").value != 0
    assert "target = 1 + 0.9·(1 − done)·target.y_21" in d.text()
    assert "target.z_11 = target.w_111·target.y_01" in d.text()
    behind = tg.explain(loss, "target.w_121")
    assert behind.value == 0 and "the gradient stops at target" in behind.reason
    sheet = tg.explain_step(loss, optim.SGD([*net.parameters(), *frozen.parameters()], lr=0.1))
    assert sheet["target.w_121"].change == 0 and "and target held fixed" in sheet.text()


def test_a_batch_of_targets_written_by_hand_shows_numbers_and_flags():
    w, done = tg.Parameter(np.arange(1.0, 9), name="w"), np.arange(8) == 1

    def loss():
        return ((w - (1 + 0.5 * np.where(done, 0, 2 * w)).detach()) ** 2).sum()

    text = tg.explain(loss, "w_1").text()
    assert "detach(1 + where(False, 0, 2·1)/2) = 2" in text
    assert "detach(1 + where(True, 0, 2·2)/2) = 1" in text


def test_a_derivative_by_the_target_says_that_the_gradient_stops():
    target = rl.td_target(1.0, 2.0, False, discount=0.5)
    d = tg.explain(rl.td_loss(tg.Parameter(0.5), target), target)
    assert d.value == 1.5 and d.backprop.agrees is None
    assert "The gradient stops here" in d.text() and "backprop 1.5" not in d.text()


def test_a_tick_says_that_a_detached_value_was_held_fixed():
    x = tg.Parameter(3.0, name="x")
    assert "3 ✓ (the detached value held fixed)" in tg.explain(x * x.detach(), x).text()
    assert "target" not in tg.explain(np.exp(x - x.detach()), x).text()


def test_a_function_can_be_derived_by_a_constant_that_it_uses_alone():
    w, x = tg.Parameter(0.5, name="w"), tg.Tensor(2.0, name="x")
    for function, slope in ((lambda: w * x + x * x, 4.5), (lambda: x * x, 4)):
        d = tg.explain(function, x)
        assert d.value == slope and d.backprop.agrees and d.finite_differences.agrees


def test_explaining_a_function_changes_nothing():
    rng = np.random.default_rng(0)
    net = nn.Sequential(nn.Linear(2, 3, rng=0), nn.BatchNorm1d(3), nn.Dropout(0.2, rng=1))
    optimizer = optim.Adam(net.parameters())
    twin, before = copy.deepcopy(net), copy.deepcopy(net.state_dict())

    def step():
        loss = (net(rng.normal(size=(4, 2))) ** 3).mean()
        optimizer.minimize(loss)
        return loss

    assert tg.explain(step, "w_111").finite_differences.agrees
    np.testing.assert_equal(net.state_dict(), before)
    assert rng.normal() == np.random.default_rng(0).normal()
    np.testing.assert_array_equal(net(np.eye(2)).data, twin(np.eye(2)).data)


def test_what_is_no_tensor_of_ours_gets_the_way_out():
    foreign = type("Tensor", (), {"__module__": "torch"})()
    for subject in (foreign, lambda: foreign):
        with pytest.raises(tg.ArgumentError, match=r"nn\.from_torch"):
            tg.explain(subject, "w")
    with pytest.raises(tg.ArgumentError, match="returned float"):
        tg.explain(lambda: 1.0, "w")
    with pytest.raises(tg.ArgumentError, match="Give it an input"):
        tg.explain(reference_network(), "w_111")
