"""How formulas are spelled, in Unicode and ASCII. A style is called with a formula or words."""

import math
import re
import unicodedata
from typing import TypeGuard

from tinygrad_rl.typesetting.formula import (
    Blank,
    Call,
    Formula,
    Infix,
    Joined,
    Label,
    Number,
    Over,
    Partial,
    Power,
    Product,
    Sum,
    Symbol,
    Transposed,
    Values,
    Words,
    raised,
    split,
)

#: Marks where a line may break. It is unprintable, so no name can bring one in.
BREAK = "\0"
_SHORT = 30  # brackets around less than this stay on one line
_RAISED = str.maketrans("0123456789n()", "⁰¹²³⁴⁵⁶⁷⁸⁹ⁿ⁽⁾")
#: Each sign in ASCII, and in LaTeX's math mode.
SIGNS = {
    "∂": ("d", r"\partial"),
    "·": ("*", r"\cdot"),
    "×": ("*", r"\times"),
    "÷": ("/", r"\div"),
    "⊙": ("*", r"\odot"),
    "⊗": ("(x)", r"\otimes"),
    "ᵀ": ("^T", r"{}^\top"),
    "−": ("-", "-"),
    "Σ": ("sum", r"\Sigma"),
    "Δ": ("Delta_", r"\Delta"),
    "ο": ("omicron", "o"),
    "′": ("'", "{}'"),
    "←": ("<-", r"\leftarrow"),
    "→": ("->", r"\rightarrow"),
    "✓": ("ok", r"\checkmark"),
    "✗": ("MISMATCH", r"\boldsymbol{\times}"),
    "…": ("...", r"\ldots"),
    "½": ("1/2", r"\tfrac{1}{2}"),
    "²": ("^2", "{}^2"),
    "√": ("sqrt ", r"\surd"),
    "≈": ("~", r"\approx"),
    "±": ("+-", r"\pm"),
    "≠": ("!=", r"\neq"),
    "≤": ("<=", r"\leq"),
    "≥": (">=", r"\geq"),
    "∞": ("inf", r"\infty"),
    "⋯": ("...", r"\cdots"),
    "∇": ("grad ", r"\nabla"),
    "ℓ": ("l", r"\ell"),
}
_IN_ASCII = {
    **{sign: spellings[0] for sign, spellings in SIGNS.items()},
    **dict(zip("⁰¹³⁴⁵⁶⁷⁸⁹ⁿ⁾—–", "013456789n)--", strict=True)),
    "⁽": "^(",
    "\u0302": "_hat",
}


def greek_name(character: str) -> str | None:
    """Return "delta" for δ and "Delta" for Δ, or None if it is no plain Greek letter."""
    match unicodedata.name(character, "").replace("LAMDA", "LAMBDA").split():
        case ["GREEK", "SMALL", "LETTER", name]:
            return name.lower()
        case ["GREEK", "CAPITAL", "LETTER", name]:
            return name.title()
    return None


