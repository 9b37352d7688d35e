"""A converted model computes what PyTorch's does, at other sizes too, or is refused by name."""

import copy
import math
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, optim, trees
from tinygrad_rl.errors import ArgumentError, CheckpointError, ShapeError, UnsupportedError

pytestmark = pytest.mark.peers


@pytest.fixture(autouse=True)
def _import_torch():
    global torch, T, F
    import torch

    T, F = torch.nn, torch.nn.functional
    torch.manual_seed(0)


def custom(function, **members):
    class Custom(T.Module):
        forward = function

    model = Custom()
    for name, member in members.items():
        setattr(model, name, member)
    return model


def around_linear(function):
    return custom(lambda self, x: function(self.fc(x)), fc=T.Linear(6, 6))


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)


def assert_agrees(net, model, *args):
    """Compare the outputs, and the gradient of every Parameter by its path."""
    ys = trees.flatten(net(*args))
    twin_ys = trees.flatten(model(*trees.map_leaves(torch.tensor, args)))
    for y, twin in zip(ys, twin_ys, strict=True):
        np.testing.assert_allclose(
            tg.Tensor(y).data, twin.detach().numpy(), 1e-4, 1e-5, strict=True
        )
    net.zero_grad()
    model.zero_grad()
    sum(np.sin(y).sum() for y in ys).backward()
    sum(y.sin().sum() for y in twin_ys).backward()
    ours, modules = dict(net.named_parameters()), dict(net.named_modules())
    assert ours.keys() == dict(model.named_parameters()).keys()
    for path, twin in model.named_parameters():
        grad, is_linear = (
            ours[path].grad,
            isinstance(modules.get(path.rpartition(".")[0]), nn.Linear),
        )
        assert (grad is None) == (twin.grad is None)
        if grad is not None:
            np.testing.assert_allclose(grad.T if is_linear else grad, twin.grad, 1e-3, 2e-4)


def in_place(x):
    y = x.clone()
    y += x.sin()
    F.relu(y, inplace=True)
    return (y + 1).mul_(2)


def partly_frozen(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x * scale + x.detach() * x.data


EXPRESSIONS = [
    in_place,
    lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x * x),
    partly_frozen,
    lambda x: (1 - x) / 2 + 3 / (2 + x**2) + 2**x - (-x) % 3 + np.float64(2) * x.exp().rsqrt(),
    lambda x: x.view(len(x), -1).reshape(x.size(0), 3, x.shape[-1]).flatten(1) / x.shape[0],
    lambda x: x.view(*x.shape[:-1], 2, 3).transpose(1, 2).permute(0, 3, 1, 2).contiguous().mT,
    lambda x: (
        x.repeat(2, 1, 2).repeat_interleave(2, dim=1).unsqueeze(1).expand(2 * len(x), 2, -1, -1)
    ),
    lambda x: x.max(1).values + x.min(dim=1)[0] + x.amax(1) + x.max() + torch.max(x, -x).sum(1),
    lambda x: (
        x.var(1) + x.std(dim=1, unbiased=False) + x.mean([1]) + x.logsumexp(1) + x.norm(dim=1)
    ),
    lambda x: x.gather(2, x.argmax(2, keepdim=True)).squeeze(-1).squeeze(1),
    lambda x: torch.cat(x.chunk(4, -1)[::-1], dim=1) + torch.stack(x.split([2, 2, 2], 2)).sum(),
    lambda x: torch.stack(x.unbind(1), 2).flip(1).roll(1, 2)[:, None, 1:, [0, 2]],
    lambda x: x.where(x > 0, x * 2) + torch.where(x < 1, 1.0, 0.5) * (x > 0) * (x < 1).float(),
    lambda x: x * torch.arange(x.size(2), device=x.device) + torch.ones(x.size(0), 1, 1),
    lambda x: x + x.new_zeros(len(x), 1, 1) + torch.full_like(x, 2) + torch.tensor([0.5]),
    lambda x: (
        (x @ x.mT / math.sqrt(x.size(-1))).masked_fill(torch.eye(3) == 1, -math.inf).softmax(-1)
    ),
    lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True) + F.normalize(x, dim=-1),
    lambda x: F.gelu(x) + F.gelu(x, approximate="tanh") + F.elu(x) + F.leaky_relu(x, 0.2),
    lambda x: F.mish(x) + F.softplus(x, 2) + F.logsigmoid(x) + x.clamp(min=0.1) + F.relu6(x).erf(),
    lambda x: (
        F.log_softmax(F.layer_norm(x, x.shape[1:]), dim=1) + torch.einsum("bij->bj", x)[:, None]
    ),
    lambda x: (
        F.max_pool2d(F.pad(x[:, None], (1, 1, 0, 1), "replicate"), 2) + F.avg_pool1d(x, 2).sum()
    ),
    lambda x: (x.topk(2).values, x.topk(1, 1, largest=False).indices, *x.sort(1)),
    lambda x: x.relu().sort(dim=-1, descending=True, stable=True).indices * x,
    lambda x: F.cosine_similarity(x, x[:1] + 1)[:, None] * torch.lerp(x, x * x, 0.3),
    lambda x: x / np.sqrt(x.size(-1)) + x / x.shape.numel() + x.shape[1:].numel(),
    lambda x: F.softplus(x * 3, threshold=1),
    lambda x: F.glu(torch.cat([x, x * x], 1), 1),
    lambda x: F.adaptive_avg_pool2d(x, 1) + F.pad(x, (1, 0), value=2.0).cumsum(-1).tril(),
    lambda x: {
        "a": x if x.dim() == 3 else x[None],
        "b": (sum(x[:, t] for t in range(x.size(1))), None),
    },
]


