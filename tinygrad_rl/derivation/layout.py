"""A worked text as blocks of prose, equations and tables, and its form in each medium."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from tinygrad_rl.derivation.formula import Formula, Words
from tinygrad_rl.derivation.latex import Latex
from tinygrad_rl.derivation.typeset import TEXT, Ascii, Html, Style, in_ascii
from tinygrad_rl.errors import ArgumentError

_WIDEST = 88
_CELL = "padding:.15em .3em;border:0;vertical-align:baseline"

T = TypeVar("T")
#: Words and formulas in turn.
Phrase: TypeAlias = Sequence[str | Formula]


class Line(NamedTuple):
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
    lines: Sequence[Line]
    indent: int = 2


@dataclass
class Table:
    """The first row is the head. The first column is aligned left, and the others right."""

    rows: Sequence[Sequence[str | Formula]]


Block: TypeAlias = Prose | Equations | Table


def abridged(items: Sequence[T], most: int, lines_of: Callable[[T], list[Line]]) -> list[Line]:
    """Return the lines of some items. Of too many, only the first and last are written."""
    if len(items) <= max(most, 3):
        return [line for item in items for line in lines_of(item)]
    first, last = items[: max(most // 2, 1)], items[-max((most - 1) // 2, 1) :]
    gap = Line(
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


def _text_lines(block: Block, style: Style) -> Iterable[str]:
    if isinstance(block, Prose):
        yield "\n" * block.heading + "".join(map(style, block.phrase)).rstrip()
    elif isinstance(block, Table):
        cells = [list(map(style, row)) for row in block.rows]
        first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
        for name, *row in cells:
            yield "   ".join([f"  {name:{first}}", *map(str.rjust, row, widths)]).rstrip()
    else:
        lefts = [style(line.left) if line.left else "" for line in block.lines]
        width = block.indent + max(map(len, lefts))
        for left, line in zip(lefts, block.lines, strict=True):
            right = _right_side(line, style)
            note = "".join(map(style, line.note))
            yield f"{left:>{width}} {style(line.relation) or ' '} {right}        {note}".rstrip()


def height_of(blocks: Iterable[Block]) -> int:
    """Return how many lines some blocks take as text."""
    return sum(1 + line.count("\n") for block in blocks for line in _text_lines(block, TEXT))


def _right_side(line: Line, style: Style) -> str:
    """Join the steps of a line, but for those that say nothing new."""
    right = list(line.right)
    if len(right) == 3 and len(" = ".join(map(TEXT, right))) > _WIDEST:
        del right[1]  # formula = numbers = result is too long, and the numbers matter least
    steps = dict.fromkeys(map(style, right))
    if line.left and len(steps) > 1 and line.relation == "=":
        steps.pop(style(line.left), None)
    return " = ".join(steps)


def _latex_phrase(phrase: Phrase, style: Latex) -> str:
    return "".join(style(part) if isinstance(part, str) else f"${style(part)}$" for part in phrase)


def _latex_block(block: Block, style: Latex) -> str:
    if isinstance(block, Prose):
        return "\\par\\medskip\\noindent " * block.heading + _latex_phrase(block.phrase, style)
    if isinstance(block, Table):
        head, *body = (
            " & ".join(style.inline_words(c) if isinstance(c, str) else style(c) for c in row)
            for row in block.rows
        )
        columns = "l" + "r" * (len(block.rows[0]) - 1)
        rows = " \\\\\n".join(body)
        return f"\\[\\begin{{array}}{{{columns}}}\n{head} \\\\ \\hline\n{rows}\n\\end{{array}}\\]"
    lines = []
    for line in block.lines:
        relation = {"←": r"\leftarrow", "": r"\quad"}.get(line.relation, line.relation)
        left, right = style(line.left) if line.left else "", _right_side(line, style)
        note = rf" \qquad \text{{{_latex_phrase(line.note, style)}}}" if line.note else ""
        lines.append(f"{left} &{relation} {right}{note}".lstrip())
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
                f"{line.relation or '&emsp;'} {_right_side(line, style)}"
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

    def text(self, *, ascii: bool = False, digits: int = 4) -> str:
        """Return plain text, with numbers to so many significant digits."""
        style = (Ascii if ascii else Style)(_checked(digits))
        lines = (line for block in self.blocks() for line in _text_lines(block, style))
        return "\n".join(lines).lstrip("\n")

    def latex(self, *, document: bool = False, digits: int = 4) -> str:
        """Return LaTeX that needs amsmath and amssymb, or a whole document."""
        style = Latex(_checked(digits))
        body = "\n".join(_latex_block(block, style) for block in self.blocks())
        return _DOCUMENT % body if document else body

    def html(self, *, digits: int = 4) -> str:
        """Return a fragment of HTML that needs no script or style sheet."""
        style = Html(_checked(digits))
        body = "".join(_html_block(block, style) for block in self.blocks())
        return f'<div class="tex2jax_ignore mathjax_ignore" style="font-family:serif">{body}</div>'

    def console_text(self, *, digits: int = 4) -> str:
        """Return the text, in ASCII if stdout cannot show the mathematics."""
        text = self.text(digits=digits)
        return text if _fits(text, sys.stdout) else self.text(ascii=True, digits=digits)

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
