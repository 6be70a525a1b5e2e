"""usage: onefile-rl SCRIPT [flags]                train or evaluate, as `python SCRIPT.py [flags]` would
       onefile-rl copy SCRIPT [FILE]            write a script into this folder, to change it
       onefile-rl check SCRIPT [flags]          try the flags and the environment, and give advice
       onefile-rl sweep [flags]                 run a sweep
       onefile-rl tune [flags]                  search for better settings
       onefile-rl report [flags]                make tables and figures from runs
       onefile-rl export MODEL [flags]          write a policy as ONNX, or for torch.export
       onefile-rl upgrade RUN_OR_FILE...        convert the checkpoints of an earlier release
       onefile-rl distributions MODEL [flags]   record a game beside each action's return distribution
"""  # fmt: skip

import importlib
import os
import sys
from pathlib import Path

from onefile_rl.scripts import ALGOS

SCRIPTS = {path.stem: path for path in sorted(ALGOS.glob("*.py"))}
TOOLS = ("check", "sweep", "tune", "report", "export", "upgrade", "distributions")  # modules with a `main(words)`


def copy(script: Path, destination: Path) -> int:
    destination = destination / script.name if destination.is_dir() else destination
    try:
        with destination.open("xb") as file:
            file.write(script.read_bytes())
    except OSError as error:
        print(f"error: cannot write {destination}: {error.strerror}", file=sys.stderr)
        return 2
    print(destination)
    return 0


def main() -> int:
    command, *words = sys.argv[1:] or ["--help"]
    copying = command == "copy" and len(words) in (1, 2) and not words[-1].startswith("-")
    if copying and (script := SCRIPTS.get(words[0].removesuffix(".py"))):
        return copy(script, Path(*words[1:]))
    if command in TOOLS:
        return int(importlib.import_module(f"onefile_rl.{command}").main(words))
    if script := SCRIPTS.get(command.removesuffix(".py")):  # A new Python, or this package would be in the run's hash.
        os.execv(sys.executable, [sys.executable, str(script), *words])
    asked = command in ("-h", "--help") or words[:1] in (["-h"], ["--help"])
    if not asked:
        print(f"error: not a command: {' '.join([command, *words[: 3 if command == 'copy' else 1]])}", file=sys.stderr)
    print(f"{__doc__}\nscripts: {', '.join(SCRIPTS)}", file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2
