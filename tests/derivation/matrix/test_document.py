"""What a derivation in matrix form says, and what it refuses."""

import shutil
import subprocess

import numpy as np
import pytest
import scipy.special

import tinygrad_rl as tg
from tests.derivation.matrix.reader import assert_true_as_written, close, run_code
from tinygrad_rl import nn, rl
from tinygrad_rl.checking.graph_function import ReplayedFunction
from tinygrad_rl.derivation.matrix import presentation


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def weight(name, *shape, seed=1):
    return tg.Parameter(normal(*shape, seed=seed), name=name)


def formulas(derivation):
    rows = derivation.text(width=999).splitlines()
    return [row.strip().partition(" " * 8)[0] for row in rows if row.startswith("  ")]


def classifier(sizes, batch=32):
    net = nn.MLP(sizes, "tanh", rng=0)
    return net, nn.cross_entropy(net(normal(batch, sizes[0])), np.arange(batch) % sizes[-1])


def test_a_classifier_reads_as_in_a_textbook():
    assert formulas(tg.explain(classifier([4, 8, 3])[1]))[-6:] == [
        "δ_2 = ∂L/∂z_2 = (p − onehot(t))/32",
        "∂L/∂b_2 = sum(δ_2, axis=0)",
        "∂L/∂w_2 = y_1ᵀ δ_2",
        "δ_1 = ∂L/∂z_1 = (δ_2 w_2ᵀ) ⊙ tanh'(z_1)",
        "∂L/∂b_1 = sum(δ_1, axis=0)",
        "∂L/∂w_1 = y_0ᵀ δ_1",
    ]


def test_a_matrix_is_found_by_its_name_or_as_a_tensor():
    x, w = normal(5, 3), weight("W", 3, 2)
    loss = np.sum((x @ w) ** 2) / 2
    expected = x.T @ x @ w.data
    assert close(tg.explain(loss, "W").value, expected)
    assert close(tg.explain(loss, w).value, expected)
    assert close(tg.explain(loss).value["W"], expected)
    assert list(tg.explain(loss, ["W"]).value) == ["W"]
    assert w.grad is None


def test_an_intermediate_tensor_an_input_and_an_unused_weight_can_be_derived():
    x, w, unused = tg.Tensor(normal(2, 3), name="x"), weight("W", 3, 2), weight("U", 2)
    z = (x @ w).named("z")
    loss = np.sin(z).sum()
    d = tg.explain(loss, ["z", "x", unused])
    assert close(d.value["z"], np.cos(z.data))
    assert close(d.value["x"], np.cos(z.data) @ w.data.T)
    assert not d.value["U"].any()
    assert d.backprop.agrees and d.finite_differences.agrees
    assert close(run_code(d)["x"], d.value["x"])


def test_a_derivation_is_of_the_weights_that_the_forward_pass_used():
    conv = nn.Conv2d(1, 1, 2, rng=0)
    loss = np.sum(conv(normal(1, 3, 3)) ** 2)
    loss.backward()
    conv.weight.assign(np.ones((1, 1, 2, 2)))
    d = tg.explain(loss, "w_1")
    assert close(d.value, conv.weight.grad)
    assert "Σ_uv δ_1[o, u, v]·x[c, u + i, v + j]" in d.text()


def test_a_hundred_layers_take_no_more_lines_than_four():
    short, long = (tg.explain(classifier([4] * n, batch=4)[1]) for n in (5, 101))
    assert len(long.text().splitlines()) <= len(short.text().splitlines()) + 1 <= 25
    assert "δ_l = ∂L/∂z_l = (δ_{l+1} w_{l+1}ᵀ) ⊙ tanh'(z_l)" in formulas(long)
    assert assert_true_as_written(long) > 500


def test_folding_can_be_switched_off():
    assert "∂L/∂w_3 = y_2ᵀ δ_3" in formulas(tg.explain(classifier([4] * 6)[1], fold=False))


def test_a_shared_weight_is_a_sum_over_its_uses():
    u, h, loss = weight("U", 2, 2), tg.Tensor(normal(3, 2), name="h_0"), 0
    for t in range(1, 41):
        h = np.tanh(h @ u).named(f"h_{t}")
        loss = loss + h.sum()
    d = tg.explain(loss)
    assert formulas(d)[-1] == "∂L/∂U = Σ_{t=1..40} h_{t−1}ᵀ δ_t"
    assert r"\sum_{t=1}^{40}" in d.latex()
    assert_true_as_written(d)


