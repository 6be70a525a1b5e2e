# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock", "gymnasium[box2d]>=1.4", "moviepy>=2.2", "numpy>=2.1", "pydantic>=2.11",
#     "tensorboard", "torch>=2.13", "tqdm", "tyro>=1.0",
# ]
# ///
"""PPO on LunarLander, or on any environment with flat observations and Discrete or Box actions.

Schulman et al. 2017, "Proximal Policy Optimization Algorithms", arXiv 1707.06347.
Collect a rollout, estimate advantages, then take several passes over it with an objective that stops rewarding a change
once an action's probability has moved far enough. The reference settings are those of a published Stable-Baselines3
model.

Departures: as in Stable-Baselines3, advantages are normalised in each minibatch and the gradient is clipped. Box
actions are sampled in units where the bounds are -1 and 1, then scaled and clipped.

    python algos/ppo_lunarlander.py --preset fast
    python algos/ppo_lunarlander.py --evaluate runs/<run>/model.pt --capture-video 1
"""

import argparse
import csv
import ctypes
import hashlib
import importlib.metadata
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
import pydantic
import torch
import tyro
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "ppo_lunarlander"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclass
class Args:
    """Train PPO, or score a saved model."""

    env_id: str = "LunarLander-v3"  # any id with flat Box observations, and Discrete or Box actions
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON, passed to the environment
    seed: NonNegativeInt = 1  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 500_000  # actions in all environments, rounded up to whole rollouts
    num_envs: PositiveInt = 16  # environments stepped together
    num_steps: PositiveInt = 1024  # steps of each environment in a rollout
    hidden_sizes: tuple[PositiveInt, ...] = (64, 64)  # of the actor, and of the critic
    normalize_observations: bool = False  # by their running mean and variance
    normalize_rewards: bool = False  # by the running deviation of the discounted return
    reward_scale: PositiveFloat = 1.0  # multiplies the rewards that are learned from

    gamma: Fraction = 0.999  # discount
    gae_lambda: Fraction = 0.98  # 1: plain returns; lower trusts the critic more
    clip_coef: PositiveFloat = 0.2  # how far a probability ratio may move from 1
    clip_vloss: bool = False  # clip the value's move too, by the same amount
    norm_adv: bool = True  # normalise advantages in each minibatch
    ent_coef: NonNegativeFloat = 0.01  # weight of the entropy bonus
    vf_coef: NonNegativeFloat = 0.5  # weight of the critic's squared error
    update_epochs: PositiveInt = 4  # passes over a rollout
    minibatch_size: PositiveInt = 64  # steps in an update
    target_kl: PositiveFloat | None = None  # end the passes once the policy has moved this far
    learning_rate: NonNegativeFloat = 3e-4  # Adam's rate
    anneal_lr: bool = False  # lower it linearly to 0
    adam_eps: PositiveFloat = 1e-5  # Adam's epsilon
    max_grad_norm: PositiveFloat | None = 0.5  # clip the gradient to this norm

    eval_every: NonNegativeInt = 50_000  # steps between evaluations; 0: only the final one
    eval_episodes: PositiveInt = 10  # episodes in an evaluation
    eval_seed: NonNegativeInt = 10_000  # episode i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 10_000  # an evaluation episode is cut here
    stop_at_return: float | None = None  # finish once a periodic evaluation reaches this

    preset: Literal["reference", "fast"] = "reference"  # where the defaults come from (in Python, use PRESETS)
    config: str | None = None  # take the defaults from this JSON file
    evaluate: str | None = None  # score this saved model, with its settings as the defaults
    init_from: str | None = None  # start from this saved model's weights
    dry_run: bool = False  # check everything, print what the run needs as JSON, and stop
    exp_name: str = ""  # the run's label; empty: this file's name
    log_dir: str = "runs"  # parent of the run folder
    log_every: PositiveInt = 10_000  # steps between logged losses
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
        total_timesteps=1_000_000,
        num_steps=256,
        reward_scale=0.02,
        gamma=0.995,
        gae_lambda=0.95,
        ent_coef=0.005,
        update_epochs=8,
        minibatch_size=256,
        learning_rate=2e-3,
        anneal_lr=True,
        eval_every=0,
        eval_episodes=100,
    ),
}


# ==== PPO: the agent and its loss ====


def mlp(sizes: Sequence[int], last_gain: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for index in range(1, len(sizes)):
        linear = nn.Linear(sizes[index - 1], sizes[index])
        nn.init.orthogonal_(linear.weight, gain=last_gain if index == len(sizes) - 1 else math.sqrt(2))
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.Tanh()]
    return nn.Sequential(*layers[:-1])


