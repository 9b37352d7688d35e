"""DQN on CartPole-v1 for 50,000 steps, against Stable-Baselines3 and SBX.

Each run has a fresh process. The clock runs from making the agent to the end of training, so it
counts compiling and our evaluations, and each row counts their steps too. A cold run has an empty
cache of compiled code. A warm one has the cache that the cold run left, as does JAX.
"""

import json
import os
import subprocess
import sys
import tempfile
import time

from examples.benchmarks.harness import Row

ENV, STEPS, SEED = "CartPole-v1", 50_000, 1000

#: RL Zoo's tuned recipe, in the peers' words and in ours.
ZOO = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "gamma": 0.99,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 0.16,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}
OUR_ZOO = {
    "lr": 2.3e-3,
    "final_lr_fraction": 1.0,
    "batch_size": 64,
    "replay_size": 100_000,
    "warmup": 1000,
    "discount": 0.99,
    "target_every": 10,
    "train_every": 256,
    "updates": 128,
    "exploration_fraction": 0.16,
    "final_epsilon": 0.04,
    "hidden": (256, 256),
    "max_grad_norm": 10.0,  # Stable-Baselines3's default. SBX does not clip.
    "n_step": 1,
    "double": False,
    "max_hold": 1,
    "scale_observations": False,
    "evaluations": 0,
}


def trainer(tool: str):
    """Import a tool. Return a function that trains, and gives a policy and all the steps taken."""
    from tinygrad_rl import rl

    if tool.startswith("ours"):

        def train_ours():
            agent = rl.DQN(ENV, SEED, **(OUR_ZOO if tool == "ours, Zoo" else {})).learn(STEPS)
            return agent.act, agent.total_steps

        return train_ours
    if tool == "SBX":
        from sbx import DQN

        settings = ZOO
    else:
        from stable_baselines3 import DQN

        settings = ZOO | {
            "policy_kwargs": ZOO["policy_kwargs"] | {"optimizer_kwargs": {"fused": True}}
        }

    def train():
        model = DQN("MlpPolicy", ENV, seed=SEED, device="cpu", **settings).learn(STEPS)
        model.predict([0.0] * 4)  # JAX returns before its work is done
        return lambda seen: int(model.predict(seen, deterministic=True)[0]), model.num_timesteps

    return train


def time_here(tool: str) -> None:
    import gymnasium  # noqa: F401  (every tool needs it, so none is timed on importing it)

    from tinygrad_rl import rl

    train = trainer(tool)
    start = time.perf_counter()
    policy, steps = train()
    seconds = time.perf_counter() - start
    print(json.dumps([seconds, steps, rl.evaluate(policy, ENV, episodes=20).mean]))


def time_runs(tool: str, count: int) -> list[list[float]]:
    """Return the seconds, the steps and the score of some runs that share a new cache."""
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {
            "TINYGRAD_RL_CACHE": os.path.join(cache, "ours"),
            "JAX_COMPILATION_CACHE_DIR": os.path.join(cache, "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [sys.executable, "-m", __spec__.name, tool]
        outputs = [subprocess.check_output(command, env=environment) for _ in range(count)]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def rows():
    # PyTorch compiles nothing, so its one run is both cold and warm.
    peers = {"Stable-Baselines3": time_runs("SB3", 1) * 2, "SBX": time_runs("SBX", 2)}
    recipes = (
        ("each tool's own recipe", "ours", (10, 3)),
        ("the peers' recipe", "ours, Zoo", (4, 1.5)),
    )
    for recipe, tool, targets in recipes:
        runs = time_runs(tool, 2)
        for position, cache in ((1, "warm"), (0, "cold")):
            for (peer, peer_runs), target in zip(peers.items(), targets, strict=True):
                ours, steps, score = runs[position]
                theirs, their_steps, their_score = peer_runs[position]
                yield Row(
                    f"CartPole, learning from {STEPS:,} steps, {recipe}, {cache}",
                    ours,
                    peer,
                    theirs,
                    target if cache == "warm" else None,
                    f"{steps:,} steps in all, with evaluations, against {their_steps:,}; "
                    f"mean return {score:.0f} against {their_score:.0f}, on one seed",
                )


if __name__ == "__main__":
    time_here(sys.argv[1])
