"""A forward pass as a list of steps, and the Module that replays it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tinygrad_rl import trees
from tinygrad_rl.arguments import require
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError, ShapeError, UnsupportedError
from tinygrad_rl.nn.module import Module
from tinygrad_rl.nn.pytorch.equivalents import FUNCTIONS, RANDOM


class TorchValue(int):
    """The number of an input, or of a step's result."""

    def __repr__(self) -> str:
        return f"v{int(self)}"


def replaced(value: Any, kind: Any, new: Callable[[Any], Any]) -> Any:
    """Return arguments with each instance of a class replaced, also inside slices."""
    if isinstance(value, kind):
        return new(value)
    if isinstance(value, slice):
        return slice(*replaced((value.start, value.stop, value.step), kind, new))
    if isinstance(value, dict):
        return {key: replaced(x, kind, new) for key, x in value.items()}
    if isinstance(value, (tuple, list)):
        parts = [replaced(x, kind, new) for x in value]
        return parts if isinstance(value, list) else getattr(value, "_make", tuple)(parts)
    return value


def member_at(owner: Any, path: str) -> Any:
    """Return the layer or Parameter at a path such as ``blocks.0.norm``."""
    for key in path.split("."):
        if isinstance(owner, list):
            owner = owner[int(key)]
        else:
            owner = owner[key] if isinstance(owner, dict) else getattr(owner, key)
    return owner


class TorchCall(NamedTuple):
    """One call. Its name is a function's, or "layer", "member" or "expect"."""

    results: tuple[TorchValue, ...]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self, owner: "Converted", read: Callable[[TorchValue], Any]) -> list[Any]:
        """Return the results, given a way to read the variables."""
        args, kwargs = replaced((self.args, self.kwargs), TorchValue, read)
        if self.name == "member":
            return [member_at(owner, args[0])]
        if self.name == "expect":
            _expect(*args)
            return []
        if self.name == "layer":
            result = member_at(owner, args[0])(*args[1:], **kwargs)
        else:
            draws = {"rng": owner.torch_rng} if self.name in RANDOM else {}
            result = FUNCTIONS[self.name](*args, **kwargs, **draws)
        results = trees.flatten(result) if isinstance(result, (tuple, list)) else [result]
        if len(results) != len(self.results):
            raise ShapeError(
                f"The step `{self}` got {len(results)} results. Give the model inputs with as many "
                "axes as its example had, such as a batch of one: x[None]."
            )
        return results

    def __str__(self) -> str:
        given = [*map(repr, self.args), *(f"{key}={x!r}" for key, x in self.kwargs.items())]
        names = ", ".join(map(repr, self.results))
        return f"{names}{' = ' * bool(names)}{self.name}({', '.join(given)})"


def _expect(found: Any, example: Any, line: str) -> None:
    rule = (
        f"`{line}` took a size or a condition as a plain value, which was {example} in the example"
    )
    advice = "Convert the model again, with an example of this shape."
    if hasattr(found, "shape"):
        require(np.all(found == example), np.asarray(not example), rule, advice)
    elif found != example:
        raise ShapeError(f"{rule}, and is now {found}. {advice}")


class Program(NamedTuple):
    """The steps of a forward pass, between pytrees of variables."""

    inputs: tuple[Any, ...]
    dtypes: tuple[str, ...]
    steps: list[TorchCall]
    output: Any

    def run(self, owner: "Converted", args: tuple[Any, ...], known: Any = None) -> Any:
        """Return the output. A step whose results are ``known`` is not run."""
        if len(args) != len(self.inputs):
            raise ArgumentError(f"This model takes {len(self.inputs)} inputs, and got {len(args)}.")
        values = dict(known or {})
        for k, x in enumerate(trees.flatten_like(self.inputs, args)):
            # As in a layer, plain floats take the model's precision, and a Tensor keeps its own.
            is_kept = isinstance(x, Tensor) and x.dtype.kind == "f"
            dtype = self.dtypes[k] if self.dtypes[k].startswith("float") else None
            values[k] = x if is_kept else Tensor(x, dtype=dtype)
        for step in self.steps:
            if not (known and step.results and step.results[0] in known):
                values.update(zip(step.results, step.run(owner, values.__getitem__), strict=True))
        return replaced(self.output, TorchValue, values.__getitem__)

    def __str__(self) -> str:
        steps = [
            step._replace(args=step.args[:2]) if step.name == "expect" else step
            for step in self.steps
        ]
        return "\n".join([f"given {self.inputs}", *map(str, steps), f"return {self.output!r}"])


class Part(Module):
    """Holds the members of a PyTorch module whose steps are in the whole model's program."""

    #: The plain attributes of the original, whose values are written into the steps.
    _fixed: frozenset[str] = frozenset()

    def __init__(self, original: Any, members: dict[str, Any]) -> None:
        self._scope.kind = kind = type(original).__name__
        self._fixed = frozenset(x for x in vars(original) if x[0] != "_" and not hasattr(self, x))
        for name, member in members.items():
            if hasattr(type(self), name):
                raise UnsupportedError(f"Rename {kind}.{name}: our Module uses that name itself.")
            setattr(self, name, member)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed:
            raise UnsupportedError(
                f"The value of {name} was fixed when this {self._scope.kind} was converted. Set it "
                "in PyTorch and convert again, or make it a buffer there."
            )
        super().__setattr__(name, value)

    def forward(self, *args: Any) -> Any:
        raise UnsupportedError(
            f"This {self._scope.kind} runs only inside the model that it was converted with. To "
            "call it alone, give it to nn.from_torch itself."
        )

    def extra_repr(self) -> str:
        return f"from {self._scope.kind}"


class Converted(Part):
    """What ``from_torch`` returns for a model with a forward method of its own."""

    def __init__(self, original: Any, members: dict[str, Any], rng: np.random.Generator) -> None:
        super().__init__(original, members)
        self.torch_rng = rng
        #: The tensors that the forward pass uses, and that are no member of the model.
        self.torch_constants: list[Any] = []
        #: The steps as text. A checkpoint holds it, and so refuses another forward pass.
        self.torch_steps = ""
        self._programs: dict[bool, Program] = {}

    def __call__(self, *args: Any) -> Any:
        """Leave no note of the call, so that pictures show the layers and not one box."""
        return self.forward(*args)

    def forward(self, *args: Any) -> Any:
        """Take what the PyTorch model took, as arrays or Tensors."""
        return self._programs[self.training].run(self, args)
