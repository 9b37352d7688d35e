"""Walking a saved structure beside a model: data is set, and where code differs it is refused."""

import copy
import random
from collections import deque
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from tinygrad_rl import nn, trees
from tinygrad_rl.core import Tensor
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.state import contents
from tinygrad_rl.training.code_identity import names_used_by, same_code, spelling
from tinygrad_rl.training.description import (
    CONTAINERS,
    Node,
    describe,
    is_built_in,
    joined,
    keys_of,
    members_of,
)
from tinygrad_rl.training.plain_data import same, unpack

_ABSENT: Any = object()
#: Code that uses one of these can reach an attribute without naming it.
_INDIRECT = {"getattr", "vars", "__dict__", "children", "named_children", "modules"}


class Restorer:
    """Makes one model what a file describes, and adds to ``undo`` what takes each change back."""

    def __init__(self, model: nn.Module, undo: list[Callable[[], object]]) -> None:
        self._model, self._undo = model, undo
        #: Differences that may be harmless, for a warning.
        self.doubts: list[str] = []
        self._generators: dict[str, Any] = {}
        self._replaced: dict[int, tuple[Any, Any]] = {}

    def restore(self, value: Any, own: Node, saved: Node, path: str, fixed: bool = False) -> Any:
        """Return what takes the place of a value. Where the place is ``fixed``, only compare."""
        if "data" in saved and ("data" in own or value is _ABSENT):
            return self._data(value, unpack(saved["data"]), path, fixed)
        if "generator" in saved and ("generator" in own or value is None or value is _ABSENT):
            return self._generator(value, saved, path, fixed)
        if "parameter" in saved and "parameter" in own:
            if saved["parameter"] is not None:
                self._undo.append(partial(value.adopt, value.data))
                value.assign(saved["parameter"])
            return value
        if "tied" in saved and own == saved:
            return self._placed(value, self._replaced.get(id(value), (0, value))[1], path, fixed)
        if "name" in saved and "name" in own:
            self._check_code(own, saved, path)
            return self._with_parts(value, own, saved, path, fixed)
        if _is_inert(own) and _is_inert(saved):
            return value
        raise _mismatch(path, own, saved)

    def _placed(self, old: Any, new: Any, path: str, fixed: bool) -> Any:
        if fixed and new is not old:
            raise ArgumentError(
                f"It has {_brief(new)} at {path!r}, where this one has {_brief(old)}. A built-in "
                "layer's settings, and what a function or a library's object holds, must agree."
            )
        return new

    def _data(self, old: Any, new: Any, path: str, fixed: bool) -> Any:
        new = _in_dtype_of(old, new)
        if old is not _ABSENT and same(old, new):
            return old
        if not np.isscalar(old) and old is not None and old is not _ABSENT:
            twin = self._replaced.setdefault(id(old), (old, new))[1]
            new = twin if same(twin, new) else new  # two names for one array stay so
        return self._placed(old, new, path, fixed)

    def _generator(self, old: Any, saved: Node, path: str, fixed: bool) -> Any:
        """Set a generator in place if it is of the saved kind, and shared as the saved one was."""
        rng, state = self._generators.get(saved["first"]), saved["generator"]
        if rng is None:
            rng = _generator_for(state)
            bits = {type(getattr(x, "bit_generator", x)) for x in (rng, old)}
            if len(bits) == 1 and all(old is not used for used in self._generators.values()):
                rng = old
            self._undo.append(partial(contents.set_random_state, rng, contents.random_state(rng)))
            contents.set_random_state(rng, state)
            self._generators[saved["first"]] = rng
        return self._placed(old, rng, path, fixed)

    def _check_code(self, own: Node, saved: Node, path: str) -> None:
        """A class or a function may have been moved, and either renamed or edited."""
        title, verdict = own["name"], same_code(own.get("digest"), saved.get("digest"))
        if not verdict and spelling(title) != spelling(saved["name"]):
            raise _mismatch(path, own, saved)
        if verdict is False:
            if title.startswith("a lambda"):
                raise ArgumentError(f"It has another lambda at {path!r} than this model.")
            self.doubts.append(f"the code of {title} has changed")
        for name, (must_agree, crc) in saved.get("reads", {}).items():
            if own.get("reads", {}).get(name, (must_agree, crc))[1] != crc:
                change = f"{name}, which {title} reads from outside itself, has changed"
                if must_agree:
                    raise ArgumentError(f"It was saved with another value: {change}.")
                self.doubts.append(change)

    def _with_parts(self, value: Any, own: Node, saved: Node, path: str, fixed: bool) -> Any:
        mine, theirs = own.get("parts", {}), saved.get("parts", {})
        if ("late" in own) != ("late" in saved):  # nn.ReLU() and tg.relu are one activation
            if any(
                node["parts"] != _default_parts(node["name"])
                for node in (own, saved)
                if "late" in node
            ):
                raise _mismatch(path, own, saved)
            return value
        members = {"items": value.tolist()} if isinstance(value, np.ndarray) else members_of(value)
        keys = keys_of(value, members)
        is_module, is_container = isinstance(value, nn.Module), isinstance(value, CONTAINERS)
        # A container or a configuration may be another model's too, so it is replaced, not edited.
        copied = is_container or (contents.is_record(value) and not is_module)
        editable = contents.is_users(type(value)) and not isinstance(value, tuple)
        fixed = not is_module and (fixed or not (copied or editable))

        result = {}
        for key in [*theirs, *(key for key in mine if key not in theirs)]:
            place, name = joined(path, key), keys.get(key, key)
            old, node = members.get(name, _ABSENT), theirs.get(key, {})
            mark = len(self._undo)
            try:
                if key in theirs and (key in mine or "data" in node or "generator" in node):
                    is_fixed = fixed or key == "the steps" or _is_setting(value, key, old, node)
                    old = self.restore(old, mine.get(key, {}), node, place, is_fixed)
                elif isinstance(value, dict) and "data" in mine.get(key, {}) and not fixed:
                    continue
                else:
                    self._one_sided(value, key, own, saved, place)
            except ArgumentError:
                if not self._may_differ(value, key, [mine.get(key, {}), node]):
                    raise
                while len(self._undo) > mark:
                    self._undo.pop()()
                self.doubts.append(f"this model keeps its own {place!r}, which differs")
            if old is not _ABSENT:
                result[name] = old

        changes = {k: new for k, new in result.items() if new is not members.get(k, _ABSENT)}
        if not copied:
            for name, new in changes.items():
                _set(value, name, new)
                self._undo.append(partial(_set, value, name, members.get(name, _ABSENT)))
        elif changes or (is_container and list(result) != list(members) and not fixed):
            self._replaced[id(value)] = value, _rebuilt(value, result)
            return self._replaced[id(value)][1]
        return value

    @cached_property
    def _used(self) -> set[str]:
        return names_used_by(self._model)

    def _may_differ(self, owner: Any, key: Any, nodes: list[Node]) -> bool:
        """Tell whether an attribute only serves training, as a log or Dropout's rate does."""
        if isinstance(owner, nn.Dropout) and key == "p":
            return True
        if not isinstance(owner, nn.Module) or any(map(_holds_weights, nodes)):
            return False
        if is_built_in(owner):
            is_extra = key not in owner._declared and type(owner) not in (nn.Sequential, nn.Module)
        else:  # a built-in base may read any attribute, and with no forward so may any method
            base = next(kind for kind in type(owner).__mro__ if not contents.is_users(kind))
            is_extra = base is nn.Module and type(owner).forward is not base.forward
        return is_extra and self._used.isdisjoint({key, *_INDIRECT})

    def _one_sided(self, owner: Any, key: Any, own: Node, saved: Node, place: str) -> None:
        """Refuse a part that only one of the two has, unless it may be a note or a cache."""
        side = own if key in own["parts"] else saved
        node = side["parts"][key]
        is_note = "data" in node and not _holds_arrays(node["data"])
        harmless = not node or is_note or (key in side.get("late", ()) and "late" not in node)
        if isinstance(owner, CONTAINERS) or not harmless or hasattr(type(owner), key):
            raise _mismatch(place, own["parts"].get(key), saved["parts"].get(key))
        if node:
            self.doubts.append(f"only {'this model' if side is own else 'the file'} has {place!r}")


