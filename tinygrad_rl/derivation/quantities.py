"""The quantities that a chain rule names: which tensors they are, and what each is called."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.names import RESIDUAL_TARGET, TD_TARGET, LayerName, Scope
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.typesetting.formula import Label, Symbol
from tinygrad_rl.typesetting.style import TEXT

NOTATIONS = ("yang-ying", "wiering")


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
    #: The axes whose position is written. Others have length 1.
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
        return Symbol(
            whole.base, whole.subscript + below, after, example, whole.scope, whole.call, value
        )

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
    nodes: Sequence[Tensor], keep: Collection[Tensor], notation: str, root_name: str
) -> dict[Tensor, Quantity]:
    """Return the quantities among a graph's nodes, oldest first. The last node is the root."""
    if notation not in NOTATIONS:
        raise ArgumentError(f"Unknown notation {notation!r}. Use {' or '.join(NOTATIONS)}.")
    root = nodes[-1]
    seen: dict[Tensor, Any] = {}
    for node in reversed(nodes):  # a Parameter may have changed since the forward pass
        if any(isinstance(source, Parameter) for source in node.inputs):
            pairs = zip(node.inputs, node.saved, strict=True)
            seen |= {source: saved for source, saved in pairs if isinstance(source, Parameter)}
    every = root.name is None or not isinstance(root.name, LayerName)
    every = every and not any(node.op and node.name for node in nodes[:-1])
    taken = {node.name.partition("_")[0] for node in nodes if node.name}
    step_letter, leaf_letter = _free("vst", taken), _free("upq", taken)
    steps, leaves = itertools.count(1), itertools.count(1)

    quantities = {}
    for node in nodes:
        if _is_td_target(node) and "target" not in taken:
            symbol = Symbol("d" if notation == "wiering" else "target")
        elif node.name:
            symbol = _symbol_for(node.name)
        elif node is root:
            symbol = Symbol(_free([root_name, "f", "out"], taken))
        elif node in keep or (node.requires_grad and (every or node.op is None)):
            letter, count = (step_letter, steps) if node.op else (leaf_letter, leaves)
            symbol = Symbol(letter, (next(count),))
            if node in keep and node.op is None and len(keep) == 1:
                symbol = Symbol(_free("wθ" if isinstance(node, Parameter) else "xθ", taken))
        else:
            continue
        quantities[node] = _quantity(node, seen.get(node, node.data), symbol)
    if notation == "wiering":
        _rename_after_wiering(list(quantities.values()))
    _qualify(
        [
            quantity
            for quantity in quantities.values()
            if not (quantity.invented and quantity.symbol.subscript)
        ]
    )
    return quantities


def _is_td_target(node: Tensor) -> bool:
    return node.name == RESIDUAL_TARGET or (node.stopped == TD_TARGET and not node.name)


def _free(choices: Sequence[str], taken: Collection[str]) -> str:
    more = (choices[0] + "′" * count for count in itertools.count(1))
    return next(name for name in itertools.chain(choices, more) if name not in taken)


def _symbol_for(name: str) -> Symbol:
    if isinstance(name, LayerName):
        return Symbol(name.role, () if name.layer is None else (name.layer,))
    match = re.fullmatch(r"([^\W\d_])_([A-Za-z0-9]+)", name)
    return Symbol(match[1], (match[2],)) if match else Symbol(name)


def _quantity(node: Tensor, value: Any, symbol: Symbol) -> Quantity:
    quantity, name = Quantity(node, value, symbol, invented=not node.name), node.name
    if isinstance(name, LayerName):
        quantity.scope = name.scope
        if name.layer is not None:
            quantity.role, quantity.layer = name.role, name.layer
            quantity.batched = not isinstance(node, Parameter) and value.ndim in (2, 4)
    quantity.bracketed = not name and bool(symbol.subscript)  # v_3(2), since v_32 is a step too
    if quantity.role or value.size > 1:
        quantity.written = tuple(range(quantity.batched, value.ndim))
    return quantity


#: Wiering's letters for a network of one layer and of two, by role and layer.
_WIERING = {
    1: {"y0": "X", "w1": "w", "b1": "b", "z1": "net", "y1": "Y"},
    2: {
        "y0": "I",
        "w1": "w_IH",
        "b1": "b_H",
        "z1": "net_H",
        "y1": "H",
        "w2": "w_HO",
        "b2": "b_O",
        "z2": "net_O",
        "y2": "O",
    },
}


def _rename_after_wiering(quantities: Sequence[Quantity]) -> None:
    layers: dict[Scope | None, set[str]] = defaultdict(set)
    depths: Counter[Scope | None] = Counter()
    for quantity in quantities:
        if quantity.layer is not None:
            layers[quantity.scope].add(f"{quantity.role}{quantity.layer}")
            if quantity.role == "w":
                depths[quantity.scope] = max(depths[quantity.scope], quantity.layer)
    for quantity in quantities:
        if quantity.layer is None:
            continue
        depth, key = depths[quantity.scope], f"{quantity.role}{quantity.layer}"
        if key == f"z{depth}" and f"y{depth}" not in layers[quantity.scope]:
            key = f"y{depth}"  # a linear output unit is its own net input
        letters = _WIERING.get(depth, {}).get(key)
        if letters is None:
            base = {"y": "a", "z": "net"}.get(quantity.symbol.base, quantity.symbol.base)
            quantity.symbol = Symbol(base, quantity.symbol.subscript)
            continue
        base, _, below = letters.partition("_")
        quantity.symbol, quantity.bracketed = Symbol(base, (below,) if below else ()), bool(below)
        if quantity.layer == depth and quantity.shape[-1:] == (1,):  # a lone output needs no number
            quantity.written = quantity.written[:-1]


def _qualify(quantities: Sequence[Quantity]) -> None:
    """Tell equal names apart: by network, and within one network by the order of use."""
    owners: dict[Symbol, dict[Scope | None, None]] = defaultdict(dict)
    for quantity in quantities:
        owners[quantity.symbol][quantity.scope] = None
    clashing = {scope for scopes in owners.values() if len(scopes) > 1 for scope in scopes}
    labels = _scope_labels([s.scope for s in quantities if s.scope and s.scope in clashing])
    groups: dict[tuple[Symbol, Scope | None], list[Quantity]] = defaultdict(list)
    for quantity in quantities:
        groups[quantity.symbol, quantity.scope].append(quantity)
    for (symbol, scope), group in groups.items():
        for call, quantity in enumerate(group, 1):
            quantity.symbol = Symbol(
                symbol.base,
                symbol.subscript,
                scope=labels.get(scope),
                call=call if len(group) > 1 else None,
            )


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
