"""What a sweep finds out before it starts: are the flags good, and how much do the runs need?"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from onefile_rl.memory import PROCESS_BYTES, memory_limit
from onefile_rl.scripts import module_command
from onefile_rl.sweep.jobs import Job
from onefile_rl.sweep.workers import usable_cores
from onefile_rl.user_input import BadInput


def ask(job: Job) -> tuple[dict[str, Any], str]:
    """The answer of `onefile-rl check`, which is empty if it gave none, and its advice. A refusal is raised."""
    script, *flags = job.arguments()
    command = [*module_command("onefile_rl"), "check", os.path.abspath(script), *flags]
    command += ["--device", "cpu"]  # A login node may have no GPU.
    command += ["--no-cuda-graphs"] if "cuda-graphs" in job.given else []
    process = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=job.environment()
    )
    if process.returncode == 2:
        raise BadInput(f"{job}\n{process.stderr.strip()}")
    try:
        return dict(json.loads(process.stdout.strip().rpartition("\n")[2])), process.stderr.strip()
    except ValueError, TypeError:
        return {}, process.stderr.strip()


def check(jobs: list[Job]) -> dict[str, dict[str, Any]]:
    """What each job needs, by name. Each script and set of flags is checked once, on its first environment."""
    firsts: dict[Hashable, Job] = {}
    for job in jobs:
        firsts.setdefault((job.script, *job.settings), job)
    print(f"Checking {len(firsts)} sets of flags...", file=sys.stderr)
    answers, owners, said = {}, dict[str, Job](), set[str]()
    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:  # After a refusal, `map` cancels the rest.
        for (key, job), (answer, advice) in zip(firsts.items(), pool.map(ask, firsts.values()), strict=True):
            answers[key] = answer
            if lines := [line for line in advice.splitlines() if line not in said]:
                print("\n    ".join([f"{job}:", *lines]), file=sys.stderr)
                said.update(lines)
            if (folder := answer.get("folder")) and owners.setdefault(folder, job) is not job:
                print(f"warning: these are the same run:\n    {owners[folder]}\n    {job}", file=sys.stderr)
    return {job.name: answers[job.script, *job.settings] for job in jobs}


def state_bytes(need: dict[str, Any]) -> float:
    """A run's state holds the replay and four copies of the weights."""
    return float(need["replay_bytes"] + 16 * need["parameters"])


def require_memory(states: list[float]) -> None:
    """These would run here at once. Replays fill slowly, so a run would be killed only hours later."""
    needed, limit = sum(states) + PROCESS_BYTES * len(states), memory_limit()
    if needed > limit:
        problem = (
            f"{len(states)} runs at once need about {needed / 1e9:.1f} GB of memory, and may use {limit / 1e9:.1f}"
        )
        raise BadInput(f"{problem}: lower --workers")


def announce(jobs: list[Job], needs: dict[str, dict[str, Any]], workers: int, log_dir: Path, here: bool) -> None:
    if not all({"replay_bytes", "parameters"} <= set(need) for need in needs.values()):
        print("The memory and disk that the sweep needs are unknown.", file=sys.stderr)
        return
    states = [state_bytes(needs[job.name]) for job in jobs]
    kept = sum(size for job, size in zip(jobs, states, strict=True) if "no-keep-checkpoint" not in job.given)
    largest = sorted(states, reverse=True)[:workers]
    if here:
        require_memory(largest)
    memory = sum(largest) + PROCESS_BYTES * len(largest)
    # A checkpoint exists twice while it is replaced.
    disk = sum(largest) + max(kept, sum(largest)) + sum(8 * need["parameters"] for need in needs.values())
    free = shutil.disk_usage(next(path for path in (log_dir, *log_dir.absolute().parents) if path.exists())).free
    text = f"{len(largest)} at once need about {memory / 1e9:.1f} GB of memory"
    print(f"{text} and up to {disk / 1e9:.2f} GB of disk, plus curves ({free / 1e9:.0f} free).", file=sys.stderr)
    if disk > free:
        advice = f"`-- --no-keep-checkpoint` drops the {kept / 1e9:.1f} GB that finished runs keep for --resume"
        print(f"warning: the disk may fill up. {advice}.", file=sys.stderr)
