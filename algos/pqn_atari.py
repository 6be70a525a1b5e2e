# /// script
# requires-python = "==3.14.*"  # ale-py has no build for 3.15
# dependencies = [
#     "ale-py>=0.12.1", "filelock>=4.7", "gymnasium>=1.4", "moviepy>=2.2", "numpy>=2.6", "pillow", "psutil",
#     "pydantic>=2.14", "tensorboard", "torch>=2.14", "tqdm", "tyro>=1.0",
# ]
# ///
"""PQN on Atari: Q-learning with no replay and no target network, kept stable by layer normalisation.

Gallici et al. 2024, "Simplifying Deep Temporal Difference Learning", arXiv 2407.04811. Many games are played at once,
epsilon-greedily. The network then makes a few passes over those steps, regressing on their lambda returns, and the
steps are dropped. The reference settings are those of CleanRL.

Departures: the authors play 128 games for 32 steps, make 2 passes in minibatches of 128, and normalise each pixel's
channels alone. Unlike in CleanRL, a time limit is bootstrapped.
On a GPU that has bfloat16 the wide layers run in it, unless `--precision fp32`.

    python algos/pqn_atari.py --env-id PongNoFrameskip-v4 --preset fast
    python algos/pqn_atari.py --evaluate runs/<run>/model.pt --capture-video 1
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
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import psutil
import pydantic
import torch
import tyro
from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

ALGORITHM = "pqn_atari"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Size = Annotated[int, pydantic.Field(ge=1, le=16_384)]  # More is surely a slip, and would only fail late.
Rows = Annotated[int, pydantic.Field(ge=1, le=1_000_000)]
Seed = Annotated[int, pydantic.Field(ge=0, lt=10**9)]
EnvFactory = Callable[..., gym.Env]  # takes --env-kwargs
Callback = Callable[[int, dict[str, Any]], Any]  # gets each periodic evaluation's step and scores; true ends the run


@dataclass(kw_only=True)
class Args:
    """Train PQN on an Atari game, or score a saved model."""

    # The task
    env_id: str = "PongNoFrameskip-v4"  # an Atari id, or any id with uint8 pictures and Discrete actions
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # keywords for the environment, as JSON
    seed: Seed = 1  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 10_000_000  # a step is one action in one environment
    num_envs: Size = 8  # environments stepped together
    frame_stack: Size = 4  # frames stacked into one observation
    action_repeat: Size = 1  # steps of the environment that one action is held for; on Atari, a step is 4 frames
    screen_size: Annotated[int, pydantic.Field(ge=1, le=1024)] = 84  # height and width that frames are resized to
    clip_rewards: bool = True  # learn from rewards clamped to [-1, 1]; scores stay unclipped
    terminal_on_life_loss: bool = True  # a lost life ends the return; scores stay whole games
    # without sticky actions, press FIRE after a lost life, as CleanRL does: it serves the ball in Breakout
    fire_on_life_loss: bool = field(default=True, metadata={"before": False})

    # The network
    conv_filters: tuple[Size, ...] = (32, 64, 64)  # channels of each convolution
    conv_kernels: tuple[PositiveInt, ...] = (8, 4, 3)  # kernel size of each convolution
    conv_strides: tuple[PositiveInt, ...] = (4, 2, 1)  # stride of each convolution
    feature_size: Annotated[int, pydantic.Field(ge=0, le=16_384)] = 0  # a layer-normed projection's size; 0: none
    hidden_size: Size = 512  # hidden units of the layer after the convolutions
    # multiplies the last layer's first weights; at 1, the actions' values start about 1 apart, at random
    output_scale: NonNegativeFloat = 1.0
    normalize_steps: NonNegativeInt = 0  # standardise pixels by this many first steps; 0: divide by 255
    motion: bool = False  # with --normalize-steps, scale each pixel apart, and see the changes between frames
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the wide layers; auto: bf16 on a GPU that has it

    # Learning
    gamma: Fraction = 0.99  # discount factor of future rewards
    num_steps: Rows = 128  # steps of each environment in a rollout
    q_lambda: Fraction = 0.65  # lambda of the returns; 0: one-step Q-learning; 1: plain returns
    update_epochs: PositiveInt = 4  # passes over a rollout
    minibatch_size: PositiveInt = 256  # steps in an update
    learning_rate: NonNegativeFloat = 2.5e-4  # RAdam's learning rate
    anneal_fraction: Fraction = 1.0  # last part of the run, over which the learning rate falls to 0
    adam_eps: PositiveFloat = 1e-8  # RAdam's epsilon
    max_grad_norm: PositiveFloat | None = 10.0  # clip the gradient to this norm

    # Exploration
    start_e: Fraction = 1.0  # initial epsilon: the chance of a random action
    end_e: Fraction = 0.01  # final epsilon; with --init-from, the epsilon throughout
    exploration_steps: PositiveInt = 1_000_000  # steps over which epsilon falls from --start-e to --end-e

    # Evaluation
    eval_every: NonNegativeInt = 1_000_000  # steps between evaluations; 0: only the final one
    eval_episodes: Rows = 10  # games in an evaluation
    eval_seed: Seed = 10_000  # game i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 27_000  # an evaluation game is cut here
    eval_epsilon: Fraction = 0.001  # chance of a random action in evaluation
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
    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto: a GPU where it pays
    threads: Annotated[int, pydantic.Field(ge=0, le=1024)] = 0  # torch's threads; 0: one a core, up to 8
    compile: bool = True  # compile the loss, if there is a C++ compiler
    cuda_graphs: bool = False  # with --compile on CUDA, replay the compiled code as CUDA graphs (experimental)
    deterministic: bool = True  # on CUDA, repeat bit for bit; without it, the quickest kernels and TF32
    max_minutes: PositiveFloat | None = None  # pause with a checkpoint after this many minutes
    checkpoint_minutes: NonNegativeFloat = 30.0  # minutes between checkpoints; 0: save at every step
    keep_checkpoint: bool = True  # keep a finished run's state as final.pt, so that --resume can train it longer
    capture_video: NonNegativeInt = 0  # record a video of this many games of the final evaluation
    track: bool = False  # also send the curves to Weights & Biases
    wandb_project_name: str | None = None  # the project for --track; None: $WANDB_PROJECT, or "onefile-rl"
    wandb_entity: str | None = None  # the team or user for --track; None: your default


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast",
        total_timesteps=800_000,
        num_envs=16,
        screen_size=42,
        conv_filters=(16, 32, 32),
        conv_kernels=(4, 4, 3),
        conv_strides=(2, 2, 2),
        feature_size=256,
        hidden_size=128,
        normalize_steps=4_000,
        gamma=0.98,
        num_steps=32,
        q_lambda=0.8,
        update_epochs=2,
        minibatch_size=64,
        learning_rate=5e-4,
        anneal_fraction=0.5,
        end_e=0.02,
        exploration_steps=50_000,
        eval_every=0,
        eval_episodes=20,
        threads=1,
        output_scale=0.05,
    ),
}
# --init-from takes these from its model: they change what weights mean, though not their shapes.
ACTING = {"frame_stack", "screen_size", "action_repeat", "conv_strides", "normalize_steps", "motion"}
# --resume may change these, besides the length and the evaluation.
ADJUSTABLE = {"learning_rate", "anneal_fraction", "update_epochs", "minibatch_size", "start_e", "end_e"}
ADJUSTABLE |= {"exploration_steps"}


def idle_flags(args: Args) -> dict[str, bool]:
    """Whether each of these flags does nothing, given the others."""
    return dict.fromkeys(["start_e", "exploration_steps"], bool(args.init_from)) | {"motion": not args.normalize_steps}


# ==== Encoder ====


class Encoder(nn.Module):
    """Stacked uint8 frames [B, stack, H, W] to features [B, size] (Mnih et al. 2015)."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        require(len(args.conv_filters) == len(args.conv_kernels) == len(args.conv_strides), "--conv-* differ in length")
        self.precision, self.motion = args.precision, args.motion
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
        self.to(memory_format=torch.channels_last)

    def forward(self, frames: Tensor) -> Tensor:
        inputs = frames.to(torch.float32, copy=True)
        if self.pixels is None:
            inputs /= 255
        elif self.motion:  # A faint ball then counts as much as a bright wall. No deviation is below 8 grey levels.
            inputs.sub_(self.pixels.mean).div_(2 * (self.pixels.variance + 8**2).sqrt())
            inputs = torch.cat([inputs.diff(dim=1), inputs[:, -1:]], dim=1)
        else:  # Without its background, a game is the few pixels that move.
            inputs.sub_(self.pixels.mean).div_(4 * self.pixels.variance.mean().sqrt().clamp(min=1))
        with autocast(self.precision, inputs):  # Channels last is quickest for convolutions, but not for the above.
            return self.layers(inputs.contiguous(memory_format=torch.channels_last)).float()


