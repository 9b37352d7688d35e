"""A forward and a backward pass in plain NumPy, as one function for the judge."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.checking.differences import ROUNDING
from tinygrad_rl.checking.flat_function import (
    Array,
    FlatFunction,
    Variable,
    element_name,
    joined,
    length,
)
from tinygrad_rl.checking.variables import argument_names, labelled
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.operation import Value
from tinygrad_rl.state.isolation import Isolation

_ABSENT = object()


class BackwardRaisedError(Exception):
    """The backward pass raised this error's cause. It holds the names of the arguments."""


class HandWritten:
    """``out, cache = forward(*args)`` and ``gradients = backward(dout, cache)``.

    Every call gets copies and starts from the same state, so both may edit what they are given.
    """

    def __init__(
        self,
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        isolation: Isolation,
    ) -> None:
        self._forward, self._backward, self._isolation = forward, backward, isolation
        self.names = argument_names(forward, len(args))
        self._args, self._kwargs = [*map(_prepared, args)], kwargs
        # Beside text, a lone float is a setting such as a dropout rate.
        wanted = {0, 2} if any(isinstance(x, str) for x in args) else {0, 1, 2}
        if wanted.isdisjoint(map(_rank, self._args)):
            raise ArgumentError(
                "tg.check_backward needs an array to differentiate by, and got none. For shapes "
                'such as "N D", use tinygrad_rl.testing.check_backward, which makes the arrays.'
            )
        self._values: dict[str, Array] = {}
        self._out, _ = self._run({})
        if narrow := [x.dtype for x in trees.flatten(self._out, _is_array) if _is_narrow(x)]:
            raise ArgumentError(
                f"forward was given float64 and returned {narrow[0]}, which has too few digits for "
                "finite differences. Let it keep the dtype of its input, as with dtype=x.dtype."
            )
        #: The shape of each output, and all their elements as one vector.
        self.shapes = [np.shape(part) for part in trees.flatten(self._out, _is_array)]
        self.value = self.output({})
        #: For each argument that backward gives a gradient for: where that is in its result.
        self._places = self._matched(self._raw_gradients(np.ones(self.value.shape)))
        self.variables = [
            Variable(label, np.array(leaf, np.float64))
            for k in self._places
            for label, leaf in _leaves(self.names[k], self._args[k]).items()
            if _is_numeric(leaf)
        ]
        self._values = dict(self.variables)
        self.value = self.output({})  # again, as whole numbers with a gradient are floats by now
        #: The arrays of floats that are taken as data, as backward gives one array alone.
        self.left_out = [
            name
            for k, name in enumerate(self.names)
            if k not in self._places and _rank(self._args[k]) == 0
        ]

    @property
    def indices(self) -> list[Value]:
        """The arguments that are arrays of integers, and that have no gradient."""
        others = [x for k, x in enumerate(self._args) if k not in self._places]
        arrays = trees.flatten([others, dict(self._kwargs)], _is_array)
        return [np.asarray(x) for x in arrays if _is_array(x) and np.asarray(x).dtype.kind in "iu"]

    def _run(self, changed: Mapping[str, Value]) -> tuple[Any, Any]:
        values, args = self._values | dict(changed), []
        self._isolation.reset()
        for name, arg in zip(self.names, self._args, strict=True):
            leaves = [values.get(label, leaf) for label, leaf in _leaves(name, arg).items()]
            nesting = trees.map_leaves(lambda _: 0, arg, _is_array)
            args.append(trees.unflatten(nesting, map(_copied, leaves)))
        result = self._forward(*args, **trees.map_leaves(_copied, dict(self._kwargs), _is_array))
        if not (isinstance(result, tuple) and len(result) >= 2):
            raise ArgumentError(
                f"forward must return (out, cache), and returned {type(result).__name__}. The "
                "cache is whatever backward needs, and may be None."
            )
        out = result[0] if len(result) == 2 else result[:-1]
        if not all(map(_is_numeric, trees.flatten(out, _is_array))):
            raise ArgumentError(
                f"forward must return NumPy arrays and then its cache, and began with {out!r:.60}. "
                "For a function of Tensors, use tg.check_grad."
            )
        return out, result[-1]

    def output(self, changed: Mapping[str, Value]) -> Array:
        """Return the outputs as one vector, with other values for some variables."""
        return joined(trees.flatten(self._run(changed)[0], _is_array))

    def douts(self, seed: Array) -> list[Value]:
        """Return the upstream gradient of each output, from a vector of them all."""
        parts = np.split(seed.copy(), np.cumsum([math.prod(s) for s in self.shapes])[:-1])
        return [part.reshape(shape)[()] for part, shape in zip(parts, self.shapes, strict=True)]

    def dout_name(self, output: int) -> str:
        """Return the name of an element of dout, from its position among all outputs."""
        for k, shape in enumerate(self.shapes):  # noqa: B007
            if output < math.prod(shape):
                break
            output -= math.prod(shape)
        return element_name(f"dout{k + 1}" if len(self.shapes) > 1 else "dout", shape, output)

    def dout_text(self, output: int | None) -> str:
        """Describe the dout that is 1 at one output, or a random one."""
        if output is None:
            return "a random dout"
        return f"{self.dout_name(output)} = 1" + (" and the rest 0" if self.value.size > 1 else "")

    def _raw_gradients(self, seed: Array, edit: Callable[[Any], Any] | None = None) -> Any:
        cache = self._run({})[1]
        if edit is not None:
            cache = trees.map_leaves(edit, cache, _is_array)
        nesting = trees.map_leaves(lambda _: 0, self._out, _is_array)
        dout = trees.unflatten(nesting, self.douts(seed))
        try:
            return self._call_backward(dout, cache)
        except (ArithmeticError, LookupError, ValueError, TypeError) as error:
            floats = [n for n, x in zip(self.names, self._args, strict=True) if _rank(x) == 0]
            raise BackwardRaisedError(floats or self.names) from error

    def _call_backward(self, dout: Any, cache: Any) -> Any:
        if isinstance(dout, tuple) and _takes(self._backward, len(dout) + 1):
            return self._backward(*dout, cache)
        if self.shapes == [()] and _takes(self._backward, 1):  # a loss: its dout is 1
            gradients = self._backward(cache)
            return trees.map_leaves(
                lambda g: np.multiply(g, dout) if _is_numeric(g) else g, gradients, _is_array
            )
        return self._backward(dout, cache)

    def _matched(self, result: Any) -> dict[int, Any]:
        """Tell which argument each part of backward's result is for. None is the whole result."""
        # Where there are too few gradients, labels, settings and sizes are the ones without.
        likely = sorted(range(len(self._args)), key=lambda k: _rank(self._args[k]))
        likely = [k for k in likely if _rank(self._args[k]) < 3]
        floats = [k for k in likely if _rank(self._args[k]) == 0]
        if isinstance(result, Mapping):
            named = list(enumerate(self.names))
            keys = {prefix + n: k for prefix in ("d", "d_", "grad_", "") for k, n in named}
            if result and all(key in keys for key in result):
                return dict.fromkeys(floats, _ABSENT) | {keys[key]: key for key in result}
            dicts = [k for k in likely if isinstance(self._args[k], Mapping)]
            if not dicts:
                raise ArgumentError(
                    f"backward returned a dict with the keys {list(result)}, and forward's "
                    f"arguments are {self.names}. Use those names, or return a tuple in that order."
                )
            return {dicts[0]: None}
        if not isinstance(result, (tuple, list)):
            return {likely[0]: None}
        if len(result) > len(self._args):
            raise ArgumentError(
                f"backward returned {len(result)} gradients, and forward got {len(self._args)} "
                "arguments. Return one for each argument, in order."
            )
        chosen = sorted(likely[: len(result)]) if len(result) <= len(likely) else range(len(result))
        places = {k: n for n, k in enumerate(chosen) if result[n] is not None and k in likely}
        return {k: places.get(k, _ABSENT) for k in sorted({*places, *floats})}

    def with_cached(self, old: Array, new: Array, seed: Array) -> dict[str, Any]:
        """Return the gradients as they would be if the cache held one array for another."""
        return self.gradients(
            seed, lambda x: new.copy() if _is_array(x) and np.array_equal(x, old) else x
        )

    def gradients(self, seed: Array, edit: Callable[[Any], Any] | None = None) -> dict[str, Any]:
        """Return what backward gives for each variable: an array, or whatever else it was."""
        result, found = self._raw_gradients(seed, edit), dict[str, Any]()
        for k, place in self._places.items():
            if place is not _ABSENT:
                found |= _leaves(self.names[k], result if place is None else result[place])
        return {
            label: np.array(g, np.float64) if _is_numeric(g := found.get(label)) else g
            for label, _ in self.variables
        }


