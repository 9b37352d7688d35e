"""From an environment's observation to a network's input.

An observation is first *packed*: checked, and copied into one short vector, which is what replay
stores. Its *features* are made when needed: labels become one-hot, and amounts are scaled.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_rl.core import as_tensor
from tinygrad_rl.errors import ArgumentError, LimitError, ShapeError
from tinygrad_rl.nn.module import Buffer, Module
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.rl import spaces
from tinygrad_rl.training.examples import all_finite

MAX_FEATURES = 1_000_000


class Encoder(Module):
    """Turns the observations of one space into vectors of ``size`` numbers.

    >>> from gymnasium.spaces import Box, Discrete, Tuple
    >>> Encoder(Tuple([Discrete(3, start=1), Box(-1, 1, (1,))])).encode((2, [0.5]))
    array([0. , 1. , 0. , 0.5], dtype=float32)
    """

    def __init__(self, space: Any, dtype: DTypeLike = np.float32) -> None:
        self.layout = space if isinstance(space, dict) else spaces.layout_of(space)
        self.dtype = np.dtype(dtype)
        leaves = list(spaces.leaves(self.layout))
        if not sum(leaf["low"].size for leaf in leaves):
            raise ArgumentError(
                "The observation space is empty, so there is nothing to learn from."
            )
        self._low, self._high = (
            np.concatenate([leaf[bound].ravel() for leaf in leaves], dtype=np.float64)
            for bound in ("low", "high")
        )
        self._is_label = np.concatenate(
            [np.full(leaf["low"].size, leaf["kind"] in spaces.CATEGORICAL) for leaf in leaves]
        )
        widths = np.where(self._is_label, self._high - self._low + 1, 1)
        self.size = int(widths.sum())
        if self.size > MAX_FEATURES:
            raise LimitError(
                f"These observations need {self.size:,} inputs, and the limit is {MAX_FEATURES:,}."
            )
        self._widths = widths.astype(np.int64)
        self._has_labels = bool(self._is_label.any())
        # Feature k reads column _column[k]. For a label, it asks whether that equals _label[k].
        self._column = np.repeat(np.arange(len(widths)), self._widths)
        self._label = np.arange(self.size) - (np.cumsum(self._widths) - self._widths)[self._column]
        self._one_hot = self._is_label[self._column]
        self._first_label = np.where(self._is_label, self._low, 0)

        amounts = [leaf["low"].dtype for leaf in leaves if leaf["kind"] not in spaces.CATEGORICAL]
        if not self._has_labels and all(kind in (np.uint8, np.bool_) for kind in amounts):
            self._packed_dtype = np.dtype(np.uint8)  # images, at a quarter of the memory
        else:
            self._packed_dtype = np.result_type(np.float32, *amounts)
        is_box = self.layout["kind"] == "Box"
        self._quick_dtype = amounts[0] if is_box and amounts[0].kind in "fub" else None
        self._quick_shape = leaves[0]["low"].shape
        parts = self.layout["parts"] if self.layout["kind"] == "Tuple" else ()
        is_simple = all(part["kind"] == "Discrete" for part in parts)
        self._ranges = [range(part["low"], part["high"] + 1) for part in parts if is_simple]
        exact = np.result_type(self._packed_dtype, self.dtype)
        #: An amount x becomes (x − center) · scale.
        self.center = Buffer(np.zeros(self.size, exact), requires_grad=False)
        self.scale = Buffer(np.ones(self.size, exact), requires_grad=False)

    @property
    def images(self) -> list[spaces.Image]:
        """The images among the parts of an observation."""
        return [image for leaf in spaces.leaves(self.layout) if (image := spaces.image_of(leaf))]

    @property
    def image_spans(self) -> list[tuple[int, int]]:
        """Where each image begins and ends in the vector."""
        spans, column = [], 0
        for leaf in spaces.leaves(self.layout):
            if spaces.image_of(leaf):
                start = int(self._widths[:column].sum())
                spans.append((start, start + leaf["low"].size))
            column += leaf["low"].size
        return spans

    @property
    def n_states(self) -> int | None:
        """How many observations there are, or None if they hold amounts."""
        return math.prod(self._widths.tolist()) if self._is_label.all() else None

    def pack(self, observation: Any) -> NDArray[Any]:
        """Return a checked, private and compact copy of one observation."""
        layout = self.layout
        if self._quick_dtype is not None and type(observation) is np.ndarray:  # the common cases
            if observation.dtype == self._quick_dtype and observation.shape == self._quick_shape:
                packed = observation.flatten()
                if self._quick_dtype is not self._packed_dtype:
                    packed = packed.astype(self._packed_dtype, copy=False)
                if packed.itemsize == 1 or all_finite(packed):
                    return packed
        elif layout["kind"] == "Discrete" and isinstance(observation, (int, np.integer)):
            index = int(observation) - int(layout["low"])
            if 0 <= index < self.size:
                return np.array([index], self._packed_dtype)
        elif type(observation) is tuple and len(observation) == len(self._ranges) > 0:
            pairs = zip(observation, self._ranges, strict=True)
            known = [part.index(x) for x, part in pairs if type(x) is int and x in part]
            if len(known) == len(observation):
                return np.array(known, self._packed_dtype)

        values = np.concatenate(list(spaces.flatten(layout, observation)))
        if self._has_labels:
            values = values - self._first_label
        with np.errstate(all="ignore"):
            packed = values.astype(self._packed_dtype)
        if not (all_finite(packed) if packed.dtype.kind == "f" else (packed == values).all()):
            raise ArgumentError(
                f"The observation {values!s:.60} does not fit its space's dtype, {packed.dtype}."
            )
        return packed

    def blank(self) -> NDArray[Any]:
        """Return some packed observation, with which to try a network."""
        return np.zeros(len(self._low), self._packed_dtype)

    def columns(self, packed: Value) -> Value:
        """Return the number that each feature is made from."""
        return packed[..., self._column] if self._has_labels else packed

    def features(self, packed: Value) -> Value:
        """Return the network's input for one packed observation or a batch."""
        if self.layout["kind"] == "Discrete":  # its one column broadcasts
            return (packed == self._label.astype(np.float32)).astype(self.dtype)
        packed = self.columns(packed)
        inputs = (packed - self.center.data) * self.scale.data
        if self._has_labels:
            inputs = np.where(self._one_hot, packed == self._label.astype(np.float32), inputs)
        return inputs if inputs.dtype == self.dtype else inputs.astype(self.dtype)

    def index(self, packed: Value) -> Value:
        """Return a table's row for each packed observation. The last label runs fastest."""
        index = packed[..., 0].astype(np.int64)
        for column, width in enumerate(self._widths.tolist()[1:], 1):
            index = index * width + packed[..., column].astype(np.int64)
        return index

    def pack_any(self, observations: Any) -> Value:
        """Pack one observation, or a batch of them."""
        if "parts" in self.layout:
            return self._pack_parts(observations)
        if not isinstance(observations, (Operand, list, np.ndarray)):
            return self.pack(observations)
        shape, given = self.layout["low"].shape, cast(Value, observations)
        batch = np.shape(given)[: np.ndim(given) - len(shape)]
        if np.shape(given) != (*batch, *shape):  # for its error
            return self.pack(as_tensor(given).data)
        if isinstance(observations, Operand):  # it stays on its graph, for ∂Q/∂s, or in its trace
            flat = given.reshape(*batch, len(self._low))
            return flat - self._first_label if self._has_labels else flat
        rows = [self.pack(row) for row in np.reshape(observations, (-1, *shape))]
        return np.reshape(rows, (*batch, len(self._low)))

    def _pack_parts(self, given: Any) -> Value:
        """A batch of a Tuple or a Dict has an array for each part, as vector environments give."""
        members = list(spaces.members(self.layout, given))
        is_followed = any(isinstance(x, Operand) for _, x, _ in members)
        is_batch = isinstance(given, (tuple, Mapping)) and all(
            isinstance(x, (Operand, np.ndarray)) and len(cast(Value, x).shape) > leaf["low"].ndim
            for leaf, x, _ in members
        )
        if not (is_followed or is_batch):
            return self.pack(given)
        leaf, first, _ = members[0]
        batch, columns = first.shape[: first.ndim - leaf["low"].ndim] if is_batch else (), []
        for leaf, x, where in members:
            if np.shape(x) != (shape := (*batch, *leaf["low"].shape)):
                raise ShapeError(f"{where} has shape {np.shape(x)}, and must have shape {shape}.")
            columns.append(np.reshape(x, (*batch, leaf["low"].size)))
        flat = np.concatenate(columns, -1)
        if is_followed:
            return (flat - self._first_label).astype(self.center.dtype)
        rows = [self.pack(self.from_numbers(row)) for row in flat.reshape(-1, flat.shape[-1])]
        return np.reshape(rows, flat.shape)

    def encode(self, observations: Any) -> Value:
        """Return the network's input for an observation of the environment."""
        return self.features(self.pack_any(observations))

    forward = encode

    def from_numbers(self, numbers: Sequence[float]) -> Any:
        """Return the observation that a flat list of numbers stands for."""
        if np.shape(numbers) != self._low.shape:
            raise ShapeError(
                f"A state of {spaces.summary(self.layout)} has {len(self._low)} numbers, and got "
                f"{np.size(numbers)}."
            )
        return spaces.unflatten(self.layout, iter(numbers))

    def from_packed(self, packed: NDArray[Any]) -> Any:
        """Undo ``pack``."""
        return self.from_numbers((packed + self._first_label).tolist())

    def fit(self, packed: NDArray[Any], *, keep_flags: bool = True, images: bool = False) -> None:
        """Choose the scaling from a sample, so that each amount is about 0 ± 1.

        Early experience sees little of the space, so an amount is magnified only as far as its
        bounds allow. Bounds such as 1e10 are placeholders, and say nothing. With ``keep_flags``,
        what has only been 0 or 1 stays so, since a network may read it as a mask. With ``images``,
        all the pixels of one are divided by the same number, as a convolution needs. Without
        ``keep_flags``, each channel also loses its median, or the background would drown the rest.
        """
        mean = packed.mean(0, np.float64)
        spread = np.sqrt(sum(np.square(row - mean) for row in packed) / len(packed))
        with np.errstate(over="ignore"):
            span = self._high - self._low
        by_bounds = np.where(span < 1e6, span / 2, 0)
        spread = np.where(
            spread > 1e-6 * abs(mean),
            np.clip(np.minimum(by_bounds, 1), spread, 16 * spread),
            np.where(by_bounds > 0, by_bounds, np.maximum(abs(mean), 1)),  # never yet changed
        )
        is_flag = keep_flags & ((packed == 0) | (packed == 1)).all(0)
        center, scale = (np.where(is_flag, *x)[self._column] for x in ((0, mean), (1, 1 / spread)))
        pictures = zip(self.images, self.image_spans, strict=True)
        for image, (start, stop) in pictures if images else ():
            pixels = packed[:, self._column[start] : self._column[stop - 1] + 1]
            largest = max(float(pixels.max()), -float(pixels.min()))
            center[start:stop], scale[start:stop] = 0, 1 / (largest or 1)
            for channel in () if keep_flags else image.arranged(np.arange(stop - start)):
                center[start + channel] = np.median(pixels[:, channel])
        self.center.assign(center)
        self.scale.assign(scale)
