"""The quantities that a chain rule names: which tensors they are, and what each is called."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.graph import sources_of
from tinygrad_rl.core.notes.names import RESIDUAL_TARGET, TD_TARGET, LayerName, Scope
from tinygrad_rl.derivation.levels import Level
from tinygrad_rl.derivation.notation import Notation
from tinygrad_rl.typesetting.formula import Label, Symbol
from tinygrad_rl.typesetting.style import TEXT
from tinygrad_rl.typesetting.symbols import symbol_of

_OF_ERRORS = ("square", "power", "absolute", "huber")


@dataclass(eq=False, slots=True)
class Quantity:
    """A tensor that has a symbol in formulas, with the value that the forward pass saw."""

    node: Tensor
    value: Any
    #: The symbol of the whole tensor. An element's symbol adds its position.
    symbol: Symbol
    #: For a tensor that a layer named: "w", "b", "z" or "y", the layer's number and its network.
    role: str | None = None
    layer: int | None = None
    scope: Scope | None = None
    #: Whether the first axis counts the members of a batch.
    batched: bool = False
    #: The axes whose position is written, in the order of writing. Others have length 1.
    written: tuple[int, ...] = ()
    #: Whether positions go in brackets, as in w_IH(1,2).
    bracketed: bool = False
    #: Whether we made the name up, because the tensor has none.
    invented: bool = False

    @property
    def name(self) -> str:
        """The name of the whole tensor, qualified as far as is needed: ``critic.w_1``."""
        return TEXT(self.symbol)

    @property
    def is_computed(self) -> bool:
        """Whether the forward pass has a line for it: all but the weights do."""
        return not isinstance(self.node, Parameter)

    @property
    def transposed(self) -> bool:
        """Whether the notation writes this matrix the other way round: to, then from."""
        return self.written == (1, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape  # type: ignore[no-any-return]

    def __getitem__(self, index: int | tuple[int, ...]) -> Element:
        """Return the element at a NumPy index, counted from 0."""
        return Element(self, tuple(map(int, index if isinstance(index, tuple) else (index,))))

    def at(self, flat: int) -> Element:
        """Return the element at a position of the flattened tensor."""
        if not (shape := self.value.shape):
            return Element(self, ())
        return self[np.unravel_index(flat, shape)]  # type: ignore[index]

    def labelled(self, labels: Sequence[Label], value: float | None = None) -> Symbol:
        """Return the symbol with a position, counted from 1, or a letter on each axis."""
        whole, shown = self.symbol, tuple(labels[axis] for axis in self.written)
        example = labels[0] if self.batched and self.shape[0] > 1 else None
        below, after = ((), shown) if self.bracketed else (shown, ())
        below, after = whole.subscript + below, whole.arguments + after
        return replace(whole, subscript=below, arguments=after, example=example, value=value)

    def __repr__(self) -> str:
        return f"<quantity {self.name} of shape {self.shape}>"


@dataclass(frozen=True, slots=True)
class Element:
    """One number of a quantity. Its index counts from 0, as in NumPy, and its symbol from 1."""

    quantity: Quantity
    index: tuple[int, ...]

    @property
    def flat(self) -> int:
        return int(np.ravel_multi_index(self.index, self.quantity.shape)) if self.index else 0

    @property
    def value(self) -> float:
        return float(self.quantity.value[self.index])

    @property
    def symbol(self) -> Symbol:
        return self.quantity.labelled([k + 1 for k in self.index], self.value)

    @property
    def name(self) -> str:
        return TEXT(self.symbol)

    def __repr__(self) -> str:
        return f"<element {self.name}>"


def quantities_of(
    nodes: Sequence[Tensor],
    keep: Collection[Tensor],
    notation: Notation,
    root_name: str,
    *,
    root: Tensor,
    behind: Collection[Tensor] = (),
    only_kept: bool = False,
    level: Level | None = None,
    letters: Mapping[Tensor, Symbol] | None = None,
) -> dict[Tensor, Quantity]:
    """Return the quantities among a graph's nodes, oldest first."""
    seen = values_seen(nodes)

    every = not only_kept and not isinstance(root.name, LayerName)
    every = every and not any(x.op and x.name and x.requires_grad for x in nodes if x is not root)
    taken = {symbol_of(name).base for name in {node.name for node in nodes} if name}
    targets, letters = _targets(nodes, behind), letters or {}
    taken |= {symbol.base for node, symbol in letters.items() if node not in targets}
    closed, hidden, opened = (level.closed, level.hidden, level.opened) if level else ((), (), ())
    renamed = {"r": notation.reward, "γ": notation.discount}  # as the targets of rl name them

    def free(*choices: str) -> str:
        return next(free_letters(choices, taken))

    step_letter, leaf_letter = free("v", "s", "t"), free("u", "p", "q")
    steps, leaves = itertools.count(1), itertools.count(1)

    quantities = {}
    for node in nodes:
        if node in targets:
            symbol = symbol_of(free(notation.target, "target", "U"))
        elif node.name:
            name = renamed.get(node.name, node.name) if node in behind else node.name
            symbol = symbol_of(notation.names.get(name, name))
        elif node in letters:
            symbol = letters[node]
        elif node is root:
            symbol = Symbol(free(root_name, "f", "out"))
        elif (
            node in keep
            or (node.requires_grad and node.op is None)
            or (
                node.requires_grad
                and node not in behind
                and node not in hidden
                and not only_kept
                and (every or node in closed or node in opened)
            )
            or (node.stopped and node.op and node not in behind and node not in hidden)
        ):
            letter, count = (step_letter, steps) if node.op else (leaf_letter, leaves)
            symbol = Symbol(letter, (next(count),))
            if node in keep and node.op is None and len(keep) == 1:
                symbol = Symbol(free("w" if isinstance(node, Parameter) else "x", "θ"))
        else:
            continue
        quantities[node] = _quantity(node, seen.get(node, node.data), symbol)
    _rename_layers(list(quantities.values()), notation)
    named = [x for x in quantities.values() if not (x.invented and x.symbol.subscript)]
    live = [x for x in named if x.node not in behind]
    _set_apart([x for x in named if x.node in behind], live)
    _qualify(live)
    return quantities


