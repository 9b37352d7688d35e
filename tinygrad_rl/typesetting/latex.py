"""A document as LaTeX that pdflatex compiles with amsmath and amssymb, whatever names hold."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from tinygrad_rl.typesetting.document import Block, Phrase, Prose, Table
from tinygrad_rl.typesetting.formula import Call, Formula, Joined, Number, Partial, Symbol, Values
from tinygrad_rl.typesetting.line_breaking import equation_rows, table_parts, unbroken
from tinygrad_rl.typesetting.style import BREAK, SIGNS, Style, greek_name, superscript

DOCUMENT = r"""\documentclass[fleqn]{article}
\usepackage[a4paper,margin=15mm]{geometry}
\usepackage{amsmath,amssymb}
\allowdisplaybreaks
\pagestyle{empty}
\begin{document}
\noindent
%s
\end{document}
"""
_TABLE_ROWS = 30  # an array cannot run on to the next page
_LONGEST_ROOT = 40  # nor can what is under a root run on to the next line

_MOST_CELLS, _WIDEST_MATRIX = 10, 50  # nor can a matrix, which amsmath gives ten columns
_MATRIX = re.compile(r"\\begin\{bmatrix\}(.*?)\\end\{bmatrix\}")
_CAPITALS = "ΓΔΘΛΞΠΣΥΦΨΩ"  # LaTeX has no command for those that look like Latin letters
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0304\u0307\u0308\u030c", "`'^~=.\"v", strict=True))
_SHIFTS = {"<super>": "^", "<sub>": "_"}
_MATH_ACCENTS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0307": "dot"}
_ESCAPED = {
    **{c: "\\" + c for c in "#%&_{}"},
    "$": r"{\char36}",
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "-": "-{}",
}


#: In Computer Modern, with the space around an operator, where a digit is 1 wide.
_WIDTHS = {
    **dict.fromkeys(("+", r"\times"), 2.45),
    **dict.fromkeys(("(", ")", ",", " ", "t", "r", "s", "f"), 0.8),
    **dict.fromkeys((".", "'", "i", "l"), 0.56),
    **dict.fromkeys((r"\text", "$", BREAK), 0.0),
    **dict.fromkeys("wmDEHLMNOQUWXY", 1.55),
    **dict.fromkeys((r"\checkmark", r"\Delta"), 1.7),
    **dict.fromkeys("0123456789", 1.0),
    " - ": 2.45,
    " + ": 2.45,
    " = ": 2.7,
    r" \cdot ": 1.45,
    "-": 1.56,
    r"\sum": 2.9,
    r"\qquad": 4.0,
    r"\ldots": 2.7,
}
_TOKEN = re.compile(r" \\cdot | [-+=] |\\[A-Za-z]+|\\?.", re.DOTALL)


def _width(tokens: Iterator[str]) -> float:
    """Estimate the width of the tokens up to the end of their group."""
    total = 0.0
    for token in tokens:
        if token == "}":
            break
        if token == r"\frac":
            total += max(_argument_width(tokens), _argument_width(tokens)) + 0.5
        elif token in ("_", "^"):
            total += 0.8 * _argument_width(tokens)
        else:
            total += _width(tokens) if token == "{" else _WIDTHS.get(token, 1.1)
    return total


def _argument_width(tokens: Iterator[str]) -> float:
    return _width(tokens) if next(tokens, "") == "{" else 1.0


def _in_mathematics(character: str) -> str | None:
    if character in SIGNS:
        return SIGNS[character][1]
    if "α" <= character <= "ω" or character in _CAPITALS:
        return f"\\{name}" if (name := greek_name(character)) else None
    return None


def _in_text(character: str) -> str:
    """Return one character, with the accent that may follow it, for text mode."""
    if character.isascii():
        return _ESCAPED.get(character, character)
    if command := _in_mathematics(character):
        return f"${command}$"
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    if (form := unicodedata.decomposition(character[0]).partition(" ")[0]) in _SHIFTS:
        plain = _in_text(unicodedata.normalize("NFKC", character))
        return f"${{}}{_SHIFTS[form]}{{\\text{{{plain}}}}}$"
    if len(character) > 1:
        return "".join(map(_in_text, character))
    return f"[U+{ord(character):04X}]"  # the standard fonts have no such letter


class Latex(Style):
    """A formula comes out for math mode, and words for text mode."""

    dot, wide_dot, minus, separator = r" \cdot ", r" \cdot ", "-", ","
    side_by_side, blank = r"\, ", r"\rule[-3pt]{6em}{0.4pt}\rule{0pt}{1.4em}"

    def __call__(self, formula: Formula | str) -> str:
        match formula:
            case Call("", (Partial() as fraction,)):
                return rf"\Bigl({self(fraction)}\Bigr)"
            case Call("sqrt", (inside,), False) if self.width(self(inside)) < _LONGEST_ROOT:
                return rf"\sqrt{{{self(inside).replace(BREAK, '')}}}"
            case Values(rows) if matrix := self._matrix(rows):
                return matrix
            case Joined(parts):  # or after words, a number's sign would be spaced as a subtraction
                texts = ((self(x), isinstance(x, Number) and x.value < 0) for x in parts)
                return "".join(f"{{{text}}}" if signed else text for text, signed in texts)
        return super().__call__(formula)

    def _matrix(self, rows: Sequence[Formula]) -> str:
        """Return rows of numbers as a matrix, or nothing if they are cut short or too many."""
        cells = [row.numbers if isinstance(row, Values) else (row,) for row in rows]
        if not all(len(row) > 1 and all(isinstance(x, Number) for x in row) for row in cells):
            return ""
        body = r" \\ ".join(" & ".join(map(self, row)) for row in cells)
        matrix = rf"\begin{{bmatrix}}{body}\end{{bmatrix}}"
        fits = 1 < len(cells) <= _MOST_CELLS and len(cells[0]) <= _MOST_CELLS
        return matrix if fits and self.width(matrix) < _WIDEST_MATRIX else ""

    def width(self, text: str) -> float:
        def room(matrix: re.Match[str]) -> str:
            columns = zip(*(row.split(" & ") for row in matrix[1].split(r" \\ ")), strict=True)
            return "0" * math.ceil(sum(max(map(self.width, x)) + 2 for x in columns) + 1)

        text = _MATRIX.sub(room, text)
        return _width(iter(_TOKEN.findall(text.replace(self.blank, "0" * 12))))

    def words(self, text: str) -> str:
        characters = re.findall(".[\u0300-\u036f]?", super().words(text))
        return "".join(map(_in_text, characters)).replace("   ", r"\qquad ")

    def inline_words(self, text: str) -> str:
        if len(text) == 1 and (command := _in_mathematics(text)):
            return f"{{{command}}}"
        return rf"\text{{{self.words(text)}}}"

    def name(self, text: str) -> str:
        if re.fullmatch("Δ?[A-Za-z]?", text):
            return text.replace("Δ", r"\Delta ")
        if (bare := text.rstrip("'′")) and bare != text:
            return "{" + self.name(bare) + "'" * (len(text) - len(bare)) + "}"
        letter, *marks = list(unicodedata.normalize("NFD", text))
        if len(marks) == 1 and marks[0] in _MATH_ACCENTS:
            return f"\\{_MATH_ACCENTS[marks[0]]}{{{self.name(letter)}}}"
        return self.inline_words(text)

    def number(self, value: float) -> str:
        if not math.isfinite(value):
            return r"\text{NaN}" if math.isnan(value) else "-" * (value < 0) + r"\infty"
        digits, _, exponent = super().number(value).partition("e")
        return rf"{digits}{{\times}}10^{{{int(exponent)}}}" if exponent else digits

    def lowered(self, text: str) -> str:
        return f"_{{{self.inline_labels(text)}}}"

    def lifted(self, text: str) -> str:
        return ""

    def inline_labels(self, text: str) -> str:
        """Letters that count are in italics, and a word such as "total" is upright."""
        pieces = re.findall(r"[a-z]{3,}|.", text)
        is_word = re.compile(r"(?![i-n]+$)[a-z]{3,}|[^-A-Za-z0-9+*,()\[\]]").fullmatch
        return "".join(self.inline_words(x) if is_word(x) else x for x in pieces)

    def ending(self, symbol: Symbol, arguments: str) -> str:
        marks = self.inline_labels(superscript(symbol))
        return (marks and f"^{{{marks}}}") + arguments

    def function(self, name: str, primed: bool) -> str:
        return self.name(name) + "'" * primed

    def partial(self, top: str, bottom: str) -> str:
        return rf"\frac{{\partial {top}}}{{\partial {bottom}}}"

    def sigma(self, letters: tuple[str, ...]) -> str:
        first, _, last = ",".join(letters).partition("..")
        return rf"\sum_{{{first}}}" + f"^{{{last}}}" * bool(last)

    def sign(self, sign: str) -> str:
        return f" {SIGNS[sign][1]} " if sign in ("⊙", "⊗") else super().sign(sign)

    def transposed(self, base: str) -> str:
        return rf"{base}^\top "

    def power(self, base: str, exponent: Formula) -> str:
        return f"{{{base}}}^{{{self(exponent)}}}"


def _phrase(phrase: Phrase, style: Latex) -> str:
    parts = (
        style(part) if isinstance(part, str) else f"${unbroken(style, part)}$" for part in phrase
    )
    return "".join(parts)


def _table(cells: Sequence[Sequence[str]]) -> Iterable[str]:
    head, *body = map(" & ".join, cells)
    columns = "l" + "r" * (len(cells[0]) - 1)
    for start in range(0, len(body), _TABLE_ROWS):
        rows = " \\\\[5pt]\n".join(body[start : start + _TABLE_ROWS])
        yield (
            f"\\[\\begin{{array}}{{{columns}}}\n{head} \\\\[5pt] \\hline\n{rows}\n\\end{{array}}\\]"
        )


def latex_of(block: Block, style: Latex, width: int) -> str:
    """Return one block as a paragraph, arrays or an ``align*``."""
    if isinstance(block, Prose) and block.listed:
        return (
            f"\\par\\smallskip{{\\raggedright\\leftskip=2em {_phrase(block.phrase, style)}\\par}}"
        )
    if isinstance(block, Prose):
        return "\\par\\medskip\\noindent " * block.heading + _phrase(block.phrase, style)
    if isinstance(block, Table):
        cells = [
            [style.inline_words(c) if isinstance(c, str) else unbroken(style, c) for c in row]
            for row in block.rows
        ]
        return "\n".join(x for part in table_parts(cells, style, width) for x in _table(part))
    lefts = [unbroken(style, line.left) for line in block.lines]
    room = width - max(map(style.width, lefts))
    lines = []
    for left, line in zip(lefts, block.lines, strict=True):
        relation = {"←": r"\leftarrow", "": r"\quad"}.get(line.relation, line.relation)
        for k, row in enumerate(equation_rows(line, style, room)):
            start = f"{left} &{relation}" if k == 0 else r"&\quad {}" if row.continues else "&="
            gap = r" \qquad " if row.text else ""
            note = rf"{gap}\text{{{_phrase(row.note, style)}}}" if row.note else ""
            lines.append(f"{start} {row.text}{note}".lstrip())
    return "\\begin{align*}\n" + " \\\\\n".join(lines) + "\n\\end{align*}"
