"""Run scripts x environments x seeds x grids of flags, on this machine or as a Slurm job array.

    onefile-rl sweep smoke --log-dir runs --workers 2
    onefile-rl sweep --scripts ppo_lunarlander --seeds 1 2 3 --grid gamma 0.99 0.995 -- --preset fast

Flags after `--` go to every run. The same command again does only what is unfinished.
Exit codes: 0 nothing failed, 1 a run failed, 2 bad input, 75 paused.
"""

import argparse
import contextlib
import json
import os
import re
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from onefile_rl.sweep import checks, slurm, state
from onefile_rl.sweep.jobs import PAUSED, Job, freeze
from onefile_rl.sweep.suites import check_once, merge, plan, read_suite
from onefile_rl.sweep.summary import report_command, summarise
from onefile_rl.sweep.workers import Workers, usable_cores, visible_gpus
from onefile_rl.user_input import BadInput, exit_code


def parse_arguments(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "onefile-rl sweep", description=__doc__, formatter_class=formatter, allow_abbrev=False
    )
    add = parser.add_argument
    add("suite", nargs="?", type=Path, help="a TOML file, or a shipped suite's name; the flags below override it")
    add("--scripts", nargs="+", help="paths, or shipped scripts' names")
    add("--envs", nargs="+", help="environment ids")
    add("--seeds", nargs="+", type=int, help="default: each script's own")
    add("--grid", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help="a flag's values")
    add("--log-dir", type=Path, default=Path("runs"), help="parent of the run folders (default: runs)")
    add("--workers", type=int, help="runs at once (default: 1 here, and no limit on Slurm)")
    add("--gpus", nargs="*", help="GPU ids that the workers must use (default: any that are visible)")
    add("--dry-run", action="store_true", help="print the commands, and run nothing")
    add("--summary", action="store_true", help="print the scores and failures so far, and run nothing")
    add("--no-check", action="store_true", help="do not run `onefile-rl check` first; give each run one thread")
    add("--earlier-code", action="store_true", help="use the scripts as they were before their latest change")
    slurm.add_arguments(parser)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # so that -1e-3 is a value
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:split])
    if os.name != "posix":
        parser.error("sweeps need Linux or macOS; on Windows, use WSL")
    if options.workers is not None and options.workers < 1:
        parser.error("--workers must be at least 1")
    options.log_dir = options.log_dir.expanduser()
    return options, argv[split + 1 :]


def grid_value(text: str) -> Any:
    """`true`, `false` and `[64, 64]` mean what they do in a suite. The script parses anything else."""
    with contextlib.suppress(ValueError):
        if isinstance(value := json.loads(text.lower() if text in ("True", "False") else text), bool | list):
            return value
    return text


def with_earlier_code(jobs: list[Job], sources: dict[str, bytes]) -> list[Job]:
    """The jobs as an earlier sweep ran them, where their script has changed since. `sources` follows."""
    found = {(job.script, snapshot) for job in jobs if (snapshot := state.earlier_code(job))}
    snapshots = dict(sorted(found, key=lambda pair: os.path.getmtime(pair[1])))  # the newest of each script
    if not snapshots:
        raise BadInput("--earlier-code: none of these runs was begun in this --log-dir with other code")
    for script, snapshot in snapshots.items():
        print(f"In place of {script}: {snapshot}", file=sys.stderr)
        sources[script] = snapshot.read_bytes()
    for job in (job for job in jobs if job.script in snapshots):
        job.snapshot = os.path.abspath(snapshots[job.script])
    return [job.named(sources[job.script]) for job in jobs]


def left_to_do(jobs: list[Job]) -> list[Job]:
    """The jobs with no current result. Says why any that had one must train again."""
    known, todo, changes, edited = dict[str, str](), [], Counter[str](), Counter[str]()
    for job in jobs:
        standing = state.standing(job, known)
        if not standing.folder:
            todo.append(job)
            changes.update(standing.changes[:1])
            if not job.snapshot and not job.file(".json").exists() and state.earlier_code(job):
                edited[job.script] += 1
    print(f"{len(jobs)} runs, of which {len(jobs) - len(todo)} are finished.", file=sys.stderr)
    for name, count in changes.items():
        print(f"{count} are out of date, since this has changed: {name}", file=sys.stderr)
    for script, count in edited.items():
        news = f"The code of {script} has changed, so {count} runs start anew, and their old folders stay."
        print(f"{news} To go on with those instead, add --earlier-code.", file=sys.stderr)
    return todo


def sweep(options: argparse.Namespace, extra: list[str]) -> int:
    check_once([flag for flag, *_ in options.grid])
    slurm.check_options(options, submitting=not (options.dry_run or options.summary))
    overrides = {key: getattr(options, key) for key in ("scripts", "envs", "seeds") if getattr(options, key)}
    overrides["grid"] = {flag: [grid_value(value) for value in values] for flag, *values in options.grid}
    blocks, log_dir = read_suite(options.suite) if options.suite else [{}], options.log_dir
    jobs, sources = plan([merge(block, overrides) for block in blocks], extra, log_dir)
    if options.earlier_code:
        jobs = with_earlier_code(jobs, sources)
    if options.gpus_per_run or (options.gpus and not options.slurm):  # so that a run without its GPU fails at once
        for job in (job for job in jobs if "device" not in job.given):
            job.local = ["--device", "cuda"]
    todo = left_to_do(jobs)
    if options.summary or not todo:
        return 0 if options.dry_run else summarise(jobs, {}, log_dir)

    needs = {job.name: dict[str, Any]() for job in todo} if options.no_check else checks.check(todo)
    workers = min(options.workers or (len(todo) if options.slurm else 1), len(todo))
    checks.announce(todo, needs, workers, log_dir, here=not options.slurm)
    cores = max(1, usable_cores() // min(options.workers or 1, len(jobs)))
    share = options.cpus_per_run if options.slurm else cores
    for job in todo:  # A script that wants fewer threads keeps to them, and a --threads of the user's comes later.
        job.local += ["--threads", *(state.first_threads(job) or [str(min(share, needs[job.name].get("threads", 1)))])]
    if options.dry_run:
        print("\n".join(shlex.join(job.command()) for job in todo))
        return 0
    snapshots = {script: freeze(script, source, log_dir) for script, source in sources.items()}
    for job in todo:
        job.snapshot = snapshots[job.script]
    if not options.slurm:
        with Workers(workers, visible_gpus() if options.gpus is None else options.gpus) as here:
            return summarise(jobs, here.run(todo), log_dir)

    code = slurm.submit(todo, options)
    if slurm.waits(options):
        return summarise(jobs, {}, log_dir)
    if not code:
        print("The same command with --summary shows the scores and failures so far.", file=sys.stderr)
        print(f"For tables and figures: {report_command(log_dir)}", file=sys.stderr)
    return code


def main(argv: list[str]) -> int:
    try:
        return exit_code(lambda: sweep(*parse_arguments(argv)))
    except KeyboardInterrupt:
        return PAUSED
