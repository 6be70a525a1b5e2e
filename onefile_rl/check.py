"""usage: onefile-rl check SCRIPT [flags]

Try a script's flags and its environment, without training. SCRIPT is a name, or the path of your copy.
Advice goes to stderr, and the JSON of --dry-run to stdout. It exits 2 if the run could not work.
"""

import importlib.util
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from onefile_rl.memory import memory_limit, memory_needed
from onefile_rl.scripts import find_script
from onefile_rl.user_input import BadInput, exit_code


def load_script(path: Path) -> Any:
    """The script as a module, which finds its neighbours as it does when it is run."""
    sys.path.insert(0, str(path.resolve().parent))
    spec: Any = importlib.util.spec_from_file_location("checked_script", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def advice_on_settings(args: Any) -> Iterator[str]:
    if not args.evaluate and args.total_timesteps <= getattr(args, "learning_starts", 0):
        yield f"Nothing will be learned: --total-timesteps must be above --learning-starts, {args.learning_starts:,}."


def try_environment(path: Path, flags: Sequence[str]) -> Any:
    """Print the advice, and give the settings."""
    from onefile_rl.env_checks import advice_on_environment  # It loads torch, which `--help` does not need.

    script = load_script(path)
    try:
        args = script.parse_args(flags)
        with redirect_stdout(sys.stderr):  # An environment may print.
            advice = [*advice_on_settings(args), *advice_on_environment(script, args)]
    except script.BadInput as error:
        raise BadInput(str(error)) from None
    for line in advice:
        print(f"advice: {line}", file=sys.stderr)
    if not advice and sys.stderr.isatty():
        print(f"{args.env_id} repeats from its seed, keeps to its spaces, and is well scaled.", file=sys.stderr)
    return args


def check(name: str, flags: Sequence[str]) -> int:
    path, folder = find_script(name).absolute(), Path.cwd()
    # Any other program, such as a copy of an earlier release, answers for itself.
    args = try_environment(path, flags) if b"def begin_episode(" in path.read_bytes() else None
    # In a process of its own, as the run will be: a run's hash covers the modules that are loaded.
    command = [sys.executable, str(path), *flags, "--dry-run"]
    dry_run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    if dry_run.returncode:
        print(dry_run.stderr, end="", file=sys.stderr)
        return dry_run.returncode
    answer = dry_run.stdout.rstrip().rpartition("\n")[2]
    if args and not args.evaluate:
        needed, limit = memory_needed(args, json.loads(answer)), memory_limit()
        if needed > limit:
            problem = f"the run needs about {needed / 1e9:.1f} GB of memory, and may use {limit / 1e9:.1f}"
            raise BadInput(f"{problem}: lower {'--buffer-size' if hasattr(args, 'buffer_size') else '--num-steps'}")
    print(answer)
    return 0


def main(words: Sequence[str]) -> int:
    if not words or words[0].startswith("-"):
        asked = bool({"-h", "--help"} & set(words))
        print(__doc__, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    return exit_code(lambda: check(words[0], words[1:]))
