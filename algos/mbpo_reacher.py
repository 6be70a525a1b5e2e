# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "filelock", "gymnasium[mujoco]>=1.4", "moviepy>=2.2", "numpy>=2.1", "psutil", "pydantic>=2.11",
#     "tensorboard", "torch>=2.13", "tqdm", "tyro>=1.0",
# ]
# ///
"""MBPO on Reacher, or on any environment with flat observations and bounded Box actions.

Janner et al. 2019, "When to Trust Your Model: Model-Based Policy Optimization", arXiv 1906.08253, over SAC (Haarnoja et
al. 2018, arXiv 1812.05905). An ensemble learns the dynamics from real steps. Short rollouts in it, branched from real
states, give SAC far more to learn from, and end before the model's errors add up. `--model-ratio 0 0` is plain SAC.
The reference settings are those of GeneHit/drl_practice.

Departures: termination is learned, not given; the reference uses a smaller ensemble, fewer rollouts and updates, and
less model data than the paper; a real step is held out for good, so that refits never train on what judges them.

    python algos/mbpo_reacher.py --preset fast
    python algos/mbpo_reacher.py --evaluate runs/<run>/model.pt --capture-video 10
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

ALGORITHM = "mbpo_reacher"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclass
class Args:
    """Train MBPO, or score a saved model."""

    env_id: str = "Reacher-v5"  # any id with flat Box observations and bounded Box actions
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON, passed to the environment
    seed: NonNegativeInt = 1  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 60_000  # real steps: actions in all environments
    num_envs: PositiveInt = 6  # environments stepped together
    async_envs: bool = False  # give each a process, which pays only if it is slow
    learning_starts: NonNegativeInt = 5_000  # random steps before the first update
    buffer_size: PositiveInt = 12_000  # real transitions kept

    hidden_sizes: tuple[PositiveInt, ...] = (64, 64)  # of the actor, and of each critic
    activation: Literal["ReLU", "SiLU"] = "ReLU"  # of actor and critics
    layer_norm: bool = False  # in the critics
    normalize_observations: bool = False  # for actor and critics, by their running mean and variance
    log_std_range: tuple[float, float] = (-7.0, 2.0)  # of the policy
    gamma: Fraction = 0.995  # discount
    tau: Fraction = 0.005  # share of the critics mixed into their targets at each update
    alpha: NonNegativeFloat = 0.2  # the temperature: weight of the policy's entropy
    autotune: bool = True  # tune it toward the target entropy
    target_entropy: float | None = None  # None: minus the action size
    learning_rate: NonNegativeFloat = 3e-4  # Adam's rate for the actor
    q_lr: NonNegativeFloat = 3e-4  # for the critics
    alpha_lr: NonNegativeFloat = 3e-4  # for the temperature
    anneal_fraction: Fraction = 0.0  # the last part of the run, over which actor's and critics' rates fall to 0
    max_grad_norm: PositiveFloat | None = 0.5  # clip actor's and critics' gradients to this norm
    batch_size: PositiveInt = 256  # transitions in an update
    train_frequency: PositiveInt = 6  # steps between rounds of updates
    gradient_steps: PositiveInt = 1  # updates in a round

    ensemble_size: PositiveInt = 3  # members of the model
    num_elites: PositiveInt | None = None  # roll out with only the best so many; None: all
    model_hidden_sizes: tuple[PositiveInt, ...] = (256, 256)  # of each member
    model_log_std_range: tuple[float, float] = (-5.0, 2.0)  # of its Gaussian
    normalize_targets: bool = False  # predict state change and reward in units of their deviations
    nll_beta: Fraction = 0.0  # weigh each output's loss by its variance to this power (arXiv 2203.09168)
    model_eps: PositiveFloat = 1e-6  # a deviation below this marks a constant
    model_loss_weights: tuple[float, float, float] = (1.0, 1.0, 1.0)  # state change, reward, termination
    termination_threshold: Fraction = 0.5  # a rollout ends above this predicted chance
    model_frequency: PositiveInt = 1_500  # steps between fits
    model_epochs: PositiveInt = 20  # most passes in a fit
    model_patience: PositiveInt = 6  # passes in which no member improves that end it
    model_batch_size: PositiveInt = 256  # transitions in a model update, for each member
    model_lr: NonNegativeFloat = 1e-3  # Adam's rate for the model
    model_weight_decay: NonNegativeFloat = 1e-6  # its weight decay
    holdout: Annotated[float, pydantic.Field(gt=0, le=0.5)] = 0.1  # share of real steps that only judge the model

    rollout_frequency: PositiveInt = 6  # steps between rounds of rollouts
    num_rollouts: PositiveInt = 10  # rollouts in a round
    rollout_length: tuple[PositiveInt, PositiveInt] = (1, 4)  # at the schedule's start and end
    model_ratio: tuple[Fraction, Fraction] = (0.15, 0.3)  # the model's share of a batch, likewise
    schedule_start: NonNegativeInt = 0  # the step where both schedules start
    schedule_steps: PositiveInt = 48_000  # steps from there to their end
    model_buffer_size: PositiveInt = 24_000  # model transitions kept

    eval_every: NonNegativeInt = 6_000  # steps between evaluations; 0: only the final one
    eval_episodes: PositiveInt = 50  # episodes in an evaluation
    eval_seed: NonNegativeInt = 42  # episode i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 10_000  # an evaluation episode is cut here
    stop_at_return: float | None = None  # finish once a periodic evaluation reaches this

    preset: Literal["reference", "fast"] = "reference"  # where the defaults come from (in Python, use PRESETS)
    config: str | None = None  # take the defaults from this JSON file
    evaluate: str | None = None  # score this saved model, with its settings as the defaults
    init_from: str | None = None  # start from this saved model's weights
    dry_run: bool = False  # check everything, print what the run needs as JSON, and stop
    exp_name: str = ""  # the run's label; empty: this file's name
    log_dir: str = "runs"  # parent of the run folder
    log_every: PositiveInt = 500  # steps between logged losses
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
}


# ==== MBPO: networks ====


class BatchedLinear(nn.Module):
    """One linear layer for each member, all in one product: [M, B, inputs] to [M, B, outputs]."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(members, inputs, outputs).uniform_(-1, 1) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.empty(members, 1, outputs).uniform_(-1, 1) / math.sqrt(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.bmm(inputs.expand(len(self.weight), -1, -1), self.weight) + self.bias


