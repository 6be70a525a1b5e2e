# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock", "gymnasium>=1.4", "metaworld>=3.1.2", "moviepy>=2.2", "numpy>=2.1", "psutil",
#     "pydantic>=2.11", "tensorboard", "torch>=2.13", "tqdm", "tyro>=1.0",
# ]
# ///
"""DDQN on Meta-World: Q-learning for a robot arm, with each action dimension cut into a few bins.

van Hasselt et al. 2015, "Deep Reinforcement Learning with Double Q-learning", arXiv 1509.06461, on the tasks of Yu et
al. 2019, arXiv 1910.10897. The reference gives each of the 5 ** 4 combinations of bins a value of its own. `--factored`
gives each bin of each dimension a value, and averages over dimensions (Seyde et al. 2023, arXiv 2210.12566), so that
one step teaches about every action that shares a bin with it. Judge by success: here the return does not measure it.

Departures: a small network on state, not pixels; Adam; Polyak averaging in place of target copies.

    python algos/ddqn_metaworld.py --preset fast --env-id button-press-v3
    python algos/ddqn_metaworld.py --evaluate runs/<run>/model.pt --capture-video 1
"""

import argparse
import copy
import csv
import ctypes
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
import signal
import sys
import threading
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import filelock
import gymnasium as gym
import numpy as np
import psutil
import pydantic
import torch
import tyro
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "ddqn_metaworld"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclass
class Args:
    """Train DDQN on a Meta-World task, or score a saved model."""

    env_id: str = "button-press-v3"  # a Meta-World task, or any id with flat Box observations and bounded Box actions
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON, passed to the environment
    seed: NonNegativeInt = 532  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 1_000_000  # simulator steps in all environments, whatever the action repeat
    num_envs: PositiveInt = 1  # environments stepped together
    vary_positions: bool = False  # a new layout for every episode, so that evaluation's are never trained on
    box_position: tuple[float, float] = (-0.09, 0.86)  # button-press's fixed x and y; other tasks fix seed 0's layout
    observation: Literal["first6", "full", "relative"] = "first6"  # of a task's 39 values: see `features`
    action_repeat: PositiveInt = 1  # simulator steps that an action lasts
    reward_scale: PositiveFloat = 1.0  # multiplies the rewards that are learned from

    bins: Annotated[int, pydantic.Field(ge=2)] = 5  # evenly spaced values of each action dimension
    factored: bool = False  # a value for each dimension and bin, not for each combination
    hidden_sizes: tuple[PositiveInt, ...] = (200, 200)  # of the network
    layer_norm: bool = False  # before each ReLU

    gamma: Fraction = 0.99  # discount for each action
    n_step: PositiveInt = 1  # actions whose rewards are summed before bootstrapping
    double_q: bool = True  # the online network picks the next action; off: DQN
    learning_rate: NonNegativeFloat = 1e-4  # Adam's rate
    anneal_fraction: Fraction = 0.0  # the last part of the run, over which the rate falls to 0
    tau: Fraction = 0.005  # share of the network mixed into the target at each update
    batch_size: PositiveInt = 512  # transitions in an update
    buffer_size: PositiveInt = 1_000_000  # transitions in the replay
    learning_starts: NonNegativeInt = 3_000  # random steps before the first update
    train_frequency: PositiveInt = 50  # steps between rounds of updates
    gradient_steps: PositiveInt = 50  # updates in a round
    start_e: Fraction = 0.2  # first chance of a random action (if factored, in each dimension)
    end_e: Fraction = 0.0  # its floor
    epsilon_decay: Fraction = 0.99  # multiplies it
    epsilon_frequency: PositiveInt = 1_000  # steps between those decays

    eval_every: NonNegativeInt = 1_000  # steps between evaluations; 0: only the final one
    eval_episodes: PositiveInt = 1  # episodes in an evaluation
    eval_seed: NonNegativeInt = 10_000  # episode i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 10_000  # an evaluation episode is cut here
    stop_at_return: float | None = None  # finish once a periodic evaluation reaches this
    stop_at_success: Fraction | None = None  # or this success rate
    save_every: NonNegativeInt = 50_000  # steps between numbered model files; 0: none
    render: bool = False  # watch the evaluations in a window

    preset: Literal["reference", "fast"] = "reference"  # where the defaults come from (in Python, use PRESETS)
    config: str | None = None  # take the defaults from this JSON file
    evaluate: str | None = None  # score this saved model, with its settings as the defaults
    init_from: str | None = None  # start from this saved model's weights
    dry_run: bool = False  # check everything, print what the run needs as JSON, and stop
    exp_name: str = ""  # the run's label; empty: this file's name
    log_dir: str = "runs"  # parent of the run folder
    log_every: PositiveInt = 1_000  # steps between logged losses
    device: str = "cpu"  # cpu (quickest for small networks), cuda, or auto: CUDA if there is one
    threads: NonNegativeInt = 1  # torch's threads; 0: the cores that this process may use, up to 8
    compile: bool = True  # compile the update, if there is a C++ compiler
    max_minutes: PositiveFloat | None = None  # pause with a checkpoint after this long
    checkpoint_minutes: NonNegativeFloat = 30.0  # time between checkpoints; 0: save at every step
    capture_video: NonNegativeInt = 0  # film this many episodes of the final evaluation
    track: bool = False  # mirror the curves to Weights & Biases


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast",
        seed=1,
        total_timesteps=100_000,
        num_envs=4,
        vary_positions=True,
        observation="relative",
        action_repeat=4,
        reward_scale=0.01,
        bins=3,
        factored=True,
        hidden_sizes=(128, 128),
        layer_norm=True,
        gamma=0.95,
        n_step=3,
        learning_rate=1e-3,
        anneal_fraction=0.5,
        tau=0.02,
        batch_size=128,
        learning_starts=4_000,
        train_frequency=4,
        gradient_steps=1,
        start_e=0.5,
        end_e=0.1,
        epsilon_decay=0.96,
        eval_every=0,
        eval_episodes=50,
        save_every=0,
    ),
}


# ==== Meta-World: the agent and its loss ====


