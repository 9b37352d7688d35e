"""Arguments that hold several arrays: a dict of weights, or a list of (w, b) pairs."""

from collections.abc import Iterator
from typing import Any


def _is_container(value: Any) -> bool:
    """Tell a collection of arrays from a list of numbers, which is itself one array."""
    if isinstance(value, (list, tuple)):
        return any(getattr(item, "ndim", 0) or _is_container(item) for item in value)
    return isinstance(value, dict)


def leaves_of(value: Any, like: Any = None) -> list[Any]:
    """Return the arrays in a value. With ``like``, split it as that other value splits."""
    like = value if like is None else like
    if not _is_container(like):
        return [value]
    keys = like if isinstance(like, dict) else range(len(like))
    return [leaf for key in keys for leaf in leaves_of(value[key], like[key])]


def rebuilt(like: Any, leaves: Iterator[Any]) -> Any:
    """Return a value of the same structure, filled with the next leaves."""
    if not _is_container(like):
        return next(leaves)
    if isinstance(like, dict):
        return {key: rebuilt(item, leaves) for key, item in like.items()}
    items = [rebuilt(item, leaves) for item in like]
    return getattr(like, "_make", type(like))(items)  # _make: a named tuple
