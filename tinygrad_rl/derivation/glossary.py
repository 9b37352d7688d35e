"""Saying what the names that we made up stand for, so that every printed symbol is defined."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tinygrad_rl.derivation.elements import ElementGraph
from tinygrad_rl.derivation.factors import DIRECT, definition
from tinygrad_rl.derivation.forward import call_of, whole_formula
from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.typesetting.document import Block, Equation, Equations, Prose, Table
from tinygrad_rl.typesetting.formula import Formula, Number, Symbol, Words, symbols_in
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.text import height_of


def glossary(
    graph: ElementGraph,
    blocks: Sequence[Block],
    room: int,
    first: Sequence[Element | Quantity] = (),
) -> list[Block]:
    """Define the made-up symbols of some blocks, and those of their definitions, in so many lines.

    Those that come ``first`` are defined even if their names are the user's.
    """
    made_up = {x.symbol: x for x in graph.quantities.values() if x.invented and x.symbol.subscript}
    printed, defined = _symbols_of(blocks) if made_up else ([], set())
    known = defined | {item.symbol for item in first}
    waiting = [*first, *_meant(made_up, [x for x in printed if x not in known])]
    lines: dict[Element | Quantity, Equation] = {}
    while waiting and len(lines) < room - 1:
        if (item := waiting.pop(0)) not in lines and item.symbol not in defined:
            lines[item] = line = _line(graph, item)
            waiting += _meant(made_up, [x for x in symbols_in(line.right) if x not in known])
    left_out = [x for x in waiting if x not in lines]
    steps = (x for b in blocks if isinstance(b, Equations) for line in b.lines for x in line.right)
    is_marked = any(f"{DIRECT}(" in TEXT(step) for step in steps if step)
    direct = [Prose([f"{DIRECT}(…) is the term that passes no other named tensor."])]
    while True:
        ordered = sorted(lines, key=lambda item: _quantity(item).node.order)
        result: list[Block] = [Prose(["where"]), Equations([lines[x] for x in ordered])]
        result = [*(result if lines else []), *_in_general(left_out)]
        result += direct * is_marked
        if not lines or height_of(result) <= room:
            return result
        left_out.append(lines.popitem()[0])


def _quantity(item: Element | Quantity) -> Quantity:
    return item.quantity if isinstance(item, Element) else item


def _symbols_of(blocks: Sequence[Block]) -> tuple[list[Symbol], set[Formula]]:
    """Return the symbols that some blocks print, and those that they define."""
    printed: list[Symbol] = []
    defined: set[Formula] = set()
    for block in blocks:
        if isinstance(block, Equations):
            for left, right, note, _ in block.lines:
                printed += symbols_in([left, right, note])
                defined.update(symbols_in(note[1:2]) if note and note[0] == "where " else ())
                defined.update([left] if left else ())
        else:
            printed += symbols_in(block.rows if isinstance(block, Table) else block.phrase)
    return printed, defined


def _meant(
    made_up: dict[Symbol, Quantity], symbols: Sequence[Symbol]
) -> Iterator[Element | Quantity]:
    """Yield what each made-up symbol stands for: one element, or with letters a whole tensor."""
    for symbol in dict.fromkeys(symbols):
        if quantity := made_up.get(replace(symbol, arguments=())):
            yield quantity.at(0) if quantity.value.size == 1 else quantity


def _line(graph: ElementGraph, item: Element | Quantity) -> Equation:
    quantity = _quantity(item)
    if isinstance(item, Quantity):
        what = Words(f"a tensor of shape {item.shape} that has no name")
        return Equation(item.symbol, [whole_formula(graph, item) if item.node.op else what])
    if quantity.node.op is None:
        return Equation(item.symbol, [Number(item.value)], ["which has no name"])
    formula = definition(graph, item)
    return Equation(item.symbol, [call_of(graph, item, formula), formula, Number(item.value)])


def _in_general(left_out: Sequence[Element | Quantity]) -> list[Block]:
    kinds = {
        x.symbol.base: x.node.op is None
        for x in map(_quantity, left_out)
        if x.invented and x.symbol.subscript
    }
    phrase: list[str | Formula] = []
    for base, is_leaf in sorted(kinds.items()):
        what = "input with no name" if is_leaf else "step with no name in the forward pass"
        phrase += [Symbol(base, ("k",)), f" is the k-th {what}. "]
    return [Prose(phrase)] if phrase else []
