"""What ``explain`` works on: a new network or a trained agent, in one experience."""

import itertools
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

import numpy as np

from tinygrad_rl import nn, rl
from tinygrad_rl.cli import typed
from tinygrad_rl.core import Tensor, no_grad
from tinygrad_rl.errors import ArgumentError, LimitError

MOST_WEIGHTS, MOST_LAYERS = 20_000_000, 1000

#: The reference network of the lecture: w_1, b_1, w_2 and b_2.
_REFERENCE = ([[0.3, -0.2], [0.5, 0.4]], [0.1, -0.1], [[0.7], [-0.6]], [0.2])


@dataclass
class Scenario:
    """Q(state) for one action, and what followed. A reward of None means that is unknown."""

    description: str
    network: nn.Module
    state: Any
    #: Which of the network's outputs is Q, counted from 0.
    output: int
    lr: float
    discount: float
    reward: float | None = None
    next_q: float | None = None
    terminated: bool = False

    def q(self) -> Tensor:
        """Run the forward pass."""
        value: Tensor = self.network(self.state)[self.output]
        return value.named("Q")

    def best_value(self, state: Any) -> float:
        """Return the largest Q in a state."""
        with no_grad():
            return float(self.network(state).max())


def scenario_of(arguments: Namespace, origin: str = "") -> Scenario:
    """Return the scenario that the options describe. ``origin`` is what to call its weights."""
    scenario, read_state = (
        _agent(arguments) if arguments.checkpoint else _network(arguments, origin)
    )
    for name in ("lr", "discount", "reward"):
        if getattr(arguments, name) is not None:
            setattr(scenario, name, getattr(arguments, name))
    if arguments.next_state:
        scenario.next_q = scenario.best_value(read_state("--next-state", arguments.next_state))
    elif arguments.next_q is not None:
        scenario.next_q = arguments.next_q
    future_given = arguments.next_state or arguments.next_q is not None or arguments.terminated
    if future_given:
        scenario.terminated = arguments.terminated
    if (scenario.reward is None) != (scenario.next_q is None and not scenario.terminated):
        raise ArgumentError(
            "An experience needs --reward, and one of --next-state, --next-q and --terminated."
        )
    return scenario


def _refuse(arguments: Namespace, names: str, reason: str) -> None:
    for name in names.split():
        if getattr(arguments, name) is not None:
            raise ArgumentError(f"--{name.replace('_', '-')} {reason}.")


def _fill(option: str, words: list[str], parameters: list[Any]) -> None:
    """Give some Parameters the typed numbers, layer by layer and row by row."""
    values, sizes = typed.numbers(option, words), [p.size for p in parameters]
    if len(values) != sum(sizes):
        raise ArgumentError(
            f"{option} needs {sum(sizes):,} numbers for this network, layer by layer, and got "
            f"{len(values):,}."
        )
    for parameter, part in zip(parameters, np.split(values, np.cumsum(sizes)[:-1]), strict=True):
        parameter.assign(part.reshape(parameter.shape))


def _network(arguments: Namespace, called: str) -> tuple[Scenario, Any]:
    _refuse(arguments, "action", "is for a --checkpoint. Pick a network's output with --output")
    sizes = typed.sizes("--layers", arguments.layers) if arguments.layers else [2, 2, 1]
    weights = sum((m + 1) * n for m, n in itertools.pairwise(sizes))
    if weights > MOST_WEIGHTS or len(sizes) - 1 > MOST_LAYERS:
        raise LimitError(
            f"--layers allows {MOST_LAYERS:,} layers and {MOST_WEIGHTS:,} weights, and got "
            f"{len(sizes) - 1:,} layers with {weights:,}."
        )
    if (arguments.seed or 0) < 0:
        raise ArgumentError(f"--seed must be 0 or more, and got {arguments.seed}.")
    hidden = (arguments.activation or "sigmoid").strip().lower()
    last = arguments.output_activation or ("sigmoid" if hidden == "sigmoid" else "linear")
    if len(sizes) == 2:  # with no hidden layer, the one activation is the output's
        last = arguments.output_activation or hidden
    rng = np.random.default_rng(arguments.seed or 0)
    network = nn.MLP(sizes, hidden, last, dtype=np.float64, rng=rng)
    origin = f"weights from seed {arguments.seed or 0}"
    if arguments.weights:
        origin = "your weights"
        _fill("--weights", arguments.weights, [layer.weight for layer in network.layers])
    elif sizes == [2, 2, 1] and arguments.seed is None:
        origin = "the reference weights"
        for parameter, value in zip(network.parameters(), _REFERENCE, strict=True):
            parameter.assign(value)
    if arguments.biases:
        origin += " and your biases"
        _fill("--biases", arguments.biases, [layer.bias for layer in network.layers])

    def read_state(option: str, words: list[str]) -> list[float]:
        state = typed.numbers(option, words)
        if len(state) != sizes[0]:
            raise ArgumentError(
                f"{option} needs one number for each of the network's {sizes[0]} inputs, and got "
                f"{len(state)}."
            )
        return state

    usual = [1.0, 0.5] if sizes[0] == 2 else rng.uniform(-1, 1, sizes[0]).round(2)
    state = read_state("--input", arguments.input) if arguments.input else usual
    output = 1 if arguments.output is None else arguments.output
    if not 1 <= output <= sizes[-1]:
        raise ArgumentError(f"--output must be from 1 to {sizes[-1]}, and got {output}.")
    units = f"{last} units"
    if len(sizes) > 2 and hidden != last:
        units = f"{hidden} hidden units and {last} outputs"
    shape = "-".join(map(str, sizes)) if len(sizes) <= 12 else f"{len(sizes) - 1}-layer"
    which = f" Q is output {output}." if sizes[-1] > 1 else ""
    description = f"A {shape} network of {units}, with {called or origin}.{which}"
    return Scenario(description, network, state, output - 1, 0.5, 0.9, 1.0, 0.8), read_state


def _agent(arguments: Namespace) -> tuple[Scenario, Any]:
    _refuse(
        arguments,
        "layers activation output_activation seed weights biases",
        "cannot change a --checkpoint",
    )
    _refuse(arguments, "output", "is for a new network. Pick an agent's action with --action")
    agent = rl.DQN.load(arguments.checkpoint)

    def read_state(option: str, words: list[str]) -> Any:
        return agent.encoder.from_numbers(typed.numbers(option, words))

    if not arguments.input and not len(agent.replay):
        raise ArgumentError("This agent remembers no experience. Give a state with --state.")
    last = None if arguments.input else agent.replay[-1]
    state = (
        agent.encoder.from_packed(last.state) if last else read_state("--state", arguments.input)
    )
    actions, action, why = agent.actions, arguments.action, ""
    if action is None:
        action = actions[last.action] if last else agent.act(state)
        why = ", which it took there" if last else ", the greedy one"
    if action not in actions:
        raise ArgumentError(
            f"--action must be from {actions[0]} to {actions[-1]}, and got {action}."
        )
    where = f" of {agent.env_id}" if agent.env_id else ""
    which = "its last stored" if last else "the given"
    description = (
        f"An agent after {agent.steps:,} steps{where}, in {which} state. "
        f"Q is the value of action {action}{why}."
    )
    settings = agent.settings
    scenario = Scenario(
        description, agent.q, state, actions.index(action), settings.lr, settings.discount
    )
    if last and last.action == scenario.output:
        scenario.reward, scenario.terminated = float(last.reward), bool(last.terminated)
        scenario.next_q = scenario.best_value(agent.encoder.from_packed(last.next_state))
    return scenario, read_state
