"""Colours. Hue gives a gradient's sign, and depth its size.

Orange against blue stays apart in the common kinds of colour blindness. In greyscale, depth and
line width still give the size, and dashes the sign.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from tinygrad_rl.drawing.picture import Role

FONT = "DejaVu Sans,Verdana,sans-serif"  # Verdana is as wide, for readers of an SVG without DejaVu
#: The page tells the roles of text apart by these colours, so no two may be the same.
INK: dict[Role, str] = {
    "name": "#111827",
    "value": "#1f2937",
    "gradient": "#4c1d95",
    "note": "#4b5563",
    "finding": "#a1005e",
}
LINE, FAINT, EMPTY, PAPER = "#6b7280", "#b6bcc6", "#eff1f3", "#ffffff"
MARKER, UNSEEN = "#ffe566", "#ffffff00"
POSITIVE, NEGATIVE, UNSIGNED = "#dd6412", "#2171b5", "#6d5bb0"
MEANINGS = {
    POSITIVE: "positive",
    NEGATIVE: "negative",
    UNSIGNED: "largest in a tensor",
    INK["finding"]: "inf or NaN",
}
VALUE_MEANINGS = {"#334155": "positive", "#0d9488": "negative"}

#: Sizes that are this many powers of ten below the largest get the palest colour.
DECADES = 3


def blend(colour: str, share: float) -> str:
    """Return a colour thinned with white.

    >>> blend("#000000", 0.2)
    '#cccccc'
    """
    return "#" + "".join(f"{round(255 + (c - 255) * share):02x}" for c in bytes.fromhex(colour[1:]))


def under_marker(colour: str) -> str:
    """Return a colour as it looks under the highlighter pen."""
    pairs = zip(bytes.fromhex(colour[1:]), bytes.fromhex(MARKER[1:]), strict=True)
    return "#" + "".join(f"{round((0.4 + 0.6 * c / 255) * pen):02x}" for c, pen in pairs)


def hue_of(gradient: float, signed: bool = True) -> str:
    """Return the full colour of a gradient."""
    if not math.isfinite(gradient):
        return INK["finding"]
    return UNSIGNED if not signed else NEGATIVE if gradient < 0 else POSITIVE


def shades(cells: Any, gradient: bool, *, pale: bool) -> Any:
    """Return a colour for each cell of a grid, in proportion to its size. Text needs them pale."""
    positive, negative = (POSITIVE, NEGATIVE) if gradient else VALUE_MEANINGS
    largest = np.abs(cells[np.isfinite(cells)]).max(initial=0.0) or 1.0
    depth = 0.42 if pale else 0.85

    def shade(x: float) -> str:
        if not math.isfinite(x):
            return blend(INK["finding"], depth)
        if (pale and not gradient) or (not pale and abs(x) < 0.03 * largest):
            return EMPTY
        return blend(negative if x < 0 else positive, depth * abs(x) / largest)

    return np.array(list(map(shade, cells.ravel().tolist()))).reshape(cells.shape)


class Scale:
    """Sizes from 0 to 1, by their logarithm, among the gradients of one picture."""

    def __init__(self, gradients: Iterable[float | None]) -> None:
        self.largest = max((abs(g) for g in gradients if g and math.isfinite(g)), default=1.0)

    def __call__(self, gradient: float) -> float:
        if not math.isfinite(gradient):
            return 1.0
        below = math.log10(self.largest) - math.log10(abs(gradient))
        return min(1.0, max(0.0, 1 - below / DECADES))