def mlp(sizes: Sequence[int], linear: Callable[..., nn.Module], activation: type, norm: bool = False) -> nn.Sequential:
    layers = nn.Sequential(linear(sizes[0], sizes[1]))
    for inputs, outputs in itertools.pairwise(sizes[1:]):
        layers.append(nn.LayerNorm(inputs, elementwise_affine=False) if norm else nn.Identity())
        layers.extend([activation(), linear(inputs, outputs)])
    return layers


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
    def __init__(self, args: Args, observation_size: int, low: list[float], high: list[float]) -> None:
        super().__init__()
        require((args.num_elites or 0) <= args.ensemble_size, "--num-elites exceeds --ensemble-size")
        require(all(a < b for a, b in (args.log_std_range, args.model_log_std_range)), "a log-std range must rise")
        self.args, self.observation_size, self.low, self.high = args, observation_size, low, high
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
        return to_bounds(self.greedy(to_tensor(observations, self)).cpu().numpy(), self.low, self.high)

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


def fit_model(args: Args, model: Ensemble, optimizer: torch.optim.Optimizer, real: Transitions) -> dict[str, Any]:
    """Train each member on a bootstrap sample, keep its best weights on the held-out steps, and pick the elites."""
    inputs = torch.cat([real.observation, real.action], dim=1)
    targets = torch.cat([real.next_observation - real.observation, real.reward[:, None]], dim=1)
    model.input_mean.copy_(inputs.mean(dim=0))
    model.input_std.copy_(inputs.std(dim=0)).masked_fill_(model.input_std < args.model_eps, 1)  # or noise would explode
    if args.normalize_targets:
        model.target_std.copy_(targets.std(dim=0) + args.model_eps)
    targets /= model.target_std
    rows = torch.arange(len(inputs), device=inputs.device)
    held_out = rows.double() * 0.6180339887 % 1 < args.holdout  # evenly spread, and the same rows at every fit
    rows = rows[~held_out]
    bootstrap = rows[torch.randint(len(rows), (args.ensemble_size, len(rows)))]

    best_errors = inputs.new_full((args.ensemble_size,), math.inf)
    best_weights, epochs, best_epoch = copy.deepcopy(model.layers.state_dict()), 0, 0
    while epochs < min(args.model_epochs, best_epoch + args.model_patience):
        for batch in bootstrap[:, torch.randperm(len(rows))].split(args.model_batch_size, dim=1):
            optimizer.zero_grad()
            model_loss(args, model, inputs[batch], targets[batch], real.terminated[batch]).backward()
            optimizer.step()
        with torch.no_grad():
            errors = (model(inputs[held_out])[0] - targets[held_out]).square().mean(dim=(1, 2))
        epochs, improved = epochs + 1, errors < best_errors
        best_errors, best_epoch = torch.minimum(errors, best_errors), epochs if improved.any() else best_epoch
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
        steps.append((observations, actions, drawn[:, -1], observations + drawn[:, :-1], terminated.float()))
        disagreements.append((means[model.elites] - means[model.elites].mean(dim=0)).square().mean(dim=(0, 2)).sqrt())
        observations = steps[-1][3][~terminated]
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
        alpha = args.alpha * agent.log_alpha_factor.exp()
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
    rng = np.random.default_rng(args.seed)
    envs = Envs(args, processes=args.async_envs)
    update = compiled(args, lambda rows: sac_update(args, agent, target, optimizers, unpack(agent, rows)))
    explore = compiled(args, lambda observations: agent.sample(observations)[0])

    def learn() -> None:
        if any(args.model_ratio):
            if not len(imagined) or run.due(args.model_frequency):
                everything = unpack(agent, to_tensor(real.rows[: len(real)], agent))
                run.losses |= fit_model(args, agent.model, model_optimizer, everything)
            if rounds := run.due(args.rollout_frequency) or int(not len(imagined)):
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
            observations, learning = to_tensor(envs.observations, agent), run.step >= max(args.learning_starts, 2)
            if args.normalize_observations:
                agent.moments.update(observations)
            if learning:
                with torch.no_grad():
                    actions = explore(observations).cpu().numpy()
            else:
                actions = rng.uniform(-1, 1, (args.num_envs, len(agent.low)))
            envs.send(to_bounds(actions, agent.low, agent.high))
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


# ==== Plumbing: the algorithm ends here ====
# Nothing below needs reading to follow it or to change it.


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
    """Add wrappers here."""
    return gym.make(args.env_id, **dict(args.env_kwargs, render_mode="rgb_array") if film else args.env_kwargs)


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
