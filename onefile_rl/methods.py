"""Pools finished runs into methods, and labels them."""

import ast
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from onefile_rl.runs import LeftOut, Run, short_id


@dataclass
class Method:
    """One script with one set of settings, on any environments; or the runs that a paper's file calls one."""

    runs: dict[str, list[Run]]  # by environment, in order of seed
    label: str = ""  # in tables
    legend: str = ""  # in figures: shorter, and shared by methods that differ only from one environment to the next
    note: str = ""  # what a reader must know, such as what was pooled on purpose

    @property
    def every_run(self) -> list[Run]:
        return [run for runs in self.runs.values() for run in runs]

    @property
    def example(self) -> Run:
        return next(iter(self.runs.values()))[0]


def split[T](items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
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


def code(run: Run) -> str:
    """The script alone, without the environment's module, which is in `source` too."""
    try:
        return parsed((run.folder / "script.py").read_bytes()) if run.origin else run.source
    except OSError, SyntaxError, ValueError:
        return run.source


@cache
def parsed(source: bytes) -> str:
    return short_id(ast.dump(ast.parse(source)))


def kind(run: Run) -> tuple[str, ...]:
    """What runs of one method share, whatever their environments."""
    return code(run) or run.result["script"], run.start, json.dumps(run.learned, sort_keys=True)


def contested(runs: Iterable[Run]) -> list[str]:
    """The files that were not the same for all the runs that read them."""
    versions = Counter(name for name, _ in {pair for run in runs for pair in run.files.items()})
    return sorted(name for name, count in versions.items() if count > 1)


def identified(runs: list[Run]) -> list[Run]:
    """The runs with what only other runs show: which `inputs` they had, and a renamed old folder's hash."""
    hashes, found = {content(run): run.hash for run in runs if run.hash}, []
    for alike in split(runs, kind):
        names = contested(alike)
        for run in alike:
            versions = {name: run.files[name] for name in names if name in run.files}
            inputs = run.inputs or (short_id(json.dumps(versions)) if versions else "")
            found.append(replace(run, hash=run.hash or hashes.get(content(run), ""), inputs=inputs))
    return found


def passed_over(run: Run, counted: Run) -> LeftOut:
    if run.created == counted.created:
        return LeftOut(run.folder.name, "duplicate", f"the same hash and seed as {counted.folder}")
    scores = f"this one scored {run.result['return_mean']:.6g}, and that one {counted.result['return_mean']:.6g}"
    return LeftOut(run.folder.name, "repeat", f"the newest with this hash and seed counts: {counted.folder}; {scores}")


def pool(runs: list[Run], by_name: bool = True) -> tuple[list[Method], list[LeftOut]]:
    """Pool runs of one hash, name and inputs, with each seed's newest. Then join those that differ in environment."""

    def name(run: Run) -> tuple[str, str]:
        return run.name if by_name else "", run.inputs

    def identity(run: Run) -> Hashable:
        # The hash of release 0.1 or 0.2 may be lost, or also cover where the file to start from lay.
        if "hash" not in run.origin and (run.start or not run.hash):
            return name(run), content(run)
        return name(run), run.env, run.hash, run.source if run.origin else None

    hashes, left_out = [], []
    for group in split(identified(runs), identity):
        seeds = split(sorted(group, key=lambda run: -run.created), lambda run: run.result["seed"])
        hashes.append([newest for newest, *_ in seeds])
        left_out += [passed_over(run, newest) for newest, *others in seeds for run in others]
    kinds = split(hashes, lambda group: (name(group[0]), kind(group[0])))
    methods = [as_method(run for group in part for run in group) for alike in kinds for part in join(alike)]
    label(methods)
    for namesakes in (part for met in meetings(methods) for part in split(met, lambda method: method.example.name)):
        note_other_code(namesakes)
    return sorted(methods, key=lambda method: method.label), left_out


def groups(methods: list[Method], envs: list[str] | None = None) -> list[tuple[str, str, list[Run]]]:
    """Environment, label and runs: by environment, then in the methods' order."""
    envs = envs or sorted({env for method in methods for env in method.runs})
    return [(env, method.label, method.runs[env]) for env in envs for method in methods if env in method.runs]


def notes(methods: list[Method]) -> list[str]:
    """What a reader of these methods' scores must know: their own notes, and whose inputs differ."""
    found = [method.note for method in methods if method.note]
    for met in sorted(meetings(methods), key=lambda met: [method.label for method in met]):
        runs = [run for method in met for run in method.every_run]
        if len(met) > 1 and (names := [name for name in contested(runs) if not name.endswith(".py")]):
            newest = max(met, key=lambda method: max(run.created for run in method.every_run))
            found.append(f"Runs read different versions of {', '.join(names[:5])}. The newest is of {newest.label}.")
    return list(dict.fromkeys(found))


def join(hashes: list[list[Run]]) -> list[list[list[Run]]]:
    """Hashes of one script and its settings are one method, unless that would hide a change to a user's module."""

    def each_env_once(part: list[list[Run]]) -> bool:
        return len({group[0].env for group in part}) == len(part)

    if each_env_once(hashes) and len({group[0].source for group in hashes if ":" not in group[0].env}) <= 1:
        return [hashes]
    parts = []
    for part in split(hashes, lambda group: group[0].source):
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
                settings = [f"{key}={show(run.learned[key])}" for key in all_keys if key in run.learned]
                method.label = " ".join([run.name, *(f"preset={each}" for each in preset), *settings])
                words = [*preset, *(in_words(key, run.learned[key]) for key in few_keys if key in run.learned)]
                method.legend = ", ".join(words if words and len(names) == 1 else [run.name, *words])
    for key in ("source", "start", "inputs", "hash"):
        for twins in split(methods, lambda method: method.label):
            values = [getattr(method.example, key) or "none" for method in twins]
            for method, value in zip(twins, values, strict=True) if len(set(values)) > 1 else []:
                method.label += f" {key}={value}"
                method.legend += f", {key} {value[:4]}"
    alike = [twins for met in meetings(methods) for twins in split(met, lambda method: method.legend) if len(twins) > 1]
    for method in (method for twins in alike for method in twins):
        method.legend = method.label


def note_other_code(namesakes: list[Method]) -> None:
    """Labels that name only settings would credit those with what an edit of the script did."""
    if len({code(method.example) for method in namesakes}) > 1:
        for method in (method for method in namesakes if " source=" not in method.label):
            method.note = f"The methods named {method.example.name} also differ in their code."


def in_words(key: str, value: Any) -> str:
    words = key.replace("_", " ")
    if isinstance(value, bool) or value is None:
        return words if value else f"no {words}"
    return f"{words} {' '.join(map(show, value)) if isinstance(value, list) else show(value)}"


def show(value: Any) -> str:
    return (
        value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
    )
