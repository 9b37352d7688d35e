"""Running an elementwise rule quickly on real arrays. The results are the rule's own, bit for bit.

Each NumPy call costs about as much as a thousand elements do, so small Parameters are joined into
one array. Large ones are cut into blocks, so that the rule's temporaries stay in the cache.
"""

from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, TypeVar

import numpy as np

from tinygrad_rl.core import Parameter, Setting
from tinygrad_rl.operation import Value

Values = Sequence[Value]
Rule = TypeVar("Rule", bound=Callable[..., Values])

#: A Parameter up to this size is joined with others.
SMALL = 8192
#: The most elements that the rule sees at once.
BLOCK = 32768


def elementwise(rule: Rule) -> Rule:
    """Declare that a rule treats each element by itself. A rule that overrides it says so anew."""
    rule.elementwise = True  # type: ignore[attr-defined]
    return rule


def in_blocks(rule: Callable[..., Values], *arguments: Value) -> Values:
    """Return ``rule(w, g, *memory)``, computed a block at a time."""
    w = arguments[0]
    flat = [a.reshape(-1) if type(a) is np.ndarray else a for a in arguments]
    results = [np.empty(w.size, w.dtype) for a in flat[1:] if type(a) is np.ndarray]
    for start in range(0, w.size, BLOCK):
        block = slice(start, start + BLOCK)
        parts = rule(*[a[block] if type(a) is np.ndarray else a for a in flat])
        for result, part in zip(results, parts, strict=True):
            result[block] = part
    return [result.reshape(w.shape) for result in results]


class Bundle:
    """Small Parameters of one dtype and one step count, which a rule sees as one array."""

    def __init__(self, params: list[Parameter], state: Mapping[Parameter, list[Parameter]]) -> None:
        self.params = params
        self.rows = [params, *zip(*[state[p] for p in params], strict=True)]
        self.places, end = [], 0
        for p in params:
            self.places.append((slice(end, end + p.size), p.shape if p.ndim > 1 else None))
            end += p.size
        # The last results, and the views of them that the Parameters were given.
        self.joined: Values = ()
        self.views: list[Values] = []

    def run(self, rule: Callable[..., Values], *count: float) -> Any:
        """Return each Parameter with its new weights and memory."""
        held = [slot._data for row in self.rows for slot in row]
        if not (self.joined and all(map(is_, held, self.views))):  # something else has set one
            self.joined = [np.concatenate([s._data for s in row], axis=None) for row in self.rows]
        w, *memory = self.joined
        g = np.concatenate([p._grad for p in self.params], axis=None)
        self.joined = rule(w, g, *memory, *count)
        self.views = views = [
            array[part] if shape is None else array[part].reshape(shape)
            for array in self.joined
            for part, shape in self.places
        ]
        return [(p, views[k :: len(self.params)]) for k, p in enumerate(self.params)]


class Plan:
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
                groups.setdefault((kind, totals[kind] // BLOCK), []).append(p)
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
        """Tell whether the plan still holds."""
        if len(learning) != len(self.learning) or not all(map(is_, learning, self.learning)):
            return False
        return not [True for first, other in self.in_step if first.value != other.value]
