"""Time how long each fast preset takes to begin learning, with the compiler's cache empty and then warm.

    python benchmark/start_speed.py [script ...]

Each time runs from the command to the first logged loss: imports, the environments, the steps before learning,
compilation and the first updates. The second start has another seed and another length. Run it on a quiet machine.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from onefile_rl.flags import as_flags
from onefile_rl.scripts import ALGOS
from onefile_rl.tables import Cell, Table


def seconds_to_learn(command: list[str], runs: Path, cache: Path) -> float:
    start, environment = time.monotonic(), os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    with (
        tempfile.TemporaryFile("w+") as out,
        subprocess.Popen([*command, "--log-dir", str(runs)], stdout=out, stderr=out, env=environment) as process,
    ):
        try:
            while process.poll() is None:
                if any(",losses/" in path.read_text() for path in runs.glob("*/metrics.csv")):
                    return time.monotonic() - start
                time.sleep(0.05)
        finally:
            process.kill()
        out.seek(0)
        raise RuntimeError(out.read().strip().rpartition("\n")[2])


def measure(name: str) -> list[Cell]:
    script = str(ALGOS / f"{name}.py")
    preset = runpy.run_path(script)["PRESETS"]["fast"]
    if hasattr(preset, "num_steps"):
        first = preset.num_envs * preset.num_steps
    else:
        first = preset.learning_starts + 4 * max(preset.num_envs, preset.train_frequency)
    row: list[Cell] = [name]
    with tempfile.TemporaryDirectory() as folder:
        for seed in (1, 2):
            settings = {"preset": "fast", "seed": seed, "total_timesteps": seed * preset.total_timesteps}
            command = [sys.executable, script, *as_flags(settings | {"log_every": first})]
            row.append(seconds_to_learn(command, Path(folder, str(seed)), Path(folder, "cache")))
    return row


def main(argv: list[str]) -> None:
    scripts = sorted(path.stem for path in ALGOS.glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", metavar="script", help=f"of {', '.join(scripts)}")
    chosen = parser.parse_args(argv).scripts or scripts
    if set(chosen) - set(scripts):
        parser.error(f"choose scripts from {', '.join(scripts)}")
    try:
        rows = [measure(name) for name in chosen]
    except RuntimeError as error:
        parser.exit(1, f"{error}\n")
    print(Table(["Script", "First start, s", "Second start, s"], rows).markdown())
