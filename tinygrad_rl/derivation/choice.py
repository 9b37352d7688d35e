"""``explain``: finds what is asked for, and derives one number or whole tensors."""

from collections.abc import Sequence
from typing import Any

from tinygrad_rl.core import Tensor, as_tensor
from tinygrad_rl.core.expansion import expanded_nodes
from tinygrad_rl.core.graph import nodes_of
from tinygrad_rl.derivation import lookup
from tinygrad_rl.derivation.derivation import Derivation, is_recorded, require_graph
from tinygrad_rl.derivation.elements import ElementGraph, picked_from, tensor_and_index
from tinygrad_rl.derivation.levels import ToOpen
from tinygrad_rl.derivation.matrix.presentation import MatrixDerivation, require_writable
from tinygrad_rl.derivation.notation import Notation, notation_of
from tinygrad_rl.derivation.quantities import Quantity
from tinygrad_rl.errors import ArgumentError, NoGraphError, UnknownNameError
from tinygrad_rl.state.recording import recorded


def explain(
    output: Any,
    variable: Any = None,
    *,
    paths: int = 5,
    notation: str | Notation = "yang-ying",
    opened: ToOpen = (),
    fold: bool = True,
    true_gradient: bool = False,
) -> Any:
    """Derive ∂output/∂variable from the graph. No weight and no ``.grad`` changes.

    The output is a Tensor of one number, or a function that returns one. For one number, such as
    ``"w_111"`` or ``(tensor, index)``, the chain rule is multiplied out, with so many ``paths``.

    >>> import numpy as np
    >>> w, x = Tensor(3.0, requires_grad=True, name="w"), Tensor(2.0, name="x")
    >>> z = (w * x).named("z")
    >>> print(explain(np.tanh(z / 4).named("y"), w))
    ∂y/∂w = ∂y/∂z · ∂z/∂w
          = tanh'(z/4)/4 · x
          = 0.04518 · 2
          = 0.09035        backprop 0.09035 ✓   finite differences 0.09035 ✓

    A whole tensor, a list of them, or with no variable every weight, is derived in matrix form.
    ``opened`` names the steps to show from the inside, and ``fold=False`` writes out every layer.
    Given a function, ``true_gradient`` adds the gradient that no TD target or ``detach`` stops.

    >>> w, x = Tensor(np.eye(2), requires_grad=True, name="W"), Tensor(np.eye(2), name="X")
    >>> explain(np.sum((x @ w) ** 2), "W").value
    array([[2., 0.],
           [0., 2.]])
    """
    root = as_tensor(recorded(output, "explain"))
    several = variable is None or isinstance(variable, list)
    if not several and not _is_whole(variable):
        if not isinstance(variable, str):
            variable = picked_from(variable, set(nodes_of(root)))
        keep = [] if isinstance(variable, str) else [tensor_and_index(variable)[0]]
        graph = ElementGraph(root, notation=notation, keep=keep, opened=opened)
        if not isinstance(variable, str) or not names_a_whole(graph, variable):
            return Derivation(graph, variable, paths=paths, true_gradient=true_gradient)

    require_graph(root)
    require_writable(expanded_nodes(root))
    graph = ElementGraph(root, notation=notation, name=notation_of(notation).loss, only_kept=True)
    variables = _variables(graph, variable if several else [variable])
    return MatrixDerivation(
        graph, variables, by_name=several, opened=opened, fold=fold, true_gradient=true_gradient
    )


def _is_whole(variable: Any) -> bool:
    return isinstance(variable, Tensor) and variable.size != 1


def names_a_whole(graph: ElementGraph, name: str) -> bool:
    """Tell whether a name is a whole tensor's. An element comes first: b_11 is b_1's first."""
    return bool(_called(graph, name)) and not lookup.matches([*graph.quantities.values()], name)


def _called(graph: ElementGraph, name: str) -> list[Quantity]:
    """Return the tensors of a name: as it is printed, as it was given, or loosely typed."""
    named = [x for x in graph.quantities.values() if not x.invented or x.node.stopped]
    return (
        [x for x in named if x.name == name]
        or [x for x in named if name in (x.node.name, getattr(x.node.name, "path", None))]
        or [x for x in named if lookup.bare(x.name) == lookup.bare(name)]
        or [x for x in named if x.scope and f"{x.scope.name}.{x.name}" == name]
    )


def _tensor_called(graph: ElementGraph, name: str) -> Tensor:
    found = _called(graph, name)
    if len(found) == 1:
        return found[0].node
    names = [x.name for x in found or graph.quantities.values()]
    fault = f"{name!r} is ambiguous" if found else f"No tensor in this graph is called {name!r}"
    raise UnknownNameError(f"{fault}. Write one of: {', '.join(names[:12])}.")


def _variables(graph: ElementGraph, wanted: Sequence[Any] | None) -> list[Tensor]:
    if wanted is None:
        found = [x for x in graph.nodes if x.requires_grad and not x.op and x not in graph.behind]
        if not found:
            raise NoGraphError("There is nothing to derive: no gradient reaches any weight.")
        return found
    if not wanted or not all(isinstance(x, (str, Tensor)) for x in wanted):
        raise ArgumentError(f"explain needs a list of names or Tensors, and got {wanted!r:.60}.")
    found = [_tensor_called(graph, x) if isinstance(x, str) else x for x in wanted]
    nodes = set(graph.nodes)
    for node in found:
        if node.op and node.op.kind == "move" and node not in nodes:
            raise ArgumentError(
                f"This tensor of shape {node.shape} is a new part or view of another, and the "
                "output did not use it. Explain that other tensor, and index .value."
            )
        if not node.requires_grad and not is_recorded(graph, node):
            raise NoGraphError(
                f"The graph holds no full record of {node.name or 'this tensor'}. Make it with "
                "requires_grad=True before the forward pass."
            )
    return list(dict.fromkeys(found))
