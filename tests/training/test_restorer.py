"""What is loaded is what was saved, or the load is refused and nothing has changed."""

import collections
import copy
import enum
import functools
import logging
import random
import sys
import types
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

import tinygrad_rl as tg
from tests.training.models import Config, Holder, TwoLayers, X, assorted
from tinygrad_rl import nn, optim

DATA = Path(__file__).parent / "data"
Pair = collections.namedtuple("Pair", "first second")
Mode = enum.Enum("Mode", "ADD MULTIPLY")

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


def noise(seed):
    return np.random.default_rng(seed).normal(size=2)


class Scaler:
    def __init__(self, seed):
        self.spread = noise(seed)


class Slotted:
    __slots__ = ("spread",)
    __init__ = Scaler.__init__


def linear(seed=0):
    return nn.Linear(2, 2, rng=seed)


RESTORED = {
    "array": lambda k: Holder(noise(k)),
    "tensor": lambda k: Holder(tg.Tensor(noise(k))),
    "number": lambda k: Holder(k + 0.5),
    "numpy scalar": lambda k: Holder(np.float32(k + 0.5)),
    "text": lambda k: Holder("ab" * (k + 1), len),
    "complex array": lambda k: Holder(noise(k) * 1j, np.imag),
    "nested": lambda k: Holder({3: [(noise(k), np.tanh)]}, lambda held: held[3][0][0]),
    "dataclass": lambda k: Holder(Config(noise(k)), lambda held: held.gain),
    "named tuple": lambda k: Holder(Pair(0, noise(k)), lambda held: held.second),
    "namespace": lambda k: Holder(types.SimpleNamespace(a=k + 1), lambda held: held.a),
    "object": lambda k: Holder(Scaler(k), lambda held: held.spread),
    "slots": lambda k: Holder(Slotted(k), lambda held: held.spread),
    "bytes": lambda k: Holder(b"ab" * (k + 1), len),
    "objects as keys": lambda k: Holder({Config(1): k + 1, Config(2): 5}, lambda h: h[Config(1)]),
    "hidden layer": lambda k: Holder(Config(linear(k)), lambda held: held.gain.weight[0]),
    "not fitted": lambda k: Holder(None if k else noise(0), lambda h: 1 if h is None else h),
    "log": lambda k: Holder([1.0] * (3 - k), len),
    "set": lambda k: Holder({1, k + 2}, max),
    "counter": lambda k: Holder(collections.Counter([k, k, 5]), lambda held: held[0] + 1),
    "generator": lambda k: Holder([np.random.default_rng(k)], lambda held: held[0].random()),
    "legacy generator": lambda k: Holder(np.random.RandomState(k), lambda held: held.normal()),
    "python generator": lambda k: Holder(random.Random(k), lambda held: held.random()),
    "order of a dict": lambda k: Holder(
        {name: linear(ord(name)) for name in ("ba" if k else "ab")},
        lambda held: next(iter(held.values())).weight[0],
    ),
    "built-in layers": assorted,
}


@pytest.mark.parametrize("kind", RESTORED)
def test_data_comes_back_wherever_the_model_keeps_it(path, kind):
    saved, net = RESTORED[kind](0), RESTORED[kind](1)
    assert copy.deepcopy(net)(X).tolist() != copy.deepcopy(saved)(X).tolist()
    tg.save(saved, path)
    tg.load(path, into=net)
    for _ in range(2):
        assert net(X).tolist() == saved(X).tolist()


class Square(nn.Module):
    def forward(self, x):
        return x * x


class Double(nn.Module):
    def forward(self, x):
        return x + x


def after(*steps):
    return lambda seed: nn.Sequential(Holder(noise(seed)), linear(seed), *steps)


def scaled(factor):
    return lambda x: x * factor


def two(tied):
    def make(seed):
        first, second = linear(seed), linear(seed + 1)
        return nn.Sequential(first, second, (first, second)[tied])

    return make


def ordered(*names):
    return lambda seed: nn.Sequential({name: linear(seed + ord(name)) for name in names})


def with_mode(mode):
    return lambda seed: Holder(mode, lambda held: held.value + 1.0)


