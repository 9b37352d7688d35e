"""Gradients against finite differences.

``check.py`` is the way in. It runs the function through ``subject.py``, compares slopes in
``comparison.py`` with the estimates of ``differences.py``, and asks ``causes.py`` about a mismatch.
"""

from tinygrad_rl.checking.check import check_grad
from tinygrad_rl.checking.report import Fault, Report, Skip
from tinygrad_rl.checking.rule_checks import wrong_rules

__all__ = ["Fault", "Report", "Skip", "check_grad", "wrong_rules"]
