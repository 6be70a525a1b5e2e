"""Time PPO on 8 environments that wait 5 ms a step, with and without --async-envs.

    python benchmark/async_speed.py

The wait stands for a simulator in another program, or one with a core of its own. Times are whole runs, less imports.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
from jobs import ALGOS


class Slow(gym.Wrapper):
    def __init__(self) -> None:
        super().__init__(gym.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)


gym.register("Slow-v0", lambda **_: Slow(), disable_env_checker=True)


def trained(flag: str) -> dict[str, Any]:
    flags = "--env-id async_speed:Slow-v0 --num-envs 8 --num-steps 128 --minibatch-size 256 --total-timesteps 8192"
    flags += " --no-compile --eval-every 0 --eval-episodes 1 --eval-max-steps 10"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(ALGOS / "ppo_lunarlander.py"), *flags.split(), flag, "--log-dir", folder]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).resolve().parent)}
        return dict(json.loads(subprocess.run(command, env=environment, check=True, capture_output=True).stdout))


if __name__ == "__main__":
    one, many = (trained(flag)["seconds"] for flag in ("--no-async-envs", "--async-envs"))
    print(f"{one:.1f} s in one process, {many:.1f} s with --async-envs: {one / many:.1f} times as fast")
