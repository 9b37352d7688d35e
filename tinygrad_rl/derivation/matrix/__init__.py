"""Derivations of whole tensors, in matrix form. They come from the primitives' own rules.

``symbolic_pass`` runs backprop on ``terms``, which write the ``symbolic_rules`` down, while
``algebra`` and ``simplify`` tidy them. ``restated`` writes the user's calls
as a textbook does. ``naming`` chooses the lines, ``spelling`` and ``index_form`` make formulas
of them, and ``repetitions`` recursions. ``presentation`` sets those beside a ``legend`` and the
``verdicts``, ``numpy_source`` writes them as NumPy, and ``arrows`` gives single steps to pictures.
"""

from tinygrad_rl.derivation.matrix.arrows import StepFormulas
from tinygrad_rl.derivation.matrix.presentation import MatrixDerivation

__all__ = ["MatrixDerivation", "StepFormulas"]
