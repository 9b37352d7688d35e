"""The native memory in which compiled steps keep weights, gradients and settings between calls.

Only one side holds the newest value. Before a program may change a slot, the slot is emptied, and
Python copies the value back when it is next read (see ``Slot.lend``). A slot that Python has set
since is noticed by the program's entry, which looks at the address that the slot holds. So eager
code needs no hook on writes, and a loop of compiled calls copies nothing.
"""

from __future__ import annotations

import ctypes
import functools
import math
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing.program import Type
from tinygrad_rl.compiler.tracing.state import DESCRIPTORS, Slot
from tinygrad_rl.operation import Value

#: The words of a buffer's header. SOURCE: the address of the object that it is a copy of, or 0 if
#: the slot is empty. TAG: see ``tag_of``. FACTORED: if not 0, the buffer holds a column of this
#: length and then a row; see ``expand``.
SOURCE, TAG, FACTORED = range(3)
#: A SOURCE that is no object's address, so that the buffer is behind whatever the slot holds.
_STALE = 1
_ALIGNMENT = 64
_WEAK = [np.dtype(float), np.dtype(int), np.dtype(bool)]
_FLOAT = Type.of(0.0)
#: Another thread may read a weight while a step trains it.
_HANDOVER = threading.RLock()
#: By ``Slot.key``. A buffer lasts while a program uses it, or once it has been lent its slot.
_BUFFERS: weakref.WeakValueDictionary[Hashable, SlotBuffer] = weakref.WeakValueDictionary()


def tag_of(kind: Type | bool | None) -> int:
    """Return the number by which native code checks and sets the kind of a slot."""
    if isinstance(kind, Type):
        return 3 + (_WEAK.index(kind.dtype) + 1 if kind.weak else 0)
    return 2 if kind is None else int(kind)


def aligned(size: int) -> Any:
    """Return zeroed bytes that start on a cache line."""
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + size]


@functools.cache
def _offset_of(name: str) -> int:
    """Return where in its owner CPython keeps a slot."""
    descriptor = DESCRIPTORS[name]
    kind = descriptor.__objclass__
    probe = object.__new__(kind)
    descriptor.__set__(probe, descriptor)
    words = (ctypes.c_size_t * (kind.__basicsize__ // 8)).from_address(id(probe))
    return 8 * list(words).index(id(descriptor))


def buffer_for(slot: Slot, like: Type | None) -> SlotBuffer:
    """Return the buffer that all programs share for a slot. It holds values of the given type."""
    buffer = _BUFFERS.get(slot.key)
    if buffer is not None and buffer.owner() is not slot.owner:
        buffer = None
    if buffer is not None and (like is None or buffer.holds(like)):
        return buffer
    if buffer is not None:
        slot.get()
        buffer.retire()
    elif like is None and slot.name == "_grad":  # for the gradient that comes later
        like = Type.of(Slot(slot.owner, "_array").get())
    buffer = _BUFFERS[slot.key] = SlotBuffer(slot, like or Type((), np.dtype(bool)))
    return buffer


class SlotBuffer:
    """The native memory of one slot: a header, then the elements."""

    def __init__(self, slot: Slot, like: Type) -> None:
        self.type, self.owner, self._name = like, weakref.ref(slot.owner), slot.name
        self._descriptor = DESCRIPTORS[slot.name]
        memory = aligned(_ALIGNMENT + max(8, math.prod(like.shape) * like.dtype.itemsize))
        self.header, self.header_address = memory[:24].data.cast("q"), memory.ctypes.data
        self.slot_address = id(slot.owner) + _offset_of(slot.name)
        self._memory = memory[_ALIGNMENT:]
        self.array: Any = np.ndarray(like.shape, like.dtype, self._memory)
        #: Held so that no other object can come to have its address.
        self._source: Any = None
        self._is_retired = False
        self.header[SOURCE] = _STALE

    def holds(self, like: Type) -> bool:
        """Tell whether values of a type fit. All Python numbers share one buffer."""
        return like == self.type or (like.weak and self.type.weak)

    def view(self, like: Type) -> Any:
        """Return the elements, as values of a type that fits."""
        if like.dtype == self.array.dtype:
            return self.array
        return self._memory.view(like.dtype)[:1].reshape(())

    def retire(self) -> None:
        """Give way to a buffer of another type. The programs that use this one no longer fit."""
        self._is_retired, self.header[SOURCE] = True, _STALE

    def distrust(self) -> None:
        """Have the slot's array copied again, since it may have been edited in place."""
        if self.header[SOURCE]:
            self.header[SOURCE] = _STALE

    def sync(self, for_writing: bool) -> bool:
        """Catch up with the slot, and empty it if it is to change. Tell whether its value fits."""
        if self._is_retired:
            return False
        owner = self.owner()
        with _HANDOVER:
            try:
                value = self._descriptor.__get__(owner)
            except AttributeError:
                self.header[SOURCE] = 0
                return True
            if self.header[SOURCE] != id(value) and not self._upload(value):
                return False
            if for_writing:
                self.header[SOURCE], self._source = 0, None
                Slot(owner, self._name).lend(self._refill)
        return True

    def expand(self) -> None:
        """Replace a column and a row by the outer product that they stand for."""
        if rows := self.header[FACTORED]:
            elements = self.array.reshape(-1)
            with np.errstate(all="ignore"):
                product = np.outer(elements[:rows], elements[rows : rows + elements.size // rows])
            elements[:], self.header[FACTORED] = product.reshape(-1), 0

    def _refill(self, owner: Any) -> Value:
        """Put a snapshot in the empty slot, and return it."""
        with _HANDOVER:
            self.header[SOURCE] = _STALE  # no program starts meanwhile
            value = self._source = self._download()
            self._descriptor.__set__(owner, value)
            self.header[SOURCE] = id(value)
        return value

    def _download(self) -> Value:
        self.expand()
        tag = self.header[TAG]
        if tag > 3:
            return self.view(Type((), _WEAK[tag - 4])).item()
        if tag == 3:
            return self.array.copy() if self.array.shape else self.array[()]
        return (False, True, None)[tag]

    def _upload(self, value: Value) -> bool:
        self.header[SOURCE] = _STALE
        if type(value) is float and self.type == _FLOAT:  # a schedule does this at every step
            self.array[()], self.header[TAG] = value, 4
        elif self._name == "requires_grad":
            self.header[TAG] = tag_of(bool(value))
        elif value is None:
            self.header[TAG] = tag_of(None)
        elif self.holds(like := Type.of(value)):
            self.view(like)[...], self.header[TAG] = value, tag_of(like)
        else:
            return False
        self._source, self.header[FACTORED], self.header[SOURCE] = value, 0, id(value)
        return True
