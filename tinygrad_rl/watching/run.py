"""``tg.watch``: the block around a training loop, and what it has seen."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tinygrad_rl.arguments import whole
from tinygrad_rl.core import Parameter, Tensor
from tinygrad_rl.core.modes import WATCH
from tinygrad_rl.core.parameter import parameter_list
from tinygrad_rl.diagnosis import Findings
from tinygrad_rl.errors import ArgumentError
from tinygrad_rl.nn import Module
from tinygrad_rl.optim import Optimizer
from tinygrad_rl.watching.hooks import Hooks
from tinygrad_rl.watching.measurements import Sample
from tinygrad_rl.watching.plot import plot_samples
from tinygrad_rl.watching.steps import SampledStep, StepCounter
from tinygrad_rl.watching.symptoms import Symptoms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: Beyond this many samples, every other one is dropped.
MOST_SAMPLES = 512
#: Sampling is spaced to take about this share of a long run.
_SHARE = 0.03


class Watch:
    """A ``with`` block that looks on while a network learns. It can be entered many times."""

    def __init__(
        self, net: Any, optimizer: Optimizer | None, target: Module | None, every: int | None
    ) -> None:
        paths = _paths(net, optimizer, target)
        #: The steps that were measured, oldest first.
        self.samples: list[Sample] = []
        self._counter = StepCounter([*paths])
        self._symptoms = Symptoms(paths, net, optimizer, target)
        self._every, self._spacing = every, 1
        self._hooks = self._own_hooks = Hooks([self])
        self._token: contextvars.Token[Any] | None = None
        self._is_agent = self._has_traces = False

    @property
    def steps(self) -> int:
        """How many updates of the weights have been seen."""
        return self._counter.steps + self._hooks.uncounted(self)

    @property
    def findings(self) -> Findings:
        """What is wrong, as of the latest sample. Each has the ``.step`` where it first showed."""
        root = self._symptoms.root
        # An agent handles the flags itself, so few or many ends are the environment's doing.
        found = [
            x for x in self._symptoms.findings if not (self._is_agent and x.kind == "done_flag")
        ]
        return Findings(Tensor(0.0) if root is None else root, found)

    def plot(self) -> Figure:
        """Draw the loss, and each layer's activations, gradients, updates and dead units."""
        if not self.samples:
            raise ArgumentError("There is nothing to plot yet. Train inside the with block first.")
        # A learner with traces differentiates its prediction, and has no loss.
        title = "Prediction" if self._has_traces else "Loss on the step's batch"
        return plot_samples(self.samples, self.findings, title)

    def __enter__(self) -> Self:
        if self._token is not None:
            raise ArgumentError("This watch is open already. Use one with block at a time.")
        outer = WATCH.get()
        if outer is not None:
            outer.count()
        self._hooks = self._own_hooks if outer is None else Hooks([*outer.listeners, self])
        self._token = WATCH.set(self._hooks)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        assert self._token is not None
        WATCH.reset(self._token)
        self._token, counter = None, self._counter
        self._hooks.count()
        counter.settle()
        # fit and the agents end on their best weights, which is no update to measure.
        for step in counter.ready if self.samples else ():
            step.after = None
        if counter.open is not None:
            counter.ready.append(counter.open)
            counter.open = None
        self._digest()
        self._apart(self._symptoms.review, counter.steps, counter.passes, not self._is_agent)
        if not (counter.passes or self._is_agent or error):
            warnings.warn(
                "tg.watch saw no backward() that reached this network, so it has checked nothing. "
                "Does the loop run inside the block, in this thread, and train this network?",
                stacklevel=2,
            )

    def _digest(self) -> None:
        counter = self._counter
        while counter.ready:
            step = counter.ready.pop(0)
            try:
                self._keep(self._apart(self._symptoms.add, step))
            except Exception as error:  # looking on must not end hours of training
                warnings.warn(f"tg.watch could not measure a step: {error!r}", stacklevel=2)
            self._apart(self._symptoms.review, step.number, max(counter.passes, step.number), False)
            counter.due = step.number + (self._every or _gap(step))

    def _keep(self, sample: Sample) -> None:
        if self.samples and sample.step < self.samples[-1].step + self._spacing:
            return
        self.samples.append(sample)
        if len(self.samples) > MOST_SAMPLES:
            self.samples = self.samples[::2]
            self._spacing = sample.step // len(self.samples)

    @staticmethod
    def _apart(function: Any, *args: Any) -> Any:
        """Call a function outside the loop's modes, where nothing counts its operations."""
        return contextvars.Context().run(np.errstate(all="ignore")(function), *args)

    def __repr__(self) -> str:
        return f"Watched {self.steps:,} steps, {len(self.samples)} sampled.\n{self.findings!r}"


