"""Reinforcement learning: targets, Q-function forms, online learners and DQN.

Read ``targets``, ``qfunctions``, ``traces`` and ``learners`` for the lecture's methods, and
``stream`` for their stable form. For DQN read ``dqn``, then ``actor``, ``replay``,
``replay_learner`` and ``model_selection``.
"""

from tinygrad_rl.rl.dqn import DQN
from tinygrad_rl.rl.encoder import Encoder
from tinygrad_rl.rl.environments import make_env
from tinygrad_rl.rl.evaluation import Evaluation, evaluate
from tinygrad_rl.rl.learners import QLearner, SarsaLearner, TDLearner
from tinygrad_rl.rl.online import OnlineAgent
from tinygrad_rl.rl.prioritized import PrioritizedReplay
from tinygrad_rl.rl.qfunctions import PerActionQ, QFunction, QNetwork, QTable, StateActionQ, VTable
from tinygrad_rl.rl.replay import ReplayBuffer
from tinygrad_rl.rl.settings import DQNSettings
from tinygrad_rl.rl.stream import StreamQ
from tinygrad_rl.rl.targets import (
    double_q_target,
    expected_sarsa_target,
    lambda_return,
    n_step_target,
    q_target,
    sarsa_target,
    td_loss,
    td_target,
)

__all__ = [
    "DQN",
    "DQNSettings",
    "Encoder",
    "Evaluation",
    "OnlineAgent",
    "PerActionQ",
    "PrioritizedReplay",
    "QFunction",
    "QLearner",
    "QNetwork",
    "QTable",
    "ReplayBuffer",
    "SarsaLearner",
    "StateActionQ",
    "StreamQ",
    "TDLearner",
    "VTable",
    "double_q_target",
    "evaluate",
    "expected_sarsa_target",
    "lambda_return",
    "make_env",
    "n_step_target",
    "q_target",
    "sarsa_target",
    "td_loss",
    "td_target",
]
