"""A sweep as a Slurm job array. `submit` queues it, and each task runs this file on its own job."""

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
import time
from dataclasses import asdict
from pathlib import Path

from onefile_rl.sweep.jobs import IN_USE, PAUSED, Job
from onefile_rl.user_input import BadInput

MAX_ARRAY = 1000  # Slurm's default limit is 1001
MAX_STALLS = 2  # restarts in a row without progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("on a cluster").add_argument
    add("--slurm", action="store_true", help="submit a job array with sbatch")
    add("--partition")
    add("--time", help="time limit of one attempt, as sbatch takes it; a longer run is requeued")
    add("--gpus-per-run", type=int, default=0)
    add("--cpus-per-run", type=int, default=1)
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


def check_options(options: argparse.Namespace) -> None:
    if not (options.dry_run or options.summary) and not shutil.which("sbatch"):
        raise BadInput("--slurm needs sbatch, which is not on the PATH")
    if options.cpus_per_run < 1 or options.gpus_per_run < 0 or not 0 < options.warn_seconds < 2**16:
        raise BadInput("--cpus-per-run, --gpus-per-run or --warn-seconds is out of range")
    if options.time and 0 < seconds(options.time) < options.warn_seconds + 60:  # Slurm may warn a minute early
        raise BadInput(f"--time {options.time} must be at least a minute more than --warn-seconds")


def submit(jobs: list[Job], options: argparse.Namespace) -> int:
    log_dir = options.log_dir.absolute()
    for start in range(0, len(jobs), MAX_ARRAY):
        part = jobs[start : start + MAX_ARRAY]
        folder = Path(tempfile.mkdtemp(prefix="slurm-", dir=log_dir / "sweep"))
        (folder / "jobs.json").write_text(json.dumps([asdict(job) for job in part]))
        task = shlex.join([sys.executable, "-P", "-m", __name__, str(folder / "jobs.json"), str(log_dir)])
        (folder / "job.sh").write_text(f"#!/bin/sh\nexec {task}\n", encoding="utf-8")
        command = ["sbatch", "--job-name=onefile-rl", "--requeue", f"--signal=B:USR1@{options.warn_seconds}"]
        command += [f"--array=0-{len(part) - 1}" + (f"%{options.workers}" if options.workers else "")]
        command += ["--open-mode=append", f"--output={str(folder).replace('%', '%%')}/%a.log"]
        command += [f"--cpus-per-task={options.cpus_per_run}"]
        command += [f"--{name}={value}" for name in ("partition", "time") if (value := getattr(options, name))]
        command += [f"--gres=gpu:{options.gpus_per_run}"] if options.gpus_per_run else []
        if subprocess.run([*command, *options.sbatch, str(folder / "job.sh")]).returncode:
            return 1
    print(f"Each run's log is in {log_dir / 'sweep'}.")
    return 0


def run_task(job: Job, log_dir: Path) -> int:
    """Run one attempt. On the warning, pause the run and requeue it, unless restarts have stopped helping."""
    received: list[int] = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        signal.signal(number, lambda which, _: received.append(which))
    process = job.start(log_dir, {})
    while process.poll() is None and not received:
        time.sleep(0.2)
    process.terminate()  # Only once: a second SIGTERM would end a run that is saving.
    code = process.wait()
    if code == IN_USE:  # The record is the holder's to write.
        print(f"error: another process holds this run, so it was not done: see {job.log(log_dir)}", file=sys.stderr)
        return IN_USE
    if not (code == PAUSED or (received and code < 0)):
        job.record(log_dir, "failed" if code else "finished", code=code)
        return code

    restarted, before = int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0, job.status(log_dir)
    step = max([before.get("step", 0), *map(int, re.findall(r"paused at step (\d+)", job.output(log_dir)))])
    stalls = before.get("stalls", 0) + 1 if restarted and step == before.get("step", 0) else 0
    if stalls >= MAX_STALLS:
        with job.log(log_dir).open("a") as log:
            print(f"error: no progress past step {step} in {stalls} restarts; raise --time", file=log)
        job.record(log_dir, "failed", code=1, step=step)
        return 1
    job.record(log_dir, "paused", code=code, step=step, stalls=stalls)
    if signal.SIGUSR1 in received:  # Not $SLURM_JOB_ID: for the last task that is the whole array.
        task = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
        subprocess.run(["scontrol", "requeue", task])
    return PAUSED


if __name__ == "__main__":
    planned = json.loads(Path(sys.argv[1]).read_bytes())[int(os.environ["SLURM_ARRAY_TASK_ID"])]
    sys.exit(run_task(Job(**planned), Path(sys.argv[2])))
