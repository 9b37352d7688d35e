"""Looking changes nothing: note all the state that some code can reach, and put it back."""

import contextlib
import functools
import operator
import pickle
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from tinygrad_rl.core import Parameter, Setting, Tensor
from tinygrad_rl.operation import Params, Primitive, Value
from tinygrad_rl.state import contents

#: A larger array, in bytes, is made read-only for the while instead of being copied.
_MOST_COPIED = 2**26
#: Between calls, this many of the nearest pieces of state are always looked at, if they are no
#: larger than that. Of the others, only those that the first call changed are.
_NEAREST, _SMALL = 1000, 2048
_MISSING = object()


class _Undo(NamedTuple):
    """``run`` puts one piece of state back, and tells whether it had changed."""

    run: Callable[[], bool]
    size: int = 1


class Isolation:
    """A ``with`` block that undoes what happens in it to all that its roots can reach.

    That is weights, gradients, arrays, generators, containers, attributes, and the variables that
    functions name. It follows the user's objects and this package's, but not other libraries'.
    What a function appends to a list in one of its variables is a log, and is kept.

    >>> rng, w = np.random.default_rng(0), Parameter(1.0)
    >>> def step():
    ...     w.assign(w.data + rng.normal())
    >>> with Isolation(step):
    ...     step()
    >>> w.item(), rng.normal() == np.random.default_rng(0).normal()
    (1.0, True)
    """

    def __init__(self, *roots: Any, briefly: bool = True) -> None:
        """Other code may run before a state that is not noted ``briefly`` is put back, so classes
        and the global generators are left out of it, and no array is made read-only.
        """
        self._briefly = briefly
        self._started = Tensor(0.0).order
        self._seen: dict[int, Any] = {}
        self._logs: set[int] = set()
        self._locked: list[Any] = []
        self._all: list[_Undo] = []
        self._always: list[_Undo] = []
        self._untried: list[_Undo] = []
        self._called = False
        self.add([random.random, np.random.random, *roots] if briefly else roots)

    def add(self, root: Any) -> None:
        """Note the state that one more value can reach."""
        waiting, first = deque([root]), len(self._all)
        while waiting:
            value = waiting.popleft()
            if type(value) in contents.SCALARS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            for undo in self._undos(value, waiting):
                self._all.append(undo)
                near = len(self._all) - first <= _NEAREST and undo.size <= _SMALL
                (self._always if near else self._untried).append(undo)

    def leaves(self) -> list[Tensor]:
        """Return the weights and other leaf Tensors that were reached."""
        return [x for x in self._seen.values() if isinstance(x, Tensor) and x.op is None]

    def notice(self, op: Primitive, operands: Iterable[Value], params: Params) -> None:
        """Add what an operation is about to use, which may have come from another library."""
        older = [x for x in operands if isinstance(x, Tensor) and x.order < self._started]
        for value in (op, params.get("rng"), *older):
            if value is not None and id(value) not in self._seen:
                self.add(value)

    def reset(self) -> None:
        """Put the state back before a call, so that each call starts as the first did."""
        if self._called:
            for undo in self._always:
                undo.run()
            self._always += [undo for undo in self._untried if undo.run()]
            self._untried = []
        self._called = True

    def restore(self) -> None:
        """Put all the state back. It can be done many times."""
        for undo in reversed(self._all):
            undo.run()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for array in sorted(self._locked, key=lambda array: array.base is not None):
            with contextlib.suppress(ValueError):  # a view of an array that was read-only before
                array.setflags(write=True)
        self.restore()
        if self._locked and isinstance(error, ValueError) and "read-only" in str(error):
            error.add_note(
                f"An array of over {_MOST_COPIED >> 20} MB is read-only while a function is looked "
                "at, as a change to it could not be undone. Edit a copy of the part that you need."
            )

    def _undos(self, value: Any, waiting: deque[Any]) -> Iterator[_Undo]:
        """Yield the undos of one value, and add the values that it holds to those waiting."""
        kind = type(value)
        if isinstance(value, Tensor):
            waiting += (*value.inputs, value._grad, value.op)
            yield from (_attribute(value, name) for name in ("_grad", "requires_grad"))
            if isinstance(value, Parameter) or (value.op is None and value.requires_grad):
                yield _weight(value)
        elif isinstance(value, Setting):
            yield _attribute(value, "value")
        elif isinstance(value, Primitive):
            waiting += (value.forward, value.vjp)
        elif isinstance(value, contents.GENERATORS):
            if not isinstance(value, random.SystemRandom):  # which has no state
                yield _generator(value)
        elif isinstance(value, np.ndarray):
            waiting += value.flat if value.dtype == object else ()
            if any(
                n > 1 and not stride for n, stride in zip(value.shape, value.strides, strict=True)
            ):
                waiting.append(value.base)  # NumPy warns if a broadcast view is asked for its flags
            elif value.flags.writeable and value.nbytes > _MOST_COPIED and self._briefly:
                value.setflags(write=False)
                self._locked.append(value)
            elif value.flags.writeable:
                yield _elements(value)
        elif isinstance(value, (list, deque, set, dict, tuple)):
            waiting += value.values() if isinstance(value, dict) else value
            if not isinstance(value, tuple):
                yield self._items(value)
        elif isinstance(value, FunctionType):
            yield from self._variables(value, waiting)
        elif isinstance(value, (MethodType, BuiltinMethodType, staticmethod, classmethod)):
            waiting += (getattr(value, name, None) for name in ("__self__", "__func__"))
        elif isinstance(value, functools.partial):
            waiting += (value.func, value.args, value.keywords)
        elif isinstance(value, property):
            waiting += (value.fget, value.fset)
        elif isinstance(value, type):
            if self._briefly and contents.is_users(value):
                waiting += value.__bases__
                for name, member in vars(value).items():
                    if callable(member) or not name.startswith("__"):
                        waiting.append(member)
                        yield _attribute(value, name)
        elif contents.is_users(kind) or contents.is_record(value) or _is_ours(kind):
            waiting += (kind, getattr(value, "__dict__", None))
            for name in _slots_of(kind):
                waiting.append(getattr(value, name, None))
                yield _attribute(value, name)
        else:  # a compiled step keeps its programs, but the function in it is the user's
            waiting.append(getattr(value, "__dict__", {}).get("__wrapped__"))

    def _variables(self, function: FunctionType, waiting: deque[Any]) -> Iterator[_Undo]:
        held = list(contents.captured(function).values())
        if contents.is_users(function):
            yield from (_attribute(cell, "cell_contents") for cell in function.__closure__ or ())
            names = set(contents.names_in(function.__code__))
            held += [vars(function), *map(function.__globals__.get, names)]
            yield _entries(function.__globals__, names)
            for module in [x for x in held if type(x) is ModuleType]:
                if contents.is_users(module):
                    held += map(vars(module).get, names)
                    yield _entries(vars(module), names)
            self._logs.update(id(x) for x in held if type(x) is list)
        waiting += held

    def _items(self, container: Any) -> _Undo:
        def items() -> list[Any]:
            return [*container, *(container.values() if isinstance(container, dict) else ())]

        def run() -> bool:
            if len(now := items()) == len(old) and all(map(operator.is_, now, old)):
                return False
            logged = now[len(old) :] if id(container) in self._logs else []
            container.clear()
            fill: Any = container.update if isinstance(container, (dict, set)) else container.extend
            fill(before if isinstance(container, dict) else old + logged)
            return True

        old, before = items(), dict(container) if isinstance(container, dict) else None
        return _Undo(run, len(old))