class Agent(nn.Module):
    """An action is one choice for each of H heads: one head over all combinations, or a head for each dimension."""

    def __init__(self, args: Args, observation_size: int, low: list[float], high: list[float]) -> None:
        super().__init__()
        self.args, self.observation_size, self.low, self.high = args, observation_size, low, high
        self.heads = len(low) if args.factored else 1
        self.choices: int = args.bins ** (len(low) // self.heads)
        require(self.choices <= 10**6, f"{self.choices} actions are too many: use --factored, or fewer --bins")
        sizes = [observation_size, *args.hidden_sizes]
        self.body = nn.Sequential()
        for inputs, outputs in itertools.pairwise(sizes):
            norm = nn.LayerNorm(outputs) if args.layer_norm else nn.Identity()
            self.body.extend([nn.Linear(inputs, outputs), norm, nn.ReLU()])
        self.last = nn.Linear(sizes[-1], self.heads * self.choices)

    def forward(self, observations: Tensor) -> Tensor:
        """Every choice's value [B, H, choices]."""
        return self.last(self.body(observations.float())).unflatten(1, (self.heads, self.choices))

    def q(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The value [B] of actions [B, H]: the mean over heads. It reads only their rows of the last layer."""
        if self.args.factored:  # so few rows that picking them out would cost more than it saves
            return self(observations).gather(2, actions[:, :, None]).mean(dim=(1, 2))
        weight, bias = F.embedding(actions[:, 0], self.last.weight), self.last.bias.gather(0, actions[:, 0])
        return (self.body(observations) * weight).sum(dim=1) + bias

    @torch.no_grad()
    def greedy(self, observations: np.ndarray) -> np.ndarray:
        return self(to_tensor(observations, self)).argmax(dim=2).cpu().numpy()

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """From choices [B, H] to the environment's actions. Jointly, the first dimension is the lowest digit."""
        bins = self.args.bins
        digits = actions if self.args.factored else actions // bins ** np.arange(len(self.low)) % bins
        return to_bounds(2 * digits / (bins - 1) - 1, self.low, self.high)

    def encode(self, actions: np.ndarray) -> np.ndarray:
        """The choices [B, H] nearest to the environment's actions: the inverse of `decode`."""
        bins, shares = self.args.bins, (actions - self.low) / np.subtract(self.high, self.low)
        digits = np.rint(shares.clip(0, 1) * (bins - 1)).astype(np.int64)
        return digits if self.args.factored else (digits * bins ** np.arange(len(self.low))).sum(1, keepdims=True)

    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.decode(self.greedy(observations))

    @torch.no_grad()
    def value(self, observations: np.ndarray) -> np.ndarray:
        return self(to_tensor(observations, self)).amax(dim=2).mean(dim=1).cpu().numpy()


class Batch(NamedTuple):
    observation: Tensor  # [B, S]
    action: Tensor  # [B, H]
    reward: Tensor  # [B], discounted and summed over the n-step window
    discount: Tensor  # [B], gamma ** actions in the window; 0 after a termination
    next_observation: Tensor  # [B, S], at the window's end


@torch.no_grad()
def td_target(args: Args, agent: Agent, target: Agent, batch: Batch) -> Tensor:
    """The online network picks the action and the target network values it (van Hasselt et al. 2015, eq. 4)."""
    if args.double_q:
        next_q = target.q(batch.next_observation, agent(batch.next_observation).argmax(dim=2))
    else:
        next_q = target(batch.next_observation).amax(dim=2).mean(dim=1)
    return batch.reward + batch.discount * next_q


def compute_loss(args: Args, agent: Agent, target: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise, and values to log."""
    q = agent.q(batch.observation, batch.action)
    loss = F.mse_loss(q, td_target(args, agent, target, batch))
    return loss, {"td_loss": loss, "q_values": q.mean()}


# ==== Meta-World: training ====


def update(args: Args, agent: Agent, target: Agent, optimizer: "Adam", batch: Batch) -> dict[str, Tensor]:
    loss, logged = compute_loss(args, agent, target, batch)
    optimizer.minimize(loss)
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), agent.parameters(), strict=True):
            slow.lerp_(fast, args.tau)
    return {name: value.detach() for name, value in logged.items()}


def explore(args: Args, agent: Agent, observations: np.ndarray, step: int, rng: np.random.Generator) -> np.ndarray:
    """Random choices [B, H] until learning starts, then epsilon-greedy ones."""
    random_actions = rng.integers(agent.choices, size=(len(observations), agent.heads))
    if step < args.learning_starts:
        return random_actions
    epsilon = max(args.end_e, args.start_e * args.epsilon_decay ** (step // args.epsilon_frequency))
    return np.where(rng.random(random_actions.shape) < epsilon, random_actions, agent.greedy(observations))


def train(args: Args) -> dict[str, Any]:
    args, agent = prepare(args)
    target = copy.deepcopy(agent).requires_grad_(False)
    optimizer = Adam(agent.parameters(), args.learning_rate)
    rng = np.random.default_rng(args.seed)
    replay = Replay(args, agent.observation_size, agent.heads)
    envs = Envs(args)
    learn = compiled(args, partial(update, args, agent, target, optimizer))

    checkpointed = {"agent": agent, "target": target, "optimizer": optimizer, "rng": rng, "replay": replay}
    with closing(envs), open_run(args, checkpointed | {"envs": envs}) as run:
        while run.going():
            actions = explore(args, agent, envs.observations, run.step, rng)
            envs.send(agent.decode(actions))
            if run.step >= args.learning_starts and (rounds := run.due(args.train_frequency)):
                progress = run.step / args.total_timesteps
                optimizer.rate.fill_(args.learning_rate * annealing(progress, args.anneal_fraction))
                for _ in range(rounds * args.gradient_steps):
                    run.losses = learn(replay.sample(args.batch_size, rng, agent))
            step = envs.receive()
            replay.add(step, actions)
            run.record(step)
            for info, ended in zip(step.next_info, step.terminated | step.truncated, strict=True):
                if ended and "succeeded" in info:
                    run.log("charts/episodic_success", info["succeeded"])
            if args.save_every and run.due(args.save_every):
                run.save_model(f"model_{run.step // args.save_every * args.save_every}.pt")
        return run.finish()


def features(values: np.ndarray, kind: str) -> np.ndarray:
    """What the agent sees of a task's 39 values."""
    if kind != "relative":
        return values[:6] if kind == "first6" else values  # the first six: hand xyz, gripper, the object's x and y
    hand, thing, goal = values[0:3], values[4:7], values[36:39]
    offsets = np.concatenate([thing - hand, goal - thing, goal - hand])  # in metres; the tanh magnifies the last few cm
    speeds = np.concatenate([hand - values[18:21], thing - values[22:25]])
    return np.concatenate([5 * (hand - (0, 0.6, 0.2)), values[3:4], 5 * offsets, np.tanh(30 * offsets), 50 * speeds])


# ==== Annealing ====


def annealing(progress: float, fraction: float) -> float:
    """A factor of 1 that falls linearly to 0 over the last `fraction` of the run."""
    return min(1.0, (1 - progress) / fraction) if fraction else 1.0


# ==== Plumbing: the algorithm ends here ====
# Nothing below needs reading to follow it or to change it.


# ==== Meta-World: replay and environment ====


class Replay:
    """A ring of single steps, in which an environment's next step lies `num_envs` rows on."""

    def __init__(self, args: Args, observation_size: int, heads: int) -> None:
        require(args.buffer_size >= args.num_envs, "--buffer-size must be at least --num-envs")
        self.args, self.added, size = args, 0, args.buffer_size
        self.nbytes = reserve(size * (8 * observation_size + 4 * heads + 6), "--buffer-size")
        self.observations, self.next_observations = np.zeros((2, size, observation_size), np.float32)
        self.actions, self.rewards = np.zeros((size, heads), np.int32), np.zeros(size, np.float32)
        self.terminated, self.ended = np.zeros((2, size), bool)

    def add(self, step: "Step", actions: np.ndarray) -> None:
        rows = (self.added + np.arange(len(actions))) % self.args.buffer_size
        self.observations[rows], self.next_observations[rows] = step.observation, step.next_observation
        self.actions[rows], self.rewards[rows] = actions, step.reward * self.args.reward_scale
        self.terminated[rows], self.ended[rows] = step.terminated, step.terminated | step.truncated
        self.added += len(actions)

    def sample(self, size: int, rng: np.random.Generator, module: nn.Module) -> Batch:
        args = self.args
        times = rng.integers(max(0, self.added - args.buffer_size), self.added, size)
        first = last = times % args.buffer_size
        rewards, discounts = self.rewards[first], np.full(size, args.gamma)
        for _ in range(args.n_step - 1):  # A window grows until its episode ends, or the steps stored so far do.
            grows = ~self.ended[last] & (times + args.num_envs < self.added)
            times += grows * args.num_envs
            last = times % args.buffer_size
            rewards += grows * discounts * self.rewards[last]
            discounts[grows] *= args.gamma
        arrays: list[Any] = [self.observations.take(first, axis=0), self.actions[first].astype(np.int64), rewards]
        arrays += [discounts * ~self.terminated[last], self.next_observations.take(last, axis=0)]
        return Batch._make(to_tensor(array, module) for array in arrays)


class Task(gym.Wrapper):
    """A Meta-World task whose layout follows the reset's seed, which the package itself ignores."""

    def __init__(self, args: Args, task: Any) -> None:
        super().__init__(task)
        self.args, self.task = args, task
        task._partially_observable, task._set_task_called = False, True
        task._freeze_rand_vec, task.seeded_rand_vec = False, True
        vars(task).pop("sawyer_observation_space", None)  # cached with the goal's bounds at 0, and `step` clips to it
        if args.env_id == "button-press-v3" and not args.vary_positions:
            task._freeze_rand_vec, task._last_rand_vec = True, np.array([*args.box_position, 0.115])
        task.model.vis.quality.shadowsize = task.model.vis.quality.offsamples = 0  # most of a software frame's cost
        view = {"azimuth": 145, "elevation": -25, "distance": 1.3, "lookat": np.array([0, 0.65, 0.15])}
        task.mujoco_renderer.default_cam_config = view  # from the package's own, the arm hides the table
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, features(np.zeros(39), args.observation).shape)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None or not self.args.vary_positions:
            self.task.seed(seed if self.args.vary_positions else 0)
        values, info = self.task.reset()
        return features(values, self.args.observation), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        values, reward, terminated, truncated, info = self.task.step(action)
        if self.task.render_mode == "human":
            self.task.render()
        return features(values, self.args.observation), reward, terminated, truncated, info


class Repeat(gym.Wrapper):
    """Repeats an action and sums its rewards. `info` counts the simulator's steps, and has each one's success."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self.times, self.succeeded = times, False
        self.metadata = env.metadata | {"render_fps": env.metadata.get("render_fps", 30) / times}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.succeeded = False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        total, infos, terminated, truncated = 0.0, list[dict[str, Any]](), False, False
        while len(infos) < self.times and not (terminated or truncated):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            infos.append(info)
        info = info | {"simulator_steps": len(infos)}
        if flags := [bool(each[key]) for each in infos for key in ("success", "is_success") if key in each]:
            self.succeeded |= any(flags)
            info |= {"success": flags, "succeeded": self.succeeded}
        return observation, total, terminated, truncated, info


def make_env(args: Args, evaluation: bool = False, film: bool = False) -> gym.Env:
    import metaworld

    display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    require(display or not args.render, "--render needs a display; without one, use --capture-video")
    mode = "rgb_array" if film else "human" if args.render and evaluation else None
    options = dict(args.env_kwargs, render_mode=mode) if mode else args.env_kwargs
    if args.env_id in metaworld.ALL_V3_ENVIRONMENTS:
        task = metaworld.ALL_V3_ENVIRONMENTS[args.env_id](**options)
        return Repeat(Task(args, task), args.action_repeat)
    newer = re.sub(r"(-v\d+)?$", "-v3", args.env_id, count=1)
    require(newer not in metaworld.ALL_V3_ENVIRONMENTS, f"Meta-World has no {args.env_id}: use {newer}")
    return Repeat(gym.make(args.env_id, **options), args.action_repeat)


def describe_env(env: gym.Env) -> dict[str, Any]:
    """The agent's constructor arguments."""
    return {"observation_size": observation_size(env), **action_bounds(env)}


# ==== Memory ====


def reserve(nbytes: int, flag: str) -> int:
    """Arrays take their memory only as they fill, so a replay that is too large would fail hours into a run."""
    memory = psutil.virtual_memory().total
    require(nbytes < memory, f"{flag} needs {nbytes / 1e9:.1f} GB of memory, and there are {memory / 1e9:.1f}")
    return nbytes


# ==== Flat spaces ====


def observation_size(env: gym.Env) -> int:
    space = env.observation_space
    require(
        isinstance(space, gym.spaces.Box) and len(space.shape) == 1, f"observations must be a flat Box, not {space}"
    )
    return gym.spaces.flatdim(space)


def action_bounds(env: gym.Env) -> dict[str, list[float]]:
    space = cast(gym.spaces.Box, env.action_space)
    fits = isinstance(space, gym.spaces.Box) and len(space.shape) == 1 and space.is_bounded()
    require(fits, f"this script cannot act in {space}; continuous actions must be a flat Box with finite bounds")
    return {"low": space.low.tolist(), "high": space.high.tolist()}


def to_bounds(actions: np.ndarray, low: Sequence[float], high: Sequence[float]) -> np.ndarray:
    """From [-1, 1] to the environment's bounds."""
    scaled = np.add(low, high) / 2 + actions * np.subtract(high, low) / 2
    return scaled.clip(low, high).astype(np.float32)


# ==== Adam ====


class Adam(nn.Module):
    """Gradient, clipping and Adam (Kingma and Ba 2014) in one call that compiles, as `torch.optim`'s step does not."""

    def __init__(
        self, weights: Iterable[Tensor], rate: float, eps: float = 1e-8, max_norm: float | None = None
    ) -> None:
        super().__init__()
        self.weights, self.eps, self.max_norm = [weight for weight in weights if weight.requires_grad], eps, max_norm
        zeros = self.weights[0].new_zeros(sum(weight.numel() for weight in self.weights))
        self.rate, self.count = nn.Buffer(zeros.new_tensor(rate)), nn.Buffer(zeros.new_zeros(()))
        self.mean, self.square = nn.Buffer(zeros), nn.Buffer(zeros.clone())

    def minimize(self, loss: Tensor) -> None:
        gradients = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        with torch.no_grad():
            gradient = torch.cat([part.flatten() for part in gradients])
            if self.max_norm:
                gradient *= (self.max_norm / (gradient.norm() + 1e-6)).clamp(max=1)
            self.count.add_(1)
            mean = self.mean.lerp_(gradient, 0.1) / (1 - 0.9**self.count)
            square = self.square.lerp_(gradient.square(), 0.001) / (1 - 0.999**self.count)
            change = self.rate * mean / (square.sqrt() + self.eps)
            for weight, part in zip(self.weights, change.split([w.numel() for w in self.weights]), strict=True):
                weight.sub_(part.view_as(weight))


# ==== Environments that resume ====


class Step(NamedTuple):
    """One step of every environment. `next_observation` is the true one, never that of a reset."""

    observation: np.ndarray
    info: Sequence[dict[str, Any]]
    action: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    next_observation: np.ndarray
    next_info: Sequence[dict[str, Any]]


def training_seed(args: Args, index: int) -> int:
    """Each run seed owns a million environment seeds, all above those of evaluation."""
    return 2**30 + (args.seed * 1_000_003 + index) % (2**30 - 2**24)


class Recorded(gym.Wrapper):
    """Seeds every episode and keeps its actions, which is enough to get back to any moment."""

    def __init__(self, args: Args, index: int, parent: int) -> None:
        if os.getpid() != parent:  # In a process of its own, it leaves stopping to the trainer.
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        super().__init__(make_env(args))
        self.index, self.stride = index, args.num_envs
        self.history: list[Any] = [training_seed(args, index)]  # the episode's seed, then its actions

    def advance(self, actions: Sequence[Any] | dict[int, Any]) -> tuple[Any, ...]:
        self.history.append(action := actions[self.index])
        if isinstance(action, list):
            action = np.array(action, self.action_space.dtype)
        observation, reward, terminated, truncated, info = self.env.step(action)
        after = following = np.array(observation), dict(info)  # copies: some environments reuse theirs
        if terminated or truncated:
            self.history = [self.history[0] + self.stride]
            following = self.env.reset(seed=self.history[0])
        return float(reward), bool(terminated), bool(truncated), *after, *following

    def replay(self, histories: Sequence[list[Any]]) -> tuple[Any, ...]:
        seed, *actions = histories[self.index]
        self.history = [seed]
        following: tuple[Any, ...] = self.env.reset(seed=seed)
        for action in actions:
            following = self.advance({self.index: action})[-2:]
        return following


class Envs:
    def __init__(self, args: Args, processes: bool = False) -> None:
        makers: list[Any] = [partial(Recorded, args, index, os.getpid()) for index in range(args.num_envs)]
        self.envs = gym.vector.AsyncVectorEnv(makers) if processes else gym.vector.SyncVectorEnv(makers)
        self.replay(self.envs.call("history"))

    def send(self, actions: np.ndarray) -> None:
        self.actions = finite(actions, "an action")

    def receive(self) -> Step:
        *outcome, next_infos, observations, infos = zip(*self.envs.call("advance", self.actions.tolist()), strict=True)
        reward, terminated, truncated, following = map(np.array, outcome)
        step = Step(self.observations, self.infos, self.actions, reward, terminated, truncated, following, next_infos)
        finite(reward, "a reward"), finite(following, "an observation")
        self.observations: np.ndarray = np.array(observations)
        self.infos: Sequence[dict[str, Any]] = infos
        return step

    def replay(self, histories: Sequence[list[Any]]) -> None:
        observations, self.infos = zip(*self.envs.call("replay", histories), strict=True)
        self.observations = np.array(observations)

    def state_dict(self) -> dict[str, Any]:
        return {"histories": self.envs.call("history"), "observations": torch.from_numpy(self.observations)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.replay(state["histories"])
        check_restored(self.observations, state["observations"])

    def close(self) -> None:
        self.envs.close()


def check_restored(observations: np.ndarray, saved: Tensor) -> None:
    if not np.array_equal(observations, saved.numpy()):
        say("warning: the environment did not replay to its saved observation; the run goes on, but not exactly")


# ==== Evaluation and saved models ====


def evaluate(args: Args, agent: Agent, first_seed: int, videos: Path | None = None) -> dict[str, Any]:
    """Play whole episodes in an environment of their own, leaving training's random numbers alone."""
    films = args.capture_video if videos else 0
    returns, lengths, successes = [], [], []
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())))
        stack.callback(agent.train, agent.training)
        agent.eval()
        for index, seed in enumerate(range(first_seed, first_seed + args.eval_episodes)):
            if index in (0, films):
                env = stack.enter_context(closing(make_env(args, evaluation=True, film=index < films)))
            torch.manual_seed(seed)
            observation, _ = env.reset(seed=seed)
            total, length, flags, ended = 0.0, 0, [], False
            with camera(env, videos / f"{digest(args)}-{seed}.mp4" if videos and index < films else None) as shoot:
                while not ended and length < args.eval_max_steps:
                    if STOP:
                        raise Paused
                    shoot()
                    observation, reward, terminated, truncated, info = env.step(agent.act(np.array([observation]))[0])
                    total, length = total + float(reward), length + info.get("simulator_steps", 1)
                    flags += np.ravel(info.get("success", info.get("is_success", []))).tolist()
                    ended = terminated or truncated
            returns.append(finite(total, "an evaluation return"))
            lengths.append(length)
            successes.append(flags)
    scores = {"returns": returns, "lengths": lengths}
    scores |= {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))}
    if any(successes):
        scores["success_rate"] = float(np.mean([any(flags) for flags in successes]))
        scores["final_success_rate"] = float(np.mean([any(flags[-1:]) for flags in successes]))
    return scores


