"""Recording the draws of a NumPy Generator, so that each call draws what eager code would.

The usual draws are written as arithmetic on four basic ones, in the way that NumPy makes them.
Those run in native code. Any other is one call of the method.
"""

import contextlib
import ctypes
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tinygrad_rl.compiler.tracing import method_calls, refusals
from tinygrad_rl.compiler.tracing.program import Type, replaced
from tinygrad_rl.compiler.tracing.samples import run_on_samples
from tinygrad_rl.compiler.tracing.tape import TAPE, Tape
from tinygrad_rl.compiler.tracing.traced import Traced, record, traced_in
from tinygrad_rl.core import Tensor
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.ops.indexing import take
from tinygrad_rl.ops.operands import as_operand

Generator = np.random.Generator
_METHODS = {
    name: method
    for name, method in vars(Generator).items()
    if callable(method) and name != "spawn" and (name[0] != "_" or name == "__reduce__")
}
#: Up to this many outcomes, ``choice`` compares its number with every partial sum of p.
_FEW = 64
#: These take an array to fill, as their third argument.
_FILLING = ("random", "standard_normal")
#: The arguments of the usual draws that may be traced. The others decide a shape or a method.
_VALUES = ("loc", "scale", "low", "high", "a", "p", "x")


@contextlib.contextmanager
def draws_recorded() -> Iterator[None]:
    """Make the methods of every Generator record their calls, in the context of a trace.

    The step may reach a generator in any way, so it is the class that has to change. A class that
    is written in C refuses ``setattr``, and its dict is behind a read-only proxy.
    """
    (members,) = gc.get_referents(vars(Generator))
    before = {name: members[name] for name in _METHODS}
    try:
        members.update(HOOKS)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(Generator))
        yield
    finally:
        members.update(before)
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(Generator))


def _hook(name: str) -> Callable[..., Any]:
    def method(rng: Generator, /, *args: Any, **kwargs: Any) -> Any:
        if (tape := TAPE.get()) is None or not _varies(tape, rng, (args, kwargs)):
            token = TAPE.set(None)  # one method may call another
            try:
                return _METHODS[name](rng, *args, **kwargs)
            finally:
                TAPE.reset(token)
        if name in ("bytes", "__reduce__") or "out" in kwargs or (args[2:] and name in _FILLING):
            raise refusals.run_eagerly(f"uses a generator's {name} in a way that jit cannot follow")
        args, kwargs = replaced((args, kwargs), Operand, _plain)
        if name == "shuffle":
            return _shuffle(rng, *args, **kwargs)
        # The method itself says what is wrong with the arguments, and what type the result has.
        sample = run_on_samples(tape, method_calls.draw, ((rng, name, *args), kwargs), Traced)
        if type(sample) not in (float, int, bool) and np.asarray(sample).dtype.kind not in "fiub":
            raise refusals.run_eagerly(f"draws with {name} what is no number")
        like, result = Type.of(sample), None
        if (basic := _BASIC.get(name)) and np.size(sample):
            given = inspect.signature(basic).bind(rng, like, *args, **kwargs).arguments
            if traced_in([x for key, x in given.items() if key not in _VALUES]):
                raise refusals.conversion("the size or a setting of a draw")
            result = basic(rng, like, *args, **kwargs)
        if result is None:
            return record(method_calls.draw, (rng, name, *args), kwargs)
        return result.item() if like.weak else result

    method.__name__ = name
    return method


def _varies(tape: Tape, rng: Generator, arguments: Any) -> bool:
    """Tell whether a draw belongs in the program. A generator that the step seeds may repeat."""
    bodies = tape.watch.bodies_since(rng) if tape.watch else None
    if bodies is None or rng in tape.generators:
        return True
    operands: list[Operand] = []
    replaced(arguments, Operand, operands.append)
    if not bodies and not traced_in([getattr(x, "_array", x) for x in operands]):
        return False
    scan = tape.scan
    for _ in range(bodies):
        scan = scan and scan.parent
    tape.note(scan, Type.of(True), method_calls.restart, rng, rng.bit_generator.state)
    tape.generators.add(rng)
    return True


