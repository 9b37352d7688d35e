"""Arguments that are described by the names of their axes: "N D", "N C H+2 W+2", "N < C"."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st

from tinygrad_rl.arguments import whole
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.testing.values import Domain, arrays, finite_bounds

_AXIS = re.compile(r"(?:(\d+)\*?)??([^\W\d]\w*)(?:\+(\d+))?|(\d+)")


class _Axis(NamedTuple):
    """An axis of length times · name + plus."""

    times: int
    name: str
    plus: int

    def length(self, sizes: Mapping[str, int]) -> int:
        return self.times * sizes.get(self.name, 0) + self.plus


class _Spec(NamedTuple):
    """An array of floats, or of integers below a bound."""

    axes: list[_Axis]
    below: _Axis | None


def _parsed(text: str) -> _Spec:
    shape, _, bound = re.sub(r"\s*([+*])\s*", r"\1", text).partition("<")
    words = re.findall(r"[^\s,()]+", shape) + bound.split()
    axes = []
    for word in words:
        if not (match := _AXIS.fullmatch(word)) or len(bound.split()) != ("<" in text):
            raise ArgumentError(
                f'An array is described by its axes, as in "N D", "N 3 H+2", "D 4H" or, for '
                f'integers, "N < C", and got {text!r}. Pass other text by keyword.'
            )
        times, name, plus, fixed = match.groups()
        axes.append(_Axis(int(times or 1), name or "", int(plus or fixed or 0)))
    return _Spec(axes[:-1], axes[-1]) if bound else _Spec(axes, None)


class Signature:
    """The arguments of a function. Text describes an array, and a strategy is drawn from."""

    def __init__(self, args: Sequence[Any], domain: Domain, max_side: int) -> None:
        self._args = [_parsed(x) if isinstance(x, str) else x for x in args]
        self._domain, self._max_side = domain, whole("max_side", max_side)
        specs = [x for x in self._args if isinstance(x, _Spec)]
        names = (axis.name for spec in specs for axis in (*spec.axes, spec.below) if axis)
        self._names = list(dict.fromkeys(filter(None, names)))

    def strategy(self) -> st.SearchStrategy[tuple[Any, ...]]:
        """Draw the arguments of one call."""

        def one(arg: Any, sizes: Mapping[str, int]) -> st.SearchStrategy[Any]:
            if not isinstance(arg, _Spec):
                return arg if isinstance(arg, st.SearchStrategy) else st.just(arg)
            shape = tuple(axis.length(sizes) for axis in arg.axes)
            if arg.below is None:
                return arrays(shape, domain=self._domain)
            return arrays(shape, domain=st.integers(0, arg.below.length(sizes) - 1), dtype=int)

        sides = st.fixed_dictionaries(dict.fromkeys(self._names, st.integers(1, self._max_side)))
        return sides.flatmap(lambda sizes: st.tuples(*[one(x, sizes) for x in self._args]))

    def typical(self, drawn: Sequence[Any], rng: np.random.Generator) -> list[Any]:
        """Return drawn arguments with new arrays, that have no ties and axes of several lengths."""
        sizes = {name: 5 - k % 4 for k, name in enumerate(self._names)}

        def one(arg: Any, old: Any) -> Any:
            if not isinstance(arg, _Spec):
                return old
            shape = [axis.length(sizes) for axis in arg.axes]
            if arg.below is not None:
                return rng.integers(arg.below.length(sizes), size=shape)
            if isinstance(self._domain, st.SearchStrategy):
                return rng.choice(np.ravel(old), shape)
            return rng.uniform(*finite_bounds(self._domain), shape)

        return [one(arg, old) for arg, old in zip(self._args, drawn, strict=True)]
