"""Reads run folders, and pools the finished ones into groups and methods."""

import csv
import hashlib
import json
import math
import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

FORMAT = 1
BINS = 100  # points kept of a curve
# Settings that a run's hash leaves out, and the environment, which a method may span.
UNHASHED = {"seed", "preset", "exp_name", "log_dir", "log_every", "device", "threads", "compile", "max_minutes"}
UNHASHED |= {"checkpoint_minutes", "capture_video", "track", "render", "env_id"}


class LeftOut(NamedTuple):
    run: str
    state: str
    reason: str


@dataclass
class Run:
    folder: Path
    config: dict[str, Any]
    result: dict[str, Any]
    source: str  # identifies the script's text
    curves: dict[str, np.ndarray]  # by tag, rows of step, seconds and value


@dataclass
class Method:
    """One script with one set of settings. Its runs on one environment share a hash."""

    runs: dict[str, list[Run]] = field(default_factory=dict)  # by environment, in order of seed
    label: str = ""

    @property
    def example(self) -> Run:
        return next(iter(self.runs.values()))[0]


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path.name} is not a JSON object: {error}") from None


def source_id(script: Path) -> str:
    return hashlib.sha256(script.read_text(encoding="utf-8-sig").encode()).hexdigest()[:10]


def thin(points: np.ndarray, bins: int = BINS) -> np.ndarray:
    """Average the points within equal spans of steps."""
    if len(points) <= bins:
        return points
    index = np.minimum(points[:, 0] * bins // max(points[:, 0].max(), 1), bins - 1).astype(int)
    counts = np.bincount(index)
    return np.column_stack([np.bincount(index, column)[counts > 0] / counts[counts > 0] for column in points.T])


def read_curves(path: Path, tags: list[str] | None = None) -> dict[str, np.ndarray]:
    rows: dict[str, list[tuple[str, str, str]]] = defaultdict(list)
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.reader(file)
        if next(reader, None) != ["step", "seconds", "tag", "value"]:
            raise ValueError("metrics.csv does not start with step,seconds,tag,value")
        try:
            for step, seconds, tag, value in filter(None, reader):
                if tags is None or tag in tags:
                    rows[tag].append((step, seconds, value))
            curves = {tag: np.array(points, float) for tag, points in rows.items()}
        except (ValueError, csv.Error) as error:
            raise ValueError(f"metrics.csv is damaged: {error}") from None
    if not all(np.isfinite(points).all() for points in curves.values()):
        raise ValueError("metrics.csv holds a NaN")
    return {tag: thin(points) for tag, points in curves.items()}


def read_run(folder: Path, tags: list[str]) -> Run:
    config, result = read_json(folder / "config.json"), read_json(folder / "result.json")
    if result.get("format") != FORMAT:
        raise ValueError(f"result.json has format {result.get('format')}, and this report reads {FORMAT}")
    for key in ("seed", "steps", "seconds", "return_mean", *{"success_rate", "final_success_rate"} & set(result)):
        if not isinstance(result.get(key), int | float) or not math.isfinite(result[key]):
            raise ValueError(f"result.json has no finite {key}")
    for key in ("script", "env_id"):
        if not isinstance(result.get(key), str):
            raise ValueError(f"result.json has no {key}")
    if not re.search(r"__\d+__\w+$", folder.name):
        raise ValueError("the folder's name does not end in __<seed>__<hash>")
    source = source_id(folder / "script.py") if (folder / "script.py").exists() else result.get("source", "")
    return Run(folder, config, result, source, read_curves(folder / "metrics.csv", tags))


def find_runs(roots: list[Path], tags: list[str]) -> tuple[list[Run], list[LeftOut]]:
    """The finished runs under the roots, and every other run with the reason that it is left out."""
    folders, failures, left_out, runs = dict[Path, Path](), dict[Path, LeftOut](), [], []
    for root in roots:
        for parent, children, files in os.walk(root):
            folder = Path(parent)
            if "script.py" in files and "wandb" in children:  # --track's folders are named after the run
                children.remove("wandb")
            if {"result.json", "metrics.csv"} & set(files) or re.search(r"__\d+__[0-9a-f]{10}$", folder.name):
                folders.setdefault(folder.resolve(), folder)
            for path in folder.glob("*.json") if folder.name == "sweep" else []:
                try:
                    if (status := read_json(path))["state"] == "failed":
                        reason = f"exit {status['code']}: {status['last_line']} (see {path.with_suffix('.log')})"
                        where = folder.parent / (status["run"] or path.stem)
                        failures[where.resolve()] = LeftOut(where.name, "failed", reason)
                except (OSError, ValueError, KeyError) as error:
                    left_out.append(LeftOut(path.name, "unreadable", str(error)))
    for key, folder in sorted(folders.items()):
        failure = failures.pop(key, None)
        if not (folder / "result.json").exists():
            reason = "has a checkpoint" if (folder / "checkpoint.pt").exists() else "has no checkpoint"
            left_out.append(failure or LeftOut(folder.name, "unfinished", reason))
            continue
        try:
            runs.append(read_run(folder.absolute(), tags))
        except (OSError, ValueError) as error:
            left_out.append(LeftOut(folder.name, "unreadable", str(error)))
    return runs, [*left_out, *failures.values()]


def pool(runs: list[Run]) -> tuple[list[Method], list[LeftOut]]:
    """Pool runs by hash, then join the groups that differ only in their environment."""
    groups: dict[tuple[str, str], dict[int, Run]] = defaultdict(dict)
    left_out = []
    for run in runs:
        seeds = groups[run.folder.name.rpartition("__")[2], run.result["env_id"]]
        if (first := seeds.setdefault(run.result["seed"], run)) is not run:
            left_out.append(LeftOut(run.folder.name, "duplicate", f"the same hash and seed as {first.folder}"))
    methods: dict[tuple[str, ...], Method] = defaultdict(Method)
    for (digest, env), seeds in sorted(groups.items(), key=lambda item: item[0][::-1]):
        members = [seeds[seed] for seed in sorted(seeds)]
        key: tuple[str, ...] = (members[0].source or members[0].result["script"], json.dumps(learned(members[0])))
        if env in methods[key].runs:  # Another hash, for a reason that the folder does not show.
            key += (digest,)
        methods[key].runs[env] = members
    label(list(methods.values()))
    return sorted(methods.values(), key=lambda method: method.label), left_out


def learned(run: Run) -> dict[str, Any]:
    return {name: run.config[name] for name in sorted(run.config) if name not in UNHASHED}


def label(methods: list[Method]) -> None:
    """Name each method by its runs' label, and by what sets it apart from others of that name."""
    namesakes: dict[str, dict[str, list[Method]]] = defaultdict(lambda: defaultdict(list))
    for method in methods:
        names = {run.config.get("exp_name") for runs in method.runs.values() for run in runs}
        name = (names.pop() if len(names) == 1 else None) or method.example.result["script"]
        namesakes[str(name)][str(method.example.config.get("preset"))].append(method)
    for name, presets in namesakes.items():
        for preset, peers in presets.items():
            settings = [learned(method.example) for method in peers]
            keys = sorted(set().union(*settings))
            differing = [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]
            for method, own in zip(peers, settings, strict=True):
                words = [f"preset={preset}"] * (len(presets) > 1) + [f"{key}={show(own.get(key))}" for key in differing]
                method.label = " ".join([name, *words])
    same: dict[str, list[Method]] = defaultdict(list)
    for method in methods:
        same[method.label].append(method)
    for peers in (peers for peers in same.values() if len(peers) > 1):
        by_source = len({method.example.source for method in peers}) == len(peers)
        for method in peers:
            run = method.example
            method.label += f" source={run.source}" if by_source else f" hash={run.folder.name.rpartition('__')[2]}"


def show(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
