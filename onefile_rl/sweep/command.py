"""Run scripts x environments x seeds x grids of flags, on this machine or as a Slurm job array.

    python benchmark/sweep.py benchmark/suites/smoke.toml --log-dir runs --workers 2
    python benchmark/sweep.py --scripts ppo_lunarlander --seeds 1 2 3 --grid gamma 0.99 0.995 -- --preset fast

Flags after `--` go to every run. The same command again does only what is unfinished.
Exit codes: 0 nothing failed, 1 a run failed, 2 bad input, 75 paused.
"""

import argparse
import contextlib
import ctypes
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

from tqdm import tqdm

from onefile_rl.sweep import dry_runs, slurm
from onefile_rl.sweep.jobs import IN_USE, PAUSED, Job, check_once, freeze, merge, plan, read_suite
from onefile_rl.sweep.summary import recorded_states, report_command, summarise
from onefile_rl.user_input import BadInput


def parse_arguments(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    add = parser.add_argument
    add("suite", nargs="?", type=Path, help="a TOML file, or a shipped suite's name; the flags below override it")
    add("--scripts", nargs="+", help="paths, or shipped scripts' names")
    add("--envs", nargs="+", help="environment ids")
    add("--seeds", nargs="+", type=int)
    add(
        "--grid", nargs="+", action="append", default=[], metavar=("FLAG", "VALUE"), help="values of a flag; repeatable"
    )
    add("--log-dir", type=Path, default=Path("runs"), help="parent of the run folders (default: runs)")
    add("--workers", type=int, help="runs at once (default: 1 here, and no limit on Slurm)")
    add("--gpus", nargs="*", help="GPU ids that the workers must use (default: any that are visible)")
    add("--dry-run", action="store_true", help="print the commands, and run nothing")
    add("--summary", action="store_true", help="print the scores and failures so far, and run nothing")
    add("--no-check", action="store_true", help="do not have scripts check their flags first; give each one thread")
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


def visible_gpus() -> list[str]:
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return [gpu for gpu in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if gpu]
    if not shutil.which("nvidia-smi"):
        return []
    return re.findall(r"(?m)^GPU (\d+):", subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout)


def pause_if_orphaned() -> None:
    ctypes.CDLL(None).prctl(1, signal.SIGTERM)  # PR_SET_PDEATHSIG


def run_here(jobs: list[Job], workers: int, gpus: list[str], log_dir: Path) -> dict[str, str]:
    """Each job's state at the end, by name. A signal pauses the runs, and a second Ctrl-C kills them."""
    waiting, states, signals = deque(jobs), dict.fromkeys((job.name for job in jobs), "not started"), []
    asked_to_pause = False
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # unless under nohup
            signal.signal(number, lambda received, _: signals.append(received))
    options = {"start_new_session": True, "preexec_fn": pause_if_orphaned if sys.platform == "linux" else None}
    with tqdm(
        total=len(jobs), unit="run", mininterval=0.5 if sys.stderr.isatty() else 60, miniters=0, smoothing=0
    ) as bar:
        while running or (waiting and not signals):
            for slot in set(range(workers)) - set(running):
                if waiting and not signals:
                    job, gpu = waiting.popleft(), {"CUDA_VISIBLE_DEVICES": gpus[slot % len(gpus)]} if gpus else {}
                    running[slot] = job, job.start(log_dir, gpu, **options)
            time.sleep(0.2)
            if signals and not asked_to_pause:  # Only once: a second SIGTERM would end a run that is saving.
                asked_to_pause = True
                for _, process in running.values():
                    process.terminate()
            for slot, (job, process) in list(running.items()):
                if signals.count(signal.SIGINT) > 1:
                    process.kill()
                if (code := process.poll()) is None:
                    continue
                del running[slot]
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)  # whatever it left behind
                if code == IN_USE and states[job.name] == "not started":
                    states[job.name] = "running elsewhere"
                    waiting.append(job)  # Look once more, at the end.
                    continue
                known = {0: "finished", PAUSED: "paused", IN_USE: "running elsewhere"}
                states[job.name] = known.get(code, "paused" if signals and code < 0 else "failed")
                if code != IN_USE:
                    job.record(log_dir, states[job.name], code=code)
                bar.update()
            shares = [re.findall(r"(\d{1,3}%)\|", job.output(log_dir, 10_000)) or ["0%"] for job, _ in running.values()]
            bar.set_postfix_str("pausing" if signals else " ".join(each[-1] for each in shares), refresh=False)
            bar.update(0)
    return states


def sweep(options: argparse.Namespace, extra: list[str]) -> int:
    check_once([flag for flag, *_ in options.grid])
    overrides = {key: getattr(options, key) for key in ("scripts", "envs", "seeds") if getattr(options, key)}
    overrides["grid"] = {flag: [grid_value(value) for value in values] for flag, *values in options.grid}
    blocks = read_suite(options.suite) if options.suite else [{}]
    jobs, sources = plan([merge(block, overrides) for block in blocks], extra)
    log_dir: Path = options.log_dir
    if options.slurm:
        slurm.check_options(options)
    if options.gpus_per_run or (options.gpus and not options.slurm):  # so that a run without its GPU fails at once
        for job in (job for job in jobs if "device" not in job.given):
            job.local = ["--device", "cuda"]
    finished = dry_runs.finished(jobs, log_dir)
    todo = [job for job in jobs if job.name not in finished]
    print(f"{len(jobs)} runs, of which {len(finished)} are finished.", file=sys.stderr)
    if options.summary or not todo:
        return 0 if options.dry_run else summarise(jobs, recorded_states(jobs, finished, log_dir), log_dir)

    needs = {job.name: dict[str, Any]() for job in todo} if options.no_check else dry_runs.check(todo, log_dir)
    workers = min(options.workers or (len(todo) if options.slurm else 1), len(todo))
    dry_runs.announce(todo, needs, workers, log_dir)
    # The share must not depend on what is left to do: a run resumed with other threads would not repeat exactly.
    cores = max(1, dry_runs.usable_cores() // min(options.workers or 1, len(jobs)))
    share = options.cpus_per_run if options.slurm else cores
    for job in todo:  # A script that wants fewer threads keeps to them, and a --threads of the user's comes later.
        job.local += [f"--log-dir={log_dir}", "--threads", str(min(share, needs[job.name].get("threads", 1)))]
    if options.dry_run:
        print("\n".join(shlex.join(job.command()) for job in todo))
        return 0
    freeze(todo, sources, log_dir)
    if not options.slurm:
        states = run_here(todo, workers, visible_gpus() if options.gpus is None else options.gpus, log_dir)
        return summarise(jobs, dict.fromkeys(finished, "finished") | states, log_dir)

    code = slurm.submit(todo, options)
    if {"--wait", "-W"} & set(options.sbatch):
        summarise(jobs, recorded_states(jobs, dry_runs.finished(jobs, log_dir), log_dir), log_dir)
    elif not code:
        print("The same command with --summary shows the scores and failures so far.", file=sys.stderr)
        print(f"For tables and figures: {report_command(log_dir)}", file=sys.stderr)
    return code


def main(argv: list[str]) -> int:
    try:
        return sweep(*parse_arguments(argv))
    except (BadInput, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except UnicodeEncodeError as error:
        print(f"error: this locale cannot write {error.object[error.start]!a}: set PYTHONUTF8=1", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return PAUSED
