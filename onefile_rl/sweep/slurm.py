"""Slurm job arrays: submitting them, and requeueing a task that has paused."""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onefile_rl.scripts import module_command
from onefile_rl.sweep import state
from onefile_rl.sweep.jobs import PAUSED, Job
from onefile_rl.sweep.workers import Workers
from onefile_rl.user_input import BadInput

MAX_ARRAY = 1000  # Slurm's default limit is 1001
MAX_STALLS = 2  # restarts in a row without progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on a cluster").add_argument
    add("--slurm", action="store_true", help="submit a job array with sbatch")
    add("--partition", help="as sbatch takes it")
    add("--time", help="time limit of one attempt, as sbatch takes it; a longer run is requeued")
    add("--gpus-per-run", type=int, default=0, help="0 or 1 (default: 0)")
    add("--cpus-per-run", type=int, default=1, help="(default: 1)")
    add("--warn-seconds", type=int, default=300, help="save and requeue this long before the limit (default: 300)")
    add("--sbatch", action="append", default=[], metavar="=OPTION", help="such as --sbatch=--mem=10G; repeatable")


def seconds(limit: str) -> int:
    """Slurm's forms: minutes[:seconds], hours:minutes:seconds, and days-hours[:minutes[:seconds]]."""
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", limit):
        raise BadInput(f"--time {limit} is not a Slurm time, such as 90, 4:00:00 or 2-0")
    days, _, clock = limit.rpartition("-")
    parts = [int(part) for part in clock.split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return 86400 * int(days or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


def check_options(options: argparse.Namespace, submitting: bool) -> None:
    if options.gpus_per_run > 1:
        raise BadInput("a run uses one GPU, so --gpus-per-run must be 0 or 1: more would be reserved and stand idle")
    if not options.slurm:
        return
    if submitting and not shutil.which("sbatch"):
        raise BadInput("--slurm needs sbatch, which is not on the PATH")
    if options.cpus_per_run < 1 or options.gpus_per_run < 0 or not 0 < options.warn_seconds < 2**16:
        raise BadInput("--cpus-per-run, --gpus-per-run or --warn-seconds is out of range")
    if options.time and 0 < seconds(options.time) < options.warn_seconds + 60:  # Slurm may warn a minute early
        raise BadInput(f"--time {options.time} must be at least a minute more than --warn-seconds")


def submit_array(module: str, plan: Any, tasks: int, options: argparse.Namespace, parent: Path) -> int:
    """Queue tasks that each run `python -m module PLAN`, where that file has `plan` as JSON. Gives sbatch's code."""
    folder = Path(tempfile.mkdtemp(prefix="slurm-", dir=parent.absolute()))
    (folder / "plan.json").write_text(json.dumps(plan))
    task = shlex.join([*module_command(module), str(folder / "plan.json")])
    (folder / "job.sh").write_text(f"#!/bin/sh\nexec {task}\n", encoding="utf-8")
    command = ["sbatch", "--job-name=onefile-rl", "--requeue", f"--signal=B:USR1@{options.warn_seconds}"]
    command += [f"--array=0-{tasks - 1}" + (f"%{options.workers}" if options.workers else "")]
    command += ["--open-mode=append", f"--output={str(folder).replace('%', '%%')}/%a.log"]
    command += [f"--cpus-per-task={options.cpus_per_run}"]
    command += [f"--{name}={value}" for name in ("partition", "time") if (value := getattr(options, name))]
    command += ["--gres=gpu:1"] if options.gpus_per_run else []
    return subprocess.run([*command, *options.sbatch, str(folder / "job.sh")]).returncode


def submit(jobs: list[Job], options: argparse.Namespace) -> int:
    for start in range(0, len(jobs), MAX_ARRAY):
        part = [asdict(job) for job in jobs[start : start + MAX_ARRAY]]
        if submit_array("onefile_rl.sweep.task", part, len(part), options, options.log_dir / "sweep"):
            return 1
    print(f"Each run's log is in {options.log_dir / 'sweep'}.")
    return 0


def waits(options: argparse.Namespace) -> bool:
    return bool({"--wait", "-W"} & set(options.sbatch))


def requeue_if_due(signals: list[int]) -> None:
    """After a pause, ask to run again if the time is nearly up or the task is preempted, but not if it is cancelled.

    Preemption and scancel both send SIGTERM. Slurm takes a task that ends within its grace time to be done.
    """
    # Not $SLURM_JOB_ID: for the last task that is the whole array.
    task = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if signal.SIGUSR1 not in signals:
        query = ["squeue", "--noheader", f"--jobs={task}", "--Format=State,PreemptTime"]
        words = subprocess.run(query, capture_output=True, text=True).stdout.split()
        if words[:1] != ["RUNNING"] or words[1:] in ([], ["N/A"], ["None"]):
            return
    subprocess.run(["scontrol", "requeue", task])


def saved_step(folder: Path | None) -> int:
    if not folder or not zipfile.is_zipfile(folder / "checkpoint.pt"):
        return 0
    import torch  # It is slow to load, and only a task that has run out of time needs it.

    return int(torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True, mmap=True)["steps"])


def restarted() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def stalled(job: Job) -> bool:
    """Count a pause at the time limit. Once restarts have stopped helping, the job is marked as failed."""
    record = state.read_record(job)
    step = saved_step(state.folder_of(job, record))
    stalls = record.get("stalls", 0) + 1 if restarted() and step == record.get("step") else 0
    state.write_record(job, step=step, stalls=stalls)
    if stalls >= MAX_STALLS:
        cause = f"error: no progress past step {step} in {stalls} restarts; raise --time"
        state.write_record(job, state="failed", code=1, last_line=cause)
        print(cause, file=sys.stderr)
    return bool(stalls >= MAX_STALLS)


def after_pause(workers: Workers) -> int:
    """A paused task's exit code, once it has asked to run again if that is due."""
    if signal.SIGUSR1 in workers.signals and any(map(stalled, workers.interrupted)):
        return 1
    requeue_if_due(workers.signals)
    return PAUSED
