"""The tape of a running trace: its nodes so far, and the scan whose body they now go to."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Protocol

from tinygrad_rl.compiler.tracing import method_calls
from tinygrad_rl.compiler.tracing.program import Node, Scan, Type
from tinygrad_rl.core.threads import mode_variable
from tinygrad_rl.errors import LimitError, TraceError
from tinygrad_rl.operation import Primitive

MOST_OPERATIONS = 100_000
#: The trace remembers these nodes elsewhere too, so they outlast an attempt that is dropped.
_REMEMBERED = (
    None,
    method_calls.carried,
    method_calls.row_of,
    method_calls.stacked,
    method_calls.restart,
)


class UnlikeStepsError(BaseException):
    """One run of a scan's body cannot stand for all. It passes the body's own handlers."""


class TapeHook(Protocol):
    """What a trace asks of the guards, which know the objects that the step has met."""

    def __enter__(self) -> Any: ...
    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None: ...
    def repeating(self, roots: Iterable[Any]) -> contextlib.AbstractContextManager[None]: ...
    def bodies_since(self, value: Any) -> int | None: ...


@dataclass
class Tape:
    """The nodes of one trace, in order."""

    nodes: list[Node] = field(default_factory=list)
    #: The primitives whose ``forward`` is being traced through.
    opened: set[Primitive] = field(default_factory=set)
    #: What was refused so far. Whether or not the step has caught it, the program is then wrong.
    refusals: list[TraceError] = field(default_factory=list)
    #: The code that called the step. Frames beyond it are no part of the step.
    caller: CodeType | None = None
    watch: TapeHook | None = None
    #: The innermost scan that is being traced.
    scan: Scan | None = None
    #: A scan's body runs once, so after one the samples have the right types but other values.
    has_true_samples: bool = True
    #: The generators that the step has made, and whose draws are now part of the program.
    generators: set[Any] = field(default_factory=set)

    def add(self, node: Node) -> Node:
        """Add a node, unless the program has grown past what can be compiled in good time."""
        if len(self.nodes) >= MOST_OPERATIONS:
            raise LimitError(
                f"jit compiles up to {MOST_OPERATIONS:,} operations, and the step has more. Python "
                "loops are unrolled: work on whole arrays, or loop with tg.scan."
            )
        self.nodes.append(node)
        return node

    def note(self, scan: Scan | None, like: Type, function: Callable[..., Any], *args: Any) -> Node:
        """Add a call to the body of any scan, with no sample."""
        return self.add(Node(like, function, args, scan=scan))

    @contextlib.contextmanager
    def inside(self, scan: Scan | None) -> Iterator[None]:
        """Record into the body of a scan."""
        outer, self.scan = self.scan, scan
        try:
            yield
        finally:
            self.scan = outer

    def drop_since(self, start: int) -> None:
        """Take back the calls from a position on, with all of each scan that began after it."""
        scans = self.scan.chain if self.scan else ()
        later, self.nodes[start:] = self.nodes[start:], []
        begun = {x.scan for x in later if x.scan and x.scan.since >= start and x.scan not in scans}
        dropped: set[Node] = set()
        for node in later:
            is_needed = node.function in _REMEMBERED and node.scan not in begun
            if is_needed and dropped.isdisjoint(node.sources()):
                self.nodes.append(node)
            else:
                dropped.add(node)

    def stacked(self, scan: Scan, node: Node) -> Node:
        """Return the values that a node has had at all the steps of a finished scan."""
        if node not in scan.stacks:
            like = Type((scan.length, *node.type.shape), node.type.dtype)
            row = self.visible(node, scan)
            scan.stacks[node] = self.note(scan.parent, like, method_calls.stacked, scan.end, row)
        return scan.stacks[node]

    def visible(self, node: Node, scan: Scan | None) -> Node | None:
        """Return a node as the body of a scan can use it, or None if it is gone by then.

        A backward scan reads what the forward one computed at the same step, from a stack.
        """
        chain = scan.chain if scan else ()
        if node.scan is None or node.scan in chain:
            return node
        for reader in chain:
            if node.scan in reader.twins:
                if node not in reader.residuals:
                    rows = self.visible(self.stacked(node.scan, node), reader.parent)
                    reader.residuals[node] = self.note(reader, node.type, method_calls.row_of, rows)
                return reader.residuals[node]
        return None


TAPE: ContextVar[Tape | None] = mode_variable("tape", None)
