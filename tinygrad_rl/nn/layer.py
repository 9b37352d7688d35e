"""What the numbered layers share: the names of their tensors, and the wording of their errors."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.notes.names import LayerName, Scope
from tinygrad_rl.errors import ShapeError
from tinygrad_rl.nn.module import Module


class Layer(Module):
    """A module that counts as layer l of its network, with tensors y_(l−1), w_l, b_l and z_l."""

    #: The attribute that holds each Parameter, and its letter in a derivation.
    _letters: tuple[tuple[str, str], ...] = (("weight", "w"), ("bias", "b"))
    _given_names: tuple[LayerName, ...] = ()

    def _name_members(self) -> None:
        place = self.__dict__.get("_sum_name")  # set if the layer has its number already
        self._take_number(*((place.layer, place.scope) if place else (1, self._scope)))
        super()._name_members()

    def _join(self, parent: Scope, path: str, number: int) -> bool:
        if self._sum_name.layer != number or self._sum_name.scope is not parent:
            self._take_number(number, parent)
        self._scope.name, self._scope.parent = path, parent
        return True

    def _take_number(self, number: int, scope: Scope) -> None:
        self._input_name = LayerName("y", number - 1, scope)
        self._sum_name = LayerName("z", number, scope)
        self._output_name = LayerName("y", number, scope)
        names = tuple(LayerName(letter, number, scope) for _, letter in self._letters)
        for (attribute, _), name in zip(self._letters, names, strict=True):
            p = getattr(self, attribute, None)
            # A Parameter that the user named, or that is tied to another layer's, keeps its name.
            if p is not None and (p.name is None or any(p.name is n for n in self._given_names)):
                p.name = name
        self._given_names = names

    def _input(self, x: Any, like: Any) -> Tensor:
        """Return the input as a named Tensor. Plain data and integers take ``like.dtype``."""
        if not isinstance(x, Tensor):
            return Tensor(x, False, self._input_name, dtype=like.dtype)
        tensor = x if x.dtype.kind == "f" else Tensor(x, name=x.name, dtype=like.dtype)
        if tensor.name is None:
            tensor.name = self._input_name
        return tensor

    def _shown(self) -> Iterator[tuple[str, Any]]:
        return (pair for pair in super()._shown() if pair[0] not in dict(self._letters))

    def _title(self) -> str:
        """Return what an error calls this layer: ``Layer 2 of critic, Linear(4, 8),``."""
        scope = self._sum_name.scope
        if scope is self._scope:
            return repr(self)
        return f"Layer {self._sum_name.layer} of {scope.name or scope.kind}, {self!r},"

    def _wrong_width(self, x: Tensor, width: int) -> ShapeError:
        if x.ndim == 0:
            given, advice = "one number", "Write [x] for an example with one input."
        else:
            given, advice = str(x.shape[-1]), "The last axis holds the inputs of one example."
            if width == 1:
                advice += " For a batch of single numbers, use x[:, None]."
        return ShapeError(
            f"{self._title()} takes {width} input{'s' * (width != 1)}, and got {given}, in shape "
            f"{x.shape}. {advice}"
        )


def floats(x: Any) -> Tensor:
    """Return an input as a Tensor of floats."""
    tensor = as_tensor(x)
    return tensor if tensor.dtype.kind == "f" else tensor.astype(np.float64)
