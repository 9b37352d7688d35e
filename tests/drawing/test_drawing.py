import itertools
import os
import shutil
import subprocess
import sys

import graphviz
import matplotlib.image
import numpy as np
import pytest

import tinygrad_rl as tg
from examples import gallery
from tests.derivation.reading import backward_equations
from tinygrad_rl import nn, rl

both_views = pytest.mark.parametrize("view", ["ops", "neurons"])


@pytest.mark.parametrize(
    ("suffix", "start"),
    [("svg", b"<svg"), ("PNG", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph"), ("html", b"<!")],
)
def test_saves_the_format_that_the_name_asks_for(q, tmp_path, suffix, start):
    path = tg.draw(q).save(tmp_path / "new folder" / f"é.{suffix}")
    assert path.read_bytes().startswith(start)


def test_an_unknown_format_is_refused_and_the_file_is_kept(q, tmp_path):
    (tmp_path / "q.txt").write_text("mine")
    with pytest.raises(tg.ArgumentError, match=r"\.svg, \.png, \.pdf, \.dot, \.html"):
        tg.draw(q).save(tmp_path / "q.txt")
    assert (tmp_path / "q.txt").read_text() == "mine"


def test_renders_in_silence_with_an_empty_path(tmp_path):
    program = (
        "import os, tinygrad_rl as tg; g = tg.draw(tg.Parameter(2.0, name='w') ** 2)\n"
        "for suffix in ('svg', 'png', 'pdf'): g.save('w.' + suffix)\n"
        "assert 'FONTCONFIG_FILE' not in os.environ"
    )
    environment = {k: v for k, v in os.environ.items() if k != "FONTCONFIG_FILE"} | {"PATH": ""}
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, b"", b"")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["w.pdf", "w.png", "w.svg"]


@both_views
def test_the_graph_can_be_edited_before_saving(q, seen, view):
    drawing = tg.draw(q, view)
    assert isinstance(drawing.graph, graphviz.Digraph)
    drawing.graph.attr(label="Figure 3")
    assert "Figure 3" in seen(drawing).text
    assert "Figure 3" in drawing._repr_svg_()


def _with_name(name):
    weight, x = tg.Parameter(2.0, name=name), tg.Tensor(3.0, name=f"{name} in")
    step = tg.primitive(f"{name} op", np.tanh, lambda g, y, x: g * (1 - y * y))
    return step(weight * x).named(f"{name} out"), weight


@both_views
def test_names_are_shown_letter_for_letter(seen, odd_name, view, capfd):
    output, weight = _with_name(odd_name)
    text = seen(tg.draw(output, view, highlight=weight)).text
    for shown in (f"{odd_name} = 2", f"{odd_name} in = 3", f"∂{odd_name} out/∂", f"{odd_name} op"):
        assert shown in text
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext")
def test_names_stay_text_in_a_pdf(tmp_path):
    names = ["fc:w", "<lambda>", "w\\", "x&amp;y", "{a|b}", "</script>"]
    total = sum(tg.Parameter(1.0, name=name) for name in names)
    path = tg.draw(total).save(tmp_path / "names.pdf")
    text = subprocess.check_output(["pdftotext", path, "-"], encoding="utf-8")
    assert [name for name in names if name not in text] == []


@both_views
def test_unprintable_and_endless_names_still_draw(seen, view):
    text = seen(tg.draw(_with_name("a\nb\0\ud800")[0], view)).text
    assert "a\\nb\\x00\\ud800" in text
    assert seen(tg.draw(tg.Parameter(1.0, name="w" * 50_000) * 2, view)).width < 3000


@both_views
def test_drawing_changes_nothing_and_shows_the_values_of_the_forward_pass(seen, view):
    w = tg.Parameter(3.0, name="w")
    y = (w * w).named("y")
    w.assign(7.0)
    drawing = tg.draw(y, view, highlight="w")
    drawing.html()
    assert "w = 3" in seen(drawing).text
    assert (w.grad, y.grad, w.item()) == (None, None, 7.0)


@both_views
def test_nan_and_inf_draw(seen, view):
    with np.errstate(all="ignore"):
        output = nn.MLP([2, 2, 1], rng=0)([np.nan, np.inf])[0]
    drawing = tg.draw(output, view, highlight="w_111")
    inputs = ["NaN", "inf"] if view == "ops" else ["y₀₁ = NaN", "y₀₂ = inf"]
    assert set(inputs) <= set(seen(drawing).text.splitlines())
    assert any("NaN" in sides[-1] for sides in backward_equations(drawing))


@both_views
def test_an_output_with_no_gradient_says_why(seen, view):
    net = nn.MLP([2, 2], rng=0)
    assert "pick an element, as in y[0]" in seen(tg.draw(net([1, 2]), view)).text
    with tg.no_grad():
        assert "cut off by no_grad" in seen(tg.draw(net([1, 2])[0], view)).text
    with pytest.raises(tg.ShapeError, match="Pick one"):
        tg.draw(net([1, 2]), view, highlight="w_111")


@both_views
def test_a_weight_that_does_not_matter_gives_zero_and_the_reason(seen, view):
    output = nn.MLP([2, 2], rng=0)([1, 2])[0]
    text = " ".join(seen(tg.draw(output, view, highlight="w_112")).text.split())
    assert "z₁₁ does not depend on w₁₁₂: that leads only to z₁₂, which z₁₁ does not use." in text


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"view": "neuron"}, tg.ArgumentError, '"ops" or "neurons"'),
        ({"highlight": "w_999"}, tg.UnknownNameError, "w_111 to w_122"),
        ({"view": "neurons", "highlight": 3}, tg.ArgumentError, "w_111"),
        ({"max_nodes": 0}, tg.ArgumentError, "max_nodes must be a whole number, 5 or more"),
        ({"view": "neurons", "max_neurons": 2.5}, tg.ArgumentError, "max_neurons"),
        ({"view": "neurons", "example": 1}, tg.ArgumentError, "batch of 1"),
        ({"notation": "mine"}, tg.ArgumentError, "wiering"),
        ({"highlight": tg.Parameter([1.0, 2.0])}, tg.ArgumentError, "not in this graph"),
        ({"digits": 0}, tg.ArgumentError, "digits"),
        ({"opened": [3]}, tg.ArgumentError, "opened takes names"),
        ({"findings": True}, tg.ArgumentError, "tg.diagnose"),
    ],
)
def test_bad_settings_are_refused_with_the_mend(q, options, error, message):
    with pytest.raises(error, match=message):
        tg.draw(q, **options)


