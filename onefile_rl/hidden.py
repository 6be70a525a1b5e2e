"""Tasks that hide a part of their state, so that only an agent with a memory can solve them.

onefile_rl.hidden:CartPoleNoVelocity-v0    CartPole-v1, showing the cart's position and the pole's angle
onefile_rl.hidden:PendulumNoVelocity-v0    Pendulum-v1, showing the cosine and sine of the angle
onefile_rl.hidden:Doors-v0                 needs memory and action masks at once
"""

from typing import Any

import gymnasium as gym
import numpy as np


def showing(env_id: str, kept: list[int], **options: Any) -> gym.Env:
    env: Any = gym.make(env_id, **options)
    space = gym.spaces.Box(env.observation_space.low[kept], env.observation_space.high[kept])
    return gym.wrappers.TransformObservation(env, lambda observation: observation[kept], space)


class Doors(gym.Env):
    """A sign names one of four doors. Eight rooms later, the door of that name pays 1.

    In each room on the way, two doors are locked, and trying one ends the episode. Only the mask says which.
    So the best return is 1; without memory it is 1/4, and without masks 1/256.
    """

    ROOMS, BLANK = 8, 4
    observation_space = gym.spaces.MultiDiscrete([5, ROOMS + 2])  # the sign, and the room
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.sign, self.room = int(self.np_random.integers(4)), 0
        return self.enter()

    def enter(self) -> tuple[Any, dict[str, Any]]:
        self.open = self.np_random.permutation(4) < (2 if self.room < self.ROOMS else 4)
        return np.array([self.BLANK if self.room else self.sign, self.room]), {"action_mask": self.open.astype(np.int8)}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        last, locked = self.room == self.ROOMS, not self.open[action]
        self.room += 1
        observation, info = self.enter()
        return observation, float(last and action == self.sign), last or locked, False, info


gym.register("CartPoleNoVelocity-v0", lambda **options: showing("CartPole-v1", [0, 2], **options))
gym.register("PendulumNoVelocity-v0", lambda **options: showing("Pendulum-v1", [0, 1], **options))
gym.register("Doors-v0", f"{__name__}:Doors")
