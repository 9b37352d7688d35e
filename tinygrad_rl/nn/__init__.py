"""Layers and losses. The names are PyTorch's wherever it has one."""

from typing import TYPE_CHECKING

from tinygrad_rl.core import Parameter
from tinygrad_rl.errors import advise_on_missing
from tinygrad_rl.nn import distributions, functional, init
from tinygrad_rl.nn.activations import (
    ELU,
    GELU,
    Identity,
    LeakyReLU,
    LogSoftmax,
    ReLU,
    Sigmoid,
    Sign,
    SiLU,
    Softmax,
    Softplus,
    Tanh,
)
from tinygrad_rl.nn.attention import MultiheadAttention
from tinygrad_rl.nn.batch_norm import BatchNorm1d, BatchNorm2d
from tinygrad_rl.nn.containers import (
    ModuleDict,
    ModuleList,
    ParameterDict,
    ParameterList,
    Sequential,
)
from tinygrad_rl.nn.criteria import (
    BCEWithLogitsLoss,
    CrossEntropyLoss,
    HalfSSELoss,
    HuberLoss,
    L1Loss,
    MSELoss,
    SmoothL1Loss,
)
from tinygrad_rl.nn.images import AvgPool1d, AvgPool2d, Conv1d, Conv2d, MaxPool1d, MaxPool2d
from tinygrad_rl.nn.layers import RBF, Dropout, Embedding, Flatten, LayerNorm
from tinygrad_rl.nn.linear import MLP, Linear, Perceptron
from tinygrad_rl.nn.losses import (
    binary_cross_entropy_with_logits,
    cross_entropy,
    half_sse_loss,
    huber_loss,
    l1_loss,
    mse_loss,
    smooth_l1_loss,
)
from tinygrad_rl.nn.module import Module
from tinygrad_rl.nn.pytorch.conversion import from_torch
from tinygrad_rl.nn.recurrent import GRU, LSTM
from tinygrad_rl.nn.substitution import (
    functional_call,
    parameters_to_vector,
    stack_parameters,
    vector_to_parameters,
)

__all__ = [
    "ELU",
    "GELU",
    "GRU",
    "LSTM",
    "MLP",
    "RBF",
    "AvgPool1d",
    "AvgPool2d",
    "BCEWithLogitsLoss",
    "BatchNorm1d",
    "BatchNorm2d",
    "Conv1d",
    "Conv2d",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "Flatten",
    "HalfSSELoss",
    "HuberLoss",
    "Identity",
    "L1Loss",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LogSoftmax",
    "MSELoss",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "ModuleDict",
    "ModuleList",
    "MultiheadAttention",
    "Parameter",
    "ParameterDict",
    "ParameterList",
    "Perceptron",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Sign",
    "SmoothL1Loss",
    "Softmax",
    "Softplus",
    "Tanh",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "distributions",
    "from_torch",
    "functional",
    "functional_call",
    "half_sse_loss",
    "huber_loss",
    "init",
    "l1_loss",
    "mse_loss",
    "parameters_to_vector",
    "smooth_l1_loss",
    "stack_parameters",
    "vector_to_parameters",
]

_INSTEAD = {
    "utils": "optim.clip_grad_norm_, optim.clip_grad_value_ and nn.parameters_to_vector",
    "softmax": "tg.softmax or nn.Softmax",
    "BCELoss": "BCEWithLogitsLoss, with no sigmoid before it",
    "NLLLoss": "CrossEntropyLoss, which gives the same on log probabilities",
}

if not TYPE_CHECKING:  # or a type checker would accept every name
    __getattr__ = advise_on_missing(__name__, _INSTEAD)
