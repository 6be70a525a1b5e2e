"""A job: one script with one set of flags, its name, and the command that runs it."""

import contextlib
import hashlib
import json
import os
import re
import shlex
import sys
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cache
from pathlib import Path
from typing import Self

from onefile_rl.files import write_atomically
from onefile_rl.flags import as_flags, flag_values
from onefile_rl.runs import LOCAL, read_json
from onefile_rl.sweep.watcher import sitecustomize

PAUSED, IN_USE = 75, 73
code_digest = cache(sitecustomize.code_digest)


@dataclass
class Job:
    script: str  # the user's file
    settings: list[str]  # its flags, but for the environment and the seed
    env: str | None
    seed: int | None
    log_dir: str
    name: str = ""  # unique to the script's code and the flags that decide its result
    old_name: str = ""  # what releases 0.1 and 0.2 called it
    snapshot: str = ""  # the copy of the script that runs
    local: list[str] = field(default_factory=list)  # the runner's flags, which the user's override

    @property
    def flags(self) -> list[str]:
        seed = [] if self.seed is None else ["--seed", str(self.seed)]
        return [*self.settings, *as_flags({"env-id": self.env} if self.env else {}), *seed]

    @property
    def given(self) -> dict[str, list[str]]:
        return flag_values(self.flags)

    def __str__(self) -> str:
        return shlex.join([self.script, *self.flags])

    def value(self, flag: str) -> list[str] | None:
        """What the script is given, by the user or by the runner."""
        return flag_values([*self.local, *self.flags]).get(flag)

    def paths(self, *flags: str) -> list[Path]:
        return [Path(word).expanduser() for flag in flags for word in self.given.get(flag, [])]

    def file(self, suffix: str) -> Path:
        """Its log, its record, its lock or its trail."""
        return Path(self.log_dir, "sweep", self.name + suffix)

    def arguments(self) -> list[str]:
        return [self.snapshot or self.script, f"--log-dir={self.log_dir}", *self.local, *self.flags]

    def command(self) -> list[str]:
        """With -P, nothing is imported from beside a snapshot, in a log folder that may be someone else's."""
        return [sys.executable, *(["-P"] if self.snapshot else []), *self.arguments()]

    def search_path(self) -> list[str]:
        """With the script's own folder on the path, its snapshot imports what it would have."""
        inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        return [str(Path(self.script).resolve().parent), *filter(None, inherited)]

    def environment(self, watched: bool = False) -> dict[str, str]:
        paths, variables = self.search_path(), {}
        if watched:
            paths.insert(0, str(Path(sitecustomize.__file__).parent))
            variables[sitecustomize.TRAIL] = str(self.file(".trail").absolute())
            variables[sitecustomize.SCRIPT] = self.snapshot
        return {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(paths)}

    def named(self, source: bytes) -> Self:
        """The job, with the names that it has if this is its script."""
        configs = [path.read_bytes() for path in self.paths("config") if path.is_file()]
        starts = [start_id(path) for path in self.paths("init-from", "resume")]
        identity = json.dumps([code_digest(source), deciding(self.given), starts]).encode()
        words = [Path(self.script).stem, self.env, None if self.seed is None else f"seed{self.seed}"]
        readable = re.sub(r"[^A-Za-z0-9_-]", "-", "-".join(filter(None, words))).lstrip("-")[:120]
        new = hashlib.sha256(b"".join([identity, *configs])).hexdigest()[:12]
        old = hashlib.sha256(b"".join([source, json.dumps(self.flags).encode(), *configs])).hexdigest()[:8]
        return replace(self, name=f"{readable}-{new}", old_name=f"{readable}-{old}")


def deciding(given: dict[str, list[str]]) -> list[tuple[str, list[str]]]:
    """The flags that decide which run it is, in one order and one spelling."""
    flags = {}
    for name, words in given.items():
        key = name.removeprefix("no-")
        if key.replace("-", "_") not in LOCAL:
            flags[key] = ["no"] if key != name else words if key == "exp-name" else list(map(spelling, words))
    return sorted(flags.items())


def spelling(word: str) -> str:
    with contextlib.suppress(ArithmeticError):
        return str(Decimal(word).normalize())
    return word


def start_id(path: Path) -> str:
    """Identifies a model to start from, or a run to go on from."""
    if path.is_file():
        return content_id(path.absolute(), path.stat().st_mtime_ns)
    with contextlib.suppress(OSError, ValueError):
        return str(read_json(path / "origin.json").get("id"))
    return ""


@cache
def content_id(path: Path, modified: int) -> str:
    return sitecustomize.file_digest(str(path))


def freeze(script: str, source: bytes, log_dir: Path) -> str:
    """The path of a snapshot, so that editing a script does not change the runs still to start."""
    path = log_dir / "sweep" / "scripts" / hashlib.sha256(source).hexdigest()[:10] / Path(script).name
    write_atomically(path, source)
    return os.path.abspath(path)
