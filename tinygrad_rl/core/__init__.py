"""The engine. Three files hold all of backpropagation; read them in this order.

- ``node.py``: what a node of the graph remembers.
- ``tensor.py``: ``apply``, which runs an operation and makes its node.
- ``backward.py``: the walk from a result back to its inputs, which is the chain rule.

An operation is a ``Primitive`` (``../operation.py``): a forward function, and a rule for each input
that turns the gradient g of the output y into that input's share. To add one, write::

    cube = tg.primitive("cube", forward=lambda x: x**3, vjp=lambda g, y, x: g * 3 * x**2)

The built-in ones are declared in the same way, in ``../ops/``.

The other files stand around those three. ``masks.py`` keeps NaN out of what does not reach the
result, ``conversions.py`` has the ways out of a graph, ``transforms.py`` has ``grad`` and its
relatives, and ``graph.py``, ``names.py`` and ``unrecorded.py`` serve the parts that read graphs.
"""

from tinygrad_rl.core.masks import backpropagate
from tinygrad_rl.core.modes import enable_grad, intercept, no_grad
from tinygrad_rl.core.parameter import Parameter, Setting
from tinygrad_rl.core.tensor import Tensor, apply, as_tensor, seed_for

__all__ = [
    "Parameter",
    "Setting",
    "Tensor",
    "apply",
    "as_tensor",
    "backpropagate",
    "enable_grad",
    "intercept",
    "no_grad",
    "seed_for",
]
