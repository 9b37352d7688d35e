"""Following a PyTorch forward pass, call by call, on an example.

A ``TorchFunctionMode`` sees every call on real tensors, so the model's own Python runs as it is.
Only its sizes are stand-ins, which keeps the batch size open. Each step is run in NumPy as soon as
it is recorded, so that one which differs is named.
"""

import contextlib
import functools
import linecache
import operator
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.backends import mha
from torch.overrides import TorchFunctionMode

from tinygrad_rl import trees
from tinygrad_rl.core import Tensor, no_grad
from tinygrad_rl.errors import UnsupportedError
from tinygrad_rl.nn.module import Buffer
from tinygrad_rl.nn.pytorch.equivalents import FUNCTIONS, PROMOTING, RANDOM, SHAPE_ONLY
from tinygrad_rl.nn.pytorch.members import Members, array_of
from tinygrad_rl.nn.pytorch.torch_program import Converted, Program, TorchCall, TorchValue, replaced

#: What a model may ask of a tensor that does not depend on its values or its sizes.
_FIXED = """device dtype layout is_cuda is_cpu is_meta is_nested is_sparse is_floating_point
    is_complex is_contiguous requires_grad _set_grad_enabled repr format hash""".split()  # noqa: SIM905
_CASTS = ("float", "double", "long", "int", "bool", "to", "type", "type_as", "contiguous", "cpu")
_IGNORED_SETTINGS = ("device", "requires_grad", "non_blocking", "memory_format", "_stacklevel")


def differs(ours: Any, theirs: Any) -> bool:
    """Tell whether two results differ by more than rounding."""
    ours, theirs = Tensor(ours).data, np.asarray(theirs)
    if ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return not np.array_equal(ours, theirs)
    error = np.finfo(theirs.dtype).eps ** 0.5
    scale = abs(theirs[np.isfinite(theirs)]).max(initial=0.01)
    return not np.allclose(ours, theirs, rtol=error, atol=error * scale, equal_nan=True)


def _callers() -> Iterator[FrameType]:
    """Yield the frames that led here, but for this file's and those of PyTorch's dispatch."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_globals.get("__name__") not in (__name__, "torch.overrides", "torch._tensor"):
            yield frame
        frame = frame.f_back


def _line() -> str:
    wrappers = ("torch.functional", "torch.nn.functional")
    frame = next(f for f in _callers() if f.f_globals.get("__name__") not in wrappers)
    code = frame.f_code
    return linecache.getline(code.co_filename, frame.f_lineno).strip() or code.co_qualname


def _refusal(what: str, why: str = "") -> BaseException:
    return _Refusal(f"from_torch cannot take {what}, in `{_line()}`. {why}".rstrip())


class _Refusal(BaseException):
    """Not a TypeError, as UnsupportedError is, since PyTorch's operators would swallow that."""


class Size(torch.SymInt):  # type: ignore[misc]
    """A length, or a number made of lengths. Using it as a plain value fixes it.

    Its base class only gets it past PyTorch's checks of arguments.
    """

    def __init__(self, recorder: "Recorder", variable: TorchValue, value: Any) -> None:
        self._recorder, self.variable, self.value = recorder, variable, value

    def __index__(self) -> int:
        return operator.index(self._recorder.expect(self))

    def __int__(self) -> int:
        return int(self._recorder.expect(self))

    def __float__(self) -> float:
        return float(self._recorder.expect(self))

    def __bool__(self) -> bool:
        return bool(self._recorder.expect(self))

    def __hash__(self) -> int:
        return hash(self._recorder.expect(self))

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(self._recorder.expect(self), dtype)

    def __neg__(self) -> Any:
        return 0 - self

    def __repr__(self) -> str:
        return repr(self.value)


class Sizes(tuple[Size, ...]):
    """A shape, with the one method that ``torch.Size`` adds to a tuple's."""

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Sizes(part) if isinstance(index, slice) else part

    def numel(self) -> Any:
        return functools.reduce(operator.mul, self, 1)


def _arithmetic(name: str, direction: int) -> Callable[[Size, Any], Any]:
    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, float, torch.Tensor)):
            return NotImplemented
        return self._recorder.call(name, getattr(operator, name), (self, other)[::direction], {})

    return method


