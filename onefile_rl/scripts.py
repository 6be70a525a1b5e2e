"""Where the shipped scripts and data are, in a clone or in an installed wheel."""

from pathlib import Path

from onefile_rl.user_input import BadInput

PACKAGE = Path(__file__).resolve().parent
HOME = PACKAGE if (PACKAGE / "algos").is_dir() else PACKAGE.parent
ALGOS = HOME / "algos"
BENCHMARK = HOME / "benchmark"


def find_script(name: str, folder: Path = Path()) -> Path:
    """A path, from `folder` or from the current one, or else the shipped script of that name."""
    for path in (folder / name, Path(name).expanduser(), ALGOS / name, ALGOS / f"{name}.py"):
        if path.is_file():
            return path
    shipped = ", ".join(sorted(path.stem for path in ALGOS.glob("*.py")))
    raise BadInput(f"no script {name!r}: give a path, or one of {shipped}")
