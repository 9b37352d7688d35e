"""Each notation has its book's letters, order of positions and δ."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.derivation.reading import reference_network, reference_q
from tinygrad_rl import nn, optim, rl

#: The weight from input 2 to hidden neuron 1, which is w_121 by default.
NAMES = {
    "wiering": "w_IH(2,1)",
    "nielsen": "w^2_12",
    "sutton-barto": "w^[1]_21",
    "cs231n": "W_1(2,1)",
}


@pytest.mark.parametrize(("notation", "name"), NAMES.items())
def test_a_weight_is_found_by_its_name_in_a_notation_and_by_its_default_name(notation, name):
    q = reference_q()
    for typed in (name, "w_121"):
        d = tg.explain(q, typed, notation=notation)
        assert (d.variable.name, d.variable.index) == (name, (1, 0))
        assert d.value == pytest.approx(0.03808 * 0.5, abs=1e-5)


def test_a_default_name_is_not_taken_for_nielsens_with_the_same_digits():
    assert tg.explain(reference_q(), "w_211", notation="nielsen").variable.name == "w^3_11"


def test_nielsens_second_and_fourth_equations_of_backpropagation():
    net = nn.MLP([2, 4, 4, 4], "sigmoid", "sigmoid", rng=0)
    cost = nn.functional.half_sse_loss(net([1.0, 0.5]), np.zeros(4)).named("C")
    text = tg.explain(cost, "w^2_32", notation="nielsen").text()
    assert "δ^l_j = ∂C/∂z^l_j" in text and "= δ^2_3 · a^1_2" in text
    assert "δ^3_j = σ'(z^3_j) · Σ_k w^4_kj · δ^4_k" in text


def test_in_sutton_and_barto_delta_is_the_td_error_alone():
    net = nn.Linear(2, 1, bias=False, dtype=np.float64)
    net.weight.assign([[0.5], [1.0]])
    loss = rl.td_loss(net([1.0, 2.0])[0], rl.td_target(1.0, 4.0, False, discount=0.5))
    text = tg.explain_step(
        loss, optim.SGD(net.parameters(), lr=0.1), notation="sutton-barto"
    ).text()
    assert "z = w_1·x_1 + w_2·x_2" in text and "U = R + γ·V′ = 1 + 0.5·4 = 3" in text
    assert "δ = U − z = 3 − 2.5 = 0.5" in text and text.count("δ") == 1 and "α = 0.1" in text


def test_ones_own_notation_names_every_part():
    own = tg.Notation(
        weight="Θ^({l})", activation="a^({l})", weighted_sum="s^({l})", delta="e", to_from=True,
        input="x", loss="J", names={"b_2": "c"},
    )  # fmt: skip
    net = reference_network()
    sheet = tg.explain_step(net([1.0, 0.5])[0] ** 2, optim.SGD(net.parameters(), 0.1), notation=own)
    assert "s^(1)_1 = Θ^(1)_11·x_1 + Θ^(1)_12·x_2 + b_11" in sheet.text()
    assert "e^(l)_j = ∂J/∂s^(l)_j" in sheet.text()
    assert (sheet["Θ^(1)_12"].old, sheet["c"].old) == (0.5, 0.2)


@pytest.mark.parametrize("setting", [{"weight": 3}, {"bias": ""}, {"names": {"w_1": 2}}])
def test_a_wrong_setting_is_refused(setting):
    with pytest.raises(tg.ArgumentError, match="Notation"):
        tg.Notation(**setting)
