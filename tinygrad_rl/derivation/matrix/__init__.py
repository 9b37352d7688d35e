"""Derivations in matrix form, from a ``symbolic`` pass over a whole graph.

``naming`` chooses the lines, and ``repetitions`` makes recursions of them. ``presentation`` sets
those beside the ``verdicts``, and ``numpy_source`` writes them as NumPy.
"""

from tinygrad_rl.derivation.matrix.presentation import MatrixDerivation

__all__ = ["MatrixDerivation"]