def autocast(precision: str, inputs: Tensor) -> AbstractContextManager[Any]:
    """Even a disabled autocast would defeat the compiler's cache."""
    return torch.autocast(inputs.device.type, torch.bfloat16) if precision == "bf16" else nullcontext()


# ==== PQN: the agent and its loss ====


class FrameNorm(nn.LayerNorm):
    """Layer normalisation of a convolution's whole output [B, C, H, W], in the channels-last order that it has."""

    def forward(self, maps: Tensor) -> Tensor:
        return super().forward(maps.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Agent(nn.Module):
    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.args = args
        self.encoder = Encoder(args)
        layers, maps = nn.Sequential(), torch.zeros(1, args.frame_stack, args.screen_size, args.screen_size)
        for layer in self.encoder.layers:
            layers.append(layer)
            if isinstance(layer, nn.Conv2d):
                maps = layer(maps)
                layers.append(FrameNorm(maps.permute(0, 2, 3, 1).shape[1:]))
        self.encoder.layers = layers
        self.hidden = nn.Linear(self.encoder.size, args.hidden_size)
        self.norm = nn.LayerNorm(args.hidden_size)
        self.last = nn.Linear(args.hidden_size, num_actions)
        initialize(self, gain=math.sqrt(2))
        self.last.weight.detach().mul_(args.output_scale)

    def forward(self, frames: Tensor) -> Tensor:
        """Each action's value [B, A]."""
        features = self.encoder(frames)
        with autocast(self.args.precision, features):
            hidden = self.hidden(features).float()
        return self.last(self.norm(hidden).relu())

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        return self(to_tensor(observations, self)).argmax(dim=1).cpu().numpy()

    @torch.no_grad()
    def value(self, observations: np.ndarray) -> np.ndarray:
        return self(to_tensor(observations, self)).amax(dim=1).cpu().numpy()


class Batch(NamedTuple):
    observation: Tensor  # [B, stack, H, W]
    action: Tensor  # [B]
    target: Tensor  # [B], the lambda return, by the network that acted


def compute_loss(args: Args, agent: Agent, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise, and values to log."""
    q = agent(batch.observation).gather(1, batch.action[:, None]).squeeze(1)
    loss = F.mse_loss(q, batch.target)
    return loss, {"td_loss": loss, "q_values": q.mean()}


def lambda_returns(
    rewards: Tensor,  # [T, E]
    next_values: Tensor,  # [T, E], the highest Q of the true next observation
    terminated: Tensor,  # [T, E], nothing follows: no bootstrap
    truncated: Tensor,  # [T, E], cut short: bootstrap, but carry nothing back from the next row
    args: Args,
) -> Tensor:  # [T, E]
    """Peng's Q(lambda): bootstrap from a mixture of the next value and the next step's own return."""
    discounts = args.gamma * ~terminated
    returns, next_values = (rewards + discounts * next_values).cpu(), next_values.cpu()  # A GPU is slow at such a loop.
    decays = (discounts * args.q_lambda * ~truncated).cpu()
    for time_step in reversed(range(len(rewards) - 1)):
        returns[time_step] += decays[time_step] * (returns[time_step + 1] - next_values[time_step])
    return returns.to(rewards.device)


def epsilon_greedy(args: Args, q_values: Tensor, step: int) -> Tensor:
    """Actions [B] for the values [B, A]."""
    epsilon = args.end_e if args.init_from else np.interp(step, [0, args.exploration_steps], [args.start_e, args.end_e])
    greedy = q_values.argmax(dim=1)
    at_random = torch.rand_like(q_values[:, 0]) < epsilon
    return torch.where(at_random, torch.randint_like(greedy, q_values.shape[1]), greedy)


# ==== Orthogonal weights ====


def initialize(module: nn.Module, gain: float) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.weight.detach().copy_(nn.init.orthogonal_(torch.empty(layer.weight.shape), gain))
            nn.init.zeros_(cast(Tensor, layer.bias))


# ==== PQN: training ====


@torch.no_grad()
def collect(args: Args, agent: Agent, envs: Emulators | Envs, run: Run) -> Batch:
    # One block for all: a list of frames fragments the heap, and takes seven times the memory.
    frames = to_tensor(envs.observations, agent).new_empty((args.num_steps, *envs.observations.shape))
    chosen, outcomes = [], []
    for row in range(args.num_steps):
        if agent.encoder.pixels is not None and run.step < args.normalize_steps and not args.init_from:
            agent.encoder.pixels.update(to_tensor(envs.observations[:, -1], agent))
        frames[row] = to_tensor(envs.observations, agent)
        q_values = agent(frames[row])
        action = epsilon_greedy(args, q_values, run.step)
        envs.send(action.cpu().numpy())
        chosen.append((action, q_values.amax(dim=1)))
        step = envs.receive()
        run.record(step)
        reward, terminal = learning_signal(args, step)
        cut = step.truncated | (row == args.num_steps - 1)  # The return goes on, but not here.
        cut_value = np.zeros(args.num_envs)
        if cut.any():
            cut_value[cut] = agent.value(step.next_observation[cut])
        outcomes.append((reward.astype(float), terminal, cut, cut_value))

    rewards, terminals, cuts, cut_values = (to_tensor(np.stack(each), agent) for each in zip(*outcomes, strict=True))
    actions, values = (torch.stack(each) for each in zip(*chosen, strict=True))
    targets = lambda_returns(rewards, torch.where(cuts, cut_values, values.roll(-1, dims=0)), terminals, cuts, args)
    return Batch(*(column.flatten(0, 1) for column in (frames, actions, targets)))


def train(args: Args, env_factory: EnvFactory | None = None, callback: Callback | None = None) -> dict[str, Any]:
    args, agent = prepare(settled(args), env_factory)
    require(args.num_envs * args.num_steps <= 10**6, "--num-envs times --num-steps may be at most 1,000,000")
    optimizer = torch.optim.RAdam(agent.parameters(), args.learning_rate, eps=args.adam_eps, foreach=True)
    envs = make_envs(args)
    loss_function = compiled(args, compute_loss)

    def update(batch: Batch) -> dict[str, Any]:
        loss, logged = loss_function(args, agent, batch)
        agent.zero_grad()
        loss.backward()
        if args.max_grad_norm:
            nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
        optimizer.step()
        return logged

    checkpointed = {"agent": agent, "optimizer": optimizer, "envs": envs}
    with closing(envs), open_run(args, checkpointed, callback) as run:
        tune_cpu(agent)
        while run.going():
            rate = args.learning_rate * annealing(run.step / args.total_timesteps, args.anneal_fraction)
            optimizer.param_groups[0]["lr"] = rate
            rollout = collect(args, agent, envs, run)
            for _ in range(args.update_epochs):
                order = torch.randperm(len(rollout.action), device=rollout.action.device)
                for indices in order.split(args.minibatch_size):
                    run.losses = update(Batch(*(column.index_select(0, indices) for column in rollout)))
            run.losses["charts/learning_rate"] = rate
        return run.finish()


# ==== Annealing ====


def annealing(progress: float, fraction: float) -> float:
    """A factor of 1 that falls linearly to 0 over the last `fraction` of the run."""
    return min(1.0, (1 - progress) / fraction) if fraction else 1.0


# ==== The algorithm's parts: with the code above, these decide all that is learned ====


# ==== Atari ====


def settled(args: Args) -> Args:
    """With `auto` decided. On a Mac, small networks are quicker on the CPU; older GPUs only emulate bfloat16."""
    mps = max(args.conv_filters, default=0) >= 64 and torch.backends.mps.is_available()
    device = args.device if args.device != "auto" else "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    native = device.startswith("cuda") and torch.cuda.is_available() and torch.cuda.is_bf16_supported(False)
    precision = args.precision if args.precision != "auto" else "bf16" if native else "fp32"
    return replace(args, device=device, precision=precision)


def learning_signal(args: Args, step: Step) -> tuple[np.ndarray, np.ndarray]:
    """The rewards to learn from, and where the return ends."""
    before, after = ([info.get("lives", math.nan) for info in infos] for infos in (step.info, step.next_info))
    rewards = step.reward.clip(-1, 1) if args.clip_rewards else step.reward
    return rewards, step.terminated | (np.less(after, before) & args.terminal_on_life_loss)


def emulator_options(args: Args) -> dict[str, Any] | None:
    """Keywords for ale-py's native emulator, or None if that cannot play the id as it is registered."""
    module, _, name = args.env_id.rpartition(":")
    with refusing(f"cannot make {args.env_id}", ImportError):
        importlib.import_module(module or "ale_py")
    newer = re.sub(r"^(\w+)NoFrameskip-v4$", r"ALE/\1-v5", name)  # ale-py lacks the older id for some games
    spec = gym.registry.get(name) or gym.registry.get(newer)
    if spec is None or spec.entry_point != "ale_py.env:AtariEnv" or spec.max_episode_steps or spec.additional_wrappers:
        return None
    options = {"repeat_action_probability": 0.25} | spec.kwargs
    options |= {"repeat_action_probability": 0.0} if spec.id != name else {}
    options |= {"frameskip": 4} if options.get("frameskip", 1) == 1 else {}
    ours: dict[str, Any] = dict(stack_num=args.frame_stack, img_height=args.screen_size, img_width=args.screen_size)
    ours |= {"grayscale": True, "reward_clipping": False, "episodic_life": False, "life_loss_info": False}
    options = {key: value for key, value in (options | args.env_kwargs).items() if value != ours.get(key)}
    native = {"game", "repeat_action_probability", "full_action_space", "frameskip", "max_num_frames_per_episode"}
    native |= {"maxpool", "noop_max", "use_fire_reset", "thread_affinity_offset"}
    fits = options.keys() <= native and isinstance(options["frameskip"], int)
    return options | ours | {"frameskip": options["frameskip"] * args.action_repeat} if fits else None


def serves(args: Args, options: dict[str, Any], emulator: ale_py.AtariVectorEnv) -> bool:
    """Whether FIRE, which is action 1, replaces the action after a lost life. The sticky protocol has no such help."""
    wanted = args.fire_on_life_loss and options.get("use_fire_reset", True) and not options["repeat_action_probability"]
    return bool(wanted and emulator.ale.get_action_set()[1] == ale_py.Action.FIRE)


def evaluation_frames(options: dict[str, Any]) -> int:
    """The usual limit of 30 minutes is lifted, so that --eval-max-steps cuts a game, and counts it as cut."""
    limit = options.get("max_num_frames_per_episode") or 108_000
    return 10**9 if limit == 108_000 else limit


def make_env(args: Args, evaluation: bool = False, film: bool = False) -> gym.Env:
    options = emulator_options(args)
    if options and evaluation:
        options["max_num_frames_per_episode"] = evaluation_frames(options)
    game = options and Game(args, options, evaluation, film)
    env = Scored(game) if game else as_frames(args, base_env(args, film), evaluation)
    # Add wrappers here.
    if not evaluation:
        return env
    count = describe_env(env)["num_actions"]
    return gym.wrappers.TransformAction(
        env, lambda action: int(torch.randint(count, ())) if torch.rand(()) < args.eval_epsilon else action, None
    )


def as_frames(args: Args, env: gym.Env, evaluation: bool) -> gym.Env:
    """Any uint8 picture as a stack of grey squares, and any Discrete actions as ones from 0."""
    picture, actions, size = env.observation_space, cast(Any, env.action_space), (args.screen_size, args.screen_size)
    shape = picture.shape or ()
    channels_first = len(shape) == 3 and shape[2] not in (1, 3)
    channels = shape[0 if channels_first else 2] if len(shape) == 3 else 1
    fits = picture.dtype == np.uint8 and len(shape) in (2, 3) and channels in (1, 3)
    require(fits, f"this script takes a grey or RGB uint8 picture, not {picture}; ppo_lunarlander.py takes any space")
    fits = isinstance(actions, gym.spaces.Discrete)
    require(fits, f"this script takes Discrete actions, not {actions}; ppo_lunarlander.py takes others")

    def to_grey(frame: np.ndarray) -> np.ndarray:
        require(np.array_equal(frame, frame.astype(np.uint8)), "pixels must be whole numbers from 0 to 255, as uint8")
        frame = np.atleast_3d(np.moveaxis(frame, 0, 2) if channels_first else frame).astype(np.uint8)
        image = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
        return np.asarray(image.convert("L").resize(size, Image.Resampling.BOX))

    if isinstance(env.unwrapped, ale_py.AtariEnv):  # with settings that the native emulator lacks
        env = EvaluationStarts(env) if evaluation else env
        if cast(Any, env.unwrapped.spec).kwargs.get("frameskip") == 1:
            env = gym.wrappers.MaxAndSkipObservation(env, 4)
    env = gym.wrappers.RepeatAction(env, args.action_repeat)
    env = gym.wrappers.TransformObservation(env, to_grey, gym.spaces.Box(0, 255, size, np.uint8))
    from_zero: gym.Space = gym.spaces.Discrete(int(actions.n))
    env = gym.wrappers.TransformAction(env, lambda index: actions.dtype.type(int(actions.start) + index), from_zero)
    return gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")


class EvaluationStarts(gym.Wrapper):
    """On Gymnasium's emulator: each count of no-ops in turn, and no limit but --eval-max-steps."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        limit = evaluation_frames(cast(Any, env.unwrapped.spec).kwargs)
        cast(ale_py.AtariEnv, env.unwrapped).ale.setInt("max_num_frames_per_episode", limit)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        for _ in range((seed or 0) % 30):
            observation, _, _, _, info = self.env.step(0)
        return observation, info


def describe_env(env: gym.Env) -> dict[str, Any]:
    return {"num_actions": int(cast(gym.spaces.Discrete, env.action_space).n)}


def make_envs(args: Args) -> Emulators | Envs:
    options = emulator_options(args)
    if options and args.preset == "reference" and args.device == "cpu":
        say("On a CPU the reference settings take days to weeks; --preset fast learns Pong in minutes.")
    with make_env(args) as env:
        if options and isinstance(env, Scored) and isinstance(env.env, Game):  # With wrappers, games step one by one.
            return Emulators(args, options)
        if isinstance(env.unwrapped, ale_py.AtariEnv):
            say("These settings need Gymnasium's emulator, which is slower and trains without no-ops or FIRE")
    envs = Envs(args)
    require(envs.observations.dtype == np.uint8, "`make_env` must give uint8 frames: scale them in the Encoder")
    return envs


class Game(gym.Env):
    """One native emulator, for evaluation and for wrappers."""

    def __init__(self, args: Args, options: dict[str, Any], evaluation: bool, film: bool) -> None:
        self.starts = (options.get("noop_max", 30) - 1) * evaluation
        with refusing(f"cannot make {options['game']}", Exception):
            self.emulators = [ale_py.AtariVectorEnv(num_envs=1, **options)]
        if film:  # It cannot render, so a twin plays along in colour.
            colour: Any = options | {"grayscale": False, "stack_num": 1, "img_height": 210, "img_width": 160}
            self.emulators.append(ale_py.AtariVectorEnv(num_envs=1, **colour))
            self.metadata = {"render_fps": 15}
        self.observation_space = self.emulators[0].single_observation_space
        self.action_space = self.emulators[0].single_action_space
        self.serves = serves(args, options, self.emulators[0])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.outputs: list[Any] = [emulator.reset(seed=seed) for emulator in self.emulators]
        # The emulator draws a count of no-ops. Evaluation takes each count in turn, by drawing until it comes.
        for _ in range(20 * self.starts if seed is not None else 0):
            if self.outputs[0][1]["episode_frame_number"][0] % self.starts == cast(int, seed) % self.starts:
                break
            self.outputs = [emulator.reset() for emulator in self.emulators]
        observations, info = self.outputs[0]
        self.lives, self.lost_life = int(info["lives"][0]), False
        return observations[0], {"lives": self.lives}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"no action {action}")  # ale-py would hang
        action = 1 if self.serves and self.lost_life else action
        self.outputs = [emulator.step(np.array([action], np.int64)) for emulator in self.emulators]
        (observation,), (reward,), (terminated,), (truncated,), info = self.outputs[0]
        self.lives, self.lost_life = int(info["lives"][0]), info["lives"][0] < self.lives
        return observation, float(reward), bool(terminated), bool(truncated), {"lives": self.lives}

    def render(self) -> Any:
        stacks, *_ = self.outputs[-1]
        return stacks[0, 0]


class Emulators:
    """ale-py's vector environment, which steps on threads of its own between `send` and `receive`.

    An emulator can be rebuilt from its last seed and its actions since. To keep those few it is seeded again, but as
    that reloads the ROM, which is slow, only at the first game end after RESEED_AFTER steps.
    """

    RESEED_AFTER = 10_000

    def __init__(self, args: Args, options: dict[str, Any]) -> None:
        self.args, options = args, options | {"num_threads": min(args.num_envs, CORES)}
        self.ale: Any = ale_py.AtariVectorEnv(num_envs=args.num_envs, autoreset_mode="SameStep", **options)
        self.seeds = [training_seed(args, index) for index in range(args.num_envs)]
        self.histories: list[list[int]] = [[] for _ in self.seeds]
        self.starts = np.ones(args.num_envs, bool)
        self.observe(*self.ale.reset(seed=np.array(self.seeds)))
        self.serves, self.earlier_lives = serves(args, options, self.ale), self.lives

    def send(self, actions: np.ndarray) -> None:
        require(0 <= actions.min() <= actions.max() < self.ale.single_action_space.n, "no such action")  # it would hang
        lost_life = (self.lives < self.earlier_lives) & ~self.starts
        self.actions, self.earlier_lives = actions.astype(np.int64), self.lives
        self.played = np.where(self.serves & lost_life, 1, self.actions)
        self.ale.send(self.played)

    def receive(self) -> Step:
        observations, infos = self.observations, self.infos
        following, rewards, terminated, truncated, info = self.ale.recv()
        ended = self.starts = terminated | truncated
        self.observe(following, info)
        next_infos = list(self.infos)
        if ended.any():  # Only the ended rows of final_obs are initialised.
            following = np.where(ended[:, None, None, None], info["final_obs"], following)
        for index, history in enumerate(self.histories):
            history.append(int(self.played[index]))
            if ended[index]:  # Its `lives` are already those of the next game.
                next_infos[index] = {"lives": 0 if terminated[index] else infos[index]["lives"], "episode_start": False}
                if len(history) >= self.RESEED_AFTER:
                    history.clear()
                    self.seeds[index] += self.args.num_envs
                    self.reseed(index)
        return Step(observations, infos, self.actions, rewards, terminated, truncated, following, next_infos)

    def observe(self, observations: np.ndarray, info: dict[str, np.ndarray]) -> None:
        self.lives = info["lives"].copy()
        pairs = zip(self.lives.tolist(), self.starts.tolist(), strict=True)
        self.observations, self.infos = observations, [{"lives": lives, "episode_start": new} for lives, new in pairs]

    def reseed(self, index: int) -> None:
        mask = np.arange(self.args.num_envs) == index
        self.starts = self.starts | mask
        self.observe(*self.ale.reset(seed=self.seeds[index], options={"reset_mask": mask}))

    def state_dict(self) -> dict[str, Any]:
        return {"seeds": self.seeds, "histories": self.histories, "observations": self.observations}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seeds, self.histories = state["seeds"], state["histories"]
        for left in range(max(map(len, self.histories)), -1, -1):  # Stagger the replays so that they end together.
            for index, history in enumerate(self.histories):
                if len(history) == left:
                    self.reseed(index)
            if left:
                actions = [history[-left] if len(history) >= left else 0 for history in self.histories]
                observations, _, terminated, truncated, info = self.ale.step(np.array(actions, np.int64))
                self.starts, self.earlier_lives = terminated | truncated, self.lives
                self.observe(observations, info)
        check_replayed(self.observations, state["observations"])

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
