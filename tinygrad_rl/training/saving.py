"""``save`` and ``load`` for models, optimizers, schedules and random generators."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from tinygrad_rl import nn
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError, CheckpointError, DTypeError
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.optim.lr_scheduler import LRScheduler
from tinygrad_rl.training import layout_1
from tinygrad_rl.training.checkpoint_file import FilePath, read_checkpoint, write_checkpoint
from tinygrad_rl.training.description import Node, describe, members_of
from tinygrad_rl.training.restorer import Restorer

KIND, VERSION = "state", 2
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
        "objects": descriptions(named),
        "single": _role(what) is not None,
    }
    write_checkpoint(path, state, kind=KIND, version=VERSION)


def load(path: FilePath, into: Any = None) -> Any:
    """Set an object, or a tuple or dict of objects, from a file. If any does not fit, none changes.

    Return ``into``; for a dict, with the file's other entries added. With no ``into``, return the
    saved ``state_dict``, or a dict of them.
    """
    state = read_checkpoint(path, kind=KIND, version=VERSION).state
    entries, objects = state["entries"], state["objects"]
    if into is None:
        return next(iter(entries.values())) if state["single"] else entries

    targets = {}
    for name, target in _by_name(into, "load into").items():
        role = _role(target)
        if role is None:
            raise ArgumentError(f"Cannot load into {name!r}, which is a {type(target).__name__}.")
        if not isinstance(into, Mapping):  # with no names given, an object finds its entry by role
            alike = [key for key, saved in objects.items() if saved["role"] == role]
            name = alike[0] if len(alike) == 1 else name
        if name not in entries and into is target and not objects:
            entries = {name: entries}  # the file came from save(net.state_dict(), path)
        if name not in entries:
            raise CheckpointError(
                f"{path} has no entry {name!r}. It holds {list(entries)}: choose by name, as in "
                "into={name: net}."
            )
        targets[name] = target
    set_all(path, targets, entries, objects)
    return entries | dict(into) if isinstance(into, Mapping) else into


def descriptions(named: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return, for each object, what its ``state_dict`` does not tell, yet decides what it means."""
    found: dict[Any, Any] = {}
    for name, item in named.items():
        if role := _role(item):
            found[name] = {"role": role, "class": type(item).__name__}
        if role == "model":
            found[name]["structure"] = describe(item)
        elif role == "optimizer":
            found[name]["parameters"] = _places(item, named)
        elif role == "schedule":
            found[name]["structure"] = describe(_settings_of(item))
    return found


def set_all(
    path: FilePath,
    targets: Mapping[Any, Any],
    entries: Mapping[Any, Any],
    objects: Mapping[Any, Any],
) -> None:
    """Give each target the entry of its name. If one does not fit, all stay as they were."""
    roles = list(_ROLES)
    names = sorted(targets, key=lambda name: roles.index(_role(targets[name]) or ""))
    undo: list[Callable[[], object]] = []
    doubts = []
    try:
        for name in names:
            target, state, saved = targets[name], entries[name], objects.get(name, {})
            _check_class(target, saved)
            if isinstance(target, nn.Module):
                doubts += _set_model(target, state, saved, undo)
                continue
            undo.append(partial(_set_state, target, _state_of(target)))
            if "structure" in saved:
                doubts += _set_schedule(target, state, saved["structure"], undo)
            elif isinstance(target, Optimizer):
                now = _places(target, targets)
                was = saved.get("parameters") or layout_1.places(now, targets, entries)
                _set_optimizer(target, state, was, now)
            else:
                _set_state(target, state)
        if doubts:
            doubt = "; ".join(dict.fromkeys(doubts))
            warnings.warn(f"{path} may give other outputs than when saved: {doubt}.", stacklevel=3)
    except BaseException as error:
        for restore in reversed(undo):
            restore()
        if isinstance(error, (ArgumentError, DTypeError)):
            raise CheckpointError(f"{path} does not fit, so nothing was loaded. {error}") from None
        raise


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


def _settings_of(schedule: LRScheduler) -> nn.Module:
    """Return a schedule's settings as a model's attributes, to be saved and restored as those."""
    holder, others = nn.Module(), ("optimizer", "base_lr", "_count")
    vars(holder).update({name: x for name, x in vars(schedule).items() if name not in others})
    return holder


def _set_schedule(schedule: LRScheduler, state: Any, saved: Node, undo: list[Any]) -> list[str]:
    settings = _settings_of(schedule)
    restorer = Restorer(settings, undo)
    restorer.restore(settings, describe(settings), saved, "")
    undo.append(partial(vars(schedule).update, dict(vars(schedule))))
    vars(schedule).update(members_of(settings))
    schedule.load_state_dict(state)
    return restorer.doubts


def _check_class(target: Any, saved: Mapping[str, Any]) -> None:
    role, kind = _role(target), type(target).__name__
    by_name = role in ("optimizer", "schedule")  # a model's structure says more than its name
    if saved and (saved["role"] != role or (by_name and saved["class"] != kind)):
        raise ArgumentError(f"It holds the {saved['role']} {saved['class']}, not a {role} {kind}.")


def _uncopied(value: Any) -> Any:
    """Wrap a large array that nothing writes to as a Tensor, which a model takes with no copy."""
    if getattr(value, "size", 0) < _LARGE:
        return value
    holder = Parameter(0.0, requires_grad=False)
    holder.adopt(value)
    return holder


def _set_model(
    model: nn.Module, state: Any, saved: Mapping[str, Any], undo: list[Any]
) -> list[str]:
    """Set the weights and all else. Return the differences that may be harmless."""
    undo += [partial(p.adopt, p.data) for p in model._stored().values()]
    if isinstance(state, dict):
        state = {key: _uncopied(value) for key, value in state.items()}
    model.load_state_dict(state)
    try:
        if "structure" not in saved:
            return layout_1.restore_model(model, saved, undo)
        restorer = Restorer(model, undo)
        restorer.restore(model, describe(model), saved["structure"], "")
        return restorer.doubts
    except ArgumentError as error:
        raise ArgumentError(
            f"{error} To take the weights of a tg.save all the same, pass what tg.load(path) "
            "returns to load_state_dict."
        ) from None


def _places(optimizer: Optimizer, named: Mapping[Any, Any]) -> list[Any]:
    """Return where each Parameter is among the objects, as (name, path), or None."""
    places: dict[Parameter, Any] = {}
    for name in sorted(named, key=str):
        item = named[name]
        if isinstance(item, (nn.Module, Parameter)):
            held = item._stored() if isinstance(item, nn.Module) else {"": item}
            places |= {p: (name, path) for path, p in held.items()}
    return [places.get(p) for p in optimizer.params]


def _set_optimizer(optimizer: Optimizer, state: Any, was: list[Any], now: list[Any]) -> None:
    """Places in the file's own models tell apart even two networks that have the same paths."""
    if None not in was + now and isinstance(state, dict):
        if set(was) == set(now):
            state = optimizer.renumbered(state, [was.index(place) for place in now])
        elif optimizer.memory and {name for name, _ in was} == {name for name, _ in now}:
            odd = sorted({path for _, path in set(was) ^ set(now)})
            raise ArgumentError(f"Its optimizer and this one differ in the Parameters {odd}.")
    optimizer.load_state_dict(state)