@contextmanager
def camera(env: gym.Env, path: Path | None) -> Iterator[Callable[[], None]]:
    if path is None:
        yield lambda: None
        return
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    path.parent.mkdir(exist_ok=True)
    height, width, _ = np.shape(cast(np.ndarray, env.render()))
    fps = env.metadata.get("render_fps", 30)
    with atomic(path) as draft, FFMPEG_VideoWriter(str(draft), (width, height), fps) as film:
        yield lambda: film.write_frame(env.render())


def read_file(path: str | Path, mmap: bool) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch would not check the sums
        require(archive.testzip() is None, f"{path} is damaged: a checksum is wrong")
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def read_model(path: str | Path) -> dict[str, Any]:
    with refusing(f"{path} is missing, damaged, or not a saved model"):
        saved = read_file(path, mmap=Path(path).name == "checkpoint.pt")  # leave a replay on disk
        require(saved["format"] <= FORMAT, f"{path} has format {saved['format']}, which needs a newer script")
        require(saved["algorithm"] == ALGORITHM, f"{path} is a model of {saved['algorithm']}, not of {ALGORITHM}")
        return {key: saved[key] for key in ("settings", "spaces", "weights", "steps")}


def load_agent(path: str | Path, device: str = "cpu") -> Agent:
    """A saved agent, whose `act` and `value` take numpy batches of the observations that `make_env` gives."""
    saved = read_model(path)
    agent = Agent(validated(saved["settings"]), **saved["spaces"])
    agent.load_state_dict(saved["weights"])
    return agent.to(device).eval()


