"""A figure of learning curves, from its description and the runs."""

import re
from dataclasses import dataclass
from pathlib import Path

from onefile_rl.methods import Method
from onefile_rl.report import aggregate, plots
from onefile_rl.report.paper import RETURN, Figure, Paper
from onefile_rl.report.scores import seed_count
from onefile_rl.report.selection import by_env, chosen
from onefile_rl.report.styles import Style
from onefile_rl.tables import Cell
from onefile_rl.user_input import BadInput

CSV_COLUMNS = ["Figure", "Tag", "Environment", "Method", "Seeds", "Axis", "X", "Mean", "Low", "High", "Band"]
AXES = {"steps": (0, 1, "Steps"), "time": (1, 60, "Minutes")}  # a curve's column, what to divide it by, and the unit
Y_LABELS = {RETURN: "Training return", "charts/episodic_length": "Training episode length"}
Y_LABELS |= {"eval/return": "Evaluation return", "eval/success_rate": "Evaluation success rate"}


@dataclass
class Curves:
    figure: Figure
    methods: list[Method]
    panels: list[plots.Panel]
    rows: list[list[Cell]]  # every plotted point
    notes: list[str]  # what is missing from it
    about: str = ""  # what its lines and bands are

    def draw(self, styles: dict[str, Style], out: Path) -> None:
        figure, words = self.figure, re.sub("[_/]", " ", self.figure.tag.removeprefix("charts/")).capitalize()
        x_label = AXES[figure.x][2] if figure.xlabel is None else figure.xlabel
        y_label = Y_LABELS.get(figure.tag, words) if figure.ylabel is None else figure.ylabel
        note, sizes = self.about if figure.note is None else figure.note, (figure.width, figure.panel_height)
        layout = plots.Layout(x_label, y_label, note, figure.xscale, *sizes, figure.columns)
        legend = {method.legend: styles[method.legend] for method in self.methods}
        plots.lines(self.panels, legend, layout, out / figure.file)


def titles(envs: list[str]) -> dict[str, str]:
    """An Atari game goes by its name, unless two ids share that."""
    short = {env: re.sub(r"^ALE/(\w+)-v5$|^(\w+)NoFrameskip-v4$", r"\1\2", env) for env in envs}
    return short if len(set(short.values())) == len(envs) else {env: env for env in envs}


def compute(figure: Figure, methods: list[Method], paper: Paper) -> Curves:
    methods, envs = chosen(figure, methods)
    xlims, ylims, names = by_env(figure.xlim, envs), by_env(figure.ylim, envs), titles(envs) | paper.env_labels
    levels: dict[str, dict[str, float]] = {env: {} for env in envs}
    for level in figure.lines:
        if level.label in (method.legend for method in methods):
            raise BadInput(f"{level.label!r} labels both a method and a line")
        for env, height in by_env(level.y, envs).items():
            levels[env][level.label] = height

    column, divisor, unit = AXES[figure.x]
    counts = [sum(figure.tag in run.curves for run in runs) for method in methods for runs in method.runs.values()]
    counts = list(filter(None, counts)) or [1]
    bootstrap = min(counts) >= aggregate.BOOTSTRAP_SEEDS
    band = "95% bootstrap interval" if bootstrap else "lowest to highest seed"
    words = f"Line: mean of {seed_count(counts)}. Band: {band}." if max(counts) > 1 else "Line: 1 seed."
    curves = Curves(figure, methods, [], [], [], words)
    for env in envs:
        lines = []
        for method in (method for method in methods if env in method.runs):
            runs = method.runs[env]
            found = [run.curves[figure.tag][:, [column, 2]] / (divisor, 1) for run in runs if figure.tag in run.curves]
            if len(found) < len(runs):
                curves.notes.append(f"{len(found)} of {len(runs)} runs of {method.label} on {env} have {figure.tag}.")
            if not found:
                continue
            smooth = [aggregate.smoothed(curve, figure.smooth) for curve in found]
            x, y = aggregate.band(smooth, paper.points, bootstrap)
            if not len(x):
                curves.notes.append(f"The runs of {method.label} on {env} share no span of {figure.x}: no curve.")
                continue
            lines.append(plots.Line(method.legend, x, y))
            about: list[Cell] = [figure.file, figure.tag, env, method.label, len(found), unit.lower()]
            curves.rows += [[*about, *point, band] for point in zip(x.tolist(), *y.tolist(), strict=True)]
        if lines:
            curves.panels.append(plots.Panel(names[env], lines, levels[env], xlims.get(env), ylims.get(env)))
    return curves
