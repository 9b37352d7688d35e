"""``check_module``: what every layer must do, as one test."""

import math
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.arguments import whole
from tinygrad_rl.checking import Fault, Report, check_grad
from tinygrad_rl.compiler import jit
from tinygrad_rl.core import Tensor, as_tensor, backpropagate, enable_grad
from tinygrad_rl.errors import ArgumentError, GradientError, TinygradError
from tinygrad_rl.nn import Module
from tinygrad_rl.ops.shapes import as_shape
from tinygrad_rl.state.isolation import Isolation
from tinygrad_rl.training import load, save


def check_module(
    make: Callable[[], Module],
    shape: int | Sequence[int],
    *,
    integers: int | None = None,
    order: int = 2,
    seed: int = 0,
) -> Report:
    """Test the module that ``make()`` returns, on a batch of examples of one ``shape``.

    Its gradients must be right up to ``order``, and reach every Parameter. After ``eval()`` no
    example may affect another. It must give the same compiled, and after ``save`` and ``load``.
    With ``integers=n``, the inputs are indices below n.

    Return a report, or raise a ``GradientError`` whose ``.report.faults`` has each failure.

    >>> from tinygrad_rl import nn
    >>> check_module(lambda: nn.Linear(3, 2), (3,)).passed
    True
    """
    if isinstance(make, Module) or not callable(make) or not isinstance(net := make(), Module):
        raise ArgumentError(
            "check_module needs a function that makes a new Module on each call, as in "
            f"check_module(lambda: nn.Linear(3, 2), (3,)), and got {make!r:.60}."
        )
    rng, example = np.random.default_rng(seed), as_shape(shape)
    # A batch size that no axis has, so that a mistaken axis cannot fit by chance.
    lengths = {*example, *(n for p in net.parameters() for n in p.shape)}
    size = (next(n for n in range(3, len(lengths) + 4) if n not in lengths), *example)
    dtype = next((p.dtype for p in net.parameters() if p.dtype.kind == "f"), np.dtype(float))
    x, other = (
        rng.normal(size=size).astype(dtype)
        if integers is None
        else rng.integers(whole("integers", integers), size=size)
        for _ in range(2)
    )
    report = Report(order)
    with Isolation(net), enable_grad(), np.errstate(all="ignore"):
        _outputs(net.train(), x)  # a layer may make its Parameters on its first call
        for p in net.parameters():  # gains of 1 and biases of 0 hide wrong gradients
            if p.requires_grad:
                p.assign(p.data + 0.1 * (np.std(p.data) or 1) * rng.normal(size=p.shape))
        _outputs(net, other)
        report.faults += _unreached(net, x)
        report.faults += _wrong_gradients(net, x, report, seed)
        report.faults += _mixing(net.eval(), x, other)
        for training in (True, False):
            if faults := list(_compiled_differs(net.train(training), x, other)):
                report.faults += faults
                break
        report.faults += _loaded_differs(net.eval(), make, x)
    if report.faults:
        failed = ", ".join(dict.fromkeys(fault.kind for fault in report.faults))
        report.failure = f"{type(net).__name__} fails these checks: {failed}."
    else:
        report.notes.append(
            "Every Parameter is reached, examples stay apart, and the output is the same compiled "
            "and after loading."
        )
    return report.or_raise()


def _fault(kind: str, message: str, variable: str = "") -> Fault:
    return Fault(kind, message, variable, math.nan, math.nan, variable=variable)


def _outputs(net: Callable[..., Any], x: Any) -> list[Tensor]:
    return [as_tensor(part) for part in trees.flatten(net(Tensor(x)))]


def _weighted_sum(outputs: Sequence[Tensor]) -> Tensor:
    """Return one number that every output counts for, each by another weight."""
    return as_tensor(sum((y * np.cos(np.arange(y.size)).reshape(y.shape)).sum() for y in outputs))


def _gap(first: Sequence[Any], second: Sequence[Any]) -> float:
    """Return the largest difference between two lists of arrays, or 0 if it is mere rounding."""
    if [np.shape(a) for a in first] != [np.shape(b) for b in second]:
        return math.inf
    pairs = [(as_tensor(a).data, as_tensor(b).data) for a, b in zip(first, second, strict=True)]
    scale = max(
        (np.max(abs(a * 1.0), initial=0, where=np.isfinite(a)) for a, _ in pairs), default=0
    )
    tolerance = 1e-4 if any(a.dtype == np.float32 for a, _ in pairs) else 1e-9
    for a, b in pairs:
        if not np.allclose(a, b, 0, tolerance * scale, equal_nan=True):
            return float(np.max(abs(a * 1.0 - b)))
    return 0.0


