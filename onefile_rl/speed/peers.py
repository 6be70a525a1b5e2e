"""Time each script beside its fastest peer, on the same settings and cores. Run it on a quiet machine.

    python benchmark/speed.py                                  # every script
    python benchmark/speed.py ppo_lunarlander --repeats 3
    python benchmark/speed.py --device cuda -- --compile        # flags after -- go to our scripts
    python benchmark/speed.py --against 06c7a27                 # the peer is the same script at that commit
    python benchmark/speed.py --count                          # no timing: does each peer do the same arithmetic?

Every measurement is a process of its own, and ours and the peers' take turns. The limit is what this machine could do
with no overhead at all: the environment alone, plus the networks' arithmetic at its best float32 matrix rate.
Stable-Baselines3 and sb3-contrib are in requirements-dev.txt. SBX and tianshou are optional: see docs/speed.md.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from onefile_rl.flags import as_flags
from onefile_rl.scripts import ALGOS, module_command
from onefile_rl.speed.cases import CASES, Case, script_of
from onefile_rl.tables import Cell, Table

WORKER = module_command("onefile_rl.speed.worker")
Turns = list[tuple[float, float]]  # steps a second and peak MB, for each turn


def run(command: list[str], cache: str | None = None) -> tuple[str, float, float]:
    """A process's last line of output, its seconds, and its peak memory in MB."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        start, environment = time.monotonic(), os.environ | ({"TORCHINDUCTOR_CACHE_DIR": cache} if cache else {})
        process = subprocess.Popen(command, stdout=out, stderr=err, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, seconds = os.waitstatus_to_exitcode(status), time.monotonic() - start
        out.seek(0), err.seek(0)
        if process.returncode:
            raise RuntimeError(err.read().strip().rpartition("\n")[2])
        return (
            out.read().strip().rpartition("\n")[2],
            seconds,
            usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
        )


def time_ours(script: Path, case: Case, options: argparse.Namespace, extra: list[str]) -> tuple[float, float]:
    """Steps a second, and peak memory. Where the whole run is timed, the compiler's cache starts empty."""
    # The last step is then logged before the final state is saved.
    settings = case.settings | {"total_timesteps": case.steps, "log_every": math.gcd(case.warm_up, case.steps)}
    settings |= {"threads": options.threads, "device": options.device}
    settings |= {"eval_every": 0, "eval_episodes": 1, "eval_max_steps": 1}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(script), *as_flags(settings), *extra, "--log-dir", f"{folder}/runs"]
        line, seconds, memory = run(command, None if case.warm_up else f"{folder}/cache")
        if not case.warm_up:
            return json.loads(line)["steps"] / seconds, memory
        rows = [line.split(",") for line in next(Path(folder).glob("runs/*/metrics.csv")).read_text().splitlines()]
        times = [(int(step), float(clock)) for step, clock, tag, _ in rows if tag == "charts/SPS"]
        first, *_, last = [each for each in times if each[0] >= case.warm_up]
        return (last[0] - first[0]) / (last[1] - first[1]), memory


def time_worker(name: str, role: str, options: argparse.Namespace) -> tuple[float, float]:
    line, seconds, memory = run([*WORKER, name, role, str(options.threads), options.device])
    whole_run = role != "limit" and not CASES[name].warm_up
    return CASES[name].steps / seconds if whole_run else float(line), memory


def time_commit(name: str, options: argparse.Namespace, extra: list[str]) -> tuple[float, float]:
    file = f"{script_of(name)}.py"
    shown = subprocess.run(["git", "show", f"{options.against}:algos/{file}"], cwd=ALGOS, capture_output=True)
    if shown.returncode:
        raise RuntimeError(shown.stderr.decode().strip())
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder) / file
        script.write_bytes(shown.stdout)
        return time_ours(script, CASES[name], options, extra)


def measure(name: str, options: argparse.Namespace, extra: list[str]) -> list[Cell]:
    case, ours = CASES[name], []
    peers: dict[str, Turns] = {peer: [] for peer in ([options.against] if options.against else case.peers)}
    for _ in range(options.repeats):
        ours.append(time_ours(ALGOS / f"{script_of(name)}.py", case, options, extra))
        for peer, turns in list(peers.items()):
            try:
                turns.append(time_commit(name, options, extra) if options.against else time_worker(name, peer, options))
            except RuntimeError as error:
                print(f"{name}: {peer} did not run: {error}", file=sys.stderr)
                del peers[peer]
        peers = contenders(peers)
    limit = None if options.against else time_worker(name, "limit", options)[0]
    return row(name, ours, peers, limit)


def count(name: str, options: argparse.Namespace) -> list[Cell]:
    """Millions of operations a step, ours beside the first peer's. Those of SBX, in JAX, cannot be counted."""
    peer = CASES[name].peers[0]
    line, _, _ = run([*WORKER, name, peer, str(options.threads), options.device, "count"])
    ours, theirs = (float(word) / 1e6 for word in line.split())
    return [name, peer, ours, theirs, theirs / ours]


def contenders(peers: dict[str, Turns]) -> dict[str, Turns]:
    """The peers that are worth another turn: those that have reached two thirds of the best speed."""
    speeds = {peer: max(turns)[0] for peer, turns in peers.items()}
    return {peer: turns for peer, turns in peers.items() if speeds[peer] >= 2 / 3 * max(speeds.values())}


def row(name: str, ours: Turns, peers: dict[str, Turns], limit: float | None) -> list[Cell]:
    """Median speeds and peak memories, ours beside those of the fastest peer."""

    def speed(turns: Turns) -> float:
        return statistics.median(each for each, _ in turns)

    def memory(turns: Turns) -> int:
        return round(max(each for _, each in turns))

    best = max(peers, key=lambda peer: speed(peers[peer]), default=None)
    theirs = [speed(peers[best]), speed(ours) / speed(peers[best]), memory(peers[best])] if best else [None] * 3
    return [name, best, speed(ours), *theirs[:2], limit, limit and speed(ours) / limit, memory(ours), theirs[2]]


def main(argv: list[str]) -> None:
    scripts = list(dict.fromkeys(map(script_of, CASES)))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", metavar="script", help=f"of {', '.join(scripts)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=1, help="turns for each side; the median is shown")
    parser.add_argument("--device", default="cpu", help="for both sides, such as cuda or mps")
    parser.add_argument("--against", metavar="COMMIT", help="compare with our own scripts at this commit")
    parser.add_argument("--count", action="store_true", help="count each side's arithmetic, and time nothing")
    split = argv.index("--") if "--" in argv else len(argv)
    options, extra = parser.parse_args(argv[:split]), argv[split + 1 :]
    if set(options.scripts) - set(scripts) or min(options.threads, options.repeats) < 1:
        parser.error(f"choose scripts from {', '.join(scripts)}, and at least one thread and repeat")
    if hasattr(os, "sched_setaffinity") and options.device == "cpu":  # JAX and the emulators take every core they see.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    columns = ["Script", "Peer", "Steps/s", "Peer's", "Ratio", "Limit", "Share of limit", "MB", "Peer's MB"]
    names = [name for name in CASES if script_of(name) in (options.scripts or scripts)]
    try:
        if options.count:
            columns = ["Script", "Peer", "MFLOP a step", "Peer's", "Peer's over ours"]
            rows = [count(name, options) for name in names if CASES[name].peers]
        else:
            rows = [measure(name, options, extra) for name in names]
    except RuntimeError as error:
        parser.exit(1, f"{error}\n")
    print(Table(columns, rows).without_empty_columns().markdown())
