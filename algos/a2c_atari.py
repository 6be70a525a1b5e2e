# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "ale-py>=0.12.1", "filelock>=4.7", "gymnasium>=1.4", "moviepy>=2.2", "numpy>=2.1", "pillow", "pydantic>=2.11",
#     "tensorboard", "torch>=2.13", "tqdm", "tyro>=1.0",
# ]
# ///
"""A2C on Atari: an actor and a critic that learn from a few fresh steps of many games at once.

Mnih et al. 2016, "Asynchronous Methods for Deep Reinforcement Learning", arXiv 1602.01783, made synchronous.
The policy gradient raises the probability of actions whose n-step return beat the critic's value, the critic regresses
on those returns, and an entropy bonus keeps the policy from settling early.

Departures: one learner, not asynchronous ones; DQN's convolutions on 2 frames; Adam, not RMSprop; evaluation is greedy.
Learning does not overlap emulation, because each rollout must come from the newest policy.
On a GPU that has bfloat16 the wide layers run in it, unless `--precision fp32`.

    python algos/a2c_atari.py --env-id PongNoFrameskip-v4 --preset fast
    python algos/a2c_atari.py --evaluate runs/<run>/model.pt --capture-video 1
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
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, cast

import ale_py
import filelock
import gymnasium as gym
import numpy as np
import pydantic
import torch
import tyro
from PIL import Image
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils import _pytree as pytree
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

ALGORITHM = "a2c_atari"
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Size = Annotated[int, pydantic.Field(ge=1, le=16_384)]  # More is surely a slip, and would only fail late.
Rows = Annotated[int, pydantic.Field(ge=1, le=1_000_000)]


@dataclass
class Args:
    """Train A2C on an Atari game, or score a saved model."""

    # The task
    env_id: str = "PongNoFrameskip-v4"  # an Atari id, or any id with uint8 pictures and Discrete actions
    env_kwargs: dict[str, Any] = field(default_factory=dict)  # keywords for the environment, as JSON
    seed: NonNegativeInt = 1  # seeds the weights, the exploration and the environments
    total_timesteps: PositiveInt = 10_000_000  # a step is one action in one environment
    num_envs: Size = 8  # environments stepped together
    frame_stack: Size = 2  # frames stacked into one observation
    screen_size: Annotated[int, pydantic.Field(ge=1, le=1024)] = 84  # height and width that frames are resized to
    clip_rewards: bool = True  # learn from rewards clamped to [-1, 1]; scores stay unclipped
    terminal_on_life_loss: bool = True  # a lost life ends the return; scores stay whole games

    # The network
    conv_filters: tuple[Size, ...] = (32, 64, 64)  # channels of each convolution
    conv_kernels: tuple[PositiveInt, ...] = (8, 4, 3)  # kernel size of each convolution
    conv_strides: tuple[PositiveInt, ...] = (4, 2, 1)  # stride of each convolution
    feature_size: Annotated[int, pydantic.Field(ge=0, le=16_384)] = 0  # a layer-normed projection's size; 0: none
    hidden_size: Size = 512  # hidden units of the layer after the convolutions
    normalize_steps: NonNegativeInt = 0  # standardise pixels by this many first steps; 0: divide by 255
    precision: Literal["auto", "fp32", "bf16"] = "auto"  # of the wide layers; auto: bf16 on a GPU that has it

    # Learning
    gamma: Fraction = 0.99  # discount factor of future rewards
    num_steps: Rows = 5  # steps of each environment in a rollout
    gae_lambda: Fraction = 1.0  # GAE's lambda; 1: plain returns; lower trusts the critic more
    ent_coef: NonNegativeFloat = 0.01  # weight of the entropy bonus
    vf_coef: NonNegativeFloat = 0.5  # weight of the critic's squared error
    learning_rate: NonNegativeFloat = 7e-4  # Adam's learning rate
    anneal_fraction: Fraction = 0.0  # last part of the run, over which the learning rate falls to 0
    plateau: bool = False  # lower the learning rate when the last 100 training returns' mean stops rising
    plateau_patience: NonNegativeInt = 20_000  # updates without a better return before the learning rate falls
    plateau_cooldown: NonNegativeInt = 20_000  # updates after the learning rate falls before counting again
    plateau_factor: Annotated[float, pydantic.Field(gt=0, lt=1)] = 0.75  # multiplies the learning rate on a plateau
    min_learning_rate: NonNegativeFloat = 1e-5  # --plateau lowers the learning rate no further than this
    adam_eps: PositiveFloat = 1e-3  # Adam's epsilon
    max_grad_norm: PositiveFloat | None = 0.5  # clip the gradient to this norm

    # Evaluation
    eval_every: NonNegativeInt = 1_000_000  # steps between evaluations; 0: only the final one
    eval_episodes: PositiveInt = 10  # games in an evaluation
    eval_seed: NonNegativeInt = 10_000  # game i of the final evaluation has this seed plus i
    eval_max_steps: PositiveInt = 27_000  # an evaluation game is cut here
    eval_epsilon: Fraction = 0.001  # chance of a random action in evaluation
    stop_at_return: float | None = None  # finish once a periodic evaluation reaches this mean return

    # The run
    preset: Literal["reference", "fast"] = "reference"  # the set of defaults (in Python, use PRESETS)
    config: str | None = None  # take the defaults from this JSON file
    evaluate: str | None = None  # score this saved model, with its settings as the defaults
    init_from: str | None = None  # start from this saved model's weights
    dry_run: bool = False  # check everything, print what the run needs as JSON, and stop
    exp_name: str = ""  # the run's label; empty: this file's name
    log_dir: str = "runs"  # the folder that run folders go in
    log_every: PositiveInt = 10_000  # steps between logged losses
    device: str = "auto"  # cpu, cuda, cuda:N or mps; auto: a GPU where it pays
    threads: Annotated[int, pydantic.Field(ge=0, le=1024)] = 0  # torch's threads; 0: one a core, up to 8
    compile: bool = False  # compile the loss, if there is a C++ compiler
    max_minutes: PositiveFloat | None = None  # pause with a checkpoint after this many minutes
    checkpoint_minutes: NonNegativeFloat = 30.0  # minutes between checkpoints; 0: save at every step
    capture_video: NonNegativeInt = 0  # record a video of this many games of the final evaluation
    track: bool = False  # also send the curves to Weights & Biases
    wandb_project_name: str | None = None  # the project for --track; None: $WANDB_PROJECT, or "onefile-rl"
    wandb_entity: str | None = None  # the team or user for --track; None: your default
    resume: str | None = None  # go on from this run folder's latest state, with its settings as the defaults
    keep_checkpoint: bool = False  # keep a finished run's state as final.pt, even if it is over 100 MB
    cuda_graphs: bool = False  # with --compile on CUDA, replay the compiled code as CUDA graphs (experimental)
    action_repeat: Size = 1  # steps of the environment that one action is held for; on Atari, a step is 4 frames


PRESETS = {
    "reference": Args(),
    "fast": Args(
        preset="fast",
        total_timesteps=2_400_000,
        num_envs=16,
        frame_stack=4,
        screen_size=42,
        conv_filters=(16, 32, 32),
        conv_kernels=(4, 4, 3),
        conv_strides=(2, 2, 2),
        feature_size=256,
        hidden_size=128,
        normalize_steps=4_000,
        gamma=0.98,
        gae_lambda=0.9,
        ent_coef=0.004,
        learning_rate=7e-4,
        anneal_fraction=0.6,
        adam_eps=1e-5,
        eval_every=0,
        eval_episodes=20,
        threads=1,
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
        inputs = frames.to(torch.float32, copy=True)
        if self.pixels is None:
            inputs /= 255
        else:  # Without its background, a game is the few pixels that move.
            inputs.sub_(self.pixels.mean).div_(4 * self.pixels.variance.mean().sqrt().clamp(min=1))
        with autocast(self.precision, inputs):  # Channels last is quickest for convolutions, but not for the above.
            return self.layers(inputs.contiguous(memory_format=torch.channels_last)).float()


def autocast(precision: str, inputs: Tensor) -> AbstractContextManager[Any]:
    enabled = precision == "bf16" or (precision == "auto" and inputs.is_cuda)  # Any autocast defeats a compile cache.
    return torch.autocast(inputs.device.type, torch.bfloat16) if enabled else nullcontext()


# ==== A2C: the agent and its loss ====


class Agent(nn.Module):
    def __init__(self, args: Args, num_actions: int) -> None:
        super().__init__()
        self.args = args
        self.encoder = Encoder(args)
        self.hidden = nn.Linear(self.encoder.size, args.hidden_size)
        self.actor = nn.Linear(args.hidden_size, num_actions)
        self.critic = nn.Linear(args.hidden_size, 1)
        nn.init.orthogonal_(self.actor.weight, gain=0.01)  # start from a nearly uniform policy
        nn.init.zeros_(self.actor.bias)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """The policy's logits [B, A] and the state's value [B]."""
        features = self.encoder(frames)
        with autocast(self.args.precision, features):
            hidden = self.hidden(features).relu().float()
        return self.actor(hidden), self.critic(hidden).squeeze(1)

    @torch.no_grad()
    def sample(self, observations: np.ndarray) -> np.ndarray:
        logits, _ = self(to_tensor(observations, self))
        return draw(logits).cpu().numpy()

    @torch.no_grad()
    def act(self, observations: np.ndarray) -> np.ndarray:
        logits, _ = self(to_tensor(observations, self))
        return logits.argmax(dim=1).cpu().numpy()

    @torch.no_grad()
    def value(self, observations: np.ndarray) -> np.ndarray:
        _, values = self(to_tensor(observations, self))
        return values.cpu().numpy()


class Rollout(NamedTuple):
    observation: Tensor  # [T, E, stack, H, W]
    action: Tensor  # [T, E]
    reward: Tensor  # [T, E]
    terminal: Tensor  # [T, E], the return ends here
    cut: Tensor  # [T, E], a time limit or the rollout's end: the return goes on, but its steps are not here
    cut_value: Tensor  # [T, E], the value of the true next observation where `cut`


def compute_loss(args: Args, agent: Agent, rollout: Rollout) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise (Mnih et al. 2016, algorithm S3), and values to log."""
    logits, values = agent(rollout.observation.flatten(0, 1))
    with torch.no_grad():
        by_step = values.view_as(rollout.reward)
        next_values = torch.where(rollout.cut, rollout.cut_value, by_step.roll(-1, dims=0))
        advantages = gae(rollout.reward, by_step, next_values, rollout.terminal, rollout.cut, args).flatten()
        returns = advantages + values

    log_probs = logits.log_softmax(dim=1)
    policy_loss = -(advantages * log_probs.gather(1, rollout.action.view(-1, 1)).squeeze(1)).mean()
    value_loss = F.mse_loss(values, returns)
    entropy = -(log_probs.exp() * log_probs).sum(dim=1).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}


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
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(dim=-1)


