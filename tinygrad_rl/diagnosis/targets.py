"""A TD error whose target, r + γ·net(s'), still carries a gradient.

However it is spelled, such an error is a sum in which two evaluations of one network have opposite
signs. So each sum is taken apart into its terms, and the terms are compared in pairs.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.core.names import RESIDUAL_TARGET, LayerName
from tinygrad_rl.diagnosis.findings import Finding

#: A TD error has a handful of terms. A sum is taken apart no further than this.
_MOST_STEPS = 200

_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,)}
_ERROR_MEASURES = ("square", "power", "absolute", "multiply", "sum_of_squares", "matmul", "clip")


@dataclass(frozen=True)
class _Term:
    """``scale`` times a node, or times the elements of it that were picked or found largest."""

    node: Tensor
    scale: float = 1.0
    #: The ``order`` of each indexing step on the way.
    picks: tuple[int, ...] = ()
    greedy: bool = False


def _name(node: Tensor) -> str:
    return node.op.name if node.op else ""


def _is_tracked(operand: object) -> bool:
    return isinstance(operand, Tensor) and operand.requires_grad


def _parts(term: _Term) -> list[_Term] | None:
    """Return the tracked terms that a term is a sum of, or None if it is no such sum."""
    node, name = term.node, _name(term.node)
    if node.op is None or isinstance(node.name, LayerName):
        return None
    tracked = [(k, x) for k, x in enumerate(node.inputs) if _is_tracked(x)]
    if name in _SIGNS:
        return [replace(term, node=x, scale=term.scale * _SIGNS[name][k]) for k, x in tracked]
    if name == "multiply" and len(tracked) == 1:
        ((k, source),) = tracked
        factors = np.ravel(node._saved[1 - k])
        largest = float(factors[np.argmax(abs(factors * 1.0))]) if factors.size else 0.0
        return [replace(term, node=source, scale=term.scale * largest)]
    if name in ("max", "maximum"):
        return [replace(term, node=x, greedy=True) for _, x in tracked]
    if node.op.kind == "move" or name in ("where", "identity", "cast"):
        picks = (*term.picks, node.order) if name == "index" else term.picks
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
        if a.node is b.node:  # two rows of a table, or of one batch of states
            return bool(a.picks and b.picks) and a.picks != b.picks
        if self.newest_weight[a.node] == self.newest_weight[b.node]:
            same_network = _name(a.node) == _name(b.node)
        else:
            same_network = self.structure[a.node] == self.structure[b.node]
        x, y = self.first_input[a.node], self.first_input[b.node]
        return same_network and (x is None or y is None or not np.array_equal(x._data, y._data))


def _looks_like_target(now: _Term, later: _Term, has_constant: bool, is_error: bool) -> bool:
    discount = -later.scale / now.scale
    if now.greedy or not 0 < discount <= 1:
        return False
    if later.greedy:
        return has_constant or discount < 1
    # With γ = 1 and no max, only being squared tells it from the margin of a ranking loss.
    return has_constant and (discount < 1 or (is_error and abs(now.scale) == 1))


def gradients_through_targets(nodes: Sequence[Tensor]) -> Iterator[Finding]:
    """Report the first sum that is a TD error with a gradient on both sides."""
    totals: dict[Tensor, bool] = {}  # each outermost sum, and whether it is used as an error
    for node in nodes:
        if _name(node) not in _SIGNS:
            for source in sources_of(node):
                if _name(source) in _SIGNS and not isinstance(source.name, LayerName):
                    totals[source] = totals.get(source, False) or _name(node) in _ERROR_MEASURES
    if _name(nodes[-1]) in _SIGNS:
        totals[nodes[-1]] = False
    networks = None
    for total, is_error in totals.items():
        terms, has_constant = _terms_of(total)
        for now, later in itertools.permutations(terms, 2):
            if not _looks_like_target(now, later, has_constant, is_error):
                continue
            networks = networks or _Networks(nodes)
            if networks.differ_only_in_state(now, later):
                form = "max Q(s', a)" if later.greedy else "V(s')"
                yield Finding(
                    "target_gradient",
                    f"The gradient flows into the target r + {-later.scale / now.scale:.4g} * "
                    f"{form}, so learning moves it too. Detach it, compute it under tg.no_grad(), "
                    f"or use rl.{'q' if later.greedy else 'td'}_target.",
                    total,
                )
                return
