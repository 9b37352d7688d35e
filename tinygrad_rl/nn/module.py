"""The base of every network: it finds, names, saves and restores its Parameters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, Self

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.names import LayerName, Scope
from tinygrad_rl.errors import ArgumentError, UnsupportedError


def _members(value: Any, path: str) -> Iterator[tuple[str, Parameter | Module]]:
    """Find the Parameters and Modules in an attribute, through lists, tuples and dicts."""
    if isinstance(value, (Parameter, Module)):
        yield path, value
    elif isinstance(value, (list, tuple, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _members(item, f"{path}.{key}")


class _NamesAfterInit(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__call__(*args, **kwargs)
        module._scope = Scope(cls.__name__)
        module._name_members()
        return module


class Module(metaclass=_NamesAfterInit):
    """A function with Parameters. Set them as attributes in ``__init__``, and write ``forward``."""

    training = True
    _scope: Scope

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Call the module itself, not this method."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise UnsupportedError(
                f"Setting .{name} to a {type(value).__name__} would take the Parameter out of the "
                f"model. Use .{name}.assign(value)."
            )
        super().__setattr__(name, value)
        if "_scope" in self.__dict__ and value is not old and any(_members(value, name)):
            self._name_members()

    def _direct_members(self) -> Iterator[tuple[str, Parameter | Module]]:
        for name, value in vars(self).items():
            yield from _members(value, name)

    def _name_members(self) -> None:
        """Number the layers that this module holds from 1, in the order they were set."""
        count = 0
        for member, path in {m: path for path, m in self._direct_members()}.items():
            if isinstance(member, Layer):
                count += 1
                member._take_number(count, self._scope)
            elif isinstance(member, Module):
                member._scope.name, member._scope.parent = path, self._scope
            elif member.name is None:
                member.name = LayerName(path, None, self._scope)

    def named(self, name: str) -> Self:
        """Name this network, to tell its weights from another's: ``target.w_111``."""
        self._scope.name = name
        return self

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Return each Parameter once, with its path: ``layers.0.weight``."""
        found: dict[Parameter | Module, str] = {self: ""}

        def visit(module: Module, prefix: str) -> None:
            for path, member in module._direct_members():
                if member not in found:
                    found[member] = prefix + path
                    if isinstance(member, Module):
                        visit(member, f"{prefix}{path}.")

        visit(self, "")
        return [(path, p) for p, path in found.items() if isinstance(p, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Return each Parameter once."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Any]:
        """Return the value of each Parameter by its path. The values never change later."""
        return {path: parameter.data for path, parameter in self.named_parameters()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set every Parameter from a ``state_dict``. If anything does not fit, nothing changes."""
        parameters = dict(self.named_parameters())
        if parameters.keys() != state.keys():
            raise ArgumentError(
                f"The state does not fit this {type(self).__name__}. Missing: "
                f"{sorted(parameters.keys() - state.keys())}. Unexpected: "
                f"{sorted(state.keys() - parameters.keys())}."
            )
        values = {
            p: p._like_me(state[path], f"The entry {path!r}") for path, p in parameters.items()
        }
        for parameter, value in values.items():
            parameter._data = value


class Layer(Module):
    """A module that counts as layer l of its network, with tensors y_(l−1), w_l, b_l and z_l."""

    weight: Parameter
    bias: Parameter | None

    def _name_members(self) -> None:
        self._take_number(1, self._scope)

    def _take_number(self, number: int, scope: Scope) -> None:
        self._input_name = LayerName("y", number - 1, scope)
        self._sum_name = LayerName("z", number, scope)
        self._output_name = LayerName("y", number, scope)
        for role, parameter in (("w", self.weight), ("b", self.bias)):
            if parameter is not None:
                parameter.name = LayerName(role, number, scope)

    def _input(self, x: Any) -> Tensor:
        """Return the input as a named Tensor. Plain data takes the dtype of the weights."""
        if not isinstance(x, Tensor):
            return Tensor(x, name=self._input_name, dtype=self.weight.dtype)
        if x.name is None:
            x.name = self._input_name
        return x