# ==== A2C: training ====


def collect(args: Args, agent: Agent, envs: "Emulators | Envs", run: "Run") -> Rollout:
    rows = []
    for left in reversed(range(args.num_steps)):
        if agent.encoder.pixels is not None and run.step < args.normalize_steps and not args.init_from:
            agent.encoder.pixels.update(to_tensor(envs.observations[:, -1], agent))
        envs.send(agent.sample(envs.observations))
        step = envs.receive()
        run.record(step)
        reward, terminal = learning_signal(args, step)
        cut, cut_value = step.truncated | (left == 0), np.zeros(args.num_envs)
        if cut.any():
            cut_value[cut] = agent.value(step.next_observation[cut])
        rows.append((step.observation, step.action.astype(np.int64), reward.astype(float), terminal, cut, cut_value))
    return Rollout(*(to_tensor(np.stack(column), agent) for column in zip(*rows, strict=True)))


def train(args: Args) -> dict[str, Any]:
    args, agent = prepare(args)
    optimizer = torch.optim.Adam(agent.parameters(), args.learning_rate, eps=args.adam_eps, fused=True)
    plateau = Plateau(args)
    envs = make_envs(args)
    loss_function = compiled(args, compute_loss)

    checkpointed = {"agent": agent, "optimizer": optimizer, "plateau": plateau, "envs": envs}
    with closing(envs), open_run(args, checkpointed) as run:
        while run.going():
            rate = plateau.step(run.recent_returns) * annealing(run.step / args.total_timesteps, args.anneal_fraction)
            loss, logged = loss_function(args, agent, collect(args, agent, envs, run))
            agent.zero_grad()
            loss.backward()
            if args.max_grad_norm:
                nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            run.losses = logged | {"charts/learning_rate": rate}
        return run.finish()