class Agent(nn.Module):
    def __init__(self, args: Args, observation_size: int, low: list[float], high: list[float], discrete: bool) -> None:
        super().__init__()
        self.args, self.low, self.high, self.discrete = args, low, high, discrete
        outputs = int(high[0] - low[0]) + 1 if discrete else len(low)
        self.actor = mlp([observation_size, *args.hidden_sizes, outputs], last_gain=0.01)
        self.critic = mlp([observation_size, *args.hidden_sizes, 1], last_gain=1.0)
        self.log_std = nn.Parameter(torch.zeros(outputs), requires_grad=not discrete)
        self.observation_moments, self.return_moments = RunningMoments(observation_size), RunningMoments()

    def inputs(self, observations: np.ndarray) -> Tensor:
        rows = to_tensor(observations, self).float()
        return self.observation_moments(rows) if self.args.normalize_observations else rows

    def policy(self, inputs: Tensor) -> Distribution:
        if self.discrete:
            return Categorical(logits=self.actor(inputs), validate_args=False)
        return Independent(Normal(self.actor(inputs), self.log_std.exp(), validate_args=False), 1, validate_args=False)

    def sample(self, inputs: Tensor) -> Tensor:
        """`policy(inputs).sample()`, without its overhead."""
        outputs = self.actor(inputs)
        return draw(outputs) if self.discrete else outputs + self.log_std.exp() * torch.randn_like(outputs)

    def to_env(self, actions: Tensor) -> np.ndarray:
        array = actions.cpu().numpy()
        return array + int(self.low[0]) if self.discrete else to_bounds(array, self.low, self.high)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        outputs = self.actor(self.inputs(observations))
        return self.to_env(outputs.argmax(dim=1) if self.discrete else outputs)

    @torch.no_grad()
    def value(self, observations: np.ndarray) -> np.ndarray:
        return self.critic(self.inputs(observations)).squeeze(1).cpu().numpy()


class Batch(NamedTuple):
    inputs: Tensor  # [B, observation size]
    action: Tensor  # [B], or [B, action size]
    log_prob: Tensor  # [B], under the policy that acted
    value: Tensor  # [B], by the critic of that time
    advantage: Tensor  # [B]


