"""Gradients against finite differences.

The judge is plain NumPy: ``differences.py`` judges one slope, and ``comparison.py`` every element
of a ``FlatFunction``. ``graph_function.py`` makes one from Tensors. For a mismatch,
``rule_checks.py`` looks for a wrong rule and ``causes.py`` for a kink or a cut. ``check.py`` joins
them into ``check_grad``. ``backward_check.py`` puts a hand-written backward pass before the same
judge, and ``error_patterns.py`` says from the ``evidence.py`` what is wrong with it.
"""

from tinygrad_rl.checking.backward_check import check_backward
from tinygrad_rl.checking.check import check_grad
from tinygrad_rl.checking.report import Fault, Report, Skip
from tinygrad_rl.checking.rule_checks import wrong_rules

__all__ = ["Fault", "Report", "Skip", "check_backward", "check_grad", "wrong_rules"]
