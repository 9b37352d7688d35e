import numpy as np
import pytest

import tinygrad_rl as tg
from tests.derivation.reading import reference_network, reference_q
from tinygrad_rl import nn, rl


def lines_of(derivation):
    return [line.strip() for line in derivation.text().splitlines()]


def symbols_of(derivation):
    return [factor.symbol for factor in derivation.paths[0].factors]


def test_the_reference_network_gives_the_lectures_four_lines():
    d = tg.explain(reference_q(), "w_111")
    assert d.text() == (
        "∂Q/∂w_111 = ∂Q/∂z_21 · ∂z_21/∂y_11 · ∂y_11/∂z_11 · ∂z_11/∂w_111\n"
        "          = σ'(z_21) · w_211 · σ'(z_11) · y_01\n"
        "          = 0.2414 · 0.7 · 0.2253 · 1\n"
        "          = 0.03808        backprop 0.03808 ✓   finite differences 0.03808 ✓"
    )
    assert d.value == pytest.approx(0.038082034024, abs=1e-12)
    assert (d.count, d.remainder, d.reason) == (1, 0, None)
    assert tg.explain(reference_q(), "w_211").value == pytest.approx(0.158613892929, abs=1e-12)


@pytest.mark.parametrize(
    ("weight", "formula"),
    [
        ("w_112", "σ'(z_21) · w_221 · σ'(z_12) · y_01"),
        ("w_121", "σ'(z_21) · w_211 · σ'(z_11) · y_02"),
        ("w_122", "σ'(z_21) · w_221 · σ'(z_12) · y_02"),
        ("b_11", "σ'(z_21) · w_211 · σ'(z_11) · 1"),
        ("b_12", "σ'(z_21) · w_221 · σ'(z_12) · 1"),
        ("w_211", "σ'(z_21) · y_11"),
        ("w_221", "σ'(z_21) · y_12"),
        ("b_21", "σ'(z_21) · 1"),
    ],
)
def test_every_other_weight_of_the_reference_network(weight, formula):
    assert lines_of(tg.explain(reference_q(), weight))[1] == f"= {formula}"


def test_wierings_letters_can_be_printed_and_typed():
    for typed in ("w_111", "w_IH(1,1)", "w_IH(1, 1)"):
        d = tg.explain(reference_q(), typed, notation="wiering")
        assert symbols_of(d) == ["O·(1 − O)", "w_HO(1)", "H_1·(1 − H_1)", "I_1"]


@pytest.mark.parametrize("typed", ["w111", " w_111 ", "w_1_1_1", "w_{111}", "w₁₁₁", "w_1,1,1"])
def test_a_name_can_be_typed_in_many_ways(typed):
    assert tg.explain(reference_q(), typed).variable.name == "w_111"


def test_positions_of_two_digits_are_told_apart():
    net = nn.MLP([12, 23, 1], "tanh", rng=0)
    q = net(np.ones(12))[0]
    assert tg.explain(q, "w_1_12_3").variable.index == (11, 2)
    assert tg.explain(q, "w_1_1_23").variable.index == (0, 22)
    assert tg.explain(q, (net.layers[0].weight, (-1, 2))).variable.name == "w_1_12_3"
    with pytest.raises(tg.UnknownNameError, match="w_111 to w_1_12_23"):
        tg.explain(q, "w_1123")


def test_a_batch_of_experiences_gives_the_recursion_over_the_taken_actions():
    rng = np.random.default_rng(0)
    q = rl.QNetwork(nn.MLP([4, 64, 64, 2], rng=0))
    target = rl.td_target(rng.normal(size=32), rng.normal(size=32), False)
    loss = rl.td_loss(q(rng.normal(size=(32, 4)), rng.integers(2, size=32)), target).named("L")
    d = tg.explain(loss, "w_112")
    assert {
        "= Σ_n δ_12⁽ⁿ⁾ · y_01⁽ⁿ⁾",
        "From the output backward, with δ_lj = ∂L/∂z_lj:",
        "∂L/∂Q_n = (Q_n − target_n)/32",
        "δ_2j⁽ⁿ⁾ = relu'(z_2j⁽ⁿ⁾) · w_3ja · δ_3a⁽ⁿ⁾",
        "δ_12⁽ⁿ⁾ = relu'(z_12⁽ⁿ⁾) · Σ_j w_22j · δ_2j⁽ⁿ⁾",
    } <= set(lines_of(d))
    assert d.count == 32 * 64 and d.text().count("✓") == 2


