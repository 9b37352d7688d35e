"""Any wiring without cycles can learn. This recurrent cell is written in plain NumPy calls.

Its task is parity: whether a string of bits has an odd number of ones. It trains on short strings,
and since it uses the same weights at each position, it can answer for far longer ones.
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim


class Recurrent(nn.Module):
    def __init__(self, hidden, rng):
        self.read = tg.Parameter(rng.normal(0, 1, hidden))
        self.keep = tg.Parameter(rng.normal(0, hidden**-0.5, (hidden, hidden)))
        self.bias = tg.Parameter(rng.normal(0, 0.5, hidden))
        self.answer = tg.Parameter(rng.normal(0, hidden**-0.5, hidden))

    def forward(self, bits):
        """Return a logit for each position: is the number of ones so far odd?"""
        state, logits = np.zeros((len(bits), len(self.bias))), []
        for bit in bits.T:
            state = np.tanh(np.outer(bit, self.read) + state @ self.keep + self.bias)
            logits.append(state @ self.answer)
        return np.stack(logits, axis=1)


def strings(count, length, rng):
    bits = rng.integers(2, size=(count, length))
    return bits, bits.cumsum(axis=1) % 2


def main(epochs=20):
    rng = np.random.default_rng(0)
    net, (x, y) = Recurrent(8, rng), strings(1024, 10, rng)
    loss = nn.binary_cross_entropy_with_logits
    print(tg.check_grad(lambda: loss(net(x[:4]), y[:4]), wrt=net.parameters()))

    opt = optim.Adam(net.parameters(), lr=0.03)
    print(tg.fit(net, x, y, opt, loss, batch_size=32, epochs=epochs, max_norm=1.0, jit=True))
    for length in (10, 100):
        bits, odd = strings(500, length, rng)
        right = (net(bits).data[:, -1] > 0) == odd[:, -1]
        print(f"new strings of {length} bits: {right.mean():.1%} right")


if __name__ == "__main__":
    main()
