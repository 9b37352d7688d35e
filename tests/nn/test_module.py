import abc
import copy
import dataclasses
import inspect

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.MLP([2, 3], output_activation="tanh", rng=0)
        self.heads = nn.ModuleList()
        for seed in (1, 2):
            self.heads.append(nn.Linear(3, 1, False, rng=seed))
        self.extras = {"gain": [nn.Parameter(2.0)], "again": self.heads[0], "note": "text"}
        self.dropout = nn.Dropout(0.0)
        self.register_buffer("scale", 3.0)

    def forward(self, x):
        y = self.dropout(self.trunk(x))
        return sum(head(y)[0] for head in self.heads) * self.extras["gain"][0] * self.scale


PATHS = [
    "trunk.layers.0.weight",
    "trunk.layers.0.bias",
    "heads.0.weight",
    "heads.1.weight",
    "extras.gain.0",
]


def names(module):
    return [p.name for p in module.parameters()]


def test_parameters_are_found_in_attributes_lists_and_dicts_and_counted_once():
    net = Heads()
    assert [path for path, _ in net.named_parameters()] == PATHS
    assert list(net.state_dict()) == [*PATHS, "scale"]
    assert [path for path, _ in net.named_children()] == ["trunk", "heads.0", "heads.1", "dropout"]


def test_layers_are_numbered_in_their_own_network():
    net = Heads()
    assert names(net) == ["w_1", "b_1", "w_1", "w_2", "extras.gain.0"]
    q = net([1.0, 2.0])
    q.backward()
    assert tg.explain(q, "trunk.w_121").value == pytest.approx(net.parameters()[0].grad[1, 0], 1e-5)


def test_a_layer_set_later_is_numbered_and_a_given_name_is_kept():
    net = Heads()
    net.trunk.named("body")
    net.heads[1].weight = tg.Parameter(np.ones((3, 1)))
    net.last = nn.Linear(1, 1)
    net.last.bias = tg.Parameter([0.0], name="offset")
    assert names(net)[3:] == ["w_2", "extras.gain.0", "w_3", "offset"]
    assert names(net)[0].scope.name == "body"


def test_tied_weights_keep_one_name_and_add_their_gradients():
    net = nn.Sequential(nn.Linear(1, 1, False), nn.Linear(1, 1, False))
    net[1].weight = net[0].weight
    net[0].weight.assign([[3.0]])
    net([1.0]).backward()
    assert names(net) == ["w_1"]
    assert net[0].weight.grad.item() == 6


def test_a_module_may_point_back_at_its_owner():
    class Child(nn.Module):
        def __init__(self, owner):
            self.owner, self.layer = owner, nn.Linear(1, 1)

    class Owner(nn.Module):
        def __init__(self):
            self.child = Child(self)

    net = Owner()
    net.child.other = nn.Linear(1, 1)
    assert len(copy.deepcopy(net).parameters()) == 4
    assert "(owner): ..." in repr(net)
    assert names(net)[0].scope.parent.parent is None


def test_a_module_may_be_abstract_or_a_dataclass():
    class Base(nn.Module, abc.ABC):
        @abc.abstractmethod
        def forward(self, x): ...

    @dataclasses.dataclass
    class Net(Base):
        layer: nn.Linear

        def forward(self, x):
            return self.layer(x)

    assert len(nn.Sequential(Net(nn.Linear(1, 1))).parameters()) == 2
    with pytest.raises(TypeError, match="abstract"):
        Base()


def test_help_shows_the_arguments_of_a_layer():
    assert list(inspect.signature(nn.Linear).parameters)[:2] == ["in_features", "out_features"]


