import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_rl as tg
from examples import gallery
from tinygrad_rl import nn

NUMBER = r"(−?[\d.]+(?:e−?\d+)?)"


def numbers(pattern, text):
    return [float(found.replace("−", "-")) for found in re.findall(pattern + NUMBER, text)]


def test_the_reference_network_shows_the_lectures_figures(seen, q):
    picture = seen(tg.draw(q, view="neurons", highlight="w_111"))
    title = " ".join(picture.says("title").split())
    assert title == (
        "∂Q/∂w₁₁₁ = σ′(z₂₁) · w₂₁₁ · σ′(z₁₁) · y₀₁ = 0.2414 · 0.7 · 0.2253 · 1 = 0.03808"
    )
    assert picture.says(picture.find("b₁₁ =")).splitlines() == [
        *["b₁₁ = 0.1", "z₁₁ = 0.65", "y₁₁ = 0.657", "σ′(z₁₁) = 0.2253", "∂Q/∂z₁₁ = 0.03808"]
    ]
    assert "Q = y₂₁ = 0.5926" in picture.text
    assert picture.says(picture.find("w₂₁₁ =")) == "w₂₁₁ = 0.7\n∂Q/∂w₂₁₁ = 0.1586"


def test_each_label_lies_on_the_arrow_of_its_weight(seen, q):
    picture = seen(tg.draw(q, view="neurons"))
    boxes = picture.boxes()
    ends = {"w₁₁₂": ("y₀₁", "y₁₂"), "w₁₂₁": ("y₀₂", "y₁₁"), "w₂₂₁": ("y₁₂", "y₂₁")}
    for weight, cards in ends.items():
        label = picture.find(f"{weight} =")
        start, *_, end = picture.points(label.removesuffix("_label"))
        for point, card in zip((start, end), cards, strict=True):
            low, high = boxes[picture.find(f"{card} =")]
            assert (low - 12 <= point).all() and (point <= high + 12).all()
        x, y = np.mean(boxes[label], axis=0)
        assert np.interp(x, [start[0], end[0]], [start[1], end[1]]) == pytest.approx(y, abs=1)


@given(st.integers(10, 70), st.integers(0, 99), st.integers(1, 5))
def test_shown_terms_and_the_fold_add_up_to_the_sum(seen, width, seed, kept):
    net = nn.MLP([2, width, 1], "tanh", dtype=np.float64, rng=seed)
    net.layers[1].bias.assign([0.25])
    output = net([0.7, -0.3])[0].named("Q")
    picture = seen(tg.draw(output, "neurons", max_neurons=kept))
    ys, weights = (numbers(rf"\n{symbol}[₀-₉,]+ = ", picture.text) for symbol in ("y₁", "w₂"))
    (others,) = numbers(f"{width - kept} others, sum = ", picture.text)
    assert len(ys) == len(weights) == kept
    assert np.dot(ys, weights) + others + 0.25 == pytest.approx(output.item(), abs=2e-3)


def test_the_paths_in_the_title_add_up_to_the_gradient(seen):
    net = nn.MLP([4, 64, 64, 2], "tanh", rng=0)
    output = net([0.2, -1.0, 0.6, 1.4])[1]
    picture = seen(tg.draw(output, "neurons", highlight="w_1_2_40"))
    output.backward()
    parts = numbers(r"\((?:sum )?= ", picture.says("title"))
    total = numbers("", picture.says("title"))[-1]
    assert "61 other paths" in picture.says("title")
    assert len(parts) == 4
    assert [sum(parts), total] == pytest.approx([net.layers[0].weight.grad[1, 39]] * 2, rel=5e-3)
    assert "y₁,₄₀ =" in picture.text and "∂z₃₂/∂w₁,₂,₄₀ =" in picture.text


def test_a_wide_layer_keeps_the_neurons_that_matter(seen):
    net = nn.MLP([1, 30, 1], "tanh", rng=0)
    net.layers[0].weight.assign(np.ones((1, 30)))
    net.layers[1].weight.assign(np.where(np.isin(np.arange(30), [4, 16, 28]), -5, 0.1)[:, None])
    text = seen(tg.draw(net([1.0])[0], "neurons")).text
    assert re.findall(r"\n(y₁[₀-₉,]+) =", text) == ["y₁₅", "y₁,₁₇", "y₁,₂₉"]


def test_a_batch_shows_one_example_and_the_whole_batchs_gradient(seen):
    net = nn.Linear(1, 1, rng=0)
    loss = net([[2.0], [3.0], [7.0]]).sum().named("L")
    text = seen(tg.draw(loss, "neurons", example=1)).text
    assert "y₀₁⁽²⁾ = 3" in text and "∂L/∂w₁₁₁ = 12" in text and "example 2 of 3" in text
    assert "y₀₁⁽³⁾ = 7" in seen(tg.draw(loss, "neurons", highlight="w_111")).text