@pytest.mark.parametrize("k", range(len(EXPRESSIONS)))
def test_functions_agree_at_another_batch_size_and_compile(k):
    model = around_linear(EXPRESSIONS[k])
    net, x = nn.from_torch(model, torch.randn(1, 3, 6)), normal(4, 3, 6)
    assert_agrees(net, model, x)
    first = lambda x: trees.flatten(net(x))[0]  # noqa: E731
    np.testing.assert_allclose(tg.jit(first)(x).data, first(x).data, 1e-4, 1e-5)


def convolutional():
    def forward(self, x):
        out = self.act(self.norm(self.conv(x)))
        out = out * 2
        out += x
        return self.head(torch.flatten(self.pool(out), 1))

    head = T.Sequential(T.Linear(2, 2), T.GELU(), T.Linear(2, 3))
    layers = {"conv": T.Conv2d(2, 2, 3, padding=1, bias=False), "norm": T.BatchNorm2d(2)}
    return custom(forward, **layers, act=T.ReLU(True), pool=T.AdaptiveAvgPool2d(1), head=head)


def language_model():
    def forward(self, tokens):
        _, steps = tokens.size()
        assert steps <= 8
        x = self.embed(tokens) + self.place[:steps]
        x = self.blocks(x, T.Transformer.generate_square_subsequent_mask(steps))
        return self.head(
            self.lstm(x)[0] + self.grus[0](x, torch.zeros(1, len(x), 4))[1][-1][:, None]
        )

    block = T.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    model = custom(
        forward,
        embed=T.Embedding(7, 4),
        place=T.Parameter(torch.randn(8, 4)),
        blocks=T.TransformerEncoder(block, 2, enable_nested_tensor=False),
        lstm=T.LSTM(4, 2, batch_first=True, bidirectional=True),
        grus=T.ModuleList([T.GRU(4, 4, batch_first=True)]),
        head=T.Linear(4, 7),
    )
    model.head.weight = model.embed.weight
    return model


def test_a_residual_network_agrees_in_both_modes_and_the_original_is_untouched():
    model = convolutional()
    seed = torch.get_rng_state()
    net = nn.from_torch(model, np.ones((1, 2, 4, 4)))
    assert (seed == torch.get_rng_state()).all()
    assert model.norm.num_batches_tracked == net.norm.num_batches_tracked.item() == 0
    assert_agrees(net, model, normal(3, 2, 5, 5))
    assert_agrees(net.eval(), model.eval(), normal(2, 2, 4, 4))


def test_a_transformer_with_tied_weights_agrees_on_other_lengths():
    model, tokens = language_model(), np.random.default_rng(0).integers(7, size=(3, 6))
    net = nn.from_torch(model, tokens[:1, :4])
    assert_agrees(net, model, tokens)
    with pytest.raises(ShapeError, match="assert steps <= 8"):
        net(np.zeros((1, 9), int))


