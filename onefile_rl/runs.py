"""Finds run folders and reads them."""

import hashlib
import itertools
import json
import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onefile_rl.scripts import implied_settings

FORMAT = 1
BINS = 100  # points kept of a curve
RUN_NAME = re.compile(r"__\d+__([0-9a-f]{10})(\.\d+)?$")  # a folder's name ends in the seed, hash and repeat
# Settings that say how a run happens. They change neither its hash nor its folder.
LOCAL = {"log_dir", "log_every", "device", "threads", "compile", "max_minutes", "checkpoint_minutes", "capture_video"}
LOCAL |= {"track", "render", "keep_checkpoint", "cuda_graphs", "wandb_project_name", "wandb_entity", "async_envs"}
LOCAL |= {"deterministic"}
COMMANDS = {"config", "evaluate", "resume", "dry_run"}  # flags that are no settings
STARTS = ("init_from", "resume")  # settings that name a file to start from


class LeftOut(NamedTuple):
    run: str
    state: str
    reason: str


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    result: dict[str, Any]
    origin: dict[str, Any]  # empty for a run of release 0.1
    source: str  # identifies the script, and since release 0.2 the user's modules too
    curves: dict[str, np.ndarray]  # by tag, rows of step, seconds and value
    start: str = ""  # identifies the weights or the state that it started from
    hash: str = ""  # empty if a folder of release 0.1 or 0.2 was renamed
    files: dict[str, str] = field(default_factory=dict)  # digests of the user's files that a sweep saw it read
    inputs: str = ""  # identifies those of them that differ among runs of its method

    @property
    def name(self) -> str:
        return str(self.config.get("exp_name") or self.result["script"])

    @property
    def env(self) -> str:
        return self.result["env_id"]

    @property
    def cut_episodes(self) -> int:
        return self.result.get("cut_episodes", 0)

    @property
    def trained(self) -> bool:
        return bool(self.result.get("trained", True))

    @property
    def created(self) -> float:
        return self.origin.get("created", 0)

    @property
    def implied(self) -> dict[str, Any]:
        """The flags that its script gained later, with the values that say how it ran."""
        flags = implied_settings(str(self.result.get("algorithm")))
        return {name: flags[name] for name in flags.keys() - self.config.keys() - LOCAL - COMMANDS}

    @cached_property
    def learned(self) -> dict[str, Any]:
        """The settings that make it the method that it is. `start` stands for a file, wherever that lay."""
        settings = self.implied | self.origin.get("settings", self.config)  # Releases 0.1 and 0.2 have only the last.
        others = {*LOCAL, "env_id", "seed", "preset", "exp_name", *(STARTS if self.origin else ())}
        return {name: settings[name] for name in sorted(settings) if name not in others}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is not a JSON object: {error}") from None


def read_origin(folder: Path) -> dict[str, Any]:
    """The run's identity. Release 0.1 wrote none, and 0.2 left out `hash`, `settings` and `created`."""
    if not (folder / "origin.json").exists():
        return {}
    origin = read_json(folder / "origin.json")
    kinds: dict[str, Any] = {"source": str, "start": str, "hash": str, "settings": dict, "created": int | float}
    for key, kind in kinds.items():
        if (key in origin or key in ("source", "start")) and not isinstance(origin.get(key), kind):
            raise ValueError(f"origin.json has no {key}")
    return origin


def read_inputs(folder: Path) -> dict[str, str]:
    """Digests of the user's files that the run read, by path. Only a sweep records them."""
    path = folder / "inputs.json"
    return {name: str(digest) for name, digest in read_json(path).items()} if path.exists() else {}


def latest_step(folder: Path) -> int:
    """The step of the last whole row of the run's curves."""
    with (folder / "metrics.csv").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 2000))
        rows = file.read().split(b"\n")[1:-1]
    return int(rows[-1].partition(b",")[0]) if rows else 0


