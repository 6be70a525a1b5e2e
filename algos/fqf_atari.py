# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "filelock", "gymnasium>=1.4", "moviepy>=2.2", "numpy>=2.1", "psutil", "pydantic>=2.11",
#     "tensorboard", "torch>=2.13", "tqdm", "tyro>=1.0",
# ]
# ///
"""FQF on Atari: learn the quantiles of the return, and which quantiles are worth learning.

Yang et al. 2019, "Fully Parameterized Quantile Function for Distributional Reinforcement Learning", arXiv 1911.02140.
A proposal layer cuts [0, 1] into bins for each state, and IQN's network gives the quantile at each bin's midpoint. The
quantiles learn by quantile regression, and the bins move to bring that staircase closest to the quantile function.
The reference settings are those of toshikwa/fqf-iqn-qrdqn.pytorch.

Departures: one set of fractions serves all actions; the fraction gradient also holds where the learned quantile
function falls; evaluation plays 30 games, not 125,000 steps.
On CUDA the wide layers run in bfloat16, unless `--precision fp32`.

    python algos/fqf_atari.py --env-id PongNoFrameskip-v4 --preset fast
    python algos/fqf_atari.py --evaluate runs/<run>/model.pt --capture-video 1
"""

import argparse
import copy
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import ale_py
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

ALGORITHM = "fqf_atari"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]


