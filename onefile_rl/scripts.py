"""Where the shipped scripts and data are, in a clone or in an installed wheel."""

import sys
from pathlib import Path

from onefile_rl.user_input import BadInput

PACKAGE = Path(__file__).resolve().parent
HOME = PACKAGE if (PACKAGE / "algos").is_dir() else PACKAGE.parent
ALGOS = HOME / "algos"
BENCHMARK = HOME / "benchmark"


def find_script(name: str, folder: Path = Path()) -> Path:
    """A shipped script by its bare name; else a path, from `folder`, from the current one or from algos/."""
    shipped = [ALGOS / f"{name}.py"] if name.isidentifier() else []
    for path in (*shipped, folder / name, Path(name).expanduser(), ALGOS / name):
        if path.is_file():
            return path
    names = ", ".join(sorted(path.stem for path in ALGOS.glob("*.py")))
    raise BadInput(f"no script {name!r}: give a path, or one of {names}")


def module_command(module: str) -> list[str]:
    """`python -P -m module`, but with this very package, even in a clone that is not installed."""
    load = f"sys.path.insert(0, {str(PACKAGE.parent)!r}); import onefile_rl; del sys.path[0]"
    run = f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-P", "-c", f"import runpy, sys; {load}; {run}"]


def python_command(script: Path) -> list[str]:
    """The words that run a file with this Python, for a user to paste."""
    paths, here = (Path(sys.executable), script.absolute()), Path.cwd()
    return [f"./{path.relative_to(here)}" if path.is_relative_to(here) else str(path) for path in paths]
