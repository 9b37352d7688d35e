"""An agent as an experiment: the lecture's Q-learning, one transition at a time."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinygrad_rl import nn, rl
from tinygrad_rl.core import Parameter, Tensor, backpropagate, no_grad, seed_for
from tinygrad_rl.derivation import ElementGraph
from tinygrad_rl.derivation.quantities import Element
from tinygrad_rl.diagnosis import Finding, diagnose
from tinygrad_rl.drawing.picture import Slide
from tinygrad_rl.drawing.stepper.scene import Data
from tinygrad_rl.errors import DivergenceError
from tinygrad_rl.laboratory.experiment import Experiment, LabSettings
from tinygrad_rl.laboratory.gridworld import GridWorld
from tinygrad_rl.laboratory.td_slides import WeightChange, td_slides
from tinygrad_rl.laboratory.walk import Walk
from tinygrad_rl.laboratory.worlds import world_of
from tinygrad_rl.optim import SGD
from tinygrad_rl.rl.action_masks import masked
from tinygrad_rl.rl.agent import Agent
from tinygrad_rl.rl.encoded_q import EncodedQ
from tinygrad_rl.rl.environments import actions_of
from tinygrad_rl.typesetting.labels import number
from tinygrad_rl.watching import watch

#: A step size for networks that were made for another optimizer, which are mostly wide. With no
#: target network, three times as much can diverge on CartPole.
_CAUTIOUS_LR = 0.0001
#: Learning has diverged when Q is this many times what the rewards can add up to.
_DIVERGED = 100


def new_agent(env: Any = None, seed: int = 0) -> rl.OnlineAgent:
    """Return an agent that has learned nothing, in an environment or else in the gridworld."""
    from gymnasium.wrappers import TimeLimit

    rng = np.random.default_rng(seed)
    if env is None:
        env, lr, discount, epsilon = TimeLimit(GridWorld(), 30), 0.04, 0.7, 0.6
        net = nn.MLP([2, 32, 4], "tanh", init=0.04, dtype=np.float64, rng=rng)
        # Steep units, spread over the grid, tell its cells apart from the start.
        slopes, centres = rng.uniform(-3, 3, (2, 32)), rng.uniform(-1, 1, (2, 32)) * [[1.5], [1]]
        weight, bias, *_ = net.parameters()
        weight.assign(slopes)
        bias.assign(-(slopes * centres).sum(0))
    else:
        env, lr, discount, epsilon = rl.make_env(env), 0.01, 0.95, 0.2
        sizes = [rl.Encoder(env.observation_space).size, 32, len(actions_of(env))]
        net = nn.MLP(sizes, "tanh", dtype=np.float64, rng=rng)
    learner = rl.QLearner(net, SGD(net.parameters(), lr), discount, jit=False)
    return rl.OnlineAgent(env, learner, epsilon=epsilon, seed=seed)


def settings_of(agent: Agent) -> LabSettings:
    """Return the agent's own settings, as far as they hold for one transition at a time."""
    # The scale multiplies both δ and the slopes of Q.
    cautious = float(f"{_CAUTIOUS_LR / agent.q.scale.item() ** 2:.1g}")
    if isinstance(agent, rl.DQN):
        return LabSettings(cautious, 0.0, agent.settings.discount, float(f"{agent.epsilon:.2g}"))
    learner = agent.learner  # type: ignore[attr-defined]
    sgd = learner.optimizer
    lr, momentum = (sgd.lr, sgd.momentum) if isinstance(sgd, SGD) else (cautious, 0.0)
    return LabSettings(lr, momentum, learner.discount, agent.epsilon, learner.semi_gradient)


class _PackedQ(rl.QFunction):
    """An agent's Q-function, of states that its encoder has packed, in the units of the rewards."""

    def __init__(self, q: EncodedQ) -> None:
        self.form, self._unscaled, self._scale = q.form, q.unscaled, float(q.scale.item())

    def values(self, state: Any) -> Tensor:
        return self.value(state, None)

    def value(self, state: Any, action: Any) -> Tensor:
        values = self._unscaled(state, action)
        return values if self._scale == 1 else values * self._scale


