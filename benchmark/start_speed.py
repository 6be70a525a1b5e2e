"""Time how long each fast preset takes to begin learning, with the compiler's cache empty and then warm.

    python benchmark/start_speed.py [script ...]

Each time is that of a whole process: imports, the random steps before learning, compilation, the first updates and
saving. The second start has another seed and another length. Run it on a quiet machine.
"""

import argparse
import runpy
import sys
import tempfile

from jobs import ALGOS, as_flags
from speed import run
from tables import Cell, Table


def measure(name: str) -> list[Cell]:
    script = str(ALGOS / f"{name}.py")
    preset = runpy.run_path(script)["PRESETS"]["fast"]
    if hasattr(preset, "num_steps"):
        first, turn = 0, preset.num_envs * preset.num_steps
    else:
        first, turn = preset.learning_starts, 4 * max(preset.num_envs, preset.train_frequency)
    row: list[Cell] = [name]
    with tempfile.TemporaryDirectory() as folder:
        for seed in (1, 2):
            settings = {"preset": "fast", "seed": seed, "total_timesteps": first + turn + seed, "log_dir": folder}
            settings |= {"eval_episodes": 1, "eval_max_steps": 1}
            row.append(run([sys.executable, script, *as_flags(settings)], f"{folder}/cache")[1])
    return row


def main() -> None:
    scripts = sorted(path.stem for path in ALGOS.glob("*.py"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scripts", nargs="*", metavar="script", help=f"of {', '.join(scripts)}")
    chosen = parser.parse_args().scripts or scripts
    if set(chosen) - set(scripts):
        parser.error(f"choose scripts from {', '.join(scripts)}")
    try:
        rows = [measure(name) for name in chosen]
    except RuntimeError as error:
        parser.exit(1, f"{error}\n")
    print(Table(["Script", "First start, s", "Second start, s"], rows).markdown())


if __name__ == "__main__":
    main()
