"""A run's inputs that Python does not open: the files that compiled code reads, and an installed environment."""

import ast
import functools
import importlib.metadata
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from onefile_rl.runs import read_json
from onefile_rl.sweep.jobs import Job
from onefile_rl.sweep.watcher.sitecustomize import SYSTEM

# Text in quotes, and any word with a dot or a slash in it.
NAMES = (re.compile(r"""["']([^"'\n\0]{1,255})["']"""), re.compile(r"(?<![\w./-])([\w-]*[./][\w./-]*[A-Za-z]\w*)"))
LONGEST_TEXT = 2**22  # bytes. A longer file is a table or a mesh, which names no others.


def strings(source: str | bytes) -> list[str]:
    """Those in Python code, or in JSON."""
    try:
        constants = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
    except SyntaxError, ValueError:
        return []
    return [value for value in constants if isinstance(value, str)]


def names_in(path: Path) -> set[str]:
    """What may name files in a model or a settings file. ROS writes them after `package://`."""
    if not os.access(path, os.R_OK) or not path.is_file() or path.stat().st_size > LONGEST_TEXT:
        return set()
    text = path.read_text("utf-8", "replace")
    return set() if "\0" in text else {name.rpartition("://")[2] for each in NAMES for name in each.findall(text)}


def existing(names: Iterable[str], places: Iterable[Path], began: float) -> set[Path]:
    """The files with these names in these folders. One that was written after the run began is taken for an output."""
    paths = {os.path.abspath(os.path.join(place, name)) for place in places for name in names}
    files = [path for path in paths if os.path.isfile(path) and not path.startswith(SYSTEM)]
    return {Path(path) for path in files if os.path.getmtime(path) < began}


def referred_to(first: Path, began: float) -> set[Path]:
    """The files that this one names, and those that they name. A folder that is named, as a `meshdir`, is searched."""
    found, names, places = set[Path](), set[str](), {Path.cwd(), first.parent.parent, first.parent.parent.parent}
    new = {first}
    while new:
        found |= new
        names = names.union(*map(names_in, new))
        places |= {path.parent for path in new}
        places |= {first.parent / name for name in names if os.path.isdir(first.parent / name)}
        new = existing(names, places, began) - found
    return found - {first}


def unseen_files(job: Job, modules: Iterable[Path], data: Iterable[Path], began: float) -> set[Path]:
    """The files that --env-kwargs and the user's modules name, and those that these and the data name in turn."""
    names = [name for word in job.given.get("env-kwargs", []) for name in strings(word)]
    named = existing(names, [Path.cwd()], began)
    for module in filter(Path.is_file, modules):
        named |= existing(strings(module.read_bytes()), [Path.cwd(), module.parent], began)
    return named.union(*(referred_to(path, began) for path in {*named, *data} if path.suffix != ".py"))


@functools.cache
def records_of(module: str) -> list[Path]:
    packages = map(importlib.metadata.distribution, importlib.metadata.packages_distributions().get(module, []))
    files = [file for package in packages for file in package.files or []]
    return [Path(str(file.locate())) for file in files if file.match("*.dist-info/RECORD")]


def package_records(folder: Path) -> Iterator[Path]:
    """If a `module:Env-v0` id names an installed package, its list of files, which has a digest of each."""
    module = str(read_json(folder / "config.json").get("env_id")).rpartition(":")[0].partition(".")[0]
    yield from records_of(module) if module else ()
