"""Derivatives of functions: ``grad`` and its relatives. They nest to any order.

Each call differentiates by fresh nodes of its own, so an inner derivative cannot be confused with
an outer one. A result is a NumPy value, unless it depends on a Parameter or on an outer variable:
then it is a Tensor, and can be differentiated again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.arguments import flag
from tinygrad_rl.core.graph import dependents_of, reaches_tracked_leaf
from tinygrad_rl.core.masks import backpropagate
from tinygrad_rl.core.modes import RECORDING, WATCH, enable_grad
from tinygrad_rl.core.parameter import Parameter
from tinygrad_rl.core.tensor import Tensor, as_tensor, seed_for
from tinygrad_rl.errors import ArgumentError, LimitError, ShapeError
from tinygrad_rl.operation import Value
from tinygrad_rl.transforms.lost import CopyLog, refuse_lost_gradients
from tinygrad_rl.transforms.module_arguments import ModuleArguments
from tinygrad_rl.transforms.vmap import vmap
from tinygrad_rl.trees import is_array_like, is_one_result

Function = Callable[..., Any]
Argnums = int | Sequence[int]

#: The most elements in a Jacobian or Hessian: 2 GB of float64, or the Hessian of 16,384 inputs.
MAX_JACOBIAN_SIZE = 2**28
_ELEMENTS_AT_ONCE = 2**21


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


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Return several Tensors as one, from which a single walk can start."""
    return parts[0] if len(parts) == 1 else np.concatenate([x.ravel() for x in parts])  # type: ignore[return-value]


def _pair(returned: Any) -> tuple[Any, Any]:
    if type(returned) is not tuple or len(returned) != 2:
        raise ArgumentError(
            "With has_aux=True the function must return a pair: what to differentiate, and the "
            f"rest. It returned {returned!r:.60}."
        )
    return returned


class _Call:
    """One run of a function on fresh variables, ready to be differentiated."""

    def __init__(self, f: Function, primals: Sequence[Any], has_aux: bool = False) -> None:
        modules = ModuleArguments(primals)
        self.primals = primals = modules.as_parameters
        given = [x for primal in primals for x in trees.flatten(primal, is_array_like)]
        self.given, self.variables = given, [Tensor(x, requires_grad=True) for x in given]
        try:
            with enable_grad(), CopyLog() as copies:
                self.returned = f(*modules.restored(self.like_primals(self.variables)))
                if has_aux:
                    self.returned, self.aux = _pair(self.returned)
                self.outputs = [as_tensor(y) for y in trees.flatten(self.returned, is_one_result)]
                if not self.outputs:
                    raise ArgumentError(
                        f"The function returned {self.returned!r}. Return a number or an array."
                    )
                self.root = _joined(self.outputs)
        finally:
            for variable in self.variables:
                if variable.op is None:  # to any outer derivative, it is a constant
                    variable.requires_grad = False
        self.within = dependents_of(self.root, self.variables)
        refuse_lost_gradients(self.root, self.variables, given, copies)
        self.nested = _is_tracked(self.root)

    def like_primals(self, leaves: Sequence[Value]) -> tuple[Any, ...]:
        """Arrange one value for each variable as the arguments were arranged."""
        remaining = iter(leaves)
        return tuple([trees.unflatten(x, remaining, is_array_like) for x in self.primals])

    def like_outputs(self, leaves: Sequence[Value]) -> Any:
        """Arrange one value for each output as the function returned them."""
        return trees.unflatten(self.returned, leaves, is_one_result)

    def value(self) -> Any:
        """Return what the function returned, as the user is to get it."""
        return self.like_outputs([_result(y) for y in self.outputs])

    def extras(self) -> Any:
        """Return the second part of what the function returned, under ``has_aux``."""
        return trees.map_leaves(lambda x: _result(x) if isinstance(x, Tensor) else x, self.aux)

    def gradients(self, seed: Value, mask: Value = None) -> list[Value]:
        """Return the gradient of Σ seed·root for each variable."""
        nested = (self.nested and RECORDING.get()) or isinstance(seed, Tensor)
        grads = backpropagate(self.root, seed, within=self.within, differentiable=nested, mask=mask)
        if (watch := WATCH.get()) is not None and isinstance(self.root._array, np.generic):
            pairs = zip(self.given, self.variables, strict=True)
            weights = {w: grads[x] for w, x in pairs if isinstance(w, Parameter) and x in grads}
            watch.backward(self.root, grads | weights, adds=False)
        return [
            _result(grads[x] if x in grads else np.zeros(x.shape, x.dtype)) for x in self.variables
        ]

    def vector_jacobian(self, cotangents: Sequence[Any]) -> list[Value]:
        """Return vᵀJ for each variable, given the part of v for each output."""
        parts = [Tensor(v, dtype=y.dtype) for y, v in zip(self.outputs, cotangents, strict=True)]
        for y, v in zip(self.outputs, parts, strict=True):
            seed_for(y, v)  # refuses another shape
        seed = _joined(parts)
        return self.gradients(seed if _is_tracked(seed) else seed._array)


def _by_argnums(
    f: Function, argnums: Argnums, has_aux: bool, derive: Callable[[_Call, Function], Any]
) -> Function:
    """Return the function that runs f on fresh variables at ``argnums``, and then ``derive``.

    That also gets the function which arranges one value for each variable, as the user expects.
    """
    has_aux = flag("has_aux", has_aux)
    several = isinstance(argnums, Sequence)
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

        call = _Call(of_chosen, [args[k] for k in positions], has_aux)
        return derive(call, call.like_primals if several else lambda x: call.like_primals(x)[0])

    return derivative


