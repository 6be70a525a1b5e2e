"""One measurement, in a process of its own.

python -m onefile_rl.speed.worker CASE PEER|limit THREADS DEVICE      # steps a second
python -m onefile_rl.speed.worker CASE PEER THREADS DEVICE count      # operations a step: ours and the peer's
"""

import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from onefile_rl.scripts import ALGOS
from onefile_rl.speed.cases import CASES, script_of
from onefile_rl.speed.libraries import train_peer


def operations_a_step(args: Any, train: Callable[[Any], int]) -> float:
    """Those of torch's matrix products and convolutions, as the difference of two runs. `train` gives its steps."""
    args = replace(args, num_steps=min(args.num_steps, 32)) if hasattr(args, "num_steps") else args
    span = args.num_envs * args.num_steps if hasattr(args, "num_steps") else args.train_frequency
    span *= getattr(args, "policy_frequency", 1)
    first, totals = (getattr(args, "learning_starts", 0) // span + 2) * span, []
    for steps in (first, first + span):
        with FlopCounterMode(display=False) as counter:
            counter.mod_tracker.__exit__()  # Its per-module hooks do not work with torch.autograd.grad.
            totals.append((train(replace(args, total_timesteps=steps)), counter.get_total_flops()))
    (short, few), (long, many) = totals
    return (many - few) / (long - short)


def train_ours(script: dict[str, Any], args: Any) -> int:
    with tempfile.TemporaryDirectory() as folder:
        short = {"eval_every": 0, "eval_episodes": 1, "eval_max_steps": 1, "compile": False, "log_dir": folder}
        return int(script["train"](replace(args, **short))["steps"])


def limit(script: dict[str, Any], args: Any) -> float:
    """Steps a second with no overhead: the environment alone, and the arithmetic at the best matrix rate."""
    operations = operations_a_step(args, partial(train_ours, script))
    runpy.run_path(str(ALGOS / "sac_mujoco.py"))["tune_cpu"](torch.nn.Linear(1024, 1024))  # Not every script has it.
    matrix, best = torch.randn(1024, 1024, device=args.device), 0.0
    for _ in range(10):
        start = time.monotonic()
        (matrix @ matrix)[0, 0].item()  # Reading it waits for a GPU.
        best = max(best, 2 * 1024**3 / (time.monotonic() - start))
    env = script["make_env"](args)
    actions = [env.action_space.sample() for _ in range(2000)]
    env.reset(seed=0)
    start = time.monotonic()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return 1 / ((time.monotonic() - start) / len(actions) + operations / best)


def main(name: str, role: str, threads: str, device: str, count: str = "") -> None:
    name, case = script_of(name), CASES[name]
    script = runpy.run_path(str(ALGOS / f"{name}.py"))
    args = script["validated"](case.settings | {"threads": int(threads), "device": device})
    torch.set_num_threads(args.threads)

    def train_theirs(args: Any) -> int:
        train_peer(role, name, script, args, replace(case, steps=args.total_timesteps, warm_up=0))
        return int(args.total_timesteps)

    if count:
        print(operations_a_step(args, partial(train_ours, script)), operations_a_step(args, train_theirs))
    else:
        print(limit(script, args) if role == "limit" else train_peer(role, name, script, args, case))


if __name__ == "__main__":
    main(*sys.argv[1:])