def short_id(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


def source_id(script: Path) -> str:
    return short_id(script.read_text(encoding="utf-8-sig"))


def thin(points: np.ndarray, bins: int = BINS) -> np.ndarray:
    """Average the points within equal spans of steps."""
    if len(points) <= bins:
        return points
    index = np.minimum(points[:, 0] * bins // max(points[:, 0].max(), 1), bins - 1).astype(int)
    counts = np.bincount(index)
    return np.column_stack([np.bincount(index, column)[counts > 0] / counts[counts > 0] for column in points.T])


def read_curves(path: Path, tags: list[str] | None = None, bins: int = BINS) -> dict[str, np.ndarray]:
    """By tag, rows of step, seconds and value. A point that is NaN or infinite is left out."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)  # of the tags, as they are met
    with path.open(encoding="utf-8-sig") as file, warnings.catch_warnings(action="ignore"):  # of a file with no rows
        if file.readline().strip().replace('"', "") != "step,seconds,tag,value":
            raise ValueError("metrics.csv does not start with step,seconds,tag,value")
        options: dict[str, Any] = {"delimiter": ",", "quotechar": '"', "comments": None, "usecols": range(4)}
        try:
            rows = np.loadtxt(file, converters={2: numbers.__getitem__}, encoding=None, ndmin=2, **options)
        except ValueError as error:
            raise ValueError(f"metrics.csv is damaged: {error}") from None
    rows = rows[np.isfinite(rows).all(axis=1)]
    found = {tag: rows[rows[:, 2] == number] for tag, number in numbers.items() if tags is None or tag in tags}
    return {tag: thin(points[:, [0, 1, 3]], bins) for tag, points in found.items() if len(points)}


def read_run(folder: Path, tags: list[str], bins: int = BINS) -> Run:
    config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
    if result.get("format") != FORMAT:
        raise ValueError(f"result.json has format {result.get('format')}, and this report reads {FORMAT}")
    optional = {"success_rate", "final_success_rate", "cut_episodes"} & set(result)
    for key in ("seed", "steps", "seconds", "return_mean", *optional):
        if not isinstance(result.get(key), int | float) or not math.isfinite(result[key]):
            raise ValueError(f"result.json has no finite {key}")
    for key in ("script", "env_id"):
        if not isinstance(result.get(key), str):
            raise ValueError(f"result.json has no {key}")
    origin, named = read_origin(folder), RUN_NAME.search(folder.resolve().name) or RUN_NAME.search(folder.name)
    if origin:
        source = origin["source"][:10]
    else:
        source = source_id(folder / "script.py") if (folder / "script.py").exists() else result.get("source", "")
    if not source and not named:
        raise ValueError("it has no origin.json or script.py, and its name does not end in __<seed>__<hash>")
    start = short_id(origin["start"]) if origin.get("start") else ""
    curves = read_curves(folder / "metrics.csv", tags, bins) if tags else {}
    run_hash = origin.get("hash") or (named[1] if named else "")
    return Run(folder, config, result, origin, source, curves, start, run_hash, read_inputs(folder))


def walk(roots: list[Path], left_out: list[LeftOut]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under the roots once, with its files' names. Links are followed, but not back up above a root."""

    def unreadable(error: OSError) -> None:
        left_out.append(LeftOut(str(error.filename), "unreadable", str(error.strerror)))

    seen = set[Path]()
    for root in roots:
        above = set(root.resolve().parents)
        for parent, children, files in os.walk(root, onerror=unreadable, followlinks=True):
            folder = Path(parent)
            if (real := folder.resolve()) in seen or real in above:
                children.clear()
                continue
            seen.add(real)
            children.sort()
            if "script.py" in files and "wandb" in children:  # --track's folders are named after the run
                children.remove("wandb")
            for link in (folder / name for name in files if "metrics.csv" not in files):
                if link.is_symlink() and not link.exists():
                    left_out.append(LeftOut(link.name, "unreadable", f"a broken link to {link.readlink()}"))
            yield folder, files


def read_failures(sweep: Path, left_out: list[LeftOut]) -> dict[Path, LeftOut]:
    """The runs that a sweep's records show as failed, by their folders."""
    failures, replaced = {}, set()
    for path in sorted(sweep.glob("*.json")):
        try:
            record = read_json(path)
            replaced.add(record.get("replaces"))  # a record of release 0.1 or 0.2
            if record["state"] == "failed":
                reason = f"exit {record['code']}: {record['last_line']} (see {path.with_suffix('.log')})"
                where = sweep.parent / (record["run"] or path.stem)
                failures[path.stem] = where.resolve(), LeftOut(where.name, "failed", reason)
        except (OSError, ValueError, KeyError, TypeError) as error:
            left_out.append(LeftOut(path.name, "unreadable", str(error)))
    return dict(failure for name, failure in failures.items() if name not in replaced)


def find_runs(roots: list[Path], tags: list[str], bins: int = BINS) -> tuple[list[Run], list[LeftOut]]:
    """The finished runs under the roots, and every other run with the reason that it is left out."""
    folders, failures, left_out, runs = dict[Path, Path](), dict[Path, LeftOut](), list[LeftOut](), []
    for folder, files in walk(roots, left_out):
        if {"result.json", "metrics.csv", "origin.json"} & set(files) or RUN_NAME.search(folder.name):
            folders[folder.resolve()] = folder
        if folder.name == "sweep":
            failures |= read_failures(folder, left_out)
    for key, folder in sorted(folders.items()):
        failure = failures.pop(key, None)
        if not (folder / "result.json").exists():
            reason = "has a checkpoint" if (folder / "checkpoint.pt").exists() else "has no checkpoint"
            left_out.append(failure or LeftOut(folder.name, "unfinished", reason))
            continue
        try:
            runs.append(read_run(folder.absolute(), tags, bins))
        except (OSError, ValueError) as error:
            left_out.append(LeftOut(folder.name, "unreadable", str(error)))
    return runs, [*left_out, *failures.values()]
