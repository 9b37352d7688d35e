"""Loading from files that describe less: those of layout 1, and a bare ``state_dict``."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn.activations import ACTIVATIONS
from tinygrad_rl.state import contents
from tinygrad_rl.training.description import is_built_in, joined, members_of


def restore_model(model: nn.Module, saved: Mapping[str, Any], undo: list[Any]) -> list[str]:
    """Check the built-in activations and set the generators. Return what the file lacks."""
    activations, generators = dict(_activations(model)), saved.get("generators", {})
    for place in sorted(activations.keys() | saved["activations"].keys()) if saved else ():
        was, now = saved["activations"].get(place), activations.get(place)
        if was != now and (was or isinstance(dict(model.named_modules()).get(place), nn.Module)):
            raise ArgumentError(
                f"It has {was or 'no activation'} at {place!r}, where this one has {now or 'none'}."
            )
    doubts, stored = [], set(model._stored().values())
    for path, module in model.named_modules():
        for name, value in members_of(module).items():
            place = joined(path, name)
            if isinstance(value, np.random.Generator) and place in generators:
                if generators[place]["bit_generator"] == type(value.bit_generator).__name__:
                    undo.append(
                        partial(contents.set_random_state, value, value.bit_generator.state)
                    )
                    value.bit_generator.state = generators[place]
            elif not is_built_in(module) and _has_unsaved_arrays(value, stored):
                doubts.append(f"it does not hold the arrays at {place!r}")
    return doubts


def _activations(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Yield each built-in activation by its path, as a module or as a function."""
    for path, module in model.named_modules():
        if type(module).__module__ == nn.ReLU.__module__:
            exact = getattr(module, "approximate", "") == "none"  # layout 1 had only the tanh GELU
            yield path, type(module).__name__.lower() + " (exact)" * exact
        for attribute, value in members_of(module).items():
            for name, function in ACTIVATIONS.items():
                if value is function and (function or isinstance(module, nn.MLP)):
                    yield joined(path, attribute), name.replace("_", "")


def _has_unsaved_arrays(value: Any, stored: set[Parameter]) -> bool:
    held = contents.reachable(value, lambda x: None if callable(x) else contents.parts(x))
    return any(
        isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x not in stored)
        for x in held.values()
    )


def places(now: list[Any], targets: Mapping[Any, Any], entries: Mapping[Any, Any]) -> list[Any]:
    """Return the order of a saved optimizer's Parameters, given that of the one to be set.

    One that follows its model's order came from ``parameters()``, and so did the saved one.
    """
    names = {place and place[0] for place in now}
    if len(names) != 1 or not isinstance(model := targets.get(name := names.pop()), nn.Module):
        return [None]
    own, saved, wanted = list(model._stored()), list(entries[name]), set(now)
    own_order, saved_order = (
        [(name, path) for path in paths if (name, path) in wanted] for paths in (own, saved)
    )
    return saved_order if now == own_order else [None]
