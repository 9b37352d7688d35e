import numpy as np
import pytest

import tinygrad_rl as tg
from tests.derivation.reading import reference_network, sigmoid
from tinygrad_rl import nn, optim, rl


def test_the_delta_rule_example_twice():
    w = tg.Parameter([0.3, 0.5, 0.0], name="w")
    opt = optim.SGD([w], lr=0.5)
    for new, then in (([0.45, 0.65, 0.3], "0.85"), ([0.4875, 0.6875, 0.375], "0.9625")):
        y = (w @ tg.Tensor([0.5, 0.5, 1.0], name="X")).named("Y")
        error = 0.5 * (tg.Tensor(1.0, name="D") - y) ** 2
        sheet = tg.explain_step(error, opt, notation="wiering")
        assert [row.new for row in sheet.rows] == pytest.approx(new, abs=1e-12)
        assert f"Y = {then} " in sheet.text()
        assert sheet.new_loss == pytest.approx(0.5 * (1 - float(then)) ** 2)
        opt.minimize(error)


def test_the_five_steps_of_td_backprop():
    net = nn.MLP([2, 3, 1], "sigmoid", dtype=np.float64, rng=0)
    state, lr, target = np.array([1.0, 0.5]), 0.1, 1 + 0.9 * 0.8
    w_ih, w_ho = net.layers[0].weight.data, net.layers[1].weight.data[:, 0]
    hidden = sigmoid(state @ w_ih)
    delta_o = target - hidden @ w_ho
    delta_h = delta_o * w_ho * hidden * (1 - hidden)

    loss = rl.td_loss(net(state)[0], rl.td_target(1.0, 0.8, False, 0.9))
    sheet = tg.explain_step(loss, optim.SGD(net.parameters(), lr), notation="wiering")
    assert sheet["w_HO(2)"].new == pytest.approx(w_ho[1] + lr * delta_o * hidden[1], abs=1e-12)
    assert sheet["w_IH(2,3)"].new == pytest.approx(w_ih[1, 2] + lr * delta_h[2] * 0.5, abs=1e-12)
    for line in (
        "d = 1.72",
        "with δ = −∂E/∂net",
        f"δ_O = d − O = {delta_o:.4g}",
        "δ_H(1) = H_1·(1 − H_1) · w_HO(1) · δ_O = ",
        f"= {delta_h[0]:.4g}\n",
        "−δ_O · H_1",
        "−δ_H(3) · I_2",
    ):
        assert line in sheet.text()


def test_the_deep_q_learning_update():
    net = reference_network()
    loss = rl.td_loss(net([1.0, 0.5])[0].named("Q"), rl.q_target(1.0, [0.8, 0.1], False, 0.9))
    sheet = tg.explain_step(loss, optim.SGD(net.parameters(), lr=0.5))
    assert sheet["w_111"].new == pytest.approx(0.321466057864, abs=1e-12)
    assert "∂L/∂Q = Q − target = -1.127" in sheet.text()


