"""A user's function as an experiment: gradient descent on the number that it returns."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor, apply, backpropagate, intercept
from tinygrad_rl.core.tensor import seed_for
from tinygrad_rl.derivation.derivation import require_graph
from tinygrad_rl.diagnosis import Finding, diagnose
from tinygrad_rl.errors import ArgumentError, DivergenceError
from tinygrad_rl.laboratory.copying import copy_with_variables
from tinygrad_rl.laboratory.experiment import Experiment, LabSettings
from tinygrad_rl.operation import Params, Primitive, Value
from tinygrad_rl.optim import SGD
from tinygrad_rl.state.recording import recorded
from tinygrad_rl.typesetting.labels import number

#: Descent has diverged when the output has grown so many times.
_DIVERGED = 1e6


def _copy_in_order(function: Callable[[], Any], memo: dict[int, Any]) -> Any:
    """Copy a function. Its leaves keep their order, by which those with no name are numbered."""
    twin = copy_with_variables(function, memo)
    for original in memo.get(id(memo), ()):  # where deepcopy keeps all that it has copied
        if isinstance(original, Tensor) and id(original) in memo:
            memo[id(original)].order = original.order
    return twin


class FunctionExperiment(Experiment):
    """Each run is of a fresh copy of the function, whose leaves get the lab's values.

    A leaf has the same key in every run: the identity of the tensor that it is a copy of or, if
    the function makes it anew, its name and shape and how many such came before it.
    """

    adjustable = ("lr", "momentum")
    score_name = "Output"
    recorded_updates = 10

    def __init__(self, function: Callable[[], Any], settings: LabSettings) -> None:
        self._function, self.settings = _copy_in_order(function, {}), settings
        #: Both are replaced and never edited, so that snapshots can share them.
        self._values: dict[Hashable, Any] = {}
        self._velocities: dict[Hashable, Any] = {}
        #: The output before the first update since the latest edit.
        self._start: float | None = None
        self._first_values: dict[Hashable, Any] = {}
        #: Leaves that copying could not reach, such as a class's attribute, each with a copy.
        self._shared: dict[Tensor, Tensor] = {}
        self._run()

    def _run(self) -> None:
        memo: dict[int, Any] = {}
        function = _copy_in_order(self._function, memo)
        keys: dict[Tensor, Hashable] = {x: k for k, x in memo.items() if isinstance(x, Tensor)}
        seen: Counter[Hashable] = Counter()
        twins: dict[Tensor, Tensor] = {}
        started = Tensor(0.0).order

        def own(x: Value) -> Value:
            if not isinstance(x, Tensor) or x.op is not None or x.stopped:
                return x
            if x.order < started and x not in keys:
                if x not in twins:
                    twins[x] = copy.copy(self._shared.setdefault(x, copy.copy(x)))
                    keys[twins[x]] = id(x)
                x = twins[x]
            elif x not in keys:
                seen[kind := (str(x.name), x.shape)] += 1
                keys[x] = kind, seen[kind]
            if x.order > started:  # at each use, since the function may assign to it in between
                self._overwrite(x, keys[x])
            return x

        def on_own_leaves(op: Primitive, operands: tuple[Value, ...], params: Params) -> Tensor:
            return apply(op, tuple(map(own, operands)), params)

        for leaf, key in keys.items():
            self._overwrite(leaf, key)
        with intercept(on_own_leaves):
            root = recorded(function, "lab")
        if not isinstance(root, Tensor):
            raise ArgumentError(f"lab draws one number, and got a {type(root).__name__} of them.")
        require_graph(root)
        # A network that the function makes anew must not get other random weights in the next run.
        made = {
            k: x.data for x, k in keys.items() if isinstance(x, Parameter) and x.order > started
        }
        self._first_values = made | self._first_values
        self._root, self._keys, self._ran_with = root, keys, self._values

    def _overwrite(self, leaf: Any, key: Hashable) -> None:
        """Only leaves that the lab made come here, so no graph of the user's can notice."""
        if (value := self._values.get(key, self._first_values.get(key))) is not None:
            Parameter.adopt(leaf, value)

    def output(self) -> Tensor:
        if self._ran_with is not self._values:
            self._run()
        return self._root

    def snapshot(self) -> Any:
        return self.updates, self.settings, self._values, self._velocities, self._start

    def restore(self, snapshot: Any) -> None:
        self.updates, self.settings, self._values, self._velocities, self._start = snapshot

    def can_edit(self, node: Tensor) -> bool:
        return node in self._keys and node.op is None and node.dtype.kind == "f"

    def assign(self, node: Tensor, value: Any) -> None:
        self._values, self._start = self._values | {self._keys[node]: value}, None

    def _steps(self) -> dict[Tensor, tuple[Any, ...]]:
        """Return new values and velocities: of the Parameters or, if none, of tracked leaves."""
        root = self.output()
        gradients = backpropagate(root, seed_for(root))
        leaves = [x for x in gradients if x in self._keys and x.requires_grad]
        sgd = SGD([Parameter(0.0)], self.settings.lr, self.settings.momentum)
        return {
            x: sgd.rule(x.data, gradients[x], self._velocities.get(self._keys[x], 0.0))
            for x in [x for x in leaves if isinstance(x, Parameter)] or leaves
        }

    def updated(self) -> dict[Tensor, Any]:
        return {leaf: new for leaf, (new, _) in self._steps().items()}

    def advance(self) -> float:
        steps, before = self._steps(), float(self._root.item())
        start = before if self._start is None else self._start
        if before > _DIVERGED * max(abs(start), 1):
            raise DivergenceError(
                f"Descent has diverged: the output has grown from {number(start)} to "
                f"{number(before)}, as each update overshoots further than the last. Go back to "
                "an earlier update, and lower the step size or the momentum."
            )
        new = {self._keys[x]: np.asarray(value, x.dtype)[()] for x, (value, _) in steps.items()}
        if not all(np.isfinite(value).all() for value in new.values()):
            raise DivergenceError(
                f"Update {self.updates + 1:,} would make a weight inf or NaN, so it was not made. "
                "Go back to an earlier update, and lower the step size or change the inputs."
            )
        self._values, self._start = self._values | new, start
        self._velocities = {self._keys[leaf]: velocity for leaf, (_, velocity) in steps.items()}
        self.updates += 1
        return before

    def findings(self) -> Sequence[Finding]:
        return diagnose(self.output())
