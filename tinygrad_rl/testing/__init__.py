"""One-line tests of operations, backward passes and modules, and Hypothesis strategies."""

from tinygrad_rl.errors import MissingExtraError, install_advice

try:
    import hypothesis  # noqa: F401
except ImportError:
    raise MissingExtraError(install_advice("tinygrad_rl.testing", "testing")) from None

from tinygrad_rl.testing.computations import Expression, Network, expression_graphs, networks
from tinygrad_rl.testing.modules import check_module
from tinygrad_rl.testing.search import check_backward, check_example, check_op
from tinygrad_rl.testing.values import arrays, broadcastable_shapes, shapes, tensors

__all__ = [
    "Expression",
    "Network",
    "arrays",
    "broadcastable_shapes",
    "check_backward",
    "check_example",
    "check_module",
    "check_op",
    "expression_graphs",
    "networks",
    "shapes",
    "tensors",
]