@dataclass
class Args:
    """Train FQF on an Atari game, or score a saved model."""

    env_id: str = "PongNoFrameskip-v4"  # an Atari id, or any id that gives one grey uint8 frame
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # JSON, passed to the environment
    seed: NonNegativeInt = 1  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 50_000_000  # a step is one action in one environment
    num_envs: PositiveInt = 1  # environments stepped together
    frame_stack: PositiveInt = 4  # frames in an observation
    screen_size: PositiveInt = 84  # a frame's height and width
    clip_rewards: bool = True  # learn from rewards clamped to [-1, 1]; scores stay unclipped
    terminal_on_life_loss: bool = True  # a lost life ends the return; scores stay whole games

    conv_filters: tuple[PositiveInt, ...] = (32, 64, 64)  # channels of each convolution
    conv_kernels: tuple[PositiveInt, ...] = (8, 4, 3)  # their kernel sizes
    conv_strides: tuple[PositiveInt, ...] = (4, 2, 1)  # their strides
    feature_size: NonNegativeInt = 0  # project the features to this size, with layer norm; 0: do not
    hidden_size: PositiveInt = 512  # hidden units of the head
    normalize_steps: NonNegativeInt = 0  # standardise pixels by this many first steps; 0: divide by 255
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the wide layers; auto: bf16 on CUDA, else fp32
    dueling: bool = False  # separate value and advantage streams
    noisy: bool = False  # explore by noisy layers, not by epsilon
    noisy_sigma: PositiveFloat = 0.5  # their first noise scale

    num_quantiles: PositiveInt = 32  # bins that the proposal layer cuts [0, 1] into
    num_cosines: PositiveInt = 64  # cosines that embed a fraction
    kappa: PositiveFloat = 1.0  # threshold of the quantile Huber loss
    fraction_lr: NonNegativeFloat = 2.5e-9  # RMSprop's rate for the proposal layer
    fraction_alpha: Fraction = 0.95  # RMSprop's smoothing
    fraction_eps: PositiveFloat = 1e-5  # RMSprop's epsilon
    ent_coef: NonNegativeFloat = 0.0  # bonus for bins of even width

    gamma: Fraction = 0.99  # discount
    n_step: PositiveInt = 1  # rewards summed before bootstrapping
    double_q: bool = False  # the online network picks the next action
    learning_rate: NonNegativeFloat = 5e-5  # Adam's rate
    anneal_fraction: Fraction = 0.0  # the last part of the run, over which the rate falls to 0
    adam_eps: PositiveFloat | None = None  # Adam's epsilon; None: 0.01 / batch size
    max_grad_norm: PositiveFloat | None = None  # clip the gradient to this norm
    batch_size: PositiveInt = 32  # transitions in an update
    buffer_size: PositiveInt = 1_000_000  # frames in the replay
    learning_starts: NonNegativeInt = 50_000  # random steps before the first update
    train_frequency: PositiveInt = 4  # steps between updates
    target_network_frequency: PositiveInt = 10_000  # steps between copies to the target network
    prioritized: bool = False  # replay transitions with large errors more often
    priority_error: Literal["pairs", "means"] = "pairs"  # between quantiles and targets in pairs, or their means
    priority_alpha: NonNegativeFloat = 0.5  # a priority is the error to this power
    priority_beta: Fraction = 0.4  # first exponent of the importance weights; it rises to 1
    start_e: Fraction = 1.0  # first chance of a random action
    end_e: Fraction = 0.01  # last chance of a random action
    exploration_steps: PositiveInt = 250_000  # steps from the first to the last

    eval_every: NonNegativeInt = 250_000  # steps between evaluations; 0: only the final one
    eval_episodes: PositiveInt = 30  # games in an evaluation
    eval_seed: NonNegativeInt = 10_000  # game i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 27_000  # an evaluation game is cut here
    eval_epsilon: Fraction = 0.001  # chance of a random action in evaluation
    stop_at_return: float | None = None  # finish once a periodic evaluation reaches this

    preset: Literal["reference", "fast"] = "reference"  # where the defaults come from (in Python, use PRESETS)
    config: str | None = None  # take the defaults from this JSON file
    evaluate: str | None = None  # score this saved model, with its settings as the defaults
    init_from: str | None = None  # start from this saved model's weights
    dry_run: bool = False  # check everything, print what the run needs as JSON, and stop
    exp_name: str = ""  # the run's label; empty: this file's name
    log_dir: str = "runs"  # parent of the run folder
    log_every: PositiveInt = 10_000  # steps between logged losses
    device: str = "auto"  # cpu, cuda, cuda:1...; auto: CUDA if there is one
    threads: NonNegativeInt = 0  # torch's threads; 0: the cores that this process may use, up to 8
    compile: bool = False  # compile the loss
    max_minutes: PositiveFloat | None = None  # pause with a checkpoint after this long
    checkpoint_minutes: NonNegativeFloat = 30.0  # time between checkpoints; 0: save at every step
    capture_video: NonNegativeInt = 0  # film this many games of the final evaluation
    track: bool = False  # mirror the curves to Weights & Biases


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast",
        total_timesteps=1_200_000,
        num_envs=32,
        screen_size=42,
        conv_filters=(16, 32, 32),
        conv_kernels=(4, 4, 3),
        conv_strides=(2, 2, 2),
        feature_size=256,
        hidden_size=128,
        normalize_steps=4_000,
        dueling=True,
        num_quantiles=8,
        num_cosines=32,
        fraction_lr=1e-7,
        gamma=0.94,
        n_step=3,
        double_q=True,
        learning_rate=1.2e-3,
        anneal_fraction=0.3,
        batch_size=64,
        buffer_size=400_000,
        learning_starts=8_000,
        train_frequency=32,
        target_network_frequency=2_000,
        prioritized=True,
        priority_error="means",
        end_e=0.02,
        exploration_steps=60_000,
        eval_every=0,
        eval_episodes=20,
        threads=1,
        compile=True,
    ),
}


# ==== Encoder ====


