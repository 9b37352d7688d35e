"""Derivations, sheets and pictures without their answers, and the steps of a picture as slides."""

import re

import numpy as np
import pypdf
import pytest

import tinygrad_rl as tg
from tinygrad_rl.drawing.builds import sources_of_steps
from tinygrad_rl.drawing.output.render import render


def td_problem(shift, width=2):
    """The shift changes every answer, and no given as it is printed: those show four digits.

    Each hidden sum is the difference of two large numbers, whose fifth digits decide its sign.
    """
    net = tg.nn.MLP([2, width, 2], "relu", dtype=np.float64)
    first, second = net.layers
    signs = np.resize([1, -2, 3], width) * shift
    first.weight.assign([1e6 + signs, np.full(width, -1e6 - 0.25)])
    first.bias.assign(np.full(width, 0.5))
    second.weight.assign(np.resize([0.7, -0.6, 0.3, 0.9], (width, 2)))

    def loss():
        target = tg.rl.q_target(1.0, net([3.0, 3.0]), False, discount=0.9)
        return tg.rl.td_loss(net([1.0, 1.0])[0], target)

    return net, loss


def texts(worked):
    return worked.text(), worked.text(ascii=True), worked.latex(), worked.html()


@pytest.mark.parametrize(
    "work",
    [
        lambda net, loss: tg.explain(loss, "w_111", true_gradient=True),
        lambda net, loss: tg.explain(loss, "y′_01"),
        lambda net, loss: tg.explain(loss, true_gradient=True),
        lambda net, loss: tg.explain(loss, "w_2", notation="nielsen"),
        lambda net, loss: tg.explain_step(loss, tg.optim.SGD(net.parameters(), 0.5, 0.9)),
        lambda net, loss: tg.explain_step(loss, tg.optim.Adam(net.parameters()), weights=3),
    ],
)
def test_problems_that_differ_only_in_their_answers_give_the_same_exercise(work):
    one, other = (work(*td_problem(shift)) for shift in (1.3, -2.7))
    assert one.text() != other.text()
    assert texts(one.without_answers()) == texts(other.without_answers())
    assert not re.search("[✓✗]", one.without_answers().text())


@pytest.mark.parametrize(
    ("view", "width"), [("ops", 2), ("matrix", 2), ("neurons", 2), ("neurons", 12)]
)
def test_pictures_that_differ_only_in_their_answers_give_the_same_exercise(view, width):
    one, other = (tg.draw(td_problem(shift, width)[1], view, "w_111") for shift in (1.3, -2.7))
    assert one.source != other.source
    one, other = one.without_answers(), other.without_answers()
    assert (one.source, one.html()) == (other.source, other.html())
    assert "________" in one.source and "0.7" in one.source


def test_an_exercise_keeps_what_is_given_and_the_formulas_of_the_forward_pass():
    w, x = tg.Parameter(3.0, name="w"), tg.Tensor(2.0, name="x")
    y = np.tanh((w * x).named("z")).named("y")
    lines = [line.strip() for line in tg.explain(y, w).without_answers().text().splitlines()]
    assert {"w = 3", "x = 2", "z = w·x = ________", "y = tanh(z) = ________"} <= set(lines)
    matrix = tg.Parameter([[1.0, 2.0], [3.0, 4.0]], name="W")
    text = tg.explain(np.sum(matrix**2), "W").without_answers().text()
    assert "W = ((1, 2), (3, 4))" in text and "∂L/∂W = ________" in text


def test_a_td_target_is_asked_for_and_its_parts_are_given():
    q = tg.Parameter(0.5, name="q")
    loss = tg.rl.td_loss(q, tg.rl.q_target(1.0, [0.3, 0.8], False, discount=0.9))
    drawings = (tg.draw(loss, view).without_answers().source for view in ("ops", "neurons"))
    pages = (tg.explain(loss, wanted).without_answers().text() for wanted in (q, [q]))
    for text in (*drawings, *pages):
        assert "0.9" in text and "0.8" in text and "1.72" not in text


def test_a_shared_weight_does_not_give_its_gradient_away_in_a_note():
    w = tg.Parameter(3.0, name="w")
    y = (w * np.tanh(w * tg.Tensor(0.1, name="x")).named("h")).named("y")
    gradient = f"{np.tanh(0.3) + 0.3 / np.cosh(0.3) ** 2:.4g}"
    drawing = tg.draw(y, "neurons")
    assert gradient in drawing.source and gradient not in drawing.without_answers().html()


def test_a_picture_does_not_tell_which_branch_of_a_maximum_won():
    def rows(x):
        w, x = tg.Parameter([0.5], name="w"), tg.Tensor([x], name="x")
        drawing = tg.draw(np.maximum(w * x, 0.1 * x).named("y"), "neurons").without_answers()
        picture = drawing.view.picture
        return [[row.symbol for row in part.lines] for part in (*picture.boxes, *picture.arrows)]

    assert rows(1.0) == rows(-1.0)


def product():
    w, x = tg.Parameter(3.0, name="w"), tg.Tensor(7.0, name="x")
    return ((w * x).named("z") ** 2).named("y")


@pytest.mark.parametrize("view", ["ops", "matrix", "neurons"])
def test_nothing_moves_from_step_to_step(view):
    net = tg.nn.MLP([2, 2, 1], "tanh", rng=np.random.default_rng(0))
    layouts = set()
    for source in sources_of_steps(tg.draw(net([1.0, 0.5])[0], view).view):
        layouts.add(
            tuple(
                re.findall(r"(?m)^(?:graph|node \S+)(?: \S+){3}", render(source, "plain").decode())
            )
        )
    assert len(layouts) == 1


def test_each_page_adds_the_numbers_of_its_step(tmp_path):
    (file,) = tg.draw(product()).save_steps(tmp_path / "steps.pdf")
    pages = [page.extract_text() for page in pypdf.PdfReader(file).pages]
    # z = 21, y = 441, ∂y/∂z = 42 and ∂y/∂w = 294, after the start and ∂y/∂y.
    first = [
        [number in page for page in pages].index(True) for number in ("21", "441", "42", "294")
    ]
    assert first == [1, 2, 4, 5] and len(pages) == 6


def test_steps_are_saved_as_numbered_pngs_of_one_size(tmp_path):
    drawing = tg.draw(product())
    files = drawing.save_steps(tmp_path / "slides" / "step.png")
    assert [file.name for file in files] == [f"step-0{k}.png" for k in range(1, 7)]
    assert len({file.read_bytes()[16:24] for file in files}) == 1  # the width and height
    with pytest.raises(tg.ArgumentError, match=r"\.pdf or \.png"):
        drawing.save_steps(tmp_path / "step.svg")
    with pytest.raises(tg.ArgumentError, match="show the answers"):
        drawing.without_answers().save_steps(tmp_path / "step.pdf")


def test_an_exercise_gives_the_numbers_of_data_that_has_no_name():
    w, x = tg.Parameter(np.ones((2, 3)), name="W"), np.arange(8.0).reshape(4, 2)
    text = tg.explain(np.sum((x @ w).named("z") ** 2), "W_11").without_answers().text()
    assert "c_1 = ((0, 1), (2, 3), (4, 5), (6, 7))" in text and "z = c_1 W = _" in text
