"""Trees: values nested in tuples, lists, dicts, named tuples and dataclasses.

None is a tree with no leaves. Each function takes ``is_leaf``, which can stop it at any value.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from tinygrad_rl.errors import ArgumentError

IsLeaf: TypeAlias = Callable[[Any], bool] | None
#: The keys, positions and field names that lead from the root of a tree to one leaf.
KeyPath: TypeAlias = tuple[Any, ...]

_USUAL_LEAVES = frozenset({np.ndarray, int, float, str})


def children(tree: Any, is_leaf: IsLeaf = None) -> Mapping[Any, Any] | None:
    """Return what a container holds, by key, or None for a leaf."""
    kind = type(tree)
    if kind in _USUAL_LEAVES or (is_leaf is not None and is_leaf(tree)):
        return None
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return dict(enumerate(tree))
    if isinstance(tree, dict):
        return tree
    if hasattr(kind, "__dataclass_fields__") and not callable(tree):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(kind)}
    return {} if tree is None else None


def with_children(container: Any, items: Iterable[Any]) -> Any:
    """Return a container like the given one, with other items."""
    if container is None:
        return None
    if isinstance(container, (tuple, list)):
        return getattr(container, "_make", type(container))(items)
    result = copy.copy(container)
    if isinstance(container, dict):
        for key, item in zip(container, items, strict=True):
            result[key] = item
    else:
        for field, item in zip(dataclasses.fields(container), items, strict=True):
            object.__setattr__(result, field.name, item)  # the dataclass may be frozen
    return result


def leaves_with_paths(tree: Any, is_leaf: IsLeaf = None) -> Iterator[tuple[KeyPath, Any]]:
    """Yield each leaf with the keys that lead to it.

    >>> list(leaves_with_paths({"w": [1, 2], "b": None}))
    [(('w', 0), 1), (('w', 1), 2)]
    """
    members = children(tree, is_leaf)
    if members is None:
        yield (), tree
        return
    for key, member in members.items():
        for path, leaf in leaves_with_paths(member, is_leaf):
            yield (key, *path), leaf


def flatten(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return the leaves, in order."""
    members = children(tree, is_leaf)
    if members is None:
        return [tree]
    return [leaf for member in members.values() for leaf in flatten(member, is_leaf)]


def flatten_like(like: Any, tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    """Return what a tree holds in the place of each leaf of another. Dicts match by key."""
    expected = children(like, is_leaf)
    if expected is None:
        return [tree]
    members = children(tree)
    if members is None or members.keys() != expected.keys():
        given = type(tree).__name__ + ("" if members is None else f" with {list(members)}")
        raise ArgumentError(
            f"Expected a {type(like).__name__} with {list(expected)}, and got a {given}. "
            "The two values must be nested in the same way."
        )
    return [x for key in expected for x in flatten_like(expected[key], members[key], is_leaf)]


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    """Return the same nesting, with a function applied to each leaf."""
    members = children(tree, is_leaf)
    if members is None:
        return function(tree)
    return with_children(tree, [map_leaves(function, x, is_leaf) for x in members.values()])


def unflatten(like: Any, leaves: Iterable[Any], is_leaf: IsLeaf = None) -> Any:
    """Return a tree like the given one, filled with other leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), like, is_leaf)


def is_array_like(value: Any) -> bool:
    """Tell a plain list or tuple of numbers, which is one array, from a tree of arrays."""
    return type(value) in (list, tuple) and all(
        is_array_like(item) if children(item) is not None else not getattr(item, "ndim", 0)
        for item in value
    )


def is_one_result(value: Any) -> bool:
    """Do ``is_array_like`` for a result: a tuple is several things, even if each is a number."""
    return type(value) is list and is_array_like(value)