def _gradient(call: _Call, arranged: Function) -> Any:
    if call.root.size != 1:
        shapes = " and ".join(f"shape {y.shape}" for y in call.outputs[:3])
        raise ShapeError(
            f"grad needs a function that returns one number, and got {shapes}. "
            "Pick one element, reduce with np.sum, or use tg.jacobian."
        )
    return arranged(call.gradients(seed_for(call.root)))


def grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return the function that gives ∂f/∂x, where x is the argument at ``argnums``.

    With ``has_aux``, f returns ``(value, aux)``, and the result is ``(gradient, aux)``.

    >>> print(grad(grad(lambda x: x**3))(2.0))
    12.0
    """
    return _by_argnums(f, argnums, has_aux, _with_aux(_gradient) if has_aux else _gradient)


def _with_aux(derive: Callable[[_Call, Function], Any]) -> Callable[[_Call, Function], Any]:
    return lambda call, arranged: (derive(call, arranged), call.extras())


def value_and_grad(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return the function that gives ``(f, ∂f/∂x)``, or ``((f, aux), ∂f/∂x)``, from one pass."""

    def derive(call: _Call, arranged: Function) -> tuple[Any, Any]:
        gradient = _gradient(call, arranged)
        return (call.value(), call.extras()) if has_aux else call.value(), gradient

    return _by_argnums(f, argnums, has_aux, derive)


def vjp(f: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return f(*primals), and the function that takes v to vᵀJ: a tuple, one for each primal.

    With ``has_aux``, f returns ``(value, aux)``, and aux comes third.
    """
    call = _Call(f, primals, flag("has_aux", has_aux))

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        parts = trees.flatten_like(call.returned, cotangent, is_one_result)
        return call.like_primals(call.vector_jacobian(parts))

    return (call.value(), pull_back, call.extras()) if has_aux else (call.value(), pull_back)


def jvp(f: Function, primals: Any, tangents: Any) -> tuple[Value, Value]:
    """Return f(*primals) and J·tangents. Give two tuples, or two values for one argument.

    >>> print(*jvp(lambda x, y: x * y, (2.0, 3.0), (1.0, 0.0)))
    6.0 3.0
    """
    if type(primals) is not tuple:
        primals, tangents = (primals,), (tangents,)
    if not isinstance(tangents, (tuple, list)) or len(tangents) != len(primals):
        raise ArgumentError(f"jvp needs a tuple of {len(primals)} tangents, one for each primal.")
    call = _Call(f, primals)
    directions = [
        as_tensor(leaf)
        for primal, tangent in zip(call.primals, tangents, strict=True)
        for leaf in trees.flatten_like(primal, tangent, is_array_like)
    ]
    for x, direction in zip(call.variables, directions, strict=True):
        if x.shape != direction.shape:
            raise ShapeError(
                f"jvp got a tangent of shape {direction.shape} for a primal of shape {x.shape}. "
                "They must be the same."
            )

    def slope(*v: Tensor) -> Value:  # vᵀJ·tangents is linear in v, so its gradient is J·tangents
        return sum((g * t).sum() for g, t in zip(call.vector_jacobian(v), directions, strict=True))

    with np.errstate(all="ignore"):
        by_v = grad(slope, range(len(call.outputs)))
        slopes = by_v(*[np.zeros(y.shape, y.dtype) for y in call.outputs])
    return call.value(), call.like_outputs(slopes)


def _rows(call: _Call) -> list[Value]:
    """Return, for each variable, the gradient of each element of the root, along a first axis."""
    root = call.root
    if not root.size:
        return [np.zeros((0, *x.shape), x.dtype) for x in call.variables]
    if root.size == 1:
        return [np.expand_dims(g, 0) for g in call.gradients(seed_for(root))]
    # One walk takes many rows, and holds a gradient for each of them at every node.
    count = max(1, _ELEMENTS_AT_ONCE // sum(node.size for node in call.within | {root}))
    walks = vmap(lambda one_hot: tuple(call.gradients(one_hot, mask=one_hot)))
    parts = []
    for start in range(0, root.size, count):
        one_hots = np.eye(min(count, root.size - start), root.size, start, root.dtype)
        parts.append(walks(one_hots.reshape((len(one_hots), *root.shape))))
    return [np.concatenate(x) if x[1:] else x[0] for x in zip(*parts, strict=True)]


def _jacobian(call: _Call, arranged: Function) -> Any:
    root, width = call.root, sum(x.size for x in call.variables)
    if root.size * width > MAX_JACOBIAN_SIZE:
        raise LimitError(
            f"A Jacobian or Hessian of {root.size:,} × {width:,} is past the limit of "
            f"{MAX_JACOBIAN_SIZE:,} elements. tg.vjp and tg.jvp give its product with a vector."
        )
    by_variable = _rows(call)

    def block(y: Tensor, start: int, k: int, x: Tensor) -> Value:
        rows = by_variable[k] if y.size == root.size else by_variable[k][start : start + y.size]
        return _result(rows.reshape(y.shape + x.shape))

    starts = np.cumsum([0] + [y.size for y in call.outputs])
    return call.like_outputs(
        [
            arranged([block(y, start, k, x) for k, x in enumerate(call.variables)])
            for y, start in zip(call.outputs, starts, strict=False)
        ]
    )


def jacobian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return the function that gives every ∂f_i/∂x_j, in shape ``f(x).shape + x.shape``."""
    return _by_argnums(f, argnums, has_aux, _with_aux(_jacobian) if has_aux else _jacobian)


def hessian(f: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Return the function that gives every ∂²f/∂x_i∂x_j. Several arrays give a table of blocks."""
    return jacobian(jacobian(f, argnums, has_aux), argnums, has_aux)