def clipped_objective(ratio: Tensor, advantage: Tensor, clip: float) -> Tensor:
    """The pessimistic one of the plain and the clipped surrogate (Schulman et al. 2017, eq. 7). All shapes are [B]."""
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def compute_loss(args: Args, agent: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise (eq. 9), and values to log."""
    advantage, returns = batch.advantage, batch.advantage + batch.value
    if args.norm_adv and len(advantage) > 1:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    policy = agent.policy(batch.inputs)
    log_ratio = policy.log_prob(batch.action) - batch.log_prob
    policy_loss = -clipped_objective(log_ratio.exp(), advantage, args.clip_coef).mean()

    value = agent.critic(batch.inputs).squeeze(1)
    errors = (value - returns).square()
    if args.clip_vloss:
        clipped = batch.value + (value - batch.value).clamp(-args.clip_coef, args.clip_coef)
        errors = torch.maximum(errors, (clipped - returns).square())

    value_loss, entropy = errors.mean(), policy.entropy().mean()
    logged = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
    logged["approx_kl"] = (log_ratio.exp() - 1 - log_ratio).mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, logged


# ==== Advantages and sampling ====


def gae(
    rewards: Tensor,  # [T, E]
    values: Tensor,  # [T, E]
    next_values: Tensor,  # [T, E], of the true next observation
    terminated: Tensor,  # [T, E], nothing follows: no bootstrap
    truncated: Tensor,  # [T, E], cut short: bootstrap, but carry nothing back from the next row
    args: Args,
) -> Tensor:  # [T, E]
    """Generalised advantage estimation (Schulman et al. 2015, arXiv 1506.02438, eq. 16)."""
    advantages = rewards + args.gamma * next_values * ~terminated - values
    decays = args.gamma * args.gae_lambda * ~(terminated | truncated)
    for time_step in reversed(range(len(rewards) - 1)):
        advantages[time_step] += decays[time_step] * advantages[time_step + 1]
    return advantages


def draw(logits: Tensor) -> Tensor:
    """Sample the softmax of each row, by the Gumbel-max trick: several times quicker than `Categorical`."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(dim=1)


# ==== PPO: training ====


@torch.no_grad()
def collect(args: Args, agent: Agent, envs: "Envs", run: "Run", discounted: Tensor) -> Batch:
    """One rollout. Only the actor runs in the loop: the rest is computed afterwards, all at once."""
    seen, chosen, outcomes = [], [], []
    for _ in range(args.num_steps):
        if args.normalize_observations:
            agent.observation_moments.update(to_tensor(envs.observations, agent))
        seen.append(agent.inputs(envs.observations))
        chosen.append(agent.sample(seen[-1]))
        envs.send(agent.to_env(chosen[-1]))
        step = envs.receive()
        run.record(step)
        outcomes.append((step.next_observation, step.reward * args.reward_scale, step.terminated, step.truncated))

    following, *columns = map(np.stack, zip(*outcomes, strict=True))
    rewards, terminated, truncated = (to_tensor(column, agent) for column in columns)
    if args.normalize_rewards:
        for reward, ended in zip(rewards, terminated | truncated, strict=True):
            agent.return_moments.update(discounted.mul_(args.gamma).add_(reward))
            discounted.mul_(~ended)
        rewards = (rewards / (agent.return_moments.variance + 1e-8).sqrt()).clamp(-10, 10)
    inputs, actions = torch.stack(seen), torch.cat(chosen)
    values, next_values = agent.critic(inputs).squeeze(2), agent.critic(agent.inputs(following)).squeeze(2)
    advantages = gae(rewards, values, next_values, terminated, truncated, args)
    inputs = inputs.flatten(0, 1)
    return Batch(inputs, actions, agent.policy(inputs).log_prob(actions), values.flatten(), advantages.flatten())


def update(args: Args, agent: Agent, optimizer: "Adam", rollout: Batch, indices: Tensor) -> dict[str, Tensor]:
    loss, logged = compute_loss(args, agent, Batch(*(column[indices] for column in rollout)))
    optimizer.minimize(loss)
    return {name: value.detach() for name, value in logged.items()}


def train(args: Args) -> dict[str, Any]:
    args, agent = prepare(args)
    optimizer = Adam(agent.parameters(), args.learning_rate, args.adam_eps, args.max_grad_norm)
    discounted = to_tensor(np.zeros(args.num_envs), agent)  # each episode's return so far, to normalise rewards
    envs = Envs(args)
    minibatch_step = compiled(args, partial(update, args, agent, optimizer))

    checkpointed = {"agent": agent, "optimizer": optimizer, "discounted": discounted, "envs": envs}
    with closing(envs), open_run(args, checkpointed) as run:
        while run.going():
            if args.anneal_lr:
                optimizer.rate.fill_(args.learning_rate * (1 - run.step / args.total_timesteps))
            rollout = collect(args, agent, envs, run, discounted)
            for _ in range(args.update_epochs):
                order = torch.randperm(len(rollout.action), device=discounted.device)
                for indices in order.split(args.minibatch_size):
                    run.losses = minibatch_step(rollout, indices)
                if args.target_kl and run.losses["approx_kl"] > args.target_kl:
                    break
        return run.finish()


# ==== Plumbing: the algorithm ends here ====
# Nothing below needs reading to follow it or to change it.


# ==== PPO: environment ====


def make_env(args: Args, evaluation: bool = False, film: bool = False) -> gym.Env:
    """Add wrappers here."""
    return gym.make(args.env_id, **dict(args.env_kwargs, render_mode="rgb_array") if film else args.env_kwargs)


def describe_env(env: gym.Env) -> dict[str, Any]:
    """The agent's constructor arguments."""
    actions, size = env.action_space, observation_size(env)
    if isinstance(actions, gym.spaces.Discrete):
        low, high = int(actions.start), int(actions.start + actions.n) - 1
        return {"observation_size": size, "low": [low], "high": [high], "discrete": True}
    return {"observation_size": size, **action_bounds(env), "discrete": False}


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


# ==== Running moments ====


class RunningMoments(nn.Module):
    """The mean and variance of all rows seen (Chan et al. 1979). They are buffers, so they travel with the model."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(shape))
        self.variance = nn.Buffer(torch.ones(shape))

    def update(self, rows: Tensor) -> None:
        self.count.add_(len(rows))
        rows = rows.float()
        share, shift = len(rows) / self.count, rows.mean(dim=0) - self.mean
        self.mean.add_(share * shift)
        self.variance.lerp_(rows.var(dim=0, correction=0) + (1 - share) * shift.square(), share)

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.mean) / (self.variance + 1e-8).sqrt()).clamp(-10, 10)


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
