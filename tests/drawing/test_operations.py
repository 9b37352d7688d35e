import re

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, rl


def test_a_scalar_shows_its_value_and_gradient_and_an_arrow_its_slope(seen):
    x = tg.Tensor(3.0, requires_grad=True, name="x")
    u = (x * x).named("u")
    picture = seen(tg.draw((u * u + u).named("y")))
    assert picture.says(picture.find("∂y/∂x")) == "x = 3\n∂y/∂x = 114"
    assert picture.says(picture.find("∂y/∂u")) == "x × x\nu = 9\n∂y/∂u = 19"
    slopes = sorted(picture.says(name) for name in picture.groups if name[0] == "e")
    assert slopes == ["× 1", "× 1", "× 3", "× 3", "× 9", "× 9"]


@pytest.mark.parametrize("reason", ["detach", "TD target"])
def test_a_stopped_gradient_is_shown(seen, reason):
    w = tg.Parameter(2.0, name="w")
    target = w.detach() if reason == "detach" else rl.td_target(0.0, w, False, discount=1.0)
    drawing = tg.draw(w * target)
    assert f"gradient stopped: {reason}" in seen(drawing).text
    assert drawing.source.count("arrowhead=tee") == 1


def test_sign_and_size_survive_greyscale(seen):
    a, b, c = (tg.Parameter(1.0, name=name) for name in "abc")
    picture = seen(tg.draw(5 * a + 0.05 * b - 5 * c))
    large, small, negative = (picture.outline(picture.find(f"∂f/∂{name} ")) for name in "abc")

    def lightness(outline):
        return np.dot(list(bytes.fromhex(outline.get("fill")[1:])), [0.3, 0.59, 0.11])

    assert max(lightness(large), lightness(negative)) < lightness(small) - 15
    assert [x.get("stroke-dasharray") is not None for x in (large, negative)] == [False, True]


def test_the_highlight_follows_the_path_and_leaves_the_rest(seen, q):
    picture = seen(tg.draw(q, highlight="w_211"))
    assert "σ′(z₂₁) · y₁₁" in picture.text and "0.1586" in picture.text
    bold = {n for n in picture.boxes() if picture.outline(n).get("stroke-width") == "2.6"}
    assert bold == {picture.find(f"∂Q/∂{name}") for name in ("w₂", "v₂", "z₂", "y₂", "Q")}


def test_a_long_chain_folds_by_repetition_and_says_so(seen):
    y = x = tg.Tensor(1.0, requires_grad=True, name="x")
    for _ in range(5000):
        y = y + x
    picture = seen(tg.draw(y))
    assert "∂f/∂x = 5001" in picture.text and "repeated 4,998 times" in picture.text
    assert "Of 5,001 nodes, the double frames fold 4,998 by repetition" in picture.text


def test_a_network_folds_by_layer_and_keeps_the_highlighted_weight(seen):
    net = nn.MLP([3, 4, 5, 6, 7, 8, 9, 1], "tanh", rng=0).named("critic")
    picture = seen(tg.draw(net([1, 2, 3])[0], highlight="w_311"))
    assert all(f"critic, layer {layer}\nmatmul, add" in picture.text for layer in range(1, 8))
    assert len(picture.says(picture.find("/∂w₃")).split()) == 2 * (1 + 5 * 6)


def test_in_a_wrapped_picture_each_arrow_still_joins_its_boxes(seen):
    net = nn.MLP([2, 2, 2, 1], "tanh", rng=0)
    drawing = tg.draw(net([1, 2])[0])
    picture = seen(drawing)
    boxes = picture.boxes()
    assert picture.width < 1600 and "nop2" in drawing.source
    arrows = re.findall(r"(n\d+) -> (n\d+) .*?\bid=(e\d+)", drawing.source)
    assert len(arrows) >= len(boxes) - 1
    for tail, head, arrow in arrows:
        start, *_, end = picture.points(arrow)
        for point, box in ((start, tail), (end, head)):
            low, high = boxes[box]
            assert (low - 14 <= point).all() and (point <= high + 14).all()


def test_each_path_is_highlighted_alone():
    x = tg.Tensor(3.0, requires_grad=True, name="x")
    view = tg.draw((x * x + x).named("y"), highlight=x).view
    labels = [
        sorted(str(part.lines[0]) for part in view.parts_on([path]) if part.id[0] == "e")
        for path in view.derivation.paths
    ]
    assert [path.value for path in view.derivation.paths] == [6, 1]
    assert labels == [["× 1", "× 3", "× 3"], ["× 1"]]


def test_a_variance_is_shown_as_the_variance(seen):
    picture = seen(tg.draw(tg.Parameter([1.0, 2.0, 3.0, 6.0], name="x").var().named("s")))
    assert picture.says(picture.find("s = 3.5")).startswith("var\nmean((x − mean(x))²)\n")