REFUSED = {
    "one step fewer": (after(nn.Sigmoid()), after()),
    "a function fewer": (after(np.tanh), after()),
    "function": (after(np.tanh), after(tg.relu)),
    "slope": (after(nn.LeakyReLU(0.2)), after(nn.LeakyReLU(0.01))),
    "slope and function": (after(nn.LeakyReLU(0.2)), after(nn.functional.leaky_relu)),
    "axis": (after(nn.Softmax(0)), after(nn.Softmax(1))),
    "epsilon": (after(nn.LayerNorm(2, 0.1)), after(nn.LayerNorm(2))),
    "own module": (after(Square()), after(Double())),
    "lambda": (after(lambda x: x * 2), after(lambda x: x + 2)),
    "captured number": (after(scaled(2)), after(scaled(3))),
    "captured array": (after(scaled(noise(0))), after(scaled(noise(1)))),
    "partial": tuple(after(functools.partial(nn.functional.elu, alpha=a)) for a in (1.0, 2.0)),
    "method of an array": tuple(
        lambda seed, k=k: Holder(noise(k).dot, lambda dot: dot([1, 2])) for k in (0, 1)
    ),
    "fraction": tuple(lambda seed, k=k: Holder(Fraction(k, 3), float) for k in (1, 2)),
    "perceptron": (lambda seed: nn.Perceptron(2, 2), linear),
    "ties": (two(0), two(1)),
    "order of steps": (ordered("a", "b"), ordered("b", "a")),
    "enum": (with_mode(Mode.ADD), with_mode(Mode.MULTIPLY)),
}


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("kind", REFUSED)
def test_other_code_is_refused_and_nothing_changes(path, kind, way):
    saved, net = (make(seed) for seed, make in enumerate(REFUSED[kind][::way]))
    tg.save(saved, path)
    before = net(X).tolist()
    with pytest.raises(tg.CheckpointError, match=r"nothing was loaded\. It has"):
        tg.load(path, into=net)
    assert net(X).tolist() == before
    tg.load(path, into=saved)


def test_a_window_with_another_stride_is_refused(path):
    tg.save(nn.Conv2d(1, 1, 3, stride=2), path)
    with pytest.raises(tg.CheckpointError, match=r"\(2, 2\) at 'stride'.*\(1, 1\)"):
        tg.load(path, into=nn.Conv2d(1, 1, 3))


SOURCE = """
class {name}(nn.Module):
    def __init__(self, seed):
        self.layer, self.calls, self.logger = nn.Linear(2, 2, rng=seed), 0, logger
        self.act = lambda {x}: np.tanh({x})
    def forward(self, {x}):
        {doc}
        self.calls += 1
        self.last = self.act(self.layer({x}))
        return self.last * {gain}
"""


def defined(module, name="Net", x="x", doc="", gain=1, imports="", logger=None):
    scope = {"__name__": module, "nn": nn, "np": np, "logger": logger}
    exec(imports + SOURCE.format(name=name, x=x, doc=doc, gain=gain), scope)
    return scope[name]


def test_a_class_may_be_moved_renamed_documented_used_and_switched_to_eval(path):
    saved = defined("__main__", logger=logging.getLogger("training"))(0)
    output = saved(X).tolist()
    tg.save(saved, path)
    net = defined("models", "Renamed", "inputs", '"Text."', imports="import numpy as np")(1)
    tg.load(path, into=net.eval())
    assert (net.calls, net.training, net(X).tolist()) == (1, False, output)


def test_an_edited_class_loads_with_a_warning(path):
    tg.save(defined("models")(0), path)
    with pytest.warns(UserWarning, match="the code of Net has changed"):
        tg.load(path, into=defined("models", gain=2)(1))


def test_what_forward_reads_from_outside_is_compared(path):
    def make(features, gain):
        class Net(nn.Module):
            scale = gain

            def forward(self, x):
                return x @ features * self.scale

        return Net()

    tg.save(make(noise(0), 1), path)
    tg.load(path, into=make(noise(0), 1))
    with pytest.raises(tg.CheckpointError, match="features, which Net reads"):
        tg.load(path, into=make(noise(1), 1))
    with pytest.warns(UserWarning, match="scale, which Net reads"):
        tg.load(path, into=make(noise(0), 2))


def test_a_compiled_forward_is_the_same_model(path):
    saved = TwoLayers(0)
    saved.forward = tg.jit(saved.forward)
    tg.save(saved, path)
    assert tg.load(path, into=TwoLayers(1))(X).tolist() == TwoLayers(0)(X).tolist()


def test_weights_that_only_a_set_holds_are_not_lost_in_silence(path):
    with pytest.raises(tg.ArgumentError, match="Use a list"):
        tg.save(Holder({linear()}), path)


def test_an_activation_may_be_a_name_a_function_or_a_module_used_twice(path):
    tg.save(nn.MLP([2, 2, 2], "relu", "leaky_relu"), path)
    tg.load(path, into=nn.MLP([2, 2, 2], nn.ReLU(), nn.LeakyReLU()))
    tg.save(saved := nn.Sequential(act := nn.Tanh(), linear(), act), path)
    net = tg.load(path, into=nn.Sequential(nn.Tanh(), linear(1), np.tanh))
    assert net(X).tolist() == saved(X).tolist()