def evaluate_model(args: Args) -> dict[str, Any]:
    """Score the file `args.evaluate`, and put any films beside it."""
    path, start = Path(args.evaluate or ""), time.monotonic()
    args, agent = prepare(replace(args, init_from=str(path), evaluate=None))
    scores = evaluate(args, agent, args.eval_seed, path.parent / "videos")
    return result(args, read_model(path)["steps"], time.monotonic() - start, "evaluate", scores)


def result(args: Args, steps: int, seconds: float, stop_reason: str, scores: dict[str, Any]) -> dict[str, Any]:
    device, cpuinfo = pick_device(args), Path("/proc/cpuinfo")
    cpu = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    hardware = {"cpu": cpu[0] if cpu else platform.processor(), "simd": torch.backends.cpu.get_cpu_capability()}
    hardware |= {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type}
    versions = {name: importlib.metadata.version(name) for name in PACKAGES if name.replace("-", "_") in sys.modules}
    return {
        **{"format": FORMAT, "script": SCRIPT, "algorithm": ALGORITHM, "env_id": args.env_id, "seed": args.seed},
        **{"steps": steps, "seconds": round(seconds, 2), "stop_reason": stop_reason, **scores},
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {**hardware, "cores": usable_cores(), "threads": torch.get_num_threads()},
    }


