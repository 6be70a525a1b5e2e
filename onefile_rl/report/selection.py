"""Finds the runs, methods and environments that a paper's file asks for."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from onefile_rl.methods import Method, as_method, differing, identified, pool, show, split
from onefile_rl.report.paper import Output, Selection
from onefile_rl.runs import LeftOut, Run
from onefile_rl.user_input import BadInput, nearest, pick


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say which part of the file a mistake is in."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from None


def select(wanted: Selection, runs: list[Run]) -> list[Run]:
    scripts = [Path(script).stem if script.endswith(".py") else script for script in wanted.script]
    conditions: list[tuple[str, list[str], Callable[[Run], str]]] = [
        ("script", scripts, lambda run: run.result["script"]),
        ("name", wanted.name, lambda run: run.name),
        ("environment", wanted.envs, lambda run: run.env),
        ("hash", wanted.hash, lambda run: run.hash),
        ("source", wanted.source, lambda run: run.source),
        ("start", wanted.start, lambda run: run.start or "none"),
        ("inputs", wanted.inputs, lambda run: run.inputs or "none"),
    ]
    for what, patterns, value_of in conditions:
        runs = keep(runs, what, patterns, value_of)
    for flag, value in wanted.settings.items():
        key, configs = flag.lstrip("-").replace("-", "_"), [run.implied | run.config for run in runs]
        keys = set[str]().union(*configs)
        if key not in keys:
            raise BadInput(f"no setting {flag!r}; {nearest(key, keys)}")
        runs = [run for run, config in zip(runs, configs, strict=True) if key in config and same(config[key], value)]
        if not runs:
            found = {show(config[key]) for config in configs if key in config}
            raise BadInput(f"no finished run with {flag} = {value!r}; {nearest(show(value), found)}")
    return keep(runs, "seed", list(map(str, wanted.seeds)), lambda run: str(run.result["seed"]))


def keep(runs: list[Run], what: str, patterns: list[str], value_of: Callable[[Run], str]) -> list[Run]:
    values = pick(patterns, map(value_of, runs), f"finished run with the {what}")
    return [run for run in runs if not patterns or value_of(run) in values]


def same(setting: Any, value: Any) -> bool:
    """TOML has no null, so "none" stands for it."""
    return setting == value or (setting is None and str(value).lower() in ("none", "null"))


def differences(parts: list[Method]) -> str:
    values = {key: [show(part.example.learned.get(key)) for part in parts] for key in differing(parts)}
    for key in ("source", "start", "inputs"):
        values[key] = [getattr(part.example, key) or "none" for part in parts]
    distinct = {key: sorted(set(each)) for key, each in values.items()}
    words = [f"{key} ({', '.join(each)})" for key, each in distinct.items() if len(each) > 1]
    return ", ".join(words) or f"hash ({', '.join(part.example.hash for part in parts)})"


def declared(selections: list[Selection], runs: list[Run]) -> tuple[list[Method], list[LeftOut]]:
    """A method for each selection, in the file's order, and the duplicates among their runs."""
    methods, left_out, runs = [], [], identified(runs)
    for wanted in selections:
        with within(f"method {wanted.label!r}"):
            parts, duplicates = pool(select(wanted, runs), by_name=False)
            if len(parts) > 1 and not wanted.pool:
                advice = "Select fewer, as with `settings = { NAME = VALUE }`, or join them with `pool = true`"
                raise BadInput(f"its runs differ in {differences(parts)}. {advice}")
        method = as_method(run for part in parts for run in part.every_run)
        method.label = method.legend = wanted.label
        if len(parts) > 1:
            method.note = f"{wanted.label}: runs that differ in {differences(parts)} were declared one method."
            if len(split(method.every_run, lambda run: (run.env, run.result["seed"]))) < len(method.every_run):
                method.note += " Some share a seed, so they may not be independent."
        methods.append(method)
        left_out += duplicates
    return methods, list(dict.fromkeys(left_out))


def chosen(output: Output, methods: list[Method]) -> tuple[list[Method], list[str]]:
    """A figure's or table's methods, with their runs on its environments alone, and those environments. In order."""
    by_label = {method.label: method for method in methods}
    methods = [by_label[label] for label in pick(output.methods, by_label, "method")] or methods
    known = sorted({env for method in methods for env in method.runs})
    envs = pick(output.envs, known, "run of its methods on") or known
    narrowed = [replace(each, runs={env: each.runs[env] for env in envs if env in each.runs}) for each in methods]
    for method in narrowed:
        if not method.runs and method.label in output.methods:
            raise BadInput(f"{method.label!r} has no runs on {', '.join(envs)}")
    return [method for method in narrowed if method.runs], envs


def by_env[T](values: dict[str, T], envs: Iterable[str]) -> dict[str, T]:
    """Spread a table whose keys are ids or patterns over the environments. A later key wins."""
    return {env: value for pattern, value in values.items() for env in pick([pattern], envs, "environment")}
