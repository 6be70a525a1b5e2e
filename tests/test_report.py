"""The report: pooling, labels, what is left out, statistics and escaping."""

import csv
import json
import shutil

import aggregate
import numpy as np
import pytest
import report
import run_folders
from tables import Table

TAG = "charts/episodic_return"


def make_run(root, env="PongNoFrameskip-v4", seed=1, digest="a", score=0.0, steps=1000, source="text", **config):
    folder = root / f"{env.replace('/', '-')}__x__{seed}__{digest * 10}"
    folder.mkdir(parents=True)
    (folder / "script.py").write_text(source)
    (folder / "config.json").write_text(json.dumps({"exp_name": "x", "env_id": env, "seed": seed, "rate": 1} | config))
    result = {"format": 1, "script": "x", "env_id": env, "seed": seed, "steps": steps, "seconds": 60.0}
    (folder / "result.json").write_text(json.dumps(result | {"return_mean": score}))
    points = "".join(f"{step},{step / 100},{TAG},{score}\n" for step in range(1, steps + 1))
    (folder / "metrics.csv").write_text("step,seconds,tag,value\n" + points)
    return folder


def table(out, name):
    with (out / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_statistics_equal_those_of_rliable():
    """The expected values are rliable 1.2.0's for these scores. Intervals differ by resampling noise."""
    x = [np.array([(7 * r + 3 * t * t + r * t) % 11 / 5 + t / 4 for r in range(6)]) for t in range(5)]
    y = [np.array([(5 * r + t + r * r) % 7 / 4 + t / 4 for r in range(4)]) for t in range(5)]
    found = aggregate.iqm(x), aggregate.median(x), aggregate.mean(x), aggregate.improvement(x, y)
    assert found == pytest.approx((1.409375, 1.25, 1.34, 0.5583333))
    assert aggregate.profile(x, np.array([0.5, 1, 2])) == pytest.approx([0.9, 0.6666667, 0.1])
    assert aggregate.interval(aggregate.iqm, x)[1:] == pytest.approx([1.15, 1.6125], abs=0.02)
    assert aggregate.interval(aggregate.improvement, x, y)[1:] == pytest.approx([0.3874, 0.7083], abs=0.02)


def test_human_normalised_scores():
    assert aggregate.human_normalised("PongNoFrameskip-v4", 14.6) == pytest.approx(1)
    assert aggregate.human_normalised("ALE/UpNDown-v5", 533.4) == 0
    assert aggregate.human_normalised("LunarLander-v3", 200) is None


def test_pooling_labels_and_runs_left_out(tmp_path):
    runs, out = tmp_path / "runs", tmp_path / "out"
    for seed in (1, 2, 3):
        make_run(runs, seed=seed, score=seed, threads=seed)
        make_run(runs, seed=seed, digest="b", score=10.0, rate=2)
    make_run(runs, digest="c", score=-5.0, source="edited")
    shutil.copytree(make_run(runs, seed=4, score=6.0), runs / "backup" / f"PongNoFrameskip-v4__x__4__{'a' * 10}")
    (make_run(runs, seed=5) / "result.json").unlink()
    (make_run(runs, seed=6) / "result.json").write_text("{")
    (make_run(runs, seed=7) / "metrics.csv").write_text("step,seconds,tag,value\n1,2\n")
    (make_run(runs, seed=8) / "config.json").unlink()
    make_run(runs, seed=9, score=float("nan"))
    (runs / "config.json").write_text("{}")  # no run's
    tracked = next(runs.glob("*__1__a*"))
    (tracked / "wandb" / f"offline-run-{tracked.name}").mkdir(parents=True)
    assert report.report([runs], out, [TAG]) == 0

    rows = {
        (row["Method"].partition("source=")[0], row["Seeds"], float(row["Return"])) for row in table(out, "results")
    }
    assert rows == {("x rate=1 ", "4", 3), ("x rate=1 ", "1", -5), ("x rate=2", "3", 10)}
    states = sorted((row["Run"].split("__")[2], row["State"]) for row in table(out, "left_out"))
    assert states == [("4", "duplicate"), ("5", "unfinished"), *((seed, "unreadable") for seed in "6789")]
    assert all((out / f"episodic_return_by_{name}").stat().st_size for name in ("steps.png", "time.pdf"))


def test_curves_end_with_their_shortest_run(tmp_path):
    make_run(tmp_path, seed=1, steps=500, score=1.0), make_run(tmp_path, seed=2, steps=5000, score=3.0)
    runs, _ = run_folders.find_runs([tmp_path], [TAG])
    grid, (mean, low, high) = aggregate.band([run.curves[TAG][:, [0, 2]] for run in runs])
    assert 490 < grid[-1] <= 500 and (set(mean), set(low), set(high)) == ({2}, {1}, {3})


def test_methods_are_compared_on_the_tasks_that_they_share(tmp_path):
    games = {"PongNoFrameskip-v4": (-20.7, 14.6), "ALE/Breakout-v5": (1.7, 30.5)}
    for seed, (env, scores) in ((seed, game) for seed in (1, 2) for game in games.items()):
        for rate, digest in enumerate("ab"):
            make_run(tmp_path / "runs", env, seed, digest, scores[rate], steps=10, rate=rate)
    make_run(tmp_path / "runs", digest="c", steps=10, rate=7)  # one game only
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    iqms = {row["Method"]: float(row["IQM"]) for row in table(tmp_path, "atari_iqm")}
    assert iqms == pytest.approx({"x rate=0": 0, "x rate=1": 1})
    assert list(table(tmp_path, "atari_improvement")[0].values()) == ["x rate=1", "x rate=0", "1.0", "1.0", "1.0"]


def test_text_stays_text(tmp_path):
    name = '=SUM(A1) $x_1$ 5% "a",b|c'
    make_run(tmp_path / "runs", exp_name=name, score=-2.0, steps=10)
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    assert [(row["Method"], row["Return"]) for row in table(tmp_path, "results")] == [(f"'{name}", "-2.0")]
    assert r"=SUM(A1) \$x\_1\$ 5\% \texttt{\char34}a" in (tmp_path / "results.tex").read_text()
    assert r'\$x_1\$ 5% "a",b\|c' in (tmp_path / "report.md").read_text()
    assert r"{[}\textbackslash{}x{]} & $-$1.50 \\" in Table(["a", "b"], [["[\\x]", -1.5]]).latex()
