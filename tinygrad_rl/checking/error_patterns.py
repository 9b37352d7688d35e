"""What a wrong gradient has in common with the right one.

Each pattern is a guess at the mend. It is named only if the mended gradient has the slopes that
finite differences find, so nothing here depends on how the backward pass was written.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tinygrad_rl.checking.evidence import TOLERANCE, Evidence, near
from tinygrad_rl.checking.flat_function import Array, length
from tinygrad_rl.operation import Value
from tinygrad_rl.ops.shapes import Shape


class Pattern(NamedTuple):
    """A kind of fault, and the end of a sentence that begins with "The gradient of x"."""

    kind: str
    text: str


def pattern_of(evidence: Evidence) -> Pattern:
    """Return the first pattern that explains a wrong gradient."""
    if evidence.given.shape != evidence.shape:
        return next(itertools.chain(_swapped(evidence), _misshapen(evidence)))
    searches = (
        *(_truncated, _constant, _swapped, _factor, _transposed, _wrong_axis, _not_linear),
        *(_uncentred, _lost_shares, _masked, _wrong_slope, _offset),
    )
    found = (x for search in searches for x in search(evidence))
    return next(found, Pattern("unexplained", "is wrong."))


def _same(a: Array, b: Array) -> bool:
    return a.shape == b.shape and length(a - b) <= 1e-9 * length(b)


def _truncated(e: Evidence) -> Iterator[Pattern]:
    """Whole numbers have digits enough once dout is huge."""
    if (e.given == e.given.round()).all() and e.is_right(e.claim(1e9 * e.seed) / 1e9):
        yield Pattern(
            "integer",
            "is cut to whole numbers. Is it stored in an array of integers? Make that with "
            "np.zeros(shape), which holds floats.",
        )


def _constant(e: Evidence) -> Iterator[Pattern]:
    if not np.isfinite(e.given).all():
        yield Pattern("not finite", "holds inf or NaN, where the slope is finite.")
    elif not e.given.any():
        yield Pattern("zero", "is all zeros. Is it ever filled in?")
    elif _same(e.claim(e.other_seed), e.given):
        yield Pattern("dout ignored", "ignores dout. By the chain rule, multiply by dout.")


def _swapped(e: Evidence) -> Iterator[Pattern]:
    for label, other in e.gradients.items():
        if label != e.label and isinstance(other, np.ndarray) and e.is_right(other):
            yield Pattern(
                "swapped",
                f"is swapped: it was returned in the place of that of {label}. Return them in the "
                f"order of forward's arguments: {', '.join(e.gradients)}.",
            )


def _counts(e: Evidence) -> Iterator[tuple[int, str]]:
    """Yield the numbers that a sum or a mean may run over, the likeliest first."""
    first = e.passes.variables[0]
    batch = next((s for s in (*e.passes.shapes, np.shape(first.value)) if s), ())
    if len(batch) >= 2:
        yield batch[0], "the batch size"
    shapes = [(x.label, np.shape(x.value)) for x in e.passes.variables]
    for label, shape in [*(("the output", s) for s in e.passes.shapes), *shapes]:
        # Several sets of axes may have one product, so none is named.
        meaning = f"a length, or a product of lengths, in the shape {shape} of {label}"
        for axes in _sets_of_axes(len(shape)):
            yield math.prod(shape[k] for k in axes), meaning


def _sets_of_axes(ndim: int, most: int | None = None) -> Iterator[tuple[int, ...]]:
    for count in range(1, (most or ndim) + 1):
        yield from itertools.combinations(range(ndim), count)


def _axes(axes: tuple[int, ...]) -> str:
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"


def _factor(e: Evidence) -> Iterator[Pattern]:
    if (ratio := e.ratio(e.given)) is None:
        return
    if near(ratio, -1):
        yield Pattern("sign", "has the wrong sign.")
    if np.count_nonzero(np.nan_to_num(e.slopes)) == 1:  # any one number is a multiple of another
        other = e.for_dout(e.other_seed)
        is_round = any(near(r, round(r)) for r in (abs(ratio), 1 / abs(ratio)))
        if not (is_round and near(other.ratio(other.given), ratio)):
            return
    sign = " It also has the wrong sign." if ratio < 0 else ""
    for count, meaning in _counts(e):
        if count > 1 and near(abs(ratio), 1 / count):
            size, mend = "small", "Is there a mean where a sum belongs, or a division too many?"
        elif count > 1 and near(abs(ratio), count):
            size, mend = "large", "Is there a sum where a mean belongs, or a division missing?"
        else:
            continue
        text = f"is too {size} by a constant factor of {count}, which is {meaning}. {mend}{sign}"
        yield Pattern("factor", text)
    yield Pattern("factor", f"is {ratio:.5g} times the right one: it is off by a constant factor.")


def _transposes(gradient: Array) -> Iterator[tuple[Array, str]]:
    if gradient.ndim == 2:
        yield gradient.T, ".T"
    elif 2 < gradient.ndim <= 5:
        for order in itertools.islice(itertools.permutations(range(gradient.ndim)), 1, None):
            yield gradient.transpose(order), f".transpose{order}"


def _transposed(e: Evidence) -> Iterator[Pattern]:
    for mended, how in _transposes(e.given):
        if e.is_right(mended):
            yield Pattern("transpose", f"is transposed: its {how} is right.")
    if e.given.ndim >= 2 and e.is_right(e.given.reshape(e.shape[::-1]).T):
        yield Pattern("transpose", "is its transpose, reshaped. Use .T in place of reshape.")
    for axes in _sets_of_axes(e.given.ndim, most=3):
        if e.is_right(np.flip(e.given, axes)):
            yield Pattern("flipped", f"is flipped along {_axes(axes)}.")
    # A matrix that the forward pass multiplies by is transposed on the way back.
    for label, value in e.passes.variables:
        for axes in _sets_of_axes(np.ndim(value), most=3) if label != e.label else ():
            is_square = len(axes) == 2 and value.shape[axes[0]] == value.shape[axes[1]]
            if is_square and e.is_right_with(value, value.swapaxes(*axes)):
                yield Pattern("transpose", f"lacks a transpose of {label}, or has one too many.")
            if e.is_right_with(value, np.flip(value, axes)):
                yield Pattern("flipped", f"uses {label} flipped along {_axes(axes)}.")


def _sums(gradient: Array, shape: Shape) -> Iterator[tuple[Array, tuple[int, ...]]]:
    for axes in _sets_of_axes(gradient.ndim):
        if (total := gradient.sum(axes)).size == math.prod(shape):
            yield total.reshape(shape), axes


def _misshapen(e: Evidence) -> Iterator[Pattern]:
    given, shapes = e.given, f"has shape {e.given.shape}, and {e.label} has shape {e.shape}"
    for mended, how in _transposes(given):
        if e.is_right(mended) and given.squeeze().ndim > 1:
            yield Pattern("transpose", f"{shapes}. It is transposed: its {how} is right.")
    if given.size == e.value.size and e.is_right(given.reshape(e.shape)):
        yield Pattern("shape", f"{shapes}. Its values are right: reshape it to {e.label}.shape.")
    for mended, axes in _sums(given, e.shape):
        if e.ratio(mended) is not None and given.size > e.value.size:
            yield Pattern(
                "missing sum",
                f"{shapes}. A sum over {_axes(axes)} is missing: {e.label} was used at each "
                "position there, so those gradients add up.",
            )
    yield from (p._replace(text=f"{shapes}. It {p.text}") for p in _wrong_axis(e))
    yield Pattern("shape", f"{shapes}. They must be the same.")


def _wrong_axis(e: Evidence) -> Iterator[Pattern]:
    for dout in map(np.asarray, e.passes.douts(e.seed)):
        right = next((axes for total, axes in _sums(dout, e.shape) if e.is_right(total)), None)
        for total, axes in _sums(dout, e.given.shape):
            if right is not None and _same(e.given, total):
                text = f"sums dout over {_axes(axes)}, and should sum it over {_axes(right)}."
                yield Pattern("wrong axis", text)
    if e.true is not None and e.given.shape == e.shape:
        for axes in _sets_of_axes(e.true.ndim):
            if np.allclose(e.given, e.true.sum(axes, keepdims=True), 10 * TOLERANCE, 0):
                yield Pattern("wrong axis", f"is also summed over its own {_axes(axes)}.")


def _uncentred(e: Evidence) -> Iterator[Pattern]:
    """The gradient through x − mean(x) is g − mean(g)."""
    for axes in _sets_of_axes(e.given.ndim):
        if e.is_right(e.given - e.given.mean(axes, keepdims=True)):
            text = f"leaves out the path through the mean of {e.label} over {_axes(axes)}."
            yield Pattern("missing path", f"{text} Subtract the gradient's own mean there.")


def _lost_shares(e: Evidence) -> Iterator[Pattern]:
    """Look for an element that several outputs use, and that gets the gradient of only some."""
    if e.columns is None:
        return
    _, true, claimed = e.columns
    kept = abs(claimed) > TOLERANCE * abs(true).max(initial=0)
    if kept.all() or not kept.any():
        return
    element = e.comparison.function.locate(e.suspect)[1]
    share = f"has the shares of only some of the outputs that use {element}"
    if length((claimed - true)[kept]) <= 100 * TOLERANCE * length(true):
        if any(np.unique(index).size < index.size for index in e.passes.indices):
            yield Pattern(
                "overwritten",
                f"{share}: a repeated index is overwritten, as by d[i] = g or d[i] += g. "
                "Use np.add.at(d, i, g).",
            )
        if e.passes.shapes != [e.shape] or kept.sum() > 1:
            yield Pattern(
                "missing sum",
                f"{share}. Sum them all: is one overwritten, by = in place of +=, or left out?",
            )
    if e.passes.shapes == [e.shape] and kept.sum() == 1:
        yield Pattern(
            "missing path",
            f"{share}. Does it also reach the others through a mean, a variance or a window? "
            "Add those paths.",
        )


def _not_linear(e: Evidence) -> Iterator[Pattern]:
    if (rest := e.claim(0 * e.seed)).any() and e.is_right(e.given - rest):
        yield Pattern(
            "not linear",
            "is right but for a term that is there even when dout is 0. Does its sum start from "
            "something other than zeros, or has it a penalty that forward lacks?",
        )
    if not _same(e.claim(e.seed + e.other_seed), e.given + e.claim(e.other_seed)):
        yield Pattern(
            "not linear",
            "is not linear in dout, as every gradient is. Does a mask or a slope come from dout "
            "in place of the cache, or does a term lack its factor dout?",
        )


def _wrong_elements(given: Array, true: Array) -> Value:
    return abs(given - true) > 10 * TOLERANCE * np.nan_to_num(abs(true)).max()


def _masked(e: Evidence) -> Iterator[Pattern]:
    """Tell whether every wrong element should be 0, or is 0."""
    if e.true is None or not (wrong := _wrong_elements(e.given, e.true)).any():
        return
    if not e.true[wrong].any():
        text = f"is not 0 where {e.label} has no effect on the output. Is a mask missing?"
        yield Pattern("mask", text)
    elif not e.given[wrong].any():
        yield Pattern("mask", f"is 0 where {e.label} does have an effect. Is a mask or range off?")
    elif not (e.true * e.given)[wrong].any():
        yield Pattern("mask", "goes to the wrong elements. Is a mask or an index inverted?")


def _wrong_slope(e: Evidence) -> Iterator[Pattern]:
    """A wrong slope of a last, elementwise step scales each output's share, and no more."""
    if e.columns is None or e.seed.size == 1:
        return
    outputs, true, claimed = e.columns
    # A saturated output has too small a slope to measure a ratio against.
    sizes = abs(true) * _wrong_elements(claimed, true)
    clearest = [k for k in np.argsort(-sizes)[:3] if sizes[k] > 0.1 * sizes.max()]
    factors = {}
    for output in outputs[clearest].tolist():
        alone = e.for_dout(np.eye(1, e.seed.size, output)[0])
        if (ratio := alone.ratio(alone.given)) is None:
            return
        factors[f"{ratio:.6g}"] = e.passes.dout_name(output)
    if factors:
        seen = ", ".join(f"{ratio} for {name}" for ratio, name in factors.items())
        yield Pattern(
            "slope",
            f"is off by a factor that varies with the output, such as {seen}. Is an elementwise "
            "slope, such as an activation's, missing, wrong or taken at another value?",
        )


def _offset(e: Evidence) -> Iterator[Pattern]:
    if e.true is None or e.seed.size != 1:
        return
    gaps = (e.given - e.true)[_wrong_elements(e.given, e.true)] / e.seed.item()
    if len(gaps) > 1 and all(near(gap, gaps[0]) for gap in gaps):
        yield Pattern(
            "offset",
            f"is off by {gaps[0]:+.5g} at {len(gaps)} of its {e.true.size} elements, and right at "
            "any others. Is a constant term missing, or added at the wrong index?",
        )
