"""The report: pooling, labels, what is left out, statistics and escaping."""

import csv
import errno
import json
import shutil
from pathlib import Path

import numpy as np
import publish
import pytest
import torch
from harness import ROOT, load

from onefile_rl import methods, scripts
from onefile_rl import runs as run_folders
from onefile_rl.report import aggregate
from onefile_rl.report import command as report
from onefile_rl.report.paper import Selection
from onefile_rl.report.selection import select
from onefile_rl.tables import Table

TAG = "charts/episodic_return"
PONG = "PongNoFrameskip-v4"


def make_run(root, env=PONG, seed=1, digest="a", score=0.0, steps=1000, source="text", **config):
    folder = root / f"{env.replace('/', '-')}__x__{seed}__{digest * 10}"
    folder.mkdir(parents=True)
    (folder / "script.py").write_text(source)
    (folder / "config.json").write_text(json.dumps({"exp_name": "x", "env_id": env, "seed": seed, "rate": 1} | config))
    result = {"format": 1, "script": "x", "env_id": env, "seed": seed, "steps": steps, "seconds": 60.0}
    (folder / "result.json").write_text(json.dumps(result | {"return_mean": score}))
    points = "".join(f"{step},{step / 100},{TAG},{score}\n" for step in range(1, steps + 1))
    (folder / "metrics.csv").write_text("step,seconds,tag,value\n" + points)
    return folder


def make_new_run(root, origin="s", start="", cut=0, **options):
    """A folder with origin.json."""
    folder = make_run(root, steps=10, **options)
    (folder / "origin.json").write_text(json.dumps({"source": origin * 64, "start": start, "parent": None, "id": "7"}))
    result = json.loads((folder / "result.json").read_text())
    (folder / "result.json").write_text(json.dumps(result | {"cut_episodes": cut}))
    return folder


def pooled(root):
    """Each method's label and seeds by environment, and the states of the runs left out."""
    runs, left_out = run_folders.find_runs([root], [TAG])
    found, duplicates = methods.pool(runs)
    seeds = {m.label: {env: [run.result["seed"] for run in runs] for env, runs in m.runs.items()} for m in found}
    return seeds, sorted(each.state for each in left_out + duplicates)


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


def test_a_comment_does_not_split_a_method_but_a_module_or_a_start_does(tmp_path):
    make_new_run(tmp_path, seed=1, source="a = 1")
    make_new_run(tmp_path, seed=2, source="a = 1  # why", keep_checkpoint=True, wandb_entity="lab", async_envs=True)
    make_new_run(tmp_path, seed=3, digest="b", origin="t", source="a = 1")
    make_new_run(tmp_path, seed=4, digest="c", start="weights", source="a = 1", init_from="here.pt")
    make_new_run(tmp_path, env="B-v0", seed=5, digest="d", start="weights", source="a = 1", init_from="moved.pt")
    make_new_run(tmp_path, seed=7, digest="f", start="weights", source="a = 1", init_from="a copy.pt")
    make_run(tmp_path, seed=6, digest="e", source="a = 1", steps=10)  # of the first release
    found, left_out = pooled(tmp_path)
    expected = [{PONG: [1, 2]}, {PONG: [3]}, {"B-v0": [5], PONG: [4, 7]}, {PONG: [6]}]
    assert {"x source=tttttttttt", "x source=ssssssssss start=none"} < set(found)
    assert (sorted(found.values(), key=lambda each: each[PONG]), left_out) == (expected, [])


@pytest.mark.parametrize(("source", "noted"), [("a = 2", True), ("a = 1  # why", False)])
def test_an_edit_is_not_credited_to_a_setting(tmp_path, source, noted):
    make_new_run(tmp_path / "runs", source="a = 1")
    make_new_run(tmp_path / "runs", digest="b", origin="t" if noted else "s", source=source, rate=2)
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    assert ("also differ in their code" in (tmp_path / "report.md").read_text()) == noted


def test_a_method_spans_built_in_ids_and_the_users_own(tmp_path):
    make_new_run(tmp_path, source="a = 1")
    make_new_run(tmp_path, env="mine:A-v0", digest="b", origin="t", source="a = 1  # why")
    assert pooled(tmp_path)[0] == {"x": {PONG: [1], "mine:A-v0": [1]}}
    make_new_run(tmp_path, env="mine:A-v0", seed=2, digest="c", origin="u", source="a = 1")  # its reward was changed
    assert list(pooled(tmp_path)[0].values()) == [{PONG: [1]}, {"mine:A-v0": [1]}, {"mine:A-v0": [2]}]


