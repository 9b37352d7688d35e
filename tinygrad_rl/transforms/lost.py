"""Refusing a ``tg.grad`` whose argument reached the result by a way that has no gradient."""

from typing import Any

from tinygrad_rl import trees
from tinygrad_rl.core.graph import dependents_of, nodes_of, sources_of
from tinygrad_rl.core.modes import COPIES
from tinygrad_rl.core.notes.unrecorded import ValueCopy
from tinygrad_rl.core.parameter import Parameter
from tinygrad_rl.core.tensor import Tensor
from tinygrad_rl.errors import UnsupportedError

_WAY_OUT = (
    "Compute with the argument itself: tg.grad(lambda net: loss(net))(net), or "
    "nn.functional_call(net, weights, x)."
)


class CopyLog:
    """Collects the values that a function copies into leaves, for outer calls too."""

    def __enter__(self) -> list[ValueCopy]:
        self._outer = COPIES.get()
        self._copies: list[ValueCopy] = []
        self._token = COPIES.set(self._copies)
        return self._copies

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        COPIES.reset(self._token)
        if self._outer is not None:
            self._outer += self._copies
        if type(error) is ValueError and isinstance(error.__cause__, UnsupportedError):
            raise error.__cause__ from None  # for array[i] = t, NumPy hides our advice in its own


def refuse_lost_gradients(
    root: Tensor, variables: list[Tensor], arguments: list[Any], copies: list[ValueCopy]
) -> None:
    """Raise an error if a variable went into a weight, or the weight was used in its place.

    Each variable was made from one of the arguments.
    """
    if not copies and not any(isinstance(x, Parameter) for x in arguments):
        return
    given = dict(zip(variables, arguments, strict=True))
    nodes = nodes_of(root, since=min(x.order for x in given) if given else root.order)
    last_read = {source: node.order for node in nodes for source in sources_of(node)}
    last_read[root] = root.order
    for variable, argument in given.items():
        if isinstance(argument, Parameter) and argument in last_read and variable not in last_read:
            raise UnsupportedError(
                f"The function uses the Parameter {argument.name or argument.shape} directly, and "
                f"not the argument that stands for it, so the gradient would be 0. {_WAY_OUT}"
            )
    for copy in copies:
        for source in trees.flatten(copy.source):
            if not isinstance(source, Tensor) or source not in dependents_of(source, given):
                continue
            # A running statistic that is stored, and not read again, loses nothing.
            read = max(last_read.get(copy.leaf, -1), getattr(copy.leaf, "unrecorded_until", -1))
            read_again = read > copy.order and not copy.under_no_grad
            if read_again or any(x in given and x not in last_read for x in nodes_of(source)):
                raise UnsupportedError(
                    "assign, load_state_dict and Parameter(...) copy a value, so no gradient flows "
                    f"back through them to the argument. {_WAY_OUT} For the value alone, copy "
                    "t.detach()."
                )
