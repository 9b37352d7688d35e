"""What a box says above its result: its formula, and its numbers where that says too little."""

import re
from typing import Any

import numpy as np

from tinygrad_rl.core import Tensor
from tinygrad_rl.derivation.notation import Notation
from tinygrad_rl.drawing.grids import grid_of
from tinygrad_rl.drawing.picture import Row
from tinygrad_rl.drawing.views.node_groups import NodeGroup
from tinygrad_rl.drawing.views.tensor_steps import StepGraph
from tinygrad_rl.nn import Conv1d, Conv2d
from tinygrad_rl.typesetting.formula import Formula, Number, Sum, chained
from tinygrad_rl.typesetting.labels import LabelStyle, counted
from tinygrad_rl.typesetting.symbols import symbol_of

_MOST_TERMS = 4
#: In characters: a row of a formula, a row of one with indices, and the most that is shown.
_WIDTH, _INDEXED_WIDTH, _LONGEST = 28, 48, 110


def heading_of(
    steps: StepGraph, group: NodeGroup, write: LabelStyle, view: str
) -> tuple[list[Row], Formula | None]:
    """Return the first rows of a box, and the formula in them if there is one."""
    first, last = (group.nodes[k] for k in (0, -1))
    if group.reason == "leaves":
        names = f"{write(steps.symbol(first))} … {write(steps.symbol(last))}"
        count = Row("name", "", f"{len(group.nodes):,} leaves", bold=True)
        return [count, Row("note", "", names)], None
    if group.is_fold:
        return [Row("name", "", _fold_title(steps, group)), Row("note", "", group.contents())], None
    if not last.op and not hasattr(last, "backup"):
        return [], None
    formula = steps.formula(last) if len(steps.results(group)) == 1 else None
    name, symbol = group.call.name if group.call else "", write(steps.symbol(last))
    if formula is None or len(text := write(formula)) > _LONGEST:
        contents = [Row("note", "", group.contents(), longest=_WIDTH)] * bool(name)
        return [Row("name", "", name or group.contents()), *contents], None
    row = Row("name", "", text, longest=_WIDTH)
    is_named = name not in text and (name, view) != ("Linear", "matrix")
    if place := re.fullmatch(r"at (\[.*?\]): (.*)", text):
        row.text, row.longest = f"{symbol}{place[1]} = {place[2]}", _INDEXED_WIDTH
    elif view == "matrix" and not is_named:
        row.text = f"{symbol} = {text}"
    return [Row("name", "", name)] * is_named + [row], formula


def _fold_title(steps: StepGraph, group: NodeGroup) -> str:
    if group.reason == "layer":
        last = steps.graph.quantities[group.nodes[-1]]
        assert last.scope is not None
        return f"{last.symbol.scope or last.scope.name or last.scope.kind}, layer {last.layer}"
    if group.call:
        scope = getattr(group.call.function, "_scope", None)
        return f"{scope.name}: {group.call.name}" if scope and scope.name else group.call.name
    if group.reason == "repetition":
        return f"repeated {group.repeats:,} times"
    return counted(sum(node.op is not None for node in group.nodes), "operation")


def workings_of(steps: StepGraph, group: NodeGroup, write: LabelStyle, answers: bool) -> list[Row]:
    """Return the rows that stand between a step's formula and its result."""
    node = group.nodes[-1]
    if group.call and isinstance(group.call.function, (Conv1d, Conv2d)):
        return _kernel_on_image(steps, group, write) if answers else []
    if not hasattr(node, "backup"):
        return []
    rows = []
    for k in range(min(node.size, _MOST_TERMS)):
        result = f" = {write.number(node.data.flat[k])}" * answers
        text = target_sum(node, k, write, steps.graph.notation) + result
        rows.append(Row("value", "", text, given=node.op is None and not answers))
    if node.size > len(rows):
        ended = np.count_nonzero(np.broadcast_to(node.backup.terminated, node.shape))
        rows.append(Row("note", "", f"first {len(rows)} of {node.size:,}; {ended:,} terminated"))
    return [*_next_value(steps, group, write), *rows]


def _next_value(steps: StepGraph, group: NodeGroup, write: LabelStyle) -> list[Row]:
    """Say what the Q′ in a target's formula is, where that has no box of its own."""
    name = group.nodes[-1].backup.name
    for node in group.nodes:
        if node.name == name and (formula := steps.formulas.value(node)):
            text = write(formula)
            return [Row("note", "", f"{name} = {text}", longest=_INDEXED_WIDTH)] * (text != name)
    return []


def target_sum(node: Tensor, transition: int, write: LabelStyle, notation: Notation) -> str:
    """Return r + γ · max Q′ in numbers, for one element of a TD target."""
    parts = (np.broadcast_to(x, node.shape).flat[transition] for x in node.backup[:4])
    reward, discount, future, ended = (Number(float(part)) for part in parts)
    if ended.value:
        return f"terminated, so {write(symbol_of(notation.reward))}"
    return write(Sum((reward, chained(discount, future))))


def _kernel_on_image(steps: StepGraph, group: NodeGroup, write: LabelStyle) -> list[Row]:
    """Lay the first kernel on the first image, where it gives its largest output."""
    assert group.call is not None
    layer, result = group.call.function, group.nodes[-1]
    given = next(iter([*group.call.args, *group.call.kwargs.values()]))
    if given is None or not result.size or layer.weight not in steps.group_of:
        return []
    kernels, axes = steps.value(layer.weight), len(layer.kernel_size)
    images = np.asarray(steps.value(given) if isinstance(given, Tensor) else given, float)
    image, kernel, output = (x[(0,) * (x.ndim - axes)] for x in (images, kernels, result.data))
    image = np.pad(image, layer._margins)
    place = np.unravel_index(np.abs(output).argmax(), output.shape)
    sides = zip(place, layer.stride, layer.dilation, kernel.shape, strict=True)
    window = np.ix_(*(k * stride + gap * np.arange(n) for k, stride, gap, n in sides))
    covered = np.zeros(image.shape, bool)
    covered[window] = True
    short = LabelStyle(min(write.digits, 2))
    grid = grid_of(image[None], short.number, covered)
    pairs = [
        tuple(map(Number, pair))
        for pair in zip(image[window].flat, kernel.ravel().tolist(), strict=True)
    ]
    if grid.texts is not None:
        grid.texts.flat[np.flatnonzero(covered)] = [
            short(chained(*x)).replace(" ", "") for x in pairs
        ]
    rows = [Row("value", "image · kernel", "", grid=grid)]
    if kernels.shape[1] > 1:
        return [*rows, Row("note", "", f"channel 1 of the {kernels.shape[1]} that add up")]
    terms: list[Any] = [Number(x.value * w.value) for x, w in pairs]
    bias = [] if layer.bias is None else [Number(float(steps.value(layer.bias)[0]))]
    total = (
        write(Sum((*terms, *bias))) if len(terms) <= _MOST_TERMS else "Σ" + " + bias" * len(bias)
    )
    element = steps.graph.quantities[result][(0,) * (result.ndim - axes) + place]
    return [
        *rows,
        Row("note", "", f"{write(element.symbol)} = {total} = {write.number(element.value)}"),
    ]
