"""Time PPO on 8 environments that wait 5 ms a step, with and without --async-envs.

    python benchmark/async_speed.py

The wait stands for a simulator in another program, or one with a core of its own. Times are whole runs, less imports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from onefile_rl.scripts import ALGOS


def trained(flag: str) -> dict[str, Any]:
    flags = "--env-id slow_env:Slow-v0 --num-envs 8 --num-steps 128 --minibatch-size 256 --total-timesteps 8192"
    flags += " --no-compile --eval-every 0 --eval-episodes 1 --eval-max-steps 10"
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(ALGOS / "ppo_lunarlander.py"), *flags.split(), flag, "--log-dir", folder]
        return dict(
            json.loads(subprocess.run(command, cwd=Path(__file__).parent, check=True, capture_output=True).stdout)
        )


def main(argv: list[str]) -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args(argv)
    one, many = (trained(flag)["seconds"] for flag in ("--no-async-envs", "--async-envs"))
    print(f"{one:.1f} s in one process, {many:.1f} s with --async-envs: {one / many:.1f} times as fast")
