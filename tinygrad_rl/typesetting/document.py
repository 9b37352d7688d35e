"""A worked text as blocks of prose, equations and tables, and its form in each medium."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.typesetting.formula import Formula, Words
from tinygrad_rl.typesetting.latex import Latex
from tinygrad_rl.typesetting.line_breaking import (
    NOTE_GAP,
    Phrase,
    equation_rows,
    phrase_rows,
    table_parts,
)
from tinygrad_rl.typesetting.style import BREAK, Ascii, Html, Style, in_ascii

#: The widths, in digits, of text, of the text of an ``article``, and of our own document.
WIDTH, _ARTICLE, _PAGE = 100, 69, 96
_LEAST_WIDTH = 40
_TABLE_ROWS = 30  # a LaTeX array cannot run on to the next page
_CELL = "padding:.15em .3em;border:0;vertical-align:baseline"

T = TypeVar("T")


class Equation(NamedTuple):
    """``left = right[0] = right[1]``, then a note. With no left side, it goes on from above."""

    left: Formula | None
    right: Sequence[Formula]
    note: Phrase = ()
    relation: str = "="


@dataclass
class Prose:
    phrase: Phrase
    #: Whether it starts a new part, with some room above.
    heading: bool = False


@dataclass
class Equations:
    lines: Sequence[Equation]
    indent: int = 2


@dataclass
class Table:
    """The first row is the head. The first column is aligned left, and the others right."""

    rows: Sequence[Sequence[str | Formula]]


Block: TypeAlias = Prose | Equations | Table


def abridged(
    items: Sequence[T], most: int, lines_of: Callable[[T], list[Equation]]
) -> list[Equation]:
    """Return the lines of some items. Of too many, only the first and last are written."""
    if len(items) <= max(most, 3):
        return [line for item in items for line in lines_of(item)]
    first, last = items[: max(most // 2, 1)], items[-max((most - 1) // 2, 1) :]
    gap = Equation(
        None, [Words(f"… {len(items) - len(first) - len(last):,} more steps …")], relation=""
    )
    return [*abridged(first, most, lines_of), gap, *abridged(last, most, lines_of)]


def _fits(text: str, stream: Any) -> bool:
    try:
        text.encode(getattr(stream, "encoding", None) or "utf-8")
    except UnicodeEncodeError:
        return False
    return True


def for_console(text: str, stream: Any = None) -> str:
    """Return a text as it is, or in ASCII if a stream, by default stdout, cannot take it."""
    return text if _fits(text, stream or sys.stdout) else in_ascii(text)


def _whole(formula: str | Formula | None, style: Style) -> str:
    return style(formula).replace(BREAK, "") if formula else ""


def _said(phrase: Phrase, style: Style) -> str:
    return "".join(_whole(part, style) for part in phrase)


def _text_lines(block: Block, style: Style, width: int) -> Iterable[str]:
    if isinstance(block, Prose):
        yield from [""] * block.heading
        for k, part in enumerate(phrase_rows(block.phrase, style, width - 1)):
            yield "  " * (k > 0) + _said(part, style).rstrip()
    elif isinstance(block, Table):
        cells = [[_whole(cell, style) for cell in row] for row in block.rows]
        for k, table in enumerate(table_parts(cells, style, width)):
            yield from [""] * (k > 0)
            first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
            for name, *rest in table:
                yield "   ".join([f"  {name:{first}}", *map(str.rjust, rest, widths)]).rstrip()
    else:
        lefts = [_whole(line.left, style) for line in block.lines]
        indent = block.indent + max(map(len, lefts))
        for left, line in zip(lefts, block.lines, strict=True):
            sign = style(line.relation) or " "
            rows = equation_rows(
                _steps(line, style), line.note, style, width - indent + 1 - len(sign)
            )
            for k, row in enumerate(rows):
                start = (
                    f"{left:>{indent}} {sign}" if k == 0 else f"{'':{indent}} {'= '[row.continues]}"
                )
                gap = " " * NOTE_GAP if row.text else ""
                yield f"{start} {row.text}{gap}{_said(row.note, style)}".rstrip()


def height_of(blocks: Iterable[Block]) -> int:
    """Return how many lines some blocks take as text of the usual width."""
    return sum(1 for block in blocks for _ in _text_lines(block, Style(breaks=True), WIDTH))


def _steps(line: Equation, style: Style) -> list[str]:
    """Return the steps of a line, but for those that say nothing new."""
    steps = dict.fromkeys(map(style, line.right))
    if line.left and len(steps) > 1 and line.relation == "=":
        steps.pop(style(line.left), None)
    return list(steps)


def _latex_phrase(phrase: Phrase, style: Latex) -> str:
    parts = (
        style(part) if isinstance(part, str) else f"${_whole(part, style)}$" for part in phrase
    )
    return "".join(parts)


def _latex_table(cells: Sequence[Sequence[str]]) -> Iterable[str]:
    head, *body = map(" & ".join, cells)
    columns = "l" + "r" * (len(cells[0]) - 1)
    for start in range(0, len(body), _TABLE_ROWS):
        rows = " \\\\\n".join(body[start : start + _TABLE_ROWS])
        yield (
            f"\\[\\renewcommand{{\\arraystretch}}{{1.3}}\\begin{{array}}{{{columns}}}\n"
            f"{head} \\\\ \\hline\n{rows}\n\\end{{array}}\\]"
        )


def _latex_block(block: Block, style: Latex, width: int) -> str:
    if isinstance(block, Prose):
        return "\\par\\medskip\\noindent " * block.heading + _latex_phrase(block.phrase, style)
    if isinstance(block, Table):
        cells = [
            [style.inline_words(c) if isinstance(c, str) else _whole(c, style) for c in row]
            for row in block.rows
        ]
        return "\n".join(x for part in table_parts(cells, style, width) for x in _latex_table(part))
    lefts = [_whole(line.left, style) for line in block.lines]
    room = width - max(map(style.width, lefts))
    lines = []
    for left, line in zip(lefts, block.lines, strict=True):
        relation = {"←": r"\leftarrow", "": r"\quad"}.get(line.relation, line.relation)
        for k, row in enumerate(equation_rows(_steps(line, style), line.note, style, room)):
            start = f"{left} &{relation}" if k == 0 else r"&\quad {}" if row.continues else "&="
            gap = r" \qquad " if row.text else ""
            note = rf"{gap}\text{{{_latex_phrase(row.note, style)}}}" if row.note else ""
            lines.append(f"{start} {row.text}{note}".lstrip())
    return "\\begin{align*}\n" + " \\\\\n".join(lines) + "\n\\end{align*}"


def _html_block(block: Block, style: Html) -> str:
    def cell(content: str, side: str) -> str:
        return f'<td style="text-align:{side};{_CELL}">{content}</td>'

    if isinstance(block, Prose):
        above = ".9em" if block.heading else ".3em"
        return f'<p style="margin:{above} 0 .3em">{"".join(map(style, block.phrase))}</p>'
    if isinstance(block, Table):
        rows = [
            cell(style(name), "left") + "".join(cell("&emsp;" + style(c), "right") for c in row)
            for name, *row in block.rows
        ]
    else:
        rows = [
            cell(style(line.left) if line.left else "", "right;white-space:nowrap")
            + cell(
                f"{line.relation or '&emsp;'} {' = '.join(_steps(line, style))}"
                + (f"&emsp;&emsp;{''.join(map(style, line.note))}" if line.note else ""),
                "left",
            )
            for line in block.lines
        ]
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    return f'<table style="border-collapse:collapse;font-size:1em;margin:0 0 0 1em">{body}</table>'


_DOCUMENT = r"""\documentclass[fleqn]{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage{amsmath,amssymb}
\allowdisplaybreaks
\pagestyle{empty}
\begin{document}
\noindent
%s
\end{document}
"""


class Worked:
    """Something that writes itself out: for a console, for LaTeX and for a notebook."""

    def blocks(self) -> Sequence[Block]:
        """Return the content, which is the same in every medium."""
        raise NotImplementedError

    def text(self, *, ascii: bool = False, digits: int = 4, width: int = WIDTH) -> str:
        """Return plain text, with so many significant digits and characters a line."""
        style = (Ascii if ascii else Style)(_checked(digits), breaks=True)
        width = whole("width", width, _LEAST_WIDTH)
        lines = (line for block in self.blocks() for line in _text_lines(block, style, width))
        return "\n".join(lines).lstrip("\n")

    def latex(self, *, document: bool = False, digits: int = 4, width: int | None = None) -> str:
        """Return LaTeX that needs amsmath and amssymb, or a whole document.

        ``width`` is how many digits fit on a line: by default, those of the page.
        """
        style = Latex(_checked(digits), breaks=True)
        usual = _PAGE if document else _ARTICLE
        width = whole("width", usual if width is None else width, _LEAST_WIDTH)
        body = "\n".join(_latex_block(block, style, width) for block in self.blocks())
        return _DOCUMENT % body if document else body

    def html(self, *, digits: int = 4) -> str:
        """Return a fragment of HTML that needs no script or style sheet."""
        style = Html(_checked(digits))
        body = "".join(_html_block(block, style) for block in self.blocks())
        return f'<div class="tex2jax_ignore mathjax_ignore" style="font-family:serif">{body}</div>'

    def console_text(self, *, ascii: bool = False, digits: int = 4) -> str:
        """Return text as wide as the terminal, in ASCII if stdout cannot show the mathematics."""
        on_terminal = sys.stdout is not None and sys.stdout.isatty()
        width = max(shutil.get_terminal_size().columns, _LEAST_WIDTH) if on_terminal else WIDTH
        text = self.text(ascii=ascii, digits=digits, width=width)
        return (
            text if _fits(text, sys.stdout) else self.text(ascii=True, digits=digits, width=width)
        )

    def __repr__(self) -> str:
        return self.console_text()

    def _repr_html_(self) -> str:
        return self.html()

    def _repr_latex_(self) -> str:
        return self.latex()


def _checked(digits: int) -> int:
    if not isinstance(digits, int) or not 1 <= digits <= 17:
        raise ArgumentError(f"digits must be a whole number from 1 to 17, and got {digits!r}.")
    return digits
