# /// script
# requires-python = ">=3.14"
# dependencies = [
#     "filelock>=4.7", "gymnasium>=1.4", "metaworld>=3.1.2", "moviepy>=2.2", "numpy>=2.6", "psutil", "pydantic>=2.14",
#     "tensorboard", "torch>=2.14", "tqdm", "tyro>=1.0",
# ]
# ///
"""Multi-task SAC: one policy for Meta-World's MT10 or MT50, for a list of its tasks, or for variants of your own task.

Yu et al. 2019, "Meta-World", arXiv 1910.10897. The task's number ends the observation, as a one-hot vector, and each
task has its own temperature. The reference has the MT10 settings of that paper's code, garage. The fast preset takes
the networks of xqc_mujoco.py, and normalises returns task by task, so that a hard task's small rewards count as much as
any. It departs from the benchmark's protocol: it repeats each action twice, and trains on episodes of 200 steps.

Departures: those of xqc_mujoco.py; the first steps are random; updates follow each step, not each episode; weights
start orthogonal.

    python algos/sac_multitask.py --env-id MT10 --preset fast
    python algos/sac_multitask.py --env-id reach-v3,push-v3 --preset fast --total-timesteps 400_000
    python algos/sac_multitask.py --evaluate runs/<run>/model.pt --eval-episodes 10 --capture-video 10
"""

import argparse
import ast
import copy
import csv
import ctypes
import errno
import hashlib
import importlib.machinery
import importlib.metadata
import importlib.util
import inspect
import io
import itertools
import json
import math
import os
import platform
import random
import re
import shutil
import signal
import statistics
import sys
import threading
import time
import uuid
import warnings
import zipfile
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast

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
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

ALGORITHM = "sac_multitask"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Size = Annotated[int, pydantic.Field(ge=1, le=16_384)]  # More is surely a slip, and would only fail late.
Rows = Annotated[int, pydantic.Field(ge=1, le=1_000_000)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=10**9)]
EnvFactory = Callable[..., gym.Env]  # takes --env-kwargs
Callback = Callable[[int, dict[str, Any]], Any]  # gets each periodic evaluation's step and scores; true ends the run


@dataclass(kw_only=True)
class Args:
    """Train one policy for several tasks, or score a saved model."""

    # The task
    env_id: str = "MT10"  # MT10, MT25, MT50, Meta-World's tasks with commas between, or a Gymnasium id with Box actions
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # keywords for the environment, as JSON
    task_kwargs: dict[str, Any] = field(default_factory=dict)  # for a Gymnasium id, each task's name and own keywords
    layout_seed: Seed = 42  # draws the 50 layouts of each Meta-World task, which training and evaluation share
    horizon: Annotated[int, pydantic.Field(ge=1, le=500)] = 500  # steps in a training episode of Meta-World
    action_repeat: Size = 1  # simulator steps for each action
    reward_power: PositiveFloat = 1.0  # shaping for Meta-World: learn from 10 * (reward / 10) ** this
    success_bonus: NonNegativeFloat = 0.0  # shaping for Meta-World: added to the reward of every successful step
    seed: Seed = 1  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 20_000_000  # simulator steps, of all tasks together
    num_envs: Size = 10  # environments stepped together, rounded up so that every task has as many
    async_envs: bool = False  # give each environment a process, which pays only if it is slow
    learning_starts: NonNegativeInt = 5_000  # random steps before the first update
    buffer_size: PositiveInt = 1_000_000  # transitions kept

    # The networks
    actor_sizes: tuple[Size, ...] = (400, 400)  # layer widths of the actor
    critic_sizes: tuple[Size, ...] = (400, 400)  # layer widths of each critic
    batch_norm: bool = False  # batch normalisation of the input and of every hidden layer
    batch_norm_momentum: Fraction = 0.01  # a batch's share in the running statistics
    weight_norm: bool = False  # after every update, scale each unit's incoming weights to length 1
    categorical: bool = False  # learn a distribution of returns by cross-entropy; else their mean by squared error
    num_atoms: Annotated[int, pydantic.Field(ge=2, le=1_000)] = 101  # the returns that the distribution can take
    value_range: PositiveFloat | None = None  # the atoms reach this far from 0; None: as far as normalised returns do
    normalize_observations: bool = False  # standardise observations by their running mean and deviation
    normalize_rewards: bool = False  # divide each task's rewards by the running deviation of its discounted return
    reward_gain: PositiveFloat = 1.0  # with --normalize-rewards, the deviation that returns are brought to
    normalize_range: PositiveFloat | None = 5.0  # the normalisers keep every value seen within about this size
    log_std_range: tuple[float, float] = (-20.0, 2.0)  # bounds of the policy's log standard deviation

    # Learning
    gamma: Fraction = 0.99  # discount factor of future rewards, for each action
    pessimistic: bool = True  # trust the lower critic; else their mean, which is less shy of what it has not tried
    # the correlation of one step's exploration noise with the next's; noise that lasts moves an arm further
    noise_memory: Annotated[float, pydantic.Field(ge=0, lt=1)] = 0.0
    n_step: Size = 1  # rewards summed before bootstrapping
    tau: Fraction = 0.005  # share of the critics mixed into their targets at each update
    initial_alpha: PositiveFloat = 1.0  # the first value of each task's temperature, the weight of the policy's entropy
    entropy_per_action: float = -1.0  # each temperature is tuned toward this entropy for each dimension of the action
    policy_lr: NonNegativeFloat = 3e-4  # Adam's first learning rate for the actor
    q_lr: NonNegativeFloat = 3e-4  # Adam's first learning rate for the critics, and its rate for the temperature
    final_lr_share: Fraction = 1.0  # the actor's and critics' learning rates fall linearly to this share
    batch_size: Annotated[Rows, pydantic.Field(ge=2)] = 1_280  # transitions in an update
    train_frequency: PositiveInt = 10  # steps between rounds of updates
    gradient_steps: PositiveInt = 1  # critic updates in each round of --train-frequency
    policy_frequency: PositiveInt = 1  # critic updates for each update of the actor

    # Evaluation
    eval_every: NonNegativeInt = 1_000_000  # steps between evaluations; 0: only the final one
    eval_episodes: Rows = 500  # episodes in an evaluation, rounded up likewise; the protocol has 50 a task
    eval_seed: Seed = 10_000  # episode i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 10_000  # an evaluation episode is cut here
    stop_at_return: float | None = None  # finish once a periodic evaluation reaches this mean return

    # The run
    preset: Literal["reference", "fast"] = "reference"  # the set of defaults (in Python, use PRESETS)
    config: str | None = None  # take the defaults from this JSON file
    evaluate: str | None = None  # score this saved model, with its settings as the defaults
    resume: str | None = None  # go on from this run folder's latest state, with its settings as the defaults
    init_from: str | None = None  # start from this saved model's weights
    dry_run: bool = False  # print what the run needs as JSON, and stop
    exp_name: str = ""  # the run's label; empty: this file's name
    log_dir: str = "runs"  # the folder that run folders go in
    log_every: PositiveInt = 10_000  # steps between logged losses
    device: str = "cpu"  # cpu (quickest for small networks), cuda, cuda:N, mps, or auto
    threads: Annotated[int, pydantic.Field(ge=0, le=1024)] = 1  # torch's threads; 0: one a core, up to 8
    compile: bool = True  # compile the update, if there is a C++ compiler
    cuda_graphs: bool = False  # with --compile on CUDA, replay the compiled code as CUDA graphs (experimental)
    deterministic: bool = True  # on CUDA, repeat bit for bit; without it, the quickest kernels and TF32
    max_minutes: PositiveFloat | None = None  # pause with a checkpoint after this many minutes
    checkpoint_minutes: NonNegativeFloat = 30.0  # minutes between checkpoints; 0: save at every step
    keep_checkpoint: bool = True  # keep a finished run's state as final.pt, so that --resume can train it longer
    capture_video: NonNegativeInt = 0  # record a video of this many episodes of the final evaluation
    track: bool = False  # also send the curves to Weights & Biases
    wandb_project_name: str | None = None  # the project for --track; None: $WANDB_PROJECT, or "onefile-rl"
    wandb_entity: str | None = None  # the team or user for --track; None: your default


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast",
        total_timesteps=700_000,
        horizon=200,
        action_repeat=2,
        learning_starts=20_000,
        actor_sizes=(256, 256),
        critic_sizes=(256, 256),
        batch_norm=True,
        weight_norm=True,
        categorical=True,
        num_atoms=64,
        normalize_observations=True,
        normalize_rewards=True,
        log_std_range=(-5.0, 2.0),
        gamma=0.97,
        pessimistic=False,
        noise_memory=0.8,
        n_step=3,
        tau=0.02,
        initial_alpha=0.01,
        entropy_per_action=-0.5,
        policy_lr=1e-3,
        q_lr=1e-3,
        final_lr_share=0.1,
        batch_size=128,
        train_frequency=20,
        gradient_steps=2,
        policy_frequency=2,
        eval_every=0,
    ),
}
# --init-from takes these from its model: they change what weights mean, though not their shapes.
ACTING = {"normalize_observations", "normalize_rewards", "normalize_range", "reward_gain", "value_range"}
ACTING |= {"weight_norm", "action_repeat"}
# --resume may change these, besides the length and the evaluation.
ADJUSTABLE = {"policy_lr", "q_lr", "entropy_per_action", "final_lr_share", "tau", "noise_memory"}
ADJUSTABLE |= {"batch_size", "train_frequency", "gradient_steps"}


def idle_flags(args: Args) -> dict[str, bool]:
    """Whether each of these flags does nothing, given the others."""
    idle = dict.fromkeys(["num_atoms", "value_range"], not args.categorical)
    shaping = ["layout_seed", "horizon", "reward_power", "success_bonus"]
    idle |= dict.fromkeys(["task_kwargs"] if in_metaworld(args) else shaping, True)
    return idle | {"batch_norm_momentum": not args.batch_norm, "reward_gain": not args.normalize_rewards}


# ==== XQC: the networks ====


class BatchNorm(nn.Module):
    """Batch normalisation of [M, B, size], for each member apart. The caller says which statistics to use."""

    def __init__(self, args: Args, members: int, size: int) -> None:
        super().__init__()
        self.momentum, shape = args.batch_norm_momentum, (members, 1, size)
        self.gain, self.bias = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))

    def forward(self, inputs: Tensor, of_batch: bool) -> Tensor:
        if of_batch:
            mean = inputs.mean(dim=1, keepdim=True)
            variance = (inputs - mean).square().mean(dim=1, keepdim=True)
            self.mean.lerp_(mean.detach(), self.momentum)
            self.variance.lerp_(variance.detach(), self.momentum)
        else:
            mean, variance = self.mean, self.variance
        return (inputs - mean) * (variance + 1e-3).rsqrt() * self.gain + self.bias