# ==== Run folder ====

FORMAT = 1
SOURCE = Path(__file__).read_text(encoding="utf-8-sig")
SCRIPT = ALGORITHM if Path(__file__).name == "script.py" else Path(__file__).stem
PACKAGES = ("torch", "numpy", "gymnasium", "ale-py", "Box2D", "mujoco", "metaworld")
# Settings that say where and how a run happens, and not what is learned.
LOCAL = {"exp_name", "log_dir", "log_every", "device", "threads", "compile", "max_minutes", "checkpoint_minutes"}
LOCAL |= {"capture_video", "track", "render"}
STOP: list[int] = []  # the signals received: Ctrl-C and SIGTERM


class Paused(Exception):
    """The run stopped before its end. Starting it again goes on with it."""


@dataclass
class Progress:
    """The part of a run's own bookkeeping that is checkpointed."""

    returns: np.ndarray  # of the episodes under way
    lengths: np.ndarray
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    step: int = 0
    last_step: int = 0
    logged_step: int = 0
    evaluated_step: int = 0
    best_return: float = -math.inf
    stop_reason: str = ""
    seconds: float = 0.0
    metrics_bytes: int = 0
    losses: dict[str, Any] = field(default_factory=dict)  # the latest, until they are logged


class Run(Progress):
    """Counts steps, and between them logs, evaluates and saves."""

    def __init__(self, args: Args, checkpointed: dict[str, Any], folder: Path, stack: ExitStack) -> None:
        super().__init__(np.zeros(args.num_envs), np.zeros(args.num_envs, np.int64))
        self.args, self.checkpointed, self.agent, self.folder = args, checkpointed, checkpointed["agent"], folder
        self.finished = (folder / "result.json").exists()
        if self.finished:
            say("This run has already finished.")
            return
        if (folder / "checkpoint.pt").exists():
            with refusing(f"{folder / 'checkpoint.pt'} is damaged; move it away to start afresh"):
                saved = read_file(folder / "checkpoint.pt", mmap=False)
            restore(checkpointed, saved["state"])
            restore(self, saved["progress"])
            torch.set_rng_state(saved["torch_rng"])
            torch.cuda.set_rng_state_all(saved["cuda_rng"][: torch.cuda.device_count()])
        write_text(folder / "script.py", SOURCE)
        write_text(folder / "config.json", json.dumps(settings(args), indent=2) + "\n")
        self.first_step, self.opened = self.step, time.monotonic()
        self.origin, self.saved_at = self.opened - self.seconds, self.opened

        # Cut the curves back to the checkpoint. TensorBoard's readers disagree about purging, so write its file anew.
        self.metrics = stack.enter_context((folder / "metrics.csv").open("a+", 1, "utf-8", newline=""))
        self.metrics.truncate(min(self.metrics_bytes, self.metrics.tell()))
        for stale in [*folder.glob("events.out.tfevents.*"), *folder.glob(".draft-*")]:
            stale.unlink()
        self.board = stack.enter_context(SummaryWriter(str(folder.absolute()), flush_secs=10))
        self.metrics.seek(0)
        for row in csv.DictReader(self.metrics):
            when = time.time() - self.seconds + float(row["seconds"])
            self.board.add_scalar(row["tag"], float(row["value"]), int(row["step"]), when)
        if not self.metrics.tell():
            self.metrics.write("step,seconds,tag,value\n")
        if args.track:
            options = {"name": folder.name, "id": folder.name[-64:], "config": settings(args), "resume": "allow"}
            self.tracker = stack.enter_context(importlib.import_module("wandb").init(dir=folder, **options))

        pause = 0.5 if sys.stderr.isatty() else 60
        bar = tqdm(total=args.total_timesteps, initial=self.step, unit="step", mininterval=pause, maxinterval=2 * pause)
        self.bar = stack.enter_context(bar)

    def going(self) -> bool:
        """Do what is due, and say whether to take another step."""
        args = self.args
        if self.finished:
            return False
        if self.step // args.log_every > self.logged_step // args.log_every:
            self.log_losses()
        if args.eval_every and self.step // args.eval_every > self.evaluated_step // args.eval_every:
            scores = self.evaluate(args.eval_seed + 1_000_000)
            self.evaluated_step = self.step
            self.save_model("model.pt")
            if scores["return_mean"] > self.best_return:
                self.best_return = scores["return_mean"]
                self.save_model("best.pt")
            for goal, key in (("stop_at_return", "return_mean"), ("stop_at_success", "success_rate")):
                if getattr(args, goal, None) is not None and scores.get(key, -math.inf) >= getattr(args, goal):
                    self.stop_reason = goal
        if self.stop_reason or self.step >= args.total_timesteps:
            return False
        now = time.monotonic()
        if STOP or (args.max_minutes and now - self.opened > 60 * args.max_minutes and self.step > self.first_step):
            self.save_checkpoint()
            raise Paused(f" at step {self.step}")
        if now - self.saved_at > 60 * args.checkpoint_minutes:
            self.save_checkpoint()
        return True

    def record(self, step: Step) -> None:
        self.last_step = self.step
        self.returns += step.reward
        counts = [info.get("simulator_steps", 1) for info in step.next_info]
        self.lengths += counts
        for index in (step.terminated | step.truncated).nonzero()[0]:
            self.step = self.last_step + sum(counts[: index + 1])  # TensorBoard shows only one point for a step
            self.log("charts/episodic_return", self.returns[index])
            self.log("charts/episodic_length", self.lengths[index])
            self.recent_returns.append(float(self.returns[index]))
            self.bar.set_postfix_str(f"return {np.mean(list(self.recent_returns)[-10:]):.1f}", refresh=False)
            self.returns[index], self.lengths[index] = 0, 0
        self.step = self.last_step + sum(counts)
        self.bar.update(min(self.step, self.args.total_timesteps) - self.bar.n)

    def due(self, interval: int) -> int:
        """How many multiples of `interval` the last recorded step passed."""
        return self.step // interval - self.last_step // interval

    def log(self, tag: str, value: Any) -> None:
        value = finite(float(value.item() if isinstance(value, Tensor) else value), tag)
        row = self.step, f"{time.monotonic() - self.origin:.2f}", tag, f"{value:.9g}"
        csv.writer(self.metrics, lineterminator="\n").writerow(row)
        self.board.add_scalar(tag, value, self.step)
        if self.args.track:
            self.tracker.log({tag: value, "global_step": self.step})

    def log_losses(self) -> None:
        for name, value in self.losses.items():
            self.log(name if "/" in name else f"losses/{name}", value)
        self.log("charts/SPS", self.step / (time.monotonic() - self.origin))
        self.logged_step, self.losses = self.step, {}

    def evaluate(self, first_seed: int, videos: Path | None = None) -> dict[str, Any]:
        try:
            scores = evaluate(self.args, self.agent, first_seed, videos)
        except Exception:
            self.save_checkpoint()  # Whatever stopped the evaluation, the training is whole.
            if STOP:
                raise Paused(f" at step {self.step}") from None
            raise
        for key in ("return_mean", "success_rate", "final_success_rate"):
            if key in scores and self.evaluated_step < self.step:
                self.log(f"eval/{key.removesuffix('_mean')}", scores[key])
        return scores

    def save_model(self, name: str, **more: Any) -> None:
        weights = {key: value.cpu() for key, value in self.agent.state_dict().items()}
        for key, value in weights.items():
            finite(value.numpy(), key)
        saved = {"format": FORMAT, "algorithm": ALGORITHM, "settings": settings(self.args), "steps": self.step}
        with atomic(self.folder / name) as draft, draft.open("wb") as file:
            torch.save({**saved, "spaces": self.agent.spaces, "weights": weights, **more}, file)

    def save_checkpoint(self) -> None:
        os.fsync(self.metrics.fileno())
        self.seconds, self.metrics_bytes = time.monotonic() - self.origin, self.metrics.tell()
        progress = snapshot({name: getattr(self, name) for name in Progress.__annotations__})
        cuda_rng = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        rngs = {"torch_rng": torch.get_rng_state(), "cuda_rng": cuda_rng}
        self.save_model("checkpoint.pt", state=snapshot(self.checkpointed), progress=progress, **rngs)
        self.save_model("model.pt")
        self.saved_at = time.monotonic()

    def finish(self) -> dict[str, Any]:
        if not self.finished:
            if self.logged_step < self.step:
                self.log_losses()
            self.save_model("model.pt")
            scores = self.evaluate(self.args.eval_seed, self.folder / "videos")
            self.board.flush()
            seconds, reason = time.monotonic() - self.origin, self.stop_reason or "total_timesteps"
            text = json.dumps(result(self.args, self.step, seconds, reason, scores), indent=2)
            write_text(self.folder / "result.json", text + "\n")
        elif self.args.capture_video:
            self.agent.load_state_dict(read_model(self.folder / "model.pt")["weights"])
            evaluate(self.args, self.agent, self.args.eval_seed, self.folder / "videos")
        (self.folder / "checkpoint.pt").unlink(missing_ok=True)
        return json.loads((self.folder / "result.json").read_text(encoding="utf-8-sig"))


