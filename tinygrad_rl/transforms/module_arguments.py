"""A Module as an argument of ``grad``: it counts as a dict of its Parameters."""

from collections.abc import Sequence
from typing import Any

from tinygrad_rl import trees


def _is_module(value: Any) -> bool:
    return hasattr(type(value), "with_parameters")


class ModuleArguments:
    """Arguments with each Module replaced by its Parameters, and the way back."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._given = tuple(arguments)
        self._has_modules = any(map(_is_module, trees.flatten(self._given)))
        self.as_parameters: Sequence[Any] = self._given
        if self._has_modules:
            self.as_parameters = trees.map_leaves(
                lambda x: dict(x.named_parameters()) if _is_module(x) else x, self._given, _is_leaf
            )

    def restored(self, arguments: tuple[Any, ...]) -> Any:
        """Return arguments like ``as_parameters``, with Modules that compute with those dicts."""
        if not self._has_modules:
            return arguments
        given = trees.flatten(self._given, _is_leaf)
        parts = zip(given, trees.flatten_like(self._given, arguments, _is_leaf), strict=True)
        leaves = [x.with_parameters(part) if _is_module(x) else part for x, part in parts]
        return trees.unflatten(self._given, leaves, _is_leaf)


def _is_leaf(value: Any) -> bool:
    return trees.is_array_like(value) and not any(map(_is_module, trees.flatten(value)))