def test_a_network_is_not_a_result():
    with pytest.raises(tg.ArgumentError, match=r"got a module.*Give it an input"):
        tg.draw(nn.MLP([2, 1]))


def test_unfolding_too_much_is_refused_with_the_way_to_narrow_it(q):
    y = x = tg.Parameter(1.0)
    for _ in range(1000):
        y = y + x
    with pytest.raises(tg.LimitError, match=r"1,001 nodes.*1,000.*Lower max_nodes"):
        tg.draw(y, max_nodes=10**6)
    with pytest.raises(tg.LimitError, match="once for each column"):
        tg.draw(y.inputs[0], max_nodes=1000)
    wide = nn.MLP([4, 400, 400, 1], rng=0)(np.ones(4))[0]
    with pytest.raises(tg.LimitError, match=r"arrows.*10,000.*Lower max_neurons"):
        tg.draw(wide, "neurons", max_neurons=400)
    assert tg.draw(q, max_nodes=10**6).source == tg.draw(q).source


@both_views
def test_findings_are_marked_where_they_are(seen, view):
    net = nn.MLP([2, 4, 1], "relu", rng=1)
    net.layers[0].bias.assign([0.1, -9.0, 0.2, -9.0])
    loss = np.mean(net(np.random.default_rng(0).normal(size=(64, 2))) ** 2)
    findings = tg.diagnose(loss)
    picture = seen(tg.draw(loss, view, findings=findings))
    marked = [text for name in picture.groups if "⚠ dead" in (text := picture.says(name))]
    expected = ["relu(z₁)"] if view == "ops" else ["y₁₂", "y₁₄"]
    assert all(name in text for name, text in zip(expected, marked, strict=True))
    assert findings[0].message[:30] in picture.text
    with pytest.raises(tg.ArgumentError, match="another graph"):
        tg.draw(net([1, 2])[0], view, findings=findings)