# ==== Plateau ====


class Plateau:
    """A learning rate that falls when the mean training return has not risen for some updates."""

    def __init__(self, args: Args) -> None:
        self.args, self.rate = args, args.learning_rate
        self.best, self.stalled, self.cooling = -math.inf, 0, 0

    def step(self, returns: Sequence[float]) -> float:
        if not (self.args.plateau and returns):
            return self.rate
        mean = sum(returns) / len(returns)
        self.stalled = 0 if mean > self.best or self.cooling else self.stalled + 1
        self.best, self.cooling = max(self.best, mean), max(self.cooling - 1, 0)
        if self.stalled > self.args.plateau_patience:
            self.rate = min(self.rate, max(self.rate * self.args.plateau_factor, self.args.min_learning_rate))
            self.stalled, self.cooling = 0, self.args.plateau_cooldown
        return self.rate


# ==== Annealing ====


def annealing(progress: float, fraction: float) -> float:
    """A factor of 1 that falls linearly to 0 over the last `fraction` of the run."""
    return min(1.0, (1 - progress) / fraction) if fraction else 1.0


# ==== The algorithm's parts: with the code above, these decide all that is learned ====


# ==== Atari ====


def learning_signal(args: Args, step: "Step") -> tuple[np.ndarray, np.ndarray]:
    """The rewards to learn from, and where the return ends."""
    before, after = ([info.get("lives", math.nan) for info in infos] for infos in (step.info, step.next_info))
    rewards = step.reward.clip(-1, 1) if args.clip_rewards else step.reward
    return rewards, step.terminated | (np.less(after, before) & args.terminal_on_life_loss)


