"""A Q-function and a policy in the environment's own terms: its observations and its rewards."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.core import Tensor, as_tensor, no_grad
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn.module import Buffer, Module
from tinygrad_rl.nn.pytorch.torch_program import Converted
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.rl import action_masks, spaces
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.qfunctions import Inference, QFunction, QTable
from tinygrad_rl.state.isolation import remember
from tinygrad_rl.training.description import is_built_in


class EncodedQ(QFunction):
    """A Q-function of the environment's own observations. ``form`` does the work.

    Its values are those of the form times ``scale``, and so are in the units of the rewards. With
    ``batched``, a form that may count on a batch axis is given one even for a single state.
    """

    def __init__(self, form: QFunction, encoder: Encoder, *, batched: bool = False) -> None:
        self.form, self.encoder = form, encoder
        self.scale = Buffer(np.float64(1), requires_grad=False)
        modules = form.modules()
        self.has_users_code = any(isinstance(x, Converted) or not is_built_in(x) for x in modules)
        needs_batch = self.has_users_code or any(
            isinstance(module, nn.Flatten) or hasattr(module, "running_mean") for module in modules
        )
        self._may_add_batch, self._adds_batch = batched, batched and needs_batch
        #: Set where the form takes (channels, height, width) in place of a flat vector.
        self.image: spaces.Image | None = None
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
        features = self.encoder.features(packed)
        return features if self.image is None else self.image.arranged(features)

    def try_another_shape(self, error: Exception) -> bool:
        """Give the form what an error says that it wants, a batch or an image, if that is new."""
        if isinstance(error, IndexError) and self._may_add_batch and not self._adds_batch:
            self._adds_batch = True  # as for a function in a Sequential that counts axes from 0
            return True
        if isinstance(error, ShapeError) and self.image is None:
            self.image = spaces.image_of(self.encoder.layout)
            return self.image is not None
        return False

    def check_separate(self, target: QFunction) -> None:
        """Refuse a copy of ``form`` whose values follow the weights of ``form``.

        A copy cannot redirect a global or a class's attribute, so this moves the weights and looks.
        """
        rng, inputs = np.random.default_rng(0), self.inputs(self.encoder.blank())
        if inputs.dtype.kind == "f" and not self.encoder.n_states:
            inputs = inputs + rng.uniform(0, 0.4, inputs.shape).astype(inputs.dtype)
        inputs = inputs[None] if self._adds_batch else inputs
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

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """A state with no scale is from a Q-function that had none."""
        lacks_scale = strict and isinstance(state, Mapping) and "scale" not in state
        super().load_state_dict({**state, "scale": 1.0} if lacks_scale else state, strict)

    def unscaled(self, packed: Value, action: Any = None) -> Tensor:
        """Return the form's value of each action, or of one."""
        inputs, adds_batch = self.inputs(packed), self._adds_batch and packed.ndim == 1
        inputs = inputs[None] if adds_batch else inputs
        values = self.form.values(inputs) if action is None else self.form.value(inputs, action)
        return as_tensor(values[0]) if adds_batch and values.ndim else values

    def _scaled(self, values: Tensor) -> Tensor:
        scale = self.scale.data
        if isinstance(scale, Operand) or scale != 1:  # a derivation is spared a factor of 1
            return as_tensor(values * scale.astype(values.dtype))
        return values

    def values(self, state: Any) -> Tensor:
        return self._scaled(self.unscaled(self.encoder.pack_any(state)))

    def value(self, state: Any, action: Any) -> Tensor:
        packed = self.encoder.pack_any(state)
        try:
            return self._scaled(self.unscaled(packed, action))
        except ArgumentError as error:
            raise type(error)(
                f"{error} Q counts actions from 0: for one of the environment's, pass "
                "agent.actions.index(action)."
            ) from None


class Policy(Module):
    """The greedy action for a raw observation, or for each of a batch, with Dropout off.

    An action that a mask rules out is never tried, so its value means nothing. Where states can be
    counted, ``allowed`` remembers which actions each has offered, for calls that bring no mask.
    """

    def __init__(self, q: EncodedQ, actions: range) -> None:
        self.q, self.first_action = q, actions.start
        rows = q.encoder.n_states or 0
        rows = rows if rows * len(actions) <= 250_000 else 0
        self.allowed = Buffer(np.zeros((rows, len(actions)), bool), requires_grad=False)
        self._inference = Inference(q.form)

    def forward(self, observation: Any, mask: Any = None) -> Value:
        """``mask`` may be the environment's whole info."""
        packed = self.q.encoder.pack_any(observation)
        packed = packed.data if isinstance(packed, Tensor) else packed
        mask = action_masks.mask_of(mask, self.allowed.shape[1])
        if mask is None and len(self.allowed):
            mask = self.allowed.data[self.q.encoder.index(packed)]
        return (
            np.argmax(action_masks.masked(self.outputs(packed), mask), axis=-1) + self.first_action
        )

    def outputs(self, packed: Value) -> Value:
        """Return the network's output for each action, before the scale of the rewards."""
        with self._inference():
            return self.q.unscaled(packed).data

    def remember(self, packed: Value, mask: Value) -> None:
        """Note the actions that a state has offered."""
        if len(self.allowed):
            row = self.q.encoder.index(packed)
            if (mask > self.allowed.data[row]).any():
                allowed = self.allowed.data.copy()
                allowed[row] |= mask
                self.allowed.assign(allowed)
