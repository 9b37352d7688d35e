import copy
import dataclasses
import functools
import random

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn
from tinygrad_rl.state.isolation import remember

X = np.float32([1, 2])


def twice(f):
    return lambda x: 2 * f(x)


HEADS = {
    "self": lambda net: lambda x: net.layer(x),
    "layer": lambda net: twice(net.layer),
    "nested": lambda net: twice(twice(net.layer.forward)),
    "default": lambda net: lambda x, w=net.layer.weight: x @ w,
    "keyword": lambda net: lambda x, *, held=(net.layer,): held[0](x),
    "method": lambda net: net.layer.forward,
    "partial": lambda net: functools.partial(lambda x, f: f(x), f=twice(net.layer)),
    "sequential": lambda net: nn.Sequential(lambda x: net.layer(x)),
}


class Headed(nn.Module):
    def __init__(self, head):
        self.layer = nn.Linear(2, 2, rng=0)
        self.head = head(self)

    def forward(self, x):
        return self.head(x)


@pytest.mark.parametrize("head", HEADS)
def test_a_deep_copy_computes_with_its_own_weights(head):
    net = Headed(HEADS[head])
    before, twin = net(X).data, copy.deepcopy(net)
    net.layer.weight.assign(np.zeros((2, 2)))
    np.testing.assert_array_equal(twin(X).data, before)
    twin.layer.weight.assign(twin.layer.weight.data * 2)
    np.testing.assert_allclose(twin(X).data, 2 * before)


def test_a_deep_copy_shares_what_a_function_captures_from_outside():
    log = []
    copy.deepcopy(Headed(lambda net: lambda x: log.append(1) or net.layer(x)))(X)
    assert log == [1]


@dataclasses.dataclass
class Statistics:
    total: np.ndarray
    count: int = 0


class Restless(nn.Module):
    def __init__(self):
        self.register_buffer("level", 0.0)
        self.statistics, self.log, self.dropout = Statistics(np.zeros(2)), [], nn.Dropout(rng=0)
        self.noise = [random.Random(0), np.random.RandomState(0)]

    def forward(self, x):
        self.level = self.level + 1
        self.statistics.total += x
        self.statistics.count += 1
        self.log.append(x)
        self.last = getattr(self, "last", 0) + sum(rng.random() for rng in self.noise)
        counts = self.statistics.count + len(self.log) + self.last + self.level
        return self.dropout(tg.Tensor(np.tile(self.statistics.total, 9))) + counts


def test_remember_puts_back_all_that_a_call_changes():
    net = Restless()
    restore, first = remember(net), net(X).tolist()
    for _ in range(2):
        assert net(X).tolist() != first
        restore()
        assert net(X).tolist() == first


@pytest.mark.parametrize("outputs", [2, 3])
def test_pytorch_weights_are_refused_until_they_are_transposed(outputs):
    torch = pytest.importorskip("torch")
    theirs = torch.nn.Sequential(torch.nn.Linear(2, outputs))
    ours = nn.Sequential(nn.Linear(2, outputs))
    with pytest.raises(tg.ShapeError, match="Transpose"):
        ours.load_state_dict(theirs.state_dict())
    for transposed in (lambda v: v.numpy().T, lambda v: v.t()):
        ours.load_state_dict({key: transposed(v) for key, v in theirs.state_dict().items()})
        np.testing.assert_allclose(ours(X).data, theirs(torch.tensor(X)).detach(), atol=1e-6)