def test_an_edited_helper_module_splits_a_method_across_environments(tmp_path):
    make_new_run(tmp_path, source="import helper")
    make_new_run(tmp_path, env="B-v0", digest="b", origin="t", source="import helper")
    assert len(pooled(tmp_path)[0]) == 2


def test_renamed_folders_are_pooled(tmp_path):
    make_new_run(tmp_path, seed=1)
    make_new_run(tmp_path, seed=2).rename(tmp_path / "my best run")
    shutil.copytree(tmp_path / "my best run", tmp_path / "a copy")
    make_new_run(tmp_path, seed=3, digest="b", rate=2).rename(tmp_path / "alone")
    assert pooled(tmp_path) == ({"x rate=1": {PONG: [1, 2]}, "x rate=2": {PONG: [3]}}, ["duplicate"])


def test_two_names_for_one_hash_are_both_kept(tmp_path):
    for name, seed in (("laptop", 1), ("cluster", 1), ("cluster", 2)):
        make_run(tmp_path / "runs" / name, seed=seed, steps=10, exp_name=name)
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    assert [(row["Method"], row["Seeds"]) for row in table(tmp_path, "results")] == [("cluster", "2"), ("laptop", "1")]
    assert [row["Name"] for row in table(tmp_path, "runs")] == ["cluster", "cluster", "laptop"]


def test_links_are_followed_once(tmp_path):
    runs = tmp_path / "runs"
    (runs / "again").symlink_to(make_run(runs, seed=1, steps=10))
    (runs / "best").symlink_to(make_run(tmp_path / "one", seed=2, steps=10))
    (runs / "scratch").symlink_to(make_run(tmp_path / "many", seed=3, steps=10).parent)
    make_run(tmp_path / "unrelated", seed=4, steps=10)
    for name, target in (("loop", runs), ("up", tmp_path), ("unmounted", tmp_path / "gone")):
        (runs / name).symlink_to(target)
    assert pooled(runs) == ({"x": {PONG: [1, 2, 3]}}, ["unreadable"])


@pytest.mark.parametrize(
    ("numbers", "texts"),
    [
        ([-0.0031, -0.0004], ["-0.0031", "-0.00040"]),
        ([3.1e-7, -0.0, 1234.5], ["3.1e-07", "0.00", "1,234"]),
        ([0.9991, 0.9994], ["0.9991", "0.9994"]),
        ([5000.2, 5000.4], ["5,000.2", "5,000.4"]),
        ([0.1 + 0.2, 0.3], ["0.30", "0.30"]),
    ],
)
def test_numbers_keep_the_digits_that_matter(numbers, texts):
    assert [row[0] for row in Table(["a"], [[number] for number in numbers]).texts()[1:]] == texts


def test_scores_of_cut_episodes_are_marked(tmp_path):
    for env in (PONG, "ALE/Breakout-v5"):
        make_new_run(tmp_path / "runs", env=env, score=3.0, cut=4 * (env == PONG))
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    assert [(row["Return"], row["Cut episodes"]) for row in table(tmp_path, "results")] == [("3.0", ""), ("3.0", "4")]
    assert "| 3.00† |" in (text := (tmp_path / "report.md").read_text()) and "use --evaluate" in text
    assert (tmp_path / "results.tex").read_text().count(r"3.00$^\dagger$") == 1
    assert all("-{}-eval-max-steps" in (tmp_path / f"{name}.tex").read_text() for name in ("runs", "atari_iqm"))


def test_a_nan_in_a_curve_loses_only_that_point(tmp_path):
    (tmp_path / "metrics.csv").write_text('step,seconds,tag,value\r\n1,1,"a,#b",nan\r\n2,3,"a,#b",5\r\n3,4,c,inf\r\n')
    curves = run_folders.read_curves(tmp_path / "metrics.csv")
    assert {tag: points.tolist() for tag, points in curves.items()} == {"a,#b": [[2, 3, 5]]}


