"""Breaking equations, sentences and tables into rows that fit a terminal or a page.

Widths are in digits, and a style says how many of them a piece of its own text takes.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from tinygrad_rl.typesetting.document import Equation, Phrase
from tinygrad_rl.typesetting.formula import Formula
from tinygrad_rl.typesetting.style import BREAK, Style

T = TypeVar("T")

#: However long the left side of an equation is, the right side gets this much room.
_LEAST_ROOM = 24
#: The room for an equals sign with its spaces, and before a note.
_SIGN, NOTE_GAP = 3, 8


class Segment(NamedTuple):
    """What stands on one line to the right of an equation's sign."""

    text: str
    #: Whether it goes on with the formula above, and so has no sign.
    continues: bool = False
    note: Phrase = ()


def _packed(items: Sequence[T], widths: Sequence[float], room: float) -> Iterator[list[T]]:
    """Yield the items in rows, each as full as it can be and with at least one."""
    row: list[T] = []
    used = 0.0
    for item, width in zip(items, widths, strict=True):
        if row and used + width > room:
            yield row
            row, used = [], 0.0
        row.append(item)
        used += width
    yield row


def unbroken(style: Style, *parts: str | Formula | None) -> str:
    """Spell some parts on one line."""
    return "".join(style(part) for part in parts if part).replace(BREAK, "")


def _width(phrase: Phrase, style: Style) -> float:
    return sum(style.width(style(part)) for part in phrase)


def phrase_rows(phrase: Phrase, style: Style, room: float) -> list[Phrase]:
    """Break a sentence after its spaces. A formula in it stays whole."""
    if _width(phrase, style) <= room:
        return [phrase]
    words: list[list[str | Formula]] = [[]]
    for part in phrase:
        for piece in re.split(r"(?<= )(?! )", part) if isinstance(part, str) else [part]:
            words[-1].append(piece)
            if isinstance(piece, str) and piece.endswith(" "):
                words.append([])
    rows = _packed(words, [_width(word, style) for word in words], room)
    return [[part for word in row for part in word] for row in rows]


def equation_rows(equation: Equation, style: Style, room: float) -> list[Segment]:
    """Break ``a = b = c`` at its equals signs, and a step that is still too long at + and ·."""
    room, note = max(room - _SIGN, _LEAST_ROOM), equation.note
    rows: list[Segment] = []
    backward = equation.sides(style)[::-1]  # so that a result stays with the numbers that give it
    runs = _packed(backward, [style.width(step) + _SIGN for step in backward], room + _SIGN)
    for run in reversed(list(runs)):
        text = " = ".join(reversed(run))
        pieces = text.split(BREAK)
        if style.width(text) <= room:
            pieces = ["".join(pieces)]
        parts = _packed(pieces, list(map(style.width, pieces)), room)
        rows += [Segment("".join(part).strip(), k > 0) for k, part in enumerate(parts)]
    if style.width(rows[-1].text) + NOTE_GAP + _width(note, style) <= room:
        return [*rows[:-1], rows[-1]._replace(note=note)]
    notes = phrase_rows(note, style, room) if note else []
    return rows + [Segment("", True, part) for part in notes]


def table_parts(cells: Sequence[Sequence[str]], style: Style, room: float) -> list[list[list[str]]]:
    """Cut a table that is too wide into narrower ones, each with the first column."""
    first, *widths = (max(map(style.width, column)) + 3 for column in zip(*cells, strict=True))
    groups = _packed(range(1, len(widths) + 1), widths, room - first + 1)
    return [[[row[0], *(row[k] for k in group)] for row in cells] for group in groups]
