"""The tables of final scores, and of the steps and time to reach a score."""

import numpy as np

from onefile_rl.methods import Method, groups, notes
from onefile_rl.report import aggregate
from onefile_rl.runs import Run
from onefile_rl.scores import average, marked
from onefile_rl.tables import Cell, Table

RESULT_COLUMNS = ["Environment", "Method", "Seeds", "Steps", "Minutes", "Return", "SD", "Success", "Last-step success"]
RESULT_COLUMNS += ["Human-normalised", "Cut episodes", "Untrained"]
REACH_COLUMNS = ["Goal", "Reached", "Never", "Steps to goal", "Minutes to goal"]
RUN_COLUMNS = ["Environment", "Method", "Seed", "Minutes", "Return", "Episode SD", "Success", "Hash", "Commit"]
RUN_COLUMNS += ["Name", "Source", "Start", "Cut episodes", "Folder", "Inputs", "Untrained"]
BRIEF_COLUMNS = ["Environment", "Method", "Seeds", "Return", "SD", "Success"]


def seed_count(counts: list[int]) -> str:
    fewest, most = min(counts), max(counts)
    return "1 seed" if most == 1 else f"{most} seeds" if fewest == most else f"{fewest} to {most} seeds"


def results_table(methods: list[Method], envs: list[str] | None = None) -> Table:
    rows: list[list[Cell]] = []
    for env, label, runs in groups(methods, envs):
        values = [[run.result[key] for key in ("steps", "seconds", "return_mean")] for run in runs]
        steps, seconds, score = np.mean(values, axis=0).tolist()
        spread = float(np.std(values, axis=0, ddof=1)[2]) if len(runs) > 1 else None
        others = [average(runs, "success_rate"), average(runs, "final_success_rate")]
        others.append(aggregate.human_normalised(env, score))
        row: list[Cell] = [env, label, len(runs), round(steps), seconds / 60, marked(score, runs), spread]
        counts = [sum(run.cut_episodes for run in runs) or None, sum(not run.trained for run in runs) or None]
        rows.append([*row, *(marked(each, runs) for each in others), *counts])
    return Table(RESULT_COLUMNS, rows, notes(methods))


def tasks_table(methods: list[Method]) -> Table:
    """Where one policy plays several tasks, its success at each."""
    rows: list[list[Cell]] = []
    for env, label, runs in groups(methods):
        for key in (key for key in runs[0].result if key.startswith("success_rate/")):
            rates = [run.result[key] for run in runs if key in run.result]
            rows.append(
                [env, label, key.partition("/")[2], len(rates), marked(float(np.mean(rates)), runs), min(rates)]
            )
    return Table(["Environment", "Method", "Task", "Seeds", "Success", "Worst seed"], rows)


def reach_cells(runs: list[Run], goal: float | None, tag: str, smooth: int) -> list[Cell]:
    """The medians count a seed that never got there as the slowest, so there are none unless most seeds did."""
    if goal is None or not any(tag in run.curves for run in runs):
        return [None] * len(REACH_COLUMNS)
    firsts = []
    for curve in (aggregate.smoothed(run.curves[tag], smooth) for run in runs if tag in run.curves):
        above = curve[curve[:, 2] >= goal]
        firsts.append(above[0, :2] if len(above) else np.full(2, np.inf))
    never = int(np.isinf(np.array(firsts)).any(axis=1).sum())
    steps, seconds = np.median(firsts, axis=0).tolist()
    medians: list[Cell] = [round(steps), seconds / 60] if np.isfinite(steps) else [None, None]
    return [goal, len(firsts) - never, never, *medians]


def reach_table(methods: list[Method], envs: list[str], goals: dict[str, float], tag: str, smooth: int) -> Table:
    """The results, and how soon each environment's goal was reached."""
    results = results_table(methods, envs)
    more = [reach_cells(runs, goals.get(env), tag, smooth) for env, _, runs in groups(methods, envs)]
    rows = [row + cells for row, cells in zip(results.rows, more, strict=True)]
    return Table(RESULT_COLUMNS + REACH_COLUMNS, rows, results.notes)


def runs_table(methods: list[Method]) -> Table:
    rows: list[list[Cell]] = []
    for env, label, runs in groups(methods):
        for run in runs:
            result = run.result
            row = [env, label, str(result["seed"]), result["seconds"] / 60, marked(float(result["return_mean"]), [run])]
            row += [result.get("return_std"), marked(result.get("success_rate"), [run]), run.hash or None]
            row += [result.get("commit"), run.name, run.source or None, run.start or None, run.cut_episodes or None]
            rows.append([*row, run.folder.name, run.inputs or None, None if run.trained else 1])
    return Table(RUN_COLUMNS, rows, notes(methods))