def make_current_run(root, created, repeat="", files=None, trained=True, **options):
    """A folder whose origin.json has its whole identity."""
    folder = make_new_run(root / "new", **options)
    config, result, origin = (run_folders.read_json(folder / f"{name}.json") for name in ("config", "result", "origin"))
    origin |= {"hash": folder.name[-10:], "created": created, "settings": {"rate": config["rate"]}}
    (folder / "origin.json").write_text(json.dumps(origin))
    (folder / "result.json").write_text(json.dumps(result | {"trained": trained}))
    if files:
        (folder / "inputs.json").write_text(json.dumps(files))
    return folder.rename(root / f"{folder.name}{repeat}")


def test_a_repeat_counts_once_and_the_newest_wins(tmp_path, capsys):
    runs = tmp_path / "runs"
    for repeat, created, score in (("", 1, 5.0), (".2", 3, 500.0), (".10", 2, 50.0)):
        make_current_run(runs, created, repeat, score=score)
    make_current_run(runs, 1, seed=2, score=100.0).rename(runs / "renamed")
    report.report([runs], tmp_path, [TAG])
    assert [(row["Seeds"], row["Return"]) for row in table(tmp_path, "results")] == [("2", "300.0")]
    assert [row["State"] for row in table(tmp_path, "left_out")] == ["repeat", "repeat"]
    for said in (capsys.readouterr().err, (tmp_path / "report.md").read_text()):
        assert "the newest with this hash and seed counts" in said and "scored 5, and that one 500" in said


def test_runs_that_read_different_data_are_not_pooled(tmp_path):
    runs = tmp_path / "runs"
    for seed, price, score in ((1, "old", 5.0), (2, "old", 5.0), (3, "new", 500.0)):
        make_current_run(runs, seed, seed=seed, score=score, files={"price.txt": price, f"level{seed}.txt": "x"})
    report.report([runs], tmp_path, [TAG])
    rows = {row["Return"]: row for row in table(tmp_path, "results")}
    assert {score: row["Seeds"] for score, row in rows.items()} == {"5.0": "2", "500.0": "1"}
    assert f"versions of price.txt. The newest is of {rows['500.0']['Method']}." in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("path", sorted(ROOT.glob("algos/*.py")), ids=lambda path: path.stem)
def test_a_flag_that_a_run_lacks_means_to_the_report_what_it_means_to_the_script(path):
    script, stored = load(path), {"exp_name": "", "log_dir": "runs", "log_every": 1, "eval_seed": 1}
    meant = script.settings(script.stored_args(stored))
    implied = scripts.implied_settings(path.stem) | stored
    assert {name: implied[name] for name in meant} == meant


def test_runs_from_before_a_flag_are_labelled_and_selected_by_how_they_ran(tmp_path):
    flags = {
        "a": {},
        "b": {"weigh_targets": False},
        "c": {"weigh_targets": True},
        "d": {"weigh_targets": True, "own": 2},
    }
    for digest, config in flags.items():
        folder = make_new_run(tmp_path, digest=digest, origin=digest, source=f"{digest} = 1", **config)
        result = run_folders.read_json(folder / "result.json") | {"algorithm": "fqf_atari"}
        (folder / "result.json").write_text(json.dumps(result))
    unweighed = [f"x weigh_targets=false source={digest * 10}" for digest in "ab"]
    assert list(pooled(tmp_path)[0]) == ["x own=2 weigh_targets=true", *unweighed, "x weigh_targets=true"]
    wanted = Selection(label="Unweighed", settings={"weigh-targets": False})
    assert [run.source[0] for run in select(wanted, run_folders.find_runs([tmp_path], [])[0])] == ["a", "b"]


def test_scores_of_untrained_agents_are_marked(tmp_path):
    make_current_run(tmp_path / "runs", 1, score=9.0, trained=False)
    make_current_run(tmp_path / "runs", 1, score=7.0, digest="b", rate=2)
    report.report([tmp_path / "runs"], tmp_path, [TAG])
    assert [(row["Return"], row["Untrained"]) for row in table(tmp_path, "results")] == [("9.0", "1"), ("7.0", "")]
    text = (tmp_path / "report.md").read_text()
    assert "| 9.00‡ |" in text and "| 7.00 |" in text and "‡ A run's weights never changed" in text
    assert r"9.00$^\ddagger$" in (tmp_path / "results.tex").read_text()


