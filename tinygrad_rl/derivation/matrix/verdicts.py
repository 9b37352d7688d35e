"""Second opinions on the gradients that some formulas give."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_rl.checking.causes import Cause
from tinygrad_rl.checking.rule_checks import blame, rule_tests
from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.verification import WRONG_RULE, Check, compared
from tinygrad_rl.operation import Value

#: Past this many elements in one pass, one probe moves all variables at once.
_COSTLY = 2e5
#: How many elements the probes that go round kinks may compute.
_EFFORT = 3e6


def against_backprop(graph: ElementGraph, gradients: Mapping[Tensor, Value]) -> Check:
    """Compare with the engine's backward pass. The check's value is the largest gap."""
    found = graph.gradients
    types: set[Any] = {node.dtype for node in graph.nodes if node.dtype.kind == "f"}
    eps = max(float(np.finfo(dtype).eps) for dtype in types | {np.float64})
    # Terms may cancel, as those of a bias before a normalisation do, and leave only their rounding.
    rounding = 256 * eps * max(map(_largest, found.values()), default=0)
    gap, agrees, finite = 0.0, True, True
    for node, ours in gradients.items():
        theirs = np.broadcast_to(found.get(node, 0.0), node.shape)
        counts = np.isfinite(theirs)
        own = float(np.max(abs(ours - theirs), initial=0, where=counts))
        agrees &= own <= eps**0.5 * _largest(theirs) + rounding
        gap, finite = max(gap, own), finite and bool(counts.all())
    if agrees and not finite:
        return Check(gap, None, "gives inf or NaN: tg.diagnose finds why")
    return Check(gap, agrees)


def _largest(x: Value) -> float:
    size = float(np.max(np.abs(x), initial=0))
    return size if np.isfinite(size) else float(np.max(abs(x), initial=0, where=np.isfinite(x)))


def against_differences(graph: ElementGraph, values: Mapping[Tensor, Value]) -> Check:
    """Ask the judge of ``check_grad`` about the rules. The check's value counts the elements."""
    with compared(graph, values) as comparison:
        total, cost = comparison.function.point.size, comparison.function.cost
        if not np.isfinite(comparison.claim.gradient).all() or not comparison.live.all():
            return Check(0, None, "cannot judge what is not finite")
        # At a kink a probe tries every step size, which takes eight times the usual calls.
        comparison.budget = min(comparison.budget, max(int(_EFFORT / cost), 4))
        checked, skipped = 0, ""
        judgements = comparison.judgements(one_by_one=False, together=cost > _COSTLY)
        for positions, reason, mismatch in judgements:
            if mismatch is not None:
                cause = blame(comparison, mismatch, rule_tests(comparison))
                if not isinstance(cause, Cause) or cause.kind is not None:
                    return Check(checked, False, WRONG_RULE)
                reason = cause.text
            checked, skipped = checked + len(positions) * (not reason), skipped or reason
    if total and not checked:
        return Check(0, None, f"cannot judge: {skipped.partition(':')[0]}")
    left = f"but for {total - checked:,} of {total:,}: {skipped.partition(':')[0]}"
    return Check(checked, True, left if skipped else "")