def test_repr_shows_the_structure():
    assert repr(Heads()).splitlines() == [
        "Heads(",
        "  (trunk): MLP(",
        "    activation=relu, output_activation=tanh",
        "    (layers.0): Linear(2, 3)",
        "  )",
        "  (heads.0): Linear(3, 1, bias=False)",
        "  (heads.1): Linear(3, 1, bias=False)",
        "  (extras.gain.0): Parameter of shape ()",
        "  (extras.again): Linear(3, 1, bias=False)",
        "  (dropout): Dropout(p=0.0)",
        "  (scale): Buffer of shape ()",
        ")",
    ]


def test_train_eval_and_apply_reach_every_module():
    net, visited = Heads(), []
    assert not any(module.training for module in net.eval().modules())
    assert all(module.training for module in net.train().modules())
    net.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Linear", "MLP", "Linear", "Linear", "Dropout", "Heads"]


def test_a_frozen_layer_stays_and_passes_gradients_on():
    net = nn.MLP([2, 2, 1], "tanh", rng=0)
    opt, before = optim.AdamW(net.parameters()), net.state_dict()
    net.layers[1].freeze()
    opt.minimize(net([1, 2]))
    moved = [
        (p.data != old).any() for p, old in zip(net.parameters(), before.values(), strict=True)
    ]
    assert moved == [True, True, False, False]
    opt.minimize(net.unfreeze()([1, 2]))
    assert net.layers[1].bias.item() != 0


def test_a_buffer_never_learns_and_can_be_set():
    net = Heads().unfreeze()
    net.scale = 5.0
    assert not net.scale.requires_grad
    assert net.state_dict()["scale"] == 5


def test_zero_grad_forgets_or_zeroes():
    net = nn.Linear(1, 1)
    net([1.0]).backward()
    net.zero_grad(set_to_none=False)
    assert net.bias.grad.tolist() == [0]
    net.zero_grad()
    assert net.bias.grad is None


