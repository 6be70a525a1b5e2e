"""Draws figures at the size that they are printed, as PDF and PNG."""

import io
import math
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from matplotlib.transforms import ScaledTranslation

from onefile_rl.files import write
from onefile_rl.report.paper import WIDTHS
from onefile_rl.report.styles import Style

LEVEL_DASHES = [(0, (6, 3)), (0, (1, 2)), (0, (6, 2, 1, 2)), (0, (6, 2, 1, 2, 1, 2))]
STYLE: Any = {"font.size": 8, "xtick.labelsize": 7, "ytick.labelsize": 7, "figure.labelsize": 8, "axes.linewidth": 0.6}
STYLE |= {"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.useoffset": False}
STYLE |= {"axes.grid": True, "grid.alpha": 0.25, "grid.linewidth": 0.5, "legend.frameon": False}
STYLE |= {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}  # labels stay text
STYLE |= {"pdf.fonttype": 42, "pdf.use14corefonts": False, "savefig.bbox": "standard"}  # embedded fonts, exact size


class Line(NamedTuple):
    label: str
    x: np.ndarray
    y: np.ndarray  # [3, len(x)]: the estimate, and its interval's ends


class Panel(NamedTuple):
    title: str
    lines: list[Line]
    levels: dict[str, float]  # reference lines, by label
    xlim: list[float] | None = None
    ylim: list[float] | None = None


class Layout(NamedTuple):
    """Sizes are in inches. What is None follows from the number of panels."""

    x_label: str
    y_label: str
    note: str  # says what the lines and bands are
    xscale: str = "linear"
    width: float | None = None
    panel_height: float | None = None
    columns: int | None = None


def new_figure(width: float, height: float) -> Figure:
    return FigureCanvasAgg(Figure(figsize=(width, height), layout="constrained")).figure


def save(figure: Figure, stem: Path) -> None:
    figure.get_layout_engine().execute(figure)  # type: ignore[union-attr]
    figure.set_layout_engine(None)  # Once is enough for both files.
    formats: dict[str, dict[str, Any]] = {"png": {"dpi": 200}, "pdf": {"metadata": {"CreationDate": None}}}
    for name, options in formats.items():
        content = io.BytesIO()
        figure.savefig(content, format=name, **options)
        write(Path(f"{stem}.{name}"), content.getvalue())


def add_foot(figure: Figure, note: str, x_label: str = "") -> None:
    """Small print at the very foot, and above it a label for all the x axes. The figure grows by their height."""
    inches = 0.03
    for words, size in ((textwrap.fill(note, int(19 * figure.get_figwidth())), 6.5), (x_label, 8)):
        if words:
            place = figure.transFigure + ScaledTranslation(0, inches, figure.dpi_scale_trans)
            text = figure.text(0.5, 0, words, size=size, ha="center", va="bottom", transform=place)
            inches += text.get_window_extent().height / figure.dpi + 0.03
    figure.set_figheight(figure.get_figheight() + inches)
    share = inches / figure.get_figheight()
    figure.set_layout_engine("constrained", rect=(0, share, 1, 1 - share))


def pen(look: Style, marker_size: float) -> dict[str, Any]:
    marks = {"marker": look.marker, "markersize": marker_size, "markeredgecolor": "white", "markeredgewidth": 0.4}
    return {"color": look.colour, "linestyle": look.dashes, "linewidth": 1.1, **marks}


def draw(axes: Axes, panel: Panel, pens: dict[str, dict[str, Any]], xscale: str, ticks: int) -> None:
    axes.set_xscale(xscale)
    for index, line in enumerate(panel.lines):
        axes.fill_between(line.x, line.y[1], line.y[2], color=pens[line.label]["color"], alpha=0.18, linewidth=0)
        gap = math.ceil(len(line.x) / (ticks + 1))  # between markers, which are staggered so that none hides another
        first = gap * (2 * index + 1) // (2 * len(panel.lines))
        axes.plot(line.x, line.y[0], markevery=(first, gap), **pens[line.label])
    for label, level in panel.levels.items():
        axes.axhline(level, zorder=1.8, **pens[label])
    axes.autoscale()
    if panel.xlim:
        axes.set_xlim(*panel.xlim)
    if panel.ylim:
        axes.set_ylim(*panel.ylim)
    for axis in (axes.xaxis, axes.yaxis) if xscale == "linear" else (axes.yaxis,):
        axis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10]))
    for axis, large in ((axes.xaxis, 1000), (axes.yaxis, 10_000)):
        if max(map(abs, axis.get_view_interval())) >= large:
            axis.set_major_formatter(EngFormatter(sep=""))
        elif axis.get_scale() == "log":
            axis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())