def _targets(nodes: Sequence[Tensor], behind: Collection[Tensor]) -> set[Tensor]:
    """Return the TD targets with no name: ours, and a stop whose error a loss squares."""
    found = {node for node in nodes if node.name == RESIDUAL_TARGET}
    stops = {node for node in nodes if node.stopped and not node.name and node not in behind}
    errors: set[Tensor] = set()
    for node in reversed(nodes) if stops else ():
        name, sources = node.op.name if node.op else None, sources_of(node)
        is_square = name == "multiply" and len(sources) == 2 and sources[0] is sources[1]
        if is_square or name in _OF_ERRORS or (node in errors and name in ("identity", "reshape")):
            errors.update(sources)
        elif name == "huber_loss" or (name == "subtract" and node in errors):
            found.update(stops.intersection(sources))
    return found | {node for node in stops if node.stopped == TD_TARGET}


def free_letters(choices: Sequence[str], taken: Container[str]) -> Iterator[str]:
    """Yield those of some letters that are not taken, and then the first with primes."""
    primed = (choices[0] + "′" * count for count in itertools.count(1))
    return (x for x in itertools.chain(choices, primed) if x not in taken)


def values_seen(nodes: Sequence[Tensor]) -> dict[Tensor, Any]:
    """Return the value that each Parameter had at its first use. It may have changed since."""
    return {
        x: saved
        for node in reversed(nodes)
        if any(isinstance(x, Parameter) for x in node.inputs)
        for x, saved in zip(node.inputs, node.saved, strict=True)
        if isinstance(x, Parameter)
    }


def _quantity(node: Tensor, value: Any, symbol: Symbol) -> Quantity:
    quantity, name = Quantity(node, value, symbol, invented=not node.name), node.name
    if isinstance(name, LayerName):
        quantity.scope = name.scope
        if name.layer is not None:
            quantity.role, quantity.layer = name.role, name.layer
            quantity.batched = not isinstance(node, Parameter) and value.ndim in (2, 4)
    # v_3(2), since v_32 is a step too
    quantity.bracketed = bool(symbol.arguments or (symbol.subscript and not name))
    if quantity.role or value.size > 1:
        quantity.written = tuple(range(quantity.batched, value.ndim))
    return quantity


