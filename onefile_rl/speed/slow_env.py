"""CartPole with a wait of 5 ms in each step."""

import time
from typing import Any

import gymnasium as gym


class Slow(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


gym.register("Slow-v0", lambda **_: Slow(), disable_env_checker=True)
