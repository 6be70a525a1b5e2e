"""What a sweep asks its scripts with --dry-run: are the flags good, and is a finished run still theirs?"""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from onefile_rl.flags import flag_name
from onefile_rl.runs import STARTS, read_json, read_origin
from onefile_rl.sweep.jobs import Job
from onefile_rl.user_input import BadInput

PROCESS_BYTES = 6e8  # Python, torch and an environment, before any replay
KEPT_BYTES = 1e8  # a finished run keeps a smaller state than this as final.pt


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ask(jobs: dict[Hashable, Job], log_dir: Path, strict: bool) -> dict[Hashable, dict[str, Any]]:
    """Each script's answer, which is empty if it gave none. If strict, a refusal ends the sweep."""

    def answer(job: Job) -> dict[str, Any]:
        flags = [f"--log-dir={log_dir}", "--dry-run", "--device", "cpu"]  # a login node may have no GPU
        options: dict[str, Any] = {"capture_output": True, "text": True, "errors": "replace", "env": job.environment()}
        process = subprocess.run([*job.command(), *flags], **options)
        if strict and process.returncode == 2:
            raise BadInput(f"{job}\n{process.stderr.strip()}")
        try:
            return dict(json.loads(process.stdout.strip().rpartition("\n")[2]))
        except (ValueError, TypeError):  # If the script is broken, its runs will say how.
            return {}

    with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
        return dict(zip(jobs, pool.map(answer, jobs.values()), strict=True))


def finished(jobs: list[Job], log_dir: Path) -> set[str]:
    """The names of the jobs whose scripts would say that they have finished.

    A job's name covers its script and flags. Only a run that also rests on the user's modules or on a file to start
    from needs a question, and one question does for all that rest on the same.
    """
    done, doubts, questions = set(), {}, dict[Hashable, Job]()
    for job in jobs:
        if not (folder := job.finished_folder(log_dir)):
            continue
        try:
            origin = read_origin(folder)
            config = read_json(folder / "config.json") if origin else {}
        except (OSError, ValueError):
            continue
        if "precision" in config and job.status(log_dir).get("device") != job.device:
            continue  # The precision follows the device, and is in the hash.
        if origin and (origin["start"] or any(path != folder / "script.py" for path in folder.rglob("*.py"))):
            files = [job.given.get(flag_name(name)) for name in (*STARTS, "config")]
            key = json.dumps([job.script, origin, files])
            doubts[job.name] = key, origin
            questions.setdefault(key, job)
        else:
            done.add(job.name)
    if questions:
        print("Checking the modules and files that finished runs used...", file=sys.stderr)
    answers = ask(questions, log_dir, strict=False)
    return done | {name for name, (key, origin) in doubts.items() if origin.items() <= answers[key].items()}


def check(jobs: list[Job], log_dir: Path) -> dict[str, dict[str, Any]]:
    """What each job needs, by name. A script checks each set of flags once, on its first environment."""
    firsts: dict[Hashable, Job] = {}
    for job in jobs:
        firsts.setdefault((job.script, *job.settings), job)
    print(f"Checking {len(firsts)} sets of flags...", file=sys.stderr)
    answers, owners = ask(firsts, log_dir, strict=True), dict[str, Job]()
    for key, job in firsts.items():
        if (folder := answers[key].get("folder")) and owners.setdefault(folder, job) is not job:
            print(f"warning: these are the same run:\n    {owners[folder]}\n    {job}", file=sys.stderr)
    return {job.name: answers[job.script, *job.settings] for job in jobs}


def announce(jobs: list[Job], needs: dict[str, dict[str, Any]], workers: int, log_dir: Path) -> None:
    if not all(needs.values()):
        print("The memory and disk that the sweep needs are unknown.", file=sys.stderr)
        return
    # A state holds the replay and four copies of the weights. A checkpoint exists twice while it is replaced.
    states = [needs[job.name]["replay_bytes"] + 16 * needs[job.name]["parameters"] for job in jobs]
    kept = [size for job, size in zip(jobs, states, strict=True) if size < KEPT_BYTES or "keep-checkpoint" in job.given]
    largest = sorted(states, reverse=True)[:workers]
    memory = sum(largest) + PROCESS_BYTES * len(largest)
    disk = 2 * sum(largest) + sum(kept) + sum(8 * need["parameters"] for need in needs.values())
    free = shutil.disk_usage(next(path for path in (log_dir, *log_dir.absolute().parents) if path.exists())).free
    available = psutil.virtual_memory().available
    text = f"{len(largest)} at once need about {memory / 1e9:.1f} GB of memory ({available / 1e9:.1f} free here)"
    print(f"{text} and {disk / 1e9:.2f} GB of disk, plus curves ({free / 1e9:.0f} free).", file=sys.stderr)
