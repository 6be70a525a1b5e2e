"""How a sweep ends. The counts and failures go to stdout, and the scores and the next command to stderr."""

import shlex
import sys
from collections import Counter
from pathlib import Path

from onefile_rl.methods import pool
from onefile_rl.report import scores
from onefile_rl.runs import read_run
from onefile_rl.scripts import BENCHMARK
from onefile_rl.sweep.jobs import PAUSED, Job


def recorded_states(jobs: list[Job], finished: set[str], log_dir: Path) -> dict[str, str]:
    """By name, for jobs that this process did not run."""
    last = {job.name: job.status(log_dir).get("state") for job in jobs}
    ended = {name: str(state) if state in ("failed", "paused") else "unfinished" for name, state in last.items()}
    return ended | dict.fromkeys(finished, "finished")


def report_command(log_dir: Path) -> str:
    paths = Path(sys.executable), BENCHMARK / "report.py"
    words = [f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else str(path) for path in paths]
    folder = f"./{log_dir}" if str(log_dir).startswith("-") else str(log_dir)
    return shlex.join([*words, folder, "--out", "report"])


def print_scores(folders: list[Path]) -> None:
    runs = []
    for folder in folders:
        try:
            runs.append(read_run(folder, tags=[]))
        except (OSError, ValueError) as error:
            print(f"unreadable: {folder}: {error}", file=sys.stderr)
    if runs:
        table = scores.results_table(pool(runs)[0]).only(scores.BRIEF_COLUMNS)
        print(f"\n{table.without_empty_columns().plain()}\n", file=sys.stderr)


def summarise(jobs: list[Job], states: dict[str, str], log_dir: Path) -> int:
    """Print the summary, and return the sweep's exit code."""
    folders = [job.finished_folder(log_dir) for job in jobs if states[job.name] == "finished"]
    uses = Counter(filter(None, folders))
    print_scores(list(uses))
    counts = Counter(states.values())
    if repeats := uses.total() - len(uses):
        counts["finished"] -= repeats
        counts["the same run as another"] = repeats
    print(", ".join(f"{count} {state}" for state, count in counts.items()))
    for job in (job for job in jobs if states[job.name] == "failed"):
        status = job.status(log_dir)
        print(f"failed with exit {status['code']}: {job}\n    {status['last_line']}\n    log: {job.log(log_dir)}")
    if counts["paused"] or counts["not started"]:
        print("Run the same command to go on.")
    sys.stdout.flush()
    if uses:
        print(f"For tables and figures: {report_command(log_dir)}", file=sys.stderr)
    return 1 if counts["failed"] else PAUSED if counts["paused"] or counts["not started"] or counts["unfinished"] else 0
