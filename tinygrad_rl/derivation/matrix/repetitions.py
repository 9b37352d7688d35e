"""Writes lines that differ only in their numbers once, as a recursion, and such addends as a Σ."""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from tinygrad_rl import trees
from tinygrad_rl.typesetting.formula import Call, Formula, Over, Position, Sum, Symbol, Words

#: A block may hold this many lines that look alike, such as the two layers of a residual block.
_LONGEST_PERIOD = 6
_MOST_LISTED = 40


class Repetition(NamedTuple):
    """Formulas whose numbers go up or down in even steps."""

    #: Where they stand among all.
    places: Sequence[int]
    #: One formula for them all, and the values that its letter takes.
    formula: Any
    values: range | None = None


def _renumbered(formula: Any, change: Callable[[int], Any]) -> Any:
    """Return a formula with each number in a name or an index changed, from left to right."""

    def in_text(text: Any, apart: bool) -> Any:
        def digits(match: re.Match[str]) -> str:
            label = str(change(int(match[0])))
            return label if not apart or label.isdigit() else f"({label})"

        return re.sub("0|[1-9][0-9]*", digits, text) if isinstance(text, str) else text

    def leaf(x: Any) -> Any:
        if isinstance(x, Position):
            label = change(int(x.value))
            return Position(label) if isinstance(label, int) else _letters(label)
        if not isinstance(x, Symbol):
            return x
        scope, base, above = (
            in_text(x.scope, True),
            in_text(x.base, True),
            in_text(x.superscript, False),
        )
        below = tuple(change(k) if isinstance(k, int) else in_text(k, True) for k in x.subscript)
        call: Any = x.call and change(x.call)
        call = f"({call})" if isinstance(call, str) and len(call) > 1 else call
        return dataclasses.replace(
            x, scope=scope, base=base, superscript=above, subscript=below, call=call
        )

    return trees.map_leaves(leaf, formula, lambda x: isinstance(x, (Symbol, Position)))


def _letters(label: str) -> Formula:
    return Symbol(label) if len(label) == 1 else Words(label)


def _pattern(formula: Any) -> tuple[Hashable, list[int]]:
    """Return a formula with no numbers in its names, and those numbers."""
    numbers: list[int] = []
    return _renumbered(formula, lambda n: numbers.append(n) or 1), numbers  # type: ignore[func-returns-value]


def _even_runs(
    places: Sequence[int], numbers: Sequence[list[int]], least: int
) -> Iterator[list[int]]:
    def steps(k: int) -> list[int]:
        return [b - a for a, b in zip(numbers[places[k]], numbers[places[k + 1]], strict=True)]

    start = 0
    while start < len(places):
        end = start + 1
        while end < len(places) and any(steps(start)) and steps(end - 1) == steps(start):
            end += 1
        # Any two numbers are evenly spaced, so of a pair all must move alike, and by 1.
        if end - start < least or (end - start == 2 and {*steps(start)} - {0} not in ({1}, {-1})):
            end = start + 1
        yield list(places[start:end])
        start = end


def _general(formula: Any, first: list[int], second: list[int], count: int, letter: str) -> Any:
    """Return the formula of a run with a letter in it, and the values of that letter."""
    steps = [b - a for a, b in zip(first, second, strict=True)]
    moving = [(n, step) for n, step in zip(first, steps, strict=True) if step]
    start, stride = moving[0]
    if min(start, start + (count - 1) * stride) == 0 and (start + 1, stride) in moving:
        start += 1
    if any(step % stride for step in steps) or abs(stride) > 1:
        start, stride = (1, 1) if stride > 0 else (count, -1)
    labels: list[Any] = []
    for n, step in zip(first, steps, strict=True):
        slope = step // stride
        offset = n - slope * start
        label = f"{ {1: '', -1: '-'}.get(slope, slope) }{letter}{f'{offset:+}' * bool(offset)}"
        labels.append(label.replace("-", "−") if step else n)
    remaining = iter(labels)
    return _renumbered(formula, lambda _: next(remaining)), range(
        start, start + count * stride, stride
    )


def runs_of(
    formulas: Sequence[Any], letter: str, least: int = 3, kinds: Sequence[Hashable] | None = None
) -> list[Repetition]:
    """Gather formulas into runs of at least so many. Only those of one kind go together."""
    if len(formulas) < least:
        return [Repetition([k], formula) for k, formula in enumerate(formulas)]
    patterns, numbers = zip(*map(_pattern, formulas), strict=True)
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for k, pattern in enumerate(patterns):
        alike[pattern, kinds and kinds[k]].append(k)
    runs = []
    for places in alike.values():
        choices = (
            [run for k in range(period) for run in _even_runs(places[k::period], numbers, least)]
            for period in range(1, min(_LONGEST_PERIOD, len(places)) + 1)
        )
        for run in min(choices, key=len):
            if len(run) == 1:
                runs.append(Repetition(run, formulas[run[0]]))
            else:
                ends = numbers[run[0]], numbers[run[1]]
                runs.append(Repetition(run, *_general(formulas[run[0]], *ends, len(run), letter)))
    return sorted(runs, key=lambda run: run.places[0])


def listed(values: range) -> str:
    """Return 1, 2, 3 or 99, …, 1."""
    return ", ".join(map(str, values if len(values) <= 3 else [values[0], "…", values[-1]]))


def with_sigmas(formula: Any, letter: str) -> Any:
    """Return a formula in which each run of addends is a Σ, and each long run of arguments a …."""

    def fold(x: Any) -> Any:
        if isinstance(x, Sum):
            terms = list(with_sigmas(x.terms, letter))
            parts = [_sigma(run, letter) for run in runs_of(terms, letter)]
            if len(parts) < len(terms):  # last, so that no addend seems to stand under a Σ
                parts.sort(key=lambda part: isinstance(part, Over))
            return Sum(_cut_short(parts))
        if isinstance(x, Call):
            arguments = with_sigmas(x.arguments, letter)
            if len(arguments) > 6:
                arguments = _cut_short(_with_dots(arguments, letter))
            return dataclasses.replace(x, arguments=arguments)
        return x

    return trees.map_leaves(fold, formula, lambda x: isinstance(x, (Sum, Call, Symbol)))


def _cut_short(parts: Sequence[Formula]) -> tuple[Formula, ...]:
    if len(parts) <= _MOST_LISTED:
        return tuple(parts)
    return (*parts[:3], Words(f"… {len(parts) - 4:,} more …"), parts[-1])


def _sigma(run: Repetition, letter: str) -> Any:
    if run.values is None:
        return run.formula
    return Over((f"{letter}={min(run.values)}..{max(run.values)}",), run.formula)


def _with_dots(arguments: Sequence[Formula], letter: str) -> tuple[Formula, ...]:
    runs = [run.places for run in runs_of(arguments, letter, least=5)]
    unbroken = [run for run in runs if run[-1] - run[0] == len(run) - 1]
    skipped = {k for run in unbroken for k in run[2:-1]}
    groups = itertools.groupby(range(len(arguments)), skipped.__contains__)
    return tuple(
        x for gone, ks in groups for x in ([Words("…")] if gone else [arguments[k] for k in ks])
    )