def test_an_array_that_the_file_lacks_is_refused_unless_it_was_set_later(path):
    class Optional(nn.Module):
        def __init__(self, **attributes):
            self.layer = linear()
            vars(self).update(attributes)

    tg.save(Optional(), path)
    with pytest.raises(tg.CheckpointError, match="nothing at 'mask'"):
        tg.load(path, into=Optional(mask=noise(0)))
    (net := Optional()).cache = noise(0)
    with pytest.warns(UserWarning, match="only this model has 'cache'"):
        tg.load(path, into=net)


def test_loading_leaves_alone_the_arrays_and_settings_that_others_share(path):
    tg.save(Holder(Config(noise(0))), path)
    config = Config(noise(1))
    net = tg.load(path, into=Holder(config))
    np.testing.assert_equal([net.held.gain, config.gain], [noise(0), noise(1)])


@pytest.mark.parametrize("shared", [True, False])
def test_layers_share_a_generator_as_the_saved_ones_did(path, shared):
    def make(shared):
        rng = np.random.default_rng(shared)
        return nn.Sequential(linear(), *[nn.Dropout(0.2, rng=rng if shared else k) for k in (1, 2)])

    tg.save(saved := make(int(shared)), path)
    assert tg.load(path, into=make(int(not shared)))(X).tolist() == saved(X).tolist()


def step(net, opt):
    opt.minimize((net(X) ** 2).sum())
    return net.state_dict()


def started(seed, order):
    net = TwoLayers(seed, order)
    return net, optim.Adam(net.parameters(), lr=0.1)


@pytest.mark.parametrize("way", ["together", "apart", "state_dict", "layout 1"])
def test_an_optimizers_memory_follows_the_names(path, way):
    step(*(saved := started(0, "ab")))
    loaded = started(1, "ba")
    if way == "together":
        tg.save(saved, path)
    if way in ("together", "layout 1"):
        tg.load(path if path.exists() else DATA / "version_1_two_layers.safetensors", into=loaded)
    for old, new in zip(saved, loaded, strict=True):
        if way == "apart":
            tg.save(old, path)
            tg.load(path, into=new)
        elif way == "state_dict":
            new.load_state_dict(old.state_dict())
    expected = step(*saved)
    for key, value in step(*loaded).items():
        np.testing.assert_allclose(value, expected[key], rtol=1e-5)


def test_memory_follows_each_of_two_networks_with_the_same_paths(path):
    def start(way):
        a, b = linear(0), linear(1)
        return {
            "a": a,
            "b": b,
            "opt": optim.Adam([p for m in (a, b)[::way] for p in m.parameters()]),
        }

    saved, loaded = start(1), start(-1)
    saved["opt"].minimize(saved["a"](X).sum())
    tg.save(saved, path)
    tg.load(path, into=loaded)
    means = [loaded["opt"].state[loaded[name].bias][0].tolist() for name in "ab"]
    assert means == [pytest.approx([0.6, 0.6]), [0, 0]]


def test_an_optimizer_of_other_parameters_or_of_a_set_is_refused(path):
    net = TwoLayers(0)
    tg.save((net, optim.Adam(net.a.parameters())), path)
    with pytest.raises(tg.CheckpointError, match=r"a\.weight"):
        tg.load(path, into=(net, optim.Adam(net.b.parameters())))
    with pytest.raises(tg.ArgumentError, match="set"):
        optim.Adam(set(net.parameters()))


def test_a_file_of_layout_1_with_every_role_resumes_as_the_release_did():
    net, scale, rng = assorted(1), tg.Parameter(0.0), np.random.default_rng(1)
    opt = optim.RMSprop(net.parameters(), momentum=0.9)
    into = {"net": net, "opt": opt, "rng": rng, "scale": scale}
    tg.load(DATA / "version_1_assorted.safetensors", into=into)
    for _ in range(2):
        step(net, opt)
    assert net(X).sum().item() == pytest.approx(-2.707707, rel=1e-4)
    assert (scale.item(), rng.random()) == (2, np.random.default_rng(0).random())


def test_a_file_of_layout_1_is_checked_as_far_as_it_goes():
    net = assorted(1).append(nn.Sigmoid())
    with pytest.raises(tg.CheckpointError, match="no activation at '7'"):
        tg.load(DATA / "version_1_assorted.safetensors", into=net)
    (net := TwoLayers(0)).features = [noise(0)]
    with pytest.warns(UserWarning, match="does not hold the arrays at 'features'"):
        tg.load(DATA / "version_1_two_layers.safetensors", into=net)


