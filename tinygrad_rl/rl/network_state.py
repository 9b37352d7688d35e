"""All of a network that learning may change: its weights, and values such as a running mean."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from numbers import Number
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.nn import Module
from tinygrad_rl.state import contents
from tinygrad_rl.training.code_identity import names_used_by
from tinygrad_rl.training.description import CONTAINERS, is_built_in, joined, members_of
from tinygrad_rl.training.plain_data import is_plain, pack, same, unpack


class NetworkState:
    """Reads and sets Parameters and buffers, and the arrays and numbers that a call uses."""

    def __init__(self, network: Module) -> None:
        self.network, self._used = network, names_used_by(network)

    def read(self) -> dict[str, Any]:
        """Return the ``state_dict``, and the plain values beside it."""
        return self.network.state_dict() | self.read_plain()

    def write(self, state: Mapping[str, Any]) -> None:
        """Undo ``read``."""
        self.network.load_state_dict(state, strict=False)
        self.write_plain(state)

    @contextlib.contextmanager
    def holding(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Put another state into the network for a while."""
        own = self.read()
        try:
            self.write(state)
            yield
        finally:
            self.write(own)

    def read_plain(self) -> dict[str, Any]:
        """Return a packed copy of each plain value, by its path."""
        return {path: copy.deepcopy(pack(value)) for path, _, _, value in self._places()}

    def write_plain(self, state: Mapping[str, Any]) -> None:
        """Undo ``read_plain``."""
        for path, owner, key, value in list(self._places()):
            if path in state and not same(pack(value), state[path]):
                if isinstance(owner, (list, dict)):
                    owner[key] = unpack(state[path])
                else:
                    object.__setattr__(owner, key, unpack(state[path]))

    def _places(self) -> Iterator[tuple[str, Any, Any, Any]]:
        """Yield the path, the owner, the key and the value of each."""
        seen = {id(self.network)}
        waiting: list[tuple[str, Any]] = [("", self.network)] if self._used else []
        for path, owner in waiting:
            for key, value in members_of(owner).items():
                if _is_value(value):
                    if self._may_change(owner, key, value):
                        yield joined(path, key), owner, key, value
                elif id(value) not in seen and self._leads_on(owner, key, value):
                    seen.add(id(value))
                    waiting.append((joined(path, key), value))

    def _leads_on(self, owner: Any, key: Any, value: Any) -> bool:
        if isinstance(value, (FunctionType, MethodType)) or contents.parts(value) is None:
            return False
        holds_layers = isinstance(owner, CONTAINERS) or is_built_in(owner)
        return holds_layers or isinstance(value, Module) or key in self._used

    def _may_change(self, owner: Any, key: Any, value: Any) -> bool:
        if isinstance(owner, CONTAINERS):  # a list of numbers is a log
            return isinstance(owner, dict) or (type(owner) is list and np.ndim(value) > 0)
        return key in self._used and not is_built_in(owner)


def _is_value(value: Any) -> bool:
    return isinstance(value, (np.ndarray, Tensor, Number, type(None))) and is_plain(value)
