"""usage: onefile-rl SCRIPT [flags]                train or evaluate, as `python SCRIPT.py [flags]` would
       onefile-rl copy SCRIPT [FILE] [--bare]   write a script into this folder, to change it;
                                                --bare: half as long, without resuming or videos
       onefile-rl sweep [flags]                 run a sweep
       onefile-rl report [flags]                make tables and figures from runs
       onefile-rl distributions MODEL [flags]   record a game beside each action's return distribution
"""  # fmt: skip

import runpy
import sys
from pathlib import Path

from onefile_rl._bare import bare_copy

HERE = Path(__file__).resolve().parent
HOME = HERE if (HERE / "algos").is_dir() else HERE.parent  # installed, or in a checkout
SCRIPTS = {path.stem: path for path in sorted((HOME / "algos").glob("*.py"))}
TOOLS = {name: HOME / "benchmark" / f"{name}.py" for name in ("sweep", "report")}


def copy(script: Path, destination: Path, bare: bool = False) -> int:
    destination = destination / script.name if destination.is_dir() else destination
    content = bare_copy(script, destination.name).encode() if bare else script.read_bytes()
    try:
        with destination.open("xb") as file:
            file.write(content)
    except OSError as error:
        print(f"error: cannot write {destination}: {error.strerror}", file=sys.stderr)
        return 2
    print(destination)
    return 0


def main() -> int:
    command, *words = sys.argv[1:] or ["--help"]
    names = [word for word in words if word != "--bare"]
    copying = command == "copy" and len(names) in (1, 2) and not names[-1].startswith("-")
    if copying and (script := SCRIPTS.get(names[0].removesuffix(".py"))):
        return copy(script, Path(*names[1:]), bare="--bare" in words)
    if command == "distributions":
        from onefile_rl import _distributions  # It loads torch, which copying does not need.

        return _distributions.main(HOME / "algos", words)
    if path := (SCRIPTS | TOOLS).get(command.removesuffix(".py")):
        sys.argv = [str(path), *words]
        sys.path.insert(0, str(path.parent))
        runpy.run_path(str(path), run_name="__main__")
        return 0
    asked = command in ("-h", "--help") or words[:1] in (["-h"], ["--help"])
    if not asked:
        print(f"error: not a command: {' '.join([command, *words[: 3 if command == 'copy' else 1]])}", file=sys.stderr)
    print(f"{__doc__}\nscripts: {', '.join(SCRIPTS)}", file=sys.stdout if asked else sys.stderr)
    return 0 if asked else 2
