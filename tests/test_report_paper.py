"""The report from a paper's TOML file: selections, figures as they are drawn, and tables as LaTeX sets them."""

import itertools
import re
import shutil
import subprocess

import pytest
from harness import ROOT
from test_report import TAG, make_new_run, make_run, table

from onefile_rl.report import command as report
from onefile_rl.report import plots

NASTY = r"_a $x_1$ 5% γ=0.9 & #1 {\b} [~^] <|> --"  # noqa: RUF001
PAPER = f"""runs = "runs"

[[methods]]
label = "Ours"
settings = {{ rate = 2 }}

[[methods]]
label = '{NASTY}'
script = "x.py"
settings = {{ rate = 1 }}

[[figures]]
file = "main"
envs = ["B-v0", "A-*"]
width = "page"
ylim = {{ A-v0 = [-1, 30] }}
lines = [{{ label = "Published, 50% of $", y = {{ B-v0 = 99 }} }}]

[[figures]]
file = "alone"
methods = '_a*'
envs = "A-v0"
x = "time"

[[tables]]
file = "main"
"""


@pytest.fixture
def run(tmp_path, capsys):
    """Makes the report of a file's text, on two methods, environments and seeds. A run scores 10 * rate + seed."""
    for env in ("A-v0", "B-v0"):
        for rate, seed in ((1, 1), (1, 2), (2, 1), (2, 2)):
            make_run(tmp_path / "runs", env, seed, str(rate), 10.0 * rate + seed, steps=10, rate=rate)

    def run(text, *words):
        (tmp_path / "paper.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return report.main([str(tmp_path / "paper.toml"), "--out", str(tmp_path / "out"), *words]), capsys.readouterr()

    return run


@pytest.fixture
def drawn(monkeypatch):
    """The figures by name, laid out but not saved."""
    figures = {}

    def keep(figure, stem):
        figure.draw_without_rendering()
        figures[stem.name] = figure

    monkeypatch.setattr(plots, "save", keep)
    return figures


def legend(figure):
    (only,) = figure.legends
    looks = [(line.get_color(), line.get_marker(), line.get_linestyle()) for line in only.legend_handles]
    return dict(zip((text.get_text().replace("\n", " ") for text in only.texts), looks, strict=True))


def note(figure):
    return next(text for text in figure.texts if text.get_size() < 7).get_text().replace("\n", " ")


def assert_legend_is_outside(figure):
    box = figure.legends[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1 and box.y1 <= figure.bbox.y1
    assert not any(box.overlaps(axes.get_tightbbox()) or axes.get_legend() for axes in figure.axes)
    assert box.height < 0.3 * figure.bbox.height


def test_figures_are_as_described(run, drawn, tmp_path):
    assert run(PAPER)[0] == 0
    main, alone = drawn["main"], drawn["alone"]
    assert list(legend(main)) == ["Ours", NASTY, "Published, 50% of $"] and list(legend(alone)) == [NASTY]
    assert legend(alone)[NASTY] == legend(main)[NASTY]
    assert all(one != other for one, other in zip(legend(main)["Ours"][:2], legend(main)[NASTY][:2], strict=True))
    assert not any(text.get_parse_math() for text in main.legends[0].texts)
    assert [axes.get_title() for axes in main.axes] == ["B-v0", "A-v0"]
    assert [[line.get_ydata()[0] for line in axes.lines] for axes in main.axes] == [[21.5, 11.5, 99], [21.5, 11.5]]
    assert main.axes[0].get_ylim()[1] > 99 and main.axes[1].get_ylim() == (-1, 30)
    assert (main.get_figwidth(), alone.get_figwidth()) == (6.75, 3.25)
    assert_legend_is_outside(main)

    rows = [row for row in table(tmp_path / "out", "curves") if row["Figure"] == "alone"]
    assert [[float(row[key]) for key in ("X", "Mean")] for row in rows] == alone.axes[0].lines[0].get_xydata().tolist()
    about = {tuple(row[key] for key in ("Environment", "Method", "Seeds", "Axis", "Low", "High")) for row in rows}
    assert about == {("A-v0", NASTY, "2", "minutes", "11.0", "12.0")}
    assert float(rows[-1]["X"]) == pytest.approx(0.1 / 60)


def test_figures_and_tables_say_what_they_show(run, drawn, tmp_path):
    assert run(PAPER + 'columns = ["Method", "Return"]')[0] == 0
    alone = drawn["alone"]
    assert alone.axes[0].get_ylabel() == "Training return"
    assert note(alone) == "Line: mean of 2 seeds. Band: lowest to highest seed."
    for figure in drawn.values():
        boxes = [each.get_tightbbox() for each in (*figure.texts, *figure.axes)]
        assert not any(one.overlaps(other) for one, other in itertools.combinations(boxes, 2))
    latex = (tmp_path / "out" / "main.tex").read_text()
    assert "Method & Evaluation return" in latex and "Over 2 seeds." in latex


def test_with_ten_seeds_the_band_is_an_interval_of_the_mean(drawn, tmp_path):
    for seed in range(10):
        make_run(tmp_path / "runs", seed=seed, score=float(seed), steps=10)
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    assert note(drawn["episodic_return_by_steps"]) == "Line: mean of 10 seeds. Band: 95% bootstrap interval."
    point = table(tmp_path, "curves")[0]
    # The standard error of 0 to 9 is 0.91.
    assert [float(point[key]) for key in ("Low", "Mean", "High")] == pytest.approx([2.72, 4.5, 6.28], abs=0.15)


def test_default_legend_is_short_and_methods_look_different(drawn, tmp_path):
    for number in range(9):
        options = {"learning_rate": number / 10, "follows": number, "double_q": True}
        make_run(tmp_path / "runs", "A-v0", digest=str(number), steps=10, **options)
    make_run(tmp_path / "runs", "B-v0", digest="a", steps=10, learning_rate=0.8, follows=-1, double_q=True)
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    looks = legend(figure := drawn["episodic_return_by_steps"])
    assert list(looks) == [f"learning rate {number / 10}" for number in (8, *range(8))]
    assert len({look[1:] for look in looks.values()}) == 9, "They must differ in grey too."
    assert figure.axes[1].lines[0].get_color() == looks["learning rate 0.8"][0]
    assert looks == legend(drawn["episodic_return_by_time"])
    assert_legend_is_outside(figure)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_file_as_windows_saves_it(run, drawn, tmp_path, encoding):
    assert run(PAPER.replace("\n", "\r\n").encode(encoding))[0] == 0
    rows = [(row["Environment"], row["Method"], row["Return"]) for row in table(tmp_path / "out", "main")]
    assert rows == [(env, *row) for env in ("A-v0", "B-v0") for row in (("Ours", "21.5"), (NASTY, "11.5"))]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[[tables]]", "[[table]]", "unknown key 'table'; nearest: 'tables'"),
        ("ylim", "ylimit", "figures 1: unknown key 'ylimit'; nearest: 'ylim'"),
        ("y = {", "hight = {", "figures 1 lines 1: unknown key 'hight'"),
        ('"x.py"', '"xx"', "with the script 'xx'; nearest: 'x'"),
        ('script = "x.py"', 'name = "y"', "with the name 'y'; nearest: 'x'"),
        ('script = "x.py"', "seeds = [1, 3]", "with the seed '3'"),
        ("rate = 2", "rat = 2", "method 'Ours': no setting 'rat'; nearest: 'rate'"),
        ("rate = 2", "rate = 2.5", "rate = 2.5; nearest: '2', '1'"),
        ("settings = { rate = 2 }", "", "differ in rate (1, 2). Select fewer, as with `settings"),
        ("'_a*'", '"ours"', "figure 'alone': no method 'ours'; nearest: 'Ours'"),
        ('"B-v0", ', '"B-v1", ', "'B-v1'; nearest: 'B-v0'"),
        ("A-v0 = [", "A-v1 = [", "'A-v1'; nearest: 'A-v0'"),
        ('x = "time"', 'tag = "episodic_return"', f"nearest: '{TAG}'"),
        ('x = "time"', 'x = "hours"', "'steps' or 'time', not 'hours'"),
        ("[-1, 30]", "[30, -1]", "[low, high]"),
        ('"page"', '"wide"', '"column", "page"'),
        ('"alone"', '"main"', "two figures have the file 'main'"),
        ('"alone"', '"../alone"', "no folder"),
        ('"alone"', '"curves"', "choose another name"),
        ("[[tables]]", '[[tables]]\ncolumns = ["Retrun"]', "nearest: 'Return'"),
        ("[[tables]]", '[[tables]]\ncolumns = ["Never"]', "need `reach`"),
        ('runs = "runs"', "", "give the folder"),
        ('runs = "runs"', 'runs = "nowhere"', "no such file or folder"),
        ('runs = "runs"', 'runs =\xa0"runs"', r"line 1, column 7): 'runs =\xa0"),
        ('"Ours"', '" "', "methods 1 label: a label cannot be empty"),
    ],
)
def test_mistakes_are_named_and_nothing_is_written(run, tmp_path, old, new, cause):
    code, printed = run(PAPER.replace(old, new))
    assert (code, (tmp_path / "out").exists()) == (2, False) and cause in printed.err


