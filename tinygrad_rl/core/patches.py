"""A count of the changes to the classes of modules and optimizers.

A compiled step must notice a method that is replaced. While this count stands still, it need not
look at each method on each call.
"""

from abc import ABCMeta
from typing import Any

#: The count, in a list, where generated code reads it most quickly.
PATCHES = [0]


class CountsPatches(ABCMeta):
    """The metaclass of a class whose changes are counted."""

    def __setattr__(cls, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        PATCHES[0] += 1

    def __delattr__(cls, name: str) -> None:
        super().__delattr__(name)
        PATCHES[0] += 1


class Patchable(metaclass=CountsPatches):
    """Also counts an attribute of one object that comes to hide one of its class."""

    def __setattr__(self, name: str, value: Any) -> None:
        size = len(self.__dict__)
        super().__setattr__(name, value)
        if name in ("__class__", "__dict__") or len(self.__dict__) != size:
            PATCHES[0] += hasattr(type(self), name)
