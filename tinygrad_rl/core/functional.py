"""Derivatives of functions: ``grad`` and its relatives. They nest to any order.

Each call differentiates by fresh nodes of its own, so an inner derivative cannot be confused with
an outer one. A result is a NumPy value, unless it depends on a Parameter or on an outer variable:
then it is a Tensor, and can be differentiated again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core.backward import backpropagate, seed_for
from tinygrad_rl.core.graph import dependents_of, reaches_tracked_leaf
from tinygrad_rl.core.modes import RECORDING, enable_grad
from tinygrad_rl.core.structure import leaves_of, rebuilt
from tinygrad_rl.core.tensor import Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.operation import Value

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def _is_tracked(value: Any) -> bool:
    return isinstance(value, Tensor) and RECORDING.get() and reaches_tracked_leaf(value)


def _result(value: Value) -> Value:
    """Return a Tensor if something outside can differentiate it, or else the user's own array."""
    if _is_tracked(value):
        return value
    value = value._array if isinstance(value, Tensor) else value
    if isinstance(value, np.ndarray):
        return value.copy() if value.ndim else value[()]
    return value


class _Call:
    """One run of a function on fresh variables, ready to be differentiated."""

    def __init__(self, f: Function, primals: Sequence[Any]) -> None:
        self.primals = primals
        self.variables = [Tensor(x, requires_grad=True) for p in primals for x in leaves_of(p)]
        try:
            with enable_grad():
                output = f(*self.structured(self.variables))
                if output is None or isinstance(output, dict):
                    raise ArgumentError(
                        f"The function returned {output!r:.40}. Return a number or an array."
                    )
                self.output = as_tensor(output)
        finally:
            for variable in self.variables:
                if variable.op is None:  # to any outer derivative, it is a constant
                    variable.requires_grad = False
        self.within = dependents_of(self.output, self.variables)
        self.nested = _is_tracked(self.output)

    def structured(self, leaves: Sequence[Value]) -> tuple[Any, ...]:
        """Arrange one value for each variable as the arguments were arranged."""
        remaining = iter(leaves)
        return tuple([rebuilt(primal, remaining) for primal in self.primals])

    def gradients(self, seed: Value) -> list[Value]:
        """Return the gradient of Σ seed·output for each variable."""
        nested = (self.nested and RECORDING.get()) or isinstance(seed, Tensor)
        grads = backpropagate(self.output, seed, within=self.within, differentiable=nested)
        return [
            _result(grads[x] if x in grads else np.zeros(x.shape, x.dtype)) for x in self.variables
        ]


