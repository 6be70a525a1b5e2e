"""The shipped scripts and data, in a clone or in an installed wheel."""

import ast
import json
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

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


@cache
def implied_settings(algorithm: str) -> dict[str, Any]:
    """How a shipped script behaved before it had each of its flags: as the flag's "before" says, or as its default.

    The script is read and not run, which would load torch.
    """
    path, implied = ALGOS / f"{algorithm}.py", {}
    nodes = ast.parse(path.read_bytes()).body if algorithm.isidentifier() and path.is_file() else []
    flags = [line for node in nodes if isinstance(node, ast.ClassDef) and node.name == "Args" for line in node.body]
    for flag in flags:
        if isinstance(flag, ast.AnnAssign) and flag.value:
            with suppress(ValueError, KeyError):  # It is no literal.
                implied[ast.unparse(flag.target)] = implied_value(flag.value)
    return dict(json.loads(json.dumps(implied)))


def implied_value(default: ast.expr) -> Any:
    if not isinstance(default, ast.Call):
        return ast.literal_eval(default)
    options = {each.arg: each.value for each in default.keywords}  # of `field`
    if "metadata" in options:
        return ast.literal_eval(options["metadata"])["before"]
    if ast.unparse(options["default_factory"]) == "dict":
        return {}
    raise ValueError(ast.unparse(default))


def module_command(module: str) -> list[str]:
    """`python -P -m module`, but with this very package, even in a clone that is not installed."""
    load = f"sys.path.insert(0, {str(PACKAGE.parent)!r}); import onefile_rl; del sys.path[0]"
    run = f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    return [sys.executable, "-P", "-c", f"import runpy, sys; {load}; {run}"]


def python_command(script: Path) -> list[str]:
    """The words that run a file with this Python, for a user to paste."""
    paths, here = (Path(sys.executable), script.absolute()), Path.cwd()
    return [f"./{path.relative_to(here)}" if path.is_relative_to(here) else str(path) for path in paths]
