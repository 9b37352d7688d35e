"""Layers and losses give PyTorch's values and gradients, from the same arguments."""

import numpy as np
import pytest

import tinygrad_rl as tg
from tinygrad_rl import nn, trees

pytestmark = pytest.mark.peers


@pytest.fixture
def torch():
    import torch

    return torch


def compare(torch, ours, theirs, x, *targets):
    tracked = x.dtype.kind == "f"
    x, twin_x = tg.Tensor(x, tracked), torch.tensor(x, requires_grad=tracked)
    y, twin_y = ours(x, *targets), theirs(twin_x, *map(torch.tensor, targets))
    np.testing.assert_allclose(y.data, twin_y.detach(), atol=1e-12)
    np.sin(y).sum().backward()
    twin_y.sin().sum().backward()
    if tracked:
        np.testing.assert_allclose(x.grad, twin_x.grad, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Linear", (7, 3)),
        ("LayerNorm", ([6, 7],)),
        ("Embedding", (5, 3)),
        ("Conv2d", (4, 6, 3)),
        ("Conv2d", (4, 6, (2, 3), (2, 1), (1, 2), (2, 1), 2)),
        ("Conv2d", (4, 6, 3, 1, "same", 2)),
        ("Conv1d", (4, 6, 3, 2, 1, 2, 2)),
        ("Conv1d", (4, 6, 3, 1, "same")),
        ("MaxPool1d", (3, 2, 1)),
        ("AvgPool1d", (3, 2, 1)),
        ("MaxPool2d", (3, 2, 1)),
        ("AvgPool2d", (3, 2, 1)),
        ("Flatten", (1, 2)),
        ("LeakyReLU", (0.2,)),
        ("ELU", (0.5,)),
        ("GELU", ("tanh",)),
        ("GELU", ("none",)),
        ("SiLU", ()),
        ("Softmax", (1,)),
        ("LogSoftmax", (2,)),
    ],
)
def test_layers(torch, name, arguments):
    rng = np.random.default_rng(0)
    ours, theirs = getattr(nn, name)(*arguments), getattr(torch.nn, name)(*arguments).double()
    layout = np.transpose if name == "Linear" else np.asarray
    for path, twin in theirs.named_parameters():
        setattr(ours, path, tg.Parameter(layout(twin.detach().numpy())))
    x = rng.integers(5, size=(2, 9)) if name == "Embedding" else rng.normal(size=(2, 4, 6, 7))
    compare(torch, ours, theirs, x[..., 0, :] if name.endswith("1d") else x)
    for mine, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(layout(mine.grad), twin.grad, atol=1e-12)


WEIGHTS = np.array([0.5, 1.0, 3.0])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "options", "labels"),
    [
        ("MSELoss", {}, False),
        ("L1Loss", {}, False),
        ("HuberLoss", {"delta": 0.5}, False),
        ("SmoothL1Loss", {"beta": 0.5}, False),
        ("BCEWithLogitsLoss", {"pos_weight": WEIGHTS}, False),
        ("CrossEntropyLoss", {}, True),
        ("CrossEntropyLoss", {"weight": WEIGHTS, "label_smoothing": 0.2}, False),
        ("CrossEntropyLoss", {"weight": WEIGHTS, "label_smoothing": 0.2, "ignore_index": 1}, True),
    ],
)
def test_losses(torch, name, options, labels, reduction):
    x, scores = np.random.default_rng(0).normal(size=(2, 12, 3))
    twin_options = {k: torch.tensor(v) if v is WEIGHTS else v for k, v in options.items()}
    ours = getattr(nn, name)(reduction=reduction, **options)
    theirs = getattr(torch.nn, name)(reduction=reduction, **twin_options)
    compare(torch, ours, theirs, x, scores.argmax(1) if labels else tg.softmax(scores))


@pytest.mark.parametrize(
    "settings", [(), (1e-3, None), (1e-5, 0.3, False), (1e-5, 0.1, True, False)]
)
@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 2), (2, 3, 4, 2)])
def test_batch_norm_in_training_and_after(torch, shape, settings):
    name, rng = f"BatchNorm{1 + (len(shape) == 4)}d", np.random.default_rng(0)
    ours = getattr(nn, name)(3, *settings, dtype=np.float64)
    theirs = getattr(torch.nn, name)(3, *settings).double()
    for twin in theirs.parameters():
        twin.data = torch.tensor(rng.normal(size=3))
    ours.load_state_dict(theirs.state_dict())
    for training in (True, True, False):
        compare(torch, ours.train(training), theirs.train(training), rng.normal(2, 3, shape))
    for key, value in theirs.state_dict().items():
        np.testing.assert_allclose(ours.state_dict()[key], value, atol=1e-12)
    for mine, twin in zip(ours.parameters(), theirs.parameters(), strict=True):
        np.testing.assert_allclose(mine.grad, twin.grad, atol=1e-12)


