"""Four ways to represent Q(s, a), behind one interface."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Parameter, Tensor, as_tensor, no_grad
from tinygrad_rl.errors import ArgumentError, ShapeError
from tinygrad_rl.nn import MLP, Linear, Module
from tinygrad_rl.operation import Value
from tinygrad_rl.rl import checks


def select(values: Value, action: Any) -> Value:
    """Return the value of one action in each row, with the actions along the last axis."""
    action = _actions_for(values.shape[:-1], action, values.shape[-1])
    if values.ndim == 1:
        return values[action]
    return values[(*np.indices(values.shape[:-1], sparse=True), action)]


def _actions_for(batch: tuple[int, ...], action: Any, n_actions: int) -> Value:
    """Return one valid action for each state of a batch, or one for them all."""
    if type(action) is not int:
        action = as_tensor(action).data
        if action.ndim and action.shape != batch:
            raise ShapeError(
                f"Expected one action for each state, in shape {batch}, and got shape "
                f"{action.shape}."
            )
    return checks.positions("Actions", action, n_actions)


def _only_output(output: Tensor, form: str) -> Tensor:
    if output.ndim and output.shape[-1] != 1:
        raise ShapeError(
            f"{form} needs a network with one output, and got shape {output.shape}. With an output "
            "for each action, use QNetwork."
        )
    return output[..., 0] if output.ndim else output


def _module(net: Any, form: str) -> Module:
    if not isinstance(net, Module):
        raise ArgumentError(f"{form} needs an nn.Module, and got {net!r:.60}.")
    return net


class QFunction(Module):
    """``q(s)`` gives the values of all actions, along the last axis. ``q(s, a)`` gives one.

    Both take one state or a batch, and count actions from 0. A new form needs only ``values``.
    """

    def values(self, state: Any) -> Tensor:
        """Return Q(s, a) for every action."""
        raise NotImplementedError(f"{type(self).__name__} needs a values method.")

    def value(self, state: Any, action: Any) -> Tensor:
        """Return Q(s, a) for the given action."""
        return as_tensor(select(self.values(state), action))

    def forward(self, state: Any, action: Any = None) -> Tensor:
        """Return the values of all actions, or that of one under the name Q."""
        return self.values(state) if action is None else self.value(state, action).named("Q")


class QNetwork(QFunction):
    """One network, with an output for each action."""

    def __init__(self, net: Module) -> None:
        self.net = _module(net, "QNetwork")

    def values(self, state: Any) -> Tensor:
        values = as_tensor(self.net(state))
        if not values.ndim:
            raise ShapeError("QNetwork needs an output for each action, and got one number.")
        return values


class PerActionQ(QFunction):
    """One network f_a for each action. The value of one action involves its network alone."""

    def __init__(self, nets: Iterable[Module]) -> None:
        self.nets = [_module(net, "PerActionQ") for net in nets]
        self.n_actions = whole("The number of networks", len(self.nets))

    def values(self, state: Any) -> Tensor:
        outputs = [_only_output(net(state), "PerActionQ") for net in self.nets]
        return as_tensor(np.stack(outputs, axis=-1))

    def value(self, state: Any, action: Any) -> Tensor:
        if not isinstance(action, (int, np.integer)):
            return super().value(state, action)
        checks.positions("Actions", int(action), self.n_actions)
        return _only_output(self.nets[action](state), "PerActionQ")


class StateActionQ(QFunction):
    """One network with one output, whose input is the state and then the action.

    The action is a one-hot vector, or row a of ``encoding``. ``encoding=[0, 1, 2]`` gives it as
    a single number.

    >>> from tinygrad_rl import nn
    >>> q = StateActionQ(nn.MLP([4 + 3, 8, 1], rng=0), n_actions=3)
    >>> q(np.zeros((32, 4))).shape, q(np.zeros(4), 2).shape
    ((32, 3), ())
    """

    def __init__(self, net: Module, n_actions: int, *, encoding: Any = None) -> None:
        self.net = _module(net, "StateActionQ")
        self.n_actions = whole("n_actions", n_actions)
        codes = Tensor(np.eye(self.n_actions) if encoding is None else encoding).data
        if codes.shape[:1] != (self.n_actions,):
            raise ShapeError(
                f"encoding needs a row for each of {n_actions} actions, and got shape "
                f"{codes.shape}."
            )
        self._dtype = next((p.dtype for p in net.parameters()), np.dtype(np.float64))
        self.encoding = codes.reshape(self.n_actions, -1).astype(self._dtype)

    def values(self, state: Any) -> Tensor:
        return self._run(self._state(state)[..., None, :], self.encoding)

    def value(self, state: Any, action: Any) -> Tensor:
        state = self._state(state)
        action = _actions_for(state.shape[:-1], action, self.n_actions)
        return self._run(state, Tensor(self.encoding)[action])

    def _state(self, state: Any) -> Tensor:
        tensor = state if isinstance(state, Tensor) else Tensor(state, dtype=self._dtype)
        return tensor if tensor.ndim else tensor[None]

    def _run(self, states: Tensor, codes: Any) -> Tensor:
        """Give the network a matrix or a vector, which any Module can take."""
        batch = np.broadcast_shapes(states.shape[:-1], codes.shape[:-1])
        parts = [
            part if part.shape[:-1] == batch else np.broadcast_to(part, (*batch, part.shape[-1]))
            for part in (states, codes)
        ]
        inputs = np.concatenate(parts, axis=-1)
        if len(batch) < 2:
            return _only_output(self.net(inputs), "StateActionQ")
        rows = self.net(inputs.reshape(-1, inputs.shape[-1]))
        return as_tensor(_only_output(rows, "StateActionQ").reshape(batch))


class QTable(QFunction):
    """One number for each state and action. A state is its index, or a one-hot vector of floats.

    >>> QTable(16, 4, initial=0.5)(3, 1).item()
    0.5
    """

    def __init__(
        self, n_states: int, n_actions: int, *, initial: float = 0.0, dtype: DTypeLike = np.float64
    ) -> None:
        self.n_states = whole("n_states", n_states)
        self.n_actions = whole("n_actions", n_actions)
        self.table = Parameter(np.full((self.n_states, self.n_actions), initial), dtype=dtype)

    def values(self, state: Any) -> Tensor:
        return _look_up(self.table, state)


class VTable(Module):
    """One number V(s) for each state. A state is its index, or a one-hot vector of floats."""

    def __init__(
        self, n_states: int, *, initial: float = 0.0, dtype: DTypeLike = np.float64
    ) -> None:
        self.table = Parameter(np.full(whole("n_states", n_states), initial), dtype=dtype)

    def forward(self, state: Any) -> Tensor:
        """Take one state or a batch."""
        return _look_up(self.table, state)


def _look_up(table: Tensor, state: Any) -> Tensor:
    if type(state) is not int:
        state = as_tensor(state)
        if state.dtype.kind == "f" and state.shape[-1:] == table.shape[:1]:
            return state.astype(table.dtype) @ table  # type: ignore[no-any-return]
        state = state.data
    return as_tensor(table[checks.positions("A table's states", state, len(table))])


def as_q_function(q: Any) -> QFunction:
    """Return a Q-function as it is. Any other Module has an output for each action."""
    return q if isinstance(q, QFunction) else QNetwork(q)


class Inference:
    """A ``with`` block in which a model runs with Dropout off, to act or to give a target."""

    def __init__(self, model: Any) -> None:
        modeless = (Linear, MLP, QNetwork, PerActionQ, StateActionQ, QTable, VTable)
        inside = model.modules() if isinstance(model, Module) else ()
        self._modules = [module for module in inside if type(module) not in modeless]

    @contextlib.contextmanager
    def __call__(self, record: bool = False) -> Iterator[None]:
        training = [module for module in self._modules if module.training]
        for module in training:
            module.training = False
        try:
            with contextlib.nullcontext() if record else no_grad():
                yield
        finally:
            for module in training:
                module.training = True
