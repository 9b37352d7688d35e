"""The user's level: which calls are one step, and which are open, in derivations and pictures."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tinygrad_rl.core import Tensor
from tinygrad_rl.core.notes.calls import NamedCall, calls_of
from tinygrad_rl.errors import ArgumentError, UnknownNameError
from tinygrad_rl.nn import MLP, Module, Sequential
from tinygrad_rl.ops.elementwise import add
from tinygrad_rl.ops.matmul import matmul

#: What ``opened=`` takes: the names of the calls to show from the inside, or True for all.
ToOpen: TypeAlias = bool | str | Collection[str]

#: The formula of each of these says all that its name would.
_PLAIN = ("Linear", "MLP", "Sequential", "mean", "dot")
_MOST_LISTED = 12


class Opened:
    """The names of what the reader wants opened. "Conv2d" also stands for "Conv2d#2"."""

    def __init__(self, given: Any) -> None:
        self.every_call = given is True
        names = () if isinstance(given, bool) else [given] if isinstance(given, str) else given
        if not isinstance(names, Collection) or not all(isinstance(x, str) for x in names):
            raise ArgumentError(
                f'opened takes names, as in opened=["Conv2d"], or True, and got {given!r:.60}.'
            )
        self.names: tuple[str, ...] = tuple(names)

    def __contains__(self, name: str) -> bool:
        return name in self.names or name.partition("#")[0] in self.names

    def require_among(self, known: Iterable[str]) -> None:
        """Refuse a name that opens nothing."""
        known = list(dict.fromkeys(known))
        kinds = {name.partition("#")[0] for name in known}
        for name in self.names:
            if name not in known and name not in kinds:
                choices = ", ".join(map(repr, known[:_MOST_LISTED])) or "nothing"
                raise UnknownNameError(f"Nothing called {name!r} opens. What does is: {choices}.")


@dataclass(eq=False, slots=True)
class CallSpan:
    """A call, with the range of a graph's operations that it ran."""

    call: NamedCall
    start: int
    end: int = 0
    results: list[Tensor] = field(default_factory=list)
    #: "Conv2d", or "Conv2d#2" where a graph has several.
    name: str = ""


class Level:
    """The calls of a graph. Each is one step, unless it has a reason to be open.

    The reasons: the reader ``opened`` it, it only strings layers together, it hides a tensor to
    ``keep``, or it ``is_clearer_open`` in this medium, going by the call and its operations.
    """

    def __init__(
        self,
        nodes: Sequence[Tensor],
        keep: Collection[Tensor],
        opened: Opened,
        is_clearer_open: Callable[[NamedCall, Sequence[Tensor]], bool],
    ) -> None:
        self.operations = steps = [node for node in nodes if node.op]
        #: Every call, each before those that it made, and the outermost closed ones.
        self.spans = _spans_of(steps)
        self.closed_spans: list[CallSpan] = []
        #: The results of those, their other operations, and the operations of ``opened`` calls.
        self.closed: dict[Tensor, NamedCall] = {}
        self.hidden: set[Tensor] = set()
        self.opened: set[Tensor] = set()
        asked = [span for span in self.spans if opened.every_call or span.name in opened]
        self._asked = {span.call.since for span in asked}
        kept = [0, *itertools.accumulate(node in keep for node in steps)]
        for span in self.spans:
            if self.closed_spans and span.start < self.closed_spans[-1].end:
                continue
            inside = steps[span.start : span.end]
            hides = kept[span.end] - kept[span.start] > sum(x in keep for x in span.results)
            if span.call.since in self._asked:
                self.opened.update(inside)
            elif not (hides or self.is_opened(span.call) or is_clearer_open(span.call, inside)):
                self.closed_spans.append(span)
                self.closed |= dict.fromkeys(span.results, span.call)
                self.hidden.update(x for x in inside if x not in self.closed)

    def is_opened(self, call: NamedCall) -> bool:
        """Tell whether a call is shown from the inside, whatever it holds."""
        return call.since in self._asked or isinstance(call.function, (MLP, Sequential))

    def step_names(self) -> dict[Tensor, str]:
        """Return the name of the step that ends at each node, if one does.

        A step with named tensors inside has lines for those too. Its name marks its last line.
        """
        names: dict[Tensor, str] = {}
        for call, node in ((span.call, x) for span in self.spans for x in span.results):
            is_a_step = node in self.closed or node in self.opened or not is_ours(call)
            is_a_step |= isinstance(call.function, Module) and node.order > call.since + 8
            if is_a_step and call.name not in _PLAIN and node not in self.hidden:
                names.setdefault(node, call.name)
        return names


def level_of(nodes: Sequence[Tensor], keep: Collection[Tensor], to_open: ToOpen) -> Level:
    """Return the level of a derivation, in which every tensor with a name has a line."""
    opened = Opened(to_open)
    level = Level(nodes, {*keep, *(x for x in nodes if x.name)}, opened, _speaks_for_itself)
    opened.require_among(span.name for span in level.spans)
    return level


def package_of(call: NamedCall) -> str:
    """Return the package that a call's function or module is from."""
    return str(getattr(call.function, "__module__", None) or "numpy").partition(".")[0]


def is_ours(call: NamedCall) -> bool:
    """Tell whether a call is of NumPy or of this package, and not of the user's own code."""
    return package_of(call) in ("numpy", "tinygrad_rl")


def _spans_of(operations: Sequence[Tensor]) -> list[CallSpan]:
    orders = [node.order for node in operations]
    spans: dict[int, CallSpan] = {}
    for end, node in enumerate(operations, 1):
        for call in calls_of(node):
            span = spans.setdefault(call.since, CallSpan(call, bisect.bisect(orders, call.since)))
            span.end = end
            span.results += [node] * (not span.results or span.results[-1] is not node)
    found = [spans[since] for since in sorted(spans)]
    counts, seen = Counter(span.call.name for span in found), Counter[str]()
    for span in found:
        name = span.call.name
        seen[name] += 1
        span.name = f"{name}#{seen[name]}" if counts[name] > 1 else name
    return found


def _speaks_for_itself(call: NamedCall, steps: Sequence[Tensor]) -> bool:
    """One operation, a rearrangement and a neuron's sum are clearer written out than by name."""
    ops = [step.op for step in steps if step.op]
    return len(ops) == 1 or ops == [matmul, add] or all(op.kind == "move" for op in ops)
