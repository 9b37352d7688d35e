"""Finding the element that a name stands for, however it is typed: w_111, w111, w_{1,1,1}."""

import dataclasses
import re
import unicodedata
from collections.abc import Iterator, Sequence

from tinygrad_rl.derivation.quantities import Element, Quantity
from tinygrad_rl.errors import UnknownNameError
from tinygrad_rl.typesetting.formula import Formula, Symbol
from tinygrad_rl.typesetting.style import TEXT

_MOST_LISTED = 12
_INDEXED = re.compile(r"(?<![\^_])\[[\d,\s]+\]\s*$")


def matches(quantities: Sequence[Quantity], name: str) -> list[Element]:
    """Return the elements that a name could stand for. An exact match hides looser ones."""
    if given := [x.at(0) for x in quantities if x.node.name == name and x.shape == ()]:
        return [element for element in given if element.name == name] or given
    typed = bare(name)
    readings = list(_readings(name))
    found = [
        element
        for quantity in quantities
        if bare(quantity.symbol.base) in typed
        for element in _candidates(quantity, readings)
        if any(bare(TEXT(form)) == typed for form in _forms(element))
    ]
    exact = [element for element in found if element.name == name.strip()]
    return exact or [element for element in found if bare(element.name) == typed] or found


def element_of(quantities: Sequence[Quantity], formula: Formula) -> Element | None:
    """Return the element that a formula is the symbol of, if it is a symbol of these."""
    found = matches(quantities, TEXT(formula)) if isinstance(formula, Symbol) else []
    return found[0] if found else None


def find(quantities: Sequence[Quantity], name: str) -> Element:
    """Return the one element of that name, or say which names there are."""
    found = matches(quantities, name)
    if found and _INDEXED.search(name) and found[0].name != name:
        raise UnknownNameError(
            f"{name!r} can be read in two ways, since names count from 1 and NumPy's indices from "
            f"0. Write a name such as {found[0].name!r}, or index the tensor, with no quotes."
        )
    if len(found) == 1:
        return found[0]
    if found:
        names = _listed([element.name for element in found])
        raise UnknownNameError(f"{name!r} is ambiguous. Write one of: {names}.")
    named = [x for x in quantities if x.value.size]
    named.sort(key=lambda s: (s.symbol.base != name.strip()[:1], s.node.op is not None, s.invented))
    raise UnknownNameError(
        f"Nothing in this graph is called {name!r}. Positions count from 1, and the names are: "
        f"{_listed([_range_of(quantity) for quantity in named[: _MOST_LISTED + 1]])}."
    )


def bare(name: str) -> str:
    """Return a name without the marks that people may type or leave out."""
    return re.sub(r"[\s_,^(){}\[\]$]", "", unicodedata.normalize("NFKC", name)).replace("'", "′")


def _readings(name: str) -> Iterator[list[int]]:
    """Yield the lists of positions that the digits of a name may mean."""
    without_call = re.sub(r"#\d+\s*$", "", unicodedata.normalize("NFKC", name))
    groups = re.findall(r"[0-9]{1,18}", without_call)
    yield list(map(int, groups))
    for k in range(max(len(groups) - 3, 0), len(groups)):  # an example's number may follow
        yield list(map(int, [*groups[:k], *groups[k], *groups[k + 1 :]]))


def _candidates(quantity: Quantity, readings: Sequence[list[int]]) -> set[Element]:
    axes = [*quantity.written, *([0] if quantity.batched and quantity.shape[0] > 1 else [])]
    found = set()
    for numbers in readings:
        if len(numbers) >= len(axes):
            position = dict(zip(axes, numbers[len(numbers) - len(axes) :], strict=True))
            index = tuple(position.get(axis, 1) - 1 for axis in range(len(quantity.shape)))
            if all(0 <= k < length for k, length in zip(index, quantity.shape, strict=True)):
                found.add(quantity[index])
    return found


def _forms(element: Element) -> Iterator[Symbol]:
    """Yield an element's symbol with and without its network's name and its number of use."""
    symbol, network = element.symbol, element.quantity.scope
    for scope in {symbol.scope, network.name if network else None, None}:
        for call in {symbol.call, None}:
            yield dataclasses.replace(symbol, scope=scope, call=call)


def _range_of(quantity: Quantity) -> str:
    first, last = quantity.at(0).name, quantity.at(quantity.value.size - 1).name
    return first if first == last else f"{first} to {last}"


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_LISTED]) + (" and more" if len(names) > _MOST_LISTED else "")