@contextmanager
def open_run(args: Args, checkpointed: dict[str, Any]) -> Iterator[Run]:
    """Lock the run's folder, go on from its checkpoint if it has one, and turn signals into a request to pause."""
    env, label = (re.sub(r"[^A-Za-z0-9_.-]", "-", text)[:80].lstrip(".-") for text in (args.env_id, args.exp_name))
    folder = Path(args.log_dir).expanduser() / f"{env}__{label}__{args.seed}__{digest(args)}"
    size = sum(parameter.numel() for parameter in checkpointed["agent"].parameters())
    memory, threads = sum(getattr(item, "nbytes", 0) for item in checkpointed.values()), torch.get_num_threads()
    if args.dry_run:
        print(json.dumps({"folder": str(folder), "threads": threads, "parameters": size, "replay_bytes": memory}))
        raise SystemExit(0)
    with refusing(f"cannot make a folder in --log-dir {args.log_dir}"):
        folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / ".lock", timeout=0), ExitStack() as stack:
        say(f"{pick_device(args)}, {threads} threads, {size:,} parameters, {memory / 1e9:.2f} GB of replay: {folder}")
        stack.callback(STOP.clear)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, lambda received, _: STOP.append(received)))
        yield Run(args, checkpointed, folder, stack)


def digest(args: Args) -> str:
    learned = {name: value for name, value in settings(args).items() if name not in ("seed", "preset", *LOCAL)}
    return hashlib.sha256((SOURCE + json.dumps(learned, sort_keys=True)).encode()).hexdigest()[:10]


