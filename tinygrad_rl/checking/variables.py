"""Turns the arguments of ``check_grad`` into one function of named variables."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.checking.flat_function import Variable
from tinygrad_rl.checking.graph_function import GraphFunction
from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.ops.operands import real_array
from tinygrad_rl.state.isolation import Isolation
from tinygrad_rl.trees import is_array_like


def function_of(
    f: Callable[..., Any], arrays: Sequence[Any], wrt: Any, isolation: Isolation
) -> GraphFunction:
    """Return f as a function of its arrays and of the tracked leaves in ``wrt``."""
    if isinstance(f, Tensor) or not callable(f):
        raise ArgumentError(
            f"check_grad needs a function to call again and again, and got a {type(f).__name__}. "
            "Write check_grad(lambda: loss(net), wrt=net.parameters())."
        )
    arguments = [
        Variable(label, real_array(x.data if isinstance(x, Tensor) else x, np.float64))
        for name, array in zip(argument_names(f, len(arrays)), arrays, strict=True)
        for label, x in labelled(name, array)
    ]
    labels = _weights(wrt)
    isolation.add(list(labels))
    variables = arguments + [Variable(label, leaf.data) for leaf, label in labels.items()]
    if not variables:
        raise ArgumentError(
            "check_grad has nothing to differentiate by. Give arrays for f, or wrt= with at least "
            "one Parameter that is not frozen."
        )

    # Telling a list of numbers from a tree means reading all of it, so do that only once.
    nesting = [trees.map_leaves(lambda _: 0, array, is_array_like) for array in arrays]

    def function(leaves: Sequence[Tensor]) -> Tensor:
        result = f(*trees.unflatten(nesting, leaves))
        parts = [as_tensor(part) for part in trees.flatten(result, is_array_like)]
        if not parts:
            raise ArgumentError(f"The function returned {result!r}. Return a number or an array.")
        return parts[0] if len(parts) == 1 else as_tensor(np.concatenate(parts, axis=None))

    return GraphFunction(function, variables, isolation, dict(enumerate(labels, len(arguments))))


def argument_names(f: Callable[..., Any], count: int) -> list[str]:
    """Return what a function calls its first arguments."""
    try:
        parameters = list(inspect.signature(f).parameters.values())
    except (TypeError, ValueError):  # some of NumPy's functions do not tell
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if len(names) >= count:
        return names[:count]
    return ["x"] if count == 1 else [f"x{k}" for k in range(count)]


def labelled(
    label: str, value: Any, is_leaf: Callable[[Any], bool] = is_array_like
) -> Iterator[tuple[str, Any]]:
    """Yield the arrays in an argument, each with its path: params['w']."""
    members = trees.children(value, is_leaf)
    if members is None:
        yield label, value
        return
    fields = getattr(value, "_fields", None)
    for key, item in members.items():
        if isinstance(value, (dict, list, tuple)) and not fields:
            yield from labelled(f"{label}[{key!r}]", item, is_leaf)
        else:
            yield from labelled(f"{label}.{fields[key] if fields else key}", item, is_leaf)


def _weights(wrt: Any) -> dict[Tensor, str]:
    """Return the label of each tracked leaf."""
    if hasattr(wrt, "parameters"):
        wrt = wrt.parameters()
    given = wrt if isinstance(wrt, Iterable) and not isinstance(wrt, Tensor) else [wrt]
    entries = given.items() if isinstance(given, Mapping) else ((None, x) for x in given)
    labels: dict[Tensor, str] = {}
    taken: set[str] = set()
    for k, (key, leaf) in enumerate([] if wrt is None else entries):
        if not isinstance(leaf, Tensor) or leaf.op is not None:
            got = "a computed Tensor" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise ArgumentError(
                f"wrt takes Parameters and other leaf Tensors, and got {got}. Pass plain values "
                "as arguments: check_grad(f, x)."
            )
        if leaf.requires_grad and leaf not in labels:
            label = str(key or leaf.name or f"wrt[{k}]")
            labels[leaf] = f"wrt[{k}]" if label in taken else label
            taken.add(label)
    return labels
