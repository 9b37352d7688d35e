"""The DQN loss on two transitions. The second ends its episode."""

import tinygrad_rl as tg
from tinygrad_rl import nn, rl

online, frozen = nn.Linear(2, 2, bias=False, rng=0), nn.Linear(2, 2, bias=False, rng=1)
s, a = tg.Tensor([[1.0, 0.0], [0.5, 1.0]], name="s"), [0, 1]
r, after = tg.Tensor([1.0, -1.0], name="r"), tg.Tensor([[0.5, 1.0], [2.0, 0.0]], name="s′")


def loss():
    with tg.no_grad():
        next_q = frozen(after).named("Q′")
    target = rl.q_target(r, next_q, [False, True], discount=0.9).named("y")
    taken = online(s).named("Q")[[0, 1], a].named("q")
    return rl.td_loss(taken, target).named("L")


if __name__ == "__main__":
    print(tg.explain(loss))
    tg.draw(loss, "matrix").save("dqn.svg")
