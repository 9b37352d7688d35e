"""Derivations in matrix form, from a ``symbolic`` pass over a whole graph.

``naming`` chooses the lines, and ``repetitions`` makes recursions of them. ``pass_lines`` writes
them, and ``presentation`` sets them beside the ``verdicts``. ``numpy_source`` makes a function of
them, with ``numpy_expressions``.
"""

from tinygrad_rl.derivation.matrix.presentation import MatrixDerivation

__all__ = ["MatrixDerivation"]
