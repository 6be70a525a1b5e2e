"""The search space: a family's default, changed by the user's file. Each flag has a list of choices, or a range."""

import json
import math
import re
from pathlib import Path
from typing import Any

import optuna

from onefile_rl.flags import flag_name
from onefile_rl.user_input import BadInput, nearest, read_toml

Space = dict[str, Any]  # by flag, a list of choices or {low, high, log}
Settings = dict[str, Any]  # by flag


def family_space(source: bytes) -> Space:
    """An edited copy keeps its ALGORITHM, and so its family."""
    named = re.search(rb"""(?m)^ALGORITHM = ["'](\w+)["']""", source)
    for family in read_toml(Path(__file__).with_name("spaces.toml"))["families"]:
        if named and named[1].decode() in family.pop("scripts"):
            return dict(family)
    return {}


def read_space(path: Path) -> tuple[Space, bool]:
    """The file's flags, and whether the family's others are searched too."""
    entries = read_toml(path)
    defaults = entries.pop("defaults", True)
    if not isinstance(defaults, bool):
        raise BadInput(f"{path}: `defaults` must be true or false")
    space = {flag_name(name): entry for name, entry in entries.items()}
    if len(space) < len(entries):
        raise BadInput(f"{path} has one flag twice, with - and with _")
    return space, defaults


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def resolved_range(name: str, entry: dict[str, Any], base: Settings) -> dict[str, Any]:
    """With `of` multiplied in, and with whole numbers as its ends if the flag takes those."""
    known = ("low", "high", "log", "of")
    if unknown := [key for key in entry if key not in known]:
        raise BadInput(f"{name}: unknown key {unknown[0]!r}; a range has {', '.join(known)}")
    low, high, log = entry.get("low"), entry.get("high"), entry.get("log", False)
    if low is None or high is None or not (is_number(low) and is_number(high) and low < high):
        raise BadInput(f"{name}: a range needs the numbers `low` and `high`, and the first must be lower")
    if not isinstance(log, bool) or (log and low <= 0):
        raise BadInput(f"{name}: `log` must be true or false, and with it `low` must be above 0")
    if base[name] is not None and not is_number(base[name]):
        raise BadInput(f"{name} is not a number, so give it a list of choices")
    if "of" in entry:
        unit = base.get(flag_name(str(entry["of"])))
        if unit is None or not is_number(unit) or unit <= 0:
            raise BadInput(f"{name}: `of` must name a flag whose value is above 0, not {entry['of']!r}")
        low, high = low * unit, high * unit
    if not isinstance(low + high if base[name] is None else base[name], int):
        return {"low": float(low), "high": float(high), "log": log}
    if math.ceil(low) > high and "of" not in entry:
        raise BadInput(f"{name} takes whole numbers, and there is none from {low} to {high}")
    return {"low": math.ceil(low), "high": max(math.ceil(low), math.floor(high)), "log": log}


def resolved(name: str, entry: Any, base: Settings) -> Any:
    if name == "env-id" or name.startswith("eval-"):
        raise BadInput(f"{name} decides how trials are scored, so it cannot be searched")
    if name not in base:
        raise BadInput(f"{name!r} is not a setting that decides what the script learns; {nearest(name, base)}")
    if isinstance(entry, dict):
        return resolved_range(name, entry, base)
    if not isinstance(entry, list):
        raise BadInput(f"{name}: give a list of choices, or {{ low = ..., high = ... }}. One value goes after `--`")
    return [each for index, each in enumerate(entry) if each not in entry[:index]]


def build(source: bytes, file: Path | None, base: Settings, fixed: set[str]) -> Space:
    """`base` has the untuned settings, and `fixed` the flags that the user gave a value."""
    own, defaults = read_space(file) if file else ({}, True)
    space = {}
    for name, entry in family_space(source).items() if defaults else []:
        if name in base and name not in fixed:  # A list of ours also gets the untuned value.
            space[name] = resolved(name, [*entry, base[name]] if isinstance(entry, list) else entry, base)
    for name, entry in own.items():
        if entry and name in fixed:
            raise BadInput(f"--{name} after `--` would cancel the search over it in {file}: keep one")
        try:
            space[name] = resolved(name, entry, base)
        except BadInput as error:
            raise BadInput(f"{file}: {error}") from None
    if not any(space.values()):
        raise BadInput("there is nothing to search: give flags their ranges in a --space file, as docs/tuning.md shows")
    return {name: entry for name, entry in space.items() if entry}


def encoded(choice: Any) -> str:
    """Optuna stores only plain values, and a choice may be a list."""
    return json.dumps(choice, default=str)


def suggest(trial: optuna.Trial, name: str, entry: Any) -> None:
    """Have the sampler choose the flag's value, unless the trial has one."""
    if isinstance(entry, list):
        trial.suggest_categorical(name, [encoded(choice) for choice in entry])
    elif isinstance(entry["low"], int):
        trial.suggest_int(name, **entry)
    else:
        trial.suggest_float(name, **entry)


def as_settings(space: Space, parameters: dict[str, Any]) -> Settings:
    """A trial's parameters as flags' values. A number is kept to a few digits, so that people can read it."""
    settings = {}
    for name, entry in space.items():
        value = parameters[name]
        if isinstance(entry, list):
            value = json.loads(value)
        elif isinstance(value, float):
            scale = value if entry["log"] else math.inf
            digits = 2 - math.floor(math.log10(min(scale, entry["high"] - entry["low"])))
            value = min(max(round(value, digits), entry["low"]), entry["high"])
        settings[name] = value
    return settings


def nearest_point(space: Space, base: Settings) -> dict[str, Any]:
    """The parameters that come closest to the untuned settings."""
    point: dict[str, Any] = {}
    for name, entry in space.items():
        if isinstance(entry, list):
            if base[name] in entry:
                point[name] = encoded(entry[entry.index(base[name])])
        elif base[name] is not None:
            point[name] = min(max(base[name], entry["low"]), entry["high"])
    return point


def in_words(entry: Any) -> str:
    if isinstance(entry, list):
        return ", ".join(map(encoded, entry))
    return f"{entry['low']:g} to {entry['high']:g}" + ", on a log scale" * entry["log"]
