"""Random draws that ``jit`` can see, so that a compiled step draws afresh on each call."""

from tinygrad_rl.operation import builtin

#: ``uniform_like(x, rng=generator)``: float32 numbers from [0, 1), in the shape of x.
uniform_like = builtin(
    "uniform_like", lambda x, rng: rng.random(x.shape, "float32"), None, kind="random"
)
