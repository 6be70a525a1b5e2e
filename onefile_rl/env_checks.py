"""Plays a script's environment at random. What would stop a run is refused, and what would spoil one is advice."""

import copy
import importlib
import importlib.util
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from onefile_rl.user_input import BadInput

MOST_STEPS, MOST_SECONDS = 1000, 2.0  # of one trial
API = (
    "`reset(seed=None, options=None)` must give (observation, info), and `step(action)` "
    "(observation, reward, terminated, truncated, info), the reward being one number"
)


@dataclass
class Trial:
    actions: list[Any] = field(default_factory=list)
    observations: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminal: set[int] = field(default_factory=set)  # the observations, by index, that nothing is learned from
    offers_masks: bool = False

    def same_as(self, other: Trial) -> bool:
        try:
            np.testing.assert_equal((self.observations, self.rewards), (other.observations, other.rewards))
        except AssertionError:
            return False
        return True


@contextmanager
def explaining(advice: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
        raise BadInput(f"{advice} ({' '.join(str(cause).split())[:400]})") from error


def random_action(space: Any, info: dict[str, Any] | None) -> Any:
    """With an info, one that its mask allows."""
    if info is None:
        return space.sample()
    counts = [2] * np.prod(space.shape) if isinstance(space, gym.spaces.MultiBinary) else getattr(space, "nvec", [0])
    masks = np.split(info["action_mask"], np.cumsum(counts)[:-1])
    choices = [space.np_random.choice(np.flatnonzero(mask)) for mask in masks]
    return (np.reshape(choices, space.shape) + getattr(space, "start", 0)).astype(space.dtype)[()]


def play(script: Any, env: gym.Env, actions: list[Any] | None = None) -> Trial:
    """Episodes from seeds 0, 1, ..., with these actions or with random ones."""
    trial, space, seed, deadline = Trial(), copy.deepcopy(env.action_space), 0, time.monotonic() + MOST_SECONDS
    space.seed(0)
    masked, (observation, info) = env.has_wrapper_attr("at_limits"), script.begin_episode(env, seed)
    trial.observations.append(copy.deepcopy(observation))
    for index in range(len(actions) if actions else MOST_STEPS):
        trial.offers_masks |= "action_mask" in info or env.has_wrapper_attr("action_masks")
        # Masks may not repeat, so then the actions are drawn again, from the same seed.
        drawn = random_action(space, info if masked else None)
        trial.actions.append(actions[index] if actions and not masked else drawn)
        observation, reward, terminated, truncated, info = env.step(trial.actions[-1])
        dict(info)
        trial.terminal |= {len(trial.observations)} if terminated else set()
        trial.observations.append(copy.deepcopy(observation))
        trial.rewards.append(float(reward))
        if terminated or truncated:
            seed += 1
            observation, info = script.begin_episode(env, seed)
            trial.observations.append(copy.deepcopy(observation))
        if not actions and time.monotonic() > deadline:
            break
    return trial


class Watched(gym.ObservationWrapper):
    """Keeps the environment's own observations, before any wrapper of the script has changed them."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.seen: list[Any] = []

    def observation(self, observation: Any) -> Any:
        self.seen.append(copy.deepcopy(observation))
        return observation


def watch(script: Any, env: Any) -> Watched:
    while not isinstance(env, script.Scored):
        script.require(hasattr(env, "env"), "`make_env` must start from `base_env`, or from `Scored(env)`")
        env = env.env
    env.env = Watched(env.env)
    return env.env


def advice_on_space(space: gym.Space, trial: Trial, seen: list[Any]) -> Iterator[str]:
    for index, observation in enumerate(seen):
        problem = f"an observation does not fit the observation_space, {space}: {str(observation)[:200]}"
        with explaining(problem):
            flat = np.asarray(gym.spaces.flatten(space, observation))
        if flat.size != gym.spaces.flatdim(space) or space.shape not in (None, np.shape(observation)):
            raise BadInput(f"{problem}, of shape {np.shape(observation)}")
        if not np.isfinite(flat).all():
            if index not in trial.terminal:
                raise BadInput(f"an observation is NaN or infinite in an episode that goes on: {observation}")
        elif not space.contains(gym.spaces.unflatten(space, flat)):
            yield f"Observations leave the observation_space, {space}. One was {str(observation)[:200]}."
            return


def advice_on_scale(args: Any, trial: Trial) -> Iterator[str]:
    rows, rewards = np.array(trial.observations, np.float64), np.abs(trial.rewards)
    rows = rows[np.isfinite(rows.reshape(len(rows), -1)).all(axis=1)]
    if not getattr(args, "normalize_observations", True):
        largest, widest = np.abs(rows).max(), np.ptp(rows, axis=0).max()
        if largest > 100 or 0 < widest < 0.01:
            sizes = f"they reach {largest:.3g}, and vary by up to {widest:.3g}"
            yield f"The observations are badly scaled: {sizes}. Add --normalize-observations."
    if not rewards.any():
        if not getattr(args, "hindsight_goals", 0):
            yield f"No reward came in {len(rewards):,} random steps. If they are that rare, learning may never start."
        return
    typical = np.median(rewards[rewards > 0]) * getattr(args, "reward_scale", 1)
    if not getattr(args, "normalize_rewards", True) and not 0.01 <= typical <= 100:
        yield f"The rewards are badly scaled: a typical one has size {typical:.3g}. Add --normalize-rewards."
    if getattr(args, "clip_rewards", False) and typical < 0.01:
        yield f"The rewards are badly scaled: a typical one has size {typical:.3g}. Scale them toward 1 in `make_env`."


def try_second_instance(script: Any, args: Any) -> None:
    """With one open already. Periodic evaluation makes another, and so does each of --num-envs."""
    if args.eval_every or (args.num_envs > 1 and not getattr(args, "async_envs", False)):
        with explaining("a second instance cannot be made: add --eval-every 0, and --num-envs 1 or --async-envs"):
            script.make_env(args).close()


def try_video(script: Any, args: Any) -> None:
    needs = "`render` must give an RGB picture; MuJoCo needs a GL library: apt install libegl1 libgl1 libgl1-mesa-dri"
    with explaining(f"cannot record a video: {needs}"), closing(script.make_env(args, film=True)) as env:
        importlib.import_module("moviepy")
        env.reset(seed=0)
        script.picture(env)


def advice_on_environment(script: Any, args: Any) -> Iterator[str]:
    if "box2d" in str(gym.registry.get(args.env_id)) and not importlib.util.find_spec("Box2D"):
        command = "pip install swig setuptools && pip install --no-build-isolation box2d-py"
        raise BadInput(f"{args.env_id} needs Box2D. With a C++ compiler, run: {command}")
    if args.capture_video:
        script.prepare(args)  # It chooses MuJoCo's renderer, which must come before any environment.
    dtype = torch.get_default_dtype()
    script.seed_all(0)
    with closing(script.make_env(args)) as env:
        if torch.get_default_dtype() != dtype:
            problem = f"the environment sets torch's default dtype to {torch.get_default_dtype()}"
            raise BadInput(f"{problem}: call `torch.set_default_dtype(torch.float32)` after it, in `make_env`")
        watched = watch(script, env)
        with explaining(f"{args.env_id} fails in random play. {API}"):
            try:
                first = play(script, env)
            except Exception:  # An observation that does not fit is the plainer cause, if there is one.
                list(advice_on_space(watched.observation_space, Trial(), watched.seen[-1:]))
                raise
        if not np.isfinite(first.rewards).all():
            raise BadInput("a reward is NaN or infinite")
        if len(watched.seen) != len(first.observations):  # Actions are repeated, so no index is known to go on.
            first.terminal = set(range(len(watched.seen)))
        yield from advice_on_space(watched.observation_space, first, watched.seen)
        again = play(script, env, first.actions)
        try_second_instance(script, args)
    script.seed_all(1)
    with closing(script.make_env(args)) as env:
        fresh = play(script, env, first.actions)
    if not first.same_as(fresh):
        yield (
            "The environment does not repeat from a seed, so a resumed run will not be exact. "
            "Call `super().reset(seed=seed)`, and draw every random number from `self.np_random`."
        )
    elif not first.same_as(again):
        yield (
            "The environment keeps state across resets: the same seed and actions gave another episode. Evaluation "
            "starts from a new instance, and a resumed run brings back only its int, float and bool attributes."
        )
    if first.offers_masks and not getattr(args, "action_masks", True):
        yield "The environment has action masks, which go unused. Add --action-masks."
    yield from advice_on_scale(args, first)
    if args.capture_video:
        try_video(script, args)