class Block(nn.Module):
    def __init__(self):
        self.inner, self.outer = nn.Linear(2, 2, rng=0), nn.Linear(2, 2, rng=1)

    def forward(self, x):
        return x + self.outer(np.tanh(self.inner(x)))


def test_repeated_blocks_are_one_recursion_under_their_own_name():
    net = nn.Sequential(*[Block() for _ in range(8)])
    d = tg.explain(np.sum(net(tg.Tensor(normal(3, 2), name="x")) ** 2))
    assert "Block" in d.text() and len(formulas(d)) < 20
    assert len(d.value) == 32
    assert_true_as_written(d)


def test_nielsens_notation_writes_weights_the_other_way_round_but_not_in_the_value():
    net = nn.MLP([3, 4, 2], "sigmoid", rng=0)
    loss = nn.half_sse_loss(net(normal(3)), normal(2))
    d = tg.explain(loss, notation="nielsen")
    assert "z^2 = w^2 a^1 + b^2" in formulas(d)
    assert "δ^2 = ∂C/∂z^2 = ((w^3)ᵀ δ^3) ⊙ σ'(z^2)" in formulas(d)
    assert close(d.value["w_1"], tg.explain(loss, "w_1").value)


def test_a_step_has_its_name_and_formula_until_it_is_opened():
    x, conv = weight("x", 1, 3, 3), nn.Conv2d(1, 2, 2, rng=0)
    loss = np.sum(np.sin(conv(x)))
    closed, opened = tg.explain(loss), tg.explain(loss, opened="Conv2d")
    assert "Σ_cij x[c, u + i, v + j]·w_1[o, c, i, j] + b_1[o]" in closed.text()
    assert "Conv2d" in closed.text() and "reshape" not in closed.text()
    assert "reshape" in opened.text()
    for d in (closed, opened):
        assert_true_as_written(d)
    with pytest.raises(tg.UnknownNameError, match="Conv2d"):
        tg.explain(loss, opened="Conv3d")


def test_a_stated_formula_is_used_if_it_is_true_and_refused_if_not():
    def by_hand(x):
        return 1 / (1 + np.exp(-x)) * x

    x = weight("x", 3)
    swish = tg.named_step(name="swish", formula="{0} * sigmoid({0})")(by_hand)
    d = tg.explain(np.sum(swish(x) ** 2))
    assert "v = x ⊙ σ(x)" in formulas(d) and "swish" in d.text()
    assert d.backprop.agrees
    for formula, words in [("{0} * tanh({0})", "does not give"), ("{0} +", "cannot be evaluated")]:
        with pytest.raises(tg.ArgumentError, match=words):
            tg.explain(tg.named_step(formula=formula)(by_hand)(x).sum())


def test_a_users_primitive_is_derived_from_its_own_rule_and_a_wrong_one_gets_no_tick():
    x = weight("x", 3)
    cube = tg.primitive("cube", lambda x: x**3, lambda g, y, x: 3 * g * x**2)
    d = tg.explain(np.sin(cube(x)).sum())
    assert formulas(d)[-1] == "∂L/∂x = 3·cos(cube(x)) ⊙ x²"
    assert "cube(x) = x^3" in d.text()
    assert close(run_code(d, x=np.ones(3))["x"], np.full(3, 3 * np.cos(1)))
    wrong = tg.primitive("cube", lambda x: x**3, lambda g, y, x: 3.001 * g * x**2)
    assert "finite differences ✗" in tg.explain(wrong(x).sum()).text()


