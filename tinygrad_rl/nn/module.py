"""The base of every network: it finds, names, saves and restores its Parameters."""

from __future__ import annotations

import inspect
import reprlib
import textwrap
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from tinygrad_rl.arguments import flag
from tinygrad_rl.core import Parameter
from tinygrad_rl.core.notes.calls import call_and_note
from tinygrad_rl.core.notes.names import LayerName, Scope
from tinygrad_rl.core.patches import CountsPatches, Patchable
from tinygrad_rl.errors import ArgumentError, ShapeError, UnsupportedError
from tinygrad_rl.nn.strays import refuse_strays
from tinygrad_rl.nn.substitution import stand_ins, twin_with
from tinygrad_rl.state.contents import Composite

_CONTAINERS: Any = (list, tuple, deque, dict)
_MAY_HOLD_MEMBERS: Any = (Parameter, Composite, *_CONTAINERS)


class Buffer(Parameter):
    """A value that a module saves and restores, and that no optimizer changes."""

    __slots__ = ()


def _members(value: Any, path: str) -> Iterator[tuple[str, Parameter | Module]]:
    """Find the Parameters and Modules in an attribute, through lists, tuples and dicts."""
    if isinstance(value, (Parameter, Module)):
        yield path, value
    elif isinstance(value, _CONTAINERS):
        is_dict = isinstance(value, dict)
        kinds = set(map(type, value.values() if is_dict else value))  # a quick look at a long log
        if any(issubclass(kind, _MAY_HOLD_MEMBERS) for kind in kinds):
            for key, item in value.items() if is_dict else enumerate(value):
                yield from _members(item, f"{path}.{key}")


