"""How an optimizer takes a step. A subclass gives only its update rule."""

import warnings
from functools import partial

import numpy as np

from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.errors import ArgumentError, NoGraphError, ShapeError
from tinygrad_rl.operation import Operand, Value
from tinygrad_rl.optim.bundles import Bundling, Changes, Rule, in_blocks, in_dtype
from tinygrad_rl.optim.clipping import clip_grad_norm_
from tinygrad_rl.optim.optimizer_state import OptimizerState

_FLUSH_EVERY = 32
#: How far above the denormals memory is flushed, so that it does not reach them in between.
_FLUSH_MARGIN = 2**16


def _read_only(value: Value) -> Value:
    if type(value) is np.ndarray:
        value = value.view()
        value.setflags(write=False)
    return value


class Optimizer(OptimizerState):
    """Changes Parameters by their gradients.

    All that changes between steps is held in a Parameter or a Setting, where ``jit`` can see it.
    """

    def rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        """Return the new weights and the new memory, from the old ones and the gradient."""
        raise NotImplementedError(f"{type(self).__name__} needs a rule method.")

    def preview(self, parameter: Parameter, gradient: Value) -> tuple[Value, ...]:
        """Return what ``rule`` would make of a Parameter, and change nothing."""
        return self.of(parameter)._guarded_rule(parameter.data, gradient, *self._recall(parameter))

    def _guarded_rule(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        """Apply a rule that may be the user's, so that a slip in it cannot damage the model."""
        name = f"{type(self).__name__}.rule"
        try:
            results = self.rule(*map(_read_only, (w, g, *memory)))
        except ValueError as error:
            if "read-only" not in str(error):
                raise
            raise ArgumentError(
                f"{name} edits an array in place, which graphs and saved states still hold. "
                "Write m = m * 0.9, not m *= 0.9."
            ) from error
        results = tuple(results) if isinstance(results, (tuple, list)) else (results,)
        names = ("w", *self.memory)
        shapes = [getattr(value, "shape", type(value).__name__) for value in results]
        if shapes != [w.shape] * len(names):
            raise ShapeError(
                f"{name} must return the new {', '.join(names)}, each an array of shape {w.shape}, "
                f"and returned {shapes!r:.80}."
            )
        return tuple(v.data if isinstance(v, Tensor) else v for v in results)

    def _recall(self, parameter: Parameter) -> list[Value]:
        return [slot.data for slot in self.state[parameter]] + self._next_count(parameter)

    def _next_count(self, parameter: Parameter) -> list[Value]:
        return [self._steps[parameter].value + 1] if self.counts_steps else []

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, or set those that exist to 0."""
        for p in self.params:
            p._grad = None if set_to_none or p._grad is None else np.zeros(p.shape, p.dtype)[()]

    def step(self) -> None:
        """Update each Parameter that has a gradient and is not frozen."""
        learning = [p for p in self.params if p._grad is not None and p.requires_grad]
        if not learning and any(p.requires_grad for p in self.params):
            warnings.warn(
                "step() changed nothing: none of this optimizer's Parameters has a gradient. Was "
                "backward() called, and is it the optimizer of the network in the loss?",
                stacklevel=2,
            )
        changes: Changes
        if len(self._groups) == 1:
            changes = self._changes(learning, 1)
        else:
            changes, moving = [], set(learning)
            for k, group in enumerate(self._groups):
                members = [p for p in group.params if p in moving]
                changes = [*changes, *self._with(group)._changes(members, int(k == 0))]

        # By way of data and adopt, a small step would take up to a third longer.
        for slot, value in changes:
            slot._array = value
        if self.counts_steps:
            for parameter in learning:
                self._steps[parameter].value += 1

    def _changes(self, learning: list[Parameter], count: int) -> Changes:
        """Return the changes of one group. Only the first group adds to the count of steps."""
        if not self.memory and not self.counts_steps and hasattr(self.rule, "elementwise"):
            return [(p, in_dtype(self.rule(p._array, p._grad)[0], p)) for p in learning]
        if isinstance(self._lr.value, Operand) or isinstance(self.params[0]._array, Operand):
            # Under jit the flush is fused into the rule's loop, so every step can afford it.
            return self._one_by_one(self._rule_then_flush, learning)
        self._eager_steps.value += count
        return self._eager_changes(learning)

    def _one_by_one(self, rule: Rule, parameters: list[Parameter]) -> list[tuple[Parameter, Value]]:
        changes: list[tuple[Parameter, Value]] = []
        for p in parameters:
            values = rule(p._array, p._grad, *self._recall(p))
            changes += zip((p, *self.state[p]), [in_dtype(v, p) for v in values], strict=True)
        return changes

    def _eager_changes(self, learning: list[Parameter]) -> Changes:
        flush = not self._eager_steps.value % _FLUSH_EVERY
        if not hasattr(self.rule, "elementwise"):
            return self._one_by_one(
                self._rule_then_flush if flush else self._guarded_rule, learning
            )
        rule = self._rule_then_flush if flush else self.rule
        bundling = self._groups[0].bundling
        if bundling is None or not bundling.fits(learning):
            bundling = self._groups[0].bundling = Bundling(learning, self.state, self._steps)
        changes = (
            self._one_by_one(partial(in_blocks, rule), bundling.alone) if bundling.alone else []
        )
        for bundle in bundling.bundles:
            changes += bundle.run(rule, *self._next_count(bundle.params[0]))
        return changes

    def _rule_then_flush(self, w: Value, g: Value, *memory: Value) -> tuple[Value, ...]:
        """Apply the rule, and set memory that has all but decayed to 0.

        Where a gradient stays 0, as behind a dead ReLU, a running mean shrinks into the denormal
        numbers and sticks there, and many processors take far longer over those.
        """
        w, *kept = self._guarded_rule(w, g, *memory)
        return w, *[m * (abs(m) > float(np.finfo(m.dtype).tiny) * _FLUSH_MARGIN) for m in kept]

    def minimize(self, loss: Tensor, *, max_norm: float | None = None) -> None:
        """Do ``zero_grad()``, ``loss.backward()`` and ``step()``, and clip to a norm if given."""
        self._find_gradients(loss)
        if max_norm is not None:
            clip_grad_norm_(self.params, max_norm)
        self.step()

    def _find_gradients(self, loss: Tensor) -> None:
        if not isinstance(loss, Tensor):
            raise ArgumentError(
                f"minimize needs the loss as a Tensor, with its graph, and got {loss!r:.60}."
            )
        self.zero_grad()
        loss.backward()
        for p in self.params:
            if p._grad is not None:
                return
        raise NoGraphError(
            "The loss depends on none of this optimizer's Parameters, so nothing would learn. "
            "Were they frozen, or is it the optimizer of another network or an earlier copy?"
        )