def test_a_tag_on_the_command_line_that_no_run_has_is_a_warning(run, drawn, tmp_path):
    code, printed = run("", str(tmp_path / "runs"), "--tags", "charts/return", TAG)
    assert code == 0 and f"no run has the tag 'charts/return'; nearest: '{TAG}'" in printed.err
    assert sorted(drawn) == ["episodic_return_by_steps", "episodic_return_by_time"]


def test_old_and_new_runs_declared_one_method(run, drawn, tmp_path):
    make_new_run(tmp_path / "runs", env="A-v0", seed=2, score=37.0)
    text = '[[methods]]\nlabel = "Both"\nenvs = "A-v0"\nsettings = { rate = 1 }\n'
    assert "differ in source" in run(text, str(tmp_path / "runs"))[1].err
    code, printed = run(text + "pool = true", str(tmp_path / "runs"))
    out = tmp_path / "out"
    assert code == 0 and [(row["Seeds"], row["Return"]) for row in table(out, "results")] == [("3", "20.0")]
    for said in (printed.out, (out / "report.md").read_text(), (out / "results.tex").read_text()):
        assert "were declared one method. Some share a seed" in said
    assert "Runs pooled: 3. Left out: 0. Not selected: 6." in (out / "report.md").read_text()


def test_time_to_a_score_counts_the_seeds_that_never_reach_it(run, drawn, tmp_path):
    for rate, firsts in ((1, [2, 4, None]), (2, [1, None, None])):
        for seed, first in enumerate(firsts):
            folder = make_run(tmp_path / "other", "A-v0", seed, str(rate), steps=1, rate=rate)
            rows = [f"{100 * at},{60 * at},{TAG},{9 * (at >= (first or 99))}\n" for at in range(1, 6)]
            (folder / "metrics.csv").write_text("step,seconds,tag,value\n" + "".join(rows))
    assert run("", str(tmp_path / "other"), "--reach", "9")[0] == 0
    keys = "Reached", "Never", "Steps to goal", "Minutes to goal"
    found = [[row[key] for key in keys] for row in table(tmp_path / "out", "reach")]
    assert found == [["2", "1", "400", "4.0"], ["1", "2", "", ""]]

    smooth = 'points = 5\n[[figures]]\nfile = "f"\nmethods = "x rate=1"\nsmooth = 3\n'
    assert run(smooth + '[[tables]]\nfile = "t"\nsmooth = 3\nreach = { A-v0 = 9 }', str(tmp_path / "other"))[0] == 0
    assert table(tmp_path / "out", "t")[0]["Steps to goal"] == "500"
    assert [float(row["Mean"]) for row in table(tmp_path / "out", "curves")] == pytest.approx([0, 2, 4, 5, 6])


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex and booktabs: .ci/run installs them")
def test_figure_and_table_go_into_a_paper(run, tmp_path):
    make_new_run(tmp_path / "runs", env="A-v0", seed=3, score=-1e-7, cut=1, rate=2)
    assert run(PAPER.replace('"Ours"', '"=Ours"\npool = true'))[0] == 0
    pdf = (tmp_path / "out" / "main.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and re.search(rb"/MediaBox \[ 0 0 486 ", pdf)
    body = r"\includegraphics{out/main.pdf} \input{out/main.tex} \input{out/runs.tex} \input{out/left_out.tex}"
    preamble = r"\documentclass{article} \usepackage{booktabs,graphicx}"
    (tmp_path / "paper.tex").write_text(rf"{preamble} \begin{{document}} {body} \end{{document}}")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    made = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert made.returncode == 0, made.stdout
    assert r"\_a \$x\_1\$ 5\% $\gamma$=0.9 \& \#1" in (tmp_path / "out" / "main.tex").read_text()


def test_the_results_page_is_up_to_date_and_leaves_no_run_out(drawn, tmp_path):
    assert report.main([str(ROOT / "benchmark" / "results.toml"), "--out", str(tmp_path)]) == 0
    page = (tmp_path / "report.md").read_text()
    assert page == (ROOT / "docs" / "results" / "report.md").read_text(), "Run `make results`."
    assert "Left out: 0.\n" in page, "Give every published run a method in benchmark/results.toml."
    for figure in drawn.values():
        assert_legend_is_outside(figure)
