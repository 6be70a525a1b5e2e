"""Searches for a script's best settings on one task."""

import importlib.util
import shlex
import sys


def main(argv: list[str]) -> int:
    if not importlib.util.find_spec("optuna"):
        install = shlex.join([sys.executable, "-m", "pip", "install", "optuna>=5.1"])
        print(f"error: tuning needs Optuna. To install it: {install}", file=sys.stderr)
        return 2
    from onefile_rl.tune import command

    return command.main(argv)
