"""Networks as a lecturer writes them by hand."""

import numpy as np

import tinygrad_rl as tg
from tests.derivation.matrix.reader import assert_true_as_written, run_code
from tinygrad_rl import nn


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def test_maximum_with_zero_reads_as_an_activation_and_shares_a_tie():
    w = tg.Parameter([[1.0, -1.0, 0.0]], name="W")
    d = tg.explain(np.sum(np.maximum(tg.Tensor([[2.0]], name="X") @ w, 0) * [1.0, 2.0, 3.0]))
    assert "⊙ step(z)" in d.text()
    assert "≥" not in d.text()
    assert_true_as_written(d)
    assert d.value["W"].tolist() == run_code(d)["W"].tolist() == [[2, 0, 3]]


def test_picking_the_only_column_needs_no_scatter():
    w = tg.Parameter(normal(3, 1), name="w")
    d = tg.explain(np.sum((normal(4, 3) @ w)[:, 0] ** 2))
    assert "scatter" not in d.text()
    assert_true_as_written(d)
    reversed_rows = tg.explain(np.sum(w[::-1, 0] * [1.0, 2.0, 3.0]))
    assert reversed_rows.value["w"].tolist() == [[3], [2], [1]]


def test_the_sums_of_a_cell_are_named_after_its_gates():
    weights = {
        gate: tg.Parameter(normal(2, 2, seed=k), name=f"U_{gate}") for k, gate in enumerate("fg")
    }
    h = tg.Tensor(normal(3, 2), name="h_0")
    for t in (1, 2, 3, 4):
        f = tg.sigmoid(h @ weights["f"]).named(f"f_{t}")
        h = (f * np.tanh(h @ weights["g"]).named(f"g_{t}")).named(f"h_{t}")
    text = tg.explain(h.sum()).text()
    assert "f_t = σ(z^f_t)" in text
    assert "∂L/∂U_g = Σ_{t=1..4} h_{t−1}ᵀ δ^g_t" in text
    assert_true_as_written(tg.explain(h.sum(), fold=False))


def test_each_of_a_few_folded_layers_has_its_shape():
    text = tg.explain(nn.MLP([2, 5, 5, 3], rng=0)(normal(4, 2)).sum() ** 2).text()
    assert "(4×5, then 4×5, then 4×3) for l = 1, 2, 3" in text
    assert "w_1 (2×5)" in text
