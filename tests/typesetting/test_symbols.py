"""A name as people type it is set as mathematics in each medium."""

import pytest

import tinygrad_rl as tg
from tinygrad_rl import optim
from tinygrad_rl.typesetting.labels import LabelStyle, runs
from tinygrad_rl.typesetting.latex import Latex
from tinygrad_rl.typesetting.markup import Html
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.symbols import symbol_of

SET = {
    "net_o1": (r"\text{net}_{o1}", "<i>net</i><sub>o1</sub>", "net|sub:o1"),
    "E_total": (r"E_{\text{total}}", "<i>E</i><sub>total</sub>", "E|sub:total"),
    "w^2_12": ("w_{12}^{2}", "<i>w</i><sup>2</sup><sub>12</sub>", "w²₁₂"),
    "w_ij^(1)": ("w_{ij}^{(1)}", "<i>w</i><sub>ij</sub><sup>(1)</sup>", "wᵢⱼ⁽¹⁾"),
    "w³": ("w^{3}", "<i>w</i><sup>3</sup>", "w³"),
    "w⁽¹⁾": ("w^{(1)}", "<i>w</i><sup>(1)</sup>", "w⁽¹⁾"),
    "w_IH(1,1)": ("w_{IH}(1,1)", "<i>w</i><sub>IH</sub>(1,1)", "w|sub:IH|(1,1)"),
    "h_{t-1}": ("h_{t-1}", "<i>h</i><sub>t-1</sub>", "h|sub:t-1"),
    "W^[l]": ("W^{[l]}", "<i>W</i><sup>[l]</sup>", "W|sup:[l]"),
    "θ⁻": (r"{\theta}^{{-}}", "<i>θ</i><sup>−</sup>", "θ⁻"),
    "ŷ": (r"\hat{y}", "<i>ŷ</i>", "ŷ"),
    "learning_rate": (r"\text{learning\_rate}", "<i>learning_rate</i>", "learning_rate"),
}


@pytest.mark.parametrize("name", SET)
def test_a_name_is_set_in_each_medium_and_found_as_it_was_typed(name):
    symbol = symbol_of(name)
    pieces = runs(LabelStyle(marked=True)(symbol))
    label = "|".join(f"{kind}:{text}" if kind else text for text, kind in pieces)
    assert (Latex()(symbol), Html()(symbol), label) == SET[name]
    assert TEXT(symbol) == name
    assert tg.explain(tg.Parameter(2.0, name=name) ** 2, name).value == 4


@pytest.mark.parametrize("name", ["a_{<b>}", r"a^{\input}", "a_{$}", "a(<i>)", "a\x01b\x03"])
def test_markup_in_a_subscript_or_a_superscript_stays_text(name):
    symbol = symbol_of(name)
    assert symbol.base == name
    assert "<" not in Html()(symbol)[3:-4] and "\\input" not in Latex()(symbol)
    assert [kind for _, kind in runs(LabelStyle(marked=True)(symbol))] == [""]


def test_the_square_of_a_name_with_a_superscript_has_brackets():
    w = tg.Parameter(2.0, name="w^3")
    sheet = tg.explain_step(w**2, optim.SGD([w], lr=0.1))
    assert "(w^3)²" in sheet.text() and "{(w^{3})}^{2}" in sheet.latex()
    assert "renewcommand" not in sheet.latex()  # KaTeX refuses it
