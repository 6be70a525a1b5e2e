"""One run toward a score, in a process of its own. It prints whether it got there, its best score, and the seconds
spent evaluating.

python -m onefile_rl.speed.races ENV RUNNER SEED LIMIT
"""

import importlib
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium as gym
import torch

from onefile_rl.check import load_script
from onefile_rl.scripts import ALGOS
from onefile_rl.speed.libraries import PACKAGES

EPISODES = 10


@dataclass(frozen=True)
class Race:
    score: float  # the mean return to reach
    eval_every: int
    scripts: tuple[str, ...]  # each runs its fast preset
    algorithm: str  # the peers'
    steps: int  # this and the rest are from rl-baselines3-zoo 2.9.2
    num_envs: int
    settings: dict[str, Any]


RACES = {
    "CartPole-v1": Race(
        score=475,
        eval_every=2_000,
        scripts=("dqn_cartpole",),
        algorithm="DQN",
        steps=50_000,
        num_envs=1,
        settings={
            "learning_rate": 2.3e-3,
            "batch_size": 64,
            "buffer_size": 100_000,
            "learning_starts": 1_000,
            "target_update_interval": 10,
            "train_freq": 256,
            "gradient_steps": 128,
            "exploration_fraction": 0.16,
            "exploration_final_eps": 0.04,
            "policy_kwargs": {"net_arch": [256, 256]},
        },
    ),
    "LunarLander-v3": Race(
        score=200,
        eval_every=32_768,
        scripts=("ppo_lunarlander",),
        algorithm="PPO",
        steps=1_000_000,
        num_envs=16,
        settings={"n_steps": 1024, "gae_lambda": 0.98, "gamma": 0.999, "n_epochs": 4, "ent_coef": 0.01},
    ),
    "HalfCheetah-v5": Race(
        score=5_000,
        eval_every=5_000,
        scripts=("sac_mujoco", "xqc_mujoco"),
        algorithm="SAC",
        steps=1_000_000,
        num_envs=1,
        settings={"learning_starts": 10_000},
    ),
}


class Reached(Exception):
    """An evaluation has the score."""


class OutOfTime(Exception):
    """The run has used its seconds."""


class Judge:
    """Scores every runner on the same episodes, and keeps the time that this takes."""

    def __init__(self, env_id: str, score: float, limit: float) -> None:
        self.env, self.score, self.seconds = gym.make(env_id), score, 0.0
        self.deadline, self.best = time.monotonic() + limit, -math.inf

    def evaluate(self, act: Callable[[Any], Any]) -> None:
        start, total = time.monotonic(), 0.0
        if start - self.seconds > self.deadline:
            raise OutOfTime
        for seed in range(10_000, 10_000 + EPISODES):
            (observation, _), ended = self.env.reset(seed=seed), False
            while not ended:
                observation, reward, terminated, truncated, _ = self.env.step(act(observation[None])[0])
                total, ended = total + float(reward), terminated or truncated
        self.seconds += time.monotonic() - start
        self.best = max(self.best, total / EPISODES)
        if self.best >= self.score:
            raise Reached


def run_script(name: str, env_id: str, seed: int, race: Race, judge: Judge) -> None:
    script = load_script(ALGOS / f"{name}.py")  # The compiler needs a module that it can import.
    script.Run.evaluate_periodically = lambda run: judged(run, judge)
    settings = {"env_id": env_id, "seed": seed, "eval_every": race.eval_every, "eval_episodes": 1, "threads": 1}
    with tempfile.TemporaryDirectory() as folder:
        script.train(replace(script.PRESETS["fast"], log_dir=folder, **settings))


def judged(run: Any, judge: Judge) -> None:
    run.evaluated_step = run.step
    judge.evaluate(run.agent.act)


def run_peer(peer: str, env_id: str, seed: int, race: Race, judge: Judge) -> None:
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    algorithm = getattr(importlib.import_module(PACKAGES[peer]), race.algorithm)
    model = algorithm("MlpPolicy", make_vec_env(env_id, race.num_envs, seed), seed=seed, device="cpu", **race.settings)

    def after_step(*_: Any) -> bool:
        steps = model.num_timesteps - race.num_envs  # One step late, so that the update after a rollout counts.
        if steps and steps % race.eval_every < race.num_envs:
            judge.evaluate(lambda observations: model.predict(observations, deterministic=True)[0])
        return True

    model.learn(race.steps, callback=after_step)


def main(env_id: str, runner: str, seed: str, limit: str) -> None:
    race, reached = RACES[env_id], False
    judge = Judge(env_id, race.score, float(limit))
    try:
        (run_script if runner in race.scripts else run_peer)(runner, env_id, int(seed), race, judge)
    except Reached:
        reached = True
    except OutOfTime:
        pass
    print(json.dumps({"reached": reached, "best": judge.best, "evaluating": judge.seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
