# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock>=4.7", "gymnasium[mujoco]>=1.4", "moviepy>=2.2", "numpy>=2.1", "psutil", "pydantic>=2.11",
#     "tensorboard", "torch>=2.13", "tqdm", "tyro>=1.0",
# ]
# ///
"""MBPO on Reacher, or on any environment with bounded Box actions.

Janner et al. 2019, "When to Trust Your Model: Model-Based Policy Optimization", arXiv 1906.08253, over SAC (Haarnoja et
al. 2018, arXiv 1812.05905). An ensemble learns the dynamics from real steps. Short rollouts in it, branched from real
states, give SAC far more to learn from, and end before the model's errors add up. `--model-ratio 0 0` is plain SAC.
The reference settings are those of GeneHit/drl_practice.

Departures: termination is learned, not given; the reference uses a smaller ensemble, fewer rollouts and updates, and
less model data than the paper; a real step is held out for good, so that refits never train on what judges them; the
model's loss weighs the reward as much as all state dimensions together (see `--model-loss-weights`).

    python algos/mbpo_reacher.py --preset fast
    python algos/mbpo_reacher.py --preset mujoco --env-id Hopper-v5
    python algos/mbpo_reacher.py --evaluate runs/<run>/model.pt --capture-video 10
"""

import argparse
import ast
import copy
import csv
import ctypes
import errno
import hashlib
import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import math
import os
import platform
import random
import re
import shlex
import shutil
import signal
import sys
import threading
import time
import traceback
import uuid
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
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
from torch.utils import _pytree as pytree
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "mbpo_reacher"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Size = Annotated[int, pydantic.Field(ge=1, le=16_384)]  # More is surely a slip, and would only fail late.
Rows = Annotated[int, pydantic.Field(ge=1, le=1_000_000)]


@dataclass
class Args:
    """Train MBPO, or score a saved model."""

    # The task
    env_id: str = "Reacher-v5"  # a Gymnasium id with bounded Box actions, or module:Env-v0
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # keywords for the environment, as JSON
    seed: NonNegativeInt = 1  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 60_000  # real steps: actions in all environments
    num_envs: Size = 6  # environments stepped together
    async_envs: bool = False  # give each environment a process, which pays only if it is slow
    learning_starts: NonNegativeInt = 5_000  # random steps before the first update
    buffer_size: PositiveInt = 12_000  # real transitions kept

    # SAC
    hidden_sizes: tuple[Size, ...] = (64, 64)  # layer widths of the actor, and of each critic
    activation: Literal["ReLU", "SiLU"] = "ReLU"  # activation function of actor and critics
    layer_norm: bool = False  # layer normalisation in the critics
    normalize_observations: bool = False  # standardise observations for actor and critics
    log_std_range: tuple[float, float] = (-7.0, 2.0)  # bounds of the policy's log standard deviation
    gamma: Fraction = 0.995  # discount factor of future rewards
    tau: Fraction = 0.005  # share of the critics mixed into their targets at each update
    alpha: NonNegativeFloat = 0.2  # the temperature: weight of the policy's entropy
    autotune: bool = True  # tune the temperature toward --target-entropy
    target_entropy: float | None = None  # the policy's wanted entropy; None: minus the action size
    learning_rate: NonNegativeFloat = 3e-4  # Adam's learning rate for the actor
    q_lr: NonNegativeFloat = 3e-4  # Adam's learning rate for the critics
    alpha_lr: NonNegativeFloat = 3e-4  # Adam's learning rate for the temperature
    anneal_fraction: Fraction = 0.0  # last part of the run, over which actor's and critics' learning rates fall to 0
    max_grad_norm: PositiveFloat | None = 0.5  # clip actor's and critics' gradients to this norm
    batch_size: Rows = 256  # transitions in an update
    train_frequency: PositiveInt = 6  # steps between rounds of updates
    gradient_steps: PositiveInt = 1  # updates in each round of --train-frequency

    # The model
    ensemble_size: Size = 3  # members of the dynamics model
    num_elites: PositiveInt | None = None  # roll out with only this many best members; None: all
    model_hidden_sizes: tuple[Size, ...] = (256, 256)  # layer widths of each member of the model
    model_log_std_range: tuple[float, float] = (-5.0, 2.0)  # bounds of the model's log standard deviation
    normalize_targets: bool = False  # predict state change and reward in units of their deviations
    nll_beta: Fraction = 0.0  # weigh each output's loss by its variance to this power (arXiv 2203.09168)
    model_eps: PositiveFloat = 1e-6  # a model input with a deviation below this counts as constant
    model_loss_weights: tuple[float, float, float] = (1.0, 1.0, 1.0)  # of state change, reward and termination losses
    termination_threshold: Fraction = 0.5  # a rollout ends where the model's chance of termination exceeds this
    model_frequency: PositiveInt = 1_500  # steps between fits of the model
    model_epochs: PositiveInt = 20  # most passes over the data in a fit of the model
    model_patience: PositiveInt = 6  # a fit ends after this many passes in which no member improves
    model_batch_size: Rows = 256  # transitions in a model update, for each member
    model_lr: NonNegativeFloat = 1e-3  # Adam's learning rate for the model
    model_weight_decay: NonNegativeFloat = 1e-6  # Adam's weight decay for the model
    holdout: Annotated[float, pydantic.Field(gt=0, le=0.5)] = 0.1  # share of real steps that only judge the model

    # Rollouts in the model
    rollout_frequency: PositiveInt = 6  # steps between rounds of model rollouts
    num_rollouts: Rows = 10  # model rollouts in a round
    rollout_length: tuple[PositiveInt, PositiveInt] = (1, 4)  # a model rollout's steps, at a schedule's start and end
    model_ratio: tuple[Fraction, Fraction] = (0.15, 0.3)  # model's share of a batch, at its schedule's start and end
    schedule_start: NonNegativeInt = 0  # step at which --rollout-length and --model-ratio start to change
    schedule_steps: PositiveInt = 48_000  # steps over which --rollout-length and --model-ratio change
    model_buffer_size: PositiveInt = 24_000  # model transitions kept

    # Evaluation
    eval_every: NonNegativeInt = 6_000  # steps between evaluations; 0: only the final one
    eval_episodes: PositiveInt = 50  # episodes in an evaluation
    eval_seed: NonNegativeInt = 42  # episode i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 10_000  # an evaluation episode is cut here
    stop_at_return: float | None = None  # finish once a periodic evaluation reaches this mean return

    # The run
    preset: Literal["reference", "fast", "mujoco"] = "reference"  # the set of defaults (in Python, use PRESETS)
    config: str | None = None  # take the defaults from this JSON file
    evaluate: str | None = None  # score this saved model, with its settings as the defaults
    init_from: str | None = None  # start from this saved model's weights
    dry_run: bool = False  # check everything, print what the run needs as JSON, and stop
    exp_name: str = ""  # the run's label; empty: this file's name
    log_dir: str = "runs"  # the folder that run folders go in
    log_every: PositiveInt = 500  # steps between logged losses
    device: str = "cpu"  # cpu (quickest for small networks), cuda, cuda:N, mps, or auto
    threads: Annotated[int, pydantic.Field(ge=0, le=1024)] = 1  # torch's threads; 0: one a core, up to 8
    compile: bool = True  # compile the update, if there is a C++ compiler
    max_minutes: PositiveFloat | None = None  # pause with a checkpoint after this many minutes
    checkpoint_minutes: NonNegativeFloat = 30.0  # minutes between checkpoints; 0: save at every step
    capture_video: NonNegativeInt = 0  # record a video of this many episodes of the final evaluation
    track: bool = False  # also send the curves to Weights & Biases
    wandb_project_name: str | None = None  # the project for --track; None: $WANDB_PROJECT, or "onefile-rl"
    wandb_entity: str | None = None  # the team or user for --track; None: your default
    resume: str | None = None  # go on from this run folder's latest state, with its settings as the defaults
    keep_checkpoint: bool = False  # keep a finished run's state as final.pt, even if it is over 100 MB
    cuda_graphs: bool = False  # with --compile on CUDA, replay the compiled code as CUDA graphs (experimental)


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast",
        total_timesteps=5_000,
        num_envs=1,
        learning_starts=250,
        buffer_size=3_000,
        activation="SiLU",
        layer_norm=True,
        normalize_observations=True,
        gamma=0.92,
        tau=0.02,
        alpha=0.05,
        target_entropy=-1.5,
        learning_rate=2e-3,
        q_lr=3e-3,
        alpha_lr=1e-3,
        anneal_fraction=0.5,
        train_frequency=1,
        gradient_steps=12,
        model_hidden_sizes=(128, 128),
        normalize_targets=True,
        nll_beta=0.5,
        model_frequency=250,
        model_epochs=15,
        model_batch_size=128,
        model_lr=4e-3,
        rollout_frequency=10,
        num_rollouts=200,
        rollout_length=(10, 10),
        model_ratio=(0.95, 0.95),
        model_buffer_size=100_000,
        eval_every=0,
        log_every=250,
    ),
    "mujoco": Args(  # for the first 10,000 steps of HalfCheetah, Hopper and their kin
        preset="mujoco",
        env_id="HalfCheetah-v5",
        total_timesteps=10_000,
        num_envs=1,
        learning_starts=1_000,
        buffer_size=100_000,
        activation="SiLU",
        layer_norm=True,
        normalize_observations=True,
        gamma=0.99,
        tau=0.02,
        alpha=0.1,
        learning_rate=2e-3,
        q_lr=3e-3,
        alpha_lr=1e-3,
        anneal_fraction=0.3,
        batch_size=128,
        train_frequency=1,
        gradient_steps=12,
        model_hidden_sizes=(200, 200, 200),
        normalize_targets=True,
        nll_beta=0.5,
        model_loss_weights=(8.0, 1.0, 8.0),
        model_frequency=250,
        model_epochs=20,
        model_batch_size=128,
        model_lr=2e-3,
        model_weight_decay=1e-4,
        rollout_frequency=25,
        num_rollouts=1_500,
        rollout_length=(2, 6),
        model_ratio=(0.8, 0.8),
        schedule_start=3_000,
        schedule_steps=6_000,
        model_buffer_size=200_000,
        eval_every=0,
        eval_episodes=10,
        log_every=250,
    ),
}


# ==== Batched layers ====