for _name in "add sub mul truediv floordiv mod pow eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Size, f"__{_name}__", _arithmetic(_name, 1))
    setattr(Size, f"__r{_name}__", _arithmetic(_name, -1))


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """Makes the program of one forward pass."""

    def __init__(self, members: Members, net: Converted) -> None:
        super().__init__()
        self._members, self._net, self._busy = members, net, False
        self._steps: list[TorchCall] = []
        #: The value of each variable in the example, and those that were drawn at random.
        self.values: list[Any] = []
        self.drawn: dict[TorchValue, Any] = {}
        #: By a tensor's id: its variable, its count of edits then, and itself, to keep the id.
        self._seen: dict[int, tuple[TorchValue, int, Any]] = {}
        #: The variables that depend on the values of inputs or weights, and not only on sizes.
        self._varying: set[TorchValue] = set()
        #: The sizes that were read as plain values since the last step, and where.
        self._read: list[tuple[Any, TorchCall]] = []

    def record(self, model: Any, example: tuple[Any, ...]) -> Program:
        """Run a model on its example, and return what it did."""
        args = replaced(
            example, torch.Tensor, lambda x: x.requires_grad_(x.is_floating_point()).clone()
        )
        inputs = replaced(args, torch.Tensor, self._define)
        dtypes = tuple(x.dtype.name for x in self.values)
        self._varying.update(trees.flatten(inputs))
        try:
            with self._watching(model), self:
                returned = model(*args)
            self._steps += [step for _, step in self._read]
            return Program(inputs, dtypes, self._steps, self._encode(returned, "a result"))
        except _Refusal as refusal:
            raise UnsupportedError(*refusal.args) from None

    @contextlib.contextmanager
    def _watching(self, model: Any) -> Iterator[None]:
        """Record each call of a layer as one step, and keep ``len(x)`` from fixing a size."""

        def length(x: Any) -> Any:
            return x.shape[0] if isinstance(x, torch.Tensor) else len(x)

        def as_step(path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
            return lambda *args, **kwargs: self.call(
                "layer", lambda _, *args, **kwargs: forward(*args, **kwargs), (path, *args), kwargs
            )

        with contextlib.ExitStack() as undo:
            # A distribution's checks of its arguments would be branches on values.
            checks = torch.distributions.Distribution
            undo.callback(checks.set_default_validate_args, checks._validate_args)
            checks.set_default_validate_args(False)
            undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)  # it would pack a padded batch into a nested tensor
            for module in model.modules():
                names = getattr(type(module).forward, "__globals__", {})
                if module in self._members.layers:
                    module.forward = as_step(self._members.layers[module], module.forward)
                    undo.callback(delattr, module, "forward")
                elif "len" not in names:
                    names["len"] = length
                    undo.callback(names.pop, "len")
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if function is torch.Tensor.where:
            function, args = torch.where, (args[1], args[0], *args[2:])
        if name.strip("_") in _FIXED or name in _FIXED:
            return function(*args, **kwargs or {})
        return self.call(name, function, args, kwargs or {})

    def expect(self, size: Size) -> Any:
        """Return a size as a plain value, and make later calls check that it is the same."""
        if not self._busy:
            frame = next(_callers())
            step = TorchCall((), "expect", (size.variable, size.value, _line()), {})
            self._read.append(((frame, frame.f_lasti), step))
        return size.value

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call for the model, and record it. The calls inside it are not recorded."""
        if self._busy:
            return function(*args, **kwargs)
        # PyTorch tries each argument of this very call as an integer first. That fixes nothing.
        frame = next(_callers())
        self._steps += [step for place, step in self._read if place != (frame, frame.f_lasti)]
        self._read, self._busy = [], True
        try:
            return self._recorded(name, function, args, kwargs)
        finally:
            self._busy = False

    def _recorded(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        title = f"the layer {args[0]!r}" if name == "layer" else f"`{name}`"
        kept = {key: x for key, x in kwargs.items() if key not in _IGNORED_SETTINGS}
        given, settings = self._encode((args, kept), title)
        if name in ("__bool__", "item") and given[0] not in self._varying:
            self._steps.append(TorchCall((), "expect", (given[0], args[0].item(), _line()), {}))
            return function(*args)
        if name in ("__bool__", "item", "tolist", "numpy", "__int__", "__float__", "__index__"):
            raise _refusal(
                title, "It makes a plain value of a tensor. For a branch, use torch.where."
            )
        name = name.strip("_")
        name = name[1:] if name[:1] == "i" and name[1:] in (*PROMOTING, "and", "or") else name
        if name not in ("layer", *_CASTS, *FUNCTIONS):
            raise _refusal(title, "We have no such operation: write it with others.")

        args, kwargs = replaced((args, kwargs), Size, lambda size: size.value)
        tensors = [x for x in trees.flatten((args, kwargs)) if isinstance(x, torch.Tensor)]
        edits = [x._version for x in tensors]
        result = function(*args, **kwargs)
        for x, before in zip(tensors, edits, strict=True):
            if x._version != before and id(x) in self._members.places:
                raise _refusal(title, "It changes a weight or a buffer in place.")
            if result is x and x._version == before:
                if name in _CASTS:
                    return x
                result = x.view_as(x)  # a Dropout that does nothing here still has its own result

        if name in _CASTS:
            name, given, settings = "to", (given[0], array_of(result).dtype.name), {}
        elif name in PROMOTING and isinstance(result, torch.Tensor) and result.is_floating_point():
            given = replaced(
                given, TorchValue, lambda x: self._cast(x, array_of(result).dtype.name)
            )
        outputs = list(result) if isinstance(result, torch.Size) else _leaves(result)
        step = self._add(name, given, settings, outputs)
        self._check(step, title)
        if not torch.is_grad_enabled():
            for x, variable in zip(outputs, step.results, strict=True):
                if isinstance(x, torch.Tensor):
                    self._add("detach", (variable,), {}, [x])
        if any(isinstance(x, torch.Tensor) for x in outputs):
            return result
        sizes = Sizes(Size(self, *pair) for pair in zip(step.results, outputs, strict=True))
        return sizes if isinstance(result, tuple) else sizes[0]

    def _add(self, name: str, args: Any, kwargs: Any, outputs: list[Any]) -> TorchCall:
        step = TorchCall(tuple(map(self._define, outputs)), name, args, kwargs)
        used: list[TorchValue] = []
        replaced((args, kwargs), TorchValue, used.append)
        if name in RANDOM or (name not in SHAPE_ONLY and not self._varying.isdisjoint(used)):
            self._varying.update(step.results)
        self._steps.append(step)
        return step

    def _check(self, step: TorchCall, title: str) -> None:
        try:
            with no_grad(), np.errstate(all="ignore"):
                results = step.run(self._net, self.values.__getitem__)
        except (TypeError, ValueError, KeyError, IndexError) as error:
            raise _refusal(f"{title} with these arguments", f"Ours says: {error}") from None
        for ours, variable in zip(results, step.results, strict=True):
            if step.name in RANDOM:
                self.drawn[variable] = self.values[variable]
            elif differs(ours, self.values[variable]):
                raise _refusal(title, "Ours gives another result on the example.")

    def _cast(self, x: TorchValue, dtype: str) -> TorchValue:
        """NumPy would widen a float32 that meets an integer array, where PyTorch does not."""
        value = self.values[x]
        if not isinstance(value, np.ndarray) or value.dtype == dtype:
            return x
        return self._add("to", (x, dtype), {}, [value.astype(dtype)]).results[0]

    def _define(self, value: Any) -> TorchValue:
        variable = TorchValue(len(self.values))
        if isinstance(value, torch.Tensor):
            self._seen[id(value)] = variable, value._version, value
            value = array_of(value)
        self.values.append(value)
        return variable

    def _encode(self, given: Any, title: str) -> Any:
        """Return arguments as plain data, with a variable for each tensor and size."""

        def encoded(x: Any) -> Any:
            if isinstance(x, (Size, torch.Tensor)):
                return x.variable if isinstance(x, Size) else self._variable_of(x)
            return None if isinstance(x, torch.device) else str(x).removeprefix("torch.")

        given = replaced(given, (Size, torch.Tensor, torch.dtype, torch.device), encoded)
        given = replaced(given, (np.generic, np.ndarray), lambda x: x.tolist())
        for x in trees.flatten(given):
            if not isinstance(x, (int, float, str, slice, type(...), type(None))):
                raise _refusal(f"{title} with a {type(x).__name__}", "Use tensors and numbers.")
        return given

    def _variable_of(self, x: Any) -> TorchValue:
        if isinstance(x.grad_fn, torch.autograd.function.BackwardCFunction):
            raise _refusal(f"the result of {x.grad_fn.name()}", "Write its rule with tg.primitive.")
        if id(x) not in self._seen:
            path, transposed = self._members.places.get(id(x)) or (self._constant(x), False)
            value = array_of(x).T if transposed else x
            (variable,) = self._add("member", (path,), {}, [value]).results
            if isinstance(x, torch.nn.Parameter):
                self._varying.add(variable)
            if transposed:
                self._add("t", (variable,), {}, [x])
        variable, edits, _ = self._seen[id(x)]
        if x._version != edits:
            raise _refusal("a tensor that was changed through a view of it", "Build a new tensor.")
        return variable

    def _constant(self, x: Any) -> str:
        if x.requires_grad:
            raise _refusal(
                "a tensor with a gradient that is no part of the model",
                "Make a weight a Parameter of the model, and pass any state in as an input.",
            )
        value, constants = array_of(x), self._net.torch_constants
        for k, known in enumerate(constants):
            if known.dtype == value.dtype and np.array_equal(known.data, value, equal_nan=True):
                return f"torch_constants.{k}"
        constants.append(Buffer(value, f"constant{len(constants)}", requires_grad=False))
        return f"torch_constants.{len(constants) - 1}"


def _leaves(result: Any) -> list[Any]:
    if isinstance(result, (tuple, list)):
        return [leaf for part in result for leaf in _leaves(part)]
    return [] if result is None else [result]
