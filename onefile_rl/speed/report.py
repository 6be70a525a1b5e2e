"""Time the report on made-up runs, and again with ten times the points.

    python benchmark/report_speed.py                 # 500 runs of 10,000 points, then of 100,000

The runs are 2 methods with 5 seeds on 50 Atari games, so every figure and statistic is made. Each point is a return in
the plotted curve. The larger set takes 2 GB of temporary disk.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from onefile_rl.report import aggregate
from onefile_rl.scripts import BENCHMARK
from onefile_rl.tables import Cell, Table

METHODS, SEEDS = 2, 5


def write_runs(root: Path, games: int, points: int) -> None:
    rng, steps = np.random.default_rng(0), np.arange(1, points + 1) * 100
    texts = []
    for _ in range(METHODS * SEEDS):  # The games share these curves, since writing takes longer than reading.
        returns = 1000 * np.sqrt(steps / steps[-1]) * rng.uniform(0.5, 1.5) + rng.normal(0, 100, points)
        rows = (
            f"{step},{step / 900:.2f},charts/episodic_return,{y:.9g}\n" for step, y in zip(steps, returns, strict=True)
        )
        texts.append("step,seconds,tag,value\n" + "".join(rows))
    for game in list(aggregate.ATARI)[:games]:
        for index, text in enumerate(texts):
            (method, seed), env = divmod(index, SEEDS), f"{game.title()}NoFrameskip-v4"
            folder = root / f"{env}__made_up__{seed}__{method:010x}"
            folder.mkdir(parents=True)
            config = {"exp_name": "made_up", "env_id": env, "seed": seed, "n_step": method + 1}
            result = {"format": 1, "script": "made_up", "env_id": env, "seed": seed, "steps": int(steps[-1])}
            result |= {"seconds": steps[-1] / 900, "return_mean": rng.uniform(0, 2000)}
            origin = {"source": "0" * 10, "start": ""}
            for name, values in (("config", config), ("result", result), ("origin", origin)):
                (folder / f"{name}.json").write_text(json.dumps(values))
            (folder / "metrics.csv").write_text(text)


def measure(games: int, points: int) -> list[Cell]:
    with tempfile.TemporaryDirectory() as folder:
        write_runs(Path(folder, "runs"), games, points)
        command = [sys.executable, str(BENCHMARK / "report.py"), f"{folder}/runs", f"--out={folder}/out"]
        start = time.monotonic()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode, seconds = os.waitstatus_to_exitcode(status), time.monotonic() - start
    if process.returncode:
        raise SystemExit(f"the report exited {process.returncode}")
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return [games * METHODS * SEEDS, points, seconds, usage.ru_utime + usage.ru_stime, round(megabytes)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--games", type=int, choices=range(1, 58), default=50, metavar="N", help="ten runs each")
    parser.add_argument("--points", type=int, default=10_000, help="in each run of the smaller set")
    options = parser.parse_args(argv)
    if options.points < 1:
        parser.error("--points must be at least 1")
    rows = [measure(options.games, points) for points in (options.points, 10 * options.points)]
    print(Table(["Runs", "Points in each", "Seconds", "CPU seconds", "Peak MB"], rows).markdown())
