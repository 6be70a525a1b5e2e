"""Reruns the best trials, and the untuned settings, on fresh seeds. Only these scores choose the winner."""

import json
import shlex
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from onefile_rl.files import write
from onefile_rl.flags import as_flags
from onefile_rl.runs import Run, read_run
from onefile_rl.scores import marked
from onefile_rl.scripts import python_command
from onefile_rl.sweep import state
from onefile_rl.sweep.jobs import Job
from onefile_rl.tables import Cell, Table, shown
from onefile_rl.tune.plan import METRICS, Plan
from onefile_rl.tune.space import Settings
from onefile_rl.tune.study import Study

UNTUNED = "untuned"


@dataclass
class Finalist:
    name: str
    changes: Settings  # from the untuned settings
    jobs: list[Job]
    runs: list[Run] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def choose(study: Study) -> list[Finalist]:
    """The untuned settings, and then the best trials that differ from them and from each other."""
    plan, chosen = study.plan, {UNTUNED: Settings()}
    for trial in study.finished():
        changes = {name: value for name, value in study.settings(trial).items() if value != plan.base[name]}
        if len(chosen) <= plan.finalists and changes not in chosen.values():
            chosen[f"trial-{trial.number}"] = changes
    return [Finalist(name, changes, plan.final_jobs(name, changes)) for name, changes in chosen.items()]


def read_scores(finalist: Finalist, metric: str) -> None:
    for job in finalist.jobs:
        folder, changes = state.standing(job, {})
        record = state.read_record(job)
        try:
            if not folder:
                raise ValueError(record.get("last_line") or f"{', '.join(changes)} changed under it")
            run = read_run(folder, tags=[])
            if METRICS[metric] not in run.result:
                raise ValueError(f"its result has no {metric}")
        except ValueError as error:
            finalist.failures.append(f"{finalist.name} failed on seed {job.seed}: {error} (see {job.file('.log')})")
        else:
            finalist.runs.append(run)
            finalist.scores.append(float(run.result[METRICS[metric]]))


def ranked(finalists: list[Finalist]) -> list[Finalist]:
    """Those that never failed, best first. The untuned settings win a tie."""
    return sorted((each for each in finalists if not each.failures), key=lambda each: -statistics.fmean(each.scores))


def table(finalists: list[Finalist], metric: str) -> Table:
    rows: list[list[Cell]] = []
    for each in ranked(finalists):
        mean = marked(statistics.fmean(each.scores), each.runs)
        spread = statistics.stdev(each.scores) if len(each.scores) > 1 else None
        flags = shlex.join(as_flags(each.changes))
        steps = round(statistics.fmean(run.result["steps"] for run in each.runs))  # Longer rollouts overshoot more.
        rows.append([each.name, len(each.scores), steps, mean, spread, min(each.scores), max(each.scores), flags])
    score = "Return" if metric == "return" else "Success"
    columns = ["Settings", "Seeds", "Steps", score, "SD", "Lowest", "Highest", "Flags"]
    return Table(columns, rows, [failure for each in finalists for failure in each.failures])


def verdict(best: Finalist, untuned: Finalist) -> str:
    score = shown(statistics.fmean(best.scores))
    if best is untuned:
        return f"No trial beat the untuned settings, which score {score} on fresh seeds."
    if untuned.failures:
        return f"{best.name} scores {score} on fresh seeds, where the untuned settings fail."
    words = f"{best.name} scores {score} on fresh seeds, against {shown(statistics.fmean(untuned.scores))} untuned."
    if len(best.scores) < 3:
        return f"{words} With so few seeds that may be luck: raise --final-seeds."
    if min(best.scores) <= max(untuned.scores):
        return f"{words} Their seeds overlap, so that may be luck: raise --final-seeds."
    return f"{words} Its worst seed beats their best."


def write_best(plan: Plan, best: Finalist, path: Path) -> None:
    """The whole config of its first seed, so that a later change to a preset cannot change its meaning."""
    label = " ".join(plan.untuned.given.get("exp-name", []))
    settings = best.runs[0].config | {"exp_name": label, "log_dir": "runs"}
    write(path, json.dumps(settings, indent=2) + "\n")


def training_command(plan: Plan, best: Finalist) -> str:
    words = [*python_command(Path(plan.untuned.script)), *as_flags({"config": str(plan.folder / "best.json")})]
    env = best.runs[0].env  # A script looks for a module of the user's only if the id is typed.
    return shlex.join([*words, *(as_flags({"env-id": env}) if ":" in env else [])])
