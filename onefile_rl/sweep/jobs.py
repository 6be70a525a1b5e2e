"""What a sweep is made of: suites, the jobs that they expand to, and the record that each job leaves."""

import difflib
import hashlib
import itertools
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onefile_rl.flags import as_flags, flag_name, flag_values
from onefile_rl.runs import LOCAL, RUN_NAME
from onefile_rl.scripts import BENCHMARK, find_script
from onefile_rl.user_input import BadInput, read_toml

SUITES = BENCHMARK / "suites"
BLOCK_KEYS = ("scripts", "envs", "seeds", "flags", "grid")
PAUSED, IN_USE = 75, 73
PROMPT = "\n$ "  # starts each attempt in a log


@dataclass
class Job:
    script: str  # the user's file
    settings: list[str]  # its flags, but for the environment and the seed
    env: str | None
    seed: int | None
    name: str = ""  # unique to the script's source and all its flags
    snapshot: str = ""  # the copy of the script that runs
    local: list[str] = field(default_factory=list)  # flags that do not change which run it is

    @property
    def flags(self) -> list[str]:
        return [*self.settings, *as_flags({"env-id": self.env} if self.env else {}), *self.seed_flags]

    @property
    def seed_flags(self) -> list[str]:
        return [] if self.seed is None else ["--seed", str(self.seed)]

    @property
    def given(self) -> dict[str, list[str]]:
        return flag_values(self.flags)

    @property
    def device(self) -> list[str] | None:
        return flag_values(self.local).get("device")

    def __str__(self) -> str:
        return shlex.join([self.script, *self.flags])

    def command(self) -> list[str]:
        return [sys.executable, self.snapshot or self.script, *self.local, *self.flags]

    def environment(self) -> dict[str, str]:
        """With the script's own folder on the path, its snapshot imports what it would have."""
        paths = [str(Path(self.script).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}

    def log(self, log_dir: Path) -> Path:
        return log_dir / "sweep" / f"{self.name}.log"

    def start(self, log_dir: Path, environment: dict[str, str], **options: Any) -> subprocess.Popen[bytes]:
        with self.log(log_dir).open("a", encoding="utf-8") as log:
            print(PROMPT + shlex.join(self.command()), file=log, flush=True)
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            return subprocess.Popen(self.command(), env=self.environment() | environment, **streams, **options)

    def output(self, log_dir: Path, last_bytes: int | None = None) -> str:
        """What the latest attempt printed, or the end of that."""
        with self.log(log_dir).open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - last_bytes) if last_bytes else 0)
            text = log.read().decode(errors="replace")
        _, prompt, attempt = text.rpartition(PROMPT + shlex.quote(sys.executable))
        return attempt.partition("\n")[2] if prompt else attempt

    def status(self, log_dir: Path) -> dict[str, Any]:
        try:
            return dict(json.loads(self.log(log_dir).with_suffix(".json").read_bytes()))
        except (OSError, ValueError):
            return {}

    def record(self, log_dir: Path, state: str, code: int, **more: Any) -> None:
        """Keep how the attempt ended, for the next sweep and for the report."""
        lines = self.output(log_dir).strip().splitlines()
        status = {"format": 1, "state": state, "run": named_folder(lines, log_dir), "code": code, **more}
        status |= {"device": self.device, "last_line": cause(lines, code) if state == "failed" else ""}
        write_atomically(self.log(log_dir).with_suffix(".json"), json.dumps(status).encode())

    def finished_folder(self, log_dir: Path) -> Path | None:
        """The run that this job last finished, if it is still there."""
        status = self.status(log_dir)
        folder = log_dir / (status.get("run") or "")
        return folder if status.get("state") == "finished" and (folder / "result.json").exists() else None


def named_folder(lines: list[str], log_dir: Path) -> str | None:
    """The folder that ends the script's start-up line: its name if it is in `log_dir`, else its path."""
    for line in lines:
        if path := line.partition(" GB of replay: ")[2]:
            folder = Path(path).absolute()
            return folder.name if folder.parent.resolve() == log_dir.resolve() else str(folder)
    # A copy may word that line differently. Advice to --resume names another run.
    paths = [line.split()[-1] for line in lines if RUN_NAME.search(line[-50:]) and "--resume" not in line]
    return Path(paths[-1]).name if paths else None


def cause(lines: list[str], code: int) -> str:
    if code < 0:  # The last line would only be the progress bar.
        return f"killed by signal {-code}" + ", as when memory runs out" * (code == -signal.SIGKILL)
    return lines[-1][:300] if lines else ""