def _unreached(net: Module, x: Any) -> Iterator[Fault]:
    total = _weighted_sum(_outputs(net, x))
    grads = backpropagate(total, total.dtype.type(1)) if total.requires_grad else {}
    named = dict(net.named_parameters())
    for path, p in named.items():
        if p.requires_grad and p not in grads:
            message = f"No gradient reaches {path}. Is it unused, or read as .data or detached?"
            yield _fault("unreached", message, path)
    listed = set(named.values())
    for leaf in grads:
        if leaf.op is None and leaf.requires_grad and leaf not in listed:
            yield _fault(
                "unlisted",
                f"The output depends on a tracked Tensor of shape {leaf.shape} that is not in "
                "parameters(), so it would never learn. Make it a Parameter, once, in __init__.",
            )


def _wrong_gradients(net: Module, x: Any, report: Report, seed: int) -> Iterator[Fault]:
    weights = {path: p for path, p in net.named_parameters() if p.requires_grad}
    arrays = [x] if x.dtype.kind == "f" else []

    def function(x: Any = x) -> Any:
        return net(x)

    for training in (True, False) if arrays or weights else ():
        net.train(training)
        try:
            found = check_grad(function, *arrays, wrt=weights, order=report.order, seed=seed)
        except GradientError as error:
            found = error.report
            causes = " ".join(fault.message for fault in found.faults)
            variable = found.faults[0].element.partition("[")[0] if found.faults else ""
            yield _fault("gradient", f"{causes} {found.failure}".strip(), variable)
            return
        except ArgumentError as error:
            if "two results" not in str(error):
                raise
            yield _fault("random", str(error))
            return
        if training:
            report.checked, report.skips = found.checked, found.skips


def _mixing(net: Module, x: Any, other: Any) -> Iterator[Fault]:
    def outputs(batch: Any) -> list[Any]:
        return [y.data for y in _outputs(net, batch)]

    together = outputs(x)
    if gap := _gap(together, outputs(x)):
        message = f"After eval(), two calls differ by {gap:.3g}. Does it read self.training?"
        yield _fault("eval", message)
        return
    axes = [y.shape.index(len(x)) if len(x) in y.shape else None for y in together]
    if all(axis is None for axis in axes):
        shapes = ", ".join(str(y.shape) for y in together)
        message = f"A batch of shape {x.shape} gives shape {shapes}, with no axis of examples."
        yield _fault("mixing", message)
        return
    for k in range(len(x)):
        batch = np.concatenate([other[:k], x[k : k + 1], other[k + 1 :]])
        first, second = (
            [y.take(k, axis) for y, axis in zip(ys, axes, strict=True) if axis is not None]
            for ys in (together, outputs(batch))
        )
        if gap := _gap(first, second):
            yield _fault(
                "mixing",
                f"After eval(), the output for example {k} changes by {gap:.3g} when the other "
                "examples change. Look for a mean, max or softmax with no axis or with axis 0, "
                "or a reshape in place of a transpose.",
            )
            return


def _compiled_differs(net: Module, x: Any, other: Any) -> Iterator[Fault]:
    def step(batch: Any) -> list[Any]:
        outputs = _outputs(net, batch)
        net.zero_grad()
        if (total := _weighted_sum(outputs)).requires_grad:
            total.backward()
        return [y.data for y in outputs] + [p.grad for p in weights if p.grad is not None]

    def results(function: Callable[[Any], list[Any]]) -> list[Any]:
        with Isolation(net):
            return [*function(x), *function(other), *net.state_dict().values()]

    weights = net.parameters()
    eager = results(step)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "tg.jit is running this step eagerly")
            compiled = results(jit(step))
    except (TinygradError, Warning) as error:
        yield _fault("compiled", f"It cannot be compiled. {error}")
    else:
        if gap := _gap(eager, compiled):
            yield _fault("compiled", f"Compiled and eager results differ by {gap:.3g}.")


def _loaded_differs(net: Module, make: Callable[[], Module], x: Any) -> Iterator[Fault]:
    fresh = make()
    if fresh is net:
        raise ArgumentError("make must return a new Module on each call, and returned one twice.")
    try:
        with tempfile.TemporaryDirectory() as folder:
            save(net, path := Path(folder, "module.safetensors"))
            load(path, into=fresh)
    except TinygradError as error:
        yield _fault("saved", f"It cannot be saved and loaded. {error}")
        return
    with Isolation(net):
        saved = _outputs(net, x)
    if gap := _gap(saved, _outputs(fresh.eval(), x)):
        yield _fault(
            "saved",
            f"After save and load into a new module, the output differs by {gap:.3g}. Keep all "
            "that it depends on in Parameters or buffers, and not in a closure or a global.",
        )
