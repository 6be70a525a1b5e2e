"""Tables, learning curves and statistics across tasks, from run folders.

    onefile-rl report runs --out report
    onefile-rl report paper.toml --out paper

A TOML file chooses the runs, labels, figures and tables: see docs/reports.md. Start with report.md in the output
folder. Each table is also there as CSV and LaTeX, each figure as PDF and PNG, and the plotted curves as curves.csv.
Exit codes: 0 written, 1 no run has finished, 2 bad input.
"""

import argparse
import io
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from onefile_rl.files import replacing, write
from onefile_rl.methods import Method, notes, pool
from onefile_rl.report import across_tasks, learning_curves, scores
from onefile_rl.report.learning_curves import Curves
from onefile_rl.report.paper import RETURN, Figure, Output, Paper, ScoreTable, read_paper
from onefile_rl.report.selection import by_env, chosen, declared, within
from onefile_rl.report.styles import Style, assign_styles
from onefile_rl.runs import LeftOut, find_runs, read_curves
from onefile_rl.tables import Table, markdown, section, shown
from onefile_rl.user_input import BadInput, exit_code, nearest, pick

SCORES = "Tables show means over seeds of the final evaluation, which plays without training's exploration."
CURVES = "So a curve of training return can end well below its table's score. Curves end with their shortest run."
REACH = "Steps and minutes to a goal are medians over all seeds, and are empty unless most seeds reached it."


def default_figures(tags: list[str]) -> list[Figure]:
    names = {tag: re.sub(r"[^A-Za-z0-9_-]", "_", tag.removeprefix("charts/")) for tag in tags}
    return [
        Figure.model_construct(file=f"{name}_by_{x}", tag=tag, x=x)
        for tag, name in names.items()
        for x in ("steps", "time")
    ]


def missing_tag(output: Output, methods: list[Method]) -> str | None:
    methods, _ = chosen(output, methods)
    if any(output.tag in run.curves for method in methods for run in method.every_run):
        return None
    logged = {tag for method in methods for tag in read_curves(method.example.folder / "metrics.csv")}
    return f"no run has the tag {output.tag!r}; {nearest(output.tag, logged)}"


def score_table(wanted: ScoreTable, methods: list[Method], paper: Paper) -> Table:
    if wanted.reach and (problem := missing_tag(wanted, methods)):
        raise BadInput(problem)
    methods, envs = chosen(wanted, methods)
    table = scores.reach_table(methods, envs, by_env(wanted.reach, envs), wanted.tag, wanted.smooth)
    for row in table.rows:
        row[0] = paper.env_labels.get(str(row[0]), row[0])
    usual = ["Environment", "Method", "Seeds", *scores.REACH_COLUMNS] if wanted.reach else scores.BRIEF_COLUMNS
    columns = pick(wanted.columns, table.columns, "column") or usual
    if not wanted.reach and set(columns) & set(scores.REACH_COLUMNS):
        raise BadInput(f"the columns {', '.join(scores.REACH_COLUMNS)} need `reach`, the score to reach")
    if "Seeds" not in columns:
        counts = [len(runs) for method in methods for runs in method.runs.values()]
        table.legend = f"Over {scores.seed_count(counts)}."
    return table.only(columns)


def figure_parts(curves: Curves, styles: dict[str, Style], out: Path) -> Iterator[str]:
    figure = curves.figure
    if not curves.panels:
        yield markdown(f"No run has a curve of {figure.tag} by {figure.x}.")
        return
    curves.draw(styles, out)
    yield f"![{markdown(figure.tag)} by {figure.x}]({quote(figure.file)}.png)"
    yield figure.caption
    if figure.smooth > 1:
        yield f"Each run's curve is smoothed over {figure.smooth // 2 * 2 + 1} points."
    yield from map(markdown, curves.notes)


