"""The same working as text, ASCII, HTML and LaTeX."""

import html
import io
import re
import shutil
import subprocess

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.derivation.reading import reference_q
from tinygrad_rl import nn, optim

NAMES = [
    "fc:w",
    "<lambda>",
    "w\\",
    "x&amp;y",
    "{a|b}",
    "</script>",
    "a__b^^c",
    "50%#$~",
    r"\input{x}",
]


def derivation_by(name):
    x = tg.Tensor(2.0, True, name)
    return tg.explain((np.sin(x) * x).named("y"), name)


def samples():
    net, x = nn.MLP([3, 12, 12, 2], "tanh", rng=0), np.random.default_rng(0).normal(size=(4, 3))
    loss = ((net(x) - x[:, :2]) ** 2).mean() * 1e-9
    zero = tg.Tensor(0.0, True, "θ")
    return [
        tg.explain(reference_q(), "w_111"),
        tg.explain(reference_q(), "y_01", notation="wiering"),
        tg.explain(loss, "w_1_1_12"),
        tg.explain(np.sqrt(zero), zero),
        tg.explain_step(loss, optim.Adam(net.parameters())),
        tg.explain_step(loss, optim.SGD(net.parameters(), 0.1, 0.9), notation="wiering"),
    ]


def long_samples():
    deep = nn.MLP([20, 30, 30, 30, 30, 3], "tanh", rng=0)
    thin = nn.MLP([1, 1, 1, 1, 1], "softplus", "softplus", rng=0)
    small = nn.MLP([3, 4, 2], "sigmoid", rng=1)
    return [
        tg.explain(deep(np.linspace(-1, 1, 20))[1].named("Q"), "w_1_12_3"),
        tg.explain(thin([0.5])[0].named("a_long_name"), "w_111", notation="wiering"),
        tg.explain_step(nn.cross_entropy(small([1, -1, 0.5]), 1), optim.Adam(small.parameters())),
    ]


@pytest.mark.parametrize("ascii", [False, True])
@pytest.mark.parametrize("width", [70, 80, 100])
def test_text_is_wrapped_to_its_width_and_loses_nothing(width, ascii):
    for sample in samples() + long_samples():
        text, whole = (sample.text(ascii=ascii, width=w) for w in (width, 10_000))
        assert max(map(len, text.splitlines())) <= width and "\0" not in text + whole
        if hasattr(sample, "paths"):
            assert text.split() == whole.split()
        else:  # each part of a table repeats the first column
            assert set(text.split()) == set(whole.split())


def test_print_is_as_wide_as_the_terminal(monkeypatch):
    d = long_samples()[0]
    monkeypatch.setenv("COLUMNS", "72")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert str(d) == d.text(width=72) != d.text()


def test_ascii_spells_the_mathematics_out():
    assert tg.explain(reference_q(), "w_111").text(ascii=True).splitlines()[:2] == [
        "dQ/dw_111 = dQ/dz_21 * dz_21/dy_11 * dy_11/dz_11 * dz_11/dw_111",
        "          = sigma'(z_21) * w_211 * sigma'(z_11) * y_01",
    ]
    for sample in samples():
        text = sample.text(ascii=True)
        assert text.isascii() and "\\" not in text


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "utf-8"])
def test_print_works_on_any_console(encoding, monkeypatch):
    d, console = tg.explain(reference_q(), "w_111"), io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr("sys.stdout", console)
    print(d, end="", flush=True)
    console.seek(0)
    assert console.read() == d.text(ascii=encoding != "utf-8")


def test_digits_can_be_chosen():
    d = tg.explain(reference_q(), "w_111")
    assert "= 0.038082034024 " in d.text(digits=11)
    with pytest.raises(tg.ArgumentError, match="digits"):
        d.text(digits=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_name_stays_text(name):
    d = derivation_by(name)
    assert f"∂y/∂{name} " in d.text() and f"dy/d{name} " in d.text(ascii=True)
    page = d._repr_html_()
    assert set(re.findall(r"</?(\w+)", page)) <= {
        "div",
        "table",
        "tr",
        "td",
        "p",
        "i",
        "sub",
        "sup",
    }
    assert f"∂y/∂{name}" in html.unescape(re.sub("<[^>]*>", "", page))


def test_latex_has_the_lectures_formula():
    latex = tg.explain(reference_q(), "w_111").latex()
    assert r"\frac{\partial Q}{\partial w_{111}} &= \frac{\partial Q}{\partial z_{21}}" in latex
    assert r"{\sigma}'(z_{21}) \cdot w_{211} \cdot {\sigma}'(z_{11}) \cdot y_{01}" in latex


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no TeX")
def test_latex_compiles_and_shows_names_letter_for_letter(tmp_path):
    first, *others = [*samples(), *map(derivation_by, [*NAMES, "é重\n"])]
    body = "\n\n".join(sample.latex() for sample in (first, *others))
    (tmp_path / "all.tex").write_text(
        first.latex(document=True, width=69).replace(first.latex(), body), "ascii"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-2000:]
    shown = subprocess.check_output(["pdftotext", "all.pdf", "-"], cwd=tmp_path, encoding="utf-8")
    for name in ("fc:w", "<lambda>", "w\\", "x&amp;y", "{a|b}", "</script>", r"\input{x}", "50%#$"):
        assert name in shown


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="no TeX")
def test_latex_stays_within_the_margins_of_an_article(tmp_path):
    body = "\n\n".join(sample.latex() for sample in samples() + long_samples())
    assert "U+" not in body  # Adam's m̂ is an accent, and no unknown character
    start = r"\documentclass{article}\usepackage{amsmath,amssymb}\begin{document}"
    (tmp_path / "a.tex").write_text(start + body + r"\end{document}")
    log = subprocess.check_output(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, text=True)
    assert not re.findall(r"Overfull .hbox .* detected", log)