def add_legend(figure: Figure, pens: dict[str, dict[str, Any]]) -> None:
    """One legend above the panels, in as few rows as fit. The figure grows by its height."""
    handles = [Line2D([], [], **options) for options in pens.values()]
    labels = [textwrap.fill(label, min(54, int(13 * figure.get_figwidth()))) for label in pens]
    spacing: dict[str, Any] = {"columnspacing": 1.2, "labelspacing": 0.3, "fontsize": 8 if len(labels) <= 8 else 7}
    rows = sorted({math.ceil(len(labels) / columns) for columns in range(1, 8)})
    for columns in (math.ceil(len(labels) / count) for count in rows):
        figure.legends.clear()
        legend = figure.legend(handles, labels, loc="outside upper center", ncols=columns, **spacing)
        width, height = (pixels / figure.dpi for pixels in legend.get_window_extent().size)
        if width <= figure.get_figwidth() - 0.05:
            break
    figure.set_figheight(figure.get_figheight() + height)


@mpl.rc_context(STYLE)
def lines(panels: list[Panel], styles: dict[str, Style], layout: Layout, stem: Path) -> None:
    """`styles` has each line's label, in the legend's order."""
    width = layout.width or WIDTHS["column" if len(panels) == 1 else "page"]
    most_columns = max(1, int(width / (1.1 if len(panels) > 24 else 1.6)))
    columns = min(len(panels), layout.columns or math.ceil(len(panels) / math.ceil(len(panels) / most_columns)))
    rows, panel_width = math.ceil(len(panels) / columns), width / columns
    figure = new_figure(width, 0.2 + rows * (layout.panel_height or min(1.9, 0.78 * panel_width)))

    drawn = {line.label for panel in panels for line in panel.lines}
    pens = {label: pen(look, 4.5 if panel_width > 1.3 else 3.5) for label, look in styles.items() if label in drawn}
    for index, label in enumerate(dict.fromkeys(label for panel in panels for label in panel.levels)):
        pens[label] = {"color": "0.35", "linewidth": 0.8, "linestyle": LEVEL_DASHES[index % len(LEVEL_DASHES)]}
    grid = figure.add_gridspec(rows, columns)
    title_size = min(8, max(6, 95 * panel_width / max(1, *(len(panel.title) for panel in panels))))
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(grid[divmod(index, columns)])
        axes.set_title(textwrap.fill(panel.title, int(115 * panel_width / title_size)), size=title_size, pad=3, y=1)
        draw(axes, panel, pens, layout.xscale, ticks=5 if panel_width > 2.5 else 3 if panel_width > 1.3 else 2)
    if len(panels) == 1:
        figure.axes[0].set(xlabel=layout.x_label, ylabel=layout.y_label)
    else:
        figure.supylabel(layout.y_label)
    add_legend(figure, pens)
    add_foot(figure, layout.note, layout.x_label if len(panels) > 1 else "")
    save(figure, stem)


@mpl.rc_context(STYLE)
def intervals(
    rows: list[tuple[str, Style, np.ndarray]], x_label: str, note: str, stem: Path, mark: float | None = None
) -> None:
    """A row for each label: its estimate, on a bar that spans its interval."""
    labels = [textwrap.fill(label, 44) for label, _, _ in rows]
    height = 0.5 + len(labels) * 0.12 * (max(label.count("\n") for label in labels) + 2)
    figure = new_figure(WIDTHS["column" if max(map(len, labels)) <= 20 else "page"], min(height, 100))
    axes = figure.add_subplot(ylim=(len(labels) - 0.5, -0.5))
    for row, (_, look, (estimate, low, high)) in enumerate(rows):
        axes.plot([low, high], [row, row], color=look.colour, linewidth=9, alpha=0.6, solid_capstyle="butt")
        axes.plot(estimate, row, "k|", markersize=9, markeredgewidth=1.2)
    if mark is not None:
        axes.axvline(mark, color="0.35", linestyle="--", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.grid(False, axis="y")
    add_foot(figure, note, x_label)
    save(figure, stem)