def test_a_chain_of_layers_becomes_a_sequential_with_numbered_layers():
    model = T.Sequential(T.Linear(3, 3), T.Tanh(), T.Linear(3, 2))
    model[0].bias.requires_grad = False
    net = nn.from_torch(model, torch.zeros(1, 3))
    assert type(net) is nn.Sequential
    assert [p.name for p in net.parameters()] == ["w_1", "b_1", "w_2", "b_2"]
    assert_agrees(net, model, normal(4, 3))


def test_weights_that_are_read_directly_or_hooked_agree():
    model = custom(
        lambda self, x, more: F.linear(self.b(self.a(x)), self.c.weight) * self.gain + more["y"],
        a=T.Linear(3, 3),
        b=T.Linear(3, 3),
        c=T.Linear(3, 3),
        gain=torch.randn(3),
    )
    model.a.register_forward_hook(lambda layer, args, y: 2 * y)
    args = normal(2, 3), {"y": normal(3)}
    assert_agrees(nn.from_torch(model, args), model, *args)


@pytest.mark.parametrize("layer", [True, False])
def test_dropout_follows_the_mode_and_leaves_its_input(layer):
    def forward(self, x):
        return x + (self.drop(x) if layer else F.dropout(x, 0.5, self.training))

    net = nn.from_torch(custom(forward, drop=T.Dropout()).eval(), torch.ones(1, 2), rng=0)
    assert set(net(np.ones((9, 9))).data.flat) == {2}
    assert set(net.train()(np.ones((9, 9))).data.flat) == {1, 3}


@pytest.mark.parametrize(
    "noisy",
    [lambda x: x + torch.randn_like(x), lambda x: torch.distributions.Normal(x, 1).rsample()],
)
def test_noise_is_drawn_afresh(noisy):
    net = nn.from_torch(around_linear(noisy), torch.ones(1, 6), rng=0)
    assert (net(np.ones((500, 6))) - net(np.ones((500, 6)))).var().item() == pytest.approx(2, 0.1)
    assert tg.vmap(net)(np.ones((500, 1, 6))).var(0).mean().item() == pytest.approx(1, 0.1)
    step = tg.jit(net)
    assert (step(np.ones((500, 6))) - step(np.ones((500, 6)))).var().item() == pytest.approx(2, 0.1)


def test_other_norms_and_prelu_agree():
    model = T.Sequential(T.GroupNorm(2, 4), T.PReLU(4), T.RMSNorm(6), T.PReLU())
    for p in model.parameters():
        T.init.normal_(p)
    assert_agrees(nn.from_torch(model, torch.randn(1, 4, 6)), model, normal(3, 4, 6))


def test_an_encoder_takes_a_padding_mask():
    encoder = T.TransformerEncoder(T.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), 1)
    model = custom(lambda self, x, pad: self.e(x, src_key_padding_mask=pad), e=encoder)
    x, pad = normal(2, 3, 8), np.array([[False, False, True], [False, True, True]])
    assert_agrees(nn.from_torch(model, (x[:1], pad[:1])), model, x, pad)


def test_an_attribute_that_the_steps_have_fixed_cannot_be_set():
    net = nn.from_torch(custom(lambda self, x: x / self.heat, heat=2.0), torch.ones(1))
    with pytest.raises(UnsupportedError, match="heat was fixed"):
        net.heat = 10.0


def test_the_copy_is_explained_drawn_diagnosed_compiled_and_saved(tmp_path):
    def make(activation):
        layers = {"a": T.Linear(2, 3), "b": T.Linear(3, 1)}
        model = custom(lambda self, x: self.b(activation(self.a(x))).squeeze(-1), **layers)
        return nn.from_torch(model, torch.ones(1, 2))

    net, x = make(torch.tanh), normal(4, 2)
    q = net(x[0]).named("Q")
    slope = (1 - np.tanh(net.a(x[0]).data[0]) ** 2) * net.b.weight.data[0, 0] * x[0, 0]
    assert tg.explain(q, "w_111").value == pytest.approx(slope)
    assert "Q" in tg.draw(q).source
    assert "Converted" not in tg.draw(q).source
    tg.check_grad(lambda: net(x), wrt=net.parameters())
    tg.diagnose(lambda: net(x).var())
    twin, opt = copy.deepcopy(net), optim.SGD(net.parameters(), lr=0.1)
    tg.jit(lambda x: opt.minimize(net(x).var()))(x)
    optim.SGD(twin.parameters(), lr=0.1).minimize(twin(x).var())
    np.testing.assert_allclose(net(x).data, twin(x).data, 1e-5)

    tg.save(net, tmp_path / "net")
    np.testing.assert_array_equal(tg.load(tmp_path / "net", make(torch.tanh))(x).data, net(x).data)
    with pytest.raises(CheckpointError):
        tg.load(tmp_path / "net", make(torch.relu))
    code = "import pickle, sys; pickle.load(sys.stdin.buffer)([1, 2]); exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(net), check=True)