class Encoder(nn.Module):
    """Stacked uint8 frames [B, stack, H, W] to features [B, size] (Mnih et al. 2015)."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        require(len(args.conv_filters) == len(args.conv_kernels) == len(args.conv_strides), "--conv-* differ in length")
        self.precision = args.precision
        self.pixels = RunningMoments(args.screen_size, args.screen_size) if args.normalize_steps else None
        self.layers = nn.Sequential()
        channels, side = args.frame_stack, args.screen_size
        for filters, kernel, stride in zip(args.conv_filters, args.conv_kernels, args.conv_strides, strict=True):
            require(side >= kernel, f"--screen-size {args.screen_size} is too small for these convolutions")
            convolution = nn.Conv2d(channels, filters, kernel, stride)
            nn.init.kaiming_uniform_(convolution.weight)
            nn.init.zeros_(cast(Tensor, convolution.bias))
            self.layers.extend([convolution, nn.ReLU(inplace=True)])
            channels, side = filters, (side - kernel) // stride + 1
        self.layers.append(nn.Flatten())
        self.size = args.feature_size or channels * side**2
        if args.feature_size:
            self.layers.extend([nn.Linear(channels * side**2, self.size), nn.LayerNorm(self.size), nn.ReLU()])
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: Tensor) -> Tensor:
        inputs = torch.stack(frames.unbind(dim=1), dim=3).permute(0, 3, 1, 2).float()  # a channels-last copy
        if self.pixels is None:
            inputs /= 255
        else:  # Without its background, a game is the few pixels that move.
            inputs.sub_(self.pixels.mean).div_(4 * self.pixels.variance.mean().sqrt().clamp(min=1))
        with autocast(self.precision, inputs):
            return self.layers(inputs).float()


def autocast(precision: str, inputs: Tensor) -> torch.autocast:
    enabled = precision == "bf16" or (precision == "auto" and inputs.is_cuda)
    return torch.autocast(inputs.device.type, torch.bfloat16, enabled=enabled)


# ==== Head: dueling and noisy layers ====


class Head(nn.Module):
    """Features [..., size] to a value for each action [..., A], or to several [..., *outputs, A]."""

    def __init__(self, args: Args, size: int, num_actions: int, *outputs: int) -> None:
        super().__init__()
        self.precision, self.dueling, self.shape = args.precision, args.dueling, (*outputs, -1)
        linear = partial(NoisyLinear, sigma=args.noisy_sigma) if args.noisy else nn.Linear
        self.hidden = linear(size, args.hidden_size * (1 + args.dueling))  # both streams in one product
        self.advantage = linear(args.hidden_size, math.prod(outputs) * num_actions)
        self.value = linear(args.hidden_size, math.prod(outputs)) if args.dueling else nn.Identity()

    def forward(self, features: Tensor) -> Tensor:
        with autocast(self.precision, features):
            hidden = self.hidden(features).relu().float()
        if not self.dueling:
            return self.advantage(hidden).unflatten(-1, self.shape)
        for_value, for_advantage = hidden.chunk(2, dim=-1)
        value = self.value(for_value).unflatten(-1, self.shape)
        advantage = self.advantage(for_advantage).unflatten(-1, self.shape)
        return value + advantage - advantage.mean(dim=-1, keepdim=True)  # Wang et al. 2015, eq. 9


class NoisyLinear(nn.Linear):
    """A layer with factorised Gaussian noise, and none in evaluation (Fortunato et al. 2017, eq. 9 to 11)."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full((outputs, inputs), sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full((outputs,), sigma / math.sqrt(inputs)))
        self.noise = nn.Buffer(torch.zeros(inputs + outputs), persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.training:
            return super().forward(inputs)
        noise_in, noise_out = self.noise.split([self.in_features, self.out_features])
        weight = self.weight + self.weight_sigma * noise_out.outer(noise_in)
        return F.linear(inputs, weight, self.bias + self.bias_sigma * noise_out)


def resample_noise(*heads: Head) -> None:
    for head in heads:
        for layer in head.children():
            if isinstance(layer, NoisyLinear):
                normal = torch.randn_like(layer.noise)
                layer.noise.copy_(normal.sign() * normal.abs().sqrt())


# ==== FQF: the agent and its loss ====


class Agent(nn.Module):
    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.args, self.num_actions = args, num_actions
        self.encoder = Encoder(args)
        self.embedding = nn.Linear(args.num_cosines, self.encoder.size)
        self.head = Head(args, self.encoder.size, num_actions)
        self.proposal = nn.Linear(self.encoder.size, args.num_quantiles)
        nn.init.xavier_uniform_(self.proposal.weight, gain=0.01)
        nn.init.zeros_(self.proposal.bias)

    def propose(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The bins' edges [B, N + 1] from 0 to 1, their midpoints [B, N], and the entropy of their widths [B]."""
        log_widths = self.proposal(features.detach()).log_softmax(dim=1)  # the fraction loss stops here
        widths = log_widths.exp()
        edges = F.pad(widths.cumsum(dim=1), (1, 0))
        midpoints = (edges[:, :-1] + edges[:, 1:]).detach() / 2  # and the quantile loss here
        return edges, midpoints, -(widths * log_widths).sum(dim=1)

    def quantiles(self, features: Tensor, fractions: Tensor) -> Tensor:
        """The return's quantiles [B, N, A] at the fractions [B, N] (Dabney et al. 2018, eq. 4)."""
        frequencies = math.pi * torch.arange(1, self.args.num_cosines + 1, device=features.device)
        embedded = self.embedding(torch.cos(fractions[:, :, None] * frequencies)).relu()
        return self.head(features[:, None] * embedded)

    def q_values(self, features: Tensor) -> Tensor:
        """Each action's mean return [B, A]: the area under the staircase."""
        edges, midpoints, _ = self.propose(features)
        return (edges.diff(dim=1)[:, :, None] * self.quantiles(features, midpoints)).sum(dim=1)

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self.q_values(self.encoder(to_tensor(observations, self))).argmax(dim=1).cpu().numpy()

    @torch.no_grad()
    def value(self, observations: np.ndarray) -> np.ndarray:
        return self.q_values(self.encoder(to_tensor(observations, self))).amax(dim=1).cpu().numpy()


def fraction_gradient(
    at_edges: Tensor,  # [B, N - 1], the quantiles at the inner edges
    at_midpoints: Tensor,  # [B, N]
) -> Tensor:  # [B, N - 1]
    """The 1-Wasserstein distance's derivative in each inner edge (Yang et al. 2019, proposition 1).

    Where the quantile function F rises, this is the paper's 2 F(edge) - F(midpoint before) - F(midpoint after).
    """
    return (at_edges - at_midpoints[:, :-1]).abs() - (at_edges - at_midpoints[:, 1:]).abs()


def compute_loss(args: Args, agent: Agent, target: Agent, batch: "Batch") -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The loss to minimise, each transition's error [B] for its priority, and values to log."""
    features = agent.encoder(batch.observation)
    edges, fractions, entropy = agent.propose(features)
    quantiles = of_action(agent.quantiles(features, fractions), batch.action)

    with torch.no_grad():
        next_features = target.encoder(batch.next_observation)
        if args.double_q:
            next_action = agent.q_values(agent.encoder(batch.next_observation)).argmax(dim=1)
        else:
            next_action = target.q_values(next_features).argmax(dim=1)
        next_quantiles = of_action(target.quantiles(next_features, fractions), next_action)
        targets = batch.reward[:, None] + batch.discount[:, None] * next_quantiles
        gradient = fraction_gradient(of_action(agent.quantiles(features, edges[:, 1:-1]), batch.action), quantiles)

    losses = quantile_huber_loss(quantiles, targets, fractions, args.kappa)
    logged = {"quantile_loss": losses.mean(), "q_values": quantiles.mean(), "fraction_entropy": entropy.mean()}
    losses = losses + (gradient * edges[:, 1:-1]).sum(dim=1) - args.ent_coef * entropy  # its derivative is `gradient`
    return (batch.weight * losses).mean(), absolute_error(quantiles, targets, args.priority_error), logged


# ==== Quantile regression ====


def quantile_huber_loss(
    quantiles: Tensor,  # [B, N]
    targets: Tensor,  # [B, M], samples of the target distribution
    fractions: Tensor,  # [B, N], the fraction that each quantile stands for
    kappa: float,
) -> Tensor:  # [B]
    """Too low a quantile costs its fraction, too high a one the rest (Dabney et al. 2018, eq. 3)."""
    errors = targets[:, None, :] - quantiles[:, :, None]  # [B, N, M]
    huber = F.huber_loss(errors, torch.zeros_like(errors), reduction="none", delta=kappa)
    weights = torch.where(errors < 0, 1 - fractions[:, :, None], fractions[:, :, None])
    return (weights * huber).mean(dim=2).sum(dim=1) / kappa


def absolute_error(quantiles: Tensor, targets: Tensor, between: str) -> Tensor:
    """The error [B] between quantiles [B, N] and targets [B, M]. That of pairs includes the return's own spread."""
    if between == "means":
        return (targets.mean(dim=1) - quantiles.detach().mean(dim=1)).abs()
    return (targets[:, None, :] - quantiles.detach()[:, :, None]).abs().mean(dim=(1, 2))


def of_action(quantiles: Tensor, action: Tensor) -> Tensor:
    """From all actions' quantiles [B, N, A], those [B, N] of one action [B]."""
    return quantiles.gather(2, action[:, None, None].expand(-1, quantiles.shape[1], 1)).squeeze(2)


# ==== FQF: training ====


def train(args: Args) -> dict[str, Any]:
    args, agent = prepare(args)
    target = copy.deepcopy(agent).requires_grad_(False)
    target.encoder.pixels = agent.encoder.pixels
    parameters = [parameter for name, parameter in agent.named_parameters() if not name.startswith("proposal.")]
    epsilon = args.adam_eps or 0.01 / args.batch_size
    optimizer = torch.optim.Adam(parameters, args.learning_rate, eps=epsilon, fused=True)
    fraction_optimizer = torch.optim.RMSprop(
        agent.proposal.parameters(), args.fraction_lr, args.fraction_alpha, args.fraction_eps
    )
    rng = np.random.default_rng(args.seed)
    replay = Replay(args)
    envs = make_envs(args)
    loss_function = compiled(args, compute_loss)

    def update(progress: float) -> dict[str, Tensor]:
        batch = replay.sample(args.batch_size, args.priority_beta + progress * (1 - args.priority_beta), rng, agent)
        resample_noise(agent.head, target.head)
        loss, errors, logged = loss_function(args, agent, target, batch)
        agent.zero_grad()
        loss.backward()
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(parameters, args.max_grad_norm)
        optimizer.param_groups[0]["lr"] = args.learning_rate * annealing(progress, args.anneal_fraction)
        optimizer.step()
        fraction_optimizer.step()
        replay.prioritize(batch, errors)
        return logged

    checkpointed = {
        "agent": agent,
        "target": target,
        "optimizer": optimizer,
        "fraction_optimizer": fraction_optimizer,
        "rng": rng,
        "replay": replay,
        "envs": envs,
    }
    with closing(envs), open_run(args, checkpointed) as run:
        while run.going():
            if agent.encoder.pixels is not None and run.step < args.normalize_steps:
                agent.encoder.pixels.update(to_tensor(envs.observations[:, -1], agent))
            envs.send(explore(args, agent, envs.observations, run.step, rng))
            if run.step >= args.learning_starts and replay.ready():  # learn while the emulators run
                for _ in range(run.due(args.train_frequency)):
                    run.losses = update(run.step / args.total_timesteps)
                if run.due(args.target_network_frequency):
                    target.load_state_dict(agent.state_dict())
            step = envs.receive()
            replay.add(step)
            run.record(step)
        return run.finish()


# ==== Exploration ====


def explore(args: Args, agent: Agent, observations: np.ndarray, step: int, rng: np.random.Generator) -> np.ndarray:
    """Random actions until learning starts; then epsilon-greedy ones, or a noisy network's."""
    random_actions = rng.integers(agent.num_actions, size=len(observations))
    if step < args.learning_starts:
        return random_actions
    resample_noise(agent.head)
    epsilon = 0 if args.noisy else np.interp(step, [0, args.exploration_steps], [args.start_e, args.end_e])
    at_random = rng.random(len(observations)) < epsilon
    return random_actions if at_random.all() else np.where(at_random, random_actions, agent.act(observations))


# ==== Annealing ====


def annealing(progress: float, fraction: float) -> float:
    """A factor of 1 that falls linearly to 0 over the last `fraction` of the run."""
    return min(1.0, (1 - progress) / fraction) if fraction else 1.0


# ==== Plumbing: the algorithm ends here ====
# Nothing below needs reading to follow it or to change it.


# ==== Frame replay ====


class Batch(NamedTuple):
    observation: Tensor  # [B, stack, H, W]
    action: Tensor  # [B]
    reward: Tensor  # [B], discounted and summed over the n-step window
    discount: Tensor  # [B], gamma ** steps in the window; 0 after a termination
    next_observation: Tensor  # [B, stack, H, W], at the window's end
    weight: Tensor  # [B], undoes prioritized sampling
    slot: Tensor  # [B], on the CPU


class Replay:
    """A ring of single frames for each environment. Stacks and n-step windows are built when sampled.

    A slot holds a frame and what followed it. The last frame before a time limit takes a slot of its own, with action
    -1. Slots are drawn by priority (Schaul et al. 2015), which is 0 where a stack or window is not whole.
    """

    BLOCK = 128  # a draw picks a block by its sum of priorities, then a slot in it

    def __init__(self, args: Args) -> None:
        self.args, self.length = args, args.buffer_size // args.num_envs
        require(self.length > args.frame_stack + args.n_step + 2, "--buffer-size is too small for a stack and a window")
        size = self.length * args.num_envs
        self.nbytes = reserve(size * (args.screen_size**2 + 20), "--buffer-size")
        self.frames = np.zeros((size, args.screen_size, args.screen_size), np.uint8)
        self.ages = np.zeros(size, np.int16)  # how many earlier frames belong to the stack
        self.actions = np.full(size, -1, np.int32)
        self.rewards = np.zeros(size, np.float32)
        self.terminals = np.zeros(size, bool)
        self.priorities = np.zeros((-(-size // self.BLOCK), self.BLOCK))
        self.block_sums = np.zeros(len(self.priorities))
        self.max_priority = 0.0  # given to new transitions; 1 until an error is known
        self.cursors = np.arange(args.num_envs) * self.length
        self.errors: list[tuple[Tensor, Tensor]] = []

    def add(self, step: "Step") -> None:
        while self.errors:  # Read only now, so that an update never waits for a GPU.
            slots, errors = self.errors.pop(0)
            priorities = (finite(errors.cpu().numpy(), "the loss") + 1e-6) ** self.args.priority_alpha
            self.set_priorities(slots.numpy(), priorities)
            self.max_priority = max(self.max_priority, float(priorities.max()))
        rewards, terminals = learning_signal(self.args, step)
        self.rewards[self.cursors], self.terminals[self.cursors] = rewards, terminals
        self.write(slice(None), step.observation, step.action)
        if step.truncated.any():
            self.write(step.truncated, step.next_observation, np.full_like(step.action, -1))
        self.ages[self.cursors[step.terminated | step.truncated]] = 0

    def write(self, envs: slice | np.ndarray, stacks: np.ndarray, actions: np.ndarray) -> None:
        slots, stack = self.cursors[envs], self.args.frame_stack
        self.frames[slots], self.actions[slots] = stacks[envs, -1], actions[envs]
        completed, broken, following = self.shift(slots, np.array([-self.args.n_step, stack, 1])).T
        self.set_priorities(completed, (self.actions[completed] >= 0) * (self.max_priority or 1.0))
        self.set_priorities(broken, 0.0)  # the next write takes a frame of its stack
        self.ages[following] = np.minimum(self.ages[slots] + 1, stack - 1)
        self.cursors[envs] = following

    def ready(self) -> bool:
        return bool(self.block_sums.any())

    def sample(self, size: int, beta: float, rng: np.random.Generator, module: nn.Module) -> Batch:
        bounds = self.block_sums.cumsum()
        blocks = bounds.searchsorted((1 - rng.random(size)) * bounds[-1])
        bounds = self.priorities[blocks].cumsum(axis=1)
        slots = blocks * self.BLOCK + (bounds < (1 - rng.random((size, 1))) * bounds[:, -1:]).sum(axis=1)
        weights = self.priorities.flat[slots] ** -beta

        window = self.shift(slots, np.arange(self.args.n_step + 1))  # [B, n + 1]
        inside = self.actions[window[:, :-1]] >= 0  # a window stops at a time limit,
        inside[:, 1:] &= ~self.terminals[window[:, :-2]]  # and after a termination
        inside = np.logical_and.accumulate(inside, axis=1)
        steps, rows = inside.sum(axis=1), np.arange(size)
        rewards = (inside * self.rewards[window[:, :-1]] * self.args.gamma ** np.arange(self.args.n_step)).sum(axis=1)
        discounts = self.args.gamma**steps * ~self.terminals[window[rows, steps - 1]]
        arrays = [self.stacks(slots), self.actions[slots].astype(np.int64), rewards, discounts]
        arrays += [self.stacks(window[rows, steps]), weights / weights.max()]
        return Batch._make([*(to_tensor(array, module) for array in arrays), torch.from_numpy(slots)])

    def prioritize(self, batch: Batch, errors: Tensor) -> None:
        if self.args.prioritized:
            self.errors.append((batch.slot, errors.detach()))

    def stacks(self, slots: np.ndarray) -> np.ndarray:
        offsets = np.arange(1 - self.args.frame_stack, 1)
        stacks = self.frames[self.shift(slots, offsets)]
        stacks[-offsets > self.ages[slots, None]] = 0  # as the emulator pads a game's first frames
        return stacks

    def shift(self, slots: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """The slots [B, K] that lie `offsets` [K] further round the same rings."""
        return (slots - slots % self.length)[:, None] + (slots[:, None] + offsets) % self.length

    def set_priorities(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        self.priorities.flat[slots] = priorities
        self.block_sums[slots // self.BLOCK] = self.priorities[slots // self.BLOCK].sum(axis=1)


# ==== Memory ====


def reserve(nbytes: int, flag: str) -> int:
    """Arrays take their memory only as they fill, so a replay that is too large would fail hours into a run."""
    memory = psutil.virtual_memory().total
    require(nbytes < memory, f"{flag} needs {nbytes / 1e9:.1f} GB of memory, and there are {memory / 1e9:.1f}")
    return nbytes


# ==== Atari ====


def learning_signal(args: Args, step: "Step") -> tuple[np.ndarray, np.ndarray]:
    """The rewards to learn from, and where the return ends."""
    before, after = ([info.get("lives", math.nan) for info in infos] for infos in (step.info, step.next_info))
    rewards = step.reward.clip(-1, 1) if args.clip_rewards else step.reward
    return rewards, step.terminated | (np.less(after, before) & args.terminal_on_life_loss)


def emulator_options(args: Args) -> dict[str, Any] | None:
    """Keywords for ale-py's vector environment, or None if the id is not one of its games."""
    given = args.env_id.removeprefix("ale_py:")
    name = re.sub(r"^(\w+)NoFrameskip-v4$", r"ALE/\1-v5", given)  # ale-py lacks the older id for some games
    spec = gym.registry.get(name)
    if spec is None or spec.entry_point != "ale_py.env:AtariEnv":
        return None
    sticky = spec.kwargs["repeat_action_probability"] if name == given else 0.0
    options = {"game": spec.kwargs["game"], "repeat_action_probability": sticky} | args.env_kwargs
    options |= {"stack_num": args.frame_stack, "img_height": args.screen_size, "img_width": args.screen_size}
    return options | {"reward_clipping": False, "episodic_life": False, "life_loss_info": False}


def make_env(args: Args, evaluation: bool = False, film: bool = False) -> gym.Env:
    env: gym.Env
    if options := emulator_options(args):
        env = Game(options, film)
    else:
        env = gym.make(args.env_id, **dict(args.env_kwargs, render_mode="rgb_array") if film else args.env_kwargs)
        frame, actions, size = env.observation_space, env.action_space, args.screen_size
        fits = frame.shape == (size, size) and frame.dtype == np.uint8
        require(fits, f"{args.env_id} must give one {size}x{size} uint8 frame (see --screen-size), not {frame}")
        fits = isinstance(actions, gym.spaces.Discrete) and actions.start == 0
        require(fits, f"{args.env_id} must take Discrete actions from 0, not {actions}")
        env = gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")
    if not evaluation:
        return env
    count = int(cast(gym.spaces.Discrete, env.action_space).n)
    return gym.wrappers.TransformAction(
        env, lambda action: int(torch.randint(count, ())) if torch.rand(()) < args.eval_epsilon else action, None
    )


def describe_env(env: gym.Env) -> dict[str, Any]:
    return {"num_actions": int(cast(gym.spaces.Discrete, env.action_space).n)}


def make_envs(args: Args) -> "Emulators | Envs":
    options = emulator_options(args)
    if options and args.preset == "reference" and pick_device(args).type == "cpu":
        say("On a CPU the reference settings take days to weeks; --preset fast learns Pong in minutes.")
    return Emulators(args, options) if options else Envs(args)


class Game(gym.Env):
    """One emulator, for evaluation. It cannot render, so for a film a twin plays along in colour."""

    def __init__(self, options: dict[str, Any], film: bool) -> None:
        colour = options | {"grayscale": False, "stack_num": 1, "img_height": 210, "img_width": 160}
        self.emulators = [ale_py.AtariVectorEnv(num_envs=1, **each) for each in [options, colour][: 1 + film]]
        self.observation_space = self.emulators[0].single_observation_space
        self.action_space = self.emulators[0].single_action_space
        self.metadata = {"render_fps": 15}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.outputs: list[Any] = [emulator.reset(seed=seed) for emulator in self.emulators]
        return self.outputs[0][0][0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"no action {action}")  # ale-py would hang
        self.outputs = [emulator.step(np.array([action], np.int64)) for emulator in self.emulators]
        observations, rewards, terminated, truncated, _ = self.outputs[0]
        return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        return self.outputs[-1][0][0, 0]


class Emulators:
    """ale-py's vector environment, which steps on threads of its own between `send` and `receive`.

    It cannot be saved, so each emulator keeps its last seed and its actions since. Seeding reloads the ROM, which is
    slow, so it waits for the first game end after RESEED_AFTER steps.
    """

    RESEED_AFTER = 10_000

    def __init__(self, args: Args, options: dict[str, Any]) -> None:
        self.args, threads = args, min(args.num_envs, usable_cores())
        self.ale: Any = ale_py.AtariVectorEnv(
            num_envs=args.num_envs, num_threads=threads, autoreset_mode="SameStep", **options
        )
        self.seeds = [training_seed(args, index) for index in range(args.num_envs)]
        self.histories: list[list[int]] = [[] for _ in self.seeds]
        self.observe(*self.ale.reset(seed=np.array(self.seeds)))

    def send(self, actions: np.ndarray) -> None:
        require(0 <= actions.min() <= actions.max() < self.ale.single_action_space.n, "no such action")  # it would hang
        self.actions = actions.astype(np.int64)
        self.ale.send(self.actions)

    def receive(self) -> "Step":
        observations, infos = self.observations, self.infos
        following, rewards, terminated, truncated, info = self.ale.recv()
        self.observe(following, info)
        ended = terminated | truncated
        if ended.any():  # Only the ended rows of final_obs are initialised.
            following = np.where(ended[:, None, None, None], info["final_obs"], following)
        for index, history in enumerate(self.histories):
            history.append(int(self.actions[index]))
            if ended[index] and len(history) >= self.RESEED_AFTER:
                history.clear()
                self.seeds[index] += self.args.num_envs
                self.reseed(index)
        return Step(observations, infos, self.actions, rewards, terminated, truncated, following, self.infos)

    def observe(self, observations: np.ndarray, info: dict[str, np.ndarray]) -> None:
        self.observations, self.infos = observations, [{"lives": lives} for lives in info["lives"].tolist()]

    def reseed(self, index: int) -> None:
        mask = np.arange(self.args.num_envs) == index
        self.observe(*self.ale.reset(seed=self.seeds[index], options={"reset_mask": mask}))

    def state_dict(self) -> dict[str, Any]:
        return {"seeds": self.seeds, "histories": self.histories, "observations": torch.from_numpy(self.observations)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seeds, self.histories = state["seeds"], state["histories"]
        for left in range(max(map(len, self.histories)), -1, -1):  # Stagger the replays so that they end together.
            for index, history in enumerate(self.histories):
                if len(history) == left:
                    self.reseed(index)
            if left:
                actions = [history[-left] if len(history) >= left else 0 for history in self.histories]
                observations, *_, info = self.ale.step(np.array(actions, np.int64))
                self.observe(observations, info)
        check_restored(self.observations, state["observations"])

    def close(self) -> None:
        self.ale.close()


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