@pytest.mark.parametrize("name", ["results.csv", "episodic_return_by_time.png", "report.md"])
def test_a_failed_write_names_its_file_and_leaves_the_old_report_whole(tmp_path, monkeypatch, capsys, name):
    make_run(tmp_path / "runs", steps=10)
    out, write_bytes = tmp_path / "out", Path.write_bytes
    out.mkdir()
    old = {out / each: b"old" for each in ("results.csv", "episodic_return_by_time.png", "report.md")}
    for path, content in old.items():
        path.write_bytes(content)

    def fill_the_disk(path, content):
        write_bytes(path, content[:10] if path.name == name else content)
        if path.name == name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    assert report.main([str(tmp_path / "runs"), "--out", str(out)]) == 2
    assert f"No space left on device: '{out / name}'" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in out.iterdir()} == old


def test_published_runs_keep_their_identity_and_no_paths(tmp_path, monkeypatch):
    stored = next(ROOT.glob("tests/fixtures/format1/*__ppo_lunarlander__*"))
    folder = shutil.copytree(stored, tmp_path / "runs" / stored.name)
    shutil.copy(ROOT / "algos" / "ppo_lunarlander.py", folder / "script.py")
    paths = {"init_from": f"{tmp_path}/model.pt", "env_kwargs": {"maps": [f"{tmp_path}/a.xml"]}}
    config = run_folders.read_json(folder / "config.json") | paths | {"log_dir": str(tmp_path)}
    origin = {"source": "ab" * 32, "start": "cd", "parent": str(tmp_path), "hash": "e" * 10, "settings": paths}
    for name, values in (("config", config), ("origin", origin), ("inputs", {f"{tmp_path}/a.xml": "f"})):
        (folder / f"{name}.json").write_text(json.dumps(values))
    saved = torch.load(folder / "model.pt", weights_only=True)
    torch.save(saved | {"settings": config, "origin": origin}, folder / "model.pt")
    monkeypatch.setattr(publish, "ROOT", tmp_path)
    monkeypatch.setattr(publish, "git", lambda *_: "1234567")
    out = publish.publish(folder)
    publish.publish_model(folder / "model.pt")
    before, after = (run_folders.read_run(each, [TAG]) for each in (folder, out))
    assert (after.source, after.start, after.hash, after.files) == ("ab" * 5, before.start, "e" * 10, {"a.xml": "f"})
    assert """--env-kwargs '{"maps": ["a.xml"]}'""" in after.result["command"]
    assert not any(bytes(tmp_path) in path.read_bytes() for path in [*out.iterdir(), out.with_name("model.pt")])


def test_one_policys_success_at_each_task(tmp_path):
    for seed, push in ((1, 0.2), (2, 0.6)):
        path = make_run(tmp_path / "runs", "MT10", seed, steps=10) / "result.json"
        rates = {"success_rate": (1 + push) / 2, "success_rate/reach": 1.0, "success_rate/push": push}
        path.write_text(json.dumps(json.loads(path.read_text()) | rates))
    assert report.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0
    rows = csv.DictReader((tmp_path / "out" / "success_by_task.csv").read_text("utf-8-sig").splitlines())
    found = {row["Task"]: (float(row["Success"]), float(row["Worst seed"])) for row in rows}
    assert found == {"reach": (1, 1), "push": pytest.approx((0.4, 0.2))}


def test_atari_5_needs_all_five_games_under_one_protocol(tmp_path):
    """Only BattleZone is above random, at 99%. So the estimate is 100 ** 0.382 - 1, in percent."""
    scores = {"BattleZone": 2360 + 0.99 * 34827.5, "DoubleDunk": -24, "NameThisGame": 0, "Phoenix": 0, "Qbert": 0}
    for game, score in scores.items():
        make_run(tmp_path / "runs", f"ALE/{game}-v5", score=score, steps=10)
        if game != "Qbert":
            make_run(tmp_path / "runs", f"{game}NoFrameskip-v4", score=1e4, steps=10)
    assert report.main([str(tmp_path / "runs"), "--out", str(tmp_path / "out")]) == 0
    (row,) = csv.DictReader((tmp_path / "out" / "atari_5.csv").read_text("utf-8-sig").splitlines())
    assert (row["Games"], float(row["Estimated median"])) == ("ALE/*-v5", pytest.approx(0.04808, abs=1e-5))