def _set(owner: Any, name: str, value: Any) -> None:
    delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def _is_setting(owner: Any, key: Any, value: Any, saved: Node) -> bool:
    """Tell whether a part says how a built-in layer was built, such as a stride."""
    if not is_built_in(owner) or isinstance(value, (np.ndarray, *contents.GENERATORS)):
        return False
    return key in owner._declared and "data" in saved


def _holds_weights(node: Node) -> bool:
    parts = node.get("parts", {}).values()
    return "parameter" in node or "tied" in node or any(map(_holds_weights, parts))


def _holds_arrays(packed: Any) -> bool:
    return any(isinstance(leaf, np.ndarray) for leaf in trees.flatten(packed))


def _is_inert(node: Node) -> bool:
    """Tell whether a node is, say, a logger or a path, or the None or text in place of one."""
    return not node or isinstance(node.get("data", 0), (str, type(None)))


def _default_parts(name: str) -> Node | None:
    kind = getattr(nn.activations, name, None)
    return describe(kind())["parts"] if isinstance(kind, type) else None


def _in_dtype_of(old: Any, new: Any) -> Any:
    """Give floats the model's precision, as its weights get."""
    if type(old) is not type(new) or not isinstance(new, (np.ndarray, np.generic, Tensor)):
        return new
    differs = old.dtype.kind == new.dtype.kind == "f" and old.dtype != new.dtype
    return new.astype(old.dtype) if differs else new


def _generator_for(state: Any) -> Any:
    if isinstance(state, tuple):
        return random.Random()
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    if state["bit_generator"] not in kinds:
        raise ArgumentError(f"It needs the bit generator {state['bit_generator']}. Import that.")
    wrapper = np.random.RandomState if "gauss" in state else np.random.Generator
    return wrapper(kinds[state["bit_generator"]]())


def _rebuilt(old: Any, members: dict[Any, Any]) -> Any:
    if isinstance(old, deque):
        return deque(members.values(), old.maxlen)
    if isinstance(old, (list, tuple)):
        return trees.with_children(old, members.values())
    new = copy.copy(old)
    if isinstance(new, dict):
        new.clear()
    for name, item in members.items():  # a dataclass may be frozen
        (new.__setitem__ if isinstance(new, dict) else partial(object.__setattr__, new))(name, item)
    return new


def _brief(value: Any) -> str:
    return "nothing" if value is _ABSENT else " ".join(repr(value).split())[:60]


def _summary(node: Node | None) -> str:
    match node:
        case {"data": packed}:
            return _brief(unpack(packed))
        case {"tied": path}:
            return f"the same object as at {path!r}"
        case {"name": name}:
            return str(name)
        case {"parameter": _}:
            return "a Parameter of its own"
        case {"generator": _}:
            return "a generator"
    return "nothing" if node is None else "another kind of object"


def _mismatch(path: str, own: Node | None, saved: Node | None) -> ArgumentError:
    place = repr(path) if path else "the top"
    return ArgumentError(
        f"It has {_summary(saved)} at {place}, where this one has {_summary(own)}."
    )