@pytest.mark.parametrize("observed", ["vector", "image", "number", "dict"])
def test_the_q_networks_of_stable_baselines3(observed):
    from gymnasium import spaces
    from stable_baselines3 import dqn

    image, vector = spaces.Box(0, 255, (2, 36, 36), np.uint8), spaces.Box(-1, 1, (4,))
    kind, space = {
        "vector": (dqn.MlpPolicy, vector),
        "image": (dqn.CnnPolicy, image),
        "number": (dqn.MlpPolicy, spaces.Discrete(5)),
        "dict": (dqn.MultiInputPolicy, spaces.Dict(a=vector, b=spaces.MultiDiscrete([2, 3]))),
    }[observed]
    space.seed(0)
    model = kind(space, spaces.Discrete(3), lambda _: 0.1).q_net

    def batch(count):
        rows = [space.sample() for _ in range(count)]
        return (
            {k: np.stack([x[k] for x in rows]) for k in "ab"}
            if observed == "dict"
            else np.stack(rows)
        )

    assert_agrees(nn.from_torch(model, batch(1)), model, batch(3))


def through_a_view(x):
    x[:, :2].mul_(2)
    return x


def assigned(x):
    x[:, 0] = 0
    return x


def reversed_gradient(x):
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.view_as(x))
        backward = staticmethod(lambda ctx, g: -g)

    return Reverse.apply(x) + 1


def with_a_masked_gradient():
    model = T.Linear(6, 1)
    model.weight.register_hook(lambda g: g * 0)
    return model


def remembering(self, x):
    self.last = x.detach() + self.last
    return self.last


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: around_linear(lambda x: 2 * torch.fft.fft(x).real), "`fft_fft`, in `.*torch.fft"),
        (lambda: around_linear(lambda x: x if x.sum() > 0 else -x), "torch.where"),
        (lambda: around_linear(lambda x: x.div(2, rounding_mode="floor")), "`div` with these"),
        (lambda: around_linear(through_a_view), "through a view"),
        (lambda: around_linear(assigned), "__setitem__"),
        (lambda: around_linear(reversed_gradient), "Reverse"),
        (lambda: around_linear(lambda x: torch.distributions.Normal(x, 1, False)), "a Normal"),
        (lambda: custom(remembering, last=0), "state"),
        (lambda: T.Sequential(T.GRUCell(6, 6)), "gru_cell"),
        (lambda: around_linear(lambda x: x if random.random() < 1e-9 else -x), "Python's or"),
        (lambda: custom(lambda s, x: x * (s.g.random() < 2), g=np.random.default_rng()), "NumPy"),
        (with_a_masked_gradient, "hook on the gradient of weight"),
        (lambda: T.Sequential(T.Conv1d(2, 2, 3, 1, 1, padding_mode="reflect")), "padding_mode"),
        (lambda: T.MaxPool1d(2, dilation=2), "dilation"),
    ],
)
def test_what_cannot_be_taken_is_named(make, message):
    with pytest.raises(UnsupportedError, match=message):
        nn.from_torch(make(), torch.ones(2, 6))
    assert "len" not in globals()


def test_a_size_that_became_a_plain_number_is_checked_on_each_call():
    net = nn.from_torch(around_linear(lambda x: x / float(len(x))), torch.ones(2, 6))
    with pytest.raises(ShapeError, match="was 2 in the example, and is now 3"):
        net(np.ones((3, 6)))
    with pytest.raises(ArgumentError, match=r"torch\.nn\.Module"):
        nn.from_torch(net, np.ones((2, 6)))