def compare_trees(torch, ours, theirs, args, kwargs):
    """Load their weights, and compare all outputs and the gradients of all floats."""
    state = {
        k: v.numpy().T if k == "out_proj.weight" else v for k, v in theirs.state_dict().items()
    }
    ours.load_state_dict(state)
    given = trees.map_leaves(lambda x: tg.Tensor(x, requires_grad=True), args)
    twins = trees.map_leaves(lambda x: torch.tensor(x, requires_grad=True), args)
    twin_kwargs = {k: torch.tensor(v) if np.ndim(v) else v for k, v in kwargs.items()}
    ys, twin_ys = (
        trees.flatten(ours(*given, **kwargs)),
        trees.flatten(theirs(*twins, **twin_kwargs)),
    )
    for y, twin_y in zip(ys, twin_ys, strict=True):
        np.testing.assert_allclose(y.data, twin_y.detach(), atol=1e-12, strict=True)
    sum(np.sin(y).sum() for y in ys).backward()
    sum(y.sin().sum() for y in twin_ys).backward()
    for x, twin in zip(trees.flatten(given), trees.flatten(twins), strict=True):
        np.testing.assert_allclose(x.grad, twin.grad, atol=1e-12)
    for (path, p), twin in zip(ours.named_parameters(), theirs.parameters(), strict=True):
        grad = p.grad.T if path == "out_proj.weight" else p.grad
        np.testing.assert_allclose(grad, twin.grad, atol=1e-12)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("settings", [(), (2, True, True, 0.5, True), (3, False, False, 0, True)])
@pytest.mark.parametrize("batch", [(), (5,)])
@pytest.mark.parametrize("with_state", [False, True])
def test_recurrent_layers(torch, name, settings, batch, with_state):
    rng = np.random.default_rng(0)
    ours = getattr(nn, name)(3, 4, *settings, dtype=np.float64).eval()
    theirs = getattr(torch.nn, name)(3, 4, *settings).double().eval()
    x = rng.normal(size=(*batch, 6, 3) if ours.batch_first else (6, *batch, 3))
    h, c = rng.normal(size=(2, ours.num_layers * (1 + ours.bidirectional), *batch, 4))
    compare_trees(torch, ours, theirs, (x, (h, c) if name == "LSTM" else h)[: 1 + with_state], {})


@pytest.mark.parametrize("settings", [{}, {"batch_first": True}, {"kdim": 3, "bias": False}])
@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("masks", ["none", "flags", "floats for each head"])
def test_attention(torch, settings, batch, masks):
    rng = np.random.default_rng(0)
    ours = nn.MultiheadAttention(6, 2, **settings, dtype=np.float64)
    theirs = torch.nn.MultiheadAttention(6, 2, **settings).double()
    for twin in theirs.parameters():
        twin.data = torch.tensor(rng.normal(0, 0.5, twin.shape))
    args = [
        rng.normal(size=(*batch, tokens, width) if ours.batch_first else (tokens, *batch, width))
        for tokens, width in [(4, 6), (5, ours.kdim), (5, 6)]
    ]
    padding = (rng.random((*batch, 5)) < 0.4) & (np.arange(5) > 0)
    each_head = rng.normal(size=(6 if batch else 2, 4, 5))
    kwargs = {
        "none": {},
        "flags": {"attn_mask": ~np.tri(4, 5, dtype=bool), "key_padding_mask": padding},
        "floats for each head": {"attn_mask": each_head, "average_attn_weights": False},
    }
    compare_trees(torch, ours, theirs, args, kwargs[masks])


@pytest.mark.parametrize("kind", ["logits", "probs", "normal"])
def test_distributions(torch, kind):
    def measures(library, x):
        if kind == "normal":
            p, q, value = library.Normal(x[0], x[1, 0]), library.Normal(x[1], 2.0), x[0] ** 2
        else:
            p, q = (library.Categorical(**{kind: row}) for row in x)
            value = x.argmax(-1)
        return p.log_prob(value).sum(0).sum() + (p.entropy() * library.kl_divergence(p, q)).sum()

    x = np.random.default_rng(0).uniform(0.2, 2, (2, 3, 4))
    compare(
        torch,
        lambda x: measures(nn.distributions, x),
        lambda x: measures(torch.distributions, x),
        x,
    )
