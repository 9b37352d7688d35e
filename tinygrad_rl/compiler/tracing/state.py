"""What a step changes: the slots of Parameters and Settings, and their homes in native memory.

A slot that compiled code uses gets a ``Cell``, which that code updates in place. Its owner's class
is swapped for a subclass whose slots are properties, so Python still sees only snapshots. Copies
are made when the other side asks, and owners that ``jit`` never met pay nothing.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import numpy as np

from tinygrad_rl.compiler.tracing.program import Type
from tinygrad_rl.core import Parameter, Setting, Tensor
from tinygrad_rl.operation import Value

_RAW = {name: getattr(Tensor, name) for name in ("_array", "_grad", "requires_grad")}
_RAW["value"] = vars(Setting)["value"]
_NAMES = {Parameter: ("_array", "_grad", "requires_grad"), Setting: ("value",)}

#: The words of a cell's header. READY: the cell is not behind Python. TAG: see ``tag_of``.
#: AHEAD: compiled code has written to the cell since Python last looked.
#: FACTORED: if not 0, the cell holds a column of this length and then a row; see ``expand``.
READY, TAG, AHEAD, FACTORED = range(4)
_ALIGNMENT = 64


class Slot(NamedTuple):
    """One attribute of a Parameter or a Setting."""

    owner: Any
    name: str

    @property
    def key(self) -> tuple[int, str]:
        """What tells slots apart. A Parameter's own ``==`` compares elements."""
        return id(self.owner), self.name

    def get(self) -> Value:
        """Return the value, as eager code would read it."""
        return _get(self.owner, self.name)

    def set(self, value: Value) -> None:
        """Replace the value, as eager code would."""
        _set(self.owner, self.name, value)

    def kind(self) -> Type | bool | None:
        """Return what a trace assumes of the value: its type, or that it is None or a flag."""
        value = self.get()
        if self.name == "requires_grad":
            return bool(value)
        return None if value is None else Type.of(value)

    def cell(self, like: Type | None) -> Cell:
        """Return a cell that holds values of a type, and count the caller among its ``users``."""
        cell = _cells_of(self.owner).get(self.name)
        if cell is None and like is None and self.name == "_grad":
            like = Type.of(_get(self.owner, "_array"))  # for the gradient that comes later
        if cell is None or (like is not None and not cell.holds(like)):
            self.get()
            if cell is not None:
                cell.header[READY] = 0  # for good: programs that use it no longer match
            elif not _cells_of(self.owner):
                self.owner._cells = {}
                self.owner.__class__ = _resident(self.owner.__class__)
            cell = self.owner._cells[self.name] = Cell(like or Type((), np.dtype(bool)))
        cell.users += 1
        return cell

    def sync(self, cell: Cell) -> bool:
        """Bring a cell up to date with Python. Tell whether it can hold what is there."""
        if _cells_of(self.owner).get(self.name) is not cell:
            return False
        return bool(cell.header[READY]) or cell.upload(self.get())


def _get(owner: Any, name: str) -> Value:
    cell = getattr(owner, "_cells", _NO_CELLS).get(name)
    if cell is not None and cell.header[AHEAD]:
        _RAW[name].__set__(owner, cell.download())
    return _RAW[name].__get__(owner)


def _set(owner: Any, name: str, value: Value) -> None:
    value = bool(value) if name == "requires_grad" else value
    _RAW[name].__set__(owner, value)
    cell = getattr(owner, "_cells", _NO_CELLS).get(name)
    if cell is None:
        return
    cell.header[AHEAD] = cell.header[READY] = 0
    if not cell.users and not any(other.users for other in owner._cells.values()):
        _move_out(owner)
    elif type(value) is not np.ndarray:  # an array is copied only if compiled code runs again
        cell.upload(value)


def _move_out(owner: Any) -> None:
    """Make an owner ordinary again, once the last program that used it has gone."""
    for name in owner._cells:
        _get(owner, name)
    del owner._cells
    owner.__class__ = type(owner).__base__


def label_of(slot: Slot) -> str:
    """Return what generated code calls a slot."""
    if slot.name == "value":
        return "setting"
    name = slot.owner.name or ("weight" if Slot(slot.owner, "requires_grad").get() else "memory")
    return f"{name}_grad" if slot.name == "_grad" else str(name)


def tag_of(kind: Type | bool | None) -> int:
    """Return the number by which native code checks and sets the kind of a slot."""
    if isinstance(kind, Type):
        return 3 + (_WEAK.index(kind.dtype) + 1 if kind.weak else 0)
    return 2 if kind is None else int(kind)


_WEAK = [np.dtype(float), np.dtype(int), np.dtype(bool)]
_NO_CELLS: dict[str, Cell] = {}