def snapshot(item: Any) -> Any:
    """Modules, optimisers, generators, arrays and objects made of them, as data that `weights_only` loads."""
    if hasattr(item, "state_dict"):
        return item.state_dict()
    if isinstance(item, np.random.Generator):
        return item.bit_generator.state
    if isinstance(item, np.ndarray):  # views, not copies, and nothing for a replay's empty part
        return [torch.from_numpy(block) if block.view(np.uint8).any() else None for block in blocks_of(item)]
    if isinstance(item, Tensor | np.generic):
        return item.detach() if isinstance(item, Tensor) else item.item()
    if isinstance(item, dict):
        return {name: snapshot(value) for name, value in item.items() if not isinstance(value, Args)}
    if isinstance(item, list | deque):
        return [torch.from_numpy(value) if isinstance(value, np.ndarray) else snapshot(value) for value in item]
    return snapshot(vars(item)) if hasattr(item, "__dict__") else item


def restore(item: Any, saved: Any) -> Any:
    """Undo `snapshot`, in place where the item allows it."""
    if hasattr(item, "load_state_dict"):
        item.load_state_dict(saved)
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = saved
    elif isinstance(item, np.ndarray):
        for block in blocks_of(item):  # Each block is freed as it is copied, so a replay is never held twice.
            if (values := saved.pop(0)) is not None or block.any():
                block[:] = 0 if values is None else values.numpy()
    elif isinstance(item, Tensor):
        item.detach().copy_(saved)
    elif isinstance(item, dict):
        item.update({name: restore(item.get(name), value) for name, value in saved.items()})
    elif isinstance(item, list | deque):
        item.clear()
        item.extend(saved)
    elif hasattr(item, "__dict__"):
        restore(vars(item), saved)
    else:
        return saved
    return item