def write_methods(methods: list[Method], paper: Paper, tags: list[str], reach: float | None, out: Path) -> list[str]:
    """Write the figures and tables, and return the report's parts."""
    envs = {env for method in methods for env in method.runs}
    for env in paper.env_labels:
        if env not in envs:
            raise BadInput(f"env_labels: no method has runs on {env!r}; {nearest(env, envs)}")
    standard = not paper.figures and not paper.tables
    figures, tables, warnings = [], {}, []
    for figure in default_figures(tags) if standard else paper.figures:
        with within(f"figure {figure.file!r}"):
            problem = missing_tag(figure, methods)
            if problem and not standard:
                raise BadInput(problem)
            figures.append(learning_curves.compute(figure, methods, paper))
            warnings += [problem] if problem else figures[-1].notes
    reaching = [] if reach is None else [ScoreTable(file="reach", tag=tags[0], reach={"*": reach})]
    for wanted in paper.tables + reaching:
        with within(f"table {wanted.file!r}"):
            tables[wanted.file] = score_table(wanted, methods, paper)

    together = [methods] if standard or paper.across_tasks else [curves.methods for curves in figures]
    styles = assign_styles(methods, together, paper.methods)
    parts = [" ".join([SCORES, CURVES, *[REACH] * any(wanted.reach for wanted in paper.tables + reaching)])]
    if standard:
        parts += [section("## Results", "", scores.results_table(methods), out / "results")]
        parts += [section("## Reaching the goal", "", table, out / file) for file, table in tables.items()]
        parts += ["## Curves", *(part for curves in figures for part in figure_parts(curves, styles, out))]
    outputs: list[Output] = [*paper.figures, *paper.tables]
    for file in dict.fromkeys(output.file for output in outputs):  # A figure and a table of one name share a section.
        title = next((output.title for output in outputs if output.file == file and output.title), file)
        parts.append(f"## {markdown(title)}")
        for curves in (curves for curves in figures if curves.figure.file == file):
            parts += figure_parts(curves, styles, out)
            parts += [] if file in tables else map(markdown, notes(curves.methods))
        parts += [section("", each.caption, tables[file], out / file) for each in paper.tables if each.file == file]
    if (by_task := scores.tasks_table(methods)).rows:
        parts.append(section("## One policy's success at each task", "", by_task, out / "success_by_task"))
    if standard or paper.across_tasks:
        parts += across_tasks.sections(methods, styles, out)
    Table(learning_curves.CSV_COLUMNS, [row for each in figures for row in each.rows]).write_csv(out / "curves.csv")
    runs = scores.runs_table(methods)
    brief = runs.only(column for column in runs.columns if column not in ("Source", "Start", "Folder"))
    listing = section("## Runs", "Every run that was pooled.", brief, out / "runs")
    runs.write_csv(out / "runs.csv")
    for note in dict.fromkeys(warnings):
        print(f"warning: {note}", file=sys.stderr)
    return [*parts, listing if standard else "[runs.csv](runs.csv) lists every run."]


def write_left_out(left_out: list[LeftOut], out: Path) -> list[str]:
    table = Table(["Run", "State", "Reason"], [list(each) for each in left_out])
    table.write(out / "left_out")
    return [f"## Left out\n\n{table.markdown()}"] if left_out else []


def report(
    roots: list[Path], out: Path, tags: list[str], paper: Paper | None = None, reach: float | None = None
) -> int:
    paper = paper or Paper()
    outputs: list[Output] = [*paper.figures, *paper.tables]
    runs, left_out = find_runs(roots, [output.tag for output in outputs] or tags, paper.points)
    if not runs and not left_out:
        raise BadInput(f"no run folders in {', '.join(map(str, roots))}")
    for each in left_out:  # first, since it may be why a selection finds nothing
        print(f"{each.state}: {each.run}: {shown(each.reason)}", file=sys.stderr)
    methods, duplicates = declared(paper.methods, runs) if paper.methods else pool(runs)
    for each in duplicates:
        print(f"{each.state}: {each.run}: {shown(each.reason)}", file=sys.stderr)

    pooled = {run.folder for method in methods for run in method.every_run}
    counts = f"Runs pooled: {len(pooled)}. Left out: {len(left_out) + len(duplicates)}."
    if (others := len(runs) - len(pooled) - len(duplicates)) > 0:
        counts += f" Not selected: {others}."
    parts = [f"# {markdown(paper.title)}", counts]
    with replacing(out) as drafts:
        if methods:
            parts += write_methods(methods, paper, tags, reach, drafts)
        parts += write_left_out(left_out + duplicates, drafts)
        write(drafts / "report.md", "\n\n".join(part.rstrip() for part in parts if part) + "\n")
    if methods:
        print(scores.results_table(methods).without_empty_columns().markdown())
    print(f"Wrote {out / 'report.md'}")
    return 0 if methods else 1


def run(options: argparse.Namespace) -> int:
    files, roots = [path for path in options.paths if path.is_file()], [p for p in options.paths if not p.is_file()]
    if len(files) > 1:
        raise BadInput(f"give folders and at most one TOML file, not {', '.join(map(str, files))}")
    paper = read_paper(files[0]) if files else Paper()
    roots = roots or [files[0].parent / Path(folder).expanduser() for folder in paper.runs]
    if not roots:
        raise BadInput(f'give the folder of the runs too, or start {files[0]} with runs = "FOLDER"')
    if missing := [str(root) for root in roots if not root.is_dir()]:
        raise BadInput(f"no such file or folder: {', '.join(missing)}")
    if (paper.figures or paper.tables) and (options.tags or options.reach is not None):
        raise BadInput(f"{files[0]} has figures or tables: give them `tag` and `reach`, not --tags and --reach")
    if not math.isfinite(options.reach or 0):
        raise BadInput(f"--reach must be a finite number, not {options.reach}")
    return report(roots, options.out, options.tags or [RETURN], paper, options.reach)


def main(argv: list[str]) -> int:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("onefile-rl report", description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("paths", nargs="+", type=Path, metavar="path", help="run folders or folders above them, and a TOML file")
    add("--out", type=Path, default=Path("report"), help="where to write (default: report)")
    add("--tags", nargs="+", help=f"curves to plot (default: {RETURN})")
    add("--reach", type=float, metavar="SCORE", help="add a table of the steps and time until the first tag reaches it")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The files are UTF-8 whatever the terminal can show.
    return exit_code(lambda: run(parser.parse_intermixed_args(argv)))
