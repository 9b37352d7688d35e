"""What a tracer answers when Python asks for its value, its class or its text."""

from __future__ import annotations

import sys
from typing import Any, NoReturn

from tinygrad_rl.compiler.tracing import refusals
from tinygrad_rl.compiler.tracing.origins import is_user_asking
from tinygrad_rl.compiler.tracing.program import Node
from tinygrad_rl.compiler.tracing.tape import TAPE
from tinygrad_rl.operation import Value


class Conversions:
    """The base of the tracer that answers as the value would, or else ends the trace."""

    __slots__: tuple[str, ...] = ()
    node: Node
    sample: Value

    def __hash__(self) -> NoReturn:
        raise refusals.conversion("a key of a dict or set")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Make ``isinstance`` in the user's code answer as it does eagerly."""
        if not is_user_asking("__instancecheck__", "isscalar"):
            return type(self)
        # An abstract class, such as Iterable, also looks at the methods of the real class.
        if (caller := sys._getframe(1)).f_code.co_name == "__instancecheck__":
            asked = caller.f_locals.get("cls", object)
            if issubclass(type(self), asked) and not issubclass(type(self.sample), asked):
                raise refusals.run_eagerly(f"asks whether a tracer is {asked.__name__}")
        return type(self.sample)

    def __getattr__(self, name: str) -> NoReturn:
        is_public = not name.startswith("_") and name not in type(self).__slots__
        if is_public and is_user_asking() and hasattr(self.sample, name):
            raise refusals.run_eagerly(f"uses .{name}, which a tracer does not have")
        raise AttributeError(
            f"A traced {self.node.type} has no attribute {name!r}." if is_public else name
        )

    def __bool__(self) -> NoReturn:
        raise refusals.branch()

    def __float__(self) -> NoReturn:
        raise refusals.conversion("a Python float")

    def __int__(self) -> NoReturn:
        raise refusals.conversion("a Python int")

    __index__ = __int__

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise refusals.conversion("a plain array")

    def __format__(self, spec: str) -> str:
        if spec:
            raise refusals.conversion("text")
        return repr(self)

    def __repr__(self) -> str:
        if TAPE.get() is not None and is_user_asking("__format__", "__repr__", "__str__"):
            raise refusals.run_eagerly(
                "makes text of a value that changes from call to call", "Return the value itself."
            )
        return f"<traced {self.node.type}>"