def printable(text: str) -> str:
    """Spell out each character that cannot be printed, as in \\n."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def in_ascii(text: str) -> str:
    """Spell out the mathematics in a text, and escape whatever else is not ASCII."""
    spelled = "".join(c if c.isascii() else _IN_ASCII.get(c) or greek_name(c) or c for c in text)
    return spelled.encode("ascii", "backslashreplace").decode()


def _is_negative(formula: Formula) -> bool:
    if isinstance(formula, Infix):
        return _is_negative(formula.operands[0])
    return split(formula)[0] < 0


class Style:
    """Unicode text. The other styles change how the pieces are spelled, not how they nest."""

    dot, wide_dot, minus, prime = "·", " · ", "−", "'"
    #: What stands between the positions of a subscript, where one has two digits.
    separator = "_"
    side_by_side, blank = " ", "_" * 8

    def __init__(self, digits: int = 4, *, breaks: bool = False) -> None:
        self.digits = digits
        self._break = BREAK * breaks

    def __call__(self, formula: Formula | str) -> str:
        match formula:
            case str(text):
                return self.words(text)
            case Words(text):
                return self.inline_words(text)
            case Blank():
                return self.blank
            case Symbol():
                return self.symbol(formula)
            case Number(value):
                return self.number(value)
            case Call(name, arguments, primed):
                inside = f", {self._break}".join(map(self, arguments))
                return self.function(name, primed) + self.brackets(inside)
            case Joined(parts):
                return "".join(map(self, parts))
            case Transposed(base):
                raised_already = isinstance(base, Symbol) and superscript(base)
                return self.transposed(self.brackets(self(base)) if raised_already else self(base))
            case Values(numbers):
                return self.brackets(f", {self._break}".join(map(self, numbers)))
            case Partial(top, bottom):
                return self.partial(self(top), self(bottom))
            case Over(letters, body):
                return f"{self.sigma(letters)} {self._factor(body, first=True)}"
            case Infix():
                return self.infix(formula, first=formula.sign == "·")
            case Sum(terms):
                return self._break.join([self(terms[0]), *map(self._later_term, terms[1:])])
            case Power(base, exponent) if not _divides(formula):
                bare = isinstance(base, (Symbol, Call, Number)) and not _is_negative(base)
                bare = bare and not (isinstance(base, Symbol) and base.superscript)
                bare = bare and not (isinstance(base, Number) and "e" in TEXT(base))
                text = self(base) if bare else self.brackets(self(base))
                return self.power(text, exponent).replace(BREAK, "")
        return self._product(*split(formula))

    def infix(self, formula: Infix, first: bool) -> str:
        """Join the operands. A negative one gets brackets, unless it comes ``first``."""
        return self._multiplied(formula.operands, self._break + self.sign(formula.sign), first)

    def sign(self, sign: str) -> str:
        """Return what stands between two operands. No sign is a matrix product."""
        if not sign:
            return self.side_by_side
        return self.wide_dot if sign == "·" else f" {self.inline_words(sign)} "

    def transposed(self, base: str) -> str:
        return base + self.words("ᵀ")

    def _later_term(self, term: Formula) -> str:
        coefficient, factors = split(term)
        if isinstance(term, Infix):
            return f" + {self.infix(term, first=False)}"
        if coefficient < 0:
            return f" {self.minus} {self._product(-coefficient, factors, first=False)}"
        return f" + {self._product(coefficient, factors, first=False)}"

    def _factor(self, factor: Formula, first: bool) -> str:
        loose = isinstance(factor, Sum) or (not first and _is_negative(factor))
        return self.brackets(self(factor)) if loose else self(factor)

    def _multiplied(self, factors: tuple[Formula, ...], dot: str, first: bool = True) -> str:
        return dot.join(self._factor(f, first and k == 0) for k, f in enumerate(factors))

    def _product(self, coefficient: float, factors: tuple[Formula, ...], first: bool = True) -> str:
        above = [factor for factor in factors if not _divides(factor)]
        below = [raised(f.base, Number(-split(f.exponent)[0])) for f in factors if _divides(f)]
        size = abs(coefficient)
        if factors and 1e-9 < size < 1 and abs(1 / size - round(1 / size)) < 1e-9:
            below.insert(0, Number(round(1 / size)))  # the mean of 32 is x/32, not 0.03125·x
        elif size != 1:
            above.insert(0, Number(size))
        top = self._multiplied(tuple(above), self.dot, first and coefficient > 0) or "1"
        sign = self.minus if coefficient < 0 else ""
        if not below:
            return sign + top
        bottom = self._multiplied(tuple(below), self.dot, first=False)
        several = len(below) > 1 or isinstance(below[0], (Product, Partial, Over))
        return f"{sign}{top}/{self.brackets(bottom) if several else bottom}"

    def width(self, text: str) -> float:
        """Return how wide a text of this style comes out, in digits."""
        return len(text) - text.count(BREAK)

    def words(self, text: str) -> str:
        """Return the user's or our own words, as they are."""
        return printable(text)

    def inline_words(self, text: str) -> str:
        return self.words(text)

    def number(self, value: float) -> str:
        whole = math.isfinite(value) and 10**self.digits <= abs(value) < 1e7 and value % 1 == 0
        return f"{value:.0f}" if whole else f"{value + 0.0:.{self.digits}g}"

    def symbol(self, symbol: Symbol) -> str:
        text = self.inline_words(f"{symbol.scope}.") if symbol.scope else ""
        text += self.name(symbol.base)
        above, below = symbol.superscript and self.lifted(symbol.superscript), ""
        if parts := list(map(str, symbol.subscript)):
            apart = any(len(part) != 1 for part in parts)  # 111, but 1_12_3
            below = self.lowered((self.separator * apart).join(parts))
        text += below + above if symbol.subscript_first else above + below
        arguments = self.inline_labels(",".join(map(str, symbol.arguments)))
        return text + self.ending(symbol, arguments and f"({arguments})")

    def inline_labels(self, text: str) -> str:
        """Return positions, or the words that stand in their place."""
        return self.words(text)

    def lifted(self, text: str) -> str:
        """Return a name's superscript. A style that can raise text leaves it to ``ending``."""
        typed_raised = text != unicodedata.normalize("NFKC", text)
        return self.words(text if typed_raised else f"^{_grouped(text)}")

    def name(self, base: str) -> str:
        return self.words(base)

    def lowered(self, text: str) -> str:
        return f"_{self.words(_grouped(text))}"

    def ending(self, symbol: Symbol, arguments: str) -> str:
        """Return what follows a symbol's subscript: its arguments, its example and its call."""
        example = "" if symbol.example is None else self.example(symbol.example)
        return arguments + example + (f"#{symbol.call}" if symbol.call else "")

    def example(self, label: Label) -> str:
        return (
            f"({label})".translate(_RAISED) if label == "n" or type(label) is int else f"^({label})"
        )

    def function(self, name: str, primed: bool) -> str:
        return self.words(name) + self.prime * primed

    def brackets(self, inside: str) -> str:
        if BREAK in inside and self.width(inside) < _SHORT:
            inside = inside.replace(BREAK, "")
        return f"({inside})"

    def partial(self, top: str, bottom: str) -> str:
        return f"{self.words('∂')}{top}/{self.words('∂')}{bottom}"

    def sigma(self, letters: tuple[str, ...]) -> str:
        return self.words("Σ") + self.lowered("".join(letters))

    def power(self, base: str, exponent: Formula) -> str:
        if exponent == Number(2):
            return base + self.words("²")
        bare = isinstance(exponent, (Symbol, Number))
        return f"{base}^{self(exponent) if bare else self.brackets(self(exponent))}"


def _grouped(text: str) -> str:
    """Put braces around what would not read as one piece: h_{t-1}."""
    return text if re.fullmatch(r"\w+|\(\w+\)|\[\w+\]|\*", text) else f"{{{text}}}"


def _divides(factor: Formula) -> TypeGuard[Power]:
    exponent = factor.exponent if isinstance(factor, Power) else None
    return isinstance(exponent, Number) and exponent.value < 0


class Ascii(Style):
    """Text for any console."""

    dot, wide_dot, minus = "*", " * ", "-"
    side_by_side = " @ "

    def words(self, text: str) -> str:
        return in_ascii(super().words(text))

    def lifted(self, text: str) -> str:
        return super().lifted(unicodedata.normalize("NFKC", text))

    def example(self, label: Label) -> str:
        return f"^({label})"


def superscript(symbol: Symbol) -> str:
    """Return what a typeset symbol carries above: its own superscript, (example) and [call]."""
    example = "" if symbol.example is None else f"({symbol.example})"
    marks = example + (f"[{symbol.call}]" if symbol.call else "")
    return ",".join(filter(None, [unicodedata.normalize("NFKC", symbol.superscript), marks]))


TEXT = Style()
