"""Runs the function under test again and again: in float64, repeatably, and leaving no trace."""

from __future__ import annotations

import copy
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tinygrad_rl.core import Parameter, Tensor, apply, backpropagate, enable_grad, intercept
from tinygrad_rl.core.graph import dependents_of, nodes_of
from tinygrad_rl.core.names import TD_TARGET
from tinygrad_rl.operation import Params, Primitive, Value
from tinygrad_rl.ops.elementwise import cast, stop_gradient

Array: TypeAlias = NDArray[np.float64]
Function: TypeAlias = Callable[[Sequence[Tensor]], Tensor]

_FLOAT64 = np.dtype(np.float64)
_LIBRARIES = ("tinygrad_rl", "numpy")


def element_name(label: str, shape: tuple[int, ...], position: int) -> str:
    """Return an element of a flattened array as a user would index it: x[1, 2]."""
    index = ", ".join(map(str, np.unravel_index(position, shape))) if shape else ""
    return f"{label}[{index}]" if index else label


@dataclass(frozen=True)
class Variable:
    """An array to differentiate by."""

    label: str
    value: Value
    #: The leaf that the function finds by itself, such as a weight. None for an argument.
    leaf: Tensor | None = None


class Run(NamedTuple):
    """One call of the function: its result, and the node of each variable."""

    root: Tensor
    leaves: Sequence[Tensor]
    #: If asked for: the user's file and line that made each node.
    lines: dict[Tensor, str]


class Subject:
    """A function of several arrays, seen as a function of one flat float64 vector."""

    def __init__(
        self, function: Function, variables: Sequence[Variable], quick: Function | None = None
    ) -> None:
        """``quick`` gives the same values as ``function``, and need not record a graph."""
        self.function, self.quick, self.variables = function, quick or function, variables
        self.point: Array = flatten([x.value for x in variables])
        self.starts = [0, *itertools.accumulate(x.value.size for x in variables)]
        #: Holds each leaf of ``variables`` once an operation has read it.
        self.used: set[Tensor] = set()
        self._held: list[Tensor] = []
        self._generators: dict[int, tuple[Any, Any]] = {}

    def locate(self, position: int) -> tuple[int, str]:
        """Return the variable that a position of the vector lies in, and that element's name."""
        k = int(np.searchsorted(self.starts, position, side="right")) - 1
        variable = self.variables[k]
        return k, element_name(variable.label, variable.value.shape, position - self.starts[k])

    def run(self, point: Array, *, quick: bool = False, with_lines: bool = False) -> Run:
        """Call the function at a point. Afterwards, every leaf that it read is as it was."""
        before = {
            x.leaf: (x.leaf._array, x.leaf._grad) for x in self.variables if x.leaf is not None
        }
        weights = set(before)
        turns = itertools.count()
        lines: dict[Tensor, str] = {}

        def handle(op: Primitive, operands: tuple[Value, ...], params: Params) -> Tensor:
            for x in operands:
                if isinstance(x, Tensor) and x.op is None:
                    if x in weights:
                        self.used.add(x)
                    elif x not in before and (x.requires_grad or isinstance(x, Parameter)):
                        before[x] = (x._array, x._grad)
            if op.kind == "random" or (op is stop_gradient and params["reason"] == TD_TARGET):
                return self._hold(next(turns), op, operands, params)
            if op is cast and params["dtype"].kind == "f":
                return apply(cast, operands, {"dtype": _FLOAT64})
            node = apply(op, tuple(map(_widened, operands)), params)
            if with_lines:
                lines[node] = _users_line()
            return node

        try:
            leaves = [self._leaf(k, point) for k in range(len(self.variables))]
            with enable_grad(), intercept(handle):
                root = (self.quick if quick else self.function)(leaves)
                # A weight gets its old value back below, so the result cannot be that very node.
                return Run(Tensor(root) if root in weights else root, leaves, lines)
        finally:
            for leaf, (data, grad) in before.items():
                leaf._array, leaf._grad = data, grad

    def _leaf(self, k: int, point: Array) -> Tensor:
        variable = self.variables[k]
        value = point[self.starts[k] : self.starts[k + 1]].reshape(variable.value.shape)[()]
        leaf = Tensor(0.0, requires_grad=True) if variable.leaf is None else variable.leaf
        leaf._array, leaf._grad = value, None
        return leaf

    def _hold(
        self, turn: int, op: Primitive, operands: tuple[Value, ...], params: Params
    ) -> Tensor:
        """Return what a random draw or a TD target was on the first run."""
        if turn == len(self._held):
            if (rng := params.get("rng")) is not None:  # draw from a copy, not from the user's
                pair = self._generators.setdefault(id(rng), (rng, copy.deepcopy(rng)))
                params = {**params, "rng": pair[1]}
            self._held.append(apply(op, operands, params))
        return self._held[turn]


def _users_line() -> str:
    """Return the innermost place on the call stack that is the user's own code."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}, line {frame.f_lineno}"


def _widened(operand: Value) -> Value:
    dtype = getattr(operand, "dtype", _FLOAT64)
    if dtype == _FLOAT64 or dtype.kind != "f":
        return operand
    return cast(operand, dtype=_FLOAT64)


def flatten(values: Sequence[Value]) -> Array:
    """Return the elements of several arrays as one float64 vector."""
    return np.concatenate([np.ravel(value) for value in values], dtype=np.float64)


def has_rule(node: Tensor, position: int) -> bool:
    """Tell whether a gradient flows from a node to one of its inputs."""
    source = node.inputs[position]
    tracked = isinstance(source, Tensor) and source.requires_grad
    return tracked and node.op is not None and node.op.has_rule(position)


def with_constants_held(subject: Subject) -> Subject:
    """Return the function that backpropagation sees: the recorded graph, with every cut fixed."""
    root, recorded, _ = subject.run(subject.point)
    moving = dependents_of(root, recorded)
    nodes = [node for node in nodes_of(root) if node in moving and node.op is not None]

    def replay(leaves: Sequence[Tensor]) -> Tensor:
        new = dict(zip(recorded, leaves, strict=True))
        for node in nodes:
            assert node.op is not None
            operands = [
                new[x] if has_rule(node, k) and x in new else node._saved[k]
                for k, x in enumerate(node.inputs)
            ]
            new[node] = apply(node.op, tuple(operands), node.params)
        return new.get(root, root)

    return Subject(replay, [Variable(x.label, x.value) for x in subject.variables])


def gradient_of(subject: Subject, cotangent: Array, live: NDArray[np.bool_]) -> Subject:
    """Return the gradient of Σ cotangent·f, as a function of the variables and the cotangent.

    ``live`` marks the results that count.
    """

    def gradient(leaves: Sequence[Tensor], differentiable: bool = True) -> Tensor:
        *variables, weights = leaves
        root = subject.function(variables)
        seed = weights if differentiable else weights._array
        if not live.all():
            root = np.where(live, root, 0)  # type: ignore[assignment]
        within = dependents_of(root, variables)
        grads = backpropagate(root, seed, within=within, differentiable=differentiable)
        parts = [np.ravel(grads.get(x, np.zeros(x.shape))) for x in variables]
        return Tensor(np.concatenate(parts))

    variables = [*subject.variables, Variable("the cotangent", cotangent)]
    return Subject(gradient, variables, quick=lambda leaves: gradient(leaves, False))
