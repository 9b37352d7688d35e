"""The error types. Each is also the built-in error that a NumPy user would catch."""

from collections.abc import Callable, Mapping
from typing import Any


class TinygradError(Exception):
    """The base of every error that this package raises on purpose."""


class ArgumentError(TinygradError, ValueError):
    """A setting or a value is outside what the call accepts."""


class ShapeError(ArgumentError):
    """Shapes do not fit together."""


class UnknownNameError(ArgumentError, LookupError):
    """A name matches nothing in the graph, or more than one thing."""


class LimitError(ArgumentError):
    """A request is past a stated limit."""


class DTypeError(TinygradError, TypeError):
    """A value is not made of real numbers."""


class UnsupportedError(TinygradError, TypeError):
    """A call would drop a gradient, or change a value that a graph relies on."""


class NoGraphError(TinygradError, RuntimeError):
    """A gradient was asked of a value that recorded no graph."""


class GradientError(TinygradError, AssertionError):
    """A gradient disagrees with finite differences."""

    #: The ``checking.Report`` of the check that failed.
    report: Any = None


class TraceError(TinygradError, RuntimeError):
    """A step does something that ``jit`` cannot compile without changing its meaning."""


class DivergenceError(TinygradError, FloatingPointError):
    """Training met an inf or a NaN."""


class CheckpointError(TinygradError, ValueError):
    """A checkpoint is damaged, foreign, too new, or made for another model."""


class MissingExtraError(TinygradError, ImportError):
    """An optional dependency is not installed."""


def install_advice(feature: str, extra: str) -> str:
    """Return the one line that tells how to install an extra."""
    return f'{feature} needs the {extra} extra. In the source folder, run: pip install ".[{extra}]"'


def advise_on_missing(module: str, instead: Mapping[str, str]) -> Callable[[str], object]:
    """Return a module's ``__getattr__``, which says what to write for a name of PyTorch's."""

    def refuse(name: str) -> object:
        advice = f" Use {instead[name]}." if name in instead else ""
        raise AttributeError(f"module {module!r} has no attribute {name!r}.{advice}")

    return refuse