class _NamesAfterInit(CountsPatches):
    """Names a module's members once ``__init__`` has set them all, and filled its lists."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__call__(*args, **kwargs)
        module._built, module._declared = True, frozenset(vars(module))
        module._name_members()
        return module

    @property
    def __signature__(cls) -> inspect.Signature:
        """Let ``help`` and editors show the arguments of ``__init__``, not those above."""
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        return signature.replace(parameters=list(signature.parameters.values())[1:])


class Module(Patchable, Composite, metaclass=_NamesAfterInit):
    """A function with Parameters. Set them as attributes in ``__init__``, and write ``forward``.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.gain = Parameter([2.0, 3.0])
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> Scale()([1.0, 1.0]).data
    array([2., 3.])
    >>> Scale().state_dict()
    {'gain': array([2., 3.])}
    """

    #: False after ``eval()``. Dropout reads it.
    training = True
    _scope: Scope
    _built = False
    #: The attributes that ``__init__`` set. Any other may be a mere cache.
    _declared: frozenset[str] = frozenset()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        module = super().__new__(cls)  # not in __init__, which a subclass need not call
        module._scope = Scope(cls.__name__)
        return module

    def __init__(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Compute the output. Call the module itself, not this method."""
        raise NotImplementedError(f"{type(self).__name__} needs a forward method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_and_note(self.forward, self, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        if isinstance(old, Buffer) and not (value is None or isinstance(value, Parameter)):
            old.assign(value)
            return
        if isinstance(old, Parameter) and not (value is None or isinstance(value, Parameter)):
            raise UnsupportedError(
                f"Setting .{name} to a {type(value).__name__} would take the Parameter out of the "
                f"model. Use .{name}.assign(value)."
            )
        super().__setattr__(name, value)
        if self._built and value is not old and any(_members(value, name)):
            self._name_members()

    def add_module(self, name: str, module: Module) -> None:
        """Set an attribute whose name is computed."""
        setattr(self, name, module)

    def register_buffer(self, name: str, value: Any) -> None:
        """Keep a value in the ``state_dict`` and out of ``parameters()``."""
        setattr(self, name, Buffer(value, requires_grad=False))

    # Finding the members

    def _direct_members(self) -> Iterator[tuple[str, Parameter | Module]]:
        for name, value in vars(self).items():
            if isinstance(value, _MAY_HOLD_MEMBERS):
                yield from _members(value, name)

    def _walk(self, *, deep: bool = True) -> list[tuple[str, Parameter | Module]]:
        """Return each member once, by the first path that leads to it."""
        seen, found = {id(self)}, []
        waiting = [*self._direct_members()][::-1]
        while waiting:
            path, member = waiting.pop()
            if id(member) not in seen:
                seen.add(id(member))
                found.append((path, member))
                if deep and isinstance(member, Module):
                    waiting += [(f"{path}.{key}", m) for key, m in member._direct_members()][::-1]
        return found

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """Return each Parameter once, frozen or not, with its path: ``layers.0.weight``."""
        refuse_strays([("", self), *self._walk()])
        return [(path, p) for path, p in self._stored().items() if not isinstance(p, Buffer)]

    def parameters(self) -> list[Parameter]:
        """Return each Parameter once, frozen or not."""
        return [parameter for _, parameter in self.named_parameters()]

    def named_modules(self) -> list[tuple[str, Module]]:
        """Return this module and each one inside it, at any depth, with its path."""
        return [("", self), *((path, m) for path, m in self._walk() if isinstance(m, Module))]

    def modules(self) -> list[Module]:
        """Return this module and each one inside it, at any depth."""
        return [module for _, module in self.named_modules()]

    def named_children(self) -> list[tuple[str, Module]]:
        """Return the modules that this one holds itself, with their paths."""
        return [(path, m) for path, m in self._walk(deep=False) if isinstance(m, Module)]

    def children(self) -> list[Module]:
        """Return the modules that this one holds itself."""
        return [module for _, module in self.named_children()]

    def apply(self, function: Callable[[Module], object]) -> Self:
        """Call a function on every module, each after the modules that it holds."""
        done = set()

        def visit(module: Module) -> None:
            if id(module) not in done:
                done.add(id(module))
                for child in module.children():
                    visit(child)
                function(module)

        visit(self)
        return self

    # Names for derivations and pictures

    def named(self, name: str) -> Self:
        """Name this network, to tell its weights from another's: ``target.w_111``."""
        if not isinstance(name, str):
            raise ArgumentError(f"A name must be text, and got {name!r}.")
        self._scope.name = name
        return self

    def _name_members(self) -> None:
        """Number the layers that this module holds from 1, in the order they were set."""
        count = 0
        for path, member in self._walk(deep=False):
            if isinstance(member, Module):
                count += member._join(self._scope, path, count + 1)
            elif member.name is None:
                member.name = LayerName(path, None, self._scope)
        for path, member in self._walk():
            if isinstance(member, Parameter) and isinstance(member.name, LayerName):
                member.name.path = path

    def _join(self, parent: Scope, path: str, number: int) -> bool:
        """Become part of a network. Return whether this module takes the layer number offered."""
        own, ancestor = self._scope, parent
        while ancestor is not own and ancestor.parent is not None:
            ancestor = ancestor.parent
        # An attribute may also point back at an owner, which may still be in its __init__.
        if self._built and ancestor is not own:
            if own.name is None or own.name == self.__dict__.get("_path"):
                own.name = self._path = path
            own.parent = parent
        return False

    # Modes

    def train(self, mode: bool = True) -> Self:
        """Switch Dropout on, here and in every module inside."""
        mode = flag("mode", mode)
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Switch Dropout off. Gradients are still recorded: ``tg.no_grad`` stops that."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Unfreeze or freeze every Parameter."""
        requires_grad = flag("requires_grad", requires_grad)
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def freeze(self) -> Self:
        """Keep these Parameters from learning. Gradients still pass through to earlier layers."""
        return self.requires_grad_(False)

    def unfreeze(self) -> Self:
        """Let these Parameters learn again."""
        return self.requires_grad_(True)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, or set those that exist to 0."""
        for parameter in self._stored().values():
            parameter.grad = None if set_to_none or parameter.grad is None else 0

    # Saving and restoring

    def _stored(self) -> dict[str, Parameter]:
        stored: dict[str, Parameter] = {}
        for path, member in self._walk():
            if isinstance(member, Parameter) and stored.setdefault(path, member) is not member:
                raise ArgumentError(f"Two Parameters have the path {path!r}. Rename a dict key.")
        return stored

    def state_dict(self) -> dict[str, Any]:
        """Return the value of each Parameter by its path. The values never change later."""
        return {path: parameter.data for path, parameter in self._stored().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Set every Parameter from a ``state_dict``. If anything does not fit, nothing changes.

        With ``strict=False``, set those that it has, and pass over entries that match none.
        """
        if not isinstance(state, Mapping):
            raise ArgumentError(
                f"load_state_dict needs what state_dict() returns, and got a "
                f"{type(state).__name__}. To read a file, use tg.load(path, into=net)."
            )
        stored = self._stored()
        missing = [path for path in stored if path not in state]
        unexpected = [path for path in state if path not in stored]
        if (missing or unexpected) and (strict or len(missing) == len(stored)):
            raise ArgumentError(
                f"The state does not fit this {type(self).__name__}. Missing: {missing}. "
                f"Unexpected: {unexpected}."
            )
        for path, parameter in stored.items():
            if _looks_transposed(state.get(path), parameter.shape):
                layer = dict(self.named_modules()).get(path.rpartition(".")[0])
                if hasattr(layer, "in_features") and parameter is getattr(layer, "weight", None):
                    raise ShapeError(
                        f"The entry {path!r} needs shape {parameter.shape}, as (inputs, outputs), "
                        "and seems to be PyTorch's (outputs, inputs). Transpose the weight of each "
                        "Linear, and pass it as a NumPy array: weight.numpy().T."
                    )
        values = {
            parameter: parameter._like_me(state[path], f"The entry {path!r}")
            for path, parameter in stored.items()
            if path in state
        }
        for parameter, value in values.items():
            parameter.adopt(value)

    def with_parameters(self, values: Any) -> Self:
        """Return a twin that computes with other values, and passes gradients on to them.

        Give a dict by ``state_dict`` name, or one vector for all ``parameters()``. The twin shares
        everything else, such as buffers and generators.
        """
        twin: Self = twin_with(self, stand_ins(self, values))
        return twin

    # Printing

    def extra_repr(self) -> str:
        """Return the settings that ``repr`` shows, such as the sizes."""
        return ""

    def _shown(self) -> Iterator[tuple[str, Any]]:
        return self._direct_members()

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        lines = [f"({path}): {_summary(member)}" for path, member in self._shown()]
        inside = self.extra_repr()
        if lines:
            inside = "\n" + textwrap.indent("\n".join(filter(None, [inside, *lines])), "  ") + "\n"
        return f"{type(self).__name__}({inside})"


def _looks_transposed(given: Any, shape: tuple[int, ...]) -> bool:
    """A square matrix fits either way round, but PyTorch's is contiguous until it is transposed."""
    if len(shape) != 2 or shape == (1, 1) or getattr(given, "shape", None) != shape[::-1]:
        return False
    return shape[0] != shape[1] or (hasattr(given, "is_contiguous") and given.is_contiguous())


def _summary(member: Any) -> str:
    if isinstance(member, Parameter):
        return f"{type(member).__name__} of shape {member.shape}"
    return getattr(member, "__name__", None) or repr(member)
