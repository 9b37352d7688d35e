"""From a name as people type it to a symbol: net_o1, w^2_12, w⁽¹⁾, w_IH(1,1)."""

import re
import unicodedata

from tinygrad_rl.typesetting.formula import Label, Symbol

_RAISED, _LOWERED = "⁰¹²³⁴⁵⁶⁷⁸⁹⁽⁾⁺⁻ⁿⁱˡ", "₀₁₂₃₄₅₆₇₈₉ᵢⱼₖₗₙₜ"
_PLAIN = rf"[^\W_{_RAISED}{_LOWERED}]"
_GROUP = rf"{_PLAIN}+|\{{(?:{_PLAIN}|[-−+,*()])+\}}"
_ABOVE = rf"\^(?:{_GROUP}|\({_PLAIN}+\)|\[{_PLAIN}+\]|[*+-])|[{_RAISED}]+"
_NAME = re.compile(
    rf"(?P<base>(?!\d)(?:{_PLAIN}|[\u0300-\u036f])+['′]*)"
    rf"(?P<above>{_ABOVE})?"
    rf"(?P<below>_(?:{_GROUP})|[{_LOWERED}]+)?"
    rf"(?(above)|(?P<after>{_ABOVE})?)"
    rf"(?:\((?P<arguments>{_PLAIN}+(?:, ?{_PLAIN}+)*)\))?"
)
#: Where both sides of an underscore are longer words than this, it is a space: learning_rate.
_SHORT = 3


def symbol_of(name: str) -> Symbol:
    """Return the symbol for a name. One that is not mathematics stays whole, as plain text.

    >>> symbol = symbol_of("w^2_12")
    >>> symbol.base, symbol.superscript, symbol.subscript
    ('w', '2', (12,))
    >>> symbol_of("learning_rate").base
    'learning_rate'
    """
    match = _NAME.fullmatch(name)
    if match is None:
        return Symbol(name)
    base, below = match["base"], unicodedata.normalize("NFKC", match["below"] or "").strip("_{}")
    if min(len(base), len(below)) > _SHORT and below.isalpha():
        return Symbol(name)
    return Symbol(
        base,
        (_label(below),) if below else (),
        tuple(map(_label, re.findall(r"\w+", match["arguments"] or ""))),
        superscript=(match["above"] or match["after"] or "").strip("^{}"),
        subscript_first=bool(match["after"] and below),
    )


def _label(text: str) -> Label:
    return int(text) if re.fullmatch(r"0|[1-9][0-9]{0,8}", text) else text
