"""Functions of Tensors, run again and again: in float64, and from the same state each time."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tinygrad_rl.checking.flat_function import Array, FlatFunction, Variable, joined, length
from tinygrad_rl.checking.rerun import replay
from tinygrad_rl.core import Parameter, Tensor, apply, backpropagate, enable_grad, intercept
from tinygrad_rl.core.graph import dependents_of, nodes_of
from tinygrad_rl.core.notes.names import TD_TARGET
from tinygrad_rl.operation import Params, Primitive, Value
from tinygrad_rl.ops.elementwise import cast, stop_gradient
from tinygrad_rl.state.isolation import Isolation

Function: TypeAlias = Callable[[Sequence[Tensor]], Tensor]
#: A file and a line in it.
CallSite: TypeAlias = tuple[str, int]

_FLOAT64 = np.dtype(np.float64)
#: For each type of float: the relative rounding error allowed for, and the least normal number.
_PRECISION = {c: (4 * float(np.finfo(c).eps), float(np.finfo(c).tiny)) for c in "efd"}
#: These lose as many digits as the condition number of their matrix has.
_ELIMINATIONS = ("inv", "solve", "det")
#: What running one node costs, in elements.
_NODE_COST = 1000


class RecordedRun(NamedTuple):
    """One call of a function: its result, and the node of each variable."""

    root: Tensor
    leaves: Sequence[Tensor]
    #: If asked for: where the user's code made each node.
    sites: dict[Tensor, CallSite]


class GraphFunction(FlatFunction):
    """A function whose gradient comes from backpropagation. ``base`` is its graph at the point."""

    def __init__(
        self,
        function: Function,
        variables: Sequence[Variable],
        isolation: Isolation,
        weights: Mapping[int, Tensor] | None = None,
    ) -> None:
        """``weights`` gives, by number, the variables that the function finds by itself."""
        super().__init__(variables)
        self.function, self.isolation, self.weights = function, isolation, weights or {}
        #: The weights that no operation has read.
        self.unused = set(self.weights.values())
        self._held: dict[int, Tensor] = {}
        self.base = self.record(self.point)
        self.value = np.asarray(self.base.root.data, np.float64)

    def record(self, point: Array, *, with_sites: bool = False) -> RecordedRun:
        """Call the function at a point. Random draws and TD targets stay as on the first call."""
        turns, weights = itertools.count(), set(self.weights.values())
        sites: dict[Tensor, CallSite] = {}

        def handle(op: Primitive, operands: tuple[Value, ...], params: Params) -> Tensor:
            self.unused.difference_update(x for x in operands if isinstance(x, Tensor))
            self.isolation.notice(op, operands, params)
            if op.kind == "random" or (op is stop_gradient and params["reason"] == TD_TARGET):
                return self._held.setdefault(next(turns), apply(op, operands, params))
            if op is cast and params["dtype"].kind == "f":
                return apply(cast, operands, {"dtype": _FLOAT64})
            node = apply(op, tuple(map(_widened, operands)), params)
            if with_sites:
                sites[node] = call_site()
            return node

        self.isolation.reset()
        leaves = [self._leaf(k, value) for k, value in enumerate(self.split(point))]
        with enable_grad(), intercept(handle):
            root = self.function(leaves)
            # The next call changes a weight, so the result cannot be that very node.
            return RecordedRun(Tensor(root) if root in weights else root, leaves, sites)

    def _leaf(self, k: int, value: Value) -> Tensor:
        if k not in self.weights:
            return Tensor(value, requires_grad=True)
        Parameter.adopt(self.weights[k], value)  # type: ignore[arg-type]  # any leaf will do
        return self.weights[k]

    def forward(self, point: Array) -> Value:
        return self.record(point).root.data

    def backward(self, seed: Array) -> tuple[Array, float]:
        root, leaves, _ = self.base
        grads = backpropagate(root, seed[()])
        self.cost = sum(node.size + _NODE_COST for node in grads)
        noise = 0.0
        for node, grad in grads.items():  # rounding a node moves the result by gradient × error
            if node.op is not None or node is root:
                noise += length(grad * _rounding_error(node))
        return joined([grads[x] if x in grads else np.zeros(x.shape) for x in leaves]), noise

    def with_cuts_held(self) -> GraphFunction:
        """Return the function that backpropagation sees: the graph, with every cut fixed."""
        root, leaves, _ = self.base
        variables = dict(zip(leaves, self.variables, strict=True))
        return ReplayedFunction(nodes_of(root), variables, self.isolation, hold_cuts=True)


class ReplayedFunction(GraphFunction):
    """The newest of some recorded nodes, as a function of others among them."""

    def __init__(
        self,
        nodes: Sequence[Tensor],
        variables: Mapping[Tensor, Variable],
        isolation: Isolation,
        **how: Value,
    ) -> None:
        """``how`` goes to ``replay``."""

        def function(values: Sequence[Value]) -> Value:
            changed = dict(zip(variables, values, strict=True))
            return replay(nodes, changed, **how).get(nodes[-1], unchanged)

        unchanged = Tensor(nodes[-1].data)
        super().__init__(function, list(variables.values()), isolation)

    def record(self, point: Array, *, with_sites: bool = False) -> RecordedRun:
        self.isolation.reset()
        leaves = [Tensor(value, requires_grad=True) for value in self.split(point)]
        with enable_grad():
            return RecordedRun(self.function(leaves), leaves, {})

    def forward(self, point: Array) -> Value:
        self.isolation.reset()
        return np.asarray(self.function(self.split(point)))  # on arrays, which is quicker


class GradientFunction(GraphFunction):
    """The gradient of Σ cotangent·f, as a function of the variables of f and of the cotangent."""

    def __init__(self, f: GraphFunction, cotangent: Array, live: Value) -> None:
        """``live`` marks the results of f that count."""

        def gradient(leaves: Sequence[Tensor]) -> Tensor:
            *variables, weights = leaves
            root = f.function(variables)
            if not live.all():
                root = np.where(live, root, 0)  # type: ignore[assignment]
            grads = backpropagate(
                root,
                weights if self._differentiable else weights.data,
                within=dependents_of(root, variables),
                differentiable=self._differentiable,
            )
            parts = [np.ravel(grads.get(x, np.zeros(x.shape))) for x in variables]
            return Tensor(np.concatenate(parts))

        self._differentiable = True
        variables = [*f.variables, Variable("the cotangent", cotangent)]
        super().__init__(gradient, variables, f.isolation, f.weights)

    def forward(self, point: Array) -> Value:
        """Run the rules on arrays, as a first derivative does."""
        self._differentiable = False
        try:
            return super().forward(point)
        finally:
            self._differentiable = True


def call_site() -> CallSite:
    """Return the innermost place on the call stack that is the user's own code."""
    frame, libraries = sys._getframe(), ("tinygrad_rl", "numpy")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in libraries:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def _rounding_error(node: Tensor) -> Value:
    """Return how far rounding may have moved each element of a node."""
    eps, tiny = _PRECISION.get(node.dtype.char, _PRECISION["d"])
    size, name = abs(node.data * 1.0) + tiny, node.op and node.op.name
    if name in _ELIMINATIONS and size.size and (matrix := node.saved[0]).size:
        condition = np.linalg.cond(np.nan_to_num(matrix), 1)
        return np.max(size) * min(eps * float(np.max(condition)), 1 / eps)
    if name in ("remainder", "fmod"):  # teeth that are narrower than every step hide the slope
        x, period = map(np.abs, node.saved)
        return np.where(period < 1e-11 * x, x, eps * size)
    return eps * size


def _widened(operand: Value) -> Value:
    dtype = getattr(operand, "dtype", _FLOAT64)
    if dtype == _FLOAT64 or dtype.kind != "f":
        return operand
    return cast(operand, dtype=_FLOAT64)


def tracked_inputs(node: Tensor) -> dict[int, Tensor]:
    """Return, by position, the inputs that a gradient flows to from a node."""
    return {
        k: x
        for k, x in enumerate(node.inputs)
        if isinstance(x, Tensor) and x.requires_grad and node.op and node.op.has_rule(k)
    }
