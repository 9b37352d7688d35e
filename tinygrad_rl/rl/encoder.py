"""From an environment's observation to a network's input.

An observation is first *packed*: checked, and copied into one short vector, which is what replay
stores. Its *features* are made when needed: labels become one-hot, and amounts are scaled.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_rl.core import Tensor, as_tensor, no_grad
from tinygrad_rl.errors import ArgumentError, LimitError, ShapeError
from tinygrad_rl.nn.module import Buffer, Module
from tinygrad_rl.operation import Value
from tinygrad_rl.rl import spaces
from tinygrad_rl.rl.qfunctions import QFunction, QTable
from tinygrad_rl.state.isolation import remember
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
        if not self._has_labels and all(kind == np.uint8 for kind in amounts):
            self._packed_dtype = np.dtype(np.uint8)  # images, at a quarter of the memory
        else:
            self._packed_dtype = np.result_type(np.float32, *amounts)
        self._is_vector = self.layout["kind"] == "Box" and self._packed_dtype.kind == "f"
        exact = np.result_type(self._packed_dtype, self.dtype)
        #: An amount x becomes (x − center) · scale.
        self.center = Buffer(np.zeros(self.size, exact), requires_grad=False)
        self.scale = Buffer(np.ones(self.size, exact), requires_grad=False)

    @property
    def n_states(self) -> int | None:
        """How many observations there are, or None if they hold amounts."""
        return math.prod(self._widths.tolist()) if self._is_label.all() else None

    def pack(self, observation: Any) -> NDArray[Any]:
        """Return a checked, private and compact copy of one observation."""
        layout = self.layout
        if self._is_vector and type(observation) is np.ndarray:  # the common cases, quickly
            if (
                observation.dtype == self._packed_dtype
                and observation.shape == layout["low"].shape
                and all_finite(observation)
            ):
                return observation.flatten()
        elif layout["kind"] == "Discrete" and isinstance(observation, (int, np.integer)):
            index = int(observation) - int(layout["low"])
            if 0 <= index < self.size:
                return np.array([index], self._packed_dtype)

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

    def features(self, packed: Value) -> Value:
        """Return the network's input for one packed observation or a batch."""
        if self._has_labels:
            packed = packed[..., self._column]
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
        """Pack one observation, or a batch of them where the space is not a Tuple or a Dict."""
        if "parts" in self.layout or not isinstance(observations, (Tensor, list, np.ndarray)):
            return self.pack(observations)
        shape = self.layout["low"].shape
        batch = np.shape(observations)[: np.ndim(observations) - len(shape)]
        if np.shape(observations) != (*batch, *shape):  # for its error
            return self.pack(as_tensor(observations).data)
        if isinstance(observations, Tensor):  # it stays on its graph, for ∂Q/∂s
            flat = observations.reshape(*batch, len(self._low))
            return flat - self._first_label if self._has_labels else flat
        rows = [self.pack(row) for row in np.reshape(observations, (-1, *shape))]
        return np.reshape(rows, (*batch, len(self._low)))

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

    def fit(self, packed: NDArray[Any]) -> None:
        """Choose the scaling from a sample, so that each amount is about 0 ± 1.

        Early experience sees little of the space, so an amount is magnified only as far as its
        bounds allow. Bounds such as 1e10 are placeholders, and say nothing.
        """
        mean, spread = packed.mean(0, np.float64), packed.std(0, np.float64)
        with np.errstate(over="ignore"):
            span = self._high - self._low
        by_bounds = np.where(span < 1e6, span / 2, 0)
        spread = np.where(
            spread > 1e-6 * abs(mean),
            np.clip(np.minimum(by_bounds, 1), spread, 16 * spread),
            np.where(by_bounds > 0, by_bounds, np.maximum(abs(mean), 1)),  # never yet changed
        )
        self.center.assign(mean[self._column])
        self.scale.assign(1 / spread[self._column])


class EncodedQ(QFunction):
    """A Q-function of the environment's own observations. ``form`` does the work."""

    def __init__(self, form: QFunction, encoder: Encoder) -> None:
        self.form, self.encoder = form, encoder
        if isinstance(form, QTable) and form.n_states != encoder.n_states:
            has = f"{encoder.n_states} states" if encoder.n_states else "amounts, so use a network"
            raise ShapeError(
                f"The table has {form.n_states} states, and {spaces.summary(encoder.layout)} has "
                f"{has}."
            )

    @property
    def net(self) -> Any:
        """The network of a form that has one."""
        return self.form.net  # type: ignore[attr-defined]

    def inputs(self, packed: Value) -> Value:
        """Return what the form takes as a state."""
        if isinstance(self.form, QTable):
            return self.encoder.index(packed)
        return self.encoder.features(packed)

    def check_separate(self, target: QFunction) -> None:
        """Refuse a copy of ``form`` whose values follow the weights of ``form``.

        A copy cannot redirect a global or a class's attribute, so this moves the weights and looks.
        """
        rng, inputs = np.random.default_rng(0), self.inputs(self.encoder.blank())
        if inputs.dtype.kind == "f" and not self.encoder.n_states:
            inputs = inputs + rng.uniform(0, 0.4, inputs.shape).astype(inputs.dtype)
        restore, outputs = remember([self.form, target]), []
        for moved in ([], [], self.form.parameters()):
            try:
                for p in moved:
                    p.assign((p.data + rng.uniform(0.5, 1, p.shape)).astype(p.dtype))
                with no_grad(), np.errstate(all="ignore"):
                    outputs.append(target.values(inputs).data)
            finally:
                restore()
        repeats, ignores = (np.array_equal(outputs[0], x, equal_nan=True) for x in outputs[1:])
        if repeats and not ignores:
            raise ArgumentError(
                "A copy of this network still uses the original's weights, so it cannot be the "
                "target network. Its code reaches them through a global, a class's attribute or "
                "an outer variable. Reach them through self, as in self.layer(x)."
            )

    def values(self, state: Any) -> Tensor:
        return self.form.values(self.inputs(self.encoder.pack_any(state)))

    def value(self, state: Any, action: Any) -> Tensor:
        inputs = self.inputs(self.encoder.pack_any(state))
        try:
            return self.form.value(inputs, action)
        except ArgumentError as error:
            raise type(error)(
                f"{error} Q counts actions from 0: for one of the environment's, pass "
                "agent.actions.index(action)."
            ) from None
