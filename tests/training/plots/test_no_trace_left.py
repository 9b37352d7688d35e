"""A plot shows the model as it is evaluated, and changes nothing."""

import numpy as np
from matplotlib.figure import Figure

from tinygrad_rl import nn
from tinygrad_rl.training import plots


class Restless(nn.Module):
    def __init__(self):
        self.layer, self.dropout = nn.Linear(2, 1, rng=0), nn.Dropout(0.5, rng=0)
        self.layer.load_state_dict({"weight": [[1.0], [1.0]], "bias": [0.0]})
        self.register_buffer("calls", 0.0)

    def forward(self, x):
        x /= 2
        self.calls = self.calls.data + 1
        return self.dropout(self.layer(x)) * self.calls


def test_a_landscape_has_no_dropout_and_leaves_data_and_buffers_alone():
    net, x, ax = Restless(), np.array([[2.0, 4.0]]), Figure().subplots()
    weights = [(net.layer.weight, (0, 0))]
    plots.error_landscape(lambda: net(x).sum(), weights=weights, limits=(0, 1), ax=ax)
    w, heights = ax.lines[0].get_data()
    np.testing.assert_allclose(heights, w + 2, rtol=1e-6)
    assert (x.tolist(), net.calls.item(), net.training) == ([[2.0, 4.0]], 0, True)
    assert net.layer.weight.tolist() == [[1.0], [1.0]]


def test_a_decision_boundary_leaves_data_and_buffers_alone():
    net, x = Restless(), np.array([[0.0, 0.0], [2.0, 4.0]])
    plots.decision_boundary(net, x, [0, 1], resolution=5, ax=Figure().subplots())
    assert (x.tolist(), net.calls.item()) == ([[0.0, 0.0], [2.0, 4.0]], 0)
