"""Turns an agent's own `act` into a graph, so that a user's changes to it are exported too."""

import copy
import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
from gymnasium.spaces import Discrete
from torch import Tensor, nn

from onefile_rl.export.arrays import Array, Column, as_tensor

MOST_STEPS = 300


@dataclass
class Steps:
    """What `act` was given and what it gave, by the file's names, with a row for each step."""

    inputs: dict[str, np.ndarray]
    outputs: dict[str, np.ndarray]
    first_action: int = 0  # added to what `act` gives, where `make_env` has renumbered a Discrete from 0


class Watched(dict[str, Any]):
    """An info that notes the keys that are read."""

    def __init__(self, info: dict[str, Any]) -> None:
        super().__init__(info)
        self.read: dict[str, Any] = {}

    def __getitem__(self, key: str) -> Any:
        return self.read.setdefault(key, super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        with suppress(KeyError):
            return self[key]
        return default


def act(agent: Any, observations: Any, infos: list[dict[str, Any]]) -> Any:
    return agent.act(observations, **({"infos": infos} if "infos" in inspect.signature(agent.act).parameters else {}))


def play(script: Any, agent: Any, env: Any, seed: int) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """The inputs and outputs of each step of one episode. Its memory starts as zeros."""
    observation, info = script.begin_episode(env, seed)
    remembers, ended = torch.is_tensor(getattr(agent, "memory", None)), False
    if remembers:
        agent.memory = agent.memory.new_zeros(1, *agent.memory.shape[1:])
    while not ended:
        watched, memory = Watched(info), {"memory": agent.memory[0].numpy().copy()} if remembers else {}
        action = act(agent, np.array([observation]), [watched])[0]
        read = {key: np.array(value) for key, value in watched.read.items() if not (key == "episode_start" and memory)}
        inputs = {"observations": np.array(observation), **read, **memory}
        yield inputs, {"actions": action} | ({"next_memory": agent.memory[0].numpy().copy()} if remembers else {})
        observation, _, terminated, truncated, info = env.step(action)
        ended, info = terminated or truncated, dict(info, episode_start=False)


def real_steps(script: Any, args: Any, agent: Any) -> Steps:
    with script.make_env(args, evaluation=True) as env:
        episodes = (play(script, agent, env, seed) for seed in itertools.count(args.eval_seed))
        sides = zip(*itertools.islice(itertools.chain.from_iterable(episodes), MOST_STEPS), strict=True)
        inputs, outputs = ({key: np.array([each[key] for each in side]) for key in side[0]} for side in sides)
        own, wrapped = env.unwrapped.action_space, env.action_space
    if (
        isinstance(own, Discrete)
        and isinstance(wrapped, Discrete)
        and own.n == wrapped.n
        and own.start != wrapped.start
    ):
        first = int(own.start) - int(wrapped.start)
        return Steps(inputs, outputs | {"actions": outputs["actions"] + first}, first)
    return Steps(inputs, outputs)


class KeepingTensors(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return Array(args[0]) if func is Tensor.numpy else func(*args, **(kwargs or {}))


def to_tensor(array: Any, _: nn.Module) -> Tensor:
    tensor = as_tensor(array)
    return tensor.float() if tensor.is_floating_point() else tensor


def length(value: Any) -> Any:
    """Python's `len` would fix the batch's size."""
    return value.shape[0] if isinstance(value, Tensor | Array) else len(value)


class Policy(nn.Module):
    def __init__(self, agent: Any, steps: Steps) -> None:
        super().__init__()
        self.agent = copy.deepcopy(agent).requires_grad_(False)
        self.names, self.first_action = list(steps.inputs), steps.first_action
        if "memory" in self.names:  # It is an input now, and no part of the file.
            del self.agent.memory
            self.agent.memory = None

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        inputs = dict(zip(self.names, tensors, strict=True))
        observations, memory = inputs.pop("observations"), inputs.pop("memory", None)
        inputs.setdefault("episode_start", observations.new_zeros(observations.shape[0], dtype=torch.bool))
        if memory is not None:
            self.agent.memory = memory
        with KeepingTensors():
            actions = as_tensor(act(self.agent, Array(observations), [{key: Column(inputs[key]) for key in inputs}]))
        actions = actions + self.first_action if self.first_action else actions
        if memory is None:
            return actions
        memory, self.agent.memory = self.agent.memory, None
        return actions, memory


def trace(script: Any, agent: Any, steps: Steps) -> torch.export.ExportedProgram:
    examples = tuple(torch.tensor(column[:7]) for column in steps.inputs.values())
    batch = torch.export.Dim("batch")
    with mock.patch.multiple(script, to_tensor=to_tensor, len=length, create=True), torch.no_grad():
        shapes = (tuple({0: batch} for _ in examples),)
        program = torch.export.export(Policy(agent, steps), examples, dynamic_shapes=shapes, strict=False)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # It has this machine's paths.
    return program