def test_a_primitive_that_is_not_numpy_is_derived_and_is_named_by_code():
    x = weight("x", 3)
    bessel = tg.primitive(
        "bessel",
        lambda x: scipy.special.j0(np.asarray(x)),
        lambda g, y, x: -g * scipy.special.j1(np.asarray(x)),
    )
    d = tg.explain(bessel(x).sum(), x)
    assert close(d.value, -scipy.special.j1(x.data))
    assert d.backprop.agrees and d.finite_differences.agrees
    with pytest.raises(tg.UnsupportedError, match="bessel"):
        d.code()


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x > 0, x, x / 10) ** 2,
        lambda x: np.where(abs(x - 0.1) < 0.5, x * x, abs(x)),
        lambda x: x * x * (x < 0).astype(float),
        lambda x: np.where(~(x > 0), x * x, 0),
        lambda x: x.max() * x,
        lambda x: x[x.argmin()] * x,
        lambda x: np.sort(x.reshape(4, 2), axis=0)[0] ** 2,
        lambda x: (y := x.reshape(2, 4))[np.arange(2), y.argmax(1)] ** 2,
        lambda x: np.sqrt(tg.relu(x + 1.4)),
        lambda x: np.where(x > -1.4, np.log(x + 1.4), 0),
    ],
)
def test_code_computes_its_masks_and_indices(f):
    d = tg.explain(lambda: f(weight("x", 8)).sum())
    assert list(d.inputs) == ["x"]
    fresh = tg.Parameter(3 * normal(8, seed=5))
    with np.errstate(all="ignore"):
        f(fresh).sum().backward()
    assert close(run_code(d, x=fresh.data)["x"], fresh.grad)


def test_what_does_not_reach_the_result_gets_exactly_zero():
    x = tg.Parameter([4.0, -1.0], name="x")
    d = tg.explain(np.sqrt(tg.relu(x)).sum(), x)
    assert d.value.tolist() == [0.25, 0]
    assert d.backprop.agrees
    assert_true_as_written(d)


def test_any_name_stays_text_and_gets_an_identifier_of_its_own():
    names = [
        "np",
        "lambda",
        "a b",
        "a-b",
        "2",
        '"""\nimport os',
        "<b>&",
        "\\input{x}$",
        "权重",
        "dnp",
    ]
    weights = [weight(name, 2, seed=k) for k, name in enumerate(names)]
    d = tg.explain(sum((np.sin(w) * w).named("z").sum() for w in weights).named('"; %'))
    gradients = run_code(d)
    for name, w in zip(names, weights, strict=True):
        assert close(gradients[name], np.sin(w.data) + w.data * np.cos(w.data))
    assert "<b>" not in d.html() and r"\input" not in d.latex()
    assert d.text(ascii=True).isascii()


def test_the_gradient_stops_at_a_td_target_unless_the_true_one_is_asked_for():
    w, s, after = weight("w", 2, 2), normal(3, 2), normal(3, 2, seed=3)

    def loss(semi_gradient=True):
        target = rl.q_target(np.ones(3), after @ w, [0, 1, 0], 0.9, semi_gradient=semi_gradient)
        return rl.td_loss((s @ w)[:, 0], target)

    d = tg.explain(loss, w, true_gradient=True)
    assert "the gradient stops here" in d.text() and "✓ (target held fixed)" in d.text()
    assert "r_1 + γ·max Q′_1" in tg.explain(loss(), w).text()
    for semi_gradient, value in [(True, d.value), (False, d.true_gradient.value)]:
        w.grad = None
        loss(semi_gradient).backward()
        assert close(value, w.grad)


def test_bad_input_says_what_to_do(monkeypatch):
    net, loss = classifier([2, 2])
    for call, error, words in [
        (lambda: tg.explain(net(np.ones((3, 2)))), tg.ShapeError, "one number"),
        (lambda: tg.explain(loss, ["w_9"]), tg.UnknownNameError, "w_1, b_1"),
        (lambda: tg.explain(loss, [3]), tg.ArgumentError, "names or Tensors"),
        (lambda: tg.explain(loss, tg.Tensor([1.0, 2.0])), tg.NoGraphError, "requires_grad"),
        (lambda: tg.explain(tg.Tensor(1.0)), tg.NoGraphError, "no graph"),
    ]:
        with pytest.raises(error, match=words):
            call()
    monkeypatch.setattr(presentation, "MOST_NODES", 5)
    with pytest.raises(tg.LimitError, match="at most 5 nodes"):
        tg.explain(loss)


def test_a_loop_over_elements_is_a_sum():
    w = weight("w", 60)
    d = tg.explain(sum(w[k] * w[k] for k in range(60)))
    assert len(d.text().splitlines()) < 15
    assert_true_as_written(d)


