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
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.core.notes.names import RESIDUAL_TARGET, LayerName
from tinygrad_rl.diagnosis.anatomy import ERROR_MEASURES, op_name
from tinygrad_rl.diagnosis.findings import Finding
from tinygrad_rl.operation import Value

#: A TD error has a handful of terms. A sum is taken apart no further than this.
_MOST_STEPS = 200

_SIGNS = {"add": (1, 1), "subtract": (1, -1), "negative": (-1,), "huber_loss": (1, -1)}
_TRANSPARENT = ("where", "identity", "cast", "clip", "min", "minimum")


@dataclass(frozen=True)
class _Term:
    """``scale`` times a node, or times the elements of it that were picked or found largest."""

    node: Tensor
    scale: float = 1.0
    #: Each indexing step on the way.
    picks: frozenset[Tensor] = frozenset()
    greedy: bool = False
    #: Whether it is switched off for some examples, as at the end of an episode.
    masked: bool = False
    #: Whether it is in a target whose gradient was asked for.
    residual: bool = False


def _parts(term: _Term) -> list[_Term] | None:
    """Return the tracked terms that a term is a sum of, or None if it is no such sum."""
    node, name = term.node, op_name(term.node)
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
        masked = term.masked or not factors.all()
        return [replace(term, node=source, scale=term.scale * largest, masked=masked)]
    if name == "divide" and [k for k, _ in tracked] == [0]:
        source = tracked[0][1]
        is_mean = op_name(source) == "sum"
        divisor = 1.0 if is_mean else float(np.min(np.abs(node.saved[1] * 1.0), initial=np.inf))
        return [replace(term, node=source, scale=term.scale / divisor)] if divisor else None
    if name in ("max", "maximum", "logsumexp"):
        return [replace(term, node=x, greedy=True) for _, x in tracked]
    if node.op.kind == "move" or name in _TRANSPARENT:
        picks = term.picks | {node} if name == "index" else term.picks
        masked = term.masked or name == "where"
        return [replace(term, node=x, picks=picks, masked=masked) for _, x in tracked]
    return None


def _terms_of(total: Tensor) -> tuple[list[_Term], list[Value]]:
    """Return the evaluations in a sum, and the constants in it, such as a reward."""
    terms, constants, waiting = [], [], [_Term(total)]
    for _ in range(_MOST_STEPS):
        if not waiting:
            break
        term = waiting.pop()
        if term.scale == 0:
            continue
        if term.node.name == RESIDUAL_TARGET:
            term = replace(term, residual=True)
        parts = _parts(term)
        if op_name(term.node) == "huber_loss" and term.node is not total:
            continue
        if parts is not None:
            waiting += parts
            if op_name(term.node) in _SIGNS:
                tracked = tracked_inputs(term.node)
                constants += [x for k, x in enumerate(term.node.inputs) if k not in tracked]
        elif term.node.op is not None or term.picks:  # a table, but not a bias
            terms.append(term)
    return terms, constants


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
            self.structure[node] = hash((op_name(node), *[self.structure[x] for x in sources]))
            self.newest_weight[node] = max(self.newest_weight[x] for x in sources)
            inputs = (self.first_input[x] for x in sources)
            self.first_input[node] = next((x for x in inputs if x is not None), None)

    def shows_episodes(self, now: _Term, later: _Term) -> bool:
        """Tell whether one term alone ends at some examples, or is the other a step later."""
        x, y = self.first_input[now.node], self.first_input[later.node]
        if later.masked and not now.masked:
            return True
        if x is None or y is None or x.shape != y.shape or x.ndim < 2 or len(x) < 3:
            return False
        return bool(np.mean(x.data[1:] == y.data[:-1]) > 0.9 > np.mean(x.data[2:] == y.data[:-2]))

    def differ_only_in_state(self, a: _Term, b: _Term) -> bool:
        """Tell whether two terms are one network, or a copy of it, on two states."""
        if a.node is b.node:
            return _are_two_states(a, b)
        x, y = self.first_input[a.node], self.first_input[b.node]
        if x is not None and y is not None and np.array_equal(x.data, y.data):
            return False
        if self.newest_weight[a.node] == self.newest_weight[b.node]:
            return op_name(a.node) == op_name(b.node)
        is_layer = isinstance(a.node.name, LayerName) or op_name(a.node) == "matmul"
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


