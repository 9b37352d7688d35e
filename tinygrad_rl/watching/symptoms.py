"""The faults that show only over many steps.

Some are events, and stay reported. Others say how things stand, such as that a weight has never
changed, and are withdrawn if that ends.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.diagnosis import Finding, diagnose
from tinygrad_rl.nn import Module
from tinygrad_rl.operation import Value
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.watching.measurements import Sample, Sampler
from tinygrad_rl.watching.step_size import StepSize
from tinygrad_rl.watching.steps import SampledStep
from tinygrad_rl.watching.td_targets import TDTargets

#: Of ``diagnose``'s findings, these depend on one batch too much to be held against a whole run.
_PASSING_KINDS = ("dead", "saturated", "vanishing", "exploding")
#: Nothing is said to stand still before so many steps.
_PATIENCE = 10
#: While a loop runs, its target network may just not be due yet.
_TARGET_PATIENCE = 2000
_DEAD_SHARE = 0.8
_MOST_NAMED = 4

# Why a weight never changed.
_NOT_HELD = (
    "the optimizer does not hold it. Make the optimizer from net.parameters() after the last "
    "layer is set, or freeze what should not learn."
)
_HOLDS_TARGET = (
    "the optimizer holds the target network's in its place. Make the optimizer from the "
    "parameters() of the network that predicts."
)
_NOT_REACHED = (
    "no gradient reaches it. Is it left out of forward, or cut off by detach(), .data or no_grad()?"
)
_FLAT = "its gradient is always 0. Look for dead units, a step function, or weights of 0 after it."
_NO_LR = "lr is 0."
_NO_STEP = (
    "it gets a gradient, but no update. Call opt.step() after backward() and before zero_grad()."
)
_LEFT_OUT = (
    "it gets a gradient, but no update changes it. Is it left out of the update, or set back?"
)


class Symptoms:
    """The findings of one run, from its samples."""

    def __init__(
        self,
        paths: Mapping[Parameter, str],
        net: Any,
        optimizer: Optimizer | None,
        target: Module | None,
    ) -> None:
        self.sampler, self._paths = Sampler(paths), paths
        self._optimizer, self._targets = optimizer, target.parameters() if target else []
        #: The graph of the first step.
        self.root: Tensor | None = None
        self._events: dict[str, Finding] = {}
        self._standing: dict[str, Finding] = {}
        self._start = {p: p.data for p in paths}
        self._step_size = StepSize(self._start, optimizer)
        self._unchanged = [p for p in paths if p.requires_grad]
        self._steepest: dict[str, float] = {}
        self._uncleared: tuple[int, set[Parameter]] = (0, set())
        self._target_values: list[Value] | None = [p.data for p in self._targets]
        self._td = TDTargets((net, target), next(iter(paths)))

    @property
    def findings(self) -> list[Finding]:
        """All that holds so far, in the order of their steps."""
        found = [*self._events.values(), *self._standing.values()]
        return sorted(found, key=lambda finding: (finding.step or 0, finding.kind == "non_finite"))

    def add(self, step: SampledStep) -> Sample:
        """Measure a step, and look for events in it."""
        sample = self.sampler.measure(step)
        self._step_size.add(step, sample)
        for path, size in sample.gradient.items():
            self._steepest[path] = max(self._steepest.get(path, 0.0), size)
        events = [*self._in_the_graph(step, sample), *self._forgotten_zero_grad(step)]
        events += self._td.add(step, sample)
        new = {x.kind: _at(x, step.number) for x in events if x.kind not in self._events}
        self._events = self._events | new  # a new dict, as another thread may be reading the old
        return sample

    def review(self, steps: int, passes: int, is_over: bool) -> None:
        """Work out how things stand."""
        self._unchanged = [p for p in self._unchanged if np.array_equal(p.data, self._start[p])]
        found = [*self._step_size.too_high(), *self._dead(), *self._td.too_large()]
        found += [*self._td.done_flags(steps), *self._unused_optimizer(steps)]
        found += self._stale_target(steps, _PATIENCE if is_over else _TARGET_PATIENCE)
        if is_over and "non_finite" not in self._events:
            found += self._ruined()
        if passes >= _PATIENCE and "non_finite" not in self._events:
            found += [*self._step_size.too_low(steps)] or self._never_changed(steps, passes)
        since = {key: finding.step for key, finding in self._standing.items()}
        keyed = {f"{x.kind} {id(x.node)}": x for x in found}
        self._standing = {k: _at(x, since.get(k) or max(steps, 1)) for k, x in keyed.items()}

    def _names(self, params: Sequence[Parameter]) -> str:
        if len(params) == len(self._paths) > 1:
            return "every Parameter"
        more = f" and {len(params) - _MOST_NAMED} more" * (len(params) > _MOST_NAMED)
        return ", ".join(self._paths[p] for p in params[:_MOST_NAMED]) + more

    # Events

    def _in_the_graph(self, step: SampledStep, sample: Sample) -> Iterator[Finding]:
        sizes = [*sample.gradient.values(), sample.loss if step.root.size == 1 else 0]
        is_broken = "non_finite" not in self._events and not math.isfinite(sum(sizes))
        if self.root is None or is_broken:
            for finding in diagnose(step.root):
                is_lasting = self.root is None and finding.kind not in _PASSING_KINDS
                if is_lasting or finding.kind == "non_finite":
                    yield finding
        self.root = step.root if self.root is None else self.root

    def _forgotten_zero_grad(self, step: SampledStep) -> Iterator[Finding]:
        if step.after is None:
            return
        moved = zip(self._paths, step.before, step.after, strict=True)
        now = {p for p, old, new in moved if new is not old and p in step.uncleared}
        # Once may be a gradient from before the loop.
        (number, earlier), self._uncleared = self._uncleared, (step.number, now)
        if twice := [p for p in self._paths if p in now and p in earlier]:
            yield Finding(
                "zero_grad",
                f"The .grad of {self._names(twice)} is not cleared between steps, so each update "
                "uses the sum of all gradients so far. Call opt.zero_grad() before backward(), or "
                "use opt.minimize(loss).",
                twice[0],
                step=number,
            )

    # How things stand

    def _ruined(self) -> Iterator[Finding]:
        """Compiled steps may have gone wrong since the last sample."""
        ruined = [
            p
            for p, old in self._start.items()
            if not np.isfinite(p.data).all() and np.isfinite(old).all()
        ]
        if ruined:
            yield Finding(
                "non_finite",
                f"By the end, {self._names(ruined)} had come to hold inf or NaN. Look for those in "
                "the data, or lower lr. With every=1, watch finds the step and the operation.",
                ruined[0],
            )

    def _never_changed(self, steps: int, passes: int) -> Iterator[Finding]:
        held = set(self._optimizer.params if self._optimizer else self._paths)
        steepest = max(self._steepest.values(), default=0)
        by_cause: dict[str, list[Parameter]] = {}
        for p in self._unchanged:
            slope = self._steepest.get(self._paths[p])
            if not p.requires_grad or self.root is None:
                continue
            if p not in held:
                cause = _NOT_HELD if held.isdisjoint(self._targets) else _HOLDS_TARGET
            elif slope is None:
                cause = _NOT_REACHED
            elif steepest and slope < 1e-5 * steepest and p.ndim < 2:
                continue  # as a bias before a normalisation, which has no effect
            elif slope == 0:
                cause = _FLAT
            elif self._optimizer is not None and not self._optimizer.lr:
                cause = _NO_LR
            elif len(self._unchanged) == sum(x.requires_grad for x in self._paths):
                cause = _NO_STEP
            else:
                cause = _LEFT_OUT
            by_cause.setdefault(cause, []).append(p)
        for cause, params in by_cause.items():
            count = f"{steps:,} steps" if steps else f"{passes:,} backward passes"
            each = "For each, " + cause if len(params) > 1 else cause[0].upper() + cause[1:]
            message = f"In {count}, the value of {self._names(params)} never changed. {each}"
            yield Finding("unchanged", message, params[0])

    def _unused_optimizer(self, steps: int) -> Iterator[Finding]:
        opt = self._optimizer
        if opt is None or not opt.memory or steps < _PATIENCE or not any(self._steepest.values()):
            return
        learning = {p for p in self._paths if p.requires_grad}.difference(self._unchanged)
        moved = [p for p in opt.params if p in learning]
        if moved and not any(slot.data.any() for p in moved for slot in opt.state[p]):
            yield Finding(
                "unused_optimizer",
                f"The weights have changed, but not by the {type(opt).__name__} that watch was "
                "given. If a new one is made for each step, it forgets its running means: make it "
                "once, before the loop.",
                moved[0],
            )

    def _stale_target(self, steps: int, patience: int) -> Iterator[Finding]:
        if shared := [p for p in self._targets if p in self._paths]:
            if len(shared) == len(self._targets):
                yield Finding(
                    "shared_target",
                    "The target network has the very Parameters that are learning, so it moves "
                    "with every step. Make it with copy.deepcopy(net).",
                    shared[0],
                )
            return
        if not self._target_values:
            return
        values = [p.data for p in self._targets]
        if steps <= 2:  # a copy at the very start is no update
            self._target_values = values
        elif not all(map(np.array_equal, values, self._target_values)):
            self._target_values = None
        elif steps >= patience:
            yield Finding(
                "stale_target",
                f"The target network was not updated in these {steps:,} steps, and until it is, "
                "values cannot spread beyond one step. If no update was due yet, all is well. "
                "Otherwise, check that target.load_state_dict(net.state_dict()) is reached.",
                self._targets[0],
            )

    def _dead(self) -> Iterator[Finding]:
        for p, path in self._paths.items():
            name, flags = self.sampler.idle.get(path, ("", np.zeros(1, bool)))
            if flags.mean() < _DEAD_SHARE:
                continue
            units, is_flat = tuple(map(int, np.flatnonzero(flags))), name in ("sigmoid", "tanh")
            mend = "start from smaller weights" if is_flat else "use leaky_relu"
            is_last = p is [p, *(x for x in self._paths if x.ndim > 1)][-1]
            output = f"If this is the output, and targets lie beyond its range, remove the {name}."
            lead = f"{output} Otherwise lower" if is_last else "Lower"
            yield Finding(
                "saturated" if is_flat else "dead",
                f"In the layer of {path}, {len(units)} of {len(flags)} units pass no gradient for "
                f"any recent example. {lead} lr, scale the inputs, or {mend}.",
                p,
                units,
            )


def _at(finding: Finding, step: int) -> Finding:
    return finding if finding.step else dataclasses.replace(finding, step=step)
