"""Each box's formula gives its value, and the rules on its arrows add up to its gradient."""

import re
from unicodedata import normalize

import numpy as np
import pytest

import tinygrad_rl as tg
from examples.slides import attention, batch_norm, convolution, mlp, policy_gradient, residual, rnn
from tests.derivation.matrix.reader import close, value_of
from tests.derivation.matrix.test_formulas import random_inputs, random_program

IN_TEXT = str.maketrans({"×": "·", "÷": "/"})


def worked_out(text, symbols, shape):
    """Return what a formula may come to. The width of onehot is left to its reader."""
    text = re.sub(r"(?<=\de)−|(?<=[=(:\[ ])−(?=\d)", "-", text).replace("′(", "'(")
    text = re.sub(r" ([×÷^]) ", r"\1", text).translate(IN_TEXT)
    text = re.sub(r"Σ\x01?(\w+)\x03? ", lambda x: f"Σ_{normalize('NFKC', x[1])} ", text)
    place, text = re.fullmatch(r"(?:at \[(.*?)\]: )?(.*)", text).groups("")
    own = {"onehot": lambda k: np.eye(shape[-1])[k]}
    with np.errstate(all="ignore"):
        return value_of(text, symbols, re.findall(r"\w", place), shape, own)


def assert_true_as_drawn(drawing):
    view, picture = drawing.view, drawing.view.picture
    shapes = {
        view.label(view.steps.symbol(x)): view.steps.as_written(x, x.data).shape
        for x in view.steps.shown
    }
    shapes |= {view.label(k): np.shape(x) for k, x in view.steps.formulas.constants.items()}

    def read(row, name):
        if row.grid and row.grid.texts is None:
            numbers = row.grid.cells.reshape(shapes[name])  # a small heat map has every number
        else:
            texts = row.grid.texts.flat if row.grid else [row.text]
            numbers = np.reshape([float(text.replace("−", "-")) for text in texts], shapes[name])
        constant = {view.label(k): x for k, x in view.steps.formulas.constants.items()}.get(name)
        return numbers if constant is None else numbers.astype(np.asarray(constant).dtype)

    values, gradients, names = {}, {}, {}
    for box in picture.boxes:
        for row in (row for row in box.lines if row.symbol not in ("", "image · kernel")):
            if row.role == "value":
                names[box], values[row.symbol] = row.symbol, read(row, row.symbol)
            else:
                gradients[box] = read(row, names[box])
    checked, out_of = 0, picture.arrows_by_box()[1]
    for box, name in names.items():
        if formulas := [row.text for row in box.lines if row.longest and row.role == "name"]:
            formula = re.sub(
                rf"^{name}(\[.*?\]) = ", r"at \1: ", formulas[0].removeprefix(f"{name} = ")
            )
            assert close(worked_out(formula, values, shapes[name]), values[name]), formula
        rules = {x: x.details or x.lines for x in out_of[box] if x.head in gradients}
        if box in gradients and rules and all(rules.values()):
            total = np.zeros(shapes[name])
            for arrow, (rule,) in rules.items():
                text = "g " * rule.text.startswith("× ") + rule.text
                share = worked_out(text, values | {"g": gradients[arrow.head]}, total.shape)
                assert np.size(share) == total.size, text
                total += np.reshape(share, total.shape)
            assert close(total, gradients[box]), (name, rules)
            checked += 1
    assert checked


@pytest.mark.parametrize("view", ["ops", "matrix"])
@pytest.mark.parametrize("seed", range(20))
def test_a_random_graph_is_true_as_drawn(seed, view):
    loss = random_program(seed)(**random_inputs(seed))[0].named("L")
    assert_true_as_drawn(tg.draw(loss, view, digits=17, max_nodes=100))


@pytest.mark.parametrize(
    "program", [attention, batch_norm, convolution, policy_gradient, residual, rnn]
)
def test_a_slide_is_true_as_drawn(program):
    assert_true_as_drawn(tg.draw(program.loss, "matrix", digits=17))


@pytest.mark.parametrize("notation", ["yang-ying", "nielsen", "cs231n"])
def test_a_network_is_true_as_drawn_in_each_notation(notation):
    assert_true_as_drawn(tg.draw(mlp.loss, "matrix", digits=17, notation=notation))
