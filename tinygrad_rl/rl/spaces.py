"""Gymnasium's observation spaces, as plain data that a checkpoint can hold."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tinygrad_rl.errors import ArgumentError, ShapeError

#: ``{"kind": "Tuple", "parts": [...]}``, ``{"kind": "Dict", "keys": [...], "parts": [...]}``, or a
#: leaf ``{"kind": ..., "low": array, "high": array}``. Both bounds are inclusive.
Layout: TypeAlias = dict[str, Any]

#: The leaves whose numbers are labels, not amounts. A network gets them one-hot.
CATEGORICAL = ("Discrete", "MultiDiscrete")


@dataclass(frozen=True)
class Image:
    """The shape of an image, and its axes in the order: frames and channels, height, width."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def planes(self) -> tuple[int, int, int]:
        """The channels of all frames together, the height and the width."""
        *depth, height, width = (self.shape[axis] for axis in self.axes)
        return math.prod(depth), height, width

    def arranged(self, flat: Any) -> Any:
        """Return flattened images in the shape that a convolution takes."""
        images = flat.reshape(-1, *self.shape).transpose(0, *[axis + 1 for axis in self.axes])
        return images.reshape(*flat.shape[:-1], *self.planes)


def image_of(leaf: Layout) -> Image | None:
    """Recognise an image, or a stack of them, with its channels first or last."""
    if "parts" in leaf:
        return None
    shape = leaf["low"].shape
    axes = list(range(len(shape)))
    # A matrix of floats is more often a table, or a stack of vectors.
    is_grey = len(shape) == 2 and leaf["low"].dtype.itemsize == 1
    if leaf["kind"] in CATEGORICAL or not (is_grey or len(shape) in (3, 4)):
        return None
    if not is_grey:
        first, middle, last = shape[-3:]
        if first == middle or (middle != last and last <= first):  # the channels are last
            axes.insert(-2, axes.pop())
    return Image(shape, tuple(axes)) if min(shape[k] for k in axes[-2:]) >= 5 else None


def stack_of(layout: Layout) -> tuple[int, bool]:
    """Return how many frames an observation may be a stack of, and whether on its last axis."""
    if (image := image_of(layout)) is None:
        return 1, False
    if 0 not in image.axes[-2:]:
        return image.shape[0], False
    # Interleaving slows each batch, which colours and small images would not repay.
    depth, height, width = image.planes
    return (depth, True) if depth not in (1, 3) and height * width >= 32 * 32 else (1, False)


def layout_of(space: Any) -> Layout:
    """Describe an observation space."""
    from gymnasium import spaces

    def leaf(kind: str, low: Any, high: Any) -> Layout:
        return {"kind": kind, "low": np.asarray(low), "high": np.asarray(high)}

    if isinstance(space, spaces.Box):
        return leaf("Box", space.low, space.high)
    if isinstance(space, spaces.Discrete):
        return leaf("Discrete", int(space.start), int(space.start) + int(space.n) - 1)
    if isinstance(space, spaces.MultiDiscrete):
        start = space.start.astype(np.int64)
        return leaf("MultiDiscrete", start, start + space.nvec.astype(np.int64) - 1)
    if isinstance(space, spaces.MultiBinary):
        return leaf("MultiBinary", np.zeros(space.shape, np.uint8), np.ones(space.shape, np.uint8))
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [layout_of(part) for part in space.spaces]}
    if isinstance(space, spaces.Dict):
        parts = [layout_of(part) for part in space.spaces.values()]
        return {"kind": "Dict", "keys": list(space.spaces), "parts": parts}
    raise ArgumentError(
        f"Observations from {space!r:.60} are not supported. Use Box, Discrete, MultiDiscrete, "
        "MultiBinary, Tuple or Dict, if need be through gymnasium.wrappers.TransformObservation."
    )


def summary(layout: Layout) -> str:
    """Return all that two spaces must share for one network to serve both."""
    kind = layout["kind"]
    if "parts" in layout:
        labels = [f"{key!r}: " for key in layout.get("keys", ())] or [""] * len(layout["parts"])
        parts = [label + summary(p) for label, p in zip(labels, layout["parts"], strict=True)]
        return f"{kind}({', '.join(parts)})"
    if kind in CATEGORICAL:
        return f"{kind}({layout['low'].tolist()} to {layout['high'].tolist()})"
    return f"{kind} of shape {layout['low'].shape}"


def leaves(layout: Layout) -> Iterator[Layout]:
    """Return the spaces that hold numbers, in the order of ``flatten``."""
    if "parts" not in layout:
        yield layout
    for part in layout.get("parts", ()):
        yield from leaves(part)


def flatten(layout: Layout, observation: Any) -> Iterator[Any]:
    """Return the numbers of each leaf as a vector. Refuse what does not fit the layout."""
    return (_numbers(*member).reshape(-1) for member in members(layout, observation))


def members(
    layout: Layout, observation: Any, where: str = "The observation"
) -> Iterator[tuple[Layout, Any, str]]:
    """Yield each leaf, its part of an observation, and what to call that."""
    if layout["kind"] == "Dict":
        keys = layout["keys"]
        if not isinstance(observation, Mapping) or any(key not in observation for key in keys):
            raise ShapeError(
                f"{where} must be a dict with keys {keys}, and is {observation!r:.80}."
            )
        for key, part in zip(keys, layout["parts"], strict=True):
            yield from members(part, observation[key], f"{where}[{key!r}]")
    elif layout["kind"] == "Tuple":
        size = len(layout["parts"])
        is_sequence = isinstance(observation, (tuple, list)) or np.ndim(observation) > 0
        if not is_sequence or len(observation) != size:
            raise ShapeError(
                f"{where} must be a tuple of {size} parts, and is {observation!r:.80}."
            )
        for position, part in enumerate(layout["parts"]):
            yield from members(part, observation[position], f"{where}[{position}]")
    else:
        yield layout, observation, where


def _numbers(leaf: Layout, observation: Any, where: str) -> Any:
    low, high = leaf["low"], leaf["high"]
    try:
        values = np.asarray(observation)
    except ValueError:  # parts of unequal shapes
        values = np.empty((), object)
    if values.dtype.kind not in "fiub":
        hint = " reset() returns (observation, info)." if isinstance(observation, tuple) else ""
        raise ShapeError(
            f"{where} must be numbers in shape {low.shape}, and is {observation!r:.80}.{hint}"
        )
    if values.shape != low.shape:
        raise ShapeError(
            f"{where} has shape {values.shape}, and its space has shape {low.shape}. Return "
            "observations that fit observation_space, or correct that space."
        )
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise ArgumentError(f"{where} must be finite, and is {values!s:.80}.")
    if leaf["kind"] != "Box" and not ((values >= low) & (values <= high) & (values % 1 == 0)).all():
        raise ArgumentError(
            f"{where} is {values!s:.60}, and must be integers from {low!s:.40} to {high!s:.40}."
        )
    return values


def unflatten(layout: Layout, numbers: Iterator[float]) -> Any:
    """Build an observation from its numbers, in the order of ``flatten``."""
    if "parts" in layout:
        parts = tuple([unflatten(part, numbers) for part in layout["parts"]])
        return dict(zip(layout["keys"], parts, strict=True)) if "keys" in layout else parts
    shape = layout["low"].shape
    values = np.fromiter(numbers, np.float64, math.prod(shape)).reshape(shape)
    _numbers(layout, values, "The state")
    return values if layout["kind"] == "Box" else values.astype(np.int64)[()]