def _plain(x: Any) -> Value:
    """Convert an argument as NumPy would, with the refusal of a tracked or a batched one."""
    if isinstance(x, Tensor):
        x = x._call_without_rule(method_calls.identity_of, (x,), {})
    return x if isinstance(x, Traced) else np.asarray(x)[()]


def _draw(rng: Generator, method: str, *args: Any) -> Any:
    return record(method_calls.basic_draw, (rng, method, *args))


def _floats(x: Any) -> Value:
    return as_operand(x).astype(np.float64)


def _require(holds: Value, message: str, kind: type[Exception] = ValueError) -> None:
    """Check on each call what NumPy checks. A constant has passed NumPy's own check."""
    if isinstance(holds, Traced):
        holds._require(kind(f"{message}, at {refusals.users_line()}."))


def _random(rng: Generator, like: Type, *args: Any, **kwargs: Any) -> Value:
    return _draw(rng, "random", like.shape, like.dtype.name)


def _standard_normal(rng: Generator, like: Type, *args: Any, **kwargs: Any) -> Value:
    return _draw(rng, "standard_normal", like.shape, like.dtype.name)


def _uniform(
    rng: Generator, like: Type, low: Any = 0.0, high: Any = 1.0, size: Any = None
) -> Value:
    width = _floats(high) - _floats(low)
    _require(np.isfinite(width), "high - low is not finite", OverflowError)
    _require(width >= 0, "high - low < 0")
    return _floats(low) + width * _random(rng, like)


def _normal(
    rng: Generator, like: Type, loc: Any = 0.0, scale: Any = 1.0, size: Any = None
) -> Value:
    _require(~(_floats(scale) < 0), "scale < 0")
    return _floats(loc) + _floats(scale) * _standard_normal(rng, like)


def _integers(
    rng: Generator,
    like: Type,
    low: Any,
    high: Any = None,
    size: Any = None,
    dtype: Any = None,
    endpoint: Any = False,
) -> Value:
    bounds = [as_operand(x) for x in ((0, low) if high is None else (low, high))]
    if like.dtype != np.int64 or any(x.ndim or x.dtype.kind != "i" for x in bounds):
        return None
    low, high = [x.astype(np.int64) for x in bounds]
    _require(low <= high if endpoint else low < high, "low >= high")
    return _draw(rng, "integers", low, high if endpoint else high - 1, like.shape, "int64", True)


def _choice(
    rng: Generator,
    like: Type,
    a: Any,
    size: Any = None,
    replace: Any = True,
    p: Any = None,
    axis: int = 0,
    shuffle: bool = True,
) -> Value:
    a, shape = as_operand(a), np.broadcast_shapes(() if size is None else size)
    if not replace or (isinstance(a, Traced) and not a.ndim):
        return None
    count = a.shape[axis] if a.ndim else int(a)
    if p is None:
        picks = _integers(rng, Type(shape, np.dtype(np.int64)), count)
    elif count <= _FEW:
        p = as_operand(p)
        tolerance = np.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else float).eps)
        sums = (_floats(p) * np.tri(count)).sum(1)
        _require(p >= 0, "Probabilities are not non-negative")
        _require(abs(sums[-1] - 1) <= tolerance, "Probabilities do not sum to 1")
        u = _random(rng, Type(shape, np.dtype(np.float64)))
        picks = (u[..., None] >= sums / sums[-1]).sum(-1)
    else:
        return None
    return take(a, picks, axis) if a.ndim else picks


def _permutation(rng: Generator, like: Type, x: Any, axis: int = 0) -> Value:
    x = as_operand(x)
    if not x.ndim:
        return _draw(rng, "permutation", int(x))
    return take(x, _draw(rng, "permutation", x.shape[axis]), axis)


def _shuffle(rng: Generator, x: Any, axis: int = 0) -> None:
    if not isinstance(x, Traced):
        raise refusals.run_eagerly("shuffles a plain array or list", "Use rng.permutation.")
    x._become(_permutation(rng, x.node.type, x, axis))


_BASIC: dict[str, Callable[..., Value]] = {
    "random": _random,
    "standard_normal": _standard_normal,
    "uniform": _uniform,
    "normal": _normal,
    "integers": _integers,
    "choice": _choice,
    "permutation": _permutation,
}
HOOKS = {name: _hook(name) for name in _METHODS}