def test_a_file_of_layout_2_opens():
    into = {"net": assorted(1), "held": Holder(None, abs)}
    tg.load(DATA / "version_2.safetensors", into=into)
    assert into["net"](X).tolist() == assorted(0)(X).tolist()
    np.testing.assert_equal(into["held"].held, {"gain": ([2, 3],)})


@pytest.mark.parametrize(
    ("saved", "own"),
    [
        ([Config(0.5)], []),
        ({"epoch": Pair(1, 2)}, {}),
        (Config(1), None),
        (nn.MSELoss(), nn.L1Loss()),
    ],
)
@pytest.mark.parametrize("make", [TwoLayers, linear])
def test_what_a_call_never_uses_does_not_keep_the_weights_out(path, make, saved, own):
    first, second = make(0), make(1)
    first.notes, second.notes = saved, own
    tg.save(first, path)
    with pytest.warns(UserWarning, match="keeps its own 'notes'"):
        tg.load(path, into=second)
    assert (second(X).tolist(), second.notes) == (first(X).tolist(), own)


class Indirect(nn.Module):
    def __init__(self, last, way):
        self.last, self.way = last, way

    @property
    def head(self):
        return self.last

    def forward(self, x):
        return self.head(x)


class ByName(Indirect):
    def forward(self, x):
        return getattr(self, self.way)(x)


@pytest.mark.parametrize("kind", [Indirect, ByName])
def test_an_activation_that_a_call_reaches_indirectly_must_agree(path, kind):
    tg.save(kind(nn.Tanh(), "last"), path)
    with pytest.raises(tg.CheckpointError, match="Tanh at 'last'"):
        tg.load(path, into=kind(nn.ReLU(), "last"))


def test_fine_tuning_keeps_its_own_rate_of_dropout(path):
    tg.save(saved := nn.Sequential(linear(0), nn.Dropout(0.5)), path)
    with pytest.warns(UserWarning, match=r"keeps its own '1\.p'"):
        net = tg.load(path, into=nn.Sequential(linear(1), nn.Dropout(0.1)))
    assert (net.eval()(X).tolist(), net[1].p) == (saved.eval()(X).tolist(), 0.1)


def scheduled(kind, *settings):
    opt = optim.SGD(linear().parameters(), lr=1.0)
    return opt, getattr(optim.lr_scheduler, kind)(opt, *settings)


def test_a_schedule_goes_on_with_its_saved_settings(path):
    tg.save(scheduled("MultiStepLR", [1, 2], 0.5), path)
    opt, schedule = tg.load(path, into=scheduled("MultiStepLR", [7], 0.1))
    schedule.step()
    schedule.step()
    assert opt.lr == 0.25


def test_a_schedule_with_another_function_is_refused_and_nothing_changes(path):
    tg.save(scheduled("LambdaLR", lambda t: 0.5**t), path)
    tg.load(path, into=scheduled("LambdaLR", lambda t: 0.5**t))
    opt, schedule = scheduled("LambdaLR", lambda t: 3 / (1 + t))
    with pytest.raises(tg.CheckpointError, match="another lambda"):
        tg.load(path, into=(opt, schedule))
    assert opt.lr == 3


def calling(definition):
    scope = {"__name__": "__main__", "nn": nn, "np": np, "tg": tg}
    exec(f"{definition}\nclass Net(nn.Module):\n def forward(self, x): return act(x)", scope)
    return scope["Net"]()


@pytest.mark.parametrize("launcher", ["script.py", logging.__file__], ids=["script", "library"])
def test_an_activation_in_a_global_must_agree(path, monkeypatch, launcher):
    monkeypatch.setattr(sys.modules["__main__"], "__file__", launcher, raising=False)
    tg.save(calling("act = tg.relu"), path)
    tg.load(path, into=calling("act = nn.ReLU()"))
    with pytest.raises(tg.CheckpointError, match="the function act, which Net reads"):
        tg.load(path, into=calling("act = np.tanh"))


def test_an_edit_to_a_function_that_forward_reaches_is_noticed(path):
    source = "def inner(x): return x * {}\ndef act(x): return inner(x)"
    tg.save(calling(source.format(2)), path)
    tg.load(path, into=calling(source.format(2)))
    with pytest.warns(UserWarning, match="code of act, which Net reads"):
        tg.load(path, into=calling(source.format(3)))
