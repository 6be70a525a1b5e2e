"""Reads suites, and expands them to jobs."""

import difflib
import itertools
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onefile_rl.flags import as_flags, flag_name, flag_values
from onefile_rl.runs import LOCAL
from onefile_rl.scripts import BENCHMARK, find_script
from onefile_rl.sweep.jobs import Job
from onefile_rl.user_input import BadInput, read_toml

SUITES = BENCHMARK / "suites"
BLOCK_KEYS = ("scripts", "envs", "seeds", "flags", "grid")
MAX_RUNS = 10_000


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


def expand(block: dict[str, Any], extra: list[str], log_dir: Path) -> Iterator[Job]:
    check_block(block, extra)
    scripts, envs, seeds = (listed(block.get(key), key) for key in ("scripts", "envs", "seeds"))
    if not all(seed is None or re.fullmatch(r"\d+(\.0)?", str(seed)) for seed in seeds):
        raise BadInput(f"`seeds` must be whole numbers from 0, not {seeds}")
    points = itertools.product(*(listed(values, name) for name, values in block["grid"].items()))
    paths = [find_script(str(script), block.get("folder", Path())) for script in scripts]
    for seed, env, path, point in itertools.product(seeds, envs, paths, points):
        settings = as_flags(block["flags"] | dict(zip(block["grid"], point, strict=True))) + extra
        number = None if seed is None else int(str(seed).removesuffix(".0"))
        yield Job(str(path), settings, env and str(env), number, str(log_dir))


def size(block: dict[str, Any]) -> int:
    axes = {key: block.get(key) for key in ("scripts", "envs", "seeds")}
    return math.prod(len(listed(values, name)) for name, values in [*axes.items(), *block["grid"].items()])


def plan(blocks: list[dict[str, Any]], extra: list[str], log_dir: Path) -> tuple[list[Job], dict[str, bytes]]:
    """The distinct jobs, and each script's source as it is now."""
    if (count := sum(map(size, blocks))) > MAX_RUNS:
        raise BadInput(f"that is {count:,} runs, and a sweep takes at most {MAX_RUNS:,}: split it")
    jobs, sources = dict[str, Job](), dict[str, bytes]()
    for job in itertools.chain.from_iterable(expand(block, extra, log_dir) for block in blocks):
        if job.script not in sources:
            sources[job.script] = Path(job.script).read_bytes()
        named = job.named(sources[job.script])
        first = jobs.setdefault(named.name, named)
        if first.flags != job.flags:
            print(f"These are one run, which is done once:\n    {first}\n    {job}", file=sys.stderr)
    return list(jobs.values()), sources
