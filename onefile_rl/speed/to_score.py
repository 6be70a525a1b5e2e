"""Time how long our fast presets, and the RL Zoo's tuned settings in the peers, take to reach a score.

    python benchmark/time_to_score.py                          # about two hours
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


def seconds_to_score(env_id: str, runner: str, seed: int) -> float:
    """Infinite if the run ends without the score."""
    with tempfile.TemporaryDirectory() as cache:
        line, seconds, _ = run([*module_command("onefile_rl.speed.races"), env_id, runner, str(seed)], cache)
    outcome = json.loads(line)
    seconds = seconds - outcome["evaluating"] if outcome["reached"] else math.inf
    print(f"{env_id}, {runner}, seed {seed}: {seconds:.0f} s", file=sys.stderr)
    return seconds


def rows(env_id: str, times: dict[str, list[float]]) -> list[list[Cell]]:
    """Each runner's median, and for our scripts how many times sooner that is than the best peer's."""
    medians = {runner: statistics.median(seconds) for runner, seconds in times.items()}
    best = min((median for runner, median in medians.items() if runner in PEERS), default=math.inf)
    table: list[list[Cell]] = []
    for runner, median in medians.items():
        each = ", ".join(f"{seconds:.0f}" if seconds < math.inf else "never" for seconds in times[runner])
        sooner = best / median if runner not in PEERS and max(best, median) < math.inf else None
        table.append([env_id, RACES[env_id].score, runner, each, median if median < math.inf else None, sooner])
    return table


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("envs", nargs="*", metavar="env", help=f"of {', '.join(RACES)}")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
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
            times = {runner: [seconds_to_score(env_id, runner, seed) for seed in options.seeds] for runner in runners}
            table += rows(env_id, times)
    except RuntimeError as error:
        parser.exit(1, f"{error}\n")
    print(Table(["Task", "Score", "Runner", "Seconds of each seed", "Median", "Times sooner"], table).markdown())