def _looks_like_target(now: _Term, later: _Term, has_constant: bool) -> bool:
    discount = -later.scale / now.scale
    if now.greedy or abs(now.scale) != 1 or not 0 < discount <= 1:
        return False
    return (has_constant or discount < 1) if later.greedy else has_constant


def _sums(nodes: Sequence[Tensor]) -> dict[Tensor, bool]:
    """Return each outermost sum, and whether it is used as an error."""
    totals: dict[Tensor, bool] = {}
    for node in nodes:
        if op_name(node) == "huber_loss":  # the difference and its measure in one
            totals[node] = True
        elif op_name(node) not in _SIGNS:
            for source in sources_of(node):
                if op_name(source) in _SIGNS and not isinstance(source.name, LayerName):
                    totals[source] = totals.get(source, False) or op_name(node) in ERROR_MEASURES
    if op_name(nodes[-1]) in _SIGNS:
        totals.setdefault(nodes[-1], False)
    return totals


def _is_target_alone(term: _Term, constants: list[Value]) -> bool:
    """Tell r + γ·net(s') minus a constant prediction from a scaled output minus its label."""
    is_cut = any(isinstance(x, Tensor) and x.stopped for x in constants)
    if term.residual and is_cut:
        return True
    is_discounted, has_reward = 0.8 <= abs(term.scale) < 1, len(constants) > 1
    if term.greedy:
        return 0.5 <= abs(term.scale) < 1 or (abs(term.scale) <= 1 and has_reward and is_cut)
    by_example = sum(np.size(x) > 1 for x in constants) > 1
    return is_discounted and (is_cut or by_example)


def _target_text(term: _Term, discount: float) -> str:
    return f"r + {discount:.4g} * " + ("max Q(s', a)" if term.greedy else "V(s')")


def _weights_of(term: _Term) -> set[Tensor]:
    return {x for x in nodes_of(term.node) if x.op is None and x.requires_grad}


def gradients_through_targets(nodes: Sequence[Tensor]) -> Iterator[Finding]:
    """Report the first sum that is a TD error with a gradient through its target."""
    networks = None
    for total, is_error in _sums(nodes).items():
        terms, constants = _terms_of(total)
        if is_error and len(terms) == 1 and _is_target_alone(terms[0], constants):
            target = _target_text(terms[0], abs(terms[0].scale))
            yield Finding(
                "detached",
                f"The gradient flows only into the target {target}, and none into the prediction. "
                "Detach the target, and not the prediction.",
                total,
            )
            return
        pairs = []
        for now, later in itertools.permutations([x for x in terms if not x.residual], 2):
            if _looks_like_target(now, later, bool(constants)):
                networks = networks or _Networks(nodes)
                # With γ = 1 and no max, it may as well be f(a) − f(b) − d, or a ranking's margin.
                is_plain = now.scale == -later.scale and not later.greedy
                if is_plain and not (is_error and networks.shows_episodes(now, later)):
                    continue
                pairs += [(now, later)] * networks.differ_only_in_state(now, later)
        if pairs:
            now, later = pairs[0]
            target = _target_text(later, -later.scale / now.scale)
            effect = "so learning moves it too"
            if all(_weights_of(a).isdisjoint(_weights_of(b)) for a, b in pairs):
                effect = (
                    "and on into the target network. No update should use those gradients, so "
                    "this wastes work"
                )
            yield Finding(
                "target_gradient",
                f"The gradient flows into the target {target}, {effect}. Detach it, compute it "
                f"under tg.no_grad(), or use rl.{'q' if later.greedy else 'td'}_target.",
                total,
            )
            return


def cut_off(root: Tensor) -> Iterator[Finding]:
    """Report a loss that was computed from weights, and passes no gradient to any."""
    if root.stopped and not root.requires_grad:
        yield Finding(
            "detached",
            f"No gradient flows from the loss: every path is cut, one of them by {root.stopped}. "
            "Compute the prediction outside tg.no_grad(), with no detach() or .data.",
            root,
        )
