"""Formulas, numbers and arrays as the plain text of a label.

Subscripts are Unicode's own, so a label is one run of text in any viewer and any format.
"""

import math
import re
import unicodedata
from typing import Any

import numpy as np

from tinygrad_rl.typesetting.formula import Infix, Number
from tinygrad_rl.typesetting.style import Style

_LOWERED = dict(zip("0123456789ijkln,", "₀₁₂₃₄₅₆₇₈₉ᵢⱼₖₗₙ,", strict=True))
_RAISED = dict(zip("0123456789n()+-−", "⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ⁽⁾⁺⁻⁻", strict=True))
_LONGEST_NAME = 60
#: They are unprintable, so no name can bring one in.
_MARKS, _END = {"sub": "\x01", "sup": "\x02"}, "\x03"


def _in_glyphs(text: str, glyphs: dict[str, str]) -> str | None:
    return "".join(map(glyphs.__getitem__, text)) if glyphs.keys() >= set(text) else None


def runs(label: str) -> list[tuple[str, str]]:
    """Cut the text of a ``marked`` style into pieces, each with "sub", "sup" or ""."""
    kinds = {mark: kind for kind, mark in _MARKS.items()}
    pieces = re.findall(f"([{''.join(kinds)}]?)([^{''.join(kinds)}{_END}]+)", label)
    return [(text, kinds.get(mark, "")) for mark, text in pieces]


class LabelStyle(Style):
    """Where Unicode has no small letters, a label has w_IH, or if ``marked`` marks for ``runs``."""

    prime, separator = "′", ","

    def __init__(self, digits: int = 4, *, marked: bool = False) -> None:
        super().__init__(digits)
        self._marked = marked

    def number(self, value: float) -> str:
        text = "NaN" if math.isnan(value) else super().number(value)
        return re.sub(r"e\+?(-?)0*", r"e\1", text).replace("-", "−")

    def name(self, base: str) -> str:
        return self.words(f"{base[: _LONGEST_NAME - 1]}…" if len(base) > _LONGEST_NAME else base)

    def lowered(self, text: str) -> str:
        return _in_glyphs(text, _LOWERED) or self._mark("sub", text) or super().lowered(text)

    def lifted(self, text: str) -> str:
        text = unicodedata.normalize("NFKC", text)
        return _in_glyphs(text, _RAISED) or self._mark("sup", text) or super().lifted(text)

    def _mark(self, kind: str, text: str) -> str:
        return f"{_MARKS[kind]}{self.name(text)}{_END}" * self._marked

    def infix(self, formula: Infix, first: bool) -> str:
        return super().infix(formula, first and not isinstance(formula.operands[0], Number))


write = LabelStyle()
number = write.number
_short = LabelStyle(digits=3).number


def counted(count: float, noun: str) -> str:
    """Write "1 other" or "1,024 others"."""
    return (
        f"{count:,.0f} {noun}{'s' * (count != 1)}" if count < 1e12 else f"{_short(count)} {noun}s"
    )


def is_listed(array: Any) -> bool:
    """Tell whether ``summary`` gives every element."""
    return bool(np.size(array) <= 4)


def summary(array: Any) -> list[str]:
    """Describe an array in a few short rows: its elements if few, or else its range.

    >>> summary(np.array([[1.0, -2.0], [0.5, 4.0]]))
    ['[[1, −2],', '[0.5, 4]]']
    >>> summary(np.array([1.0, 2.0, 3.0, 4.0, np.nan]))
    ['1 … 4', '1 NaN']
    """
    values = np.asarray(array, float)
    if values.size == 0:
        return ["[]"]
    if is_listed(values):
        text = _nested(values, _short if values.size > 1 else number)
        return (
            text.replace("], ", "],\n").split("\n")
            if values.size > 2 and values.shape[-1] > 1
            else [text]
        )
    finite = np.isfinite(values)
    if finite.all():
        return [_range(values)]
    counts = {"NaN": np.isnan(values).sum(), "inf": np.isinf(values).sum()}
    broken = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    rest = values[finite]
    return [_range(rest), broken] if rest.size else [broken]


def _range(values: Any) -> str:
    low, high = values.min(), values.max()
    return f"all {_short(low)}" if low == high else f"{_short(low)} … {_short(high)}"


def _nested(values: Any, style: Any) -> str:
    if values.ndim == 0:
        return str(style(float(values)))
    return f"[{', '.join(_nested(part, style) for part in values)}]"
