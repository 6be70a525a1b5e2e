"""The report's sections that compare methods across tasks."""

import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from onefile_rl.methods import Method, notes
from onefile_rl.report import aggregate, plots
from onefile_rl.report.scores import seed_count
from onefile_rl.report.styles import Style
from onefile_rl.scores import marked
from onefile_rl.tables import Cell, Table, markdown, section

MAX_PAIRED = 6  # with more methods than this, each is compared with the best alone


def sections(methods: list[Method], styles: dict[str, Style], out: Path) -> Iterator[str]:
    yield from compare(methods, styles, "atari", "Human-normalised score", out)
    yield from atari_5(methods, out)
    yield from compare(methods, styles, "success", "Success rate", out)
    if any(task_scores(method, "atari") for method in methods):
        yield "Random and human Atari scores are those that DeepMind's dqn_zoo lists."


def task_scores(method: Method, kind: str) -> dict[str, np.ndarray]:
    """By environment, each run's score on a scale that tasks share."""
    scores = {}
    for env, runs in method.runs.items():
        if kind == "atari":
            values = [aggregate.human_normalised(env, run.result["return_mean"]) for run in runs]
        else:
            values = [run.result.get("success_rate") for run in runs]
        if None not in values:
            scores[env] = np.array(values, float)
    return scores


def atari_5(methods: list[Method], out: Path) -> Iterator[str]:
    """A row for each method that ran the five games under one form of id, such as ALE/*-v5."""
    rows: list[list[Cell]] = []
    for method in methods:
        scores = task_scores(method, "atari")
        for form in (env.replace("Phoenix", "*") for env in scores if "Phoenix" in env):
            envs = [form.replace("*", game) for game in aggregate.ATARI_5]
            if set(envs) <= set(scores):
                runs = [run for env in envs for run in method.runs[env]]
                estimate = aggregate.atari_5([scores[env].mean() for env in envs])
                rows.append([method.label, form, len(runs), marked(estimate, runs)])
    if rows:
        note = "The median human-normalised score of all 57 games, estimated from five (Aitchison et al. 2022)."
        yield section("## Atari-5", note, Table(["Method", "Games", "Runs", "Estimated median"], rows), out / "atari_5")


def cells(estimate_and_interval: np.ndarray) -> list[float | None]:
    return [None if np.isnan(number) else number for number in estimate_and_interval.tolist()]


def compare(methods: list[Method], styles: dict[str, Style], kind: str, scale: str, out: Path) -> Iterator[str]:
    """For each set of tasks that some method ran, compare all methods that ran the whole of it."""
    found = {method.label: task_scores(method, kind) for method in methods}
    by_label = {method.label: method for method in methods}
    legends = {method.label: method.legend for method in methods}
    sets = {tuple(sorted(scores)) for scores in found.values() if len(scores) > 1}
    for number, tasks in enumerate(sorted(sets, key=lambda tasks: (-len(tasks), tasks)), start=1):
        name = kind if number == 1 else f"{kind}{number}"
        scores = {label: [own[task] for task in tasks] for label, own in found.items() if set(tasks) <= set(own)}
        iqms = {label: aggregate.interval(aggregate.iqm, own) for label, own in scores.items()}
        rows: list[list[Cell]] = []
        for label, own in scores.items():
            runs = [run for task in tasks for run in by_label[label].runs[task]]
            iqm, low, high = cells(iqms[label])
            others = [marked(float(statistic(own)), runs) for statistic in (aggregate.median, aggregate.mean)]
            rows.append([label, len(runs), marked(iqm, runs), low, high, *others])
        note = f"Tasks: {markdown(', '.join(tasks))}. Intervals are 95%, by a bootstrap of seeds within each task."
        counts = [len(task) for own in scores.values() for task in own]
        if min(counts) == 1:
            note += " A method with one seed on some task has none."
        about = f"Final evaluation on {len(tasks)} tasks, {seed_count(counts)} each."
        about += " Shaded: 95% bootstrap interval." if max(counts) > 1 else ""
        columns = ["Method", "Runs", "IQM", "Low", "High", "Median", "Mean"]
        table = Table(columns, rows, notes([by_label[label] for label in scores]))
        yield section(f"## {scale} across {len(tasks)} tasks", note, table, out / f"{name}_iqm")
        bars = [(legends[label], styles[legends[label]], iqm) for label, iqm in iqms.items()]
        plots.intervals(bars, f"{scale}: interquartile mean", about, out / f"{name}_iqm")

        everything = np.concatenate([task for own in scores.values() for task in own])
        thresholds = np.linspace(min(0, everything.min()), max(1, np.percentile(everything, 95)), 101)
        statistic = partial(aggregate.profile, thresholds=thresholds)
        profiles = [plots.Line(legends[x], thresholds, aggregate.interval(statistic, own)) for x, own in scores.items()]
        legend = {legends[label]: styles[legends[label]] for label in scores}
        layout = plots.Layout(scale, "Share of runs above", about)
        plots.lines([plots.Panel("Performance profile", profiles, {})], legend, layout, out / f"{name}_profile")
        yield f"![IQM]({name}_iqm.png) ![performance profile]({name}_profile.png)"

        ranked = sorted(scores, key=lambda label: -iqms[label][0])
        pairs = list(itertools.combinations(ranked, 2))[: None if len(ranked) <= MAX_PAIRED else len(ranked) - 1]
        if pairs:
            chances = {(x, y): aggregate.interval(aggregate.improvement, scores[x], scores[y]) for x, y in pairs}
            table = Table(["X", "Y", "P(X > Y)", "Low", "High"], [[*pair, *cells(chances[pair])] for pair in pairs])
            note = "The chance that a run of X beats a run of Y on a task drawn at random."
            yield section("### Probability of improvement", note, table, out / f"{name}_improvement")
            bars = [
                (f"{legends[x]}  >  {legends[y]}", styles[legends[x]], chance) for (x, y), chance in chances.items()
            ]
            plots.intervals(bars, "Probability of improvement", about, out / f"{name}_improvement", mark=0.5)
            yield f"![probability of improvement]({name}_improvement.png)"
