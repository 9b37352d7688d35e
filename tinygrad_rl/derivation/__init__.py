"""The graph seen element by element, and its chain rules as text, LaTeX and HTML."""

from tinygrad_rl.derivation.derivation import Derivation, explain
from tinygrad_rl.derivation.elements import Dense, ElementGraph
from tinygrad_rl.derivation.factors import definition, slope_formula
from tinygrad_rl.derivation.paths import Factor, Path
from tinygrad_rl.derivation.quantities import NOTATIONS, Element, Quantity
from tinygrad_rl.derivation.sheet import Sheet, Update, explain_step
from tinygrad_rl.typesetting.formula import Formula, Partial, Symbol, with_numbers
from tinygrad_rl.typesetting.style import TEXT

__all__ = [
    "NOTATIONS",
    "TEXT",
    "Dense",
    "Derivation",
    "Element",
    "ElementGraph",
    "Factor",
    "Formula",
    "Partial",
    "Path",
    "Quantity",
    "Sheet",
    "Symbol",
    "Update",
    "definition",
    "explain",
    "explain_step",
    "slope_formula",
    "with_numbers",
]