class BatchedLinear(nn.Module):
    """One linear layer for each member, all in one product: [M, B, inputs] to [M, B, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-1, 1) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-1, 1) / math.sqrt(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.shape[2] == 1 and torch.compiler.is_compiling():  # As a sum, it joins its neighbours' loop.
            return (inputs * self.weight.mT).sum(dim=2, keepdim=True) + self.bias
        return torch.bmm(inputs.expand(len(self.weight), -1, -1), self.weight) + self.bias


def mlp(
    sizes: Sequence[int], linear: Callable[..., nn.Module], activation: type, norm: bool = False, dropout: float = 0.0
) -> nn.Sequential:
    layers = nn.Sequential(linear(sizes[0], sizes[1]))
    for inputs, outputs in itertools.pairwise(sizes[1:]):
        if dropout:
            layers.append(nn.Dropout(dropout))
        layers.append(nn.LayerNorm(inputs, elementwise_affine=False) if norm else nn.Identity())
        layers.extend([activation(), linear(inputs, outputs)])
    return layers


# ==== MBPO: networks ====


class Transitions(NamedTuple):
    observation: Tensor  # [B, S]
    action: Tensor  # [B, A], in [-1, 1]
    reward: Tensor  # [B]
    next_observation: Tensor  # [B, S]
    terminated: Tensor  # [B], 0 or 1; 0 at a time limit


class Ensemble(nn.Module):
    """Each member gives a Gaussian over state change and reward, and the odds of termination."""

    def __init__(self, args: Args, observation_size: int, action_size: int) -> None:
        super().__init__()
        self.args, inputs, outputs = args, observation_size + action_size, observation_size + 1
        sizes = [inputs, *args.model_hidden_sizes, 2 * outputs + 1]
        self.layers = mlp(sizes, partial(BatchedLinear, args.ensemble_size), nn.SiLU)
        self.input_mean, self.input_std = nn.Buffer(torch.zeros(inputs)), nn.Buffer(torch.ones(inputs))
        self.target_std = nn.Buffer(torch.ones(outputs))
        self.elites = nn.Buffer(torch.arange(args.num_elites or args.ensemble_size))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Mean and log deviation [M, B, S + 1] in units of `target_std`, and termination logit [M, B]."""
        outputs = self.layers((inputs - self.input_mean) / self.input_std)
        mean, log_std = outputs[..., :-1].chunk(2, dim=-1)
        low, high = self.args.model_log_std_range
        return mean, low + F.softplus(high - F.softplus(high - log_std) - low), outputs[..., -1]  # a soft clamp


class Agent(nn.Module):
    def __init__(
        self, args: Args, observation_size: int, low: list[float], high: list[float], form: Any = None
    ) -> None:
        super().__init__()
        require((args.num_elites or 0) <= args.ensemble_size, "--num-elites exceeds --ensemble-size")
        require(all(a < b for a, b in (args.log_std_range, args.model_log_std_range)), "a log-std range must rise")
        self.args, self.observation_size, self.low, self.high, self.form = args, observation_size, low, high, form
        self.moments = RunningMoments(observation_size)
        activation = getattr(nn, args.activation)
        self.actor = mlp([observation_size, *args.hidden_sizes, 2 * len(low)], nn.Linear, activation)
        sizes = [observation_size + len(low), *args.hidden_sizes, 1]
        self.critics = mlp(sizes, partial(BatchedLinear, 2), activation, args.layer_norm)
        self.log_alpha_factor = nn.Parameter(torch.zeros(()))  # the temperature is args.alpha times its exponential
        self.model = Ensemble(args, observation_size, len(low))

    def inputs(self, observations: Tensor) -> Tensor:
        return self.moments(observations) if self.args.normalize_observations else observations.float()

    def sample(self, observations: Tensor) -> tuple[Tensor, Tensor]:
        """Squashed Gaussian actions [B, A] and their log densities [B] (Haarnoja et al. 2018, appendix C)."""
        mean, log_std = self.actor(self.inputs(observations)).chunk(2, dim=1)
        log_std, noise = log_std.clamp(*self.args.log_std_range), torch.randn_like(mean)
        unsquashed = mean + log_std.exp() * noise
        log_slope = 2 * (math.log(2) - unsquashed - F.softplus(-2 * unsquashed))  # log(1 - tanh^2), without overflow
        return unsquashed.tanh(), (-noise.square() / 2 - log_std - math.log(2 * math.pi) / 2 - log_slope).sum(dim=1)

    def greedy(self, observations: Tensor) -> Tensor:
        return self.actor(self.inputs(observations)).chunk(2, dim=1)[0].tanh()

    def q_values(self, critics: nn.Module, observations: Tensor, actions: Tensor) -> Tensor:
        """Both critics' values [2, B]."""
        return critics(torch.cat([self.inputs(observations), actions], dim=1)).squeeze(2)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return to_bounds(self.greedy(to_tensor(observations, self)).cpu().numpy(), self.low, self.high, self.form)

    @torch.no_grad()
    def value(self, observations: np.ndarray) -> np.ndarray:
        rows = to_tensor(observations, self)
        return self.q_values(self.critics, rows, self.greedy(rows)).amin(dim=0).cpu().numpy()


# ==== MBPO: the model ====


def model_loss(args: Args, model: Ensemble, inputs: Tensor, targets: Tensor, terminated: Tensor) -> Tensor:
    """The negative log likelihood of targets [M, B, S + 1] and terminations [M, B], summed over members."""
    mean, log_std, logit = model(inputs)
    gaussian = ((targets - mean) / log_std.exp()).square() / 2 + log_std
    gaussian *= (2 * args.nll_beta * log_std.detach()).exp()  # else the easiest outputs take nearly all the gradient
    ending = F.binary_cross_entropy_with_logits(logit, terminated, reduction="none")
    for_state, for_reward, for_ending = args.model_loss_weights
    losses = for_state * gaussian[..., :-1].mean(dim=2) + for_reward * gaussian[..., -1] + for_ending * ending
    return losses.mean(dim=1).sum()


