"""Pools finished runs into methods, and labels them."""

import ast
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from onefile_rl.runs import LeftOut, Run

T = TypeVar("T")


@dataclass
class Method:
    """One script with one set of settings, on any environments; or the runs that a paper's file calls one."""

    runs: dict[str, list[Run]]  # by environment, in order of seed
    label: str = ""  # in tables
    legend: str = ""  # in figures: shorter, and shared by methods that differ only from one environment to the next
    note: str = ""  # says what was pooled on purpose

    @property
    def every_run(self) -> list[Run]:
        return [run for runs in self.runs.values() for run in runs]

    @property
    def example(self) -> Run:
        return next(iter(self.runs.values()))[0]


def split(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return list(parts.values())


def as_method(runs: Iterable[Run]) -> Method:
    ordered = sorted(runs, key=lambda run: (run.env, run.result["seed"]))
    return Method({part[0].env: part for part in split(ordered, lambda run: run.env)})


def content(run: Run) -> tuple[str, ...]:
    """What the script made the run's hash from."""
    return run.source, run.start, run.env, json.dumps(run.learned, sort_keys=True)


def with_hashes(runs: list[Run]) -> list[Run]:
    """A run whose folder was renamed takes the hash of another like it."""
    hashes = {content(run): run.hash for run in runs if run.hash}
    return [replace(run, hash=run.hash or hashes.get(content(run), "")) for run in runs]


def code(run: Run) -> str:
    """The script alone, without the environment's module, which is in `source` too."""
    try:
        return ast.dump(ast.parse((run.folder / "script.py").read_bytes())) if run.has_origin else run.source
    except (OSError, SyntaxError, ValueError):
        return run.source


def pool(runs: list[Run], by_name: bool = True) -> tuple[list[Method], list[LeftOut]]:
    """Pool runs of one hash and name, each seed once. Then join the groups that differ only in their environment."""

    def name(run: Run) -> str:
        return run.name if by_name else ""

    def identity(run: Run) -> Hashable:
        if run.start or not run.hash:  # A hash may also cover where the file to start from lay.
            return name(run), content(run)
        return name(run), run.env, run.hash, run.source if run.has_origin else None

    def kind(group: list[Run]) -> Hashable:
        run = group[0]
        return name(run), codes[run.source] or run.result["script"], run.start, json.dumps(run.learned, sort_keys=True)

    groups, left_out = [], []
    for group in split(with_hashes(runs), identity):
        seeds = split(group, lambda run: run.result["seed"])
        groups.append([first for first, *_ in seeds])
        for first, *copies in seeds:
            reason = f"the same hash and seed as {first.folder}"
            left_out += [LeftOut(run.folder.name, "duplicate", reason) for run in copies]
    codes = {source: code(run) for source, run in {group[0].source: group[0] for group in groups}.items()}
    methods = [
        as_method(run for group in part for run in group) for alike in split(groups, kind) for part in join(alike)
    ]
    label(methods)
    return sorted(methods, key=lambda method: method.label), left_out


def join(groups: list[list[Run]]) -> list[list[list[Run]]]:
    """Groups of one script and its settings are one method, unless that would hide a change to a user's module."""

    def each_env_once(part: list[list[Run]]) -> bool:
        return len({group[0].env for group in part}) == len(part)

    if each_env_once(groups) and len({group[0].source for group in groups if ":" not in group[0].env}) <= 1:
        return [groups]
    parts = []
    for part in split(groups, lambda group: group[0].source):
        # Two hashes on one environment differ for a reason that the folders do not show.
        parts += [part] if each_env_once(part) else split(part, lambda group: group[0].hash)
    return parts


def differing(methods: list[Method]) -> list[str]:
    """The settings that are not the same in all."""
    settings = [method.example.learned for method in methods]
    return [key for key in sorted(set().union(*settings)) if any(s.get(key) != settings[0].get(key) for s in settings)]


def meetings(methods: list[Method]) -> list[list[Method]]:
    """For each environment, the methods that ran on it."""
    return [[method for method in methods if env in method.runs] for env in {e for each in methods for e in each.runs}]


def telling(methods: list[Method]) -> list[str]:
    """As few of the differing settings as tell apart the methods on each environment."""

    def count(keys: list[str]) -> int:
        return sum(len({show([values[id(each)].get(key) for key in keys]) for each in met}) for met in panels)

    kept, panels, values = differing(methods), meetings(methods), {id(each): each.example.learned for each in methods}
    for key in list(kept):
        fewer = [other for other in kept if other != key]
        if count(fewer) == count(kept):
            kept = fewer
    return kept


def label(methods: list[Method]) -> None:
    """Name each method by its runs' name, and by what sets it apart from others of that name."""
    names = split(methods, lambda method: method.example.name)
    for namesakes in names:
        presets = split(namesakes, lambda method: str(method.example.config.get("preset")))
        for peers in presets:
            all_keys, few_keys = differing(peers), telling(peers)
            for method in peers:
                run = method.example
                preset = [str(run.config.get("preset"))] if len(presets) > 1 else []
                settings = [f"{key}={show(run.learned.get(key))}" for key in all_keys]
                method.label = " ".join([run.name, *(f"preset={each}" for each in preset), *settings])
                words = [*preset, *(in_words(key, run.learned.get(key)) for key in few_keys)]
                method.legend = ", ".join(words if words and len(names) == 1 else [run.name, *words])
    for key in ("source", "start", "hash"):
        for twins in split(methods, lambda method: method.label):
            values = [getattr(method.example, key) or "none" for method in twins]
            for method, value in zip(twins, values, strict=True) if len(set(values)) > 1 else []:
                method.label += f" {key}={value}"
                method.legend += f", {key} {value[:4]}"
    alike = [twins for met in meetings(methods) for twins in split(met, lambda method: method.legend) if len(twins) > 1]
    for method in (method for twins in alike for method in twins):
        method.legend = method.label


def in_words(key: str, value: Any) -> str:
    words = key.replace("_", " ")
    if isinstance(value, bool) or value is None:
        return words if value else f"no {words}"
    return f"{words} {' '.join(map(show, value)) if isinstance(value, list) else show(value)}"


def show(value: Any) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    )
