"""Grids, heat maps, the user's level, stops, and the settings that choose among them."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_rl as tg
from examples import gallery
from examples.slides import attention, convolution, dqn, mlp
from tinygrad_rl import nn, rl
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.drawing.grids import grid_of
from tinygrad_rl.state.recording import recorded
from tinygrad_rl.typesetting.style import TEXT

all_views = pytest.mark.parametrize("view", ["ops", "matrix", "neurons"])


def box_of(drawing, symbol):
    (box,) = [x for x in drawing.view.picture.boxes if symbol in (row.symbol for row in x.lines)]
    return box


def headings(drawing):
    return [str(box.lines[0]) for box in drawing.view.picture.boxes if not box.lines[0].symbol]


def test_a_small_matrix_shows_every_number_in_its_row_and_column(seen):
    w = tg.Parameter([[-2.3, 1.5], [0.25, 4.0], [7.0, -0.2]], name="w")
    picture = seen(tg.draw((w * w).sum().named("y")))
    value, gradient = picture.grids(picture.find("∂y/∂w"))
    assert value == [["−2.3", "1.5"], ["0.25", "4"], ["7", "−0.2"]]
    assert gradient == [["−4.6", "3"], ["0.5", "8"], ["14", "−0.4"]]


def test_a_large_tensor_is_a_heat_map_with_its_range_and_shape(seen):
    w = tg.Parameter(np.zeros((10, 20)), name="w")
    picture = seen(tg.draw((3 * w[0, 1] - 2 * w[9, 19]).named("y")))
    name = picture.find("∂y/∂w")
    assert picture.says(name) == "w\nall 0\n∂y/∂w\n−2 … 3\nshape (10, 20)"
    cells = picture.fills(name, "gradient")
    assert [k for k, fill in enumerate(cells) if fill != cells[0]] == [1, 199]
    (red, _, blue), (other_red, _, other_blue) = (bytes.fromhex(cells[k][1:]) for k in (1, 199))
    assert red > blue and other_red < other_blue


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 10**6))
def test_no_outlier_or_nan_is_lost_in_a_heat_map(rows, columns, where):
    array = np.ones((rows, columns))
    array.flat[where % array.size] = -5
    assert grid_of(array, str).cells.min() == -5
    array.flat[where % array.size] = np.nan
    assert np.isnan(grid_of(array, str).cells).sum() == 1


def test_a_tensor_that_is_read_twice_has_two_arrows_with_a_share_each():
    x = tg.Parameter([1.0, 2.0], name="x")
    picture = tg.draw((x * x).named("u").sum()).view.picture
    assert [str(a.lines[0]) for a in picture.arrows if a.tail.kind == "leaf"] == ["g ⊙ x"] * 2


def test_the_matrix_view_of_a_network_has_the_textbooks_rules():
    drawing = tg.draw(mlp.loss, "matrix")
    assert headings(drawing) == [
        *["z₁ = y₀ w₁ + b₁", "y₁ = tanh(z₁)", "z₂ = y₁ w₂ + b₂", "cross_entropy"]
    ]
    rules = {a.tail: str(a.lines[0]) for a in drawing.view.picture.arrows if a.lines}
    assert [rules[box_of(drawing, name)] for name in ("z₂", "y₁", "z₁", "w₁")] == [
        *["(softmax(z₂) − onehot(t))/2", "g w₂ᵀ", "g ⊙ tanh′(z₁)", "y₀ᵀ g"]
    ]
    assert box_of(drawing, "t").lines[2].grid.texts.tolist() == [[["0", "2"]]]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("var", lambda x: x.var()),
        ("std", lambda x: np.std(x, axis=0)),
        ("einsum", lambda x: np.einsum("ij,kj->ik", x, x)),
        ("LayerNorm", nn.LayerNorm(2, dtype=np.float64)),
        ("cross_entropy", lambda x: nn.cross_entropy(x, [0, 1])),
        ("swish", tg.named_step(name="swish")(lambda x: x * tg.sigmoid(x))),
    ],
)
def test_a_call_is_one_named_box_until_it_is_opened(seen, name, call):
    closed = tg.draw(call(tg.Parameter([[1.0, 2.0], [3.0, 6.0]], name="x")))
    (box,) = [box for box in closed.view.picture.boxes if box.kind == "computed"]
    assert box.fold == name and name in seen(closed).says(box.id)
    opened = closed.opening(name)
    assert sum(name in box.within for box in opened.view.picture.boxes) > 1
    assert opened.closing(name).source == closed.source


class Block(nn.Module):
    def __init__(self, seed):
        self.inner = nn.Linear(2, 2, rng=seed)

    def forward(self, x):
        return x + np.tanh(self.inner(x))


def test_one_call_of_the_users_module_opens_by_its_number():
    output = nn.Sequential(Block(0), Block(1))([1.0, 2.0]).sum()
    assert headings(tg.draw(output)).count("Block") == 2
    assert headings(tg.draw(output, opened="Block#2")).count("Block") == 1
    assert headings(tg.draw(output, opened=["Block"])).count("Block") == 0
    assert headings(tg.draw(output, opened=True)).count("Linear") == 0
    with pytest.raises(tg.UnknownNameError, match=r"'Blok'.*'Block#1', 'Block#2'"):
        tg.draw(output, opened="Blok")


def test_a_module_that_only_wraps_the_network_shows_its_layers():
    class Wrapper(nn.Module):
        def __init__(self):
            self.body = nn.MLP([2, 2, 1], rng=0)

        def forward(self, x):
            return self.body(x)[0]

    assert "z₁ = y₀ w₁ + b₁" in headings(tg.draw(Wrapper()([1.0, 2.0]), "matrix"))


def test_a_fold_opens_by_its_name_into_more_boxes():
    closed = gallery.folded_chain()
    (name,) = [box.fold for box in closed.view.picture.boxes if box.kind == "fold"]
    opened = closed.opening(name)
    assert len(closed.view.picture.boxes) < len(opened.view.picture.boxes) < 60
    assert opened.closing(name).source == closed.source


@pytest.mark.parametrize(
    "subject", [convolution.loss, convolution.loss()], ids=["function", "tensor"]
)
def test_a_convolution_shows_its_kernel_on_its_image(seen, subject):
    picture = seen(tg.draw(subject))
    name = picture.find("Conv2d")
    assert picture.grids(name)[-3][:2] == [["1", "2", "0·1", "1·0"], ["0", "1", "3·2", "1·(−1)"]]
    assert "= 0 + 0 + 6 − 1 = 5" in picture.says(name)
    assert "reshape" not in picture.text


@pytest.mark.parametrize("settings", [{"stride": 2}, {"padding": 1}, {"dilation": 2}])
def test_the_products_under_a_kernel_add_up_to_the_output(seen, settings):
    layer = nn.Conv2d(1, 1, 2, **settings)
    layer.weight.assign([[[[1, 2], [3, -4]]]])
    layer.bias.assign([5])
    z = layer(np.random.default_rng(0).integers(9, size=(1, 4, 4)))
    picture = seen(tg.draw(z))
    cells = np.ravel(picture.grids(picture.find("Conv2d"))[-2])
    products = [eval(x.replace("·", "*").replace("−", "-")) for x in cells if "·" in x]
    assert len(products) == 4 and abs(sum(products) + 5) == np.abs(z.data).max()


def test_attention_on_three_tokens_is_a_few_boxes(seen):
    x = tg.Parameter(np.arange(12.0).reshape(3, 4) / 9, name="x")
    layer = tg.draw(nn.MultiheadAttention(4, 1, rng=0)(x, x, x)[0].sum())
    assert headings(layer)[0] == "MultiheadAttention" and len(headings(layer)) == 2
    assert seen(layer).width < 1400 and seen(tg.draw(attention.loss, "matrix")).width < 1400


@all_views
def test_a_function_shows_the_target_network_greyed_behind_the_stop(seen, view):
    drawing = tg.draw(dqn.loss, view)
    text = " ".join(seen(drawing).text.split())
    best = dqn.frozen(dqn.after).data.max(1)[0]
    assert "r + γ · max Q′" in text and f"1 + 0.9 · {best:.4g}" in text and "target.w" in text
    assert "∂L/∂target" not in text and drawing.source.count("arrowhead=tee") == 1
    assert box_of(drawing, "Q′₁₂" if view == "neurons" else "Q′").kind == "constant"


@all_views
def test_a_constant_behind_the_stop_can_be_highlighted(seen, view):
    loss = recorded(gallery.td_loss, "draw")
    (discount,) = [node for node in nodes_of(loss) if node.name == "γ"]
    assert "γ = 0.9" in seen(tg.draw(loss, view, highlight=discount)).text


def test_a_recorded_target_is_one_box_after_the_next_values():
    assert headings(tg.draw(dqn.loss, "matrix"))[:2] == ["Q′ = s′ target.w₁", "y = r + γ · max Q′"]


def test_a_td_target_shows_its_numbers_and_its_flag_without_a_function(seen):
    target = rl.q_target([1.0, -1.0], [[2.0, 5.0], [7.0, 3.0]], [False, True], discount=0.9)
    text = seen(tg.draw(rl.td_loss(tg.Parameter([0.0, 0.0]), target))).text
    assert "r + γ · max Q′\n1 + 0.9 · 5 = 5.5\nterminated, so r = −1" in text


@all_views
def test_the_true_gradient_stands_beside_the_semi_gradient(seen, view):
    w, x = tg.Parameter(2.0, name="w"), tg.Tensor(1.0, name="x")

    def loss():  # δ = 1 + 0.5·3w − w = 2, so −δ = −2 and δ·(1.5 − 1) = 1
        return rl.td_loss((w * x).named("V"), rl.td_target(1.0, 3 * w, False, 0.5)).named("L")

    text = seen(tg.draw(loss, view, true_gradient=True)).text
    assert "\n∂L/∂w = −2\ntrue ∂L/∂w = 1" in text
    with pytest.raises(tg.ArgumentError, match="the function"):
        tg.draw(loss(), view, true_gradient=True)


@all_views
def test_several_outputs_share_a_picture_and_the_first_has_the_gradients(seen, view):
    w = tg.Parameter(3.0, name="w")
    h = (w * 2).named("h")
    text = seen(tg.draw([(h * h).named("L"), (h + 5).named("other")], view)).text
    assert "L = 36" in text and "other = 11" in text and "∂L/∂h = 12" in text
    assert "∂L/∂other" not in text


@all_views
def test_digits_and_values_without_gradients(seen, q, view):
    assert "0.592552" not in seen(tg.draw(q, view)).text
    assert f"= {q.item():.6g}\n" in seen(tg.draw(q, view, digits=6)).text
    plain = seen(tg.draw(q, view, gradients=False)).text
    assert "0.5926" in plain and "∂" not in plain and "radient" not in plain


@all_views
def test_a_whole_tensor_is_highlighted_by_name_or_itself(view):
    drawing = tg.draw(mlp.loss(), view, highlight="w_2")
    assert drawing.source == tg.draw(mlp.loss(), view, highlight=mlp.net.layers[1].weight).source
    picture = drawing.view.picture
    marked = [
        str(x.lines[0]) for x in [*picture.boxes, *picture.arrows] if x.highlighted and x.lines
    ]
    assert any("w₂" in text for text in marked) and not any("w₁" in text for text in marked)
    if view == "matrix":
        assert picture.title[-1] == ["∂L/∂w₂", "=", "y₁ᵀ (∂L/∂z₂)"]


@all_views
def test_names_get_their_subscripts(view):
    svg = tg.draw((tg.Parameter(2.0, name="net_o1") * 3).named("E_total"), view).svg()
    assert "_" not in "".join(re.findall(r"<text[^>]*>([^<]*)", svg))
    assert re.search(r'dy="[\d.]+em"[^>]*>total<', svg)


def test_a_pytorch_tensor_gets_a_pointer_to_from_torch():
    torch = pytest.importorskip("torch")
    for given_ in (torch.ones(()), [torch.ones(())], torch.nn.Linear(1, 1), lambda: torch.ones(())):
        with pytest.raises(tg.ArgumentError, match=r"nn\.from_torch"):
            tg.draw(given_)


@pytest.mark.parametrize("make", [gallery.reference_neurons, gallery.wide, gallery.slide("mlp")])
def test_a_picture_fits_the_cell_of_a_notebook_on_a_laptop(make):
    size = re.match(r'<svg width="(\d+)" height="(\d+)"', make()._repr_svg_())
    assert int(size[1]) <= 880 and int(size[2]) <= 520


class Dueling(nn.Module):
    """Q = V + A - max A, which is not what it computes."""

    def __init__(self, seed):
        self.body, self.value, self.advantage = (nn.Linear(3, n, rng=seed) for n in (3, 1, 2))

    def forward(self, state):
        hidden = np.tanh(self.body(state))
        advantage = self.advantage(hidden)
        return self.value(hidden) + advantage - advantage.mean()


def test_beside_its_target_network_the_learning_one_is_open_and_no_docstring_is_shown():
    online, target = Dueling(0).named("online"), Dueling(1).named("target")

    def loss():
        y = rl.q_target(1.0, target([0.0, 1.0, 2.0]), False)
        return rl.td_loss(online([1.0, 0.0, 1.0])[0], y)

    picture = tg.draw(loss, "matrix")
    assert headings(picture).count("Dueling") == 1
    assert "max A" not in picture.source
    assert "3 matmul" in picture.source


def test_a_name_given_inside_a_call_opens_it_in_pictures_as_in_derivations():
    gate = tg.named_step(name="gate")(lambda x: tg.sigmoid(x).named("keep") * x + 1)
    loss = gate(tg.Parameter([1.0, 2.0], name="x")).sum()
    assert "keep = σ(x)" in tg.explain(loss).text()
    assert "keep = σ(x)" in headings(tg.draw(loss, "matrix"))


def test_a_target_says_what_its_next_value_is_and_shared_weights_stand_left_of_both_readers():
    net = nn.MLP([2, 2], rng=0)

    def loss():
        target = rl.sarsa_target(1.0, net([0.0, 1.0]), 1, False)
        return rl.td_loss(net([1.0, 0.5])[0], target)

    picture = tg.draw(loss, "matrix").view.picture
    assert any(str(line).startswith("Q′ = ") for box in picture.boxes for line in box.lines)
    shared = [arrow for arrow in picture.arrows if arrow.tail.kind == "leaf"]
    assert len(shared) == 4
    assert not any(arrow.side for arrow in shared)


def test_the_page_of_neurons_offers_no_input_that_cannot_be_derived():
    x, w = tg.Tensor([1.0, 2.0], name="x"), tg.Parameter([0.5, -1.0], name="w")
    assert "<svg" in tg.draw(np.tanh(x @ w) + (x * x).sum(), "neurons").html()


@pytest.mark.parametrize("view", ["ops", "matrix", "neurons"])
def test_a_td_target_is_written_in_the_letters_of_the_notation(view):
    target = rl.q_target(1.0, [0.8, 0.1], False, discount=0.9)
    loss = rl.td_loss(nn.MLP([2, 1], rng=0)([1.0, 0.5])[0], target)
    assert "R + γ · max Q′" in tg.draw(loss, view, notation="sutton-barto").source


def test_the_matrix_view_letters_unnamed_tensors_as_the_matrix_form_does():
    rng = np.random.default_rng(0)
    first, second = (tg.Parameter(rng.normal(size=(2, 2))) for _ in range(2))
    loss = np.mean((np.tanh(rng.normal(size=(2, 2)) @ first) @ second - np.eye(2)) ** 2)
    steps, symbols = tg.draw(loss, "matrix").view.steps, tg.explain(loss).symbols
    shown = {TEXT(steps.symbol(node)): node.data for node in steps.shown}
    assert shown.keys() == {"x", "w_1", "z", "h", "w_2", "t", "L"}
    assert all(np.allclose(value, symbols[name]) for name, value in shown.items())