class Bias(nn.Module):
    """What is left of `BatchNorm` with --no-batch-norm."""

    def __init__(self, args: Args, members: int, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(members, 1, size))

    def forward(self, inputs: Tensor, of_batch: bool) -> Tensor:
        return inputs + self.bias


class Network(nn.Module):
    """M networks in one, from [B, inputs] to [M, B, outputs]: batch norm, then layers of weights, batch norm, ReLU."""

    def __init__(self, args: Args, members: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.weight_norm, norm = args.weight_norm, BatchNorm if args.batch_norm else Bias
        self.norms = nn.ModuleList(norm(args, members, size) for size in sizes[:-1])
        self.weights = nn.ParameterList(torch.empty(members, *shape) for shape in itertools.pairwise(sizes))
        self.bias = nn.Parameter(torch.zeros(members, 1, sizes[-1]))
        for matrix in itertools.chain(*(weight.detach() for weight in self.weights)):
            nn.init.orthogonal_(matrix, math.sqrt(2))
        self.normalize_weights()

    def forward(self, inputs: Tensor, of_batch: bool = False, rows: slice = slice(None)) -> Tensor:
        """With `of_batch`, all rows give the statistics. Only `rows` go through the last layer."""
        hidden = self.norms[0](inputs.expand(len(self.bias), -1, -1), of_batch)
        for layer in range(1, len(self.norms)):
            hidden = self.norms[layer](hidden @ self.weights[layer - 1], of_batch).relu()
        return hidden[:, rows] @ self.weights[-1] + self.bias

    @torch.no_grad()
    def normalize_weights(self) -> None:
        """Under batch norm, growing weights change nothing but to shrink the effective learning rate."""
        if self.weight_norm:
            for weight in self.weights:
                weight.copy_(F.normalize(weight, dim=1))


# ==== Multi-task SAC: the agent and its losses ====


class Agent(nn.Module):
    def __init__(
        self,
        args: Args,
        observation_size: int,
        tasks: int,
        low: list[float],
        high: list[float],
        form: Any = None,
        **_: Any,
    ) -> None:
        super().__init__()
        require(args.log_std_range[0] < args.log_std_range[1], "--log-std-range must rise")
        bounded = args.value_range or (args.normalize_rewards and args.normalize_range) or not args.categorical
        require(bounded, "no normaliser keeps returns within the atoms: give --value-range, or --no-categorical")
        self.args, self.observation_size, self.low, self.high, self.form = args, observation_size, low, high, form
        self.tasks = tasks
        args.num_envs += -args.num_envs % tasks  # Then each environment keeps to one task,
        args.eval_episodes += -args.eval_episodes % tasks  # and all tasks count the same in a score.
        self.moments = Normalizer(args, args.normalize_observations, observation_size)
        self.return_moments = Normalizer(args, args.normalize_rewards, tasks)
        self.actor = Network(args, 1, [observation_size, *args.actor_sizes, 2 * len(low)])
        outputs = args.num_atoms if args.categorical else 1
        self.critics = Network(args, 2, [observation_size + len(low), *args.critic_sizes, outputs])
        reach = args.value_range or (args.normalize_range or 1) * args.reward_gain
        self.atoms = nn.Buffer(torch.linspace(-reach, reach, outputs), persistent=False)
        self.log_alpha = nn.Parameter(torch.full((tasks,), math.log(args.initial_alpha)))

    def of_own_task(self, observations: Tensor, values: Tensor) -> Tensor:
        """From a value for each task, [T] or [B, T], to that of each observation's task [B]."""
        one_hot = (observations + self.moments.origin)[:, -self.tasks :]
        return (one_hot * values).sum(dim=1)

    def sample(
        self, observations: Tensor, of_batch: bool = False, noise: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Squashed Gaussian actions [B, A] and their log densities [B] (Haarnoja et al. 2018, appendix C)."""
        mean, log_std = self.actor(self.moments(observations), of_batch)[0].chunk(2, dim=1)
        log_std, noise = log_std.clamp(*self.args.log_std_range), torch.randn_like(mean) if noise is None else noise
        unsquashed = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # log(1 - tanh^2), without overflow
        return unsquashed.tanh(), (-noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope).sum(dim=1)

    def greedy(self, observations: Tensor) -> Tensor:
        return self.actor(self.moments(observations))[0].chunk(2, dim=1)[0].tanh()

    def pairs(self, observations: Tensor, actions: Tensor) -> Tensor:
        """What the critics take."""
        return torch.cat([self.moments(observations), actions], dim=1)

    def means(self, outputs: Tensor) -> Tensor:
        """The values [2, B] that the critics' outputs stand for."""
        return (outputs.softmax(dim=2) * self.atoms).sum(dim=2) if self.args.categorical else outputs.squeeze(2)

    def q_value(self, observations: Tensor, actions: Tensor) -> Tensor:
        """The lower of the two critics' values [B], or their mean, on their running statistics."""
        values = self.means(self.critics(self.pairs(observations, actions)))
        return torch.minimum(*values) if self.args.pessimistic else values.mean(dim=0)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        rows = to_tensor(self.moments.shift(observations), self)
        return to_bounds(self.greedy(rows).cpu().numpy(), self.low, self.high, self.form)

    @torch.no_grad()
    def value(self, observations: np.ndarray) -> np.ndarray:
        rows = to_tensor(self.moments.shift(observations), self)
        values = self.return_moments.own_units(self.q_value(rows, self.greedy(rows)).unsqueeze(1))
        return (observations[:, -self.tasks :] * values).sum(axis=1)


def project(probabilities: Tensor, returns: Tensor, atoms: Tensor) -> Tensor:
    """Each return [B, N] shares its probability between the two nearest atoms (Bellemare et al. 2017, eq. 7)."""
    distances = (returns.clamp(atoms[0], atoms[-1]).unsqueeze(2) - atoms).abs() / (atoms[1] - atoms[0])
    return (probabilities.unsqueeze(2) * (1 - distances).clamp(min=0)).sum(dim=1)


def soft_target(agent: Agent, batch: Batch, next_outputs: Tensor, bonus: Tensor) -> Tensor:
    """What the lower critic, or both alike, say of the next step, plus the entropy `bonus` [B], one step back."""
    both = next_outputs.softmax(dim=2) if agent.args.categorical else next_outputs
    first_is_lower = torch.le(*agent.means(next_outputs)).unsqueeze(1)
    trusted = torch.where(first_is_lower, both[0], both[1]) if agent.args.pessimistic else both.mean(dim=0)
    following = agent.atoms if agent.args.categorical else trusted
    returns = batch.reward.unsqueeze(1) + batch.discount.unsqueeze(1) * (following + bonus.unsqueeze(1))
    return project(trusted, returns, agent.atoms) if agent.args.categorical else returns


def update_critics(args: Args, agent: Agent, target: Agent, optimizers: dict[str, Adam], batch: Batch) -> Any:
    """One step for the critics, and their targets follow. Returns values to log."""
    with torch.no_grad():
        next_action, next_log_prob = agent.sample(batch.next_observation)
        # The next actions are today's policy's and the stored ones are not, so statistics of either alone would differ.
        joined = agent.pairs(
            torch.cat([batch.observation, batch.next_observation]), torch.cat([batch.action, next_action])
        )
        next_outputs = target.critics(joined, of_batch=True, rows=slice(len(next_action), None))
        alpha = agent.of_own_task(batch.observation, agent.log_alpha.exp())
        targets = soft_target(agent, batch, next_outputs, -alpha * next_log_prob)
    outputs = agent.critics(joined, of_batch=True, rows=slice(len(next_action)))
    errors = -targets * outputs.log_softmax(dim=2) if args.categorical else (outputs - targets).square() / 2
    critic_loss = errors.sum(dim=2).mean(dim=1).sum()
    optimizers["critics"].minimize(critic_loss)
    agent.critics.normalize_weights()
    follow(target.critics, agent.critics, args.tau)
    return {"critic_loss": critic_loss, "q_values": agent.means(outputs).mean()}


def update_actor(args: Args, agent: Agent, target: Agent, optimizers: dict[str, Adam], batch: Batch) -> Any:
    """One step for the actor and the temperatures, as in SAC. Returns values to log."""
    log_alpha = agent.of_own_task(batch.observation, agent.log_alpha)
    alpha = log_alpha.detach().exp()
    action, log_prob = agent.sample(batch.observation, of_batch=True)
    actor_loss = (alpha * log_prob - agent.q_value(batch.observation, action)).mean()
    optimizers["actor"].minimize(actor_loss)
    agent.actor.normalize_weights()

    entropy = -log_prob.detach()
    optimizers["alpha"].minimize((log_alpha * (entropy - args.entropy_per_action * len(agent.low))).mean())
    return {"actor_loss": actor_loss, "entropy": entropy.mean(), "alpha": alpha.mean()}


@torch.no_grad()
def follow(target: nn.Module, online: nn.Module, tau: float) -> None:
    for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
        slow.lerp_(fast, tau)


def update(
    args: Args, agent: Agent, target: Agent, optimizers: dict[str, Adam], batches: Batch, with_actor: bool
) -> dict[str, Tensor]:
    """An update of the critics on each of a stack of batches, and perhaps the actor's turn on the last."""
    for index in range(len(batches.reward)):
        batch = Batch(*(column[index] for column in batches))
        rewards = agent.return_moments.rewards(batch.reward.unsqueeze(1))
        batch = batch._replace(reward=agent.of_own_task(batch.observation, rewards))
        logged = update_critics(args, agent, target, optimizers, batch)
    if with_actor:
        logged |= update_actor(args, agent, target, optimizers, batch)
    return {name: value.detach() for name, value in logged.items()}


# ==== Multi-task SAC: training ====


def see_rewards(args: Args, agent: Agent, step: Step, discounted: np.ndarray) -> None:
    """Add each environment's discounted return so far, which runs on past a time limit, to its task's statistics."""
    if args.normalize_rewards:
        discounted[:] = args.gamma * discounted + step.reward.astype(np.float32)
        by_task = step.observation[:, -agent.tasks :].argmax(axis=1).argsort(kind="stable")
        agent.return_moments.update(discounted[by_task].reshape(agent.tasks, -1).T)
        discounted[step.terminated] = 0


def train(args: Args, env_factory: EnvFactory | None = None, callback: Callback | None = None) -> dict[str, Any]:
    args, agent = prepare(args, env_factory)
    target = copy.deepcopy(agent).requires_grad_(False)
    optimizers = {
        "actor": Adam(agent.actor.parameters(), args.policy_lr),
        "critics": Adam(agent.critics.parameters(), args.q_lr),
        "alpha": Adam([agent.log_alpha], args.q_lr),
    }
    replay = Replay(args, agent.observation_size, len(agent.low))
    discounted = np.zeros(args.num_envs, np.float32)  # each episode's return so far, to normalise rewards
    rng = np.random.default_rng(args.seed)
    noise = rng.normal(size=(args.num_envs, len(agent.low)))
    envs = Envs(args, processes=args.async_envs)
    counts = {"updates": 0}
    stack = math.gcd(args.gradient_steps, args.policy_frequency, 4)  # updates in a call; more would compile too slowly
    critics_only = compiled(args, partial(update, args, agent, target, optimizers, with_actor=False))
    with_actor = compiled(args, partial(update, args, agent, target, optimizers, with_actor=True))
    explore = compiled(args, lambda observations, noise: agent.sample(observations, noise=noise)[0])

    def learn() -> None:
        factor = 1 - (1 - args.final_lr_share) * min(run.step / args.total_timesteps, 1)
        for name, rate in (("actor", args.policy_lr * factor), ("critics", args.q_lr * factor), ("alpha", args.q_lr)):
            optimizers[name].rate.fill_(rate)
        for _ in range(run.due(args.train_frequency) * args.gradient_steps // stack):
            counts["updates"] += stack
            function = critics_only if counts["updates"] % args.policy_frequency >= stack else with_actor
            run.losses |= function(replay.sample((stack, args.batch_size), rng, agent))

    checkpointed = {"agent": agent, "target": target, "optimizers": optimizers, "counts": counts}
    checkpointed |= {"replay": vars(replay), "rng": rng, "discounted": discounted, "noise": noise, "envs": envs}
    with closing(envs), open_run(args, checkpointed, callback) as run:
        tune_cpu(agent)
        while run.going():
            agent.moments.see_observations(envs.observations)
            observations = to_tensor(agent.moments.shift(envs.observations), agent)
            noise[:] = args.noise_memory * noise + math.sqrt(1 - args.noise_memory**2) * rng.normal(size=noise.shape)
            learning = run.step >= args.learning_starts
            if learning or args.init_from:
                with torch.no_grad():
                    actions = explore(observations, to_tensor(noise, agent)).cpu().numpy()
            else:
                actions = np.tanh(noise)
            envs.send(to_bounds(actions, agent.low, agent.high, agent.form))
            step = envs.receive()
            see_rewards(args, agent, step, discounted)
            replay.add(agent.moments.shift_step(step), actions)
            run.record(step)
            for info in itertools.compress(step.next_info, step.terminated | step.truncated):
                if "succeeded" in info:
                    run.log(f"success/{info['task']}", info["succeeded"])
            if learning:
                learn()
        return run.finish()


# ==== The algorithm's parts: with the code above, these decide all that is learned ====


# ==== Step replay ====


class Batch(NamedTuple):
    observation: Tensor  # [B, S]
    action: Tensor  # [B, A]
    reward: Tensor  # [B], discounted and summed over the n-step window
    discount: Tensor  # [B], gamma ** steps in the window; 0 after a termination
    next_observation: Tensor  # [B, S], at the window's end


class Replay:
    """A ring of single steps, in which an environment's next step lies `num_envs` rows on."""

    def __init__(self, args: Args, observation_size: int, action_size: int) -> None:
        require(args.buffer_size >= args.num_envs, "--buffer-size must be at least --num-envs")
        self.args, self.added, size = args, 0, args.buffer_size
        self.observations, self.next_observations = np.zeros((2, size, observation_size), np.float32)
        self.actions, self.rewards = np.zeros((size, action_size), np.float32), np.zeros(size, np.float32)
        self.terminated, self.ended = np.zeros((2, size), bool)

    def add(self, step: Step, actions: np.ndarray) -> None:
        rows = (self.added + np.arange(len(actions))) % self.args.buffer_size
        self.observations[rows], self.next_observations[rows] = step.observation, step.next_observation
        self.actions[rows], self.rewards[rows] = actions, step.reward
        self.terminated[rows], self.ended[rows] = step.terminated, step.terminated | step.truncated
        self.added += len(actions)

    def cut(self, at_random: np.ndarray | bool) -> None:
        """End the windows here where the next action is random, since what follows says little of the policy."""
        self.ended[np.arange(self.added - self.args.num_envs, self.added) % self.args.buffer_size] |= at_random

    def sample(self, shape: int | tuple[int, int], rng: np.random.Generator, module: nn.Module) -> Batch:
        """One batch, or with the shape (K, B), a stack of K."""
        args = self.args
        times = rng.integers(max(0, self.added - args.buffer_size), self.added, shape)
        first = last = times % args.buffer_size
        rewards, discounts = self.rewards[first], np.full(shape, args.gamma, np.float32)
        for _ in range(args.n_step - 1):  # A window grows until its episode ends, or the steps stored so far do.
            grows = ~self.ended[last] & (times + args.num_envs < self.added)
            times += grows * args.num_envs
            last = times % args.buffer_size
            rewards += grows * discounts * self.rewards[last]
            discounts[grows] *= np.float32(args.gamma)
        arrays = [self.observations.take(first, axis=0), self.actions.take(first, axis=0), rewards]
        arrays += [discounts * ~self.terminated[last], self.next_observations.take(last, axis=0)]
        return Batch._make(to_tensor(array, module) for array in arrays)


# ==== Multi-task SAC: the environment ====


def in_metaworld(args: Args) -> bool:
    listed = re.fullmatch(r"[a-z-]+-v\d(,[a-z-]+-v\d)*", args.env_id) and args.env_id not in gym.registry
    return bool(listed or re.fullmatch(r"((metaworld:)?Meta-World/)?MT(10|25|50)", args.env_id))


@cache
def layouts(env_id: str, seed: int) -> dict[str, list[Any]]:
    """Each task's 50 layouts, as Meta-World draws them for its benchmarks."""
    import metaworld

    if "MT" in env_id:
        benchmarks = [getattr(metaworld, env_id.rpartition("/")[2])(seed=seed)]
    else:
        names = env_id.split(",")
        require(len(set(names)) == len(names), f"{env_id} names a task twice")
        with refusing("Meta-World has no such task", ValueError):
            benchmarks = [metaworld.MT1(name, seed=seed) for name in names]
    return {
        name: [layout for layout in benchmark.train_tasks if layout.env_name == name]
        for benchmark in benchmarks
        for name in benchmark.train_classes
    }


class Layouts(gym.Wrapper):
    """A Meta-World task that takes its layouts in turn, by the reset's seed."""

    def __init__(self, task: Any, choices: list[Any]) -> None:
        super().__init__(task)
        self.task, self.choices, self.index = task, choices, -1
        task.model.vis.quality.shadowsize = task.model.vis.quality.offsamples = 0  # most of a software frame's cost
        view = {"azimuth": 145, "elevation": -25, "distance": 1.3, "lookat": np.array([0, 0.65, 0.15])}
        task.mujoco_renderer.default_cam_config = view  # from the package's own, the arm hides the table
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (39,), np.float64)  # Its own bounds the goal by 0.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.index = (self.index + 1 if seed is None else seed) % len(self.choices)
        self.task.set_task(self.choices[self.index])
        return self.task.reset()


def make_task(args: Args, name: str, evaluation: bool, film: bool) -> gym.Env:
    if in_metaworld(args):
        import metaworld

        options = dict(args.env_kwargs, render_mode="rgb_array") if film else args.env_kwargs
        with refusing(f"cannot make {name}", TypeError):
            task = metaworld.ALL_V3_ENVIRONMENTS[name](**options)
        task.max_path_length = task.max_path_length if evaluation else args.horizon
        env: gym.Env = Scored(Layouts(task, layouts(args.env_id, args.layout_seed)[name]))
        env = Shaped(env, args.reward_power, args.success_bonus)
    else:
        require(isinstance(own := args.task_kwargs.get(name, {}), dict), f"--task-kwargs needs an object for {name}")
        env = base_env(replace(args, env_kwargs=args.env_kwargs | own), film)
    # Add wrappers here.
    return Repeat(flattened(env), args.action_repeat)


class Tasks(gym.Wrapper):
    """Wraps one task at a time, and adds its one-hot to the observation. Seeds in a row take the tasks in turn."""

    def __init__(self, names: list[str], make: Callable[[str], gym.Env]) -> None:
        self.names, self.name, self.make, self.made = names, names[0], make, {names[0]: make(names[0])}
        super().__init__(self.made[self.name])
        space = cast(gym.spaces.Box, self.env.observation_space)
        low, high = np.append(space.low, [0] * len(names)), np.append(space.high, [1] * len(names))
        self.observation_space = gym.spaces.Box(low, high, dtype=np.float64)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            seed, index = divmod(seed, len(self.names))
            self.name = self.names[index]
        if self.name not in self.made:
            new = self.made[self.name] = self.make(self.name)
            alike = describe_task(new) == describe_task(self.env)
            require(alike, f"{self.name} has other observations or actions than {self.names[0]}")
        self.env = self.made[self.name]
        self.one_hot = np.eye(len(self.names))[self.names.index(self.name)]
        observation, info = self.env.reset(options=options) if seed is None else begin_episode(self.env, seed)
        return np.append(observation, self.one_hot), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return np.append(observation, self.one_hot), reward, terminated, truncated, info | {"task": self.name}

    def close(self) -> None:
        for env in self.made.values():
            env.close()


def make_env(args: Args, evaluation: bool = False, film: bool = False) -> gym.Env:
    names = list(layouts(args.env_id, args.layout_seed)) if in_metaworld(args) else sorted(args.task_kwargs or ["only"])
    return Tasks(names, partial(make_task, args, evaluation=evaluation, film=film))


def describe_task(env: gym.Env) -> dict[str, Any]:
    return describe_observations(env) | action_bounds(env)


def describe_env(env: gym.Env) -> dict[str, Any]:
    """The agent's constructor arguments. The names keep a model from meeting its tasks in another order."""
    names = env.get_wrapper_attr("names")
    return describe_task(env) | {"tasks": len(names), "names": names}


# ==== Shaped rewards and repeated actions ====


class Shaped(gym.Wrapper):
    """Changes the reward that is learned from. `Scored`, inside it, keeps the task's own for every score."""

    def __init__(self, env: gym.Env, power: float, bonus: float) -> None:
        super().__init__(env)
        self.power, self.bonus = power, bonus

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, own, terminated, truncated, info = self.env.step(action)
        reward = float(own)
        if self.power != 1 and reward > 0:
            reward = 10 * (reward / 10) ** self.power  # 10 is a step's greatest reward
        return observation, reward + self.bonus * float(info["success"]), terminated, truncated, info


class Repeat(gym.Wrapper):
    """Repeats an action and sums its rewards. `info` counts the simulator's steps, and has each one's success."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self.times, self.succeeded = times, False
        self.metadata = env.metadata | {"render_fps": (env.metadata.get("render_fps") or 30) / times}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.succeeded = False
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        total, infos = 0.0, []
        for _ in range(self.times):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            infos.append(info)
            if terminated or truncated:
                break
        info = info | {"simulator_steps": len(infos)}
        if any("success" in each or "is_success" in each for each in infos):
            flags = [bool(each.get("success", each.get("is_success"))) for each in infos]
            self.succeeded |= any(flags)
            info |= {"success": flags, "succeeded": self.succeeded}
        return observation, total, terminated, truncated, info


# ==== Flat spaces ====


def flattened(env: gym.Env) -> gym.Env:
    """Any observation as one vector: a Discrete one as one-hot, and the parts of a Dict or Tuple end to end."""
    space, order = env.observation_space, layout(env.observation_space)
    if not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1):
        env = gym.wrappers.FlattenObservation(env)
    cast(Any, env).observation_layout = order
    return env


def layout(space: gym.Space, name: str = "observation") -> str:
    """The names and sizes of a space's parts, in the order in which they are flattened."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return ", ".join(layout(part, f"{name}[{key!r}]") for key, part in parts)
    with refusing(
        f"{name} must have a fixed size, which a {type(space).__name__} lacks", ValueError, NotImplementedError
    ):
        return f"{name}: {gym.spaces.flatdim(space)}"


def describe_observations(env: gym.Env) -> dict[str, Any]:
    require(len(env.observation_space.shape or ()) == 1, "`make_env` must give vectors: call `flattened` last")
    size, order = gym.spaces.flatdim(env.observation_space), env.get_wrapper_attr("observation_layout")
    return {"observation_size": size} | ({"layout": order} if "," in order else {})


# ==== Box actions ====


def action_bounds(env: gym.Env) -> dict[str, Any]:
    space = cast(gym.spaces.Box, env.action_space)
    others = "ppo_lunarlander.py also takes Discrete, MultiDiscrete and MultiBinary"
    require(isinstance(space, gym.spaces.Box), f"actions must be a Box, not {space}; {others}")
    low, high = space.low.ravel().tolist(), space.high.ravel().tolist()
    require(max(map(abs, low + high)) <= 1e9, f"actions are scaled to their bounds: give {space} real ones, within 1e9")
    usual = len(space.shape) == 1 and space.dtype == np.float32
    return {"low": low, "high": high} | ({} if usual else {"form": (space.shape, str(space.dtype))})


def to_bounds(actions: np.ndarray, low: Sequence[float], high: Sequence[float], form: Any = None) -> np.ndarray:
    """From rows in [-1, 1] to the environment's own bounds, and to its `form`: an action's shape and dtype."""
    shape, dtype = form or ([len(low)], "float32")
    scaled = (np.add(low, high) / 2 + actions * np.subtract(high, low) / 2).clip(low, high)
    return (scaled if "float" in dtype else scaled.round()).astype(dtype).reshape(*np.shape(actions)[:-1], *shape)


# ==== Normalisers ====


class Normalizer(nn.Module):
    """Brings observations, or returns, to a size near 1 whatever their units. Unless `enabled`, it changes nothing.

    Its statistics are buffers, so they travel with the model.
    """

    def __init__(self, args: Args, enabled: bool, *shape: int) -> None:
        super().__init__()
        self.args, self.enabled = args, enabled
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean, self.variance = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.ones(shape))
        self.origin, self.peak = nn.Buffer(torch.zeros(shape)), nn.Buffer(torch.zeros(shape))

    def forward(self, shifted: Tensor) -> Tensor:
        return ((shifted - self.mean) / self.scale()).clamp(-10, 10) if self.enabled else shifted.float()

    def rewards(self, rewards: Tensor) -> Tensor:
        return (rewards / self.scale()).clamp(-10, 10) * self.args.reward_gain if self.enabled else rewards

    def own_units(self, values: Tensor) -> np.ndarray:
        """Undo `rewards`."""
        return (values * self.scale() / self.args.reward_gain if self.enabled else values).cpu().numpy()

    def scale(self) -> Tensor:
        """The deviation, but never so far below the largest value seen that a rare one would become huge."""
        if self.args.normalize_range is None:
            return (self.variance + 1e-8).sqrt()  # This epsilon suits only some units.
        return self.variance.sqrt().maximum(self.peak / self.args.normalize_range).where(self.peak > 0, 1)

    def shift(self, observations: np.ndarray) -> np.ndarray:
        """Measured from the first observation. This comes before any cast to float32, in which 1e8 + 1 is 1e8."""
        return observations - self.origin.cpu().numpy() if self.enabled else observations

    def shift_step(self, step: Step) -> Step:
        before, after = self.shift(step.observation), self.shift(step.next_observation)
        return step._replace(observation=before, next_observation=after) if self.enabled else step

    def see_observations(self, observations: np.ndarray) -> None:
        if self.enabled:
            if not self.count:
                self.origin.copy_(torch.from_numpy(observations[0].astype(np.float32)))
            self.update(self.shift(observations))

    def see_rewards(self, rewards: np.ndarray, step: Step, discounted: np.ndarray) -> None:
        """`discounted` holds each episode's discounted return so far, and is changed in place."""
        if self.enabled:
            discounted[:] = self.args.gamma * discounted + rewards.astype(np.float32)
            self.update(discounted)
            discounted[step.terminated | step.truncated] = 0

    def update(self, values: np.ndarray) -> None:
        """Join these rows' mean and variance to those of all before (Chan et al. 1979)."""
        rows = torch.from_numpy(values.astype(np.float32)).to(self.mean.device)
        self.count.add_(len(rows))
        share, change = len(rows) / self.count, rows.mean(dim=0) - self.mean
        self.mean.add_(share * change)
        self.variance.lerp_(rows.var(dim=0, correction=0) + (1 - share) * change.square(), share)
        self.peak.clamp_(min=rows.abs().amax(dim=0))


# ==== Adam ====


class Adam(nn.Module):
    """Gradient, clipping and Adam (Kingma and Ba 2014) in one call that compiles, as `torch.optim`'s step does not."""

    def __init__(
        self,
        weights: Iterable[Tensor],
        rate: float,
        eps: float = 1e-8,
        max_norm: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,  # decoupled, as in AdamW
    ) -> None:
        super().__init__()
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.eps, self.max_norm, self.betas, self.weight_decay = eps, max_norm, betas, weight_decay
        zeros = self.weights[0].new_zeros(sum(weight.numel() for weight in self.weights))
        self.rate, self.count = nn.Buffer(zeros.new_tensor(rate)), nn.Buffer(zeros.new_zeros(()))
        self.mean, self.square = nn.Buffer(zeros), nn.Buffer(zeros.clone())

    def minimize(self, loss: Tensor) -> None:
        gradient = torch.cat([g.flatten() for g in torch.autograd.grad(loss, self.weights, materialize_grads=True)])
        with torch.no_grad():
            if self.max_norm:
                gradient *= (self.max_norm / (gradient.norm() + 1e-6)).clamp(max=1)
            self.count.add_(1)
            debias = torch.stack([1 - beta**self.count for beta in self.betas])  # stack: once, not once a weight
            mean = self.mean.lerp_(gradient, 1 - self.betas[0]) / debias[0]
            square = self.square.lerp_(gradient.square(), 1 - self.betas[1]) / debias[1]
            change = self.rate * mean / (square.sqrt() + self.eps)
            for weight, part in zip(self.weights, change.split([w.numel() for w in self.weights]), strict=True):
                if self.weight_decay:
                    weight.mul_(1 - self.rate * self.weight_decay)
                weight.sub_(part.view_as(weight))


# ==== CPU tuning ====


def tune_cpu(agent: nn.Module, wide: int = 2**15) -> None:
    """Speed that pays where an `nn.Linear` has more than `wide` weights. Other layers are taken to be wide."""
    if platform.libc_ver()[0] == "glibc":  # Keep freed tensors' pages: faulting them in again costs up to a third.
        ctypes.CDLL(None).mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(1, 0)  # M_MXFAST: these lists of small blocks are merged at every large free
    # On recent AMD CPUs, oneDNN multiplies wide matrices twice as fast as MKL. Allowing bfloat16 is what sends products
    # to oneDNN, which would need AMX to make use of it: they stay float32.
    recent = CPU.get("avx512_bf16") and not CPU.get("amx_tile")
    sizes = [layer.weight.numel() for layer in agent.modules() if isinstance(layer, nn.Linear)]
    if recent and next(agent.parameters()).is_cpu and max(sizes, default=math.inf) > wide:
        torch.backends.mkldnn.matmul.fp32_precision = "bf16"  # type: ignore[attr-defined]


# ==== Runtime: the same in every script. docs/copying.md says what the code above may rely on ====

SOURCE = Path(__file__).read_bytes()
SCRIPT = ALGORITHM if Path(__file__).name == "script.py" else Path(__file__).stem
CORES = os.process_cpu_count() or 1
CPU: Any = torch.cpu.get_capabilities()
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
STOP = threading.Event()  # set by a signal
# These flags suit one user and machine, so a stored run does not bring them.
LOCAL = {"log_dir", "device", "cuda_graphs", "max_minutes", "checkpoint_minutes", "keep_checkpoint", "capture_video"}
LOCAL |= {"deterministic", "render", "track", "wandb_project_name", "wandb_entity"}
UNHASHED = LOCAL | {"seed", "preset", "init_from", "exp_name", "log_every", "threads", "compile", "async_envs"}


class BadInput(ValueError):
    """A setting, file or environment that this script cannot use."""


class Paused(Exception):
    """The run stopped before its end. The same command goes on with it."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise BadInput(message)


@contextmanager
def refusing(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Take these kinds of exception for bad input."""
    try:
        yield
    except kinds as error:
        raise BadInput(f"{message}: {' '.join(str(error).split())[:300]}") from error


def finite(values: Any, name: str) -> Any:
    if not np.isfinite(values).all():
        raise FloatingPointError(f"{name} is NaN or infinite")
    return values


def say(message: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        tqdm.write(message, file=sys.stderr)


@lru_cache(maxsize=4)
def first_weight(module: nn.Module) -> Tensor:
    """Looking for it at every step would cost a small network several percent."""
    return next(module.parameters())


def to_tensor(array: np.ndarray, module: nn.Module) -> Tensor:
    """The array on the module's device, with floats as float32."""
    array, device = np.asarray(array), first_weight(module).device
    tensor = torch.from_numpy(np.asarray(array, np.float32 if array.dtype.kind == "f" else None, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(2**32 + seed)  # The high bit lets `undoing_reseeds` tell our seeds from an environment's.


def get_generators(device: str) -> dict[str, Any]:
    states = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    return states if device == "cpu" else states | {device: torch.get_device_module(device).get_rng_state(device)}


def set_generators(device: str, states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device != "cpu" and device in states:  # A run may move to another device.
        torch.get_device_module(device).set_rng_state(states[device], device)


# ---- Environments ----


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


class Scored(gym.Wrapper):
    """Adds up the environment's own reward, so that wrappers around it change what is learned but not the score."""

    own_return = 0.0

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = float(reward.item() if hasattr(reward, "item") else reward)
        self.own_return += reward
        return observation, reward, terminated, truncated, info


@contextmanager
def undoing_reseeds() -> Iterator[None]:
    """Some environments call `torch.manual_seed`, which would make the agent's draws repeat."""
    seed, state = torch.initial_seed(), torch.get_rng_state()
    yield
    if torch.initial_seed() != seed:
        torch.set_rng_state(state)
        torch.manual_seed(2**32 + int(torch.randint(2**32, ())))  # a GPU's generator too


def base_env(args: Args, film: bool = False) -> gym.Env:
    """The environment as it is registered, ready for wrappers."""
    options = dict(args.env_kwargs, render_mode="rgb_array") if film else args.env_kwargs
    problem = f"cannot make {args.env_id} (an id may need its module, as in ale_py:ALE/Pong-v5)"
    with refusing(problem, gym.error.Error, ImportError, *([TypeError] if options else [])), undoing_reseeds():
        env = gym.make(args.env_id, **options)
    for name in ("observation_space", "action_space"):  # A class's spaces would share one generator among its copies.
        vars(env.unwrapped)[name] = copy.deepcopy(getattr(env.unwrapped, name))
    return Scored(env)


def begin_episode(env: gym.Env, seed: int) -> tuple[Any, dict[str, Any]]:
    env.set_wrapper_attr("own_return", 0.0)
    env.unwrapped.observation_space.seed(2**32 + seed)
    env.unwrapped.action_space.seed(2**33 + seed)
    with undoing_reseeds():
        observation, info = env.reset(seed=seed)
    return np.array(observation), dict(info, episode_start=True)


def training_seed(args: Args, index: int) -> int:
    """Each run seed owns a million episode seeds, all above those of evaluation."""
    return 2**30 + (args.seed * 1_000_003 + index) % (2**30 - 2**24)


class Resumable(gym.Wrapper):
    """Keeps what brings it back to any moment: the episode's seed, its actions, and numbers that outlive a reset."""

    def __init__(self, args: Args, index: int, trainer_pid: int) -> None:
        self.index, self.stride, self.own_process = index, args.num_envs, os.getpid() != trainer_pid
        if self.own_process:  # It leaves stopping to the trainer.
            for number in SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            seed_all(training_seed(args, index))
        super().__init__(make_env(args))
        self.begin(training_seed(args, index), [])
        self.layers, self.convert = [self.env], np.dtype(self.action_space.dtype).type
        while isinstance(self.layers[-1], gym.Wrapper):
            self.layers.append(self.layers[-1].env)
        self.first_numbers = self.numbers()

    def numbers(self) -> set[tuple[int, str, Any]]:
        """The numbers that the environment and its wrappers hold, such as a curriculum's level."""
        held = ((depth, *pair) for depth, layer in enumerate(self.layers) for pair in vars(layer).items())
        return {each for each in held if type(each[2]) in (bool, int, float) or isinstance(each[2], np.number)}

    def begin(self, seed: int, numbers: list[tuple[int, str, Any]]) -> None:
        self.episode: dict[str, Any] = {"seed": seed, "numbers": numbers, "actions": []}
        if self.own_process:  # No checkpoint holds its global generators.
            seed_all(seed)
        self.latest = begin_episode(self.env, seed)

    def advance(self, actions: Sequence[Any] | dict[int, Any]) -> tuple[Any, ...]:
        self.episode["actions"].append(actions[self.index])
        observation, reward, terminated, truncated, info = self.env.step(self.convert(actions[self.index]))
        observation, info = self.latest = np.array(observation), dict(info, episode_start=False)
        if terminated:  # Nothing is learned from this one, so it may be that of a simulation that blew up.
            observation[~np.isfinite(observation)] = 0
        if terminated or truncated:
            info["own_return"] = self.get_wrapper_attr("own_return")
            self.begin(self.episode["seed"] + self.stride, list(self.numbers() - self.first_numbers))
        return float(reward), bool(terminated), bool(truncated), observation, info, self.latest

    def replay(self, episodes: Sequence[dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
        episode = episodes[self.index]
        for depth, name, value in episode["numbers"]:
            vars(self.layers[depth])[name] = value
        if episode["seed"] != self.episode["seed"]:
            self.begin(episode["seed"], episode["numbers"])
        for action in episode["actions"]:
            self.advance({self.index: action})
        return self.latest


class Envs:
    """Environments that step together: in this process, or each in one of its own."""

    def __init__(self, args: Args, processes: bool = False) -> None:
        makers: list[Any] = [partial(Resumable, args, index, os.getpid()) for index in range(args.num_envs)]
        context = "fork" if sys.platform == "linux" else None  # A fork knows the ids that were registered at run time.
        apart = partial(gym.vector.AsyncVectorEnv, shared_memory=False, daemon=False, context=context)
        self.envs = apart(makers) if processes else gym.vector.SyncVectorEnv(makers)
        self.observe(self.envs.get_attr("latest"))

    def observe(self, latest: Sequence[tuple[Any, dict[str, Any]]]) -> None:
        observations, self.infos = zip(*latest, strict=True)
        self.observations = np.array(observations)

    def send(self, actions: np.ndarray) -> None:
        self.actions = finite(actions, "an action")

    def receive(self) -> Step:
        *outcome, next_infos, latest = zip(*self.envs.call("advance", self.actions.tolist()), strict=True)
        reward, terminated, truncated, following = map(np.array, outcome)
        reward, following = finite(reward, "a reward"), finite(following, "an observation")
        step = Step(self.observations, self.infos, self.actions, reward, terminated, truncated, following, next_infos)
        self.observe(latest)
        return step

    def state_dict(self) -> dict[str, Any]:
        return {"episodes": self.envs.get_attr("episode"), "observations": self.observations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        say("Environments go on from their seeds, actions and plain numbers. Other state in them starts afresh.")
        self.observe(self.envs.call("replay", state["episodes"]))
        check_replayed(self.observations, state["observations"])

    def close(self) -> None:
        for process in getattr(self.envs, "processes", ()) if sys.exception() else ():  # One may hang, or be gone.
            process.kill()
            self.envs.closed = True
        self.envs.close()


def check_replayed(observations: np.ndarray, saved: np.ndarray) -> None:
    if not np.array_equal(observations, saved):
        say("warning: the environment did not replay to its saved state; the run goes on, but not exactly")


# ---- Evaluation ----


def picture(env: gym.Env) -> np.ndarray:
    """What the environment renders, as uint8 RGB with even sides, which video players need."""
    frame = np.asarray(env.render())[:, :, :3]
    frame = frame * (255 if frame.dtype.kind == "f" and frame.max() <= 1 else 1)
    return np.pad(frame.astype(np.uint8), [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")


def play(args: Args, agent: Agent, env: gym.Env, seed: int, video: Path | None) -> dict[str, Any]:
    """One episode. If `act` has a parameter `infos`, it gets those too."""
    seed_all(seed)
    observation, info = begin_episode(env, seed)
    takes_infos, length, ended, successes = "infos" in inspect.signature(agent.act).parameters, 0, False, []
    with ExitStack() as stack:
        if video:
            from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

            video.parent.mkdir(exist_ok=True)
            size, rate = picture(env).shape[1::-1], env.metadata.get("render_fps") or 30
            writer = stack.enter_context(FFMPEG_VideoWriter(str(video), size, rate))
            writer.write_frame(picture(env))
        while not ended and length < args.eval_max_steps:
            if STOP.is_set():
                raise Paused
            action = agent.act(np.array([observation]), **({"infos": [info]} if takes_infos else {}))[0]
            observation, _, terminated, truncated, info = env.step(action)
            ended, info = terminated or truncated, dict(info, episode_start=False)
            length += info.get("simulator_steps", 1)
            successes.append(np.ravel(info.get("success", info.get("is_success", []))).tolist())
            if video:
                writer.write_frame(picture(env))
    episode = {"return": env.get_wrapper_attr("own_return"), "length": length, "cut": not ended}
    return episode | {"successes": successes, "task": str(info.get("task"))}


def evaluate(args: Args, agent: Agent, first_seed: int, videos: Path | None = None) -> dict[str, Any]:
    """Play whole episodes in an environment of their own, leaving the agent and the random generators alone."""
    held = [*agent.buffers(), *(value for module in agent.modules() for value in vars(module).values())]
    held += [part for value in held if isinstance(value, list | tuple) for part in value]
    detached = {id(each): each.detach().clone() for each in held if torch.is_tensor(each)}  # deepcopy refuses a graph
    agent = copy.deepcopy(agent, detached).eval()
    device, films, episodes = str(next(agent.parameters()).device), args.capture_video if videos else 0, []
    with torch_settings(args), ExitStack() as stack:
        stack.callback(set_generators, device, get_generators(device))
        seed_all(first_seed)  # An environment may draw random numbers as it is made.
        env = stack.enter_context(make_env(args, evaluation=True, film=films > 0))
        for index in tqdm(range(args.eval_episodes), "evaluating", leave=False, disable=None, delay=1):
            video = videos / f"{short_hash(vars(args))}-{first_seed + index}.mp4" if videos and index < films else None
            episodes.append(play(args, agent, env, first_seed + index, video))
    returns, lengths, cuts, successes, tasks = ([each[key] for each in episodes] for key in episodes[0])
    if any(cuts):
        say(f"warning: {sum(cuts)} of {len(cuts)} episodes were cut; --evaluate the model with more --eval-max-steps")
    scores = {"returns": finite(returns, "an evaluation return"), "lengths": lengths, "cut_episodes": sum(cuts)}
    scores |= {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))}
    if any(map(any, successes)):  # For each episode and step, there is a list of the flags that `info` had.
        scores["success_rate"] = float(np.mean([any(map(any, steps)) for steps in successes]))
        scores["final_success_rate"] = float(np.mean([any(steps[-1][-1:]) for steps in successes]))
        for task in dict.fromkeys(tasks) if len(set(tasks)) > 1 else ():
            own = itertools.compress(successes, (each == task for each in tasks))
            scores[f"success_rate/{task}"] = statistics.fmean(any(map(any, steps)) for steps in own)
    return scores


def evaluate_model(args: Args) -> dict[str, Any]:
    """Score the file `args.evaluate`, and put any videos beside it."""
    args, agent = prepare(args)
    path, start = Path(args.evaluate or ""), time.monotonic()
    if args.dry_run:
        return {"model": str(path), "threads": args.threads, "parameters": sum(map(torch.numel, agent.parameters()))}
    saved, scores = load(path), evaluate(args, agent, args.eval_seed, path.parent / "videos")
    return result(args, saved["steps"], time.monotonic() - start, "evaluate", saved.get("trained", True)) | scores


def result(args: Args, steps: int, seconds: float, stop_reason: str, trained: bool) -> dict[str, Any]:
    packages = ("torch", "numpy", "gymnasium", "ale-py", "Box2D", "mujoco", "metaworld")
    loaded = {name: vars(module) for name in packages if (module := sys.modules.get(name.replace("-", "_")))}
    versions = {name: str(loaded[name].get("__version__") or importlib.metadata.version(name)) for name in loaded}
    hardware = {"cpu": CPU.get("cpu_name"), "simd": torch.backends.cpu.get_cpu_capability()}
    hardware["device"] = torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device
    hardware |= {"cores": CORES, "threads": args.threads}
    run = {"format": 1, "script": SCRIPT, "algorithm": ALGORITHM, "env_id": args.env_id, "seed": args.seed}
    run |= {"steps": steps, "trained": trained, "seconds": round(seconds, 2), "stop_reason": stop_reason}
    return run | {"versions": {"python": platform.python_version(), **versions}, "hardware": hardware}


# ---- Files ----


def save(content: Any, path: Path) -> None:
    """Write torch's format, bytes or JSON. A file is replaced only once the new one is whole and on disk."""
    draft = path.with_name(f".draft-{path.name}")
    with ExitStack() as stack, draft.open("wb") as file:
        stack.callback(draft.unlink)
        if path.suffix == ".pt":
            torch.save(content, file)
        else:
            file.write(content if isinstance(content, bytes) else f"{json.dumps(content, indent=2)}\n".encode())
        file.flush()
        os.fsync(file.fileno())
        stack.pop_all()
    draft.replace(path)


def load(path: str | Path, checkpoint: bool = False) -> dict[str, Any]:
    with refusing(f"{path} is missing, damaged, or not a saved model", Exception), zipfile.ZipFile(path) as archive:
        require(archive.testzip() is None, "a checksum is wrong")  # torch would not look
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        algorithm, version = saved["algorithm"], saved["format"]
    require(algorithm == ALGORITHM, f"{path} is a model of {algorithm}, not of {ALGORITHM}")
    require(version <= 2, f"{path} has format {version}, which needs a newer script")
    require(version == 2 or not checkpoint, f"{path} has an older format: run `onefile-rl upgrade` on its folder")
    return saved


def load_json(path: Path) -> dict[str, Any]:
    with refusing(f"cannot read {path} as a JSON object", OSError, ValueError, TypeError):
        return {**json.loads(path.read_bytes())}


def load_agent(path: str | Path, device: str = "cpu") -> Agent:
    """A saved agent, whose `act` and `value` take numpy batches of the observations that `make_env` gives."""
    saved = load(path)
    agent = Agent(stored_args(saved["settings"]), **saved["spaces"])
    set_weights(agent, saved["weights"])
    return agent.to(device).eval()


def set_weights(agent: Agent, weights: dict[str, Tensor]) -> None:
    """A buffer that the model lacks, such as one that you have added since, keeps its first value."""
    buffers = {name: value for name, value in agent.named_buffers() if name in agent.state_dict()}
    agent.load_state_dict(buffers | weights)


def snapshot(item: Any, key: str, seen: dict[int, Any]) -> tuple[Any, ...]:
    """`item` as a kind and CPU data. `seen` gathers each part with its key, by id."""
    if item is None or type(item) in (bool, int, float, str, bytes):
        return "plain", item
    if isinstance(item, np.number | np.bool_):
        return "number", item.dtype.str, item.item()
    if seen.setdefault(id(item), (key, item))[0] != key:
        return "alias", seen[id(item)][0]
    if isinstance(item, Tensor):
        return "tensor", item.detach().cpu(), item.is_cpu
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":  # In blocks, so a replay's empty part takes no room.
        blocks = np.array_split(np.ravel(item), 1 + item.nbytes // 2**24)
        return "array", item.dtype.str, item.shape, [torch.from_numpy(each) if each.any() else None for each in blocks]
    if type(item) in (dict, OrderedDict) and all(type(name) in (str, int) for name in item):
        return "dict", {name: snapshot(part, f"{key}[{name!r}]", seen) for name, part in item.items()}
    if type(item) in (list, tuple, deque):
        parts = [snapshot(part, f"{key}[{index}]", seen) for index, part in enumerate(item)]
        return type(item).__name__, parts, getattr(item, "maxlen", None)
    if isinstance(item, np.random.Generator):
        return "generator", snapshot(item.bit_generator.state, key, {})
    if isinstance(item, Args):
        return ("args",)
    require(hasattr(item, "state_dict"), f"cannot checkpoint {key}, a {type(item).__name__}: give it a `state_dict`")
    return "object", snapshot(item.state_dict(), key, {})


def restore(item: Any, saved: tuple[Any, ...], key: str, device: str, done: dict[str, Any]) -> Any:
    """Undo `snapshot`, in place where `item` has the same form. `done` gathers each part by its key."""
    match saved:
        case "plain", value:
            item = value
        case "number", dtype, value:
            item = np.dtype(dtype).type(value)
        case "alias", other:
            item = done[other]
        case "tensor", values, on_cpu:
            if not (torch.is_tensor(item) and (item.shape, item.dtype) == (values.shape, values.dtype)):
                item = torch.empty_like(values, device="cpu" if on_cpu else device)
            item.detach().copy_(values)
        case "array", dtype, shape, blocks:
            if dtype and not (isinstance(item, np.ndarray) and (item.shape, item.dtype) == (shape, dtype)):
                item = np.zeros(shape, dtype)
            flat = np.ravel(item)
            for block, values in zip(np.array_split(flat, len(blocks)), blocks, strict=True):
                if values is not None or block.any():
                    block[:] = 0 if values is None else values.numpy()
            if not item.flags.c_contiguous:  # Then `flat` is a copy.
                item[...] = flat.reshape(item.shape)
        case "dict", parts:
            item = item if isinstance(item, dict) else {}
            values = {name: restore(item.get(name), parts[name], f"{key}[{name!r}]", device, done) for name in parts}
            item.clear()
            item.update(values)
        case "list" | "tuple" | "deque" as kind, parts, maxlen:
            item = item if type(item).__name__ == kind else deque(maxlen=maxlen) if kind == "deque" else []
            old = dict(enumerate(item))
            values = [restore(old.get(i), part, f"{key}[{i}]", device, done) for i, part in enumerate(parts)]
            if kind == "tuple":
                item = tuple(values)
            else:
                item.clear()
                item.extend(values)
        case "generator", state:
            item.bit_generator.state = restore(None, state, key, device, {})
        case "object", state:
            require(hasattr(item, "load_state_dict"), f"cannot restore {key}: make it before `open_run`")
            with refusing(f"the saved {key} does not fit", *([RuntimeError] if isinstance(item, nn.Module) else [])):
                item.load_state_dict(restore(None, state, key, device, {}))
    done[key] = item
    return item


# ---- The run ----


def settings(args: Args) -> dict[str, Any]:
    return pydantic.TypeAdapter(Args).dump_python(
        args, mode="json", exclude={"config", "evaluate", "resume", "dry_run"}
    )


def short_hash(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


@cache
def code_only(source: bytes) -> str:
    """Without comments, docstrings and layout."""
    return re.sub(r'(?ms)^ *""".*?"""$\n?|^\n', "", ast.unparse(ast.parse(source)))


def source_hash() -> str:
    """Of this script and the user's own modules that are loaded."""
    libraries = [each for each in sys.path if each.endswith("-packages") or any(Path(each).glob("*.dist-info"))]
    installed = tuple(os.path.join(os.path.abspath(each), "") for each in [*libraries, os.path.dirname(os.__file__)])
    files = {name: str(getattr(module, "__dict__", {}).get("__file__")) for name, module in sys.modules.copy().items()}
    own = {file for name, file in files.items() if not files.get(name.partition(".")[0], file).startswith(installed)}
    own = {file for file in own if file.endswith(".py") and not file.startswith(installed) and os.path.isfile(file)}
    return short_hash(sorted(map(code_only, {SOURCE, *(Path(file).read_bytes() for file in own - {__file__})})))


def state_file(folder: Path) -> Path | None:
    return next((folder / name for name in ("checkpoint.pt", "final.pt") if (folder / name).exists()), None)


def find_run(args: Args) -> tuple[Path, dict[str, Any]]:
    """The run's folder and its origin. The same command finds an unfinished run again, but never a finished one."""
    now = settings(args)
    hashed = {name: value for name, value in now.items() if name not in UNHASHED}
    origin: dict[str, Any] = {"source": source_hash(), "start": "", "parent": None, "settings": hashed}
    if args.resume:
        parent = Path(args.resume)
        require(state_file(parent), f"{parent} has no checkpoint; --init-from starts a new run from a model")
        saved = load(str(state_file(parent)), checkpoint=True)
        before, then = saved["origin"], settings(stored_args(saved["settings"]))
        changed = {name for name in [*hashed, "seed", "init_from"] if then[name] != now[name]}
        fixed = [name for name in changed - ADJUSTABLE if not name.startswith(("total_timesteps", "eval_", "stop_at_"))]
        require(not fixed, f"--resume cannot change {as_flags(fixed)}; --init-from starts a new run from a model")
        unfinished = not (parent / "result.json").exists()
        if unfinished and not changed and before["source"] == origin["source"]:
            return parent, before
        left = saved["steps"] < args.total_timesteps or (unfinished and "total_timesteps" not in changed)
        require(left, f"{parent} is at step {saved['steps']}: raise --total-timesteps, or --evaluate its model.pt")
        origin |= {"start": f"{before['hash']} at step {saved['steps']}", "parent": str(parent)}
    elif args.init_from:
        with open(args.init_from, "rb") as file:
            origin["start"] = hashlib.file_digest(file, "sha256").hexdigest()[:10]
    origin["hash"] = short_hash(origin["source"], origin["start"], hashed)
    env, label = (re.sub(r"[^A-Za-z0-9_.-]", "-", text)[:80].lstrip(".-") for text in (args.env_id, args.exp_name))
    name = f"{env}__{label}__{args.seed}__{origin['hash']}"
    folders = (Path(args.log_dir, name if count == 1 else f"{name}.{count}") for count in itertools.count(1))
    return next(folder for folder in folders if not os.path.exists(folder / "result.json")), origin


@dataclass
class Progress:
    """The part of a run's own bookkeeping that is checkpointed."""

    returns: np.ndarray  # of the episodes under way
    lengths: np.ndarray
    recent_returns: deque[float] = field(default_factory=lambda: deque(maxlen=100))
    losses: dict[str, Any] = field(default_factory=dict)  # logged every --log-every steps
    step: int = 0
    last_step: int = 0  # where the loop's last turn began
    logged_step: int = 0
    evaluated_step: int = 0
    best_return: float = -math.inf
    trained: bool = False  # whether a weight has moved
    stop_reason: str = ""
    seconds: float = 0.0


class Run(Progress):
    """Counts steps, and between them logs, evaluates and saves."""

    def __init__(self, args: Args, checkpointed: dict[str, Any], folder: Path, callback: Callback | None) -> None:
        """Go on from the folder's checkpoint, or else from that of --resume."""
        super().__init__(np.zeros(args.num_envs), np.zeros(args.num_envs, np.int64))
        self.args, self.checkpointed, self.agent, self.folder = args, checkpointed, checkpointed["agent"], folder
        self.callback, self.settings, self.first_args = callback, settings(args), copy.deepcopy(vars(args))
        self.goals = {"stop_at_return": "return_mean"}  # a flag, and the score that ends the run by reaching it
        self.recorded, self.warn_once = False, cache(say)
        self.device = str(next(self.agent.parameters()).device)
        self.saved: dict[str, Any] = {"curves": "", "generators": get_generators(self.device)}
        if state := state_file(folder) or (args.resume and state_file(Path(args.resume))):
            saved = load(state, checkpoint=True)
            lacking = checkpointed.keys() - saved["state"][1].keys()
            require(not lacking, f"{state} does not fit this script: it lacks {', '.join(sorted(lacking))}")
            restore(checkpointed, saved["state"], "checkpointed", self.device, {})
            self.saved = restore(None, saved["run"], "run", self.device, {})
            vars(self).update(self.saved["progress"], **({} if state.parent == folder else {"stop_reason": ""}))
            vars(args).update(self.saved["edited_args"])
        self.first_step, self.first_weights = self.step, [each.detach().clone() for each in self.agent.parameters()]
        self.opened = self.saved_at = time.time()
        self.began = self.opened - self.seconds

    def open_logs(self, stack: ExitStack) -> None:
        """Write the curves anew as the checkpoint has them, since a killed run logged more."""
        args, folder, self.rows = self.args, self.folder, 0
        for stale in folder.glob("events.out.tfevents.*"):
            stale.unlink()
        self.board = stack.enter_context(SummaryWriter(str(folder), max_queue=1_000, flush_secs=10))
        metrics = stack.enter_context((folder / "metrics.csv").open("w", 1, "utf-8", newline=""))
        self.table = csv.writer(metrics, lineterminator="\n")
        self.table.writerow(["step", "seconds", "tag", "value"])
        if args.track:
            options: Any = {"project": args.wandb_project_name or os.environ.get("WANDB_PROJECT", "onefile-rl")}
            options |= {"entity": args.wandb_entity, "name": folder.name, "config": self.settings, "resume": "allow"}
            run_id = load_json(folder / "origin.json")["id"]
            self.tracker = importlib.import_module("wandb").init(id=run_id, dir=folder, **options)
            self.tracker.define_metric("*", step_metric="global_step")
            stack.push(lambda kind, *_: self.tracker.finish(exit_code=int(kind not in (None, Paused))))
            self.sent = stack.enter_context((folder / ".sent").open("ab", 0))  # a byte a row, so that none goes twice
        for row in csv.DictReader(io.StringIO(self.saved["curves"])):
            self.write_row(int(row["step"]), float(row["seconds"]), row["tag"], float(row["value"]))
        pause = 0.5 if sys.stderr.isatty() else 60
        bar = tqdm(total=args.total_timesteps, initial=self.step, unit="step", mininterval=pause, maxinterval=2 * pause)
        self.bar = stack.enter_context(bar)

    def going(self) -> bool:
        """Log, evaluate, save or pause if that is due, and say whether to take another step."""
        args, self.recorded = self.args, False
        if self.step // args.log_every > self.logged_step // args.log_every:
            self.log_losses()
        if args.eval_every and self.step // args.eval_every > self.evaluated_step // args.eval_every:
            self.evaluate_periodically()
        if self.stop_reason or self.step >= args.total_timesteps:
            return False
        overdue = args.max_minutes and time.time() - self.opened > 60 * args.max_minutes and self.step > self.first_step
        if STOP.is_set() or overdue:
            self.save_checkpoint()
            raise Paused(f" at step {self.step}")
        if time.time() - self.saved_at > 60 * args.checkpoint_minutes:
            self.save_checkpoint()
        return True

    def record(self, step: Step) -> None:
        """Count a step of every environment, and log the episodes that it ends."""
        if not self.recorded:
            self.last_step, self.recorded = self.step, True
        before, counts = self.step, [info.get("simulator_steps", 1) for info in step.next_info]
        self.returns += step.reward
        self.lengths += counts
        for index in (step.terminated | step.truncated).nonzero()[0].tolist():
            self.step = before + sum(counts[: index + 1])  # TensorBoard shows only one point for a step
            self.recent_returns.append(float(step.next_info[index].get("own_return", self.returns[index])))
            self.log("charts/episodic_return", self.recent_returns[-1])
            self.log("charts/episodic_length", self.lengths[index])
            self.bar.set_postfix_str(f"return {statistics.fmean(list(self.recent_returns)[-10:]):.4g}", refresh=False)
            self.returns[index], self.lengths[index] = 0, 0
        self.step = before + sum(counts)
        self.bar.update(min(self.step, self.args.total_timesteps) - self.bar.n)

    def due(self, interval: int) -> int:
        """The multiples of `interval` passed since `going()`; before any `record`, those of the loop's last turn."""
        return self.step // interval - self.last_step // interval

    def log(self, tag: str, value: Any) -> None:
        value = float(value.item() if isinstance(value, Tensor) else value)
        if math.isfinite(finite(value, tag) if tag.endswith("loss") else value):
            self.write_row(self.step, time.time() - self.began, tag, value)
        else:
            self.warn_once(f"warning: {tag} is NaN or infinite; such points are left out")

    def write_row(self, step: int, seconds: float, tag: str, value: float) -> None:
        self.table.writerow([step, f"{seconds:.2f}", tag, f"{value:.9g}"])
        self.board.add_scalar(tag, value, step, self.began + seconds)
        if self.args.track and self.rows >= self.sent.tell():
            self.tracker.log({tag: value, "global_step": step}, step=self.rows, commit=True)
            self.sent.write(b".")
        self.rows += 1

    def log_losses(self) -> None:
        for name, value in self.losses.items():
            self.log(name if "/" in name else f"losses/{name}", value)
        self.log("charts/SPS", self.step / max(time.time() - self.began, 1e-3))
        self.logged_step, self.losses = self.step, {}

    def evaluate(self, first_seed: int, videos: Path | None = None) -> dict[str, Any]:
        scores = evaluate(self.args, self.agent, first_seed, videos)
        for key in scores:
            if (key == "return_mean" or "success_rate" in key) and self.evaluated_step < self.step:
                self.log(f"eval/{key.removesuffix('_mean')}", scores[key])
        self.evaluated_step = self.step
        return scores

    def evaluate_periodically(self) -> None:
        try:
            scores = self.evaluate(self.args.eval_seed + 1_000_000)
        except Exception:
            self.save_checkpoint()  # Whatever stopped the evaluation, the training is whole.
            raise
        self.save_model("model.pt")
        if scores["return_mean"] > self.best_return:
            self.best_return = scores["return_mean"]
            self.save_model("best.pt")
        for flag, key in self.goals.items():
            if getattr(self.args, flag) is not None and scores.get(key, -math.inf) >= getattr(self.args, flag):
                self.stop_reason = flag
        if self.callback and self.callback(self.step, scores):
            self.stop_reason = "callback"

    def save_model(self, name: str, **more: Any) -> None:
        weights = {key: value.cpu() for key, value in self.agent.state_dict().items()}
        for key, value in weights.items():
            finite(value.float().numpy(), key)
        self.trained |= not all(map(torch.equal, self.first_weights, self.agent.parameters(), strict=False))
        model = {"format": 1, "algorithm": ALGORITHM, "settings": self.settings, "steps": self.step}
        model |= {"trained": self.trained, "spaces": self.agent.spaces, "weights": weights}
        save(model | more, self.folder / name)

    def save_checkpoint(self) -> None:
        self.save_model("model.pt")
        self.seconds = time.time() - self.began
        run = {
            "progress": {each.name: getattr(self, each.name) for each in fields(Progress)},
            "edited_args": {name: now for name, now in vars(self.args).items() if now != self.first_args.get(name)},
            "generators": get_generators(self.device),
            "curves": (self.folder / "metrics.csv").read_text("utf-8"),
        }
        state, origin = snapshot(self.checkpointed, "checkpointed", {}), load_json(self.folder / "origin.json")
        self.save_model("checkpoint.pt", format=2, origin=origin, state=state, run=snapshot(run, "run", {}))
        self.saved_at = time.time()

    def finish(self) -> dict[str, Any]:
        """Save, evaluate, and last write result.json, which marks the run as finished."""
        self.save_checkpoint()
        if "envs" in self.checkpointed:  # Some simulators allow only one instance.
            self.checkpointed["envs"].close()
        if self.logged_step < self.step:
            self.log_losses()
        scores = self.evaluate(self.args.eval_seed, self.folder / "videos")
        if not self.trained:
            say("warning: no weight has changed, so this is the score of the agent as it began; train for longer")
        final = (self.folder / "checkpoint.pt").replace(self.folder / "final.pt")
        seconds, reason = time.time() - self.began, self.stop_reason or "total_timesteps"
        outcome = result(self.args, self.step, seconds, reason, self.trained) | scores
        save(outcome, self.folder / "result.json")
        if not self.args.keep_checkpoint:
            final.unlink()
        return outcome | {"folder": str(self.folder)}


def request_pause(*_: Any) -> None:
    STOP.set()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with suppress(OSError):  # The terminal may be gone.
        os.write(2, b"\nPausing with a checkpoint. Ctrl-C stops at once.\n")


@contextmanager
def open_run(args: Args, checkpointed: dict[str, Any], callback: Callback | None = None) -> Iterator[Run]:
    """Restore the run, only then make its folder, and turn signals into a request to pause."""
    (folder, origin), parts = find_run(args), dict[int, Any]()
    snapshot(checkpointed, "checkpointed", parts)  # What cannot be saved is refused now.
    memory = sum(getattr(item, "nbytes", 0) for _, item in parts.values())
    room = psutil.virtual_memory().total  # Arrays take their memory as they fill, which would fail hours into a run.
    require(memory < room, f"--buffer-size needs {memory / 1e9:.1f} GB of memory, and there are {room / 1e9:.1f}")
    plan = {"folder": str(folder), "threads": args.threads, "replay_bytes": memory}
    plan["parameters"] = sum(map(torch.numel, checkpointed["agent"].parameters()))
    if args.dry_run:
        print(json.dumps(plan | origin))
        raise SystemExit(0)
    say(f"{args.device}, {args.threads} threads, {memory / 1e9:.2f} GB of replay: {folder}")
    with torch_settings(args), ExitStack() as stack:
        stack.callback(STOP.clear)
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # unless under nohup
                stack.callback(signal.signal, number, signal.signal(number, request_pause))
        run = Run(args, checkpointed, folder, callback)
        with refusing(f"cannot make a folder in --log-dir {args.log_dir}", OSError):
            folder.mkdir(parents=True, exist_ok=True)
        try:  # A marker file in place of a true lock would outlive a killed run.
            stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            say("warning: this file system has no locks, so do not start this run twice at once")
        if not (folder / "origin.json").exists():
            if args.resume and Path(args.resume, "best.pt").exists():
                shutil.copy(Path(args.resume, "best.pt"), folder)
            save(origin | {"id": uuid.uuid4().hex, "created": time.time()}, folder / "origin.json")
        save(SOURCE, folder / "script.py")
        save(run.settings, folder / "config.json")
        run.open_logs(stack)
        set_generators(run.device, run.saved["generators"])
        yield run


# ---- Set-up and command line ----


@contextmanager
def torch_settings(args: Args) -> Iterator[None]:
    """Torch's threads and arithmetic as the run wants them, and afterwards as the caller had them."""
    with ExitStack() as stack:
        matmul = cast(Any, torch.backends.mkldnn).matmul
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "ieee"
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(args.threads or min(CORES, 8))
        if args.device.startswith("cuda") and not torch.are_deterministic_algorithms_enabled():
            exact, cublas, cudnn = args.deterministic, torch.backends.cuda.matmul, torch.backends.cudnn
            stack.enter_context(cudnn.flags(True, benchmark=not exact, deterministic=exact, allow_tf32=not exact))
            stack.callback(setattr, cublas, "allow_tf32", cublas.allow_tf32)
            cublas.allow_tf32 = not exact
            stack.callback(torch.use_deterministic_algorithms, False)
            torch.use_deterministic_algorithms(exact, warn_only=True)
            cast(Any, torch.utils.deterministic).fill_uninitialized_memory = False  # a kernel for every new tensor
            warnings.filterwarnings("ignore", "TensorFloat32")  # the compiler's advice to turn it on
        yield


def compiled(args: Args, function: Callable[..., Any]) -> Callable[..., Any]:
    """With --compile, `function` as one graph, if it can be. A value that changes between calls must be a tensor."""
    if not args.compile:
        return function
    # One C++ file without probes or precompiled headers halves the wait, and one thread keeps sums in a fixed order.
    options: Any = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": True}
    options |= {"cpp.threads": 1, "fallback_random": True}  # the compiler's own generator is slow on narrow tensors
    options = options if args.device == "cpu" else {"triton.cudagraphs": args.cuda_graphs}
    graph = torch.compile(function, fullgraph=True, dynamic=False, options=options)
    current = torch._dynamo.config.patch(trace_autograd_ops=True)(graph)  # so that the gradient is part of the graph

    def cloned(outputs: Any) -> Any:  # A CUDA graph's next replay writes over its outputs.
        if isinstance(outputs, dict):
            return {name: cloned(value) for name, value in outputs.items()}
        return tuple(map(cloned, outputs)) if isinstance(outputs, tuple) else outputs.clone()

    def call(*inputs: Any) -> Any:
        nonlocal current
        try:
            if args.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            return cloned(current(*inputs)) if args.cuda_graphs else current(*inputs)
        except Exception as error:
            if current is function:
                raise
            if STOP.is_set():  # The signal reached the compiler too. The last checkpoint stands.
                raise Paused from None
            say(f"running uncompiled: {type(error).__name__}: {' '.join(str(error).split())[:200]}")
        current = function
        return function(*inputs)

    return call


def prepare(args: Args, env_factory: EnvFactory | None = None) -> tuple[Args, Agent]:
    """Check the settings, seed the generators, and build the agent. `env_factory` takes the place of --env-id."""
    args = validated(vars(args) | {"exp_name": args.exp_name or SCRIPT, "threads": args.threads or min(CORES, 8)})
    for name in ("log_dir", "evaluate", "resume", "init_from"):  # An environment may change the working folder.
        if getattr(args, name) is not None:
            setattr(args, name, os.path.abspath(os.path.expanduser(getattr(args, name))))
    if args.device == "auto":
        args.device = "cuda" if torch.cuda.is_available() else "cpu"
    with refusing(f"cannot use --device {args.device} with torch {torch.__version__}", Exception):
        torch.ones(1, device=args.device).add(1).cpu()
    graphs = args.compile and args.device.startswith("cuda")
    require(graphs or not args.cuda_graphs, "--cuda-graphs needs --compile and --device cuda")
    require(not args.track or importlib.util.find_spec("wandb"), "--track needs `pip install wandb`")
    if args.capture_video and sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
        with suppress(ImportError):  # torch's CUDA builds load it later, and after Mesa's LLVM that is a segfault
            importlib.import_module("triton")
    if env_factory:
        args.env_id = "Factory/" + re.sub(r"\W", "", getattr(env_factory, "__name__", "env"))
        gym.registry[args.env_id] = gym.envs.registration.EnvSpec(args.env_id, env_factory)
    path = args.evaluate or (None if args.resume else args.init_from)
    saved = load(path) if path else {}
    theirs = vars(stored_args(saved["settings"]) if path and not args.evaluate else args)
    if taken := {name: theirs[name] for name in sorted(ACTING) if theirs[name] != getattr(args, name)}:
        say(f"So that the model acts as it did, it brings these settings: {taken}")
        args = replace(args, **taken)

    seed_all(args.seed)
    with make_env(args) as env:
        spaces = describe_env(env)
        require(env.has_wrapper_attr("own_return"), "`make_env` must start from `base_env`, or from `Scored(env)`")
        require(not env.has_wrapper_attr("obs_rms"), "evaluation cannot share the statistics of NormalizeObservation")
    with torch_settings(args):
        seed_all(args.seed)
        agent = Agent(args, **spaces)
    cast(Any, agent).spaces = spaces
    if path:
        require(saved["spaces"].items() <= spaces.items(), f"{path} is for {saved['spaces']}, not for {spaces}")
        with refusing(f"{path} does not fit these settings", RuntimeError):
            set_weights(agent, saved["weights"])
    if args.compile and not (args.evaluate or args.dry_run):
        say("compiling: the first time, this can take a minute")
        torch.compiler.reset()  # Earlier runs in this process would count toward its limit of recompilations.
    return args, agent.to(args.device)


def as_flags(names: Iterable[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in sorted(names))


def validated(values: dict[str, Any]) -> Args:
    try:
        adapter = pydantic.TypeAdapter(pydantic.with_config(extra="forbid", allow_inf_nan=False)(Args))
        args = adapter.validate_python(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        flag = as_flags([str(first["loc"][0])])
        require(first["type"] != "unexpected_keyword_argument", f"the settings have {flag}, which this script lacks")
        raise BadInput(f"{flag}: {first['msg'].lower()}, not {first['input']!r}") from None
    for name, value in values.items():
        require(isinstance(getattr(args, name), bool) or not isinstance(value, bool), f"{name} cannot be {value}")
    return args


def stored_args(values: dict[str, Any]) -> Args:
    """Settings from a file. One written by hand may be partial, and its preset gives the rest."""
    values = {name.replace("-", "_"): value for name, value in values.items()}
    if not values.keys() >= {"exp_name", "log_dir", "log_every", "eval_seed"}:
        return validated(vars(PRESETS.get(str(values.get("preset")), PRESETS["reference"])) | values)
    # A run wrote it. A flag that it lacks came later, and its default, or its "before", is how things were then.
    before = {each.name: each.metadata["before"] for each in fields(Args) if "before" in each.metadata}
    return validated(before | {name: value for name, value in values.items() if name not in LOCAL})


def flag_reader(flag: PrimitiveTypeInfo) -> PrimitiveConstructorSpec | None:
    """Counts may be written as 1e6, and dicts as JSON."""
    if flag.type not in (int, dict[str, Any]):
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT" if flag.type is int else "JSON",
        instance_from_str=lambda words: (float if flag.type is int else json.loads)(words[0]),
        is_instance=lambda value: isinstance(value, int | dict),
        str_from_instance=lambda value: [json.dumps(value)],
    )


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Defaults come from one of --preset, --config, --evaluate and --resume, and the other flags override them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    parser.add_argument("--env-id", "--env_id")
    sources = parser.add_mutually_exclusive_group()
    sources.add_argument("--preset", choices=PRESETS)
    for flag in ("--config", "--evaluate", "--resume"):
        sources.add_argument(flag, type=lambda text: Path(text).expanduser().absolute())
    typed, _ = parser.parse_known_args(argv)
    file = typed.config or typed.evaluate or (typed.resume and typed.resume / "config.json")
    defaults = PRESETS[typed.preset or "reference"]
    if file:
        defaults = stored_args(load(file)["settings"] if typed.evaluate else load_json(file))
        if typed.resume or file.resolve().with_name("script.py") == Path(__file__).resolve():
            defaults.log_dir = str(file.resolve().parent.parent)
    registry = ConstructorRegistry()
    registry.primitive_rule(flag_reader)
    args = validated(vars(tyro.cli(Args, args=argv, default=defaults, registry=registry)))

    module = args.env_id.rpartition(":")[0].partition(".")[0]
    if module and file and not typed.env_id:  # The file may be a stranger's, and so may a module that came with it.
        nearby = importlib.machinery.PathFinder.find_spec(module, [os.getcwd(), str(file.parent)])
        require(not nearby, f"{file} would run the module {module}; to allow that, add --env-id {args.env_id}")
    elif module:
        sys.path.append(os.getcwd())

    idle = {name for name, does_nothing in idle_flags(args).items() if does_nothing}
    idle |= {name for name in vars(args) if name.startswith("stop_at_") and not args.eval_every}
    idle |= {"seed", "total_timesteps", "num_envs", "eval_every", "init_from", *ADJUSTABLE} if args.evaluate else set()
    if changed := {name for name in idle if getattr(args, name) != getattr(defaults, name)}:
        hint = "; --eval-seed picks the episodes" if "seed" in changed else ""
        say(f"warning: with the other settings, {as_flags(changed)} changes nothing{hint}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse_args(argv)
        outcome = evaluate_model(args) if args.evaluate else train(args)
        print(json.dumps(outcome), flush=True)
        if not args.dry_run:
            say(f"mean return: {outcome['return_mean']:.6g}")
        return 0
    except (BadInput, MemoryError) as error:
        code, message = 2, f"error: {error}"
    except filelock.Timeout as error:
        code, message = 73, f"error: {Path(error.lock_file).parent} is in use by another process"
    except (Paused, KeyboardInterrupt) as pause:
        code, message = 75, f"paused{pause}: run the same command to go on from the last checkpoint"
    except FloatingPointError as error:
        code, message = 1, f"error: {error}; the last checkpoint, if any, is untouched"
    say(message)
    return code


if __name__ == "__main__":
    sys.exit(main())