def _by_argnums(f: Function, argnums: Argnums, derive: Function) -> Function:
    """Return the function that runs ``derive(g, chosen)``, with g being f of those alone."""
    numbers = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)

    @functools.wraps(f, assigned=("__name__",), updated=())
    def derivative(*args: Any, **kwargs: Any) -> Any:
        positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
        if len(set(positions)) != len(numbers):
            raise ArgumentError(
                f"argnums={argnums} must name distinct positional arguments, counted from 0, "
                f"and the call has {len(args)}."
            )

        def of_chosen(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            return f(*[replaced.get(k, arg) for k, arg in enumerate(args)], **kwargs)

        return derive(of_chosen, [args[k] for k in positions])

    return derivative


def _one_or_all(results: tuple[Any, ...], argnums: Argnums) -> Any:
    return results if isinstance(argnums, Sequence) else results[0]


def _call_and_gradient(f: Function, chosen: Sequence[Any]) -> tuple[_Call, tuple[Any, ...]]:
    call = _Call(f, chosen)
    if call.output.size != 1:
        raise ShapeError(
            f"grad needs a function that returns one number, and got shape {call.output.shape}. "
            "Pick one element, reduce with np.sum, or use tg.jacobian."
        )
    return call, call.structured(call.gradients(seed_for(call.output)))


def grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives ∂f/∂x, where x is the argument at ``argnums``.

    >>> print(grad(grad(lambda x: x**3))(2.0))
    12.0
    """
    return _by_argnums(f, argnums, lambda *call: _one_or_all(_call_and_gradient(*call)[1], argnums))


def value_and_grad(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives f and ∂f/∂x from one forward pass."""

    def derive(of_chosen: Function, chosen: Sequence[Any]) -> tuple[Value, Any]:
        call, gradient = _call_and_gradient(of_chosen, chosen)
        return _result(call.output), _one_or_all(gradient, argnums)

    return _by_argnums(f, argnums, derive)


def vjp(f: Function, *primals: Any) -> tuple[Value, Callable[[Any], tuple[Any, ...]]]:
    """Return f(*primals), and the function that takes v to vᵀJ: a tuple, one for each primal."""
    call = _Call(f, primals)

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        cotangent = Tensor(cotangent, dtype=call.output.dtype)
        seed = seed_for(call.output, cotangent)
        return call.structured(call.gradients(cotangent if _is_tracked(cotangent) else seed))

    return _result(call.output), pull_back


def jvp(f: Function, primals: Any, tangents: Any) -> tuple[Value, Value]:
    """Return f(*primals) and J·tangents. Give two tuples, or two values for one argument.

    >>> print(*jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0)))
    6.0 3.0
    """
    if not isinstance(primals, tuple):
        primals, tangents = (primals,), (tangents,)
    if not isinstance(tangents, (tuple, list)) or len(tangents) != len(primals):
        raise ArgumentError(f"jvp needs a tuple of {len(primals)} tangents, one for each primal.")
    value, pull_back = vjp(f, *primals)
    directions = [
        as_tensor(x) for t, p in zip(tangents, primals, strict=True) for x in leaves_of(t, p)
    ]

    def slope(v: Tensor) -> Value:  # vᵀJ·tangents is linear in v, so its gradient is J·tangents
        total = 0.0
        parts = [x for g, p in zip(pull_back(v), primals, strict=True) for x in leaves_of(g, p)]
        for part, direction in zip(parts, directions, strict=True):
            if part.shape != direction.shape:
                raise ShapeError(
                    f"jvp got a tangent of shape {direction.shape} for a primal of shape "
                    f"{part.shape}. They must be the same."
                )
            total = total + (part * direction).sum()
        return total

    with np.errstate(all="ignore"):
        return value, grad(slope)(np.zeros(value.shape, value.dtype))


def _jacobians(f: Function, chosen: Sequence[Any]) -> tuple[Any, ...]:
    call = _Call(f, chosen)
    output = call.output
    rows = []
    for index in np.ndindex(output.shape):
        one_hot = np.zeros(output.shape, output.dtype)
        one_hot[index] = 1
        rows.append(call.gradients(one_hot))
    return call.structured(
        [
            _result(np.stack([row[k] for row in rows]).reshape(output.shape + x.shape))
            if rows
            else np.zeros(output.shape + x.shape, x.dtype)
            for k, x in enumerate(call.variables)
        ]
    )


def jacobian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives every ∂f_i/∂x_j, in shape ``f(x).shape + x.shape``."""
    return _by_argnums(f, argnums, lambda *call: _one_or_all(_jacobians(*call), argnums))


def hessian(f: Function, argnums: Argnums = 0) -> Function:
    """Return the function that gives every ∂²f/∂x_i∂x_j. Several arrays give a table of blocks."""

    def derive(of_chosen: Function, chosen: Sequence[Any]) -> Any:
        def first(k: int, *args: Any) -> Value:
            blocks = zip(_jacobians(of_chosen, args), chosen, strict=True)
            return [x for block, like in blocks for x in leaves_of(block, like)][k]

        count = sum(len(leaves_of(argument)) for argument in chosen)
        rows = (
            _one_or_all(_jacobians(functools.partial(first, k), chosen), argnums)
            for k in range(count)
        )
        return _one_or_all(tuple([rebuilt(argument, rows) for argument in chosen]), argnums)

    return _by_argnums(f, argnums, derive)
