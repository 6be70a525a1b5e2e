"""What the search saw: a table of its trials, and a figure of how much each flag mattered."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter
from optuna.trial import FrozenTrial

from onefile_rl.report import plots
from onefile_rl.tables import Cell, Table
from onefile_rl.tune.space import encoded, is_number
from onefile_rl.tune.study import Study, outcome

COLUMNS = 3
MIN_TRIALS = 10  # With fewer, chance decides which flag seems to matter.
LOOKS: dict[str, dict[str, Any]] = {
    "finished": {"marker": "o", "color": "#0072B2", "s": 14},
    "pruned": {"marker": "x", "color": "0.55", "s": 12, "linewidths": 0.8},
}


def ended(study: Study) -> list[FrozenTrial]:
    return [trial for trial in study.trials() if trial.state.is_finished()]


def trials_table(study: Study) -> Table:
    """A pruned trial's score is that of its last evaluation."""
    rows: list[list[Cell]] = []
    for trial in ended(study):
        values = [value if is_number(value) else encoded(value) for value in study.settings(trial).values()]
        rows.append([trial.number, outcome(trial), trial.value, *values, trial.user_attrs.get("cause")])
    return Table(["Trial", "Outcome", "Search score", *study.plan.space, "Cause"], rows)


def ranks(keys: Sequence[Any]) -> np.ndarray:
    """Equal keys share their mean rank."""
    ordered = sorted(keys)
    return np.array([bisect_left(ordered, key) + bisect_right(ordered, key) for key in keys]) / 2


def explained(values: list[Any], scores: np.ndarray) -> float:
    """The adjusted R squared of a fit to the scores: a parabola in a number's rank, or a mean for each other choice."""
    if all(map(is_number, values)):
        columns = np.vander(ranks(values) / len(values), 3)
    else:
        choices = list(map(encoded, values))
        columns = np.equal.outer(choices, sorted(set(choices))).astype(float)
    weights, _, fitted, _ = np.linalg.lstsq(columns, scores)
    if fitted >= len(scores):
        return 0.0
    noise = np.square(scores - columns @ weights).sum() / (len(scores) - fitted)
    return max(0.0, float(1 - noise / scores.var(ddof=1)))


def importances(study: Study) -> dict[str, float]:
    """The share of the variance in the trials' ranks that each flag explains alone. Empty with too few trials.

    Pruned and failed trials rank below all that finished.
    """
    trials = ended(study)
    standings = [(outcome(trial) == "finished", trial.values[0] if trial.values else -math.inf) for trial in trials]
    if len(trials) < MIN_TRIALS or len(set(standings)) < 2:
        return {}
    settings = list(map(study.settings, trials))
    return {name: explained([each[name] for each in settings], ranks(standings)) for name in study.plan.space}


def draw_flag(axes: Axes, study: Study, name: str) -> None:
    entry = study.plan.space[name]
    if isinstance(entry, list):
        entry = sorted(entry) if all(map(is_number, entry)) else entry
        labels = [encoded(choice)[:16] for choice in entry]
        axes.set_xticks(range(len(entry)), labels, rotation=30 if len("".join(labels)) > 24 else 0)
        axes.set_xlim(-0.5, len(entry) - 0.5)
    elif entry["log"] and entry["high"] >= 10 * entry["low"]:
        axes.set(xscale="log", xlim=(entry["low"] / 1.2, entry["high"] * 1.2))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4))
    for kind, look in LOOKS.items():
        trials = [trial for trial in ended(study) if outcome(trial) == kind and trial.values]
        values = [study.settings(trial)[name] for trial in trials]
        places = list(map(entry.index, values)) if isinstance(entry, list) else values
        axes.scatter(places, [trial.values[0] for trial in trials], **look)
    axes.set_xlabel(f"--{name}")


@mpl.rc_context(plots.STYLE)
def draw(study: Study, stem: Path) -> None:
    shares = importances(study)
    names = sorted(study.plan.space, key=lambda name: -shares.get(name, 0))
    columns = min(COLUMNS, len(names))
    heights = [0.5 + 0.16 * len(names), *[1.6] * math.ceil(len(names) / columns)]
    figure = plots.new_figure(plots.WIDTHS["page"], sum(heights))
    grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
    bars = figure.add_subplot(grid[0, :])
    bars.barh([f"--{name}" for name in names], [shares.get(name, 0) for name in names], color="#0072B2")
    unknown = f"To tell what mattered takes {MIN_TRIALS} trials, with different scores"
    bars.set(xlabel="Share of the variance in the trials' ranks that the flag explains" if shares else unknown)
    bars.set(xlim=(0, 1), ylim=(len(names) - 0.5, -0.5))
    bars.grid(False, axis="y")
    for index, name in enumerate(names):
        axes = figure.add_subplot(grid[1 + index // columns, index % columns])
        draw_flag(axes, study, name)
        axes.set_ylabel(f"Search {study.plan.metric.replace('_', ' ')}" if index % columns == 0 else "")
    note = f"{len(ended(study))} trials of one seed each. Dots: finished. Crosses: pruned, at their last evaluation."
    plots.add_foot(figure, note)
    plots.save(figure, stem)
