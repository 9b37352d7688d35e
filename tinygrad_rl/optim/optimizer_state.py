"""What an optimizer holds between steps, and its ``state_dict``."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from tinygrad_rl.arguments import check_keys, number
from tinygrad_rl.core import Parameter, Setting, Tensor
from tinygrad_rl.core.parameter import parameter_list
from tinygrad_rl.core.patches import Patchable
from tinygrad_rl.errors import ArgumentError, DTypeError
from tinygrad_rl.operation import Value
from tinygrad_rl.optim.groups import Group, Parameters, ParamGroup, step_size


def _order(saved: list[str], own: list[str]) -> list[int]:
    """Return where each of the own names is among the saved. Equal names keep their order."""
    for ours, theirs in ((own, saved), (_unwrapped(own), _unwrapped(saved))):
        if sorted(ours) == sorted(theirs):
            ranks = (sorted(range(len(own)), key=names.__getitem__) for names in (ours, theirs))
            return [position for _, position in sorted(zip(*ranks, strict=True))]
    raise ArgumentError(
        f"The state is for the Parameters {saved!s:.200}, and this optimizer has {own!s:.200}. To "
        "match them by position, delete the state's entry 'names'."
    )


def _unwrapped(names: list[str]) -> list[str]:
    """Drop the start that all paths share: a network may be inside another, or by itself."""
    while all("." in name for name in names) and len({n.partition(".")[0] for n in names}) == 1:
        names = [name.partition(".")[2] for name in names]
    return names


class OptimizerState(Patchable):
    """The Parameters in their groups, with the settings and the memory of each."""

    #: What the rule remembers for each Parameter, as arrays of its shape that start at 0.
    memory: tuple[str, ...] = ()
    #: Whether the rule also takes the number of this Parameter's step, counted from 1.
    counts_steps: ClassVar[bool] = False
    #: The attributes, besides ``lr``, that ``state_dict`` saves and ``repr`` shows.
    settings: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Parameters, lr: float) -> None:
        if isinstance(params, (set, frozenset)):
            raise ArgumentError(
                "A set has no order, so saved memory could go to the wrong Parameter. Pass a list."
            )
        is_many = isinstance(params, Iterable) and not isinstance(params, Tensor)
        given: Any = list(params) if is_many and not hasattr(params, "parameters") else params
        is_grouped = isinstance(given, list) and any(isinstance(x, Mapping) for x in given)
        groups = given if is_grouped else [{"params": given}]
        #: What a group takes if it does not say, where that is no longer the optimizer's attribute.
        self._defaults: dict[str, Any] = {"lr": number("lr", lr)}
        self._groups: list[Group] = []
        self._names: list[str] = []
        self._steps: dict[Parameter, Setting] = {}
        self._eager_steps = Setting(0)
        self.params: list[Parameter] = []
        self.state: dict[Parameter, list[Parameter]] = {}
        for group in groups:
            self._add_group(group, alone=len(groups) == 1)
        if not self.params:
            raise ArgumentError("An optimizer needs Parameters, and got none.")
        self._lr = self._groups[0].lr

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Also change some more Parameters, given as ``{"params": ..., "lr": ...}``."""
        self._add_group(param_group, alone=False)

    def _add_group(self, given: Any, *, alone: bool) -> None:
        if not isinstance(given, Mapping) or "params" not in given:
            raise ArgumentError(
                'A group is a dict such as {"params": net.parameters(), "lr": 0.1}, and got '
                f"{given!r:.60}."
            )
        settings = self._defaults | dict(given)
        params, lr = parameter_list(settings.pop("params")), number("lr", settings.pop("lr"))
        for p in params:
            if p.requires_grad and p.dtype.itemsize < 4:
                raise DTypeError(f"Small steps round away in {p.dtype}. Use float32 or float64.")
            if p in self.state:
                raise ArgumentError(f"The Parameter {p.name or p.shape} is in two groups.")
        group = Group(params, Setting(lr), lr)
        self._set_for(group, settings, alone=alone)
        self._groups = [*self._groups, group]
        self.params = self.params + params
        self._names += [str(getattr(p.name, "path", p.name or "")) for p in params]
        for p in params:
            zeros = np.zeros(p.shape, p.dtype)
            self.state[p] = [Parameter(zeros, requires_grad=False) for _ in self.memory]
        self._steps |= {p: Setting(0.0) for p in params if self.counts_steps}

    def _set_for(self, group: Group, settings: Mapping[str, Any], *, alone: bool = False) -> None:
        """Give a group settings of its own. Those of a sole group are the optimizer's."""
        if unknown := sorted(settings.keys() - {"name", *self.settings}):
            raise ArgumentError(
                f"A group of {type(self).__name__} can set {', '.join(('lr', *self.settings))} and "
                f"a name, and got {', '.join(unknown)}."
            )
        trial = copy.copy(self)  # a bad setting is refused by the copy
        for name, value in settings.items():
            setattr(trial, name, value)
        for name in settings:
            if name != "name" and (alone or self._groups == [group]):
                self._defaults.setdefault(name, getattr(self, name, getattr(trial, name)))
                setattr(self, name, getattr(trial, name))
            else:
                group.own = group.own | {name: getattr(trial, name)}

    @property
    def param_groups(self) -> list[ParamGroup]:
        """Each group as a dict, in which ``lr`` and the other settings can be read and set."""
        return [ParamGroup(self, group) for group in self._groups]

    def of(self, parameter: Parameter) -> Self:
        """Return this optimizer with the settings of one Parameter's group, to read them."""
        if len(self._groups) == 1:
            return self
        return self._with(next(g for g in self._groups if any(p is parameter for p in g.params)))

    def _with(self, group: Group) -> Self:
        """Return a twin that shares all memory, on which ``rule`` reads a group's settings."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _lr=group.lr, _groups=[group], **group.own)
        return twin

    @property
    def lr(self) -> float:
        """The step size, of the first group. It can be set between steps and in a compiled one."""
        return self._lr.value  # type: ignore[no-any-return]

    @lr.setter
    def lr(self, value: Value) -> None:
        value = step_size(value)
        if any(group.first_lr != self._groups[0].first_lr for group in self._groups):
            raise ArgumentError(
                "This optimizer's groups have different step sizes, which one lr would replace. "
                'Set group["lr"] for each group in opt.param_groups, or use a schedule.'
            )
        for group in self._groups:
            group.lr.value = value

    def _slots(self) -> dict[str, Parameter]:
        return {
            f"{index}.{name}": slot
            for index, p in enumerate(self.params)
            for name, slot in zip(self.memory, self.state[p], strict=True)
        }

    def _counters(self) -> dict[str, Setting]:
        return {f"{index}.steps": steps for index, steps in enumerate(self._steps.values())}

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the memory as NumPy values: ``lr``, ``0.mean``, ``0.steps``.

        With several Parameters, ``names`` says which is which, as lines of UTF-8. With
        several groups, ``0.group`` says where each is, and ``groups.1.lr`` is a group's setting.
        """
        text = "\n".join(self._names).encode()
        return {
            **({"names": np.frombuffer(text, np.uint8)} if self._needs_names() else {}),
            **{name: np.array(getattr(self, name)) for name in ("lr", *self.settings)},
            **{key: slot.data for key, slot in self._slots().items()},
            **{key: np.array(steps.value) for key, steps in self._counters().items()},
            **{key: np.array(value) for key, value in self._membership().items()},
            **{key: np.array(group[name]) for key, (group, name) in self._by_group().items()},
        }

    def _membership(self) -> dict[str, int]:
        numbers = [k for k, group in enumerate(self._groups) for _ in group.params]
        return {f"{i}.group": k for i, k in enumerate(numbers) if len(self._groups) > 1}

    def _by_group(self) -> dict[str, tuple[ParamGroup, str]]:
        return {
            f"groups.{k}.{name}": (group, name)
            for k, group in enumerate(self.param_groups if len(self._groups) > 1 else ())
            for name in ("lr", *self.settings)
        }

    def _needs_names(self) -> bool:
        return len(self.params) > 1 and bool(self.memory or self.counts_steps or self._groups[1:])

    def renumbered(self, state: Mapping[str, Any], order: Sequence[int]) -> dict[str, Any]:
        """Return a state with no names, in which Parameter k has the memory of ``order[k]``."""
        new = {str(old): str(k) for k, old in enumerate(order)}
        split = {key: str(key).partition(".") for key in state if key != "names"}
        return {new.get(k, k) + dot + rest: state[key] for key, (k, dot, rest) in split.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a ``state_dict``. If anything does not fit, nothing changes."""
        if isinstance(state, Mapping) and "names" in state:
            saved = np.asarray(state["names"], np.uint8).tobytes().decode().split("\n")
            state = self.renumbered(state, _order(saved, self._names))
        slots, counters = self._slots(), self._counters()
        membership, by_group = self._membership(), self._by_group()
        check_keys(self, state, ("lr", *self.settings, *slots, *counters, *membership, *by_group))
        if any(state[key] != k for key, k in membership.items()):
            raise ArgumentError("The state has the same Parameters, but in other groups.")
        of_groups = {key: np.asarray(state[key]).tolist() for key in by_group}
        for key, (_, name) in by_group.items():  # a bad setting is refused here
            if name == "lr":
                step_size(of_groups[key])
            else:
                setattr(copy.copy(self), name, of_groups[key])
        arrays = {s: s._like_me(state[key], f"The entry {key!r}") for key, s in slots.items()}
        numbers = {s: number(key, state[key]) for key, s in {"lr": self._lr, **counters}.items()}
        for owner in (copy.copy(self), self):  # a bad setting is refused by the copy
            for name in self.settings:
                setattr(owner, name, np.asarray(state[name]).tolist())
        for slot, array in arrays.items():
            slot.adopt(array)
        for setting, value in numbers.items():
            setting.value = value
        for key, (group, name) in by_group.items():
            if not np.array_equal(group[name], of_groups[key]):
                group[name] = of_groups[key]

    def __repr__(self) -> str:
        shown = "; ".join(
            ", ".join(f"{name}={group[name]}" for name in ("lr", *self.settings))
            for group in self.param_groups
        )
        return f"{type(self).__name__}({shown})"
