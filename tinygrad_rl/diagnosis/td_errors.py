"""A TD error whose target, r + γ·net(s'), still carries a gradient.

However it is spelled, such an error is a sum in which two evaluations of one network have opposite
signs. So each sum is taken apart into its terms, and the terms are compared in pairs.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinygrad_rl.checking.graph_function import tracked_inputs
from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.core.names import RESIDUAL_TARGET, LayerName
from tinygrad_rl.diagnosis.findings import Finding

#: A TD error has a handful of terms. A sum is taken apart no further than this.
_MOST_STEPS = 200

_DIFFERENCE = (
    " If you mean to fit a difference of two outputs, and not a TD error, say so with "
    f".named({RESIDUAL_TARGET!r}) on one of them."
)
_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "huber_loss": (1, -1)}
_ERROR_MEASURES = ("square", "power", "absolute", "multiply", "sum_of_squares", "matmul", "huber")
_TRANSPARENT = ("where", "identity", "cast", "clip", "min", "minimum")


@dataclass(frozen=True)
class _Term:
    """``scale`` times a node, or times the elements of it that were picked or found largest."""

    node: Tensor
    scale: float = 1.0
    #: Each indexing step on the way.
    picks: frozenset[Tensor] = frozenset()
    greedy: bool = False


def _name(node: Tensor) -> str:
    return node.op.name if node.op else ""


def _parts(term: _Term) -> list[_Term] | None:
    """Return the tracked terms that a term is a sum of, or None if it is no such sum."""
    node, name = term.node, _name(term.node)
    if node.op is None or isinstance(node.name, LayerName):
        return None
    tracked = list(tracked_inputs(node).items())
    if name in _SIGNS:
        return [replace(term, node=x, scale=term.scale * _SIGNS[name][k]) for k, x in tracked]
    if name == "multiply" and len(tracked) == 1:
        ((k, source),) = tracked
        if source.op is None:  # a weight times an input is an evaluation, not a discount
            return None
        factors = np.ravel(node.saved[1 - k])
        largest = float(factors[np.argmax(abs(factors * 1.0))]) if factors.size else 0.0
        return [replace(term, node=source, scale=term.scale * largest)]
    if name == "divide" and [k for k, _ in tracked] == [0]:
        source = tracked[0][1]
        is_mean = _name(source) == "sum"
        divisor = 1.0 if is_mean else float(np.min(np.abs(node.saved[1]), initial=np.inf))
        return [replace(term, node=source, scale=term.scale / divisor)] if divisor else None
    if name in ("max", "maximum", "logsumexp"):
        return [replace(term, node=x, greedy=True) for _, x in tracked]
    if node.op.kind == "move" or name in _TRANSPARENT:
        picks = term.picks | {node} if name == "index" else term.picks
        return [replace(term, node=x, picks=picks) for _, x in tracked]
    return None


def _terms_of(total: Tensor) -> tuple[list[_Term], bool]:
    """Return the evaluations in a sum, and whether a constant such as a reward is added in."""
    terms, has_constant, waiting = [], False, [_Term(total)]
    for _ in range(_MOST_STEPS):
        if not waiting:
            break
        term = waiting.pop()
        if term.node.name == RESIDUAL_TARGET or term.scale == 0:
            continue
        parts = _parts(term)
        if _name(term.node) == "huber_loss" and term.node is not total:
            continue
        if parts is not None:
            waiting += parts
            has_constant |= _name(term.node) in ("add", "subtract") and len(parts) == 1
        elif term.node.op is not None or term.picks:  # a table, but not a bias
            terms.append(term)
    return terms, has_constant


class _Networks:
    """Tells, from one pass over the graph, whether two nodes come from one network."""

    def __init__(self, nodes: Sequence[Tensor]) -> None:
        self.structure: dict[Tensor, int] = {}
        self.newest_weight: dict[Tensor, int] = {}
        self.first_input: dict[Tensor, Tensor | None] = {}
        for node in nodes:
            sources = sources_of(node)
            if node.op is None:
                self.structure[node] = hash(node.shape if node.requires_grad else None)
                self.newest_weight[node] = node.order if node.requires_grad else -1
                self.first_input[node] = None if node.requires_grad else node
                continue
            self.structure[node] = hash((_name(node), *[self.structure[x] for x in sources]))
            self.newest_weight[node] = max(self.newest_weight[x] for x in sources)
            inputs = (self.first_input[x] for x in sources)
            self.first_input[node] = next((x for x in inputs if x is not None), None)

    def differ_only_in_state(self, a: _Term, b: _Term) -> bool:
        """Tell whether two terms are one network, or a copy of it, on two states."""
        if a.node is b.node:
            return _are_two_states(a, b)
        x, y = self.first_input[a.node], self.first_input[b.node]
        if x is not None and y is not None and np.array_equal(x.data, y.data):
            return False
        if self.newest_weight[a.node] == self.newest_weight[b.node]:
            return _name(a.node) == _name(b.node)
        is_layer = isinstance(a.node.name, LayerName) or _name(a.node) == "matmul"
        return is_layer and self.structure[a.node] == self.structure[b.node]


def _are_two_states(now: _Term, later: _Term) -> bool:
    """Tell two rows of a table, or of a trajectory, from two heads or a plain difference."""
    own = [pick.params["index"][:1] for pick in now.picks ^ later.picks]
    if not (now.picks - later.picks and later.picks - now.picks):
        return False
    if now.scale == -later.scale and not later.greedy:
        return False
    shifted = [first for (first,) in filter(None, own) if isinstance(first, slice)]
    return now.node.op is None or any(first != slice(None) for first in shifted)


def _looks_like_target(now: _Term, later: _Term, has_constant: bool, is_error: bool) -> bool:
    discount = -later.scale / now.scale
    if now.greedy or abs(now.scale) != 1 or not 0 < discount <= 1:
        return False
    if later.greedy:
        return has_constant or discount < 1
    # With γ = 1 and no max, only being squared tells it from the margin of a ranking loss.
    return has_constant and (discount < 1 or is_error)


def gradients_through_targets(nodes: Sequence[Tensor]) -> Iterator[Finding]:
    """Report the first sum that is a TD error with a gradient on both sides."""
    totals: dict[Tensor, bool] = {}  # each outermost sum, and whether it is used as an error
    for node in nodes:
        if _name(node) == "huber_loss":  # the difference and its measure in one
            totals[node] = True
        elif _name(node) not in _SIGNS:
            for source in sources_of(node):
                if _name(source) in _SIGNS and not isinstance(source.name, LayerName):
                    totals[source] = totals.get(source, False) or _name(node) in _ERROR_MEASURES
    if _name(nodes[-1]) in _SIGNS:
        totals.setdefault(nodes[-1], False)
    networks = None
    for total, is_error in totals.items():
        terms, has_constant = _terms_of(total)
        for now, later in itertools.permutations(terms, 2):
            if not _looks_like_target(now, later, has_constant, is_error):
                continue
            networks = networks or _Networks(nodes)
            if networks.differ_only_in_state(now, later):
                form = "max Q(s', a)" if later.greedy else "V(s')"
                doubt = "" if later.greedy or now.scale != -later.scale else _DIFFERENCE
                yield Finding(
                    "target_gradient",
                    f"The gradient flows into the target r + {-later.scale / now.scale:.4g} * "
                    f"{form}, so learning moves it too. Detach it, compute it under tg.no_grad(), "
                    f"or use rl.{'q' if later.greedy else 'td'}_target.{doubt}",
                    total,
                )
                return
