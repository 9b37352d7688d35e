import subprocess
import sys

import numpy as np
import pytest
from matplotlib import pyplot

import tinygrad_rl as tg
from tinygrad_rl import nn, plots
from tinygrad_rl.training import History

CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_heavy_libraries_load_only_when_used():
    code = (
        "import sys, tinygrad_rl as tg; tg.plots.learning_curves, tg.fit, tg.sweep;"
        "print({'matplotlib', 'tqdm', 'loky', 'numba', 'safetensors'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_history_gives_a_training_and_a_validation_curve():
    ax = plots.learning_curves(History(loss=[1.0, 0.001], validation_loss=[2.0, 3.0]))
    assert [line.get_xydata().tolist() for line in ax.lines] == [
        [[1, 1], [2, 0.001]],
        [[1, 2], [2, 3]],
    ]
    assert (legend(ax), ax.get_yscale()) == (["training", "validation"], "log")


def test_runs_of_unequal_length_are_averaged_where_they_exist():
    ax = plots.learning_curves([[0, 2, 4], [2, 4]])
    assert ax.lines[0].get_ydata().tolist() == [1, 3, 4]
    assert ax.get_yscale() == "linear"


def test_runs_with_their_own_positions_are_interpolated():
    ax = plots.learning_curves({"a": [[0, 10], [0, 2, 20]]}, {"a": [[0, 10], [0, 4, 10]]})
    assert ax.lines[0].get_xydata().tolist() == [[0, 0], [4, 3], [10, 15]]


def test_smoothing_looks_only_backwards_and_draws_on_the_given_axes():
    _, ax = pyplot.subplots()
    assert plots.learning_curves([0, 2, 4, 10], smooth=2, ax=ax) is ax
    assert ax.lines[0].get_ydata().tolist() == [0, 1, 3, 7]
    wide = plots.learning_curves([3e30, 0, 0, 3, 6, 9, 0], smooth=3).lines[0].get_ydata()
    assert wide.tolist() == [3e30, 1.5e30, 3e30 / 3, 1, 3, 6, 5]


def test_labels_are_shown_letter_for_letter():
    names = ["_hidden", r"$\nonsense$"]
    ax = plots.learning_curves({name: [1, 2] for name in names}, xlabel=names[1])
    ax.figure.canvas.draw()
    assert legend(ax) == names


def test_a_path_lies_on_the_curve_of_one_weight():
    ax = plots.error_landscape(lambda w: (w - 2) ** 2, [0.0, 1.0, 1.5])
    curve, path = ax.lines[:2]
    np.testing.assert_allclose(curve.get_ydata(), (curve.get_xdata() - 2) ** 2)
    assert path.get_xydata().tolist() == [[0, 4], [1, 1], [1.5, 0.25]]


def test_contours_of_two_weights_of_a_network_which_is_left_as_it_was():
    net = nn.Linear(2, 1, init="zeros")
    ax = plots.error_landscape(
        lambda: nn.half_sse_loss(net([[1, 0], [0, 1]]), [[1], [-1]]),
        weights=[(net.weight, (0, 0)), (net.weight, (1, 0))],
        limits=[(-2, 4), (-4, 2)],
        resolution=31,
    )
    contours = ax.collections[1]
    w1, w2 = contours.get_paths()[4].vertices.T
    np.testing.assert_allclose(((w1 - 1) ** 2 + (w2 + 1) ** 2) / 2, contours.levels[4], rtol=0.05)
    assert not net.weight.data.any()


@pytest.mark.parametrize(
    ("model", "y", "settings"),
    [
        (lambda x: x.sum(1) - 1, [0, 0, 0, 1], {}),
        (lambda x: x.sum(1) - 1.5, [-1, -1, -1, 1], {}),
        (lambda x: x.sum(1, keepdims=True) - 1.5, [[0], [0], [0], [1]], {"threshold": 0}),
        (lambda x: tg.Tensor(x @ [[0, 1], [0, 1]] + [1.5, 0]), np.eye(2)[[0, 0, 0, 1]], {}),
    ],
)
def test_the_boundary_is_where_the_class_changes(model, y, settings):
    ax = plots.decision_boundary(model, CORNERS, y, resolution=20, **settings)
    region, line, dots = ax.collections[:3]
    np.testing.assert_allclose(line.get_paths()[0].vertices.sum(axis=1), 1.5)
    assert [region.get_paths()[0].contains_point(p) for p in CORNERS] == [True, True, True, False]
    assert dots.get_offsets().tolist() == CORNERS[:3].tolist()


def test_activations_come_with_their_derivatives():
    with tg.no_grad():
        ax = plots.activations(["tanh", "sign", np.sin])
    z = ax.lines[0].get_xdata()
    expected = [np.tanh(z), np.cosh(z) ** -2, np.sign(z), 0 * z, np.sin(z), np.cos(z)]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected)
    assert legend(ax) == ["tanh", "tanh′", "sign", "sign′", "sin", "sin′"]
    assert legend(plots.activations(tg.sigmoid)) == ["sigmoid", "sigmoid′"]


def test_weights_and_codes_get_a_line_each():
    values = np.arange(12.0).reshape(3, 2, 2)
    ax = plots.weights(list(values))
    assert legend(ax) == ["w 1,1", "w 1,2", "w 2,1", "w 2,2"]
    assert ax.lines[1].get_xydata().tolist() == [[0, 1], [1, 5], [2, 9]]
    assert legend(plots.hidden_codes(values[:, 0])) == ["unit 1", "unit 2"]
    assert len(plots.weights(np.ones((3, 20, 30))).collections[0].get_segments()) == 600


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plots.learning_curves([]), "one value or more"),
        (lambda: plots.learning_curves([1, 2], [1, 2, 3]), "a position for each value"),
        (lambda: plots.error_landscape(abs), "a path or limits"),
        (lambda: plots.error_landscape(abs, np.ones((4, 3))), "give 3 weights"),
        (lambda: plots.decision_boundary(abs, np.ones((4, 3)), range(4)), r"\(examples, 2\)"),
        (lambda: plots.decision_boundary(nn.Linear(2, 1), CORNERS, range(4)), "y has 4"),
        (lambda: plots.activations("sigmod"), "sigmoid"),
        (lambda: plots.weights(np.ones((3, 2)), labels=["a"]), "2 lines, and 1 labels"),
    ],
)
def test_bad_input_names_the_cause_and_opens_no_figure(draw, message):
    with pytest.raises(tg.ArgumentError, match=message):
        draw()
    assert not pyplot.get_fignums()
