"""A document as lines of plain text."""

import sys
from collections.abc import Iterable
from typing import Any

from tinygrad_rl.typesetting.document import Block, Prose, Table
from tinygrad_rl.typesetting.line_breaking import (
    NOTE_GAP,
    equation_rows,
    phrase_rows,
    table_parts,
    unbroken,
)
from tinygrad_rl.typesetting.style import Style, in_ascii

WIDTH = 100  # characters


def fits_console(text: str, stream: Any = None) -> bool:
    """Tell whether a stream, by default stdout, can encode a text."""
    try:
        text.encode(getattr(stream or sys.stdout, "encoding", None) or "utf-8")
    except UnicodeEncodeError:
        return False
    return True


def for_console(text: str, stream: Any = None) -> str:
    """Return a text as it is, or in ASCII if the stream cannot take it."""
    return text if fits_console(text, stream) else in_ascii(text)


def text_lines(block: Block, style: Style, width: int) -> Iterable[str]:
    """Yield the lines of one block."""
    if isinstance(block, Prose):
        yield from [""] * block.heading
        for k, part in enumerate(phrase_rows(block.phrase, style, width - 1 - 2 * block.listed)):
            yield "  " * (k > 0 or block.listed) + unbroken(style, *part).rstrip()
    elif isinstance(block, Table):
        cells = [[unbroken(style, cell) for cell in row] for row in block.rows]
        for k, table in enumerate(table_parts(cells, style, width)):
            yield from [""] * (k > 0)
            first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
            for name, *rest in table:
                yield "   ".join([f"  {name:{first}}", *map(str.rjust, rest, widths)]).rstrip()
    else:
        lefts = [unbroken(style, line.left) for line in block.lines]
        indent = block.indent + max(map(len, lefts))
        for left, line in zip(lefts, block.lines, strict=True):
            sign = style(line.relation) or " "
            rows = equation_rows(line, style, width - indent + 1 - len(sign))
            for k, row in enumerate(rows):
                start = (
                    f"{left:>{indent}} {sign}" if k == 0 else f"{'':{indent}} {'= '[row.continues]}"
                )
                gap = " " * NOTE_GAP if row.text else ""
                yield f"{start} {row.text}{gap}{unbroken(style, *row.note)}".rstrip()


def height_of(blocks: Iterable[Block]) -> int:
    """Return how many lines some blocks take as text of the usual width."""
    return sum(1 for block in blocks for _ in text_lines(block, Style(breaks=True), WIDTH))
