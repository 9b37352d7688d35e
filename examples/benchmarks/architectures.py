"""The networks of the ``networks`` suite, each written for us, for PyTorch and for JAX.

The peers start from our weights. Each class lists the forms in which a peer may be quickest.
"""

import numpy as np

from tinygrad_rl import nn

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def _in_torch(layer):
    """Return PyTorch's layer with the settings and the weights of one of ours."""
    import torch

    state = layer.state_dict()
    match layer:
        case nn.Linear():
            twin = torch.nn.Linear(*layer.weight.shape)
            state = {name: weight.T for name, weight in state.items()}
        case nn.Conv2d():
            twin = torch.nn.Conv2d(layer.in_channels, layer.out_channels, 3, padding=layer.padding)
        case nn.LSTM():
            twin = torch.nn.LSTM(layer.input_size, layer.hidden_size)
        case nn.Embedding():
            twin = torch.nn.Embedding(*layer.weight.shape)
        case nn.LayerNorm():
            twin = torch.nn.LayerNorm(layer.normalized_shape)
        case nn.MultiheadAttention():
            twin = torch.nn.MultiheadAttention(layer.embed_dim, layer.num_heads, batch_first=True)
            state = state | {"out_proj.weight": state["out_proj.weight"].T}
    twin.load_state_dict({name: torch.tensor(weight) for name, weight in state.items()})
    return twin


class Network:
    """Layers, a batch of inputs and labels, and a forward pass for each tool."""

    torch_forms = jax_forms = ("usual",)

    def ours(self, x):
        return self.forward(self.layers, nn.functional, x)

    def torch(self, form):
        """Return the forward pass, its parameters and its input."""
        import torch

        twins, x = torch.nn.ModuleList(map(_in_torch, self.layers)), torch.tensor(self.batch[0])
        if form == "channels last":
            twins, x = (part.to(memory_format=torch.channels_last) for part in (twins, x))
        layers = list(twins)
        return lambda x: self.forward(layers, torch.nn.functional, x), twins.parameters(), x

    def jax(self, form):
        """Return the forward pass, which takes the weights too, the weights and the input."""
        return self.jax_forward, self.weights(), self.batch[0]

    def weights(self):
        return [[p.data for p in layer.parameters()] for layer in self.layers]