def blocks_of(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array.reshape(-1, copy=False), 1 + array.nbytes // 2**28)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A draft to write to, which replaces `path` only once it is whole and on disk."""
    draft = path.absolute().with_name(f".draft-{path.name}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


# ==== Set-up and command line ====

T = TypeVar("T")


class BadInput(ValueError):
    """A setting, file or environment that this script cannot use."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise BadInput(message)


@contextmanager
def refusing(context: str) -> Iterator[None]:
    """Take a library's exception for bad input."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{context} ({type(error).__name__}: {' '.join(str(error).split())[:300]})") from error


def finite(values: T, name: str) -> T:
    if not np.isfinite(cast(Any, values)).all():
        raise FloatingPointError(f"{name} is NaN or infinite")
    return values


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def pick_device(args: Args) -> torch.device:
    return torch.device(args.device if args.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu")


def to_tensor(array: np.ndarray, module: nn.Module) -> Tensor:
    """The array on the module's device, with floats as float32."""
    array = np.asarray(array)
    tensor = torch.from_numpy(np.asarray(array, np.float32 if array.dtype.kind == "f" else None, order="C"))
    device = next(module.parameters()).device
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def compiled(args: Args, function: Callable[..., T]) -> Callable[..., T]:
    """With --compile, `function` as one graph. If that fails, it says why and runs as written."""
    if not args.compile:
        return function
    torch._dynamo.config.trace_autograd_ops = True
    torch._functorch.config.force_non_lazy_backward_lowering = True  # so that it fails here, if at all
    # One C++ file without probes or precompiled headers halves the wait, and one thread keeps sums in a fixed order.
    options = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": True, "cpp.threads": 1}
    options["fallback_random"] = True  # the compiler's own generator is slow on narrow tensors
    on_cpu = pick_device(args).type == "cpu"
    current = torch.compile(function, fullgraph=True, dynamic=False, options=cast(Any, options) if on_cpu else None)

    def call(*inputs: Any) -> T:
        nonlocal current
        try:
            return current(*inputs)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            if STOP:  # The signal reached the compiler too. The last checkpoint stands.
                raise Paused from None
            hint = "torch cannot compile from a path with a space; install it elsewhere. " * (" " in torch.__file__)
            say(f"running uncompiled: {hint}{type(error).__name__}: {' '.join(str(error).split())[:200]}")
            current = function
            return function(*inputs)

    return call


def prepare(args: Args) -> tuple[Args, Agent]:
    """Check the settings and the environment, set up the process, and build the agent."""
    args = validated(vars(args) | {"exp_name": args.exp_name or SCRIPT})
    require(max(args.seed, args.eval_seed) < 10**9, "--seed and --eval-seed must be below 1e9")
    with refusing(f"cannot use --device {args.device}"):
        require(pick_device(args).type in ("cpu", "cuda"), "--device must be auto, cpu, cuda or cuda:N")
        torch.zeros(1, device=pick_device(args))
    if not args.eval_every and (args.stop_at_return, getattr(args, "stop_at_success", None)) != (None, None):
        say("warning: --stop-at-* looks at periodic evaluations, and --eval-every is 0")
    if args.track:
        with refusing("--track needs `pip install wandb`"):
            importlib.import_module("wandb")
    with refusing(f"cannot make {args.env_id}"), closing(make_env(args)) as env:
        spaces = describe_env(env)
    if args.capture_video:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        with suppress(ImportError):  # torch's CUDA builds load it later, and after Mesa's LLVM that is a segfault
            importlib.import_module("triton")
        advice = "it needs moviepy, and for MuJoCo a GL library: apt install libegl1 libgl1 libgl1-mesa-dri"
        with refusing(f"cannot film: {advice}"), closing(make_env(args, film=True)) as env:
            importlib.import_module("moviepy")
            env.reset(seed=0)
            require(np.ndim(cast(Any, env.render())) == 3, f"cannot film: {args.env_id} renders no RGB frames")

    torch.set_num_threads(args.threads or min(usable_cores(), 8))
    torch.backends.cudnn.deterministic = True
    torch.manual_seed(args.seed)
    agent = Agent(args, **spaces)
    tune_cpu(wide=any(isinstance(layer, nn.Linear) and layer.weight.numel() > 2**15 for layer in agent.modules()))
    cast(Any, agent).spaces = spaces
    if args.init_from:
        saved = read_model(args.init_from)
        require(saved["spaces"] == spaces, f"{args.init_from} is for {saved['spaces']}, but {args.env_id} has {spaces}")
        with refusing(f"{args.init_from} does not fit these settings"):
            agent.load_state_dict(saved["weights"])
    return args, agent.to(pick_device(args))


def tune_cpu(wide: bool) -> None:
    if platform.libc_ver()[0] == "glibc":  # Keep freed tensors' pages: faulting them in again costs up to a third.
        ctypes.CDLL(None).mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    # On recent AMD CPUs, oneDNN multiplies wide matrices twice as fast as MKL. Allowing bfloat16 is what sends products
    # to oneDNN, which would need AMX to make use of it: they stay float32.
    features = torch.cpu.get_capabilities()
    if features.get("avx512_bf16") and not features.get("amx_tile"):
        torch.backends.mkldnn.matmul.fp32_precision = "bf16" if wide else "ieee"  # type: ignore[attr-defined]


def validated(values: dict[str, Any]) -> Args:
    adapter = pydantic.TypeAdapter(pydantic.with_config(extra="forbid", allow_inf_nan=False)(Args))
    try:
        args = adapter.validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        name, problem = str(first["loc"][0]), f"{first['msg'].lower()}, not {first['input']!r}"
        known = name in Args.__dataclass_fields__
        raise BadInput(f"--{name.replace('_', '-')}: {problem}" if known else f"unknown setting {name!r}") from None
    for name, value in values.items():
        require(isinstance(getattr(args, name), bool) or not isinstance(value, bool), f"{name} cannot be {value}")
    return args


def settings(args: Args) -> dict[str, Any]:
    return pydantic.TypeAdapter(Args).dump_python(args, mode="json", exclude={"config", "evaluate", "dry_run"})


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Defaults come from one of --preset, --config and --evaluate, and the other flags override them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    sources = parser.add_mutually_exclusive_group()
    sources.add_argument("--preset", choices=PRESETS)
    sources.add_argument("--config")
    sources.add_argument("--evaluate")
    source, _ = parser.parse_known_args(argv)
    defaults = PRESETS[source.preset or "reference"]
    if source.evaluate is not None:
        values = read_model(source.evaluate)["settings"]
        defaults = validated({name: value for name, value in values.items() if name not in LOCAL} | {"threads": 1})
    if source.config is not None:
        with refusing(f"cannot read {source.config} as a JSON object"):
            values = json.loads(Path(source.config).read_bytes())
            values = {name.replace("-", "_"): value for name, value in values.items()}
            defaults = validated(vars(PRESETS.get(values.get("preset", ""), defaults)) | values)
        if Path(source.config).resolve().with_name("script.py") == Path(__file__).resolve():  # a run's own script
            defaults = replace(defaults, log_dir=str(Path(__file__).resolve().parent.parent))

    def count(text: str) -> int:
        if not float(text).is_integer():
            raise ValueError(f"{text} is not a whole number")
        return int(float(text))

    def reader(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
        spec = tyro.constructors.PrimitiveConstructorSpec
        if info.type is int:
            return spec(1, "INT", lambda words: count(words[0]), lambda x: isinstance(x, int), lambda x: [str(x)])
        if info.type == dict[str, Any]:
            return spec(1, "JSON", lambda words: json.loads(words[0]), lambda _: True, lambda x: [json.dumps(x)])
        return None

    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(reader)
    return tyro.cli(Args, args=argv, default=defaults, registry=registry)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse_args(argv)
        print(json.dumps(evaluate_model(args) if args.evaluate else train(args)))
        return 0
    except BadInput as error:
        code, message = 2, f"error: {error}"
    except filelock.Timeout as error:
        code, message = 73, f"error: {Path(error.lock_file).parent} is in use by another process"
    except (Paused, KeyboardInterrupt) as pause:
        code, message = 75, f"paused{pause}: run the same command to go on"
    except FloatingPointError as error:
        code, message = 1, f"error: {error}; the last checkpoint, if any, is untouched"
    say(message)
    return code


if __name__ == "__main__":
    sys.exit(main())