class OneGradient(FlatFunction):
    """The forward pass as a function of one variable, with a claim of its gradient."""

    def __init__(
        self, passes: HandWritten, variable: Variable, claim: Callable[[Array], Array]
    ) -> None:
        super().__init__([variable])
        self._passes, self._claim, self.value = passes, claim, passes.value
        self.cost = 100 * (self.value.size + sum(x.value.size for x in passes.variables))

    def forward(self, point: Array) -> Value:
        return self._passes.output({self.variables[0].label: self.split(point)[0]})

    def backward(self, seed: Array) -> tuple[Array, float]:
        # The steps inside are out of sight, so allow for some rounding at the size of each result.
        sizes = np.abs(self.value) + length(self.value) / max(self.value.size, 1) ** 0.5
        return np.ravel(self._claim(seed)), 4 * ROUNDING * length(seed * sizes)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(x) in (int, float, list) and _is_numeric(x) for x in value)
    kinds = (np.ndarray, np.generic, int, float)
    return isinstance(value, kinds) and np.asarray(value).dtype.kind in "fiu"


def _is_narrow(value: Any) -> bool:
    return getattr(value, "dtype", None) in (np.float32, np.float16)


def _is_array(value: Any) -> bool:
    return isinstance(value, (np.ndarray, Tensor)) or (type(value) is list and _is_numeric(value))


def _leaves(name: str, value: Any) -> dict[str, Any]:
    return dict(labelled(name, value, _is_array))


def _prepared(arg: Any) -> Any:
    """Make arrays of lists and Tensors, and widen floats, as finite differences need float64."""

    def prepared(leaf: Any) -> Any:
        if not _is_array(leaf):
            return leaf
        array = np.asarray(leaf.data if isinstance(leaf, Tensor) else leaf)
        return array.astype(np.float64) if array.dtype.kind == "f" else array

    return trees.map_leaves(prepared, arg, _is_array)


def _copied(leaf: Any) -> Any:
    return copy.copy(leaf) if _is_array(leaf) else leaf


def _rank(arg: Any) -> int:
    """Return 0 for arrays of floats, 1 for a float, 2 for arrays of integers and 3 for the rest."""
    if isinstance(arg, float):
        return 1
    kinds = {x.dtype.kind for x in trees.flatten(arg, _is_array) if isinstance(x, np.ndarray)}
    return 0 if "f" in kinds else 2 if kinds & {"i", "u"} else 3


def _takes(function: Callable[..., Any], count: int) -> bool:
    """Tell whether a function needs just so many arguments."""
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return False
    return count == sum(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in parameters)
