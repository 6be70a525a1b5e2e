"""How a sweep ends. The counts and failures go to stdout, and the scores and the next command to stderr."""

import shlex
import statistics
import sys
from collections import Counter
from pathlib import Path

from onefile_rl.methods import groups, notes, pool
from onefile_rl.runs import read_run
from onefile_rl.scores import average, marked
from onefile_rl.scripts import BENCHMARK, python_command
from onefile_rl.sweep import state
from onefile_rl.sweep.attempts import ELSEWHERE
from onefile_rl.sweep.jobs import PAUSED, Job
from onefile_rl.tables import Cell, Table


def report_command(log_dir: Path) -> str:
    folder = f"./{log_dir}" if str(log_dir).startswith("-") else str(log_dir)
    return shlex.join([*python_command(BENCHMARK / "report.py"), folder, "--out", "report"])


def print_scores(folders: list[Path]) -> None:
    found = []
    for folder in folders:
        try:
            found.append(read_run(folder, tags=[]))
        except (OSError, ValueError) as error:
            print(f"unreadable: {folder}: {error}", file=sys.stderr)
    methods, rows = pool(found)[0], list[list[Cell]]()
    for env, label, runs in groups(methods):
        spread = statistics.stdev(float(run.result["return_mean"]) for run in runs) if len(runs) > 1 else None
        score, success = (marked(average(runs, key), runs) for key in ("return_mean", "success_rate"))
        rows.append([env, label, len(runs), score, spread, success])
    if rows:
        table = Table(["Environment", "Method", "Seeds", "Return", "SD", "Success"], rows, notes(methods))
        print(f"\n{table.without_empty_columns().plain()}\n", file=sys.stderr)


def summarise(jobs: list[Job], outcomes: dict[str, str], log_dir: Path) -> int:
    """Print the summary, and return the sweep's exit code. `outcomes` has the jobs that this process tried."""
    known, counts, folders, failures = dict[str, str](), Counter[str](), [], []
    for job in jobs:
        (folder, changes), record = state.standing(job, known), state.read_record(job)
        outcome = outcomes.get(job.name, record["state"])
        if folder:
            folders.append(folder)
            outcome = "finished"
        elif outcome == "failed":
            failures.append(f"failed with exit {record['code']}: {job}\n    {record['last_line']}")
            failures.append(f"    log: {record['log']}")
        elif outcome == "finished" and changes:
            outcome = "out of date"
            failures.append(f"out of date: {job}\n    changed since it began: {', '.join(changes[:5])}")
        elif outcome != "paused" and not (job.name in outcomes and outcome in ("not started", ELSEWHERE)):
            outcome = "unfinished"
        counts[outcome] += 1
    print_scores(list(dict.fromkeys(folders)))
    print("\n".join([", ".join(f"{count} {outcome}" for outcome, count in counts.items()), *failures]))
    if counts["paused"] or counts["not started"] or counts["out of date"]:
        print("Run the same command to go on.")
    sys.stdout.flush()
    if folders:
        print(f"For tables and figures: {report_command(log_dir)}", file=sys.stderr)
    return 1 if counts["failed"] else 0 if counts["finished"] + counts[ELSEWHERE] == len(jobs) else PAUSED