class Convolutional(Network):
    """3×3 convolutions with ReLU, which are padded and pooled or neither, and then dense layers."""

    torch_forms = jax_forms = ("channels last", "channels first")

    def __init__(self, shape, channels, dense, *, pooled):
        self.batch = normal(*shape), RNG.integers(dense[-1], size=shape[0])
        self.pooled, self.depth, self.layers = pooled, len(channels), []
        _, width, side, _ = shape
        for n in channels:
            self.layers.append(nn.Conv2d(width, n, 3, padding=int(pooled), rng=RNG))
            width, side = n, side // 2 if pooled else side - 2
        sizes = [width * side * side, *dense]
        self.layers += [nn.Linear(*sizes[k : k + 2], rng=RNG) for k in range(len(dense))]
        middle = " with pooling" if pooled else f", then {dense[0]}"
        self.title = f"convolutions ({', '.join(map(str, channels))}){middle}, "
        self.title += f"{shape[0]} images of {'×'.join(map(str, shape[1:]))}"

    def forward(self, layers, functions, x):
        for layer in layers[: self.depth]:
            x = functions.relu(layer(x))
            x = functions.max_pool2d(x, 2) if self.pooled else x
        x = x.reshape(len(x), -1)
        for layer in layers[self.depth : -1]:
            x = functions.relu(layer(x))
        return layers[-1](x)

    def jax(self, form):
        import jax

        weights, x = self.weights(), self.batch[0]
        last = form == "channels last"
        axes = ("NHWC", "HWIO", "NHWC") if last else ("NCHW", "OIHW", "NCHW")
        if last:
            x, (w, b) = x.transpose(0, 2, 3, 1), weights[self.depth]
            by_channel = w.reshape(self.layers[self.depth - 1].out_channels, -1, len(b))
            weights[self.depth] = [by_channel.swapaxes(0, 1).reshape(w.shape), b]
            weights[: self.depth] = [[w.transpose(2, 3, 1, 0), b] for w, b in weights[: self.depth]]

        def forward(weights, x):
            for w, b in weights[: self.depth]:
                padding = "SAME" if self.pooled else "VALID"
                x = jax.lax.conv_general_dilated(x, w, (1, 1), padding, dimension_numbers=axes)
                x = jax.nn.relu(x + (b if last else b[:, None, None]))
                if self.pooled:  # on a CPU this is quicker than reduce_window
                    at = 1 if last else 2
                    halves = (x.shape[at] // 2, 2) * 2
                    x = x.reshape(*x.shape[:at], *halves, *x.shape[at + 2 :]).max((at + 1, at + 3))
            x = x.reshape(len(x), -1)
            for w, b in weights[self.depth : -1]:
                x = jax.nn.relu(x @ w + b)
            return x @ weights[-1][0] + weights[-1][1]

        return forward, weights, x


class Recurrent(Network):
    """An LSTM, whose last output is classified."""

    def __init__(self, size, steps, batch, inputs):
        self.title = f"LSTM of {size}, {steps} time steps, batch {batch}"
        self.batch = normal(steps, batch, inputs), RNG.integers(10, size=batch)
        self.layers = [nn.LSTM(inputs, size, rng=RNG), nn.Linear(size, 10, rng=RNG)]

    def forward(self, layers, functions, x):
        return layers[1](layers[0](x)[0][-1])

    def jax_forward(self, weights, x):
        import jax
        import jax.numpy as jnp

        (w, u, b_x, b_h), (head, shift) = weights

        def cell(state, from_x):
            i, f, g, o = jnp.split(from_x + state[0] @ u.T, 4, -1)
            c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (jax.nn.sigmoid(o) * jnp.tanh(c), c), None

        start = jnp.zeros((x.shape[1], len(head)))
        (h, _), _ = jax.lax.scan(cell, (start, start), x @ w.T + b_x + b_h)
        return h @ head + shift


class Transformer(Network):
    """A language model: blocks of causal attention and a ReLU layer, each behind a LayerNorm."""

    def __init__(self, blocks, width, heads, shape, words=64):
        self.title = f"{blocks} transformer blocks of {width}, {shape[0]} × {shape[1]} tokens"
        self.batch = RNG.integers(words, size=shape), RNG.integers(words, size=shape).ravel()
        self.heads, self.layers = heads, [nn.Embedding(words, width, rng=RNG)]
        for _ in range(blocks):
            self.layers += [
                nn.LayerNorm(width),
                nn.MultiheadAttention(width, heads, batch_first=True, rng=RNG),
                nn.LayerNorm(width),
                nn.Linear(width, 4 * width, rng=RNG),
                nn.Linear(4 * width, width, rng=RNG),
            ]
        self.layers.append(nn.Linear(width, words, rng=RNG))

    def forward(self, layers, functions, tokens):
        x, causal = layers[0](tokens), {"is_causal": True, "need_weights": False}
        if functions is not nn.functional:  # PyTorch asks for the mask, and then does not read it
            causal["attn_mask"] = x.new_zeros((tokens.shape[1],) * 2)
        for k in range(1, len(layers) - 1, 5):
            first_norm, attention, second_norm, up, down = layers[k : k + 5]
            z = first_norm(x)
            x = x + attention(z, z, z, **causal)[0]
            x = x + down(functions.relu(up(second_norm(x))))
        return layers[-1](x).reshape(len(self.batch[1]), -1)

    def jax_forward(self, weights, tokens):
        import jax

        def normed(x, gain, shift):
            return jax.nn.standardize(x, epsilon=1e-5) * gain + shift

        x = weights[0][0][tokens.ravel()]
        for k in range(1, len(weights) - 1, 5):
            first_norm, (w, b, out, shift), second_norm, up, down = weights[k : k + 5]
            z = (normed(x, *first_norm) @ w.T + b).reshape(*tokens.shape, 3, self.heads, -1)
            means = jax.nn.dot_product_attention(*jax.numpy.unstack(z, axis=2), is_causal=True)
            x = x + means.reshape(x.shape) @ out + shift
            x = x + jax.nn.relu(normed(x, *second_norm) @ up[0] + up[1]) @ down[0] + down[1]
        return x @ weights[-1][0] + weights[-1][1]