def test_a_deep_network_stays_within_25_lines():
    d = tg.explain(nn.MLP([3] * 40 + [1], "tanh", rng=0)([1.0, 2.0, 3.0])[0], "w_111")
    assert d.count == pytest.approx(3.0**38) and len(lines_of(d)) <= 25
    assert d.text().count("✓") == 2


def test_a_long_chain_needs_no_recursion():
    y = x = tg.Tensor(3.0, requires_grad=True)
    for _ in range(5000):
        y = y + x
    d = tg.explain(y, x)
    assert d.value == 5001 and len(lines_of(d)) <= 25


def test_with_no_names_every_node_gets_one_and_is_defined():
    x = tg.Tensor(0.5, requires_grad=True)
    d = tg.explain(np.exp(np.sin(x * x)), x)
    assert symbols_of(d) == ["f", "cos(v_1)", "2·x"]
    assert "v_1 = x² = 0.25" in lines_of(d)


def test_the_variable_may_be_a_copy_of_what_the_output_is_picked_from():
    x = tg.Tensor([1.0, 2.0], requires_grad=True)
    backward = (x * x)[::-1]
    assert [tg.explain(backward[0], (backward, k)).value for k in (0, 1)] == [1, 0]


def test_a_direct_term_is_told_from_the_whole_derivative():
    x = tg.Tensor(2.0, requires_grad=True, name="x")
    d = tg.explain((np.sin(x).named("s") * x).named("y"), x)
    assert lines_of(d)[0] == "∂y/∂x = ∂y/∂s · ∂s/∂x + direct(∂y/∂x)"


def test_a_network_called_twice_numbers_its_calls():
    net = reference_network()
    q, later = net([1.0, 0.5])[0], net([0.2, 1.0])[0]
    loss = rl.td_loss(q, rl.td_target(1.0, later, False, 0.9, semi_gradient=False))
    d = tg.explain(loss, "w_111")
    assert lines_of(d)[1] == "= δ_11#1 · y_01#1 + δ_11#2 · y_01#2"
    assert d.finite_differences.agrees
    assert tg.explain(loss, "y_01#2").variable.value == 0.2
    with pytest.raises(tg.UnknownNameError, match="z_11#1, z_11#2"):
        tg.explain(loss, "z_11")


def test_two_networks_qualify_their_names():
    actor, critic = nn.MLP([2, 1], rng=0).named("actor"), nn.MLP([1, 1], rng=1).named("critic")
    q = critic(actor([1.0, 0.5]))[0]
    assert symbols_of(tg.explain(q, "actor.w_121")) == ["critic.w_111", "actor.y_02"]
    with pytest.raises(tg.UnknownNameError, match=r"actor\.w_111, critic\.w_111"):
        tg.explain(q, "w_111")
    twins = nn.MLP([2, 1], rng=0)([1.0, 0.5]) * nn.MLP([2, 1], rng=1)([1.0, 0.5])
    with pytest.raises(tg.UnknownNameError, match=r"MLP1\.w_111, MLP2\.w_111"):
        tg.explain(twins, "w_111")


class Residual(nn.Module):
    def __init__(self):
        self.first, self.second = nn.Linear(4, 4, rng=0), nn.Linear(4, 4, rng=1)

    def forward(self, x):
        h = np.tanh(self.first(x))
        for _ in range(2):  # shared weights, and a skip connection
            h = h + np.tanh(self.second(h))
        return tg.sigmoid(h)


def _stack(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(4, 2, rng=1))