def _models():
    rng = np.random.default_rng(0)
    head = nn.Linear(3, 1, rng=0)
    yield nn.Sequential(nn.RBF(2, 3, rng=0), head)([0.2, 0.4])[0]
    yield nn.Sequential(nn.LayerNorm(3), nn.Dropout(0.3, rng=1), head)([0.2, 0.4, 1.0])[0]
    yield nn.Sequential(nn.Embedding(10, 3, rng=0), head)(rng.integers(10, size=(2, 5))).mean()
    images = nn.Sequential(nn.Conv2d(1, 3, 3, rng=0), nn.MaxPool2d(2), nn.Flatten(), head)
    yield images(rng.random((2, 1, 4, 4))).sum()
    yield nn.Perceptron(2, rng=0)([1.0, 0.5]).sum()
    net = nn.MLP([2, 12, 2], rng=0)
    target = rl.q_target(np.ones(3), net(rng.random((3, 2))), np.zeros(3, bool), discount=0.9)
    yield rl.td_loss(net(rng.random((3, 2)))[np.arange(3), [0, 1, 1]], target)
    yield sum((net(x)[0] - 1) ** 2 for x in rng.random((6, 2)))
    yield (tg.Parameter([1.0, 2.0])[:, None] + np.zeros((2, 0))).sum()


def assert_nothing_overlaps(picture):
    for (a, (low_a, high_a)), (b, (low_b, high_b)) in itertools.combinations(
        picture.boxes().items(), 2
    ):
        assert (high_a <= low_b).any() or (high_b <= low_a).any(), (a, b)


@both_views
@pytest.mark.parametrize("number", range(8))
def test_every_kind_of_layer_and_loss_draws_and_steps(seen, number, view):
    output = next(itertools.islice(_models(), number, None))
    drawing = tg.draw(output.named("L"), view)
    picture = seen(drawing)
    assert_nothing_overlaps(picture)
    assert f"= {output.item():.4g}".replace("-", "−") in picture.text
    first, *later = backward_equations(drawing)
    assert first[-1] == "1"
    assert later or output.inputs[0].size == 0
    assert all(sides[0].startswith("∂L/∂") for sides in later)


def beside_a_target_network():
    x, net, frozen = np.ones((3, 2)), nn.MLP([2, 3, 2], rng=0), nn.MLP([2, 3, 2], rng=1)
    target = rl.q_target(np.ones(3), frozen(x), False)
    return rl.td_loss(net(x)[np.arange(3), [0, 1, 1]], target)


def random_wiring(seed):
    rng, layer = np.random.default_rng(seed), nn.Linear(2, 2, rng=0)
    values = [layer(tg.Tensor(np.ones((2, 2)), name="x"))]
    for k in range(8):
        a, b = (values[i] for i in rng.integers(len(values), size=2))
        values.append(layer(a) if rng.random() < 0.5 else a * b + tg.Parameter(1.0, f"p{k}"))
    return sum(values[-4:]).sum()


@pytest.mark.parametrize("seed", [None, *range(8)])
def test_no_box_stands_between_a_weight_and_its_step(seen, seed):
    subject = beside_a_target_network if seed is None else random_wiring(seed)
    picture = seen(tg.draw(subject, "matrix"))
    arrows = [
        picture.points(n) for n, part in picture.groups.items() if part.get("class") == "edge"
    ]
    upright = [points for points in arrows if np.ptp(points[:, 0]) == 0]
    assert upright
    for points, (low, high) in itertools.product(upright, picture.boxes().values()):
        assert not ((low + 1 < points.max(0)) & (points.min(0) < high - 1)).all()


@pytest.mark.parametrize("make", gallery.PICTURES, ids=lambda make: make.__name__)
def test_gallery_pictures_are_tidy_and_fit_a_slide(seen, make):
    picture = seen(make())
    assert_nothing_overlaps(picture)
    # On a slide of 960 by 540 points, the 14-point text of the boxes stays at 8 points or more.
    least = 7 if make is gallery.batch else 8  # 784-512-512-10 is no lecture-sized network
    assert 14 * min(960 / picture.width, 540 / picture.height) >= least


def test_the_gallery_page_shows_every_picture_that_the_script_makes(tmp_path, monkeypatch):
    page = (gallery.IMAGES.parent / "gallery.md").read_text("utf-8")
    assert [p for p in gallery.PICTURES if f"(images/{gallery.file_of(p)})" not in page] == []
    monkeypatch.setattr(gallery, "PICTURES", gallery.PICTURES[:1])
    gallery.rebuild(tmp_path)
    assert matplotlib.image.imread(tmp_path / "reference-neurons.png").std() > 0.05
