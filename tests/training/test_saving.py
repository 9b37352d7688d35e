import types
from pathlib import Path

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

VERSION_1 = Path(__file__).parent / "data" / "version_1.safetensors"
X = np.random.default_rng(0).normal(size=(6, 2))
Y = X[:, :1] * X[:, 1:]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


def mlp(seed, sizes=(2, 3, 1), activation="tanh", **settings):
    return nn.MLP(sizes, activation, rng=seed, **settings)


def assert_state(owner, state):
    np.testing.assert_equal(owner.state_dict(), state)


def test_a_file_of_version_1_opens():
    """It holds the lecture's reference network, and an Adam that has seen ∂Q/∂w once."""
    net = nn.MLP([2, 2, 1], "sigmoid", "sigmoid", dtype=np.float64)
    opt = optim.Adam(net.parameters())
    schedule = optim.lr_scheduler.ExponentialLR(opt, 0.5)
    rest = tg.load(VERSION_1, into={"net": net, "opt": opt, "schedule": schedule})

    assert net([1.0, 0.5]).item() == pytest.approx(0.592641211847, abs=1e-12)
    mean, mean_square = opt.state[net.layers[0].weight]
    assert mean.data[0, 0] == pytest.approx(0.2 * 0.038082034024)
    assert mean_square.data[0, 0] == pytest.approx(0.001 * 0.038082034024**2)
    assert (opt.lr, opt.betas, opt.state_dict()["0.steps"]) == (0.25, (0.8, 0.999), 1)
    schedule.step()
    assert opt.lr == 0.125
    assert rest["notes"] == {"best": -np.inf, "shape": (2, 1), "by_epoch": {1: None}, "name": "δ"}


@pytest.mark.parametrize("sizes", [(2, 3, 1), (200, 100)])
def test_a_model_comes_back_bit_for_bit(path, sizes):
    tg.save(saved := mlp(0, sizes), path)
    net = mlp(1, sizes)
    assert tg.load(path, into=net) is net
    assert_state(net, saved.state_dict())
    np.testing.assert_equal(tg.load(str(path)), saved.state_dict())


@pytest.mark.parametrize(
    "make", [optim.Adam, optim.AdamW, optim.RMSprop, lambda p, lr: optim.SGD(p, lr, 0.9)]
)
def test_training_goes_on_where_it_was(path, make):
    def start(seed, lr):
        opt = make((net := mlp(seed)).parameters(), lr)
        return net, opt, optim.lr_scheduler.ExponentialLR(opt, 0.9)

    def train(net, opt, schedule):
        tg.fit(net, X, Y, opt, schedule=schedule, epochs=5)

    train(*(first := start(0, 0.05)))
    tg.save(first, path)
    second = start(1, 0.7)
    tg.load(path, into=second[::-1])
    train(*first)
    train(*second)
    assert_state(second[0], first[0].state_dict())


def test_a_dict_holds_several_objects_and_plain_values(path):
    actor, critic, scale = mlp(0), mlp(1), tg.Parameter(2.0)
    tg.save({"actor": actor, "critic": critic, "scale": scale, "epoch": 7}, path)
    net, other_scale = mlp(2), tg.Parameter(0.0)
    loaded = tg.load(path, into={"critic": net, "scale": other_scale})
    assert_state(net, critic.state_dict())
    assert (other_scale.item(), loaded["epoch"]) == (2.0, 7)
    with pytest.raises(tg.CheckpointError, match="choose by name"):
        tg.load(path, into=net)


@pytest.mark.parametrize(
    "pack",
    [
        lambda net: net.state_dict(),
        lambda net: {"model": net.state_dict(), "epoch": 1},
        lambda net: {"net": net, "epoch": 1},
        lambda net: [optim.SGD(net.parameters()), net],
    ],
)
def test_a_model_finds_its_weights_however_they_were_saved(path, pack):
    tg.save(pack(saved := mlp(0)), path)
    assert_state(tg.load(path, into=mlp(1)), saved.state_dict())


