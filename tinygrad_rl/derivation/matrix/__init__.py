"""Derivations of whole tensors, in matrix form. They come from the primitives' own rules.

``trace`` runs backprop on ``terms``, which write the ``rules`` down, while ``algebra`` and
``simplify`` tidy them. ``steps`` finds the user's calls, and ``restated`` writes some as a textbook
does. ``naming`` chooses the lines, ``spelling`` and ``index_form`` make formulas of them, and
``folding`` recursions. ``document`` sets those beside a ``legend`` and the ``checks``,
``source`` writes them as NumPy, and ``arrows`` gives single steps to pictures.
"""

from tinygrad_rl.derivation.matrix.arrows import StepFormulas
from tinygrad_rl.derivation.matrix.document import MatrixDerivation

__all__ = ["MatrixDerivation", "StepFormulas"]
