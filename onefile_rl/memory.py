"""How much memory a run needs, and how much it may use."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

PROCESS_BYTES = 6e8  # Python, torch and an environment, before any replay


def memory_needed(args: Any, plan: dict[str, Any]) -> float:
    """From the settings and the JSON of --dry-run. Training holds about four copies of the weights."""
    rollout = getattr(args, "num_steps", 0) * args.num_envs
    frames = getattr(args, "frame_stack", 0) * getattr(args, "screen_size", 0) ** 2
    return float(PROCESS_BYTES + plan["replay_bytes"] + 16 * plan["parameters"] + 2 * rollout * frames)


def memory_limit(root: Path = Path("/")) -> float:
    """The least of the machine's memory, a Slurm job's, and that of the control groups that hold this process."""
    per_cpu = int(os.environ.get("SLURM_MEM_PER_CPU", 0)) * int(os.environ.get("SLURM_CPUS_ON_NODE", 0))
    limits = [psutil.virtual_memory().total, 2**20 * int(os.environ.get("SLURM_MEM_PER_NODE", per_cpu))]
    listing = root / "proc/self/cgroup"
    for group in re.findall(r"(?m)^\d+:(?:memory)?:/(.*)", listing.read_text() if listing.exists() else ""):
        for folder in (Path(group), *Path(group).parents):
            for file in (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes"):  # versions 2 and 1
                with suppress(OSError, ValueError):  # It is not there, or says "max".
                    limits.append(int((root / "sys/fs/cgroup" / file).read_text()))
    return float(min(filter(None, limits)))
