"""The engine. Three files hold all of backpropagation; read them in this order.

- ``node.py``: what a node of the graph remembers.
- ``tensor.py``: ``apply``, which runs an operation and makes its node.
- ``backward.py``: the walk from a result back to its inputs, which is the chain rule.

``Tensor.backward`` reaches the walk by way of ``masks.backpropagate``, which a first reading can
skip: it runs the walk, and only after a NaN runs it again with more care.

An operation is a ``Primitive`` (``../operation.py``): a forward function, and a rule for each input
that turns the gradient g of the output y into that input's share. To add one, write::

    times = tg.primitive(
        "times",
        forward=lambda a, b: a * b,
        vjp=(lambda g, y, a, b: g * b, lambda g, y, a, b: g * a),
    )

For higher derivatives a rule runs on Tensors, so write it with NumPy's functions and operators. The
built-in operations are declared in the same way, in ``../ops/``.

The other files stand around those three:

- ``parameter.py``: the leaves whose value changes. ``modes.py``, ``threads.py``: ``no_grad``.
- ``conversions.py``: the ways out of a graph, such as ``.data`` and ``float``.
- ``graph.py`` and ``notes/``: for explaining and drawing.
- ``expansion.py``: runs a layer as one node, and puts its steps back for those who look.
- ``patches.py``: lets ``jit`` notice a method that is replaced.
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