def _cells_of(owner: Any) -> dict[str, Cell]:
    return getattr(owner, "_cells", _NO_CELLS)


def aligned(size: int) -> Any:
    """Return zeroed bytes that start on a cache line."""
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


class Cell:
    """The native memory of one slot: a header, then the elements."""

    __slots__ = ("_memory", "array", "header", "header_address", "type", "users")

    def __init__(self, like: Type) -> None:
        self.type, self.users = like, 0
        size = max(8, int(np.prod(like.shape)) * like.dtype.itemsize)
        memory = aligned(_ALIGNMENT + size)
        self.header, self.header_address = memory[:32].data.cast("q"), memory.ctypes.data
        self._memory = memory[_ALIGNMENT:]
        self.array: Any = np.ndarray(like.shape, like.dtype, self._memory)

    def holds(self, like: Type) -> bool:
        """Tell whether values of a type fit. All Python numbers share one cell."""
        return like == self.type or (like.weak and self.type.weak)

    def view(self, like: Type) -> Any:
        """Return the elements, as values of a type that fits."""
        return (
            self.array
            if like.dtype == self.array.dtype
            else self._memory.view(like.dtype)[:1].reshape(())
        )

    def kind(self) -> Type | bool | None:
        """Undo ``tag_of``."""
        tag = self.header[TAG]
        if tag > 3:
            return Type((), _WEAK[tag - 4], weak=True)
        return (False, True, None, self.type)[tag]

    def expand(self) -> None:
        """Replace a column and a row by the outer product that they stand for."""
        if rows := self.header[FACTORED]:
            elements = self.array.reshape(-1)
            with np.errstate(all="ignore"):
                product = np.outer(elements[:rows], elements[rows : rows + elements.size // rows])
            elements[:], self.header[FACTORED] = product.reshape(-1), 0

    def download(self) -> Value:
        """Return a snapshot."""
        self.expand()
        kind = self.kind()
        self.header[AHEAD] = 0
        if not isinstance(kind, Type):
            return kind
        array = self.view(kind)
        return array.item() if kind.weak else array.copy() if kind.shape else array[()]

    def upload(self, value: Value) -> bool:
        """Take a value from Python, if it fits."""
        if type(value) is float and self.type == _FLOAT:  # a schedule does this at every step
            self.array[()], self.header[TAG] = value, 4
        elif value is None or (type(value) is bool and not self.type.weak):
            self.header[TAG] = tag_of(value)
        elif self.holds(like := Type.of(value)):
            self.view(like)[...], self.header[TAG] = value, tag_of(like)
        else:
            return False
        self.header[FACTORED] = 0
        self.header[READY] = 1
        return True


_FLOAT = Type.of(0.0)


class Observer(Protocol):
    """Takes over the slots while a step is traced."""

    def read(self, slot: Slot) -> Value: ...
    def write(self, slot: Slot, value: Value) -> None: ...


OBSERVER: ContextVar[Observer | None] = ContextVar("observer", default=None)


def _property(name: str) -> property:
    def get(owner: Any) -> Value:
        observer = OBSERVER.get()
        return _get(owner, name) if observer is None else observer.read(Slot(owner, name))

    def put(owner: Any, value: Value) -> None:
        observer = OBSERVER.get()
        if observer is None:
            _set(owner, name, value)
        else:
            observer.write(Slot(owner, name), value)

    return property(get, put)


_PROPERTIES = {name: _property(name) for name in _RAW}


@functools.cache
def _resident(base: Any) -> Any:
    """Return the subclass that looks and pickles like its base, and whose slots are in cells."""

    def as_plain(owner: Any, protocol: int) -> Any:
        make, args, *rest = base.__reduce__(owner)
        own = type(owner)
        return base if make is own else make, tuple(base if x is own else x for x in args), *rest

    names = _NAMES[Parameter if issubclass(base, Parameter) else Setting]
    members: dict[str, Any] = {name: _PROPERTIES[name] for name in names}
    members |= {"__slots__": (), "__module__": base.__module__, "__reduce_ex__": as_plain}
    return type(base)(base.__name__, (base,), members)


_TRACING = threading.RLock()


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[None]:
    """Show an observer every use of a slot in this context. Other threads go on as usual."""
    with _TRACING:
        token = OBSERVER.set(observer)
        before = {(cls, name): vars(cls).get(name) for cls in _NAMES for name in _NAMES[cls]}
        try:
            for cls, name in before:
                setattr(cls, name, _PROPERTIES[name])
            yield
        finally:
            OBSERVER.reset(token)
            for (cls, name), descriptor in before.items():
                if descriptor is None:
                    delattr(cls, name)
                else:
                    setattr(cls, name, descriptor)