def test_values_take_the_dtype_of_the_model(path):
    tg.save(saved := mlp(0, dtype=np.float64), path)
    weight = tg.load(path, into=mlp(1)).layers[0].weight.data
    np.testing.assert_array_equal(weight, saved.layers[0].weight.data.astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (mlp(1, (2, 3, 2)), r"layers.1.weight.*\(3, 2\).*\(3, 1\)"),
        (mlp(1, (2, 3, 1, 1)), r"Missing.*layers.2.weight"),
        (mlp(1, activation="relu"), "tanh at 'activation', where this one has relu"),
        (mlp(1, output_activation="sigmoid"), "None at 'output_activation'"),
        (optim.SGD(mlp(1).parameters()), "no entry 'optimizer'"),
    ],
)
def test_a_mismatch_is_refused_and_changes_nothing(path, other, message):
    tg.save(mlp(0), path)
    before = other.state_dict()
    with pytest.raises(tg.CheckpointError, match=message):
        tg.load(path, into=other)
    assert_state(other, before)


def test_other_activations_in_a_sequence_are_refused(path):
    tg.save(nn.Sequential(nn.Linear(2, 2), nn.ReLU()), path)
    with pytest.raises(tg.CheckpointError, match=r"ReLU.*Tanh"):
        tg.load(path, into=nn.Sequential(nn.Linear(2, 2), nn.Tanh()))


@pytest.mark.parametrize("make", [optim.AdamW, lambda params: optim.Adam(params[:2])])
def test_an_optimizer_that_does_not_fit_leaves_the_model_as_it_was_too(path, make):
    tg.save((saved := mlp(0), optim.Adam(saved.parameters())), path)
    before = (net := mlp(1)).state_dict()
    with pytest.raises(tg.CheckpointError, match="does not fit"):
        tg.load(path, into=(net, make(net.parameters())))
    assert_state(net, before)


def test_a_truncated_file_leaves_the_model_as_it_was(path):
    tg.save(mlp(0), path)
    path.write_bytes(path.read_bytes()[:-4])
    before = (net := mlp(1)).state_dict()
    with pytest.raises(tg.CheckpointError, match="truncated"):
        tg.load(path, into=net)
    assert_state(net, before)


def test_wrong_arguments_show_the_right_call(path):
    tg.save(net := mlp(0), path)
    for call, message in [
        (lambda: tg.save(path, net), r"tg.save\(net, path\)"),
        (lambda: tg.save((net, mlp(1)), path), "name them"),
        (lambda: tg.load(net, path), "path of a file"),
        (lambda: tg.load(path, into=nn.MLP), "into=net"),
        (lambda: tg.load(path, into={"model": 3}), "is a int"),
    ]:
        with pytest.raises(tg.ArgumentError, match=message):
            call()


def with_dropout(seed, bits=np.random.PCG64):
    rng = np.random.Generator(bits(seed))
    net = nn.Sequential(mlp(seed, (2, 8)), nn.Dropout(rng=rng), nn.Linear(8, 1, rng=seed))
    return net, optim.Adam(net.parameters(), lr=0.1), np.random.default_rng(seed)


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937, np.random.Philox])
def test_a_resumed_run_has_the_same_dropout_and_batches(path, bits):
    def train(net, opt, rng):
        return tg.fit(net, X, Y, opt, batch_size=2, epochs=3, rng=rng).loss

    train(*(first := with_dropout(0, bits)))
    tg.save(first, path)
    second = tg.load(path, into=with_dropout(1, bits))
    assert train(*second) == train(*first)
    assert_state(second[0], first[0].state_dict())


def test_a_refused_file_leaves_the_generators_alone(path):
    tg.save(with_dropout(0), path)
    net, opt, _ = with_dropout(1)
    before, weights = net[1].rng.bit_generator.state, net.state_dict()
    with pytest.raises(tg.CheckpointError, match="another kind of generator"):
        tg.load(path, into=(net, opt, np.random.Generator(np.random.MT19937(0))))
    assert net[1].rng.bit_generator.state == before
    assert_state(net, weights)


def test_dropout_gets_the_saved_generator_whatever_kind_it_had(path):
    tg.save(saved := with_dropout(0)[0], path)
    net = tg.load(path, into=with_dropout(1, np.random.MT19937)[0])
    assert net(X).tolist() == saved(X).tolist()


def test_a_file_of_weights_alone_warns_of_a_parameter_in_a_plain_object(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            self.layer = nn.Linear(1, 1, rng=0)
            self.extra = types.SimpleNamespace(gain=tg.Parameter(1.0))

    tg.save(Scaled().state_dict(), tmp_path / "weights")
    with pytest.warns(UserWarning, match="does not hold the arrays at 'extra'"):
        tg.load(tmp_path / "weights", into=Scaled())
