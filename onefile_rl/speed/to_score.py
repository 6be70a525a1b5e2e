"""Time how long our fast presets, and the RL Zoo's tuned settings in the peers, take to reach a score.

    python benchmark/time_to_score.py                          # about 2.5 hours
    python benchmark/time_to_score.py CartPole-v1 --seeds 1

Each run is a process of its own on one core, with the compiler's cache empty. Its time runs from the command to the
first evaluation that has the score, less the time spent evaluating. Run it on a quiet machine.
SBX is optional: see docs/speed.md.
"""

import argparse
import importlib.util
import json
import math
import os
import statistics
import sys
import tempfile

from onefile_rl.scripts import module_command
from onefile_rl.speed.libraries import PACKAGES
from onefile_rl.speed.peers import run
from onefile_rl.speed.races import RACES
from onefile_rl.tables import Cell, Table

PEERS = ["SBX", "Stable-Baselines3"]


def seconds_to_score(env_id: str, runner: str, seed: int, limit: int) -> float:
    """Infinite if the run does not have the score within `limit` seconds."""
    command = [*module_command("onefile_rl.speed.races"), env_id, runner, str(seed), str(limit)]
    with tempfile.TemporaryDirectory() as cache:
        line, seconds, _ = run(command, cache)
    outcome = json.loads(line)
    seconds -= outcome["evaluating"]
    seconds = seconds if outcome["reached"] and seconds <= limit else math.inf
    print(f"{env_id}, {runner}, seed {seed}: {shown(seconds, limit)} s, score {outcome['best']:.0f}", file=sys.stderr)
    return seconds


def shown(seconds: float, limit: int) -> str:
    return f"{seconds:.0f}" if seconds < math.inf else f"over {limit}"


def times_sooner(ours: float, peers: list[float], limit: int) -> Cell:
    """If no peer has the score in time, only a lower bound is known."""
    if not peers or ours == math.inf:
        return None
    return min(peers) / ours if min(peers) < math.inf else f"over {math.floor(10 * limit / ours) / 10}"


def rows(env_id: str, times: dict[str, list[float]], limit: int) -> list[list[Cell]]:
    """Each runner's median, and for our scripts how many times sooner that is than the best peer's."""
    medians = {runner: statistics.median(seconds) for runner, seconds in times.items()}
    peers = [median for runner, median in medians.items() if runner in PEERS]
    table: list[list[Cell]] = []
    for runner, median in medians.items():
        each = ", ".join(shown(seconds, limit) for seconds in times[runner])
        sooner = None if runner in PEERS else times_sooner(median, peers, limit)
        table.append([env_id, RACES[env_id].score, runner, each, shown(median, limit), sooner])
    return table


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="env", help=f"of {', '.join(RACES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--limit", type=int, default=600, help="seconds after which a run is given up (default: 600)")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: those that are installed")
    options = parser.parse_args(argv)
    if set(options.envs) - set(RACES):
        parser.error(f"choose tasks from {', '.join(RACES)}")
    installed = [peer for peer in PEERS if importlib.util.find_spec(PACKAGES[peer])]
    if sys.platform == "linux":  # JAX has no setting for its threads.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    table = []
    try:
        for env_id in options.envs or RACES:
            runners = [*RACES[env_id].scripts, *(installed if options.peers is None else options.peers)]
            times = {
                runner: [seconds_to_score(env_id, runner, seed, options.limit) for seed in options.seeds]
                for runner in runners
            }
            table += rows(env_id, times, options.limit)
    except RuntimeError as error:
        parser.exit(1, f"{error}\n")
    print(Table(["Task", "Score", "Runner", "Seconds of each seed", "Median", "Times sooner"], table).markdown())
