"""Reinforcement learning: targets, Q-function forms, online learners and DQN."""

from tinygrad_rl.rl.qfunctions import PerActionQ, QFunction, QNetwork, QTable, StateActionQ, VTable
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
    "PerActionQ",
    "QFunction",
    "QNetwork",
    "QTable",
    "StateActionQ",
    "VTable",
    "double_q_target",
    "expected_sarsa_target",
    "lambda_return",
    "n_step_target",
    "q_target",
    "sarsa_target",
    "td_loss",
    "td_target",
]