MODELS = {
    "residual": (Residual, (4,)),
    "rbf": (lambda: _stack(nn.RBF(2, 4, rng=0)), (3, 2)),
    "wide rbf": (lambda: _stack(nn.RBF(6, 4, rng=0)), (6,)),
    "layer norm": (lambda: _stack(nn.Linear(2, 4, rng=0), nn.LayerNorm(4)), (3, 2)),
    "dropout": (lambda: _stack(nn.Linear(2, 4, rng=0), nn.Dropout(rng=0)), (3, 2)),
    "embedding": (lambda: _stack(nn.Embedding(3, 4, rng=0)), None),
    "convolution": (
        lambda: _stack(nn.Conv2d(1, 1, 2, padding=1, rng=0), nn.MaxPool2d(2), nn.Flatten()),
        (2, 1, 4, 4),
    ),
    "perceptron": (lambda: nn.Perceptron(2, rng=0), (2,)),
    "gelu and softmax": (lambda: nn.MLP([2, 4, 3], "gelu", "softmax", rng=0), (3, 2)),
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("notation", ["yang-ying", "wiering"])
def test_each_kind_of_layer_in_float32_gets_its_gradient_and_two_ticks(model, notation):
    build, shape = MODELS[model]
    net = build()
    loss = (net(np.random.default_rng(0).normal(size=shape) if shape else [0, 2, 0]) ** 2).sum()
    loss.backward()
    for p in net.parameters():
        for index in ((0,) * p.ndim, (-1,) * p.ndim):
            d = tg.explain(loss, (p, index), notation=notation)
            assert d.value == pytest.approx(p.grad[index], rel=1e-4, abs=1e-6)
            assert d.text().count("✓") == 2 and len(lines_of(d)) <= 25
            assert tg.explain(loss, d.variable.name, notation=notation).value == d.value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_users_primitive_is_named_and_a_wrong_rule_gets_a_cross(dtype):
    for power, mark in ((2, "✓"), (1, "✗")):
        softsign = tg.primitive(
            "softsign", lambda x: x / (1 + abs(x)), lambda g, y, x, n=power: g / (1 + abs(x)) ** n
        )
        d = tg.explain(nn.MLP([2, 2, 1], softsign, dtype=dtype, rng=0)([1.0, 0.5])[0], "w_111")
        assert symbols_of(d) == ["w_211", "softsign'(z_11)", "y_01"]
        assert mark in d.text().partition("finite differences")[2]


def test_a_users_primitive_that_mixes_elements_gives_a_path_for_each():
    running = tg.primitive("running", np.cumsum, lambda g, y, x: np.cumsum(g[::-1])[::-1])
    x = tg.Tensor([1.0, 2.0, 3.0], requires_grad=True, name="x")
    d = tg.explain((running(x).named("s") ** 2).sum(), "x_2")
    assert [path.value for path in d.paths] == [12, 6]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("f", [tg.relu, np.sign, np.floor, lambda x: tg.relu(x) - tg.relu(-x)])
def test_a_kink_is_named_and_gets_neither_tick_nor_cross(f, dtype):
    x = tg.Tensor(0.0, requires_grad=True, dtype=dtype)
    check = tg.explain(f(x), x).finite_differences
    assert check.agrees is None and "no derivative at this point" in check.remark


@pytest.mark.parametrize("near", [1e-7, -1e-7, 1e-5])
def test_a_point_close_to_a_kink_gets_a_tick(near):
    x = tg.Tensor(near, requires_grad=True)
    assert tg.explain(tg.relu(x), x).finite_differences.agrees


def test_a_flat_point_of_a_cubic_gets_a_tick():
    x = tg.Tensor(0.0, requires_grad=True)
    assert tg.explain(x**3, x).finite_differences.agrees


def test_a_function_too_fast_for_the_step_gets_no_cross():
    x = tg.Tensor(0.3, requires_grad=True)
    assert tg.explain(np.sin(1e12 * x), x).finite_differences.agrees is not False


def test_a_gradient_that_float32_rounds_away_is_not_confirmed():
    x = tg.Tensor(20.0, requires_grad=True, dtype=np.float32)
    check = tg.explain(tg.sigmoid(x), x).finite_differences
    assert check.agrees is None and check.value == pytest.approx(np.exp(-20), rel=0.1)


def test_a_slope_too_small_to_measure_gets_no_cross():
    x = tg.Tensor(1.0, requires_grad=True)
    assert tg.explain(1 + 1e-20 * x, x).finite_differences.agrees is None


def test_the_value_is_that_of_the_forward_pass_and_nothing_changes():
    net = reference_network()
    q = net([1.0, 0.5])[0].named("Q")
    before = tg.explain(q, "w_111").text()
    assert all(p.grad is None for p in net.parameters())
    for p in net.parameters():
        p.assign(p.data * 0)
        p.grad = np.full(p.shape, 7.0)
    assert tg.explain(q, "w_111").text() == before
    assert all((p.grad == 7).all() and not p.data.any() for p in net.parameters())


def test_a_zero_says_why():
    net = nn.MLP([2, 2, 2], dtype=np.float64, rng=0)
    net.layers[0].bias.assign([-9.0, 9.0])
    q = net([1.0, 0.5])[0].named("Q")
    x, other = tg.Tensor(-4.0, True, "x"), tg.Parameter(1.0, name="u")
    with np.errstate(invalid="ignore"):
        unchosen = np.where(x > 0, np.sqrt(x), 0)
    for output, variable, reason in [
        (q, "w_212", "leads only to z_22, which Q does not use"),
        (q, "w_111", "relu'(z_11) = 0"),
        (q, other, "the forward pass did not use it"),
        (q * (2 * other).detach(), other, "stopped gradient (detach)"),
        (unchosen, x, "np.where did not choose"),
        ((2 * x).named("a") - (2 * x).named("b"), x, "cancel"),
    ]:
        d = tg.explain(output, variable)
        assert d.value == 0 and reason in d.reason and d.reason in d.text()


def test_an_untracked_input_is_refused_where_steps_on_it_left_no_record():
    w, x = tg.Parameter(2.0, name="w"), tg.Tensor(3.0, name="x")
    for output in (w * x + x * x, w * (x * x)):
        with pytest.raises(tg.NoGraphError, match="requires_grad=True"):
            tg.explain(output, x)
    assert tg.explain(w * x, x).value == 2


def test_bad_input_says_what_to_do():
    net = reference_network()
    q, weight = net([1.0, 0.5])[0], net.layers[0].weight
    with tg.no_grad():
        unrecorded = net([1.0, 0.5])[0]
    wide = nn.MLP([1, 1, 200, 200, 1], rng=0)([1.0])
    for call, error, words in [
        (lambda: tg.explain(q, "w_131"), tg.UnknownNameError, "w_111 to w_122, w_211 to w_221"),
        (lambda: tg.explain(q, "w_100"), tg.UnknownNameError, "count from 1"),
        (lambda: tg.explain(q, ""), tg.UnknownNameError, "b_21"),
        (lambda: tg.explain(net(np.ones((3, 2))), "w_111"), tg.ShapeError, r"y\[0, 0\]"),
        (lambda: tg.explain(q, (weight, (2, 0))), tg.ShapeError, r"shape \(2, 2\)"),
        (lambda: tg.explain(q, 3), tg.ArgumentError, "w_111"),
        (lambda: tg.explain(unrecorded, "w_111"), tg.NoGraphError, "no_grad"),
        (lambda: tg.explain(q, "w_111", paths=0), tg.ArgumentError, "paths"),
        (lambda: tg.explain(wide, "w_111", paths=10**6), tg.LimitError, "10,000"),
        (lambda: tg.explain(q, "w_111", notation="mine"), tg.ArgumentError, "wiering"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize("batch", [1, 4])
def test_the_slope_of_a_huber_loss_is_the_clipped_error(batch):
    y = tg.Parameter([0.5, -4.0, 3.0, 1.0][:batch], name="y")
    d = tg.Parameter([0.25, 0.0, 0.0, 1.0][:batch], name="d")
    loss = nn.huber_loss((y * 1).named("h"), d, delta=2.0).named("L")
    expected = "clip(h − d, -2, 2)" if batch == 1 else "clip(h_1 − d_1, -2, 2)/4"
    first = tg.explain(loss, (y, 0)).paths[0].factors[0]
    assert (first.symbol, first.value) == (expected, 0.25 / batch)
    first = tg.explain(loss, (d, 0)).paths[0].factors[0]
    assert (first.symbol, first.value) == ("−" + expected, -0.25 / batch)


def test_softmax_is_written_as_an_element_of_a_function_of_the_whole_vector():
    z = (tg.Parameter([[0.0, 1.0], [np.log(3), 0.0]]) * 1).named("z")
    loss = nn.cross_entropy(z, [0, 1], reduction="sum").named("L")
    factor = tg.explain(loss, "z_21").paths[0].factors[0]
    assert (factor.symbol, factor.value) == ("softmax(z_2)_1", pytest.approx(0.75))


def test_a_large_primitive_of_the_users_is_not_run_for_each_of_its_elements():
    calls = []
    rules = (None, lambda g, out, a, b: calls.append(1) or a.T @ g)
    w, x = tg.Parameter(np.full((8, 256), 0.1)), np.ones((256, 8))
    z = tg.primitive("product", np.matmul, rules)(x, w).named("z")
    assert tg.explain(np.tanh(z).sum(), (w, (0, 0))).value == pytest.approx(256 / np.cosh(0.8) ** 2)
    assert len(calls) < z.size / 100


def test_a_nan_gets_no_tick():
    w = tg.Parameter(1.0, name="w")
    assert "✓" not in tg.explain(w * np.nan, w).text()


def test_the_formulas_of_a_variance_have_its_divisor():
    x = tg.Tensor([1.0, 2.0, 6.0], requires_grad=True, name="x")
    text = tg.explain(np.var(x) * 5, (x, 0), paths=1, opened="var").text()
    assert "v_1(3)²)/3" in text and "0.6667·v_1(j)" in text


PICKS = {
    "index": lambda w: w[1, 0],
    "row and column": lambda w: w[1][0],
    "transposed": lambda w: w.T[0, 1],
    "flattened": lambda w: w.reshape(-1)[2:3],
    "of a part": lambda w: (w[1], 0),
}


@pytest.mark.parametrize("pick", PICKS)
def test_a_fresh_index_into_a_weight_means_that_element(pick):
    w = tg.Parameter([[0.3, 0.5], [0.7, 0.1]], name="W")
    y = np.sum(w * np.array([[1.0, 2.0], [3.0, 4.0]])).named("y")
    d = tg.explain(y, PICKS[pick](w))
    assert (d.variable.name, d.value) == ("W_21", 3)
    assert tg.explain_step(y, tg.optim.SGD([w], 1.0))[PICKS[pick](w)].gradient == 3
    for view in ("ops", "matrix", "neurons"):
        assert tg.draw(y, view, PICKS[pick](w)).view.derivation.value == 3


def test_a_fresh_row_and_an_index_in_quotes_are_refused():
    w = tg.Parameter([[0.3, 0.5], [0.7, 0.1]], name="W")
    with pytest.raises(tg.ArgumentError, match="new part or view"):
        tg.explain(w.sum(), w[1])
    with pytest.raises(tg.UnknownNameError, match="two ways"):
        tg.explain(w.sum(), "W[1, 1]")


def test_an_output_with_no_name_takes_the_loss_letter_of_a_notation_that_has_its_own():
    w, own = tg.Parameter(3.0, name="w"), tg.Notation(loss="J")
    assert tg.explain(w * w, w, notation=own).text().startswith("∂J/∂w")
    assert "∂J/∂w" in tg.draw(w * w, notation=own).source
