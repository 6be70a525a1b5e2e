"""Searches for a script's best settings on one task."""

import importlib.util
import sys


def main(argv: list[str]) -> int:
    if not importlib.util.find_spec("optuna"):
        print("error: tuning needs Optuna: pip install 'optuna>=5.1'", file=sys.stderr)
        return 2
    from onefile_rl.tune import command

    return command.main(argv)