@pytest.mark.parametrize(
    "make",
    [
        lambda ps: optim.SGD(ps, 0.1, momentum=0.9),
        lambda ps: optim.SGD(ps, 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda ps: optim.RMSprop(ps, momentum=0.5, centered=True),
        optim.Adam,
        optim.AdamW,
    ],
)
def test_the_sheet_changes_nothing_and_foretells_the_step(make):
    net, x = nn.MLP([3, 4, 2], "tanh", rng=0), np.random.default_rng(0).normal(size=(5, 3))
    opt = make(net.parameters())
    opt.minimize((net(x) ** 2).mean())
    before = {**net.state_dict(), **opt.state_dict()}
    grads = [p.grad.copy() for p in net.parameters()]
    loss = (net(x) ** 2).mean()
    sheet = tg.explain_step(loss, opt)
    np.testing.assert_equal({**net.state_dict(), **opt.state_dict()}, before)
    np.testing.assert_equal([p.grad for p in net.parameters()], grads)

    text = tg.explain_step(loss, opt).text()
    opt.minimize(loss)
    for p in net.parameters():
        np.testing.assert_array_equal(sheet.new[p], p.data)
    assert sheet["w_121"].gradient == net.layers[0].weight.grad[1, 0]
    assert sheet.new_loss == pytest.approx((net(x) ** 2).mean().item())
    assert sheet.text() == text


def test_the_momentum_term_is_a_share_of_the_last_change():
    w = tg.Parameter(1.0, name="w")
    opt = optim.SGD([w], lr=0.1, momentum=0.9)
    opt.minimize(w * w)
    (row,) = tg.explain_step(w * w, opt).rows
    assert (row.old, row.gradient, row.momentum, row.new) == pytest.approx((0.8, 1.6, -0.18, 0.46))


def test_a_large_network_shows_the_weights_that_change_most_or_those_asked_for():
    net = nn.MLP([10, 20, 1], rng=0)
    loss, opt = net(np.linspace(-1, 1, 10))[0] ** 2, optim.SGD(net.parameters(), 0.1)
    sheet = tg.explain_step(loss, opt, weights=3)
    changes = np.concatenate([abs(sheet.new[p] - p.data).ravel() for p in net.parameters()])
    assert sorted(abs(row.change) for row in sheet.rows) == pytest.approx(np.sort(changes)[-3:])
    for line in (
        "These 3 of 241 weights",
        "y_1 = relu(z_1) = (",
        "δ_1j = relu'(z_1j) · w_2j1 · δ_21",
    ):
        assert line in sheet.text()
    asked = tg.explain_step(loss, opt, weights=["b21", (net.layers[0].weight, (9, 0))])
    assert [row.name for row in asked.rows] == ["b_21", "w_1_10_1"]


def test_weights_that_the_step_leaves_alone_are_named():
    w, unused = tg.Parameter(1.0, name="w"), tg.Parameter(2.0, name="u")
    sheet = tg.explain_step(w * w, optim.Adam([w, unused]))
    assert sheet[unused].new == 2 and "unchanged: u." in sheet.text()


def test_bad_input_says_what_to_do():
    w = tg.Parameter([1.0, 2.0], name="w")
    opt = optim.SGD([w], 0.1)
    loss = (w * tg.Tensor([1.0, 1.0], name="x")).sum()
    with pytest.raises(tg.ArgumentError, match="in that order"):
        tg.explain_step(opt, loss)
    with pytest.raises(tg.ShapeError, match="Pick one"):
        tg.explain_step(w * w, opt)
    with pytest.raises(tg.ArgumentError, match="x_1 is not one of this optimizer's weights"):
        tg.explain_step(loss, opt, weights=["x_1"])


def test_the_forward_pass_never_puts_a_bare_number_in_place_of_a_sum():
    net = nn.MLP([4, 1], rng=0)
    sheet = tg.explain_step(net([1, 2, 3, 4])[0] ** 2, optim.SGD(net.parameters(), 0.1))
    assert "z_11 = w_111·y_01 + w_121·y_02 + w_131·y_03 + w_141·y_04 + b_11\n" in sheet.text()
    w, b = tg.Parameter(np.ones(9), name="w"), tg.Parameter(0.5, name="b")
    z = (w @ tg.Tensor(np.ones(9), name="x") + b).named("z")
    assert "z = Σ_i w_i·x_i + b = 9.5" in tg.explain_step(z**2, optim.SGD([w, b], 0.1)).text()


def test_a_batch_is_written_example_by_example():
    net = nn.MLP([2, 2, 1], rng=0)
    loss = net([[0, 0], [0, 1], [1, 0], [1, 1]]).sum()
    text = tg.explain_step(loss, optim.SGD(net.parameters(), 0.1)).text()
    assert "y_0 = ((0, 0), (0, 1), (1, 0), (1, 1))" in text


def test_a_sheet_passes_over_a_step_that_holds_no_number():
    w = tg.Parameter([1.0, 2.0], name="w")
    loss = np.sum(w[:0].named("h") ** 2) + w[0]
    assert "it was 1" in tg.explain_step(loss, optim.SGD([w], lr=0.1)).text()
