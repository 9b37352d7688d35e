"""The program that a trace records: calls in order, each on the results of earlier ones."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl.errors import TraceError
from tinygrad_rl.operation import Primitive, Value

NUMBERS = (float, int, bool)


class Type(NamedTuple):
    """All that a program knows of a value."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    #: A Python number, which takes the precision of the array that it meets.
    weak: bool = False

    @classmethod
    def of(cls, value: Value) -> Type:
        """Return the type of an array or a number."""
        if type(value) in NUMBERS:
            return cls((), np.dtype(type(value)), weak=True)
        return cls(value.shape, value.dtype)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape) or ''}"


@dataclass(eq=False)
class Scan:
    """A loop of the program. Its body is the nodes that name it."""

    parent: Scan | None
    length: int
    reverse: bool
    #: How many nodes there were when it began.
    since: int
    #: For a backward scan, the finished ones whose steps it takes back.
    twins: list[Scan]
    #: Each carry as a step finds it, and as the step leaves it.
    carries: dict[Node, Node] = field(default_factory=dict)
    #: The node that stands where the scan runs.
    end: Node | None = None
    #: For a node of the body, its values at all steps; for one of a twin, its value at this step.
    stacks: dict[Node, Node] = field(default_factory=dict)
    residuals: dict[Node, Node] = field(default_factory=dict)

    @property
    def chain(self) -> tuple[Scan, ...]:
        """This scan and those around it, from the inside out."""
        return (self, *self.parent.chain) if self.parent else (self,)


@dataclass(eq=False, slots=True)
class Node:
    """One value of the program: an input, or the result of a call."""

    type: Type
    #: A primitive or any other function. None for an input.
    function: Callable[..., Any] | None = None
    #: Nodes and constants, nested as the function takes them.
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: What the generated code calls an input; for a call, the user's line that made it.
    label: str = ""
    #: The scan in whose body it is computed.
    scan: Scan | None = None

    @property
    def name(self) -> str:
        """The name of the function."""
        function = self.function
        return function.name if isinstance(function, Primitive) else name_of(function)

    def sources(self) -> list[Node]:
        """Return the nodes that this one is computed from."""
        found: list[Node] = []
        replaced((self.args, self.kwargs), Node, found.append)
        return found

    def run(self, value_of: Callable[[Node], Value]) -> Value:
        """Compute the value with NumPy."""
        args, kwargs = replaced((self.args, self.kwargs), Node, value_of)
        return self.checked(*args, **kwargs)

    def bound(self, arrays: Mapping[Node, Any], out: Any) -> Callable[[], None]:
        """Return the function that computes the value from some arrays into another."""
        fixed = None
        if all(source.type.shape for source in arrays):
            fixed = replaced((self.args, self.kwargs), Node, arrays.__getitem__)

        def value_of(source: Node) -> Value:
            return arrays[source].item() if source.type.weak else arrays[source][()]

        def call() -> None:
            out[...] = self.checked(*fixed[0], **fixed[1]) if fixed else self.run(value_of)

        return call

    def checked(self, /, *args: Any, **kwargs: Any) -> Value:
        """Call the function, and refuse a result of another type than the trace had."""
        function: Any = self.function
        result = (function.forward if isinstance(function, Primitive) else function)(
            *args, **kwargs
        )
        if Type.of(result)[:2] != self.type[:2]:
            raise TraceError(
                f"{self.name} at {self.label} gave {Type.of(result)}, and gave {self.type} when "
                "the step was traced. Under jit, a shape or a dtype cannot depend on values. Keep "
                "the shape fixed with np.where, or do this part outside the step."
            )
        return result


def name_of(function: Any) -> str:
    """Return a function's name, or else its class's."""
    return getattr(function, "__name__", type(function).__name__)


def replaced(value: Any, kinds: Any, replace: Callable[[Any], Any]) -> Any:
    """Return the arguments of a call, with each instance of some classes replaced."""
    if isinstance(value, kinds):
        return replace(value)
    if type(value) in (tuple, list):
        return type(value)([replaced(item, kinds, replace) for item in value])
    if type(value) is dict:
        return {key: replaced(item, kinds, replace) for key, item in value.items()}
    return value


def fingerprint(value: Any, numbers: Mapping[Node, int]) -> Hashable:
    """Return a key that is equal for the same arguments in two traces of one step."""
    if isinstance(value, Node):
        return numbers[value]
    if isinstance(value, (tuple, list)):
        return (type(value).__name__, *[fingerprint(item, numbers) for item in value])
    if isinstance(value, dict):
        return fingerprint(list(value.items()), numbers)
    if isinstance(value, (np.ndarray, np.generic)):
        return Type.of(value), hashlib.blake2b(value.tobytes()).digest()
    if isinstance(value, np.random.Generator):
        return fingerprint(value.bit_generator.state, numbers)
    if isinstance(value, (*NUMBERS, str, bytes, slice)):
        return repr(value)
    return name_of(value)
