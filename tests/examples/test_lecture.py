"""Each example runs at a small size, and prints figures that bear out its claim."""

import importlib
import re
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[2]
NAMES = sorted(path.stem for path in (ROOT / "examples" / "lecture").glob("*.py"))


@pytest.fixture
def run(request, tmp_path, monkeypatch, capsys, findings_of):
    """Run the example that the test is named after, and return what it printed."""
    name = next(name for name in NAMES if request.node.name.startswith(f"test_{name}_"))
    example = importlib.import_module(f"examples.lecture.{name}")
    monkeypatch.chdir(tmp_path)

    def run(**size):
        # One example shows a batch rule that diverges. The others are to be healthy.
        diverges = {"step_too_high", "non_finite"} if name == "batch_vs_online" else set()
        assert findings_of(lambda: example.main(**size)) == diverges
        assert (tmp_path / f"{name}.png").exists() == bool(pyplot.get_fignums())
        return capsys.readouterr().out

    yield run
    pyplot.close("all")


def figures(before, text, after=""):
    return [float(number) for number in re.findall(rf"{before}(-?[\d.]*\d){after}", text)]


@pytest.mark.parametrize("name", NAMES)
def test_each_example_has_a_test_and_a_place_in_the_docs(name):
    assert any(test.startswith(f"test_{name}_") for test in globals())
    assert f"examples/lecture/{name}.py" in (ROOT / "docs" / "lecture.md").read_text("utf-8")


def test_perceptron_learns_and(run):
    assert figures(r"AND \d = ", run()) == [0, 0, 0, 1]


def test_delta_rule_gives_the_worked_example(run):
    text = run()
    assert figures("Y = ", text) == [0.4, 0.85, 0.9625]
    assert text.count("[0.4875 0.6875 0.375 ]") == 2


def test_batch_vs_online_finds_online_ten_times_sooner(run):
    text = run(rates=(0.003, 0.1))
    assert "batch, lr 0.1: diverged" in text and figures("online is ", text)[0] >= 10


def test_error_landscape_shrinks_the_distance_by_a_constant_factor(run):
    assert "lr 0.3: w = -1.000 -0.100 0.530" in run(steps=2)


def test_activations_have_their_slopes(run):
    assert figures("slope ", run()) == [0, 0.105, 0, 0.1]


def test_backprop_by_hand_agrees(run):
    text = run()
    by_hand = re.findall(r"by hand: +(.*)", text)
    assert "0.592641" in text and len(by_hand) == 2
    assert by_hand == re.findall(r"backward: +(.*)", text)


def test_xor_needs_a_hidden_layer(run):
    without, with_one = figures("error ", run(epochs=400))
    assert without >= 0.49 and with_one <= 0.005


def test_momentum_takes_fewer_steps(run):
    plain, with_momentum = figures("after ", run())
    assert with_momentum < plain / 3


def test_restarts_escape_local_minima(run):
    text = run(restarts=6, epochs=400)
    assert 0 < figures("", text, " of 6")[0] < 6 and figures(", error ", text)[0] < 0.01


def test_overfitting_fits_better_and_generalises_worse(run):
    text = run(epochs=1000)
    seen, unseen = figures("training error ", text), figures("validation error ", text)
    assert seen[1] < seen[0] and unseen[1] > unseen[0]


def test_encoder_learns_eight_distinct_codes(run):
    text = run(restarts=2, epochs=2000)
    rows = re.findall(r"(?m)^([01]{8}) .* ([01]{3})  ([01]{8})$", text)
    assert figures("", text, " of 2 restarts")[0] >= 1
    assert len({code for _, code, _ in rows}) == 8
    assert all(given == output for given, _, output in rows)


@pytest.mark.exhaustive
def test_encoder_succeeds_on_most_restarts(run):
    assert figures("", run(), " of 20 restarts")[0] >= 10


def test_radial_basis_unit_finds_a_disc_and_one_sigmoid_cannot(run):
    one_sigmoid, _, radial = figures(": ", run(epochs=200))
    assert one_sigmoid < 75 and radial > 95


def test_forgetting_happens_and_is_undone(run):
    learned, forgotten, relearned = figures("error ", run(epochs=400))
    assert forgotten > 3 * max(learned, relearned)


def test_robustness_falls_gradually_to_chance(run):
    text = run(examples=300, trials=2)
    for scores in (figures("pixels flipped: ", text), figures("20% flipped: ", text)):
        assert scores[0] > 95 and scores[4] > 85 and scores[-1] < 20


def test_alvinn_steers_far_better_than_straight_ahead(run):
    learned, straight = figures(": +", run(examples=300, epochs=100))
    assert learned < straight / 3


def test_custom_network_learns_parity(run):
    text = run(epochs=15)
    assert "passed" in text and figures("10 bits: ", text)[0] > 95