def test_a_long_graph_with_no_pattern_is_cut_short():
    rng, y = np.random.default_rng(0), weight("x", 2)
    for k in range(300):
        y = np.sin(y * rng.random() + 1).named(f"y_{k}")
    text = tg.explain(y.sum()).text()
    assert "more steps" in text and len(text.splitlines()) < 200


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(tmp_path):
    layers = [nn.Conv2d(1, 2, 2, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.LayerNorm(2)]
    net = nn.Sequential(*layers, Block(), Block(), Block())
    d = tg.explain(nn.cross_entropy(net(normal(2, 1, 4, 4)), [0, 1]))
    (tmp_path / "d.tex").write_text(d.latex(document=True))
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "d.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-800:]


def test_a_deep_network_full_of_kinks_is_judged_with_few_replays(monkeypatch):
    calls, forward = [], ReplayedFunction.forward
    monkeypatch.setattr(ReplayedFunction, "forward", lambda *a: calls.append(0) or forward(*a))
    output = nn.MLP([5, *[12] * 100, 1], "relu", rng=0)(np.ones(5))[0]  # its last sums are 1e-20
    check = tg.explain(output).finite_differences
    assert check.agrees and check.value >= 5 * 12 + 99 * 144 + 12  # every weight, at least
    assert len(calls) < 500


def small_classifier():
    net = nn.MLP([2, 2, 3], "tanh", rng=3, dtype=np.float64)
    return tg.explain(nn.cross_entropy(net([[1.0, 0.0], [0.0, 1.0]]), [1, 0]))


def test_the_code_takes_lists_and_integers_and_refuses_other_shapes_and_labels():
    d = small_classifier()
    assert close(run_code(d, y_0=[[1, 0], [0, 1]], t=[1, 0])["w_1"], d.value["w_1"])
    with pytest.raises(ValueError, match=r"y_0 of shape \(2, 2\), and got shape \(8, 2\)"):
        run_code(d, y_0=np.ones((8, 2)), t=np.zeros(8, int))
    with pytest.raises(IndexError):
        run_code(d, t=[3, 0])


def test_the_key_has_the_numbers_of_each_gradient_and_latex_sets_them_as_matrices():
    d = small_classifier()
    first, second = (", ".join(f"{x:.4g}" for x in row) for row in d.value["w_1"])
    assert f"∂L/∂w_1 = y_0ᵀ δ_1 = (({first}), ({second}))" in d.in_numbers().text()
    assert r"\begin{bmatrix}1 & 0 \\ 0 & 1\end{bmatrix}" in d.in_numbers().latex()


def test_two_layers_are_not_folded_around_the_activation_between_them():
    q, target = (nn.MLP([2, 3, 2], "relu", rng=k) for k in (1, 2))
    d = tg.explain(lambda: rl.td_loss(q([1, 0.5])[1], rl.q_target(1.0, target([0, 1.0]), False)))
    lefts = [line.split()[0] for line in d.text().split("\n\n")[1].splitlines()[1:4]]
    assert lefts == ["z_1", "y_1", "z_2"]


def test_an_earlier_comparison_of_the_weights_casts_no_doubt_on_a_later_loss():
    q, s = nn.MLP([2, 3, 2], rng=1), tg.Tensor([[1, 0.0], [0.5, 1]], name="s")

    def plain():
        return q(s)[np.arange(2), np.array([0, 1])].sum()

    tg.explain(lambda: q(s)[np.arange(2), q(s).argmax(1)].sum())
    assert "outside the graph" not in tg.explain(plain()).text()
    assert "outside the graph" not in tg.explain(plain).text()
    assert "keeps it" not in " ".join(tg.explain(plain).code().split())


def test_a_convolution_keeps_its_form_and_no_tensor_has_the_letter_of_an_index():
    net = nn.Sequential(nn.Conv2d(1, 1, 2, rng=0), nn.ReLU(), nn.MaxPool2d(2))
    image = np.random.default_rng(0).normal(size=(1, 5, 5))
    d = tg.explain(lambda: np.sum(net(image) ** 2))
    assert "y_0" in d.symbols and not d.symbols.keys() & set("ocuvij")
    assert "∂L/∂b_1 = sum(δ_1, axis=(1, 2))" in d.text()
    assert "Σ_cij y_0[c, u + i, v + j]" in d.true_gradient.text()
    assert_true_as_written(d)