def _gap(step: SampledStep) -> int:
    """Return the steps until the next sample: few at first, when most faults show.

    Costs are estimated in microseconds and not timed, so that a seeded run has the same findings.
    """
    nodes, elements = len(step.grads), sum(node.size for node in step.grads)
    eager = 3 * nodes + elements / 300
    one_step = 0.2 + elements / 3000 if step.is_compiled else eager
    sampling = 400 + 2 * eager + (1000 + 2 * eager) * step.is_compiled
    growing = step.number // 2 if step.number < 6 else step.number * (1 + step.is_compiled)
    return max(1, min(growing, round(sampling / one_step / _SHARE)))


def _paths(net: Any, optimizer: Optimizer | None, target: Module | None) -> dict[Parameter, str]:
    """Return the Parameters of the network and of the optimizer, each with a name of its own."""
    named: list[tuple[Any, Parameter]] = []
    if isinstance(net, Module):
        named = [*net.named_parameters()]
    elif isinstance(net, Mapping):
        named = [*zip(net, parameter_list(net.values()), strict=False)]
    elif isinstance(net, (Iterable, Tensor)):
        named = [(p.name, p) for p in parameter_list(net)]
    elif not (callable(net) and optimizer):
        raise ArgumentError(
            "watch needs a Module, a list of Parameters or an agent, as in tg.watch(net, opt), and "
            f"got {net!r:.60}."
        )
    paths: dict[Parameter, str] = {}
    taken: set[str] = set()
    targets = set(target.parameters() if target and named else ())
    for k, p in enumerate(optimizer.params if optimizer else ()):
        if p not in targets:
            # A layer's own name for its weight, such as w_1, would not say which network it is in.
            is_clear = not isinstance(net, Module) or type(p.name) is str
            named.append((p.name if is_clear else f"opt.params[{k}]", p))
    for name, p in named:
        is_free = name is not None and str(name) not in taken
        taken.add(paths.setdefault(p, str(name) if is_free else f"parameter {len(paths)}"))
    if not paths:
        raise ArgumentError(f"watch needs Parameters to look at, and {net!r:.60} has none.")
    return paths


def watch(
    net: Any,
    opt: Optimizer | None = None,
    target: Module | None = None,
    *,
    every: int | None = None,
) -> Watch:
    """Look on while a loop, ``fit`` or an agent trains a network. No result changes.

    ``net`` is a Module, a list of Parameters or an agent, and ``target`` a target network. Steps
    are sampled ever more rarely, or else ``every`` so many.

    >>> import tinygrad_rl as tg
    >>> w = tg.Parameter(1.0, name="w")
    >>> opt = tg.optim.SGD([w], lr=0.01)
    >>> with watch([w], opt) as run:
    ...     for _ in range(20):
    ...         (w * w).backward()
    ...         opt.step()
    >>> [(finding.kind, finding.step) for finding in run.findings]
    [('zero_grad', 2)]
    """
    learner = None if isinstance(net, Module) else getattr(net, "learner", None)
    if learner is not None:
        net, opt = getattr(net.q, "form", net.q), opt or learner.optimizer
        net, target = getattr(net, "net", net), target or getattr(learner, "target", None)
    if not isinstance(opt, Optimizer | None) or not isinstance(target, Module | None):
        raise ArgumentError(
            "watch takes a network, its optimizer and a target network, in that order, and got "
            f"opt={opt!r:.60} and target={target!r:.60}."
        )
    run = Watch(net, opt, target, None if every is None else whole("every", every))
    run._is_agent, run._has_traces = learner is not None, bool(getattr(learner, "trace_decay", 0))
    return run
