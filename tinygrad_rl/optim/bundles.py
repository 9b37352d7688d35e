"""Running an elementwise rule once over many small Parameters, or in blocks over a huge one.

A NumPy call costs about as much as a thousand elements do, so this is several times quicker. The
results are the same, bit for bit. It is for real arrays only: ``jit`` fuses the rule itself.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, is_, itemgetter
from typing import TypeAlias, TypeVar

import numpy as np

from tinygrad_rl.core import Parameter, Setting
from tinygrad_rl.operation import Value

#: Weights or memory, each with the value that it is about to get.
Changes: TypeAlias = Iterable[tuple[Parameter, Value]]
Rule: TypeAlias = Callable[..., Sequence[Value]]
Method = TypeVar("Method", bound=Rule)

#: Up to this size, joining a Parameter to others costs less than the calls that it saves.
SMALL = 8192
#: A bundle holds about this many elements at most, so that it stays in the cache.
BUNDLE = 16384
#: Above this size a rule's temporaries leave even the last cache, so it goes a block at a time.
HUGE, BLOCK = 2**21, 2**16

_ARRAY = attrgetter("_array")


def elementwise(rule: Method) -> Method:
    """Declare that a rule treats each element by itself. A rule that overrides it says so anew."""
    rule.elementwise = True  # type: ignore[attr-defined]
    return rule


def in_dtype(value: Value, parameter: Parameter) -> Value:
    """Return a rule's result in a Parameter's dtype, which no step may change."""
    dtype = parameter._array.dtype
    return value if value.dtype is dtype else value.astype(dtype, copy=False)


def in_blocks(rule: Rule, w: Value, *others: Value) -> Sequence[Value]:
    """Return what a rule gives. If the arrays are huge, it is given a few rows at a time."""
    if w.size <= HUGE:
        return rule(w, *others)
    results: list[Value] = []
    rows = max(BLOCK * len(w) // w.size, 1)
    for start in range(0, len(w), rows):
        block = slice(start, start + rows)
        parts = rule(w[block], *[x[block] if np.ndim(x) else x for x in others])
        results = results or [np.empty_like(w) for _ in parts]
        for result, part in zip(results, parts, strict=True):
            result[block] = part
    return results


class Bundle:
    """Small Parameters of one dtype and one step count, which a rule sees as one array."""

    def __init__(self, params: list[Parameter], state: Mapping[Parameter, list[Parameter]]) -> None:
        self.params = params
        self.rows = [params, *zip(*[state[p] for p in params], strict=True)]
        self.slots = [slot for row in self.rows for slot in row]
        ends = itertools.accumulate((p.size for p in params), initial=0)
        self.cut = itemgetter(*itertools.starmap(slice, itertools.pairwise(ends)))
        self.matrices = [(k, slot.shape) for k, slot in enumerate(self.slots) if slot.ndim > 1]
        # The last results, and the views of them that the slots were given.
        self.joined: Sequence[Value] = ()
        self.views: list[Value] = []

    def run(self, rule: Rule, *count: float) -> Changes:
        """Return the new weights and memory. No Parameter changes."""
        joined = self.joined
        if not (joined and all(map(is_, map(_ARRAY, self.slots), self.views))):
            joined = [np.concatenate([slot._array for slot in row], None) for row in self.rows]
        gradient = np.concatenate([p._grad for p in self.params], None)
        joined = [
            in_dtype(v, self.params[0]) for v in rule(joined[0], gradient, *joined[1:], *count)
        ]
        views = []
        for array in joined:
            views += self.cut(array)
        for k, shape in self.matrices:
            views[k] = views[k].reshape(shape)
        self.joined, self.views = joined, views
        return zip(self.slots, views, strict=True)


class Bundling:
    """Which of the Parameters that have a gradient go into bundles, and which go alone."""

    def __init__(
        self,
        learning: list[Parameter],
        state: Mapping[Parameter, list[Parameter]],
        steps: Mapping[Parameter, Setting],
    ) -> None:
        self.learning, self.alone = learning, []
        groups: dict[object, list[Parameter]] = {}
        totals: dict[object, int] = {}
        for p in learning:
            if p.ndim and p.size <= SMALL:
                kind = (p.dtype, steps[p].value if steps else None)
                totals[kind] = totals.get(kind, 0) + p.size
                groups.setdefault((kind, totals[kind] // BUNDLE), []).append(p)
            else:
                self.alone.append(p)
        self.alone += [group[0] for group in groups.values() if len(group) == 1]
        self.bundles = [Bundle(group, state) for group in groups.values() if len(group) > 1]
        self.in_step = [
            (steps[bundle.params[0]], steps[p])
            for bundle in (self.bundles if steps else ())
            for p in bundle.params[1:]
        ]

    def fits(self, learning: list[Parameter]) -> bool:
        """Tell whether it still holds."""
        for first, other in self.in_step:
            if first.value != other.value:
                return False
        return len(learning) == len(self.learning) and all(map(is_, learning, self.learning))
