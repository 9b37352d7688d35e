"""Small environments whose right answers can be worked out by hand."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Corridor(gymnasium.Env):
    """Action 6 moves right, and 5 stays. Each step costs 1. It edits its one observation array."""

    def __init__(self, length=4, limit=20):
        self.length, self.limit = length, limit
        self.observation_space = spaces.Box(0, length, (1,), np.float32)
        self.action_space = spaces.Discrete(2, start=5)
        self.place = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[:], self.time = 0, 0
        return self.place, {}

    def step(self, action):
        assert action in (5, 6)
        self.place += action - 5
        self.time += 1
        return self.place, -1.0, self.place[0] == self.length, self.time == self.limit, {}


class Quiz(gymnasium.Env):
    """One step: a random observation is shown, and the action ``answer(observation)`` earns 1."""

    action_space = spaces.Discrete(2, start=-1)

    def __init__(self, space, answer):
        self.observation_space, self.answer = space, answer

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        return self.shown, float(action + 1 == self.answer(self.shown)), True, False, {}


class Doors(gymnasium.Env):
    """Two rooms. Door k costs k + 1. Doors 0 and 1 are open in the first, and 0 in the second."""

    action_space = spaces.Discrete(3)

    def __init__(self, in_observation=False):
        self.in_observation = in_observation
        self.observation_space = spaces.Box(-9, 9, (4,)) if in_observation else spaces.Discrete(2)

    def enter(self, room):
        self.room, self.open = room, np.array([room < 2, room < 1, 0], np.int8)
        seen = np.array([room, *self.open], np.float32) if self.in_observation else min(room, 1)
        return seen, {"action_mask": self.open}

    def reset(self, *, seed=None, options=None):
        return self.enter(0)

    def step(self, action):
        assert self.open[action]
        seen, info = self.enter(self.room + 1)
        return seen, -1.0 - action, self.room == 2, False, info


class Lottery(gymnasium.Env):
    """One step, whose reward no action changes."""

    observation_space = action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, self.np_random.normal(), True, False, {}


class Counted(gymnasium.Wrapper):
    steps = 0

    def step(self, action):
        self.steps += 1
        observation, *rest = super().step(action)
        return observation.copy(), *rest


class Faulty(gymnasium.Wrapper):
    """A corridor whose tenth step gives a chosen observation or reward."""

    def __init__(self, **fault):
        super().__init__(Corridor())
        self.fault, self.count = fault, 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.count += 1
        fault = self.fault if self.count == 10 else {}
        return fault.get("observation", observation), fault.get("reward", reward), *rest


#: Settings under which these are learned in a few hundred steps.
QUICK = {
    "hidden": (16,),
    "lr": 0.02,
    "warmup": 64,
    "batch_size": 32,
    "train_every": 16,
    "updates": 8,
    "target_rate": 0.2,
    "schedule_steps": 600,
    "evaluations": 3,
}
