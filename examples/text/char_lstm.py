"""A character-level LSTM learns to write tags that close what they opened, as in <bold>hi</bold>.

To close a tag, it must remember the name across the words in between.
Result: over 90% of the lines that it writes close the right tag.

Usage: python -m examples.text.char_lstm
"""

import re

import numpy as np

import tinygrad_rl as tg
from tinygrad_rl import nn, optim

TAGS = ["bold", "code", "link", "quote"]
WORDS = ["we", "add", "up", "the", "slopes"]
LENGTH, BATCH = 48, 16


def document(rng, lines):
    tags, counts = rng.choice(TAGS, lines), rng.integers(1, 4, lines)
    texts = [" ".join(rng.choice(WORDS, count)) for count in counts]
    return "".join(f"<{tag}>{text}</{tag}>\n" for tag, text in zip(tags, texts, strict=True))


class CharLSTM(nn.Module):
    def __init__(self, characters, rng):
        self.embed = nn.Embedding(characters, 16, rng=rng)
        self.lstm = nn.LSTM(16, 64, batch_first=True, rng=rng)
        self.head = nn.Linear(64, characters, rng=rng)

    def forward(self, codes, state=None):
        outputs, state = self.lstm(self.embed(codes), state)
        return self.head(outputs), state


def main(steps=1500, written=3000):
    """Return the share of written lines whose tags match. Guessing the tag would give a quarter."""
    rng = np.random.default_rng(0)
    alphabet, codes = np.unique(list(document(rng, 2000)), return_inverse=True)
    net = CharLSTM(len(alphabet), rng)
    opt = optim.Adam(net.parameters(), lr=0.02)
    schedule = optim.lr_scheduler.CosineAnnealingLR(opt, steps)

    @tg.jit
    def learn(windows):
        logits, _ = net(windows[:, :-1])
        loss = nn.cross_entropy(logits, windows[:, 1:])
        opt.minimize(loss, max_norm=1.0)
        schedule.step()
        return loss

    for step in range(1, steps + 1):
        starts = rng.integers(len(codes) - LENGTH, size=(BATCH, 1))
        loss = learn(codes[starts + np.arange(LENGTH + 1)])
        if step % 250 == 0:
            print(f"step {step}: {loss:.3f} nats for each character")

    text, code, state = "", codes[-1:], None  # start after the end of a line
    with tg.no_grad():
        for _ in range(written):
            logits, state = net(code, state)
            code = nn.distributions.Categorical(logits=logits).sample(rng=rng)
            text += alphabet[code[0]]
    lines = text.splitlines()[:-1]
    matched = np.mean([bool(re.fullmatch(r"<(\w+)>[a-z ]+</\1>", line)) for line in lines])
    print(*lines[:5], f"{matched:.0%} of {len(lines)} lines close the tag they opened.", sep="\n")
    return matched


if __name__ == "__main__":
    main()
