"""A small transformer learns to sort the letters of a word, from lines such as "hbadfb=abbdfh".

It predicts each next character, as a language model does.
Result: it sorts over 98% of 500 words that it never saw.

Usage: python -m examples.text.transformer
"""

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

ALPHABET = np.array(list("abcdefgh="))
EQUALS, LETTERS, WIDTH = 8, 6, 32


class Block(nn.Module):
    def __init__(self, rng):
        self.norm = nn.LayerNorm(WIDTH)
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True, rng=rng)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 2 * WIDTH, rng=rng),
            nn.GELU("none"),
            nn.Linear(2 * WIDTH, WIDTH, rng=rng),
        )

    def forward(self, x):
        y = self.norm(x)
        x = x + self.attention(y, y, y, need_weights=False, is_causal=True)[0]
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, blocks, rng):
        self.characters = nn.Embedding(len(ALPHABET), WIDTH, rng=rng)
        self.places = nn.Embedding(2 * LETTERS, WIDTH, rng=rng)
        self.blocks = nn.Sequential(*[Block(rng) for _ in range(blocks)], nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, len(ALPHABET), rng=rng)

    def forward(self, codes):
        x = self.characters(codes) + self.places(np.arange(codes.shape[1]))
        return self.head(self.blocks(x))


def main(steps=1500, blocks=2):
    """Return the share of unseen words that it sorts with no mistake."""
    rng = np.random.default_rng(0)
    words = rng.permutation(np.unique(rng.integers(EQUALS, size=(20_000, LETTERS)), axis=0))
    lines = np.column_stack([words, np.full(len(words), EQUALS), np.sort(words)])
    unseen, lines = lines[:500], lines[500:]

    net = Transformer(blocks, rng)
    matrices = [p for p in net.parameters() if p.ndim == 2]
    others = [p for p in net.parameters() if p.ndim != 2]
    opt = optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0}], lr=0.01)
    schedule = optim.lr_scheduler.CosineAnnealingLR(opt, steps, warmup=30)

    @tg.jit
    def learn(batch):
        # Only what follows the = can be predicted.
        loss = nn.cross_entropy(net(batch[:, :-1])[:, LETTERS:], batch[:, LETTERS + 1 :])
        opt.minimize(loss, max_norm=1.0)
        schedule.step()
        return loss

    for step in range(1, steps + 1):
        loss = learn(rng.choice(lines, 32))
        if step % 250 == 0:
            print(f"step {step}: {loss:.4f} nats for each character")

    written = unseen[:, : LETTERS + 1]
    with tg.no_grad():
        for _ in range(LETTERS):
            written = np.column_stack([written, net(written)[:, -1].argmax(-1)])
    right = (written == unseen).all(1).mean()
    print(*map("".join, ALPHABET[written[:5]]), sep="\n")
    print(f"{right:.1%} of {len(unseen)} unseen words are sorted with no mistake.")
    return right


if __name__ == "__main__":
    main()