class AgentExperiment(Experiment):
    """A copy of an agent's Q-function and world. One transition always waits for its update."""

    adjustable = ("lr", "momentum", "discount", "epsilon", "stop_gradient")
    score_name, scores_in_a_mean = "Return (running mean)", 30
    recorded_updates = 10_000
    #: What looks on since the reader last changed something or went back.
    _watch: Any

    def __init__(self, agent: Agent, settings: LabSettings) -> None:
        self.q = _PackedQ(copy.deepcopy(agent.q)).eval()
        self._weights = [p for p in self.q.parameters() if p.requires_grad]
        # Made with some momentum, it keeps the velocity that a later setting may need.
        self._sgd = SGD(self._weights, momentum=0.5)
        self._velocities = {p: self._sgd.state[p][0] for p in self._weights}
        self._changing = [*self._weights, *self._velocities.values()]
        self.adjust(settings)
        self._walk = Walk(agent)
        self._world = world_of(self._walk)
        self.transition = self._walk.step(self.values, settings.epsilon)
        self._largest_reward = 1.0
        self._first_size = float(np.abs(self.values(self.transition.state)).max())

    def adjust(self, settings: LabSettings) -> None:
        self.settings, self._watch = settings, None
        self._sgd.lr, self._sgd.momentum = settings.lr, settings.momentum
        self.learner = rl.QLearner(
            self.q,
            self._sgd,
            settings.discount,
            semi_gradient=settings.stop_gradient,
            jit=False,  # a compiled step rounds otherwise, and going back must give the same bits
        )

    def snapshot(self) -> Any:
        arrays, walk = [p.data for p in self._changing], self._walk.snapshot()
        return self.updates, self.transition, self._largest_reward, self.settings, arrays, walk

    def restore(self, snapshot: Any) -> None:
        self.updates, self.transition, self._largest_reward, settings, arrays, walk = snapshot
        if settings is not self.settings:
            self.adjust(settings)
        self._adopt(arrays)
        self._watch = None
        self._walk.restore(walk)

    def _adopt(self, arrays: Sequence[Any]) -> None:
        for p, array in zip(self._changing, arrays, strict=True):
            p.adopt(array)

    def values(self, state: Any) -> Any:
        """Return the Q-values of a packed state."""
        with no_grad():
            return self.q(state).data

    def _learn(self) -> float:
        now = self.transition
        self.learner.updates = self.updates  # for its message
        return self.learner.update(
            now.state,
            now.action,
            now.reward,
            now.next_state,
            now.terminated,
            next_mask=now.next_mask,
        )

    def advance(self) -> float | None:
        now, before = self.transition, [p.data for p in self._changing]
        self._largest_reward = max(self._largest_reward, abs(now.reward))
        bound = self._largest_reward / max(1 - self.settings.discount, 1e-3)
        if abs(delta := self._learn()) > _DIVERGED * max(bound, self._first_size):
            self._adopt(before)
            raise DivergenceError(
                f"Learning has diverged: update {self.updates + 1:,} has δ = {number(delta)}, "
                f"though these rewards allow no value beyond {number(bound)}. Each update "
                "overshoots further than the last. Go back to an earlier update, and lower the "
                "step size or the momentum."
            )
        self.updates += 1
        self.transition = self._walk.step(self.values, self.settings.epsilon)
        return now.total if now.ended else None

    def _preview(self, states: Sequence[Any]) -> tuple[dict[Tensor, Any], Any]:
        """Make the update, take all that it moves and some states' values, and take it back."""
        before = [p.data for p in self._changing]
        try:
            self._learn()
            return {p: p.data for p in self._changing}, np.array(list(map(self.values, states)))
        except DivergenceError:
            return {}, np.array(list(map(self.values, states)))
        finally:
            self._adopt(before)

    def updated(self) -> dict[Tensor, Any]:
        return self._preview([])[0]

    def output(self) -> Tensor:
        now = self.transition
        return self.q.value(now.state, now.action).named("Q")

    def can_edit(self, node: Tensor) -> bool:
        return node in self._velocities

    def assign(self, node: Tensor, value: Any) -> None:
        assert isinstance(node, Parameter)
        node.assign(value)
        self._watch = None

    def _target(self) -> tuple[Tensor, Tensor]:
        """Return the next state's values, and the target."""
        now, settings = self.transition, self.settings
        next_q = masked(self.q(now.next_state), now.next_mask)
        return next_q, rl.q_target(
            now.reward,
            next_q,
            now.terminated,
            settings.discount,
            semi_gradient=settings.stop_gradient,
        )

    def watching(self) -> Any:
        self._watch = self._watch or watch(self)
        return self._watch

    def findings(self) -> Sequence[Finding]:
        found = diagnose(rl.td_loss(self.output(), self._target()[1]))
        # That a unit is idle in one state says nothing.
        of_now = [finding for finding in found if finding.kind not in ("dead", "saturated")]
        of_run = self._watch.findings if self._watch else ()
        return list({finding.kind: finding for finding in (*of_run, *of_now)}.values())

    def update_slides(self, graph: ElementGraph, chosen: Element | None) -> list[Slide]:
        now, world, change = self.transition, self._world, None
        next_q, target = self._target()
        if chosen is not None and (p := chosen.quantity.node) in (updated := self.updated()):
            assert isinstance(p, Parameter)
            index, slope = chosen.index, None
            if not self.settings.stop_gradient:
                slopes = backpropagate(target, seed_for(target))
                slope = float(slopes[p][index]) if p in slopes else 0.0
            velocity = self._velocities[p]
            numbers = (float(x[index]) for x in (velocity.data, updated[velocity], updated[p]))
            change = WeightChange(chosen, graph.gradient(chosen), slope, *numbers)
        story = f"a = {world.actions[now.action]} ({'at random' if now.explored else 'greedy'})"
        if now.state.size <= 2:  # longer ones stand beside the world
            story = f"s = {world.written(now.state)}\n{story}, "
            story += f"r = {number(now.reward)}\ns′ = {world.written(now.next_state)}"
        else:
            story += f"\nr = {number(now.reward)}"
        best, goal = float(next_q.data.max()), float(target.item())
        return td_slides(story, now, self.settings, graph, best, goal, change)

    def world(self) -> Data:
        states = self._world.states(self.transition)
        values = np.array(list(map(self.values, states)))
        return self._world.shown(self.transition, values, self._preview(states)[1] - values)