def test_a_state_dict_is_a_snapshot_that_restores():
    net = Heads()
    state, before = net.state_dict(), net([1, 2]).item()
    optim.Adam(net.parameters(), lr=0.1).minimize(net([1, 2]))
    assert net([1, 2]).item() != before
    net.load_state_dict(state)
    assert net([1, 2]).item() == before


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"weight": np.ones((2, 3))}, r"Missing: \['bias'\]"),
        ({"weight": np.ones((2, 3)), "bias": np.ones(3), "x": 1}, r"Unexpected: \['x'\]"),
        ({"weight": np.ones((2, 3)), "bias": np.ones(2)}, r"'bias'.*needs shape \(3,\)"),
        ({"weight": np.ones((2, 3)), "bias": "text"}, "real numbers"),
        ("net.safetensors", "tg.load"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(state, message):
    net = nn.Linear(2, 3)
    before = net.state_dict()
    with pytest.raises(tg.TinygradError, match=message):
        net.load_state_dict(state)
    np.testing.assert_equal(net.state_dict(), before)


def test_a_loose_load_takes_what_matches_but_needs_one_match():
    net = nn.Linear(1, 1)
    net.load_state_dict({"bias": [4.0], "other": 1}, strict=False)
    assert net.bias.item() == 4
    with pytest.raises(tg.ArgumentError, match="does not fit"):
        net.load_state_dict({"net.bias": [1.0]}, strict=False)


def test_two_parameters_with_one_path_are_refused():
    net = nn.Module()
    net.table = {1: tg.Parameter(1.0), "1": tg.Parameter(2.0)}
    with pytest.raises(tg.ArgumentError, match="Two Parameters"):
        net.state_dict()


def test_a_parameter_cannot_be_replaced_by_a_plain_value():
    net = nn.Linear(1, 1)
    with pytest.raises(tg.UnsupportedError, match=r"\.weight\.assign"):
        net.weight = net.weight * 2


def test_sequential_names_its_tensors_as_an_mlp_does():
    mlp = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", rng=0)
    first, second = copy.deepcopy(mlp.layers)
    chain = nn.Sequential(first, nn.Sigmoid(), second, tg.sigmoid)
    assert list(chain.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert str(tg.explain(chain([1, 2])[0], "w_111")) == str(tg.explain(mlp([1, 2])[0], "w_111"))


def test_a_slice_of_a_sequential_shares_its_layers_and_leaves_their_numbers():
    net = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.Linear(3, 1))
    np.testing.assert_array_equal(net[2:](net[:2]([1, 2])).data, net([1, 2]).data)
    assert names(net[2:]) == ["w_2", "b_2"]
    assert names(net) == ["w_1", "b_1", "w_2", "b_2"]


def test_the_steps_of_a_sequential_can_be_named_added_and_replaced():
    net = nn.Sequential({"body": nn.Linear(2, 3), "act": np.tanh}).append(nn.Linear(3, 1))
    net.body = nn.Linear(5, 3)
    net[-1] = nn.Linear(3, 4)
    assert (len(net), net["body"], net(np.ones(5)).shape) == (3, net[0], (4,))
    assert names(net) == ["w_1", "b_1", "w_2", "b_2"]
    assert "(act): tanh" in repr(net)


@pytest.mark.parametrize(("step", "advice"), [(nn.ReLU, r"ReLU\(\)"), ([nn.ReLU()], r"\*layers")])
def test_sequential_says_how_to_mend_a_step(step, advice):
    with pytest.raises(tg.ArgumentError, match=advice):
        nn.Sequential(step)


def test_a_module_can_be_named_and_called_inside_its_own_init():
    class Probe(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(2, 3), nn.ReLU())
            self.named("probe").append(nn.Linear(self(np.zeros(2)).size, 1))

    assert [(name, name.scope.name) for name in names(Probe())[2:]] == [
        ("w_2", "probe"),
        ("b_2", "probe"),
    ]


def test_a_module_with_no_settings_refuses_an_input_in_their_place():
    with pytest.raises(TypeError):
        nn.Sigmoid(np.ones(2))


def test_a_pytorch_name_that_is_missing_points_to_ours():
    with pytest.raises(AttributeError, match=r"optim\.clip_grad_norm_"):
        nn.utils.clip_grad_norm_([], 1.0)


def test_the_step_that_a_pytorch_user_writes_compiles():
    def learn(wrap):
        net, criterion = Heads(), nn.MSELoss()
        opt = optim.Adam(net.parameters(), lr=0.1)

        @wrap
        def step(x, y):
            net.zero_grad()
            criterion(net(x), y).backward()
            optim.clip_grad_norm_(net.parameters(), 1.0)
            opt.step()

        for k in range(4):
            step(np.float32([k, 1]), np.float32(k))
        return net([1, 2]).item()

    assert learn(tg.jit) == pytest.approx(learn(lambda f: f), rel=1e-4)


@dataclasses.dataclass
class Pair:
    first: object
    second: object = None


class Box:
    def __init__(self, item):
        self.item = item


class Holding(nn.Module):
    def __init__(self, held):
        self.layer, self.held = nn.Linear(1, 1, rng=0), held


@pytest.mark.parametrize("hide", [Pair, Box, lambda x: {x}, lambda x: [Box({"a": Pair(x)})]])
@pytest.mark.parametrize("make", [lambda: tg.Parameter(1.0), lambda: nn.Linear(1, 1, rng=0)])
def test_a_parameter_that_would_never_learn_is_refused_with_its_place(hide, make):
    with pytest.raises(tg.UnsupportedError, match=r"at \.0\.held.* would never learn"):
        nn.Sequential(Holding(hide(make()))).parameters()


def test_a_plain_object_may_hold_members_frozen_networks_or_the_owner():
    net = Holding(Box(nn.Linear(1, 1, rng=0).freeze()))
    net.same = {net.layer.weight}
    net.agent = Pair(net, nn.Linear(1, 1, rng=0))
    assert [path for path, _ in net.named_parameters()] == ["layer.weight", "layer.bias"]