def test_a_deep_network_folds_its_middle_but_not_the_highlighted_weight(seen):
    output = nn.MLP([2] * 31, "tanh", rng=0)([1.0, 0.5])[0]
    text = seen(tg.draw(output, "neurons", highlight="w_15_1_2")).text
    shown = len(re.findall(r"(?m)^layer \d+", text))
    assert shown + sum(map(int, re.findall(r"(\d+) more layers", text))) == 30
    assert "w₁₅,₁,₂ =" in text and shown < 7


def test_hand_wired_neurons_put_their_weights_on_arrows(seen):
    picture = seen(gallery.hand_wired())
    assert picture.says(picture.find("w₆ =")) == "w₆ = 0.3\n∂y/∂w₆ = 1"
    assert sum(name.endswith("_label") for name in picture.groups) == 6
    assert "a₁ = 0.55\nh₁ = 0.5005" in picture.text


def test_unnamed_scalar_operations_gather_into_neurons(seen):
    xs = [tg.Tensor(0.5), tg.Tensor(-1.0)]
    for width in (3, 1):
        xs = [np.tanh(sum(tg.Parameter(0.3) * x for x in xs)) for _ in range(width)]
    picture = seen(tg.draw(xs[0], "neurons"))
    labels = sum(name.endswith("_label") for name in picture.groups)
    assert (len(picture.boxes()) - labels, labels) == (2 + 3 + 1, 2 * 3 + 3)


def test_a_td_target_is_shown_as_stopped(seen):
    drawing = gallery.td_neurons()
    assert "gradient stopped: TD target" in seen(drawing).text.replace("\n", " ")
    assert drawing.source.count("arrowhead=tee") == 1


def test_a_wide_picture_of_a_batch_needs_little_shrinking_on_a_slide():
    rng = np.random.default_rng(1)
    net = nn.MLP([300, 200, 200, 10], rng=1)
    loss = nn.cross_entropy(net(rng.random((16, 300))), rng.integers(10, size=16)).named("L")
    svg = tg.draw(loss, view="neurons").svg()
    width, height = map(float, re.search(r'viewBox="\S+ \S+ (\S+) (\S+)"', svg).groups())
    smallest = min(map(float, re.findall(r'font-size="([\d.]+)"', svg)))
    assert smallest * min(960 / width, 540 / height) >= 8


def test_a_weight_used_at_three_time_steps_shows_each_share_and_the_total_once(seen):
    w, h = tg.Parameter(2.0, name="w"), tg.Tensor(1.0, name="h_0")
    for t in (1, 2, 3):
        h = (w * h + 1).named(f"h_{t}")  # 3, 7, 15, and ∂h_3/∂h_t is 4, 2, 1
    text = seen(tg.draw(h, "neurons")).text
    assert numbers("share = ", text) == [4 * 1, 2 * 3, 1 * 7]
    assert text.count("/∂w") == 1 and "∂h₃/∂w = 4 + 6 + 7 = 17" in text


def test_every_weight_of_a_batch_has_its_arrow_on_a_path_to_the_loss():
    inputs = np.random.default_rng(0).normal(size=(8, 2))
    view = tg.draw(np.mean(nn.MLP([2, 2, 1], "tanh", rng=0)(inputs) ** 2), "neurons").view
    for part, weight in view.weights():
        on_path = view.parts_on(view.derive(weight).paths[:1])
        assert part in on_path and view.picture.boxes[-1] in on_path


@pytest.mark.parametrize(
    "subject", [gallery.td_loss, gallery.td_loss()], ids=["function", "tensor"]
)
def test_picking_a_stopped_target_says_that_the_gradient_stops(subject):
    view = tg.draw(subject, "neurons").view
    (target,) = [element for _, element in view.weights() if element.name == "d"]
    derivation = view.derive(target)
    assert "stops" in str(derivation) and view.parts_on(derivation.paths) == []


def test_no_slope_label_covers_another_arrow(seen):
    net = nn.Sequential(nn.Linear(2, 3, rng=0), nn.LayerNorm(3), nn.Linear(3, 1, rng=0))
    picture = seen(tg.draw(net([1.0, 2.0])[0], "neurons"))
    slopes = {n: box for n, box in picture.boxes().items() if picture.says(n).startswith("slope")}
    assert len(slopes) >= 6
    for arrow in filter(re.compile(r"e\d+").fullmatch, picture.groups):
        line = np.linspace(*picture.points(arrow)[[0, -1]], 200)
        for name, (low, high) in slopes.items():
            assert name == f"{arrow}_label" or not ((low < line) & (line < high)).all(1).any()