def fit_model(
    args: Args, model: Ensemble, optimizer: torch.optim.Optimizer, real: Transitions, compiled_loss: Any = None
) -> dict[str, Any]:
    """Train each member on a bootstrap sample, keep its best weights on the held-out steps, and pick the elites."""
    inputs = torch.cat([real.observation, real.action], dim=1)
    targets = torch.cat([real.next_observation - real.observation, real.reward[:, None]], dim=1)
    model.input_mean.copy_(inputs.mean(dim=0))
    model.input_std.copy_(inputs.std(dim=0)).masked_fill_(model.input_std < args.model_eps, 1)  # or noise would explode
    if args.normalize_targets:
        model.target_std.copy_(targets.std(dim=0) + args.model_eps)
    targets /= model.target_std
    # Multiples of the golden ratio spread the held-out rows evenly, and are the same at every fit.
    held_out = to_tensor(np.arange(len(inputs)) * 0.6180339887 % 1 < args.holdout, model)
    rows = torch.arange(len(inputs), device=inputs.device)[~held_out]
    bootstrap = rows[torch.randint(len(rows), (args.ensemble_size, len(rows)))]

    best_errors = inputs.new_full((args.ensemble_size,), math.inf)
    best_weights = copy.deepcopy(model.layers.state_dict())
    epochs = best_epoch = 0
    while epochs < min(args.model_epochs, best_epoch + args.model_patience):
        for batch in bootstrap[:, torch.randperm(len(rows))].split(args.model_batch_size, dim=1):
            whole = batch.shape[1] == args.model_batch_size  # Each other size would be compiled anew.
            loss = compiled_loss if compiled_loss and whole else model_loss
            optimizer.zero_grad()
            loss(args, model, inputs[batch], targets[batch], real.terminated[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            predicted, _, _ = model(inputs[held_out])
            errors = (predicted - targets[held_out]).square().mean(dim=(1, 2))
        epochs += 1
        improved = errors < best_errors
        best_errors = torch.minimum(errors, best_errors)
        if improved.any():
            best_epoch = epochs
        for name, weight in model.layers.state_dict().items():
            best_weights[name][improved] = weight[improved]
    model.layers.load_state_dict(best_weights)
    model.elites.copy_(best_errors.argsort()[: len(model.elites)])
    return {"model/epochs": epochs} | {f"model/held_out_error_{i}": error for i, error in enumerate(best_errors)}


@torch.no_grad()
def roll_out(args: Args, agent: Agent, observations: Tensor, length: int) -> tuple[Transitions, Tensor]:
    """Branch from real states, with a random elite for each step. Also gives the elites' mean disagreement."""
    model, steps, disagreements = agent.model, [], []
    for _ in range(length):
        actions, _ = agent.sample(observations)
        means, log_stds, logits = model(torch.cat([observations, actions], dim=1))
        chosen = model.elites[torch.randint(len(model.elites), (len(actions),))], torch.arange(len(actions))
        drawn = (means[chosen] + log_stds[chosen].exp() * torch.randn_like(means[0])) * model.target_std
        terminated = logits[chosen].sigmoid() > args.termination_threshold
        following, rewards = observations + drawn[:, :-1], drawn[:, -1]
        steps.append(Transitions(observations, actions, rewards, following, terminated.float()))
        disagreements.append((means[model.elites] - means[model.elites].mean(dim=0)).square().mean(dim=(0, 2)).sqrt())
        observations = following[~terminated]
    return Transitions(*map(torch.cat, zip(*steps, strict=True))), torch.cat(disagreements).mean()


def scheduled(args: Args, ends: tuple[float, float], step: int) -> float:
    return float(np.interp(step - args.schedule_start, [0, args.schedule_steps], ends))


# ==== MBPO: SAC and training ====


def soft_target(batch: Transitions, next_q: Tensor, next_log_prob: Tensor, alpha: Tensor, gamma: float) -> Tensor:
    """The lower of the two next values [2, B], plus the entropy bonus (Haarnoja et al. 2018, eq. 3 and 5)."""
    return batch.reward + gamma * (1 - batch.terminated) * (next_q.amin(dim=0) - alpha * next_log_prob)


def sac_update(args: Args, agent: Agent, target: nn.Module, optimizers: dict[str, "Adam"], batch: Transitions) -> Any:
    """One step each for critics (eq. 5), actor (eq. 9) and temperature (eq. 18). Returns values to log."""
    with torch.no_grad():
        alpha = args.alpha * (agent.log_alpha_factor * args.autotune).exp()
        next_action, next_log_prob = agent.sample(batch.next_observation)
        next_q = agent.q_values(target, batch.next_observation, next_action)
        targets = soft_target(batch, next_q, next_log_prob, alpha, args.gamma)
    q = agent.q_values(agent.critics, batch.observation, batch.action)
    critic_loss = (q - targets).square().mean(dim=1).sum() / 2
    optimizers["critics"].minimize(critic_loss)

    action, log_prob = agent.sample(batch.observation)
    actor_loss = (alpha * log_prob - torch.minimum(*agent.q_values(agent.critics, batch.observation, action))).mean()
    optimizers["actor"].minimize(actor_loss)

    entropy = -log_prob.detach().mean()
    if args.autotune:
        wanted = -len(agent.low) if args.target_entropy is None else args.target_entropy
        optimizers["alpha"].minimize(agent.log_alpha_factor * (entropy - wanted))
    with torch.no_grad():
        for slow, fast in zip(target.parameters(), agent.critics.parameters(), strict=True):
            slow.lerp_(fast, args.tau)
    logged = {"critic_loss": critic_loss, "actor_loss": actor_loss, "q_values": q.mean(), "alpha": alpha}
    return {"entropy": entropy} | {name: value.detach() for name, value in logged.items()}


def train(args: Args) -> dict[str, Any]:
    args, agent = prepare(args)
    target = copy.deepcopy(agent.critics).requires_grad_(False)
    optimizers = {
        "actor": Adam(agent.actor.parameters(), args.learning_rate, max_norm=args.max_grad_norm),
        "critics": Adam(agent.critics.parameters(), args.q_lr, max_norm=args.max_grad_norm),
        "alpha": Adam([agent.log_alpha_factor], args.alpha_lr),
    }
    model_optimizer = torch.optim.Adam(
        agent.model.parameters(), args.model_lr, weight_decay=args.model_weight_decay, fused=True
    )
    require(args.buffer_size > 1, "--buffer-size must hold a step to fit the model on, and one to judge it by")
    real = Replay(agent, args.buffer_size, "--buffer-size")
    imagined = Replay(agent, args.model_buffer_size, "--model-buffer-size")
    reserve(real.nbytes + imagined.nbytes, "--buffer-size and --model-buffer-size")
    rng = np.random.default_rng(args.seed)
    envs = Envs(args, processes=args.async_envs)
    update = compiled(args, lambda rows: sac_update(args, agent, target, optimizers, unpack(agent, rows)))
    explore = compiled(args, lambda observations: agent.sample(observations)[0])
    compiled_loss = compiled(args, model_loss)

    def learn() -> None:
        if any(args.model_ratio):
            first_time = len(imagined) == 0
            if first_time or run.due(args.model_frequency):
                everything = unpack(agent, to_tensor(real.rows[: len(real)], agent))
                run.losses |= fit_model(args, agent.model, model_optimizer, everything, compiled_loss)
            if first_time or run.due(args.rollout_frequency):
                rounds = max(run.due(args.rollout_frequency), 1)
                length = int(scheduled(args, args.rollout_length, run.step))
                starts = unpack(agent, to_tensor(real.sample(rounds * args.num_rollouts, rng), agent)).observation
                transitions, disagreement = roll_out(args, agent, starts, length)
                imagined.add([column.cpu().numpy() for column in transitions])
                run.losses |= {"model/disagreement": disagreement, "model/rollout_length": length}
        for name, rate in (("actor", args.learning_rate), ("critics", args.q_lr)):
            optimizers[name].rate.fill_(rate * annealing(run.step / args.total_timesteps, args.anneal_fraction))
        count = round(args.batch_size * scheduled(args, args.model_ratio, run.step))
        for _ in range(run.due(args.train_frequency) * args.gradient_steps):
            rows = np.concatenate([real.sample(args.batch_size - count, rng), imagined.sample(count, rng)])
            run.losses |= update(to_tensor(rows, agent)) | {"model/share": count / args.batch_size}

    checkpointed = {"agent": agent, "target": target, "optimizers": optimizers, "model_optimizer": model_optimizer}
    checkpointed |= {"real": real, "imagined": imagined, "rng": rng, "envs": envs}
    with closing(envs), open_run(args, checkpointed) as run:
        while run.going():
            observations = to_tensor(envs.observations, agent)
            learning = run.step >= max(args.learning_starts, 2)  # the model needs a step to fit, and one to judge by
            if args.normalize_observations:
                agent.moments.update(observations)
            if learning or args.init_from:
                with torch.no_grad():
                    actions = explore(observations).cpu().numpy()
            else:
                actions = rng.uniform(-1, 1, (args.num_envs, len(agent.low)))
            envs.send(to_bounds(actions, agent.low, agent.high, agent.form))
            if learning:
                learn()
            step = envs.receive()
            real.add([step.observation, actions, step.reward, step.next_observation, step.terminated])
            run.record(step)
        return run.finish()


# ==== Annealing ====


def annealing(progress: float, fraction: float) -> float:
    """A factor of 1 that falls linearly to 0 over the last `fraction` of the run."""
    return min(1.0, (1 - progress) / fraction) if fraction else 1.0


# ==== The algorithm's parts: with the code above, these decide all that is learned ====


# ==== MBPO: replay and environment ====


class Replay:
    """A ring of transitions, each one row of floats."""

    def __init__(self, agent: Agent, capacity: int, flag: str) -> None:
        width = 2 * agent.observation_size + len(agent.low) + 2
        self.nbytes = reserve(4 * capacity * width, flag)
        self.rows, self.added = np.zeros((capacity, width), np.float32), 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, columns: Sequence[np.ndarray]) -> None:
        rows = np.column_stack(columns)
        self.rows[(self.added + np.arange(len(rows))) % len(self.rows)] = rows
        self.added += len(rows)

    def sample(self, size: int, rng: np.random.Generator) -> np.ndarray:
        return self.rows.take(rng.integers(len(self), size=size), axis=0)


def unpack(agent: Agent, rows: Tensor) -> Transitions:
    sizes = [agent.observation_size, len(agent.low), 1, agent.observation_size, 1]
    observation, action, reward, next_observation, terminated = rows.split(sizes, dim=1)
    return Transitions(observation, action, reward[:, 0], next_observation, terminated[:, 0])


def make_env(args: Args, evaluation: bool = False, film: bool = False) -> gym.Env:
    env = base_env(args, film)
    # Add wrappers here.
    return flattened(env)


def describe_env(env: gym.Env) -> dict[str, Any]:
    """The agent's constructor arguments."""
    return {"observation_size": observation_size(env), **action_bounds(env)}


# ==== Memory ====


def reserve(nbytes: int, flag: str) -> int:
    """Arrays take their memory only as they fill, so a replay that is too large would fail hours into a run."""
    needed, limit = (nbytes + psutil.Process().memory_info().rss) / 1e9, _memory_limit(Path("/")) / 1e9
    require(needed < limit, f"with {flag} the run needs {needed:.1f} GB of memory, and it may use {limit:.1f}")
    return nbytes


def _memory_limit(root: Path) -> float:
    """The least of the machine's memory, a Slurm job's, and that of the control groups that hold this process."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    limits = [psutil.virtual_memory().total, 2**20 * int(os.environ.get("SLURM_MEM_PER_NODE", per_cpu))]
    listing = root / "proc/self/cgroup"
    for group in re.findall(r"(?m)^\d+:(?:memory)?:/(.*)", listing.read_text() if listing.exists() else ""):
        for folder in (Path(group), *Path(group).parents):
            for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):  # versions 2 and 1
                with suppress(OSError, ValueError):  # It is not there, or says "max".
                    limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return min(filter(None, limits))


# ==== Flat spaces ====


def flattened(env: gym.Env) -> gym.Env:
    """Any observation as one vector: a Discrete one as one-hot, and the parts of a Dict or Tuple end to end."""
    space = env.observation_space
    require(space.is_np_flattenable, f"observations must have a fixed size, which {space} lacks")
    return env if isinstance(space, gym.spaces.Box) and len(space.shape) == 1 else gym.wrappers.FlattenObservation(env)


def observation_size(env: gym.Env) -> int:
    require(len(env.observation_space.shape or ()) == 1, "`make_env` must give vectors: call `flattened` last")
    return gym.spaces.flatdim(env.observation_space)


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


# ==== Steps, seeds and scores ====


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


class Scored(gym.Wrapper):
    """Adds up the environment's own reward, so that wrappers around it change what is learned but not the score."""

    own_return = 0.0  # the runtime reads it at an episode's end, and clears it

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        reward = float(reward if isinstance(reward, float) or not hasattr(reward, "item") else reward.item())
        self.own_return += reward
        return observation, reward, terminated, truncated, info


# ==== Arithmetic ====


def to_tensor(array: np.ndarray, module: nn.Module) -> Tensor:
    """The array on the module's device, with floats as float32."""
    array, device = np.asarray(array), next(module.parameters()).device
    tensor = torch.from_numpy(np.asarray(array, np.float32 if array.dtype.kind == "f" else None, order="C"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def tune_cpu(wide: bool) -> None:
    if platform.libc_ver()[0] == "glibc":  # Keep freed tensors' pages: faulting them in again costs up to a third.
        ctypes.CDLL(None).mallopt(-1, 2**28)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    # On recent AMD CPUs, oneDNN multiplies wide matrices twice as fast as MKL. Allowing bfloat16 is what sends products
    # to oneDNN, which would need AMX to make use of it: they stay float32.
    if torch.cpu.get_capabilities().get("avx512_bf16") and not torch.cpu.get_capabilities().get("amx_tile"):
        torch.backends.mkldnn.matmul.fp32_precision = "bf16" if wide else "ieee"  # type: ignore[attr-defined]


# ==== Runtime ====
# The rest is the same in every script. A change to the algorithm needs only this contract:
#
# prepare(args)             checks settings and environment, seeds torch, numpy and `random`, and builds the Agent.
# Envs(args)                holds `observations` and `infos`; `send(actions)`, then `receive()`, gives a Step.
# open_run(args, state)     gives the run. It saves the dict `state` in checkpoints, and restores it in place.
# run.going()               logs, evaluates, saves or pauses if that is due, and says whether to go on.
# run.record(step)          counts a Step, and logs the episodes that it ends.
# run.due(n)                counts the multiples of n that the steps recorded since the last `going()` have passed.
# run.losses                is a dict to fill, logged every --log-every steps. `run.log(tag, value)` logs at once.
# run.finish()              evaluates, saves, and gives the result.
# compiled(args, function)  compiles it, with --compile. A value that changes between calls must be a tensor.
#
# It calls `make_env`, `describe_env` for the Agent's arguments, and in evaluation `Agent.act(observations)` on a copy
# of the agent. If `act` has a parameter `infos`, it gets those too. An info's "episode_start" is true after a reset.
# Names that start with an underscore are internal.

if "__file__" not in globals():
    raise RuntimeError("Save this script and import it, or paste a bare copy: onefile-rl copy NAME --bare")
FORMAT = 1
SOURCE = Path(__file__).read_text(encoding="utf-8-sig")
SCRIPT = ALGORITHM if Path(__file__).name == "script.py" else Path(__file__).stem
PACKAGES = ("torch", "numpy", "gymnasium", "ale-py", "Box2D", "mujoco", "metaworld")
# Settings that say where and how a run happens, and not what is learned.
LOCAL = {"exp_name", "log_dir", "log_every", "device", "threads", "compile", "cuda_graphs", "async_envs", "render"}
LOCAL |= {"max_minutes", "checkpoint_minutes", "keep_checkpoint", "capture_video"}
LOCAL |= {"track", "wandb_project_name", "wandb_entity"}
STOP: list[int] = []  # the signals received
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
T = TypeVar("T")

# ---- Stepping ----


def base_env(args: Args, film: bool = False) -> gym.Env:
    """The environment as it is registered, ready for wrappers."""
    options = dict(args.env_kwargs, render_mode="rgb_array") if film else args.env_kwargs
    lacking = "box2d" in str(gym.registry.get(args.env_id)) and not importlib.util.find_spec("Box2D")
    with refusing(
        f"cannot make {args.env_id}" + "; to compile Box2D: apt install swig && pip install box2d-py" * lacking
    ):
        return Scored(gym.make(args.env_id, **options))


def _scored(env: gym.Env) -> gym.Env:
    return env if env.has_wrapper_attr("own_return") else Scored(env)


def _begin(env: gym.Env, seed: int) -> tuple[Any, dict[str, Any]]:
    env.set_wrapper_attr("own_return", 0.0)
    observation, info = env.reset(seed=seed)
    return observation, dict(info, episode_start=True)


class Recorded(gym.Wrapper):
    """Seeds every episode and keeps its actions, which is enough to get back to any moment."""

    def __init__(self, args: Args, index: int, parent: int) -> None:
        self.history: list[Any] = [training_seed(args, index)]  # the episode's seed, then its actions
        self.index, self.stride, self.worker = index, args.num_envs, os.getpid() != parent
        if self.worker:  # In a process of its own, it leaves stopping to the trainer.
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            _seed(self.history[0])
        super().__init__(_scored(make_env(args)))
        self.convert, self.ended, self.paid = np.dtype(self.action_space.dtype).type, False, 0.0

    def advance(self, actions: Sequence[Any] | dict[int, Any]) -> tuple[Any, ...]:
        if self.ended:  # Forget an episode only now, so that a replay always has rewards to be checked by.
            self.history, self.paid = [self.history[0] + self.stride], 0.0
        self.history.append(actions[self.index])
        observation, reward, terminated, truncated, info = self.env.step(self.convert(self.history[-1]))
        self.ended, self.paid = terminated or truncated, self.paid + float(reward)
        after = following = np.array(observation), dict(info, episode_start=False)  # some environments reuse theirs
        if self.ended:
            after[1]["own_return"] = self.get_wrapper_attr("own_return")
            following = self._begin(self.history[0] + self.stride)
        return float(reward), bool(terminated), bool(truncated), *after, *following

    def replay(self, histories: Sequence[list[Any]]) -> tuple[Any, ...]:
        seed, *actions = histories[self.index]
        self.history, self.ended, self.paid = [seed], False, 0.0
        following: tuple[Any, ...] = self._begin(seed)
        for action in actions:
            following = self.advance({self.index: action})[-2:]
        return following

    def _begin(self, seed: int) -> tuple[Any, dict[str, Any]]:
        if self.worker:  # No checkpoint holds its global generators.
            _seed(seed)
        return _begin(self.env, seed)


class Envs:
    def __init__(self, args: Args, processes: bool = False) -> None:
        makers: list[Any] = [partial(Recorded, args, index, os.getpid()) for index in range(args.num_envs)]
        vector = partial(gym.vector.AsyncVectorEnv, shared_memory=False) if processes else gym.vector.SyncVectorEnv
        self.envs = vector(makers)
        self.replay(self._call("history"))

    def send(self, actions: np.ndarray) -> None:
        self.actions = finite(actions, "an action")

    def receive(self) -> Step:
        *outcome, next_infos, observations, infos = zip(*self._call("advance", self.actions.tolist()), strict=True)
        reward, terminated, truncated, following = map(np.array, outcome)
        reward, following = finite(reward, "a reward"), finite(following, "an observation")
        step = Step(self.observations, self.infos, self.actions, reward, terminated, truncated, following, next_infos)
        self.observations: np.ndarray = np.array(observations)
        self.infos: Sequence[dict[str, Any]] = infos
        return step

    def replay(self, histories: Sequence[list[Any]]) -> None:
        observations, self.infos = zip(*self._call("replay", histories), strict=True)
        self.observations = np.array(observations)

    def state_dict(self) -> dict[str, Any]:
        observations, paid = torch.from_numpy(self.observations), self._call("paid")
        return {"histories": self._call("history"), "observations": observations, "paid": paid}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.replay(state["histories"])
        check_restored(self.observations, state["observations"], state.get("paid") in (None, self._call("paid")))

    def close(self) -> None:
        self.envs.close()

    def _call(self, name: str, *inputs: Any) -> tuple[Any, ...]:
        if name == "advance" and isinstance(self.envs, gym.vector.SyncVectorEnv):  # `call` is slower
            return tuple([cast(Recorded, env).advance(*inputs) for env in self.envs.envs])
        try:
            return self.envs.call(name, *inputs)
        except BaseException:  # A worker that hangs would never close.
            for worker in getattr(self.envs, "processes", ()):
                worker.kill()
                self.envs.closed = True
            raise


def check_restored(observations: np.ndarray, saved: Tensor, same_rewards: bool = True) -> None:
    if not (same_rewards and np.array_equal(observations, saved.numpy())):
        say("warning: the environment did not replay to its saved state; the run goes on, but not exactly")


# ---- Evaluation and saved models ----


class _Episode:
    """An evaluation episode. Beside others, it keeps a stream of torch's random numbers to itself."""

    def __init__(self, env: gym.Env, seed: int, alone: bool) -> None:
        _seed(seed)
        self.env, self.score, self.length, self.flags, self.ended = env, 0.0, 0, list[Any](), False
        self.observation, self.info = _begin(env, seed)
        self.stream = None if alone else torch.get_rng_state()

    def step(self, action: Any) -> None:
        with torch.random.fork_rng([], enabled=self.stream is not None):
            if self.stream is not None:
                torch.set_rng_state(self.stream)
            self.observation, _, terminated, truncated, info = self.env.step(action)
            self.stream = None if self.stream is None else torch.get_rng_state()
        self.info, self.ended = dict(info, episode_start=False), terminated or truncated
        self.score = self.env.get_wrapper_attr("own_return")
        self.length += info.get("simulator_steps", 1)
        self.flags += np.ravel(info.get("success", info.get("is_success", []))).tolist()


def _independent(args: Args, agent: Agent, env: Any) -> bool:
    """Whether games may be played side by side: on the native emulator, with no added wrapper and no sampling agent."""
    if not (isinstance(env.env, Scored) and hasattr(env.env.env, "emulators")):
        return False
    before = _generators(args)
    agent.act(np.zeros((1, *env.observation_space.shape), np.uint8))
    return all(pytree.tree_leaves(pytree.tree_map(np.array_equal, before, _generators(args))))


def evaluate(args: Args, agent: Agent, first_seed: int, videos: Path | None = None) -> dict[str, Any]:
    """Play whole episodes in environments of their own, leaving the agent and the random generators alone."""
    films, episodes = args.capture_video if videos else 0, list[_Episode]()
    held = filter(torch.is_tensor, pytree.tree_leaves([vars(module) for module in agent.modules()]))
    detached = {id(each): each.detach().clone() for each in held if not each.is_leaf}  # which deepcopy would refuse
    agent, takes_infos = copy.deepcopy(agent, detached).eval(), "infos" in inspect.signature(agent.act).parameters
    with _tuned(args, agent), ExitStack() as stack, tqdm(unit="step", leave=False, disable=None, delay=1) as bar:
        stack.callback(_set_generators, args, _generators(args))
        while seeds := range(first_seed + len(episodes), first_seed + args.eval_episodes):
            filming = len(episodes) < films
            if len(episodes) in (0, films):
                _seed(first_seed)  # An environment may draw random numbers as it is made.
                envs = [stack.enter_context(closing(_scored(make_env(args, evaluation=True, film=filming))))]
                if not (filming or takes_infos) and _independent(args, agent, envs[0]):
                    envs += [stack.enter_context(closing(make_env(args, evaluation=True))) for _ in seeds[1:32]]
            group = [_Episode(env, seed, len(envs) == 1) for env, seed in zip(envs, seeds, strict=False)]
            with camera(envs[0], videos / f"{digest(args)}-{seeds[0]}.mp4" if videos and filming else None) as shoot:
                while playing := [each for each in group if not each.ended and each.length < args.eval_max_steps]:
                    if STOP:
                        raise Paused
                    shoot()
                    infos = {"infos": [each.info for each in playing]} if takes_infos else {}
                    actions = agent.act(np.array([each.observation for each in playing]), **infos)
                    for each, action in zip(playing, actions, strict=True):
                        each.step(action)
                    bar.desc = f"evaluated {len(episodes) + len(group) - len(playing)} of {args.eval_episodes}"
                    bar.update(len(playing))
            episodes += group
    returns = finite([each.score for each in episodes], "an evaluation return")
    lengths, successes = [each.length for each in episodes], [each.flags for each in episodes]
    cut = sum(not each.ended for each in episodes)
    if cut:
        say(f"warning: {cut} of {len(returns)} episodes were cut and scored as they stood; raise --eval-max-steps")
    scores = {"returns": returns, "lengths": lengths, "cut_episodes": cut}
    scores |= {"return_mean": float(np.mean(returns)), "return_std": float(np.std(returns))}
    if any(successes):
        scores["success_rate"] = float(np.mean([any(flags) for flags in successes]))
        scores["final_success_rate"] = float(np.mean([any(flags[-1:]) for flags in successes]))
    return scores


def _frame(env: gym.Env) -> np.ndarray:
    """What the environment renders, as uint8 RGB with even sides, which video players need."""
    frame = np.asarray(env.render())
    require(frame.ndim == 3 and frame.shape[2] in (3, 4), "cannot film: `render` must give an RGB or RGBA picture")
    frame = frame[..., :3] * (255 if frame.dtype.kind == "f" and frame[..., :3].max() <= 1 else 1)
    return np.pad(frame.astype(np.uint8), [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")


@contextmanager
def camera(env: gym.Env, path: Path | None) -> Iterator[Callable[[], None]]:
    if path is None:
        yield lambda: None
        return
    from moviepy.video.io.ffmpeg_writer import FFMPEG_VideoWriter

    path.parent.mkdir(exist_ok=True)
    (height, width, _), fps = _frame(env).shape, env.metadata.get("render_fps") or 30
    with atomic(path) as draft, FFMPEG_VideoWriter(str(draft), (width, height), fps) as film:
        yield lambda: film.write_frame(_frame(env))


def read_file(path: str | Path, mmap: bool) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:  # torch would not check the sums
        require(archive.testzip() is None, f"{path} is damaged: a checksum is wrong")
    return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)


def read_model(path: str | Path) -> dict[str, Any]:
    with refusing(f"{path} is missing, damaged, or not a saved model"):
        saved = read_file(path, mmap=Path(path).name in ("checkpoint.pt", "final.pt"))  # leave a replay on disk
        require(saved["format"] <= FORMAT, f"{path} has format {saved['format']}, which needs a newer script")
        require(saved["algorithm"] == ALGORITHM, f"{path} is a model of {saved['algorithm']}, not of {ALGORITHM}")
        return {key: saved[key] for key in ("settings", "spaces", "weights", "steps")}


def load_agent(path: str | Path, device: str = "cpu") -> Agent:
    """A saved agent, whose `act` and `value` take numpy batches of the observations that `make_env` gives."""
    saved = read_model(path)
    agent = Agent(_stored(saved["settings"], trained=True), **saved["spaces"])
    agent.load_state_dict(saved["weights"])
    return agent.to(device).eval()


def evaluate_model(args: Args) -> dict[str, Any]:
    """Score the file `args.evaluate`, and put any films beside it."""
    path, start = Path(args.evaluate or ""), time.monotonic()
    steps = read_model(path)["steps"]
    args, agent = prepare(replace(args, init_from=str(path), evaluate=None))
    if args.dry_run:
        return {"model": str(path), **_needs(args, agent)}
    scores = evaluate(args, agent, args.eval_seed, path.parent / "videos")
    return result(args, steps, time.monotonic() - start, "evaluate", scores)


def result(args: Args, steps: int, seconds: float, stop_reason: str, scores: dict[str, Any]) -> dict[str, Any]:
    device, cpu = pick_device(args), torch.cpu.get_capabilities().get("cpu_name", platform.processor())
    hardware = {"cpu": cpu, "simd": torch.backends.cpu.get_cpu_capability()}
    hardware |= {"device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type}
    versions = {name: importlib.metadata.version(name) for name in PACKAGES if name.replace("-", "_") in sys.modules}
    return {
        **{"format": FORMAT, "script": SCRIPT, "algorithm": ALGORITHM, "env_id": args.env_id, "seed": args.seed},
        **{"steps": steps, "seconds": round(seconds, 2), "stop_reason": stop_reason, **scores},
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {**hardware, "cores": usable_cores(), "threads": _threads(args)},
    }


# ---- The run ----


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
    metrics_bytes: int = 0  # the first release saved this, and not the rows
    losses: dict[str, Any] = field(default_factory=dict)  # the latest, until they are logged
    metrics_rows: int = 0


class Run(Progress):
    """Counts steps, and between them logs, evaluates and saves."""

    def __init__(self, args: Args, checkpointed: dict[str, Any], folder: Path, stack: ExitStack) -> None:
        super().__init__(np.zeros(args.num_envs), np.zeros(args.num_envs, np.int64))
        self.args, self.checkpointed, self.agent, self.folder = args, checkpointed, checkpointed["agent"], folder
        self._first, self._settings, self._recorded = dict[str, Any](), copy.deepcopy(vars(args)), False
        self._warn = cache(say)  # each warning once
        self._outline = _outline(snapshot(checkpointed, first=self._first.setdefault))
        existed, self.finished = folder.is_dir(), False
        if existed:
            _lock(folder, stack)
        if (folder / "result.json").exists():
            with suppress(BadInput) if _state_file(folder) else ExitStack():  # With the state, it can be made again.
                self.finished = bool(_read_json(folder / "result.json"))
        if self.finished:
            say("This run has already finished.")
            return
        parent = Path(args.resume) if args.resume and not _state_file(folder) else folder
        generators = self._restore(state) if (state := _state_file(parent)) else _generators(args)
        with refusing(f"cannot make a folder in --log-dir {args.log_dir}"):
            folder.mkdir(parents=True, exist_ok=True)
        if not existed:
            _lock(folder, stack)
        if not (folder / "origin.json").exists():
            write_text(folder / "origin.json", json.dumps(_origin(args) | {"id": uuid.uuid4().hex}, indent=2) + "\n")
        for name, text in (_sources(args) | {"config.json": json.dumps(settings(args), indent=2) + "\n"}).items():
            write_text(folder / name, text)
        if parent != folder and self.best_return > -math.inf and (parent / "best.pt").exists():
            shutil.copy(parent / "best.pt", folder)
        self.first_step, self.opened = self.step, time.monotonic()
        self.origin, self.saved_at = self.opened - self.seconds, self.opened
        self._open_logs(parent / "metrics.csv", stack)
        _set_generators(args, generators)

    def _restore(self, path: Path) -> dict[str, Any]:
        with refusing(f"{path} is damaged; move it away to start afresh"):
            saved = read_file(path, mmap=False)
            state, progress = saved.pop("state"), saved["progress"]
        changed = {name for name, value in _learned(self.args).items() if saved["settings"].get(name, value) != value}
        replay = any(hasattr(item, "nbytes") and hasattr(item, "sample") for item in self.checkpointed.values())
        fixed = changed & {"num_envs", *["n_step", "reward_scale", "clip_rewards", "terminal_on_life_loss"] * replay}
        fixed |= {"seed"} if saved["settings"]["seed"] != self.args.seed else set()
        require(not fixed, f"--resume cannot change {min(fixed, default='')}; --init-from starts afresh from a model")
        before, now = saved.get("outline", self._outline), self._outline
        misfits = (self.checkpointed.keys() - state.keys()) or (before.keys() ^ now.keys())
        require(not misfits, f"{path} does not fit: it and this script differ in {min(misfits, default='')}")
        if path.parent != self.folder:
            progress |= {"stop_reason": ""} | ({"best_return": -math.inf} if changed & {"env_id", "env_kwargs"} else {})
            rates = any(isinstance(getattr(self.args, name), float) for name in changed)
            if rates and "outline" not in saved:  # as in the first release
                before = now | {key: None for key in now if re.search(r"'(rate|lr|eps|weight_decay|alpha)'\]$", key)}
            # A number that now starts from another value, such as a learning rate, has had its setting changed.
            loaded = ("['agent']", "['target']") if self.args.init_from else ()  # These started from a file.
            changes = {key: value for key, value in now.items() if value != before[key] and not key.startswith(loaded)}
            state = pytree.tree_map_with_path(lambda at, leaf: changes.get(pytree.keystr(at), leaf), state)
            if changes:
                say(f"From their new first values: {', '.join(changes)}")
        restore(self.checkpointed, state, device=pick_device(self.args))
        restore(self, progress)
        return saved

    def _open_logs(self, curves: Path, stack: ExitStack) -> None:
        """Cut the curves back to the checkpoint. TensorBoard's readers disagree about purging, so its file is new."""
        args, folder = self.args, self.folder
        text = curves.read_text("utf-8-sig", "replace") if self.step and curves.exists() else ""
        lines = re.findall(r"(?m)^\d+,[\d.]+,.+,-?\d[-+.\deE]*\n", text)  # whole rows
        lines = [line for line in lines if int(line.partition(",")[0]) <= self.step][: self.metrics_rows or None]
        if len(lines) < self.metrics_rows or (not self.metrics_rows and len(text.encode()) < self.metrics_bytes):
            say(f"warning: {curves} has lost rows, so the curves will have a gap")
        for stale in [*folder.glob("events.out.tfevents.*"), *folder.glob(".draft-*")]:
            stale.unlink()
        write_text(folder / "metrics.csv", "".join(["step,seconds,tag,value\n", *lines]))
        self.metrics = stack.enter_context((folder / "metrics.csv").open("a", 1, "utf-8", newline=""))
        self.metrics_rows, self.metrics_bytes = len(lines), 0
        self.board = stack.enter_context(SummaryWriter(str(folder.absolute()), flush_secs=10))
        for step, seconds, tag, value in csv.reader(lines):
            self.board.add_scalar(tag, float(value), int(step), time.time() - self.seconds + float(seconds))
        if args.track:
            options: Any = {"project": args.wandb_project_name or os.environ.get("WANDB_PROJECT", "onefile-rl")}
            options |= {"entity": args.wandb_entity, "name": folder.name, "config": settings(args), "resume": "allow"}
            run_id = _read_json(folder / "origin.json")["id"]
            self.tracker = importlib.import_module("wandb").init(id=run_id, dir=folder, **options)
            self.tracker.define_metric("*", step_metric="global_step")
            stack.push(lambda kind, *_: self.tracker.finish(exit_code=int(kind not in (None, Paused))))
        pause = 0.5 if sys.stderr.isatty() else 60
        bar = tqdm(total=args.total_timesteps, initial=self.step, unit="step", mininterval=pause, maxinterval=2 * pause)
        self.bar = stack.enter_context(bar)

    def going(self) -> bool:
        """Do what is due, and say whether to take another step."""
        args, self._recorded = self.args, False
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
        if not self._recorded:
            self.last_step, self._recorded = self.step, True
        before, counts = self.step, [info.get("simulator_steps", 1) for info in step.next_info]
        self.returns += step.reward
        self.lengths += counts
        for index in (step.terminated | step.truncated).nonzero()[0]:
            self.step = before + sum(counts[: index + 1])  # TensorBoard shows only one point for a step
            self.recent_returns.append(float(step.next_info[index].get("own_return", self.returns[index])))
            self.log("charts/episodic_return", self.recent_returns[-1])
            self.log("charts/episodic_length", self.lengths[index])
            self.bar.set_postfix_str(f"return {np.mean(list(self.recent_returns)[-10:]):.1f}", refresh=False)
            self.returns[index], self.lengths[index] = 0, 0
        self.step = before + sum(counts)
        self.bar.update(min(self.step, self.args.total_timesteps) - self.bar.n)

    def due(self, interval: int) -> int:
        """The multiples of `interval` passed since `going()`; before any `record`, those of the loop's last turn."""
        return self.step // interval - self.last_step // interval

    def log(self, tag: str, value: Any) -> None:
        value = float(value.item() if isinstance(value, Tensor) else value)
        if not (math.isfinite(value) or tag.endswith("loss")):
            self._warn(f"warning: {tag} is NaN or infinite; such points are left out")
        elif not self.finished:
            row = self.step, f"{time.monotonic() - self.origin:.2f}", tag, f"{finite(value, tag):.9g}"
            csv.writer(self.metrics, lineterminator="\n").writerow(row)
            self.metrics_rows += 1
            self.board.add_scalar(tag, value, self.step)
            if self.args.track:
                self.tracker.log({tag: value, "global_step": self.step})

    def log_losses(self) -> None:
        for name, value in self.losses.items():
            self.log(name if "/" in name else f"losses/{name}", value)
        self.log("charts/SPS", self.step / (time.monotonic() - self.origin))
        self.logged_step, self.losses = self.step, {}
        self._weights()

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

    def _weights(self) -> dict[str, Tensor]:
        weights = {key: value.cpu() for key, value in self.agent.state_dict().items()}
        for key, value in weights.items():
            finite(value.float().numpy(), key)
        return weights

    def save_model(self, name: str, **more: Any) -> None:
        if self.finished:  # Nothing was restored, so the agent is untrained.
            return
        saved = {"format": FORMAT, "algorithm": ALGORITHM, "settings": settings(self.args), "steps": self.step}
        with atomic(self.folder / name) as draft, draft.open("wb") as file:
            torch.save({**saved, "spaces": self.agent.spaces, "weights": self._weights(), **more}, file)

    def save_checkpoint(self, limit: float = math.inf) -> bool:
        """Save the model, and the whole state unless that has `limit` bytes or more."""
        os.fsync(self.metrics.fileno())
        self.save_model("model.pt")
        for name in (name for name, value in vars(self.args).items() if self._settings.get(name) != value):
            self._warn(f"warning: args.{name} has changed, and resuming would undo that; keep it in `checkpointed`")
        self.seconds = time.monotonic() - self.origin
        state = snapshot(self.checkpointed, first=lambda key, _: self._first.get(key))
        fits = sum(getattr(leaf, "nbytes", 0) for leaf in pytree.tree_leaves(state)) < limit
        if fits:
            progress = snapshot({name: getattr(self, name) for name in Progress.__annotations__})
            more = {"state": state, "progress": progress, "outline": self._outline, **_generators(self.args)}
            self.save_model("checkpoint.pt", **more)
        self.saved_at = time.monotonic()
        return fits

    def finish(self) -> dict[str, Any]:
        if not self.finished:
            kept = self.save_checkpoint(math.inf if self.args.keep_checkpoint else 100e6)
            if self.logged_step < self.step:
                self.log_losses()
            scores = self.evaluate(self.args.eval_seed, self.folder / "videos")
            self.board.flush()
            if kept:
                (self.folder / "checkpoint.pt").replace(self.folder / "final.pt")
            seconds, reason = time.monotonic() - self.origin, self.stop_reason or "total_timesteps"
            text = json.dumps(result(self.args, self.step, seconds, reason, scores), indent=2)
            write_text(self.folder / "result.json", text + "\n")
        elif self.args.capture_video:
            self.agent.load_state_dict(read_model(self.folder / "model.pt")["weights"])
            evaluate(self.args, self.agent, self.args.eval_seed, self.folder / "videos")
        (self.folder / "checkpoint.pt").unlink(missing_ok=True)
        return _read_json(self.folder / "result.json")


@contextmanager
def open_run(args: Args, checkpointed: dict[str, Any]) -> Iterator[Run]:
    """Find the run's folder, go on from its checkpoint if it has one, and turn signals into a request to pause."""
    origin, needs, asked = _origin(args), _needs(args, checkpointed["agent"]), list[float]()
    env, label = (re.sub(r"[^A-Za-z0-9_.-]", "-", text)[:80].lstrip(".-") for text in (args.env_id, args.exp_name))
    folder = Path(args.log_dir).expanduser() / f"{env}__{label}__{args.seed}__{_hash(origin, args)}"
    folder = Path(args.resume) if args.resume and "id" in origin else folder  # Only an existing run has an id.
    memory = sum(getattr(item, "nbytes", 0) for item in checkpointed.values())
    if args.dry_run:
        print(json.dumps({"folder": str(folder), **needs, "replay_bytes": memory, **origin}))
        raise SystemExit(0)
    for twin in [] if args.resume or folder.exists() else _twins(args):
        if (twin / "checkpoint.pt").exists():
            command = shlex.join(["python", __file__, "--resume", str(twin)])
            say(f"Starting afresh, though a run with these settings is paused. To go on from that one: {command}")

    def pause(number: int, _: Any) -> None:
        if asked and (number == signal.SIGINT or time.monotonic() > asked[0] + 2):  # Slurm sends SIGTERM twice.
            raise KeyboardInterrupt(" without saving")
        STOP.append(number)
        asked.append(time.monotonic())
        with suppress(OSError):  # The terminal may be gone.
            os.write(2, b"\nPausing with a checkpoint. Ctrl-C again stops at once.\n")

    with _tuned(args, checkpointed["agent"]), ExitStack() as stack:
        where = f"{pick_device(args)}, {getattr(args, 'precision', 'fp32')}, {needs['threads']} threads"
        say(f"{where}, {needs['parameters']:,} parameters, {memory / 1e9:.2f} GB of replay: {folder}")
        stack.callback(STOP.clear)
        for number in _SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN:  # unless under nohup
                stack.callback(signal.signal, number, signal.signal(number, pause))
        yield Run(args, checkpointed, folder, stack)


def _lock(folder: Path, stack: ExitStack) -> None:
    try:  # A marker file in place of a true lock would outlive a killed run.
        stack.enter_context(filelock.FileLock(folder / ".lock", timeout=0, fallback_to_soft=False))
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        say("warning: this file system has no locks, so do not start this run twice at once")


def _state_file(folder: Path) -> Path | None:
    return next((folder / name for name in ("checkpoint.pt", "final.pt") if (folder / name).exists()), None)


def _needs(args: Args, agent: Agent) -> dict[str, int]:
    return {"threads": _threads(args), "parameters": sum(parameter.numel() for parameter in agent.parameters())}


# ---- Which run this is ----


def digest(args: Args) -> str:
    return _hash(_origin(args), args)


def _hash(origin: dict[str, Any], args: Args) -> str:
    text = json.dumps([origin["source"], origin["start"], _learned(args)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def _learned(args: Args) -> dict[str, Any]:
    skipped = {"seed", "preset", "init_from", *LOCAL}  # Of --init-from, the content counts and not the path.
    return {name: value for name, value in settings(_settled(args)).items() if name not in skipped}


def _origin(args: Args) -> dict[str, Any]:
    """What decides the result besides the settings: the code, and the weights or the state to start from."""
    origin: dict[str, Any] = {"source": _code_hash(*_sources(args).values()), "start": "", "parent": None}
    if args.resume:
        parent = Path(args.resume)
        then = _stored(_read_json(parent / "config.json"), trained=True)
        require(args.init_from == then.init_from, "--resume goes on from the run's own weights, so drop --init-from")
        before, state = _stored_origin(parent), _state_file(parent)
        if (before["source"], _learned(then), then.seed) == (origin["source"], _learned(args), args.seed):
            begun = state or (parent / "result.json").exists() or not before["start"]
            require(begun, f"{parent} stopped before its first checkpoint: run its first command again")
            return before
        require(state, f"{parent} kept no state (see --keep-checkpoint); --init-from starts from its model.pt")
        steps, unscored = read_model(str(state))["steps"], (parent / "checkpoint.pt").exists()
        left = steps < args.total_timesteps or (unscored and then.total_timesteps == args.total_timesteps)
        require(left, f"{parent} is at step {steps}: raise --total-timesteps, or score its model.pt with --evaluate")
        origin |= {"start": f"{_hash(before, then)} at step {steps}", "parent": str(parent)}
    elif args.init_from and Path(args.init_from).exists():
        with open(args.init_from, "rb") as file:
            origin["start"] = hashlib.file_digest(file, "sha256").hexdigest()[:10]
    return origin


def _stored_origin(folder: Path) -> dict[str, Any]:
    with refusing(f"cannot tell which code {folder} ran"):
        if not (folder / "origin.json").exists():  # as the first release left it
            return {"source": "old " + _code_hash((folder / "script.py").read_text("utf-8-sig")), "start": ""}
        return {"source": "", "start": ""} | _read_json(folder / "origin.json")


@cache
def _code_hash(*sources: str) -> str:
    """The same for sources that differ only in comments, docstrings and layout."""
    code = re.sub(r'(?ms)^ *""".*?"""$', "", "\n".join(ast.unparse(ast.parse(source)) for source in sources))
    return hashlib.sha256("\n".join(filter(None, code.splitlines())).encode()).hexdigest()[:10]


def _sources(args: Args) -> dict[str, str]:
    """This script, and the user's own modules behind it and its environment, by their paths in a run folder."""
    module, _, env_name = args.env_id.rpartition(":")
    entries = [spec.entry_point for spec in gym.registry.values() if env_name in (spec.id, spec.id.rpartition("-v")[0])]
    wanted = [getattr(entry, "__module__", str(entry).partition(":")[0]) for entry in entries]
    sources, wanted = {"script.py": SOURCE}, [module, *wanted, *_imports(SOURCE, ())]
    if "__main__" in wanted and __name__ != "__main__" and hasattr(sys.modules["__main__"], "__file__"):
        sources["__main__.py"] = inspect.getsource(sys.modules["__main__"])
    while wanted:
        parts = wanted.pop().split(".")
        spec: Any = importlib.util.find_spec(parts[0]) if parts[0] not in ("", "__main__", __name__) else None
        for top in filter(_is_own, spec.submodule_search_locations or [spec.origin] if spec else []):
            for name in (Path(*parts).with_suffix(".py"), Path(*parts, "__init__.py")):
                if (Path(top).parent / name).is_file() and name.as_posix() not in sources:
                    text = (Path(top).parent / name).read_text("utf-8-sig", "replace")
                    if loaded := getattr(sys.modules.get(".".join(parts)), "__spec__", None):
                        text = vars(loaded).setdefault("source", text)  # An edit counts once it is imported again.
                    sources[name.as_posix()] = text
                    wanted += _imports(text, name.parent.parts)
            wanted.append(".".join(parts[:-1]))
    return dict(sorted(sources.items()))


@cache
def _imports(source: str, package: tuple[str, ...]) -> list[str]:
    """Every name that `source` imports, and that might be a module."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [*package[: len(package) + 1 - node.level if node.level else 0], *filter(None, [node.module])]
            names += [".".join(base), *(".".join([*base, alias.name]) for alias in node.names)]
        elif isinstance(node, ast.Call) and re.search(r"(import_module|make|register)$", ast.unparse(node.func)):
            names += re.findall(r"'(\w[\w.]*)[:']", ast.unparse(node))
    return names


def _is_own(path: Any) -> bool:
    """Whether this is a file or folder of the user's, outside the standard library and the installed packages."""
    installed = {"site-packages", "dist-packages"} & set(Path(str(path)).parts)
    return os.path.exists(str(path)) and not installed and not Path(path).is_relative_to(Path(os.__file__).parent)


def _twins(args: Args) -> Iterator[Path]:
    """The runs in --log-dir that have these settings, whatever their code and precision."""
    wanted, free = settings(args), {"preset", "precision", *LOCAL} - {"exp_name"}
    for path in sorted(Path(args.log_dir).expanduser().glob("*/config.json")):
        with suppress(BadInput):
            if all(value == wanted.get(name) for name, value in _read_json(path).items() if name not in free):
                yield path.parent


# ---- Saving state ----


def snapshot(item: Any, key: str = "checkpointed", first: Callable[[str, Any], Any] = lambda _, item: item) -> Any:
    """`item` as CPU data that `weights_only` loads. `first` gives what stood at a key when the run was opened.

    What still stands there is restored in place. Anything else must be built anew, which only data can be.
    """
    item = item.item() if isinstance(item, np.generic) else item
    if item is None or type(item) in (bool, int, float, str, bytes, torch.device, torch.dtype):
        return item
    stays = first(key, item) is item
    if isinstance(item, Tensor):
        return item.detach().cpu() if stays else {"__new__": item.device.type, "values": item.detach().cpu()}
    if isinstance(item, np.ndarray) and item.dtype.kind in "biuf":
        if not stays:
            return {"__new__": "array", "values": torch.from_numpy(item.copy())}
        return [torch.from_numpy(np.ascontiguousarray(block)) if block.any() else None for block in blocks_of(item)]
    if isinstance(item, dict) and (not hasattr(item, "default_factory") or type(first(key, item)) is type(item)):
        parts = {snapshot(name, key): value for name, value in item.items() if not isinstance(value, Args)}
        return {name: snapshot(value, f"{key}[{name!r}]", first) for name, value in parts.items()}
    if type(item) in (list, tuple, set, deque) or (isinstance(item, tuple) and type(first(key, item)) is type(item)):
        values = [snapshot(value, f"{key}[{index}]", first) for index, value in enumerate(item)]
        if isinstance(item, deque):
            return {"__new__": "deque", "values": values, "maxlen": item.maxlen}
        return tuple(values) if isinstance(item, tuple) else type(item)(values)
    problem = f"cannot checkpoint {key}, a {type(item).__name__}"
    require(stays, f"{problem} that was not there when the run opened: make it before, and change it in place")
    if hasattr(item, "state_dict") or isinstance(item, np.random.Generator):
        state = item.state_dict() if hasattr(item, "state_dict") else item.bit_generator.state
        return snapshot(state, key, lambda _, part: part if isinstance(part, Tensor) else None)
    plain = hasattr(item, "__dict__") and type(item).__new__ in (object.__new__, SimpleNamespace.__new__)
    require(plain, f"{problem}: wrap it in an object with `state_dict` and `load_state_dict`")
    return snapshot(vars(item), f"{key}.__dict__", first)


def restore(item: Any, saved: Any, key: str = "checkpointed", device: torch.device | None = None) -> Any:
    """Undo `snapshot`, in place where the item allows it."""
    kind = saved.get("__new__") if isinstance(saved, dict) else None
    if kind == "deque":
        item, saved = item if isinstance(item, deque) else deque(maxlen=saved["maxlen"]), saved["values"]
    elif kind:
        return saved["values"].numpy() if kind == "array" else saved["values"].to("cpu" if kind == "cpu" else device)
    if not isinstance(saved, dict | list | tuple | set) and not (torch.is_tensor(saved) and torch.is_tensor(item)):
        return saved
    misfit = f"the saved {key} does not fit"
    if hasattr(item, "load_state_dict"):
        with refusing(misfit) if isinstance(item, nn.Module) else ExitStack():
            item.load_state_dict(restore(None, saved, key))
    elif isinstance(item, np.random.Generator):
        item.bit_generator.state = restore(None, saved, key)
    elif isinstance(saved, Tensor):
        require(item.shape == saved.shape, f"{misfit}: its shape is {tuple(saved.shape)}")
        item.detach().copy_(saved)
    elif isinstance(item, np.ndarray) and isinstance(saved, list):
        for block in blocks_of(item):  # Each block is freed as it is copied, so a replay is never held twice.
            require(saved and (saved[0] is None or saved[0].numel() == block.size), f"{misfit}: it has another size")
            if (values := saved.pop(0)) is not None or block.any():
                block[...] = 0 if values is None else values.numpy().reshape(block.shape)
    elif isinstance(saved, dict):
        item = item if isinstance(item, dict) or hasattr(item, "__dict__") else {}
        parts = item if isinstance(item, dict) else vars(item)
        values = {name: restore(parts.get(name), each, f"{key}[{name!r}]", device) for name, each in saved.items()}
        if parts is item:  # A dict may have lost keys, and has an order.
            values |= {name: value for name, value in item.items() if isinstance(value, Args)}
            item.clear()
        parts.update(values)
    else:
        old = dict(enumerate(item)) if isinstance(item, list | tuple | deque) else {}
        values = [restore(old.get(index), each, f"{key}[{index}]", device) for index, each in enumerate(saved)]
        if isinstance(saved, tuple) or not isinstance(item, list | deque | set):
            return getattr(item, "_make", type(saved))(values)
        item.clear()
        (item.update if isinstance(item, set) else item.extend)(values)
    return item


def _outline(state: dict[str, Any]) -> dict[str, Any]:
    """Every key of a snapshot, with its value if that is a single number."""
    outline = {}
    for path, leaf in pytree.tree_leaves_with_path(state):
        single = isinstance(leaf, int | float) or (isinstance(leaf, Tensor) and leaf.ndim == 0)
        outline[pytree.keystr(path)] = copy.deepcopy(leaf) if single and leaf == leaf else None
    return outline


def blocks_of(array: np.ndarray) -> list[np.ndarray]:
    return np.array_split(array.reshape(-1), 1 + array.nbytes // 2**28) if array.flags.c_contiguous else [array]


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _generators(args: Args) -> dict[str, Any]:
    device, (kind, words, *rest) = pick_device(args), np.random.get_state()
    module = torch.get_device_module(device)
    states = {"torch_rng": torch.get_rng_state(), "python_rng": random.getstate(), "cuda_rng": []}
    states |= {f"{device.type}_rng": [module.get_rng_state(device)]} if hasattr(module, "get_rng_state") else {}
    return states | {"numpy_rng": (kind, np.asarray(words).tolist(), *rest)}


def _set_generators(args: Args, states: dict[str, Any]) -> None:
    device = pick_device(args)
    torch.set_rng_state(states["torch_rng"])
    random.setstate(states.get("python_rng") or random.getstate())
    np.random.set_state(states.get("numpy_rng") or np.random.get_state())
    if saved := states.get(f"{device.type}_rng"):  # The first release saved one for every GPU.
        torch.get_device_module(device).set_rng_state(saved[(device.index or 0) % len(saved)], device)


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
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def _read_json(path: Path) -> dict[str, Any]:
    with refusing(f"cannot read {path} as a JSON object"):
        return {**json.loads(path.read_bytes())}


# ---- Set-up and command line ----


class BadInput(ValueError):
    """A setting, file or environment that this script cannot use."""


def require(condition: Any, message: str) -> None:
    if not condition:
        raise BadInput(message)


@contextmanager
def refusing(context: str) -> Iterator[None]:
    """Take a library's exception for bad input. One from the user's own modules keeps its traceback."""
    try:
        yield
    except Exception as error:
        files = set(re.findall(r'File "(.+)", line', traceback.format_exc())) - {__file__}
        called = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is globals()][2:]
        inline = any(type(frame.f_locals.get("self", Scored)) not in (Scored, type) for frame in called)  # an env here
        if isinstance(error, BadInput) or any(map(_is_own, files)) or inline:
            raise
        raise BadInput(f"{context} ({type(error).__name__}: {' '.join(str(error).split())[:300]})") from error


def finite(values: T, name: str) -> T:
    if not np.isfinite(cast(Any, values)).all():
        raise FloatingPointError(f"{name} is NaN or infinite")
    return values


def say(message: str) -> None:
    with suppress(OSError):  # The terminal may be gone.
        tqdm.write(message, file=sys.stderr)


_say_once = cache(say)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _threads(args: Args) -> int:
    return args.threads or min(usable_cores(), 8)


def pick_device(args: Args) -> torch.device:
    large = max(getattr(args, "conv_filters", ()), default=0) >= 64  # On a Mac, small networks are quicker on the CPU.
    best = "cuda" if torch.cuda.is_available() else "mps" if large and torch.backends.mps.is_available() else "cpu"
    return torch.device(best if args.device == "auto" else args.device)


def _settled(args: Args) -> Args:
    """With `--precision auto` decided. GPUs before compute capability 8 only emulate bfloat16."""
    if getattr(args, "precision", None) != "auto":
        return args
    native = pick_device(args).type == "cuda" and torch.cuda.get_device_capability(pick_device(args))[0] >= 8
    return validated(vars(args) | {"precision": "bf16" if native else "fp32"})


@contextmanager
def _tuned(args: Args, agent: nn.Module) -> Iterator[None]:
    """Torch's threads and arithmetic as the run wants them, and afterwards as the caller had them."""
    with ExitStack() as stack:
        matmul: Any = cast(Any, torch.backends.mkldnn).matmul
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(_threads(args))
        tune_cpu(wide=any(isinstance(layer, nn.Linear) and layer.weight.numel() > 2**15 for layer in agent.modules()))
        if pick_device(args).type == "cuda":
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
            if not torch.are_deterministic_algorithms_enabled():
                stack.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def compiled(args: Args, function: Callable[..., T]) -> Callable[..., T]:
    """With --compile, `function` as one graph. If that fails, it says why and runs as written."""
    if not args.compile:
        return function
    # One C++ file without probes or precompiled headers halves the wait, and one thread keeps sums in a fixed order.
    options = {"cpp_wrapper": True, "cpp_cache_precompile_headers": False, "cpp.vec_isa_ok": True, "cpp.threads": 1}
    options["fallback_random"] = True  # the compiler's own generator is slow on narrow tensors
    options = options if pick_device(args).type == "cpu" else {"triton.cudagraphs": args.cuda_graphs}
    failures, changes = list[Any](), list[str]()  # why a graph did not fit a call; the Python values among those

    def backend(graph: Any, inputs: Any) -> Any:
        changes.extend([each.reason for each in failures if "tensor '" not in each.reason][:1])
        if len(changes) == 1 and failures:
            value = re.sub(r"^\S+ |\s+#.*", "", changes[0].splitlines()[0])
            say(f"warning: `{value}` no longer holds. Make that value a tensor, or its next change ends compiling")
        failures.clear()
        require(len(changes) < 2, "a Python value keeps changing")
        _say_once("compiling: the first time, this can take a minute")
        with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):  # so that it fails here, if at all
            return torch._inductor.compile(graph, inputs, options)

    strict: Any = {"nopython": True, "dynamic": False, "isolate_recompiles": True, "guard_fail_fn": failures.append}
    current = torch._dynamo.config.patch(trace_autograd_ops=True)(torch._dynamo.optimize(backend, **strict)(function))

    def call(*inputs: Any) -> T:
        nonlocal current
        try:
            if args.cuda_graphs:  # A graph's next replay writes over its outputs.
                torch.compiler.cudagraph_mark_step_begin()
                return cast(T, pytree.tree_map_only(Tensor, torch.clone, current(*inputs)))
            return cast(T, current(*inputs))
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            if STOP:  # The signal reached the compiler too. The last checkpoint stands.
                raise Paused from None
            hint = "torch cannot compile from a path with a space; install it elsewhere. " * (" " in torch.__file__)
            if len(changes) < 2:
                say(f"running uncompiled: {hint}{type(error).__name__}: {' '.join(str(error).split())[:200]}")
            current = function
            return function(*inputs)

    return call


def prepare(args: Args) -> tuple[Args, Agent]:
    """Check the settings, the device and the environment, seed the generators, and build the agent."""
    args = validated(vars(args) | {"exp_name": args.exp_name or SCRIPT})
    require(max(args.seed, args.eval_seed) < 10**9, "--seed and --eval-seed must be below 1e9")
    advice = "`make install TORCH=cuda` takes a build for GPUs, and TORCH=cu126 one for those before the T4"
    with refusing(f"cannot use --device {args.device} with torch {torch.__version__}: {advice}"):
        torch.ones(1, device=pick_device(args)).add(1).cpu()
    graphs = args.compile and pick_device(args).type == "cuda"
    require(graphs or not args.cuda_graphs, "--cuda-graphs needs --compile and --device cuda")
    if not args.eval_every and (args.stop_at_return, getattr(args, "stop_at_success", None)) != (None, None):
        say("warning: --stop-at-* looks at periodic evaluations, and --eval-every is 0")
    if args.track:
        with refusing("--track needs `pip install wandb`"):
            importlib.import_module("wandb")
    moved, own = args.init_from and not Path(args.init_from).exists(), Path(__file__).name == "script.py"
    if not args.resume and (moved or own):  # Neither can work out the hash, so find the run by its settings.
        twins = [twin for twin in _twins(args) if not own or twin.samefile(Path(__file__).parent)]
        twins = [twin for twin in twins if own or _stored_origin(twin)["source"] == _origin(args)["source"]]
        twins = [twin for twin in twins if _state_file(twin) or (twin / "result.json").exists()]
        args = replace(args, resume=str(twins[0])) if len(twins) == 1 else args

    spaces = _try_env(args)
    with _tuned(args, nn.Module()):
        _seed(args.seed)
        agent = Agent(args := _settled(args), **spaces)
    cast(Any, agent).spaces = spaces
    start = None if moved and args.resume else args.init_from
    for path in filter(None, [start, args.resume and _state_file(Path(args.resume))]):
        saved = read_model(path)
        fits = saved["spaces"].items() <= spaces.items()
        require(fits, f"{path} is for {saved['spaces']}, but {args.env_id} has {spaces}")
        with refusing(f"{path} does not fit these settings"):  # The run itself restores a state: only try that here.
            (agent if path is start else copy.deepcopy(agent)).load_state_dict(saved["weights"])
    return args, agent.to(pick_device(args))


def _try_env(args: Args) -> dict[str, Any]:
    """Make, reset and step the environment once, so that one that cannot work is refused before any folder is made."""
    _seed(args.seed)
    with closing(_scored(made := make_env(args))) as env:
        spaces, inner = describe_env(env), cast(Any, env)
        if env is not made:
            say("warning: `make_env` does not start from `base_env`, so scores include its wrappers' rewards")
        advice = "evaluation would not share its statistics; the flat scripts have --normalize-observations"
        require(not env.has_wrapper_attr("obs_rms"), f"NormalizeObservation cannot be used: {advice}")
        while not isinstance(inner, Scored):
            inner = inner.env
        advice = "`reset(seed=None, options=None)` must give (observation, info), and `step(action)` (observation, "
        with refusing(f"{args.env_id}: {advice}reward, terminated, truncated, info), the reward being one number"):
            inner.action_space.seed(0)
            (first, info), space = inner.reset(seed=0), inner.observation_space
            second, _, _, _, next_info = inner.step(inner.action_space.sample())
            dict(info, **next_info)
        for observation in (first, second):
            with refusing(mismatch := f"{args.env_id}: observations must fit its observation_space, {space}"):
                fits = np.size(cast(Any, gym.spaces.flatten(space, observation))) == gym.spaces.flatdim(space)
                require(fits and (space.shape is None or space.shape == np.shape(observation)), mismatch)
        frames = np.asarray(env.reset(seed=0)[0]) if hasattr(args, "screen_size") else np.uint8()
        require(
            frames.dtype == np.uint8, f"`make_env` must give uint8 frames, not {frames.dtype}: scale in the Encoder"
        )
    if args.capture_video:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        with suppress(ImportError):  # torch's CUDA builds load it later, and after Mesa's LLVM that is a segfault
            importlib.import_module("triton")
        advice = "it needs moviepy, and for MuJoCo a GL library: apt install libegl1 libgl1 libgl1-mesa-dri"
        with refusing(f"cannot film: {advice}"), closing(make_env(args, film=True)) as env:
            importlib.import_module("moviepy")
            env.reset(seed=0)
            _frame(env)
    return spaces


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
    commands = {"config", "evaluate", "resume", "dry_run"}
    return pydantic.TypeAdapter(Args).dump_python(args, mode="json", exclude=commands)


def _stored(values: dict[str, Any], trained: bool = False) -> Args:
    """Settings from a file. What they lack comes from their preset, or is as it was before that setting existed."""
    values = {name.replace("-", "_"): value for name, value in values.items()}
    if values.keys() >= {"exp_name", "log_dir", "log_every", "eval_seed"}:  # written by a run, not by hand
        values = {each.name: each.metadata["before"] for each in fields(Args) if "before" in each.metadata} | values
    if trained and values.get("precision") == "auto":  # The first release did not store what that meant.
        values["precision"] = "fp32"
    return validated(vars(PRESETS.get(str(values.get("preset")), PRESETS["reference"])) | values)


def parse_args(argv: Sequence[str] | None = None) -> Args:
    """Defaults come from one of --preset, --config, --evaluate and --resume, and the other flags override them."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    sources = parser.add_mutually_exclusive_group()
    for flag in ("--preset", "--config", "--evaluate", "--resume"):
        sources.add_argument(flag, choices=PRESETS if flag == "--preset" else None)
    source, _ = parser.parse_known_args(argv)
    defaults = PRESETS[source.preset or "reference"]
    if source.evaluate is not None:
        values = vars(_stored(read_model(source.evaluate)["settings"], trained=True))
        defaults = validated({name: value for name, value in values.items() if name not in LOCAL} | {"threads": 1})
    if source.config is not None:
        defaults = _stored(_read_json(Path(source.config)))
        if Path(source.config).resolve().with_name("script.py") == Path(__file__).resolve():  # a run's own script
            defaults = replace(defaults, log_dir=str(Path(__file__).resolve().parent.parent))
    if source.resume is not None:
        defaults = _stored(_read_json(Path(source.resume, "config.json")), trained=True)
        defaults = replace(defaults, log_dir=str(Path(source.resume).resolve().parent), max_minutes=None)

    def reader(info: tyro.constructors.PrimitiveTypeInfo) -> tyro.constructors.PrimitiveConstructorSpec | None:
        spec = tyro.constructors.PrimitiveConstructorSpec
        if info.type is int:  # as a float, so that 1e6 is taken
            return spec(1, "INT", lambda words: float(words[0]), lambda x: isinstance(x, int), lambda x: [str(x)])
        if info.type == dict[str, Any]:
            return spec(1, "JSON", lambda words: json.loads(words[0]), lambda _: True, lambda x: [json.dumps(x)])
        return None

    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(reader)
    args = validated(vars(tyro.cli(Args, args=argv, default=defaults, registry=registry)))
    if ":" in args.env_id and args.env_id == defaults.env_id:
        say(f"The stored settings import the module {args.env_id.partition(':')[0]}, which runs its code.")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse_args(argv)
        sys.path += [os.getcwd(), args.resume or os.getcwd()] if ":" in args.env_id else []  # to find its module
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
    except (OSError, RuntimeError):  # torch hides the cause under an error of its own
        if not (
            full := re.search("No space left on device|Disk quota exceeded|File too large", traceback.format_exc())
        ):
            raise
        code, message = 1, f"error: the disk of --log-dir is full ({full[0]}); the last checkpoint is untouched"
    say(message)
    return code


if __name__ == "__main__":
    sys.exit(main())
