"""Rows and grids as Graphviz's HTML-like tables. This is the only place where text becomes DOT."""

import html
import itertools
import re
import textwrap
from collections.abc import Sequence

import numpy as np

from tinygrad_rl.drawing.grids import Grid
from tinygrad_rl.drawing.output import palette
from tinygrad_rl.drawing.output.palette import INK
from tinygrad_rl.drawing.picture import Row
from tinygrad_rl.typesetting.labels import runs
from tinygrad_rl.typesetting.style import printable

_STACKED_WIDTH = 20  # characters
_SIGNS = "+−⊙⊗·="
_DEPTHS = {"(": 1, ")": -1, "[": 5, "]": -5}  # so that an index stays whole
_BREAKABLE = re.compile(rf"(?<![{_SIGNS}]) (?!axis=)|(?<=\))[/\[]|(?<=\])·")
_DIGIT_WIDTH = 7.4  # points
#: A heat map's cell is a square with a side in this range, and the map about this wide, in points.
_SMALLEST_CELL, _LARGEST_CELL, _MAP_WIDTH, _MAP_HEIGHT = 3, 12, 110, 60


def table(body: str, padding: int, attributes: str = "") -> str:
    """Return a table with no lines."""
    return (
        f'<table border="0" cellborder="0" cellspacing="0" cellpadding="{padding}"{attributes}>'
        f"{body}</table>"
    )


def styled(text: str, colour: str, *, size: int | None = None, bold: bool = False) -> str:
    """Return markup that shows the text letter for letter, and what cannot be printed as \\n."""
    markup = ""
    for piece, kind in runs(text) or [(" ", "")]:
        piece = html.escape(printable(piece)).replace("\\", "\\\\")  # or \N would be expanded
        markup += f"<{kind}>{piece}</{kind}>" if kind else piece
    point_size = f' point-size="{size}"' if size else ""
    return f'<font color="{colour}"{point_size}>{f"<b>{markup}</b>" if bold else markup}</font>'


def label_of(
    lines: Sequence[Row], size: int | None = None, padding: int = 1, name: str = ""
) -> str:
    """Return the label of a box or an arrow. In an SVG, its grids have ids that follow ``name``."""
    centred = any(line.stacked for line in lines)
    rows = "".join(_row(line, size, centred, f"{name}_{k}") for k, line in enumerate(lines))
    return f"<{table(rows, padding)}>"


def broken(text: str, longest: int | None) -> list[str]:
    """Break a formula near its middle, before a sign and inside few brackets, until it fits.

    >>> broken("(softmax(z) − onehot(t))/3", 18)
    ['(softmax(z)', '− onehot(t))/3']
    """
    if longest is None or len(text) <= longest:
        return [text]
    depths = list(itertools.accumulate(_DEPTHS.get(c, 0) for c in text))

    def cost(k: int) -> float:
        if text[k - 2 : k] == "]:" or text[k - 1 : k + 2] == "] =":  # after the place of an element
            return 0
        is_operator = text[k] == "/" or text[k + 1] in _SIGNS
        return 6 * depths[k - 1] + abs(k - len(text) / 2) + 5 * (not is_operator)

    places = [k for k in range(6, len(text) - 5) if _BREAKABLE.match(text, k) and depths[k - 1] < 5]
    if not places:
        return [text]
    k = min(places, key=cost)
    return broken(text[:k], longest) + broken(text[k:].lstrip(), longest)


def _row(line: Row, size: int | None, centred: bool, name: str) -> str:
    size = size or (12 if line.role == "note" else None)
    pen = f' bgcolor="{palette.MARKER}"' if line.marked else ""
    bold = line.bold or line.marked
    colour = palette.UNSEEN if line.veiled else INK[line.role]
    if not line.symbol:
        longest = _STACKED_WIDTH if line.stacked else line.longest
        is_prose = longest and line.role == "note"
        rows = textwrap.wrap(line.text, longest or 0) if is_prose else broken(line.text, longest)
        texts = (styled(row, colour, size=size, bold=bold) for row in rows)
        return "".join(f'<tr><td colspan="2"{pen}>{text}</td></tr>' for text in texts)
    ink = INK["name" if line.role == "value" else line.role]
    symbol = styled(line.symbol, ink, size=size, bold=bold)
    if line.grid:
        cell = f'<td cellpadding="2" id="{name}_{line.role}" tooltip="-">{_grid(line.grid, line)}'
        return f'<tr><td align="right" cellpadding="3"{pen}>{symbol}</td>{cell}</td></tr>'
    number = styled(f" = {line.text}", colour, size=size, bold=bold)
    if centred:
        rows = [symbol, number] if line.stacked else [symbol + number]
        return "".join(f'<tr><td colspan="2"{pen}>{row}</td></tr>' for row in rows)
    return f'<tr><td align="right"{pen}>{symbol}</td><td align="left"{pen}>{number}</td></tr>'


def _grid(grid: Grid, line: Row) -> str:
    """Return the cells, with a gap between planes. Below a heat map stands its range."""
    planes, height, width = grid.cells.shape
    fills = palette.shades(grid.cells, line.role == "gradient", pale=grid.texts is not None)
    ink = palette.UNSEEN if line.veiled else INK[line.role]
    fills = np.full(fills.shape, palette.EMPTY) if line.veiled else fills
    side = min(_MAP_WIDTH // (planes * width), max(_MAP_HEIGHT // height, _SMALLEST_CELL))
    side = int(np.clip(side, _SMALLEST_CELL, _LARGEST_CELL))
    if grid.texts is not None:
        side = 10 + round(_DIGIT_WIDTH * max(map(len, grid.texts.flat)))
    rows = []
    for i in range(height):
        parts = (
            "".join(_cell(grid, (k, i, j), fills[k, i, j], side, ink) for j in range(width))
            for k in range(planes)
        )
        rows.append("<tr>" + '<td width="5" border="0"></td>'.join(parts) + "</tr>")
    if grid.texts is not None:
        return f'<table border="0" cellspacing="1" cellpadding="2">{"".join(rows)}</table>'
    size = f'width="{(side * width + 5) * planes - 5}" height="{side * height}"'
    cells = table("".join(rows), 0, f' fixedsize="true" {size} align="left"')
    below = (styled(text, ink, size=12) for text in (line.text, grid.remark) if text)
    return table("".join(f'<tr><td align="left">{x}</td></tr>' for x in (cells, *below)), 0)


def _cell(grid: Grid, at: tuple[int, int, int], fill: str, side: int, ink: str) -> str:
    if grid.marked[at]:  # a heat map must show through
        fill = palette.MARKER if grid.texts is not None else palette.under_marker(fill)
    if grid.texts is None:
        return f'<td width="{side}" height="{side}" fixedsize="true" bgcolor="{fill}"></td>'
    text = styled(grid.texts[at], ink, size=13)
    return f'<td width="{side}" bgcolor="{fill}">{text}</td>'
