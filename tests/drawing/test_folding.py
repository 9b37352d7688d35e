import graphlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import tinygrad_rl as tg
from tinygrad_rl import nn
from tinygrad_rl.core.graph import nodes_of, sources_of
from tinygrad_rl.derivation.levels import Level, Opened
from tinygrad_rl.drawing.views.folding import fold
from tinygrad_rl.drawing.views.node_groups import by_call


@st.composite
def graphs(draw):
    """Patterns that repeat, with layers, modules, fresh leaves and links far back."""
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    layer = nn.Linear(2, 2, rng=0)
    blocks = nn.Sequential(nn.MLP([2, 2, 2], "tanh", rng=0), nn.MLP([2, 2, 2], "tanh", rng=1))
    steps = [
        lambda made: blocks(np.cos(made[-1])),
        lambda made: np.sin(made[-1]),
        lambda made: made[-1] * tg.Parameter([0.5, 1.0]),
        lambda made: (made[-1] + made[rng.integers(len(made))]) / 2,
        lambda made: layer(np.cos(made[-1])),
    ]
    made = [tg.Parameter([0.1, 0.2])]
    patterns = st.tuples(st.lists(st.sampled_from(steps), min_size=1), st.integers(1, 20))
    for pattern, repeats in draw(st.lists(patterns, min_size=1, max_size=6)):
        for step in pattern * repeats:
            made.append(step(made))
    return nodes_of(made[-1])


@given(graphs(), st.integers(10, 40), st.integers(0, 10**6))
def test_folds_hold_each_node_once_make_no_cycle_and_meet_the_budget(nodes, budget, pick):
    keep = {nodes[-1], nodes[pick % len(nodes)]}
    operations = [node for node in nodes if node.op]
    level = Level(operations, (), Opened(True), lambda call, inside: True)
    steps, spans = by_call(level), level.spans
    groups = fold([node for node in nodes if not node.op], steps, spans, keep, budget, Opened(()))
    assert sorted(node.order for g in groups for node in g.nodes) == [x.order for x in nodes]
    assert len(groups) <= budget
    group_of = {node: group for group in groups for node in group.nodes}
    assert all(len(group_of[node].nodes) == 1 for node in keep)
    reads = {g: {group_of[x] for node in g.nodes for x in sources_of(node)} - {g} for g in groups}
    graphlib.TopologicalSorter(reads).prepare()  # raises on a cycle


def test_thousands_of_leaves_share_a_box(seen):
    total = np.stack([tg.Parameter(1.0) for _ in range(2000)]).sum()
    picture = seen(tg.draw(total))
    assert len(picture.boxes()) == 3 and "2,000 leaves" in picture.text


class Autoencoder(nn.Module):
    def __init__(self):
        self.encoder, self.decoder = nn.MLP([2] * 20, rng=0), nn.MLP([2] * 20, rng=1)

    def forward(self, x):
        return self.decoder(self.encoder(x))


def test_each_call_of_a_module_becomes_one_box(seen):
    net = Autoencoder()
    loss = (net(np.ones(2)) * net(np.zeros(2))).sum()
    text = seen(tg.draw(loss)).text
    assert (text.count("encoder: MLP"), text.count("decoder: MLP")) == (2, 2)
    assert "by module" in text


def test_a_lone_network_does_not_vanish_into_one_box(seen):
    output = nn.MLP([2] * 50, rng=0)(np.ones(2)).sum()
    text = seen(tg.draw(output)).text
    assert "by layer" in text and "by repetition" in text and "by module" not in text
