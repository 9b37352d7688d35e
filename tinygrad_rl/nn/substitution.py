"""Running a network on other weights than its own, and its weights as one vector or one stack."""

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.core import Parameter, Tensor, as_tensor
from tinygrad_rl.core.parameter import parameter_list
from tinygrad_rl.errors import ArgumentError, ShapeError, UnsupportedError
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.elementwise import identity
from tinygrad_rl.ops.operands import as_operand
from tinygrad_rl.state.contents import SCALARS, rebound


class StandIn(Parameter):
    """A value in a Parameter's place, which stays on the graph that it came from."""

    __slots__ = ()

    def __init__(self, value: Any, like: Parameter) -> None:
        value = as_tensor(value)
        is_itself = value is like or (value.op is identity and value.inputs[0] is like)
        Tensor.__init__(
            self,
            value,
            name=None if is_itself else like.name,
            dtype=None if value.dtype.kind == "f" else like.dtype,
        )

    def assign(self, value: Any) -> NoReturn:
        raise UnsupportedError(
            f"{self.name or 'This weight'} stands for a value that was passed in, so a new one "
            "would be lost. Keep what forward changes in a buffer, and give no value for that."
        )

    def adopt(self, array: Value) -> NoReturn:
        self.assign(array)


def stand_ins(module: Any, values: Any) -> dict[int, Any]:
    """Return the stand-in of each Parameter that is given a value, by the Parameter's id."""
    if isinstance(values, Mapping):
        stored = module._stored()
        if unknown := [name for name in values if name not in stored]:
            raise ArgumentError(
                f"This {type(module).__name__} has no {', '.join(map(repr, unknown[:5]))}. Its "
                f"state_dict has {list(stored)!s:.300}."
            )
    else:
        stored = dict(module.named_parameters())
        values = dict(zip(stored, _pieces(values, list(stored.values())), strict=True))
    found = {}
    for name, value in values.items():
        found[id(stored[name])] = new = StandIn(value, stored[name])
        if new.shape != stored[name].shape:
            raise ShapeError(f"{name} needs shape {stored[name].shape}, and got shape {new.shape}.")
    return found


def twin_with(module: Any, replacements: dict[int, Any]) -> Any:
    """Return a copy of a module and of those inside it, in which some members are replaced."""
    modules = module.modules()
    twins = replacements | {id(m): copy.copy(m) for m in modules}

    def replaced(value: Any) -> Any:
        if type(value) in SCALARS or id(value) in twins:
            return twins.get(id(value), value)
        if callable(value):  # such as lambda x: self.layer(x)
            return rebound(value, module, twins)
        if isinstance(value, (list, tuple, deque, dict)):
            before = list(value.values() if isinstance(value, dict) else value)
            after = before if SCALARS.issuperset(map(type, before)) else list(map(replaced, before))
            if any(old is not new for old, new in zip(before, after, strict=True)):
                return (
                    deque(after) if isinstance(value, deque) else trees.with_children(value, after)
                )
        return value

    for m in modules:
        vars(twins[id(m)]).update({name: replaced(value) for name, value in vars(m).items()})
    return twins[id(module)]


def functional_call(module: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a module with other values for its Parameters. Gradients flow to those values.

    Give a dict by ``state_dict`` name, or one vector for all ``parameters()``.

    >>> from tinygrad_rl import nn
    >>> functional_call(nn.Linear(2, 1), {"weight": [[1.0], [2.0]]}, [3.0, 4.0]).tolist()
    [11.0]
    """
    if not hasattr(module, "with_parameters"):
        raise ArgumentError(f"functional_call needs a Module first, and got {module!r:.60}.")
    return module.with_parameters(values)(*args, **kwargs)


def _pieces(vector: Any, parameters: list[Parameter]) -> list[Value]:
    vector, ends = as_operand(vector), [0, *itertools.accumulate(p.size for p in parameters)]
    if vector.shape != (ends[-1],):
        raise ShapeError(
            f"Expected a dict by state_dict name, or a vector of all {ends[-1]} weights, and got "
            f"shape {vector.shape}."
        )
    bounds = zip(itertools.pairwise(ends), parameters, strict=True)
    return [vector[start:end].reshape(p.shape) for (start, end), p in bounds]


def parameters_to_vector(parameters: Iterable[Parameter]) -> Value:
    """Return the values of some Parameters as one new array."""
    return np.concatenate([p.data.reshape(-1) for p in parameter_list(parameters)])


def vector_to_parameters(vector: Any, parameters: Iterable[Parameter]) -> None:
    """Undo ``parameters_to_vector``: give each Parameter its part of a vector."""
    parameters = parameter_list(parameters)
    pairs = zip(parameters, _pieces(vector, parameters), strict=True)
    for parameter, value in [(p, p._like_me(piece, "The vector")) for p, piece in pairs]:
        parameter.adopt(value)


def stack_parameters(modules: Iterable[Any]) -> dict[str, Parameter]:
    """Return new Parameters that hold those of like networks along a first axis, for vmap.

    A buffer in which the networks differ, such as BatchNorm's running mean, is stacked too.
    """
    modules = list(modules)
    each = [module._stored() for module in modules]
    layouts = [{name: p.shape for name, p in one.items()} for one in each]
    if not each or any(layout != layouts[0] for layout in layouts):
        raise ShapeError(
            "stack_parameters needs networks with the same Parameters, and one or more."
        )
    for parts in zip(*[module.modules() for module in modules], strict=False):
        for name in parts[0]._declared:
            values = [getattr(part, name, None) for part in parts]
            if type(values[0]) in (np.ndarray, Tensor) and _differ(values):
                raise ArgumentError(
                    f"These networks differ in the plain array {name}, so all would get the "
                    f"first one's. Hold it with self.register_buffer({name!r}, value)."
                )
    learned = dict(modules[0].named_parameters())
    columns = {name: [one[name].data for one in each] for name in each[0]}
    return {
        name: Parameter(np.stack(values), name, requires_grad=each[0][name].requires_grad)
        for name, values in columns.items()
        if name in learned or _differ(values)
    }


def _differ(values: list[Any]) -> bool:
    return not all(np.array_equal(x, values[0], equal_nan=True) for x in values)
