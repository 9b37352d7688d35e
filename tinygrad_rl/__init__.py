"""tinygrad_rl: the autodiff engine that shows its work."""

import importlib
from typing import TYPE_CHECKING, Any

from tinygrad_rl.core import Parameter, Tensor, enable_grad, no_grad
from tinygrad_rl.core.notes.calls import named_step
from tinygrad_rl.errors import (
    ArgumentError,
    CheckpointError,
    DivergenceError,
    DTypeError,
    GradientError,
    LimitError,
    MissingExtraError,
    NoGraphError,
    ShapeError,
    TinygradError,
    TraceError,
    UnknownNameError,
    UnsupportedError,
)
from tinygrad_rl.ops.activations import (
    leaky_relu,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    softmax,
    softplus,
)
from tinygrad_rl.ops.custom import primitive
from tinygrad_rl.ops.indexing import scatter_add
from tinygrad_rl.transforms.derivatives import grad, hessian, jacobian, jvp, value_and_grad, vjp
from tinygrad_rl.transforms.scan import scan
from tinygrad_rl.transforms.vmap import vmap

if TYPE_CHECKING:
    from tinygrad_rl import nn, optim, rl
    from tinygrad_rl.checking import check_backward, check_grad
    from tinygrad_rl.compiler import jit
    from tinygrad_rl.derivation import Notation, explain, explain_step
    from tinygrad_rl.diagnosis import diagnose
    from tinygrad_rl.drawing import draw
    from tinygrad_rl.laboratory import lab
    from tinygrad_rl.training import fit, load, plots, save, sweep
    from tinygrad_rl.watching import watch

__all__ = [
    "ArgumentError",
    "CheckpointError",
    "DTypeError",
    "DivergenceError",
    "GradientError",
    "LimitError",
    "MissingExtraError",
    "NoGraphError",
    "Notation",
    "Parameter",
    "ShapeError",
    "Tensor",
    "TinygradError",
    "TraceError",
    "UnknownNameError",
    "UnsupportedError",
    "check_backward",
    "check_grad",
    "diagnose",
    "draw",
    "enable_grad",
    "explain",
    "explain_step",
    "fit",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "lab",
    "leaky_relu",
    "load",
    "log_softmax",
    "logsumexp",
    "named_step",
    "nn",
    "no_grad",
    "optim",
    "plots",
    "primitive",
    "relu",
    "rl",
    "save",
    "scan",
    "scatter_add",
    "sigmoid",
    "softmax",
    "softplus",
    "sweep",
    "value_and_grad",
    "vjp",
    "vmap",
    "watch",
]

# These parts load on first use, so that importing the package costs little more than NumPy does.
_LAZY_FUNCTIONS = {
    "check_backward": "checking",
    "check_grad": "checking",
    "jit": "compiler",
    "Notation": "derivation",
    "explain": "derivation",
    "explain_step": "derivation",
    "diagnose": "diagnosis",
    "draw": "drawing",
    "lab": "laboratory",
    "fit": "training",
    "load": "training",
    "save": "training",
    "sweep": "training",
    "watch": "watching",
}
_LAZY_MODULES = {
    "nn": "nn",
    "optim": "optim",
    "rl": "rl",
    "plots": "training.plots",
    "testing": "testing",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        value = importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}")
    elif name in _LAZY_FUNCTIONS:
        value = getattr(importlib.import_module(f"{__name__}.{_LAZY_FUNCTIONS[name]}"), name)
    else:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return list(__all__)