def emulator_options(args: Args) -> dict[str, Any] | None:
    """Keywords for ale-py's native emulator, or None if that cannot play the id as it is registered."""
    module, _, name = args.env_id.rpartition(":")
    with refusing(f"cannot make {args.env_id}"):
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


def make_env(args: Args, evaluation: bool = False, film: bool = False) -> gym.Env:
    options = emulator_options(args)
    env = Scored(Game(options, film)) if options else as_frames(args, base_env(args, film))
    # Add wrappers here.
    if not evaluation:
        return env
    count = describe_env(env)["num_actions"]
    return gym.wrappers.TransformAction(
        env, lambda action: int(torch.randint(count, ())) if torch.rand(()) < args.eval_epsilon else action, None
    )


def as_frames(args: Args, env: gym.Env) -> gym.Env:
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
        frame = np.atleast_3d(np.moveaxis(frame, 0, 2) if channels_first else frame).astype(np.uint8)
        image = Image.fromarray(frame[..., 0] if frame.shape[2] == 1 else frame)
        return np.asarray(image.convert("L").resize(size, Image.Resampling.BOX))

    if getattr(env.unwrapped, "_frameskip", None) == 1:  # an Atari game that the native emulator cannot play
        env = gym.wrappers.MaxAndSkipObservation(env, 4)
    env = gym.wrappers.RepeatAction(env, args.action_repeat)
    env = gym.wrappers.TransformObservation(env, to_grey, gym.spaces.Box(0, 255, size, np.uint8))
    from_zero: gym.Space = gym.spaces.Discrete(int(actions.n))
    env = gym.wrappers.TransformAction(env, lambda index: actions.dtype.type(int(actions.start) + index), from_zero)
    return gym.wrappers.FrameStackObservation(env, args.frame_stack, padding_type="zero")


def describe_env(env: gym.Env) -> dict[str, Any]:
    return {"num_actions": int(cast(gym.spaces.Discrete, env.action_space).n)}


