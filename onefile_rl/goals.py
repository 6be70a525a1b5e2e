"""A small goal environment that needs no extra package. Use it as --env-id onefile_rl.goals:Reach-v0."""

from typing import Any

import gymnasium as gym
import numpy as np


class Reach(gym.Env):
    """A point has 30 steps to come to a goal in a cube. Each step that ends away from it pays -1, and others 0."""

    cube = gym.spaces.Box(-1, 1, (3,))
    observation_space = gym.spaces.Dict(observation=cube, achieved_goal=cube, desired_goal=cube)
    action_space = cube

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> Any:
        return np.where(np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.1, 0.0, -1.0)

    def observe(self) -> dict[str, np.ndarray]:
        return {"observation": self.place.copy(), "achieved_goal": self.place.copy(), "desired_goal": self.goal.copy()}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 3)).astype(np.float32)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.place = np.clip(self.place + 0.15 * action, -1, 1)
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self.observe(), reward, False, False, {"is_success": reward == 0}


gym.register("Reach-v0", f"{__name__}:Reach", max_episode_steps=30)
