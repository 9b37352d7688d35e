"""What gives a derivation or a sheet its ``text``, ``latex`` and ``html``."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.typesetting.document import Block
from tinygrad_rl.typesetting.latex import DOCUMENT, Latex, latex_of
from tinygrad_rl.typesetting.markup import Html, html_of
from tinygrad_rl.typesetting.style import Ascii, Style
from tinygrad_rl.typesetting.text import WIDTH, fits_console, text_lines

#: The widths, in digits, of the text of an ``article`` and of our own document.
_ARTICLE, _PAGE = 69, 96
_LEAST_WIDTH = 40


class Worked:
    """Something that writes itself out: for a console, for LaTeX and for a notebook."""

    def blocks(self) -> Sequence[Block]:
        """Return the content, which is the same in every medium."""
        raise NotImplementedError

    def questions(self) -> Sequence[Block]:
        """Return what is given, with a blank for all that is to be worked out."""
        raise NotImplementedError

    def without_answers(self) -> "Worked":
        """Return the same as an exercise: what is given stays, and the rest becomes blanks."""
        return Page(self.questions())

    def text(self, *, ascii: bool = False, digits: int = 4, width: int = WIDTH) -> str:
        """Return plain text, with so many significant digits and characters a line."""
        style = (Ascii if ascii else Style)(_checked(digits), breaks=True)
        width = whole("width", width, _LEAST_WIDTH)
        lines = (line for block in self.blocks() for line in text_lines(block, style, width))
        return "\n".join(lines).lstrip("\n")

    def latex(self, *, document: bool = False, digits: int = 4, width: int | None = None) -> str:
        """Return LaTeX that needs amsmath and amssymb, or a whole document.

        ``width`` is how many digits fit on a line: by default, those of the page.
        """
        style = Latex(_checked(digits), breaks=True)
        usual = _PAGE if document else _ARTICLE
        width = whole("width", usual if width is None else width, _LEAST_WIDTH)
        body = "\n".join(latex_of(block, style, width) for block in self.blocks())
        return DOCUMENT % body if document else body

    def html(self, *, digits: int = 4) -> str:
        """Return a fragment of HTML that needs no script or style sheet."""
        style = Html(_checked(digits))
        body = "".join(html_of(block, style) for block in self.blocks())
        return f'<div class="tex2jax_ignore mathjax_ignore" style="font-family:serif">{body}</div>'

    def console_text(self, *, ascii: bool = False, digits: int = 4) -> str:
        """Return text as wide as the terminal, in ASCII if stdout cannot show the mathematics."""
        on_terminal = sys.stdout is not None and sys.stdout.isatty()
        width = max(shutil.get_terminal_size().columns, _LEAST_WIDTH) if on_terminal else WIDTH
        text = self.text(ascii=ascii, digits=digits, width=width)
        return text if fits_console(text) else self.text(ascii=True, digits=digits, width=width)

    def __repr__(self) -> str:
        return self.console_text()

    def _repr_html_(self) -> str:
        return self.html()

    def _repr_latex_(self) -> str:
        return self.latex()


@dataclass(repr=False)
class Page(Worked):
    """Blocks that are already written."""

    content: Sequence[Block]

    def blocks(self) -> Sequence[Block]:
        return self.content

    questions = blocks


def _checked(digits: int) -> int:
    if not isinstance(digits, int) or not 1 <= digits <= 17:
        raise ArgumentError(f"digits must be a whole number from 1 to 17, and got {digits!r}.")
    return digits