def read_suite(path: Path) -> list[dict[str, Any]]:
    """The suite's blocks, each with the top level's keys as its defaults."""
    if not path.is_file() and (SUITES / f"{path}.toml").is_file():
        path = SUITES / f"{path}.toml"
    suite = read_toml(path)
    blocks = suite.pop("runs", [{}])
    if not isinstance(blocks, list) or not all(isinstance(block, dict) for block in blocks):
        raise BadInput(f"{path}: write each block under a [[runs]] line, with double brackets")
    for key, value in itertools.chain(suite.items(), *(block.items() for block in blocks)):
        if key not in BLOCK_KEYS:
            close = difflib.get_close_matches(key, [*BLOCK_KEYS, "runs"], 1)
            hint = f"did you mean {close[0]!r}?" if close else "a script's flags go under `flags` or `grid`"
            raise BadInput(f"{path}: unknown key {key!r}; {hint}")
        if isinstance(value, dict) != (key in ("flags", "grid")):
            raise BadInput(f"{path}: {key!r} must be a {'list' if isinstance(value, dict) else 'table'}")
        if key == "grid":
            check_once(list(value))
    return [merge(suite, block) | {"folder": path.parent} for block in blocks]


def check_once(grid: list[str]) -> None:
    names = list(map(flag_name, grid))
    if twice := [name for name in names if names.count(name) > 1]:
        raise BadInput(f"there are two grids over --{twice[0]}: give all its values in one")


def merge(defaults: dict[str, Any], block: dict[str, Any]) -> dict[str, Any]:
    """The block's keys win. Flags merge one by one, and a flag in the block ends the defaults' grid over it."""
    merged: dict[str, Any] = defaults | block | {"flags": {}, "grid": {}}
    for source, (kind, other) in itertools.product((defaults, block), (("flags", "grid"), ("grid", "flags"))):
        for key, value in source.get(kind, {}).items():
            merged[kind][flag_name(key)] = value
            merged[other].pop(flag_name(key), None)
    return merged


def listed(value: Any, name: str) -> list[Any]:
    if value == []:
        raise BadInput(f"{name!r} is empty, so nothing would run")
    return value if isinstance(value, list) else [value]


def check_block(block: dict[str, Any], extra: list[str]) -> None:
    """Refuse what would make several of the block's runs one."""
    if "scripts" not in block:
        raise BadInput("no scripts: give a suite with `scripts`, or --scripts")
    last = set(flag_values(extra))
    given = {*block["flags"], *block["grid"], *last}
    if "log-dir" in given:
        raise BadInput("give --log-dir to the sweep, not to its scripts")
    for flag, key in (("seed", "seeds"), ("env-id", "envs")):
        if key in block and flag in given:
            raise BadInput(f"both `{key}` and the flag --{flag} are given: keep one")
    for name, values in block["grid"].items():
        if {name, f"no-{name}", name.removeprefix("no-")} & last:
            raise BadInput(f"--{name} after `--` would cancel the grid over it. For one value, use --grid {name} VALUE")
        if name.removeprefix("no-").replace("-", "_") in LOCAL and len(listed(values, name)) > 1:
            advice = "Give each value its own block or sweep, with its own --exp-name"
            raise BadInput(f"--{name} is not in a run's hash, so a grid over it would make only one run. {advice}")


def expand(block: dict[str, Any], extra: list[str]) -> Iterator[Job]:
    check_block(block, extra)
    scripts, envs, seeds = (listed(block.get(key), key) for key in ("scripts", "envs", "seeds"))
    if not all(seed is None or re.fullmatch(r"\d+(\.0)?", str(seed)) for seed in seeds):
        raise BadInput(f"`seeds` must be whole numbers from 0, not {seeds}")
    points = itertools.product(*(listed(values, name) for name, values in block["grid"].items()))
    for seed, env, script, point in itertools.product(seeds, envs, scripts, points):
        path = find_script(str(script), block.get("folder", Path()))
        settings = as_flags(block["flags"] | dict(zip(block["grid"], point, strict=True))) + extra
        yield Job(str(path), settings, env and str(env), None if seed is None else int(float(seed)))


def plan(blocks: list[dict[str, Any]], extra: list[str]) -> tuple[list[Job], dict[str, bytes]]:
    """The distinct jobs, and each script's source as it is now."""
    jobs, sources = {}, dict[str, bytes]()
    for job in itertools.chain.from_iterable(expand(block, extra) for block in blocks):
        if job.script not in sources:
            sources[job.script] = Path(job.script).read_bytes()
        configs = map(Path, job.given.get("config", []))
        content = [
            sources[job.script],
            json.dumps(job.flags).encode(),
            *(c.read_bytes() for c in configs if c.is_file()),
        ]
        words = [Path(job.script).stem, job.env, None if job.seed is None else f"seed{job.seed}"]
        readable = re.sub(r"[^A-Za-z0-9_-]", "-", "-".join(filter(None, words))).lstrip("-")[:120]
        job.name = f"{readable}-{hashlib.sha256(b''.join(content)).hexdigest()[:8]}"
        jobs[job.name] = job
    return list(jobs.values()), sources


def freeze(jobs: list[Job], sources: dict[str, bytes], log_dir: Path) -> None:
    """Point the jobs at snapshots, so that editing a script does not change the runs still to start."""
    snapshots = {}
    for script, source in sources.items():
        path = log_dir / "sweep" / "scripts" / hashlib.sha256(source).hexdigest()[:10] / Path(script).name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, source)
        snapshots[script] = str(path.absolute())
    for job in jobs:
        job.snapshot = snapshots[job.script]


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{os.getpid()}-{path.name}.draft")
    draft.write_bytes(data)
    draft.replace(path)