def _rename_layers(quantities: Sequence[Quantity], notation: Notation) -> None:
    """Give the tensors of layers a notation's letters, and its order of positions."""
    layered = [(x, x.role, x.layer) for x in quantities if x.role and x.layer is not None]
    present = {(x.scope, role, layer) for x, role, layer in layered}
    depths: Counter[Scope | None] = Counter()
    for quantity, role, layer in layered:
        depths[quantity.scope] = max(depths[quantity.scope], layer * (role != "y"))
    for quantity, role, layer in layered:
        depth = depths[quantity.scope]
        last = "y" if (quantity.scope, "y", depth) in present else "z"
        symbol = notation.symbol(role, layer, depth, (role, layer) == (last, depth) and depth > 0)
        words = any(isinstance(label, str) for label in symbol.subscript)
        quantity.symbol = symbol
        quantity.bracketed = bool(symbol.subscript) and (words or notation.brackets)
        numbered = symbol.superscript or (symbol.subscript and not words)
        if not numbered and layer == depth and quantity.shape[-1:] == (1,):
            quantity.written = quantity.written[:-1]  # a lone output needs no number
        if notation.to_from and role == "w" and quantity.written == (0, 1):
            quantity.written = (1, 0)


def _set_apart(behind: Sequence[Quantity], live: Sequence[Quantity]) -> None:
    """Name what is behind a stop so that the rest keeps its names: z′_1, or target.w_1."""
    symbols, scopes = {x.symbol for x in live}, {x.scope for x in live}
    clashing = {x.scope for x in behind if x.symbol in symbols}
    labels = {scope.name for scope in scopes if scope}
    for quantity in behind:
        scope, symbol = quantity.scope, quantity.symbol
        if scope and scope in clashing and scope not in scopes:
            label = scope.name if scope.name and scope.name not in labels else "target"
            quantity.symbol = replace(symbol, scope=label)
        elif symbol in symbols or (scope in clashing and quantity.role in ("y", "z")):
            quantity.symbol = replace(symbol, base=f"{symbol.base}′")
    _number_uses(behind)


def _qualify(quantities: Sequence[Quantity]) -> None:
    """Tell equal names apart: by network, and within one network by the order of use."""
    owners: dict[Symbol, dict[Scope | None, None]] = defaultdict(dict)
    for quantity in quantities:
        owners[quantity.symbol][quantity.scope] = None
    clashing = {scope for scopes in owners.values() if len(scopes) > 1 for scope in scopes}
    labels = _scope_labels([s.scope for s in quantities if s.scope and s.scope in clashing])
    for quantity in quantities:
        if quantity.scope in labels:
            quantity.symbol = replace(quantity.symbol, scope=labels[quantity.scope])
    _number_uses(quantities)


def _number_uses(quantities: Sequence[Quantity]) -> None:
    groups: dict[Symbol, list[Quantity]] = defaultdict(list)
    for quantity in quantities:
        groups[quantity.symbol].append(quantity)
    for group in (group for group in groups.values() if len(group) > 1):
        for call, quantity in enumerate(group, 1):
            quantity.symbol = replace(quantity.symbol, call=call)


def _scope_labels(scopes: Sequence[Scope]) -> dict[Scope | None, str]:
    """Name each network by the shortest path that is its own, or else by a number."""
    paths: dict[Scope, list[str]] = {}
    for scope in dict.fromkeys(scopes):
        paths[scope], outer = [scope.name or scope.kind], scope.parent
        while outer is not None and outer.name:
            paths[scope].insert(0, outer.name)
            outer = outer.parent
    short = Counter(path[-1] for path in paths.values())
    names = {s: path[-1] if short[path[-1]] == 1 else ".".join(path) for s, path in paths.items()}
    uses: Counter[str] = Counter(names.values())
    numbers = {name: itertools.count(1) for name, count in uses.items() if count > 1}
    return {
        s: f"{name}{next(numbers[name])}" if name in numbers else name for s, name in names.items()
    }
