"""``save`` and ``load`` for models, optimizers, schedules and random generators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError, CheckpointError, DTypeError
from tinygrad_rl.nn.activations import ACTIVATIONS
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.optim.lr_scheduler import LRScheduler
from tinygrad_rl.training.checkpoint_file import FilePath, read_checkpoint, write_checkpoint
from tinygrad_rl.training.snapshots import generators_of

KIND = "state"
_LARGE = 10_000

# In the order of loading: a schedule sets its optimizer's lr, so it comes after it.
_ROLES: dict[str, type] = {
    "model": nn.Module,
    "parameter": Parameter,
    "optimizer": Optimizer,
    "schedule": LRScheduler,
    "generator": np.random.Generator,
}


def save(what: Any, path: FilePath) -> None:
    """Write a model, an optimizer or a schedule to one safetensors file, atomically.

    Several go in a tuple such as ``(net, opt)``, or in a dict, which may also hold generators
    and plain values: ``{"actor": actor, "critic": critic, "rng": rng, "epoch": 7}``.
    """
    named = _by_name(what, "save")
    state = {
        "entries": {name: _state_of(item) for name, item in named.items()},
        "objects": {name: _description(item) for name, item in named.items() if _role(item)},
        "single": _role(what) is not None,
    }
    write_checkpoint(path, state, kind=KIND)


def load(path: FilePath, into: Any = None) -> Any:
    """Set an object, or a tuple or dict of objects, from a file. If any does not fit, none changes.

    Return ``into``; for a dict, with the file's other entries added. With no ``into``, return the
    saved ``state_dict``, or a dict of them.
    """
    state = read_checkpoint(path, kind=KIND).state
    entries, objects = state["entries"], state["objects"]
    if into is None:
        return next(iter(entries.values())) if state["single"] else entries

    targets = []
    for name, target in _by_name(into, "load into").items():
        role = _role(target)
        if role is None:
            raise ArgumentError(f"Cannot load into {name!r}, which is a {type(target).__name__}.")
        if not isinstance(into, Mapping):  # with no names given, an object finds its entry by role
            alike = [key for key, saved in objects.items() if saved["role"] == role]
            name = alike[0] if len(alike) == 1 else name
        if name in entries:
            _check_description(path, objects.get(name), _description(target))
            targets.append((role, target, entries[name]))
            targets += _held_generators(target, objects.get(name, {}).get("generators", {}))
        elif into is target and not objects:  # the file came from save(net.state_dict(), path)
            targets.append((role, target, entries))
        else:
            raise CheckpointError(
                f"{path} has no entry {name!r}. It holds {list(entries)}: choose by name, as in "
                "into={name: net}."
            )
    _set_all(path, sorted(targets, key=lambda target: list(_ROLES).index(target[0])))
    return entries | dict(into) if isinstance(into, Mapping) else into


def _role(item: Any) -> str | None:
    return next((role for role, kind in _ROLES.items() if isinstance(item, kind)), None)


def _by_name(what: Any, action: str) -> Mapping[Any, Any]:
    if isinstance(what, Mapping) and not _role(what):
        return what
    items = what if type(what) in (tuple, list) else [what]
    named = {_role(item): item for item in items}
    if None in named or not named:
        raise ArgumentError(
            f"Cannot {action} {what!r:.60}. Write tg.save(net, path) and tg.load(path, into=net), "
            "with a model, an optimizer, a schedule or a dict of them. Agents have their own."
        )
    if len(named) < len(items):
        raise ArgumentError(
            f"To {action} several of one kind, name them: {{'actor': actor, 'critic': critic}}."
        )
    return named


def _held_generators(model: Any, saved: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Pair a model's generators with their saved states. The weights fit without them, too."""
    return [
        ("generator", rng, saved[place])
        for place, rng in generators_of(model).items()
        if place in saved and saved[place]["bit_generator"] == type(rng.bit_generator).__name__
    ]


def _state_of(item: Any) -> Any:
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    if isinstance(item, Tensor):
        return item.data
    return item.state_dict() if _role(item) else item


def _set_state(item: Any, state: Any) -> None:
    if isinstance(item, np.random.Generator):
        try:
            item.bit_generator.state = state
        except (TypeError, ValueError, KeyError) as error:
            raise ArgumentError(f"The entry is for another kind of generator: {error}.") from None
    else:
        (item.assign if isinstance(item, Parameter) else item.load_state_dict)(state)


def _adopted(state: Any) -> Any:
    """Wrap large arrays that no one else holds as Tensors, which a model takes with no copy."""

    def adopt(value: Any) -> Any:
        if getattr(value, "size", 0) < _LARGE:
            return value
        tensor = Tensor(0.0)
        tensor._array = value
        return tensor

    return {key: adopt(value) for key, value in state.items()} if isinstance(state, dict) else state


def _set_all(path: FilePath, targets: list[tuple[str, Any, Any]]) -> None:
    """Give each object its state. Each is set whole or not at all, so only earlier ones go back."""
    done = []
    try:
        for position, (role, target, state) in enumerate(targets, 1):
            before = _state_of(target) if position < len(targets) else None
            _set_state(target, _adopted(state) if role == "model" else state)
            done.append((target, before))
    except BaseException as error:
        for target, before in reversed(done):
            _set_state(target, before)
        if isinstance(error, (ArgumentError, DTypeError)):
            raise CheckpointError(f"{path} does not fit, so nothing was loaded. {error}") from None
        raise


def _description(item: Any) -> dict[str, Any]:
    """Return what the shapes of a state do not tell, yet decides what it means."""
    description: dict[str, Any] = {"role": _role(item), "class": type(item).__name__}
    if isinstance(item, nn.Module):
        description["activations"] = _activations(item)
        description["generators"] = {k: _state_of(rng) for k, rng in generators_of(item).items()}
    return description


def _activations(model: nn.Module) -> dict[str, str]:
    """Return the name of each built-in activation, by its path."""
    found = {}
    for path, module in model.named_modules():
        if type(module).__module__ == nn.ReLU.__module__:
            found[path] = type(module).__name__
        elif isinstance(module, nn.MLP):
            for attribute in ("activation", "output_activation"):
                for name, function in ACTIVATIONS.items():
                    if getattr(module, attribute) is function:
                        found[f"{path}.{attribute}".lstrip(".")] = name
    return {path: name.lower().replace("_", "") for path, name in found.items()}


def _check_description(path: FilePath, saved: dict[str, Any] | None, own: dict[str, Any]) -> None:
    if saved is None:
        return
    renamed = own["role"] in ("model", "parameter")  # their classes may be renamed or wrapped
    if saved["role"] != own["role"] or not (renamed or saved["class"] == own["class"]):
        raise CheckpointError(
            f"{path} holds the {saved['role']} {saved['class']}, which does not fit the "
            f"{own['role']} {own['class']}. Nothing was loaded."
        )
    for place, name in own.get("activations", {}).items():
        if (was := saved["activations"].get(place, name)) != name:
            raise CheckpointError(
                f"{path} holds a model with {was} at {place!r}, where this one has {name}. Nothing "
                "was loaded. To take the weights all the same, pass what tg.load(path) returns to "
                "load_state_dict."
            )