def make_envs(args: Args) -> "Emulators | Envs":
    options = emulator_options(args)
    if options and args.preset == "reference" and pick_device(args).type == "cpu":
        say("On a CPU the reference settings take days to weeks; --preset fast learns Pong in minutes.")
    with closing(make_env(args)) as env:
        if options and isinstance(env, Scored) and isinstance(env.env, Game):  # With wrappers, games step one by one.
            return Emulators(args, options)
        if isinstance(env.unwrapped, ale_py.AtariEnv):
            say("These settings need Gymnasium's emulator, which is slower and starts without no-ops or FIRE")
    return Envs(args)


class Game(gym.Env):
    """One native emulator, for evaluation and for wrappers."""

    def __init__(self, options: dict[str, Any], film: bool) -> None:
        with refusing(f"cannot make {options['game']}"):
            self.emulators = [ale_py.AtariVectorEnv(num_envs=1, **options)]
        if film:  # It cannot render, so a twin plays along in colour.
            colour: Any = options | {"grayscale": False, "stack_num": 1, "img_height": 210, "img_width": 160}
            self.emulators.append(ale_py.AtariVectorEnv(num_envs=1, **colour))
            self.metadata = {"render_fps": 15}
        self.observation_space = self.emulators[0].single_observation_space
        self.action_space = self.emulators[0].single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.outputs: list[Any] = [emulator.reset(seed=seed) for emulator in self.emulators]
        observations, info = self.outputs[0]
        return observations[0], {"lives": int(info["lives"][0])}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        require(self.action_space.contains(action), f"no action {action}")  # ale-py would hang
        self.outputs = [emulator.step(np.array([action], np.int64)) for emulator in self.emulators]
        (observation,), (reward,), (terminated,), (truncated,), info = self.outputs[0]
        return observation, float(reward), bool(terminated), bool(truncated), {"lives": int(info["lives"][0])}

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
        self.args, options = args, options | {"num_threads": min(args.num_envs, usable_cores())}
        self.ale: Any = ale_py.AtariVectorEnv(num_envs=args.num_envs, autoreset_mode="SameStep", **options)
        self.seeds = [training_seed(args, index) for index in range(args.num_envs)]
        self.histories: list[list[int]] = [[] for _ in self.seeds]
        self.starts = np.ones(args.num_envs, bool)
        self.observe(*self.ale.reset(seed=np.array(self.seeds)))

    def send(self, actions: np.ndarray) -> None:
        require(0 <= actions.min() <= actions.max() < self.ale.single_action_space.n, "no such action")  # it would hang
        self.actions = actions.astype(np.int64)
        self.ale.send(self.actions)

    def receive(self) -> "Step":
        observations, infos = self.observations, self.infos
        following, rewards, terminated, truncated, info = self.ale.recv()
        ended = self.starts = terminated | truncated
        self.observe(following, info)
        next_infos = list(self.infos)
        if ended.any():  # Only the ended rows of final_obs are initialised.
            following = np.where(ended[:, None, None, None], info["final_obs"], following)
        for index, history in enumerate(self.histories):
            history.append(int(self.actions[index]))
            if ended[index]:  # Its `lives` are already those of the next game.
                next_infos[index] = {"lives": 0 if terminated[index] else infos[index]["lives"], "episode_start": False}
                if len(history) >= self.RESEED_AFTER:
                    history.clear()
                    self.seeds[index] += self.args.num_envs
                    self.reseed(index)
        return Step(observations, infos, self.actions, rewards, terminated, truncated, following, next_infos)

    def observe(self, observations: np.ndarray, info: dict[str, np.ndarray]) -> None:
        pairs = zip(info["lives"].tolist(), self.starts.tolist(), strict=True)
        self.observations, self.infos = observations, [{"lives": lives, "episode_start": new} for lives, new in pairs]

    def reseed(self, index: int) -> None:
        mask = np.arange(self.args.num_envs) == index
        self.starts = self.starts | mask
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
                observations, _, terminated, truncated, info = self.ale.step(np.array(actions, np.int64))
                self.starts = terminated | truncated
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
