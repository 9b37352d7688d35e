"""Derivatives worked out from a recorded graph, as formulas that ``typesetting`` then sets.

``quantities`` names the tensors, ``jacobians`` has each operation's slopes, and ``elements`` joins
the two. ``factors`` gives one step as a formula. ``chain_rule`` multiplies and adds such steps:
along ``paths``, and in the δ-``recursion``. ``derivation`` and ``sheet`` make documents of them.
``notation`` and ``deltas`` have the letters, ``levels`` the calls that are one step, and ``stops``
and ``td_targets`` what a gradient does not pass. ``formula_values`` and ``glossary`` see that all
is true and defined. ``symbolic`` has the formulas of whole tensors, ``matrix`` derives with them,
and ``choice`` decides which form is asked for. ``questions`` has the parts of an exercise.
"""

from tinygrad_rl.derivation.choice import explain
from tinygrad_rl.derivation.derivation import Derivation
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.matrix import MatrixDerivation
from tinygrad_rl.derivation.notation import Notation
from tinygrad_rl.derivation.sheet import Sheet, explain_step

__all__ = [
    "Derivation",
    "ElementGraph",
    "MatrixDerivation",
    "Notation",
    "Sheet",
    "explain",
    "explain_step",
]
