"""Whose letters a derivation uses: a book's, a lecture's or one's own."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field

from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.typesetting.formula import Symbol
from tinygrad_rl.typesetting.symbols import symbol_of


@dataclass(frozen=True, kw_only=True)
class Notation:
    """The letters of a network. In a name, ``{l}`` stands for the number of the layer.

    >>> Notation(weight="W^[{l}]", to_from=True).symbol("w", 2, depth=3).superscript
    '[2]'
    """

    weight: str = "w_{l}"
    bias: str = "b_{l}"
    #: What a neuron adds up, and what it then gives out.
    weighted_sum: str = "z_{l}"
    activation: str = "y_{l}"
    #: The network's input and its last tensor, if they have letters of their own.
    input: str | None = None
    output: str | None = None
    #: The letter for ∂output/∂weighted_sum, or None to write that ∂ out.
    delta: str | None = "δ"
    #: Whether δ is minus that derivative, so that a step adds it.
    negative_delta: bool = False
    #: The number of the first layer of weights. The input is the layer before it.
    first_layer: int = 1
    #: Whether a weight's first position is the neuron that it leads to, so that z = w·y + b.
    to_from: bool = False
    #: Whether positions go in brackets after a name with a subscript: W_1(2,3), not W_123.
    brackets: bool = False
    #: Whether the sigmoid's slope is written with its output, as y·(1 − y).
    slope_from_output: bool = False
    #: A loss that has no name.
    loss: str = "L"
    step_size: str = "β"
    reward: str = "r"
    discount: str = "γ"
    target: str = "target"
    #: The letter for target − prediction, if there is one.
    td_error: str | None = None
    #: Other names for single tensors, by their default names: {"w_1": "V", "w_2": "W"}.
    names: Mapping[str, str] = field(default_factory=dict, hash=False)
    #: The same, for networks of a given number of layers only.
    names_by_depth: Mapping[int, Mapping[str, str]] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for setting in dataclasses.fields(self):
            value, kind = getattr(self, setting.name), setting.type
            kind = Mapping if setting.name.startswith("names") else kind
            if not isinstance(value, kind) or value == "":  # type: ignore[arg-type]
                raise ArgumentError(
                    f"A Notation's {setting.name} must be of type {getattr(kind, '__name__', kind)}"
                    f" and not empty, and got {value!r:.60}."
                )
        for names in (self.names, *self.names_by_depth.values()):
            if not isinstance(names, Mapping) or not all(type(x) is str for x in names.values()):
                raise ArgumentError(
                    f'A Notation renames with a dict such as {{"w_1": "V"}}, and got {names!r:.60}.'
                )

    def symbol(self, role: str, layer: int, depth: int, is_last: bool = False) -> Symbol:
        """Return the symbol of a layer's w, b, z or y, in a network of ``depth`` layers."""
        names = {**self.names_by_depth.get(depth, {}), **self.names}
        usual = {"w": self.weight, "b": self.bias, "z": self.weighted_sum, "y": self.activation}
        name = (
            (is_last and (names.get(f"y_{layer}") or self.output))  # a linear unit's sum too
            or names.get(f"{role}_{layer}")
            or (layer == 0 and self.input)
            or usual.get(role)
        )
        number = layer + self.first_layer - 1
        if not name:  # another kind of weight has its number where the usual ones do
            return dataclasses.replace(self.symbol("w", layer, -1), base=role)
        return symbol_of(name.replace("{l}", str(number)))


#: The notations that can be asked for by name. The first is the default.
NOTATIONS = {
    "yang-ying": Notation(),
    "wiering": Notation(
        weighted_sum="net_{l}",
        activation="a_{l}",
        negative_delta=True,
        slope_from_output=True,
        loss="E",
        step_size="α",
        target="d",
        names_by_depth={
            1: {"y_0": "X", "w_1": "w", "b_1": "b", "z_1": "net", "y_1": "Y"},
            2: {"y_0": "I", "w_1": "w_IH", "b_1": "b_H", "z_1": "net_H", "y_1": "H"}
            | {"w_2": "w_HO", "b_2": "b_O", "z_2": "net_O", "y_2": "O"},
        },
    ),
    # Neural Networks and Deep Learning, chapter 2. The input is layer 1.
    "nielsen": Notation(
        weight="w^{l}",
        bias="b^{l}",
        weighted_sum="z^{l}",
        activation="a^{l}",
        first_layer=2,
        to_from=True,
        loss="C",
        step_size="η",
    ),
    # Reinforcement Learning, chapters 9 to 11. δ is the TD error. The book numbers no layers.
    "sutton-barto": Notation(
        weight="w^[{l}]",
        bias="b^[{l}]",
        weighted_sum="z^[{l}]",
        activation="h^[{l}]",
        input="x",
        delta=None,
        step_size="α",
        reward="R",
        target="U",
        td_error="δ",
        names_by_depth={1: {"w_1": "w", "b_1": "b", "z_1": "z"}},
    ),
    # The assignments and the handout on a linear layer: examples are rows, and s the scores.
    "cs231n": Notation(
        weight="W_{l}",
        activation="h_{l}",
        input="X",
        output="s",
        delta=None,
        brackets=True,
        step_size="α",
        names_by_depth={1: {"w_1": "W", "b_1": "b"}},
    ),
}
DEFAULT = NOTATIONS["yang-ying"]


def notation_of(notation: str | Notation) -> Notation:
    """Return the Notation that a caller means."""
    if isinstance(notation, Notation):
        return notation
    if not isinstance(notation, str) or notation.lower() not in NOTATIONS:
        raise ArgumentError(
            f"Unknown notation {notation!r}. Use {', '.join(NOTATIONS)} or a tg.Notation."
        )
    return NOTATIONS[notation.lower()]
