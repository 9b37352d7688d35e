"""Copying a PyTorch model's layers and weights into ours, under the same paths."""

import inspect
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter
from tinygrad_rl.errors import ArgumentError, UnsupportedError
from tinygrad_rl.nn import activations, attention, batch_norm, images, layers, linear, recurrent
from tinygrad_rl.nn.containers import Sequential
from tinygrad_rl.nn.module import Buffer, Module
from tinygrad_rl.nn.pytorch.torch_program import Part, member_at

#: Our layers take PyTorch's arguments, which its layers keep as attributes.
_OURS = {
    name: kind
    for file in (activations, attention, batch_norm, images, layers, linear, recurrent)
    for name, kind in vars(file).items()
    if isinstance(kind, type) and issubclass(kind, Module) and kind is not Module
}
#: The settings that ours lack, with the values at which they change nothing.
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["ceil_mode", "return_indices", "add_zero_attn", "scale_grad_by_freq"], False),
    **dict.fromkeys(["divisor_override", "bias_k", "max_norm"], None),
    "padding_mode": "zeros",
    "count_include_pad": True,
    "proj_size": 0,
    "dilation": 1,
    "beta": 1,
    "threshold": 20,
}


def array_of(tensor: Any) -> Any:
    """Return the value of one of PyTorch's tensors."""
    try:
        return tensor.detach().cpu().numpy().copy()
    except TypeError as error:
        raise UnsupportedError(f"from_torch needs float32 or float64 tensors. {error}") from None


class Members:
    """Our twin of each module and weight of one model."""

    def __init__(self, model: Any, rng: np.random.Generator) -> None:
        import torch

        self._nn, self._rng = torch.nn, rng
        #: The modules that became a layer of ours, with their paths.
        self.layers: dict[Any, str] = {}
        #: By the id of a weight or buffer: its path, and whether ours is its transpose.
        self.places: dict[int, tuple[str, bool]] = {}
        self._twins: dict[int, Any] = {}
        others = [m for m in model.modules() if self._kind_of(m) is not linear.Linear]
        self._untransposed = {id(p) for m in others for p in m.parameters(recurse=False)}

    def _kind_of(self, module: Any) -> Any:
        """Return our class for a module that does just what one of PyTorch's own does."""
        if _is_altered(module):
            return None
        for name, kind in _OURS.items():
            theirs = getattr(self._nn, name, None)
            if theirs and isinstance(module, theirs) and type(module).forward is theirs.forward:
                return kind
        return None

    def is_layer(self, module: Any) -> bool:
        """Tell whether a module is a layer of ours or a chain of them, which needs no steps."""
        kind = self._kind_of(module)
        if kind is linear.Linear:  # one Parameter cannot be both an Embedding's and its transpose
            return id(module.weight) not in self._untransposed
        if kind is layers.Embedding and module.padding_idx is not None:
            return not module.weight[module.padding_idx].any()  # ours always gives zeros there
        is_chain = type(module).forward is self._nn.Sequential.forward and not _is_altered(module)
        return kind is not None or (is_chain and all(map(self.is_layer, module)))

    def twin(self, module: Any, path: str) -> Any:
        """Return our form of a module: a layer, a container or a ``Part``."""
        if id(module) not in self._twins:
            twin: Any
            if self.is_layer(module):
                self.layers[module] = path
            if module in self.layers and self._kind_of(module):
                twin = self._layer(module, path)
            elif module in self.layers:
                twin = Sequential(self.members(module, path))
            elif type(module) in (self._nn.ModuleList, self._nn.ParameterList):
                twin = list(self.members(module, path).values())
            elif type(module) in (self._nn.ModuleDict, self._nn.ParameterDict):
                twin = self.members(module, path)
            else:
                twin = Part(module, self.members(module, path))
            if isinstance(twin, Module):
                twin.training = module.training
            self._twins[id(module)] = twin
        return self._twins[id(module)]

    def members(self, module: Any, path: str) -> dict[str, Any]:
        """Return the twins of what a module holds itself, by name."""
        found = {}
        for name, x in (module._parameters | module._buffers | module._modules).items():
            place = f"{path}.{name}".lstrip(".")
            if isinstance(x, self._nn.Module):
                found[name] = self.twin(x, place)
            elif x is not None:
                found[name] = self._weight(x, place, transposed=False)
        return found

    def _weight(self, tensor: Any, path: str, *, transposed: bool) -> Parameter:
        if id(tensor) not in self._twins:
            value = np.ascontiguousarray(array_of(tensor).T) if transposed else array_of(tensor)
            is_learned = isinstance(tensor, self._nn.Parameter)
            kind = Parameter if is_learned else Buffer
            self._twins[id(tensor)] = kind(value, requires_grad=is_learned and tensor.requires_grad)
            self.places[id(tensor)] = path, transposed
        return self._twins[id(tensor)]  # type: ignore[no-any-return]

    def _layer(self, module: Any, path: str) -> Any:
        kind, held = self._kind_of(module), module.state_dict(keep_vars=True)
        title = f"{module!r:.120}" + f" at {path!r}" * bool(path)
        accepted = inspect.signature(kind).parameters
        for name, neutral in _NEUTRAL.items():
            value = getattr(module, name, neutral)
            if name not in accepted and not (value is neutral or np.array_equiv(value, neutral)):
                raise UnsupportedError(f"from_torch cannot take {title}: ours has no {name}.")
        floats = [array_of(x).dtype for x in held.values() if x.is_floating_point()]
        given = {name: getattr(module, name) for name in accepted if hasattr(module, name)}
        given |= {"bias": any("bias" in key for key in held), "rng": self._rng}
        given["dtype"] = floats[0] if floats else np.float32
        try:
            layer = kind(**{name: x for name, x in given.items() if name in accepted})
        except ArgumentError as error:
            raise UnsupportedError(f"from_torch cannot take {title}: {error}") from None
        for key, tensor in held.items():
            inner, _, name = key.rpartition(".")
            owner = member_at(layer, inner) if inner else layer
            transposed = isinstance(owner, linear.Linear) and name == "weight"
            setattr(owner, name, self._weight(tensor, f"{path}.{key}", transposed=transposed))
        return layer


def _is_altered(module: Any) -> bool:
    """Tell whether hooks, or a weight that is computed, make a module more than its class."""
    hooks = (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
    return any(hooks) or "forward" in vars(module) or "parametrizations" in module._modules