def remember(root: Any) -> Callable[[], None]:
    """Return a function that puts all that a value can reach back as it is now, in place."""
    return Isolation(root, briefly=False).restore


def _is_ours(kind: type) -> bool:
    modules = [base.__module__.split(".")[:2] for base in kind.__mro__]
    return (
        any(x[0] == "tinygrad_rl" for x in modules) and ["tinygrad_rl", "compiler"] not in modules
    )


def _slots_of(kind: type) -> list[str]:
    slots = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    return [name for items in slots for name, x in items if type(x) is MemberDescriptorType]


def _attribute(owner: Any, name: str) -> _Undo:
    def read() -> Any:
        try:
            return vars(owner).get(name, _MISSING) if is_class else getattr(owner, name)
        except (AttributeError, ValueError):  # an empty slot, or an empty cell
            return _MISSING

    def run() -> bool:
        if changed := read() is not old:
            delattr(owner, name) if old is _MISSING else write(owner, name, old)
        return changed

    is_class = isinstance(owner, type)
    old, write = read(), setattr if is_class else object.__setattr__  # which a frozen object allows
    return _Undo(run)


def _entries(namespace: dict[str, Any], names: Iterable[str]) -> _Undo:
    def run() -> bool:
        changed = [name for name, x in old.items() if namespace.get(name, _MISSING) is not x]
        for name in changed:
            namespace.pop(name) if old[name] is _MISSING else namespace.update({name: old[name]})
        return bool(changed)

    old = {name: namespace.get(name, _MISSING) for name in names}
    return _Undo(run)


def _weight(leaf: Any) -> _Undo:
    def run() -> bool:
        if changed := leaf.data is not old:
            Parameter.adopt(leaf, old)
        return changed

    old = leaf.data
    return _Undo(run)


def _generator(rng: Any) -> _Undo:
    def run() -> bool:
        if changed := pickle.dumps(contents.random_state(rng)) != fingerprint:
            contents.set_random_state(rng, old)
        return changed

    old = contents.random_state(rng)
    fingerprint = pickle.dumps(old)  # a state may hold arrays, which == cannot compare
    return _Undo(run, len(fingerprint))


def _elements(array: Any) -> _Undo:
    def run() -> bool:
        changed = array.dtype == object or not np.array_equal(array, old)
        if changed and array.flags.writeable:
            array[...] = old
        return changed

    old = array.copy()
    return _Undo(run, array.size)
