"""Tuning: the space, the search, the finals, and going on. The stand-in's best rate is its --peak."""

import csv
import json
import os
import random
import runpy
import shlex
import signal
import subprocess
import sys

import pytest
from harness import ROOT
from test_sweep_helpers import (  # noqa: F401
    ON_SLURM,
    batch_command,
    command,
    fake_slurm,
    home,
    needs_slurm,
    sweep,
    wait_until,
)

from onefile_rl.flags import as_flags, flag_name
from onefile_rl.report import plots
from onefile_rl.tune import importance, main, space

# ruff: noqa: F811
STAND_IN = ["--script", "stand_in.py", "--space", "space.toml"]
BRIEF = [*STAND_IN, "--finalists", 1, "--final-seeds", 1]
BASE = {"rate": 0.5, "epochs": 4, "steps": 1000, "limit": None, "sizes": [64], "gamma": 0.93, "eval-seed": 1}
KILLER = """
import os, pathlib, sys
from onefile_rl.tune import main
journal = pathlib.Path("tuning/study.log")
os.fsync = lambda _: journal.exists() and journal.read_text().count("\\n") >= {write} and os.kill(os.getpid(), 9)
main(sys.argv[1:])
"""


@pytest.fixture
def tune(home, monkeypatch, capsys):
    """Tunes in this process, and gives the exit code, stdout and stderr."""
    monkeypatch.chdir(home)
    (home / "space.toml").write_text("rate = { low = 0, high = 10 }")
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


def rows(home, name):
    with (home / "tuning" / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def finished(home, stage):
    return [json.loads(path.read_text()) for path in home.glob(f"tuning/{stage}/*/result.json")]


def test_the_winner_is_chosen_and_reported_by_its_fresh_seeds(tune, home):
    (home / "space.toml").write_bytes(b"\xef\xbb\xbfrate = { low = 0, high = 10 }\r\nsizes = [[8, 8], [16]]\r\n")
    code, out, err = tune(*STAND_IN, "--trials", 12, "--workers", 2, "--finalists", 2, "--", "--peak", 7, "--luck", 1)
    assert code == 0 and "12/12" in err, err
    trials, finals, best = (
        rows(home, "trials"),
        rows(home, "finals"),
        json.loads((home / "tuning/best.json").read_text()),
    )
    assert (len(trials), trials[0]["rate"], finals[-1]["Settings"]) == (12, "1.0", "untuned")
    top = sorted((row for row in trials if row["Outcome"] == "finished"), key=lambda row: -float(row["Search score"]))
    assert {row["Settings"] for row in finals[:2]} == {f"trial-{row['Trial']}" for row in top[:2]}

    searched, confirmed = finished(home, "search"), finished(home, "finals")
    for key in ("seed", "eval_seed"):
        assert not {run["flags"][key] for run in searched} & {run["flags"][key] for run in confirmed}
    assert {run["flags"]["seed"] for run in confirmed} == {101, 102, 103}, "A paper's seeds, from 1, must stay unseen."
    scores = [run["return_mean"] for run in confirmed if run["flags"]["rate"] == best["rate"]]
    assert abs(best["rate"] - 7) < 2 and float(finals[0]["Return"]) == pytest.approx(sum(scores) / 3)
    assert f"scores {sum(scores) / 3:.2f} on fresh seeds" in out and "Its worst seed beats their best" in out

    assert (best["eval_every"], best["eval_episodes"], best["log_dir"]) == (0, 100, "runs")
    again = subprocess.run(out.rpartition("best settings: ")[2], shell=True, capture_output=True)
    assert json.loads(again.stdout)["return_mean"] in scores
    assert (home / "tuning" / "importance.png").read_bytes().startswith(b"\x89PNG")


def test_a_lucky_trial_does_not_beat_better_untuned_settings(tune, home):
    code, out, _ = tune(*BRIEF, "--trials", 4, "--", "--peak", 1, "--luck", 1000, "--seed", 4)
    trials = rows(home, "trials")
    assert max(trials, key=lambda row: float(row["Search score"])) is not trials[0]
    assert (code, json.loads((home / "tuning/best.json").read_text())["rate"]) == (0, 1) and "No trial beat" in out


def test_a_poor_trial_is_pruned(tune, home):
    """The task pays the fifth trial less, and such a run would never end by itself."""
    (home / "shop.py").write_text("import sys\ndef pay():\n    return -1 if 'trial-4' in sys.argv else 1")
    flags = ["--wait-for", "never", "--wait-below", 0]
    code, _, err = tune(*BRIEF, "--trials", 5, "--env", "shop:Shop-v0", "--", *flags)
    assert code == 0 and "trial 4 pruned at step 4" in err
    assert [row["Outcome"] for row in rows(home, "trials")] == ["finished"] * 4 + ["pruned"]


def test_the_plot_shows_what_mattered(tune, home, monkeypatch):
    figures = []
    monkeypatch.setattr(plots, "save", lambda figure, _: figures.append(figure))
    (home / "space.toml").write_text("replay-bytes = { low = 1, high = 2 }\nrate = { low = 0, high = 10 }")
    assert tune(*BRIEF, "--trials", 10, "--no-prune", "--", "--peak", 7)[0] == 0
    bars, first, _ = figures[0].axes
    assert [label.get_text() for label in bars.get_yticklabels()] == ["--rate", "--replay-bytes"]
    assert [abs(rate - 7) + score for rate, score in first.collections[0].get_offsets()] == [0] * 10


def test_a_flag_that_does_nothing_explains_next_to_nothing():
    rates, sizes = list(range(20)), [[8], [16, 16]] * 10
    idle = random.Random(0).sample(rates, len(rates))
    peaked = importance.ranks([-abs(rate - 9) for rate in rates])
    assert importance.explained(rates, peaked) > 0.9 > 0.1 > importance.explained(idle, peaked)
    assert importance.explained(sizes, peaked) == 0
    assert importance.explained(sizes, importance.ranks(sizes)) == pytest.approx(1)


def test_failed_trials_are_named_and_the_search_goes_on(tune, home):
    (home / "space.toml").write_text("rate = [1, 2, 13]")
    code, _, err = tune(*BRIEF, "--trials", 8, "--no-prune")
    assert code == 0 and "failed: it broke" in err
    assert {(row["rate"], row["Outcome"], row["Cause"]) for row in rows(home, "trials")} == {
        ("1", "finished", ""),
        ("2", "finished", ""),
        ("13", "failed", "it broke"),
    }


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--env Broken-v0", "it broke"),
        ("--env Idle-v0", "weights never changed"),
        ("--metric success_rate", "no finite"),
    ],
)
def test_a_study_of_nothing_but_failures_stops_early_and_can_start_anew(tune, home, words, cause):
    code, _, err = tune(*BRIEF, *words.split())
    assert (code, err.count(cause), (home / "tuning" / "best.json").exists()) == (1, 3, False)
    assert tune(*BRIEF, "--trials", 1)[0] == 0


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_search_goes_on_with_its_trials(tune, home, stop):
    words = [*BRIEF, "--trials", 3, "--workers", 2, "--", "--wait-for", "go"]
    process = subprocess.Popen(command(*words, tool="tune"), cwd=home)
    wait_until(lambda: len(list(home.glob("tuning/search/*/started"))) == 2)
    process.send_signal(stop)
    assert process.wait() == (75 if stop == signal.SIGINT else -9)
    wait_until(lambda: len(list(home.glob("tuning/search/*/checkpoint.pt"))) == 2)
    (home / "go").touch()
    assert tune(*words)[0] == 0 and [row["Outcome"] for row in rows(home, "trials")] == ["finished"] * 3
    assert sorted(run["flags"]["resumed"] for run in finished(home, "search")) == [False, True, True]


@pytest.mark.parametrize("write", [pytest.param(n, marks=[] if n == 6 else pytest.mark.slow) for n in range(1, 13)])
def test_a_search_killed_while_it_writes_its_journal_goes_on(home, write):
    (home / "space.toml").write_text("rate = { low = 0, high = 10 }")
    (home / "killer.py").write_text(KILLER.format(write=write))
    words = [*map(str, BRIEF), "--trials", "2"]
    killed = subprocess.run([sys.executable, "killer.py", *words], cwd=home, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert killed.returncode == -9
    subprocess.run(command(*words, tool="tune"), cwd=home, check=True, timeout=60)
    assert [row["Outcome"] for row in rows(home, "trials")] == ["finished"] * 2
    assert sorted(run["flags"]["rate"] == 1 for run in finished(home, "search")) == [False, True], "One is untuned."


def test_a_finished_study_runs_nothing_more_until_it_is_given_more_trials(tune, home):
    first = tune(*BRIEF, "--trials", 2)[1]
    (home / "calls").write_text("")
    assert tune(*BRIEF, "--trials", 2)[1] == first and "ran" not in (home / "calls").read_text()
    assert tune(*BRIEF, "--trials", 3)[0] == 0 and len(finished(home, "search")) == 3


def test_scores_of_other_flags_or_data_are_never_mixed_in(tune, home):
    (home / "price.txt").write_text("1")
    (home / "shop.py").write_text("def pay():\n    return float(open('price.txt').read())")
    words = [*BRIEF, "--trials", 1, "--env", "shop:Shop-v0"]
    assert tune(*words)[1].endswith("best.json --env-id shop:Shop-v0\n")
    code, _, err = tune(*words, "--", "--peak", 3)
    assert code == 2 and "holds a study with another script, environment or flags" in err
    (home / "price.txt").write_text("100")
    code, _, err = tune(*words)
    assert code == 2 and "price.txt has changed" in err


def test_slurm_tasks_share_a_study_and_are_requeued(tune, home):
    environment, words = fake_slurm(home), [*BRIEF, "--trials", 4, "--workers", 2, "--slurm", "--", "--wait-for", "go"]
    assert sweep(*words, cwd=home, environment=environment, tool="tune").returncode == 0
    assert "--array=0-1%2" in (home / "submitted").read_text()
    warned, other = (subprocess.Popen(batch_command(home), env=environment) for _ in range(2))
    wait_until(lambda: len(list(home.glob("tuning/search/*/started"))) == 2)
    warned.send_signal(signal.SIGUSR1)
    assert warned.wait() == 75 and (home / "requeued").read_text() == "requeue 7_0\n"
    requeued = subprocess.Popen(batch_command(home), env=environment)
    (home / "go").touch()
    assert (other.wait(), requeued.wait(), len(rows(home, "trials"))) == (0, 0, 4)
    assert (home / "calls").read_text().count("ran") == 4 + 1 + len(rows(home, "finals"))


@needs_slurm
def test_a_study_on_real_slurm(tune, home):
    words = [*BRIEF, "--trials", 4, "--workers", 2, "--slurm", "--sbatch=--wait"]
    assert sweep(*words, cwd=home, environment=ON_SLURM, tool="tune").returncode == 0
    assert len(rows(home, "trials")) == 4 and "on fresh seeds" in (home / "tuning" / "summary.md").read_text()


def test_a_shipped_script_is_tuned_as_it_stands(home):
    flags = "--preset fast --total-timesteps 512 --num-envs 2 --num-steps 64 --eval-episodes 2 --no-compile"
    words = ["--script", "ppo_lunarlander", "--env", "CartPole-v1", "--trials", 1, "--final-seeds", 1]
    ended = sweep(*words, "--", *flags.split(), cwd=home, environment=os.environ, tool="tune")
    assert ended.returncode == 0 and "--learning-rate" in ended.stderr and "--num-steps" not in ended.stderr, (
        ended.stderr
    )
    assert ",eval/return," in next(home.glob("tuning/search/*/metrics.csv")).read_text()
    script = runpy.run_path(str(ROOT / "algos" / "ppo_lunarlander.py"))
    args = script["parse_args"](["--config", str(home / "tuning" / "best.json")])
    assert (args.env_id, args.total_timesteps, args.log_dir) == ("CartPole-v1", 512, "runs")
    assert shlex.split(ended.stdout.rpartition("best settings: ")[2])[-2:] == ["--config", "tuning/best.json"]


@pytest.mark.parametrize("path", sorted(ROOT.glob("algos/*.py")), ids=lambda path: path.stem)
def test_every_script_takes_the_ends_of_its_space(path):
    script = runpy.run_path(str(path))
    for preset, args in script["PRESETS"].items():
        base = {flag_name(name): value for name, value in json.loads(json.dumps(script["settings"](args))).items()}
        built = space.build(path.read_bytes(), None, base, set())
        assert built.keys() == space.family_space(path.read_bytes()).keys()
        for index, key in ((0, "low"), (-1, "high")):
            ends = {name: entry[index if isinstance(entry, list) else key] for name, entry in built.items()}
            script["validated"](vars(script["parse_args"](as_flags({"preset": preset} | ends))))


def built(tmp_path, text, source=b"", fixed=()):
    (tmp_path / "space.toml").write_text(text)
    return space.build(source, tmp_path / "space.toml", BASE, set(fixed))


def test_a_file_changes_the_familys_space(tmp_path):
    copy = b'ALGORITHM = "dqn_cartpole"\r\n'
    assert built(tmp_path, "", copy) == {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995, 0.999, 0.93]}
    assert list(built(tmp_path, "rate = [1, 2]", copy)) == ["gamma", "rate"]
    assert list(built(tmp_path, "rate = [1, 2]", copy, fixed=["gamma"])) == ["rate"]
    for text in ("gamma = []", "defaults = false"):
        assert list(built(tmp_path, f"rate = [1, 2]\n{text}", copy)) == ["rate"]


def test_a_range_has_the_type_of_its_flag(tmp_path):
    text = "rate = {low=0, high=1}\nepochs = {low=0.0015, high=1e-2, of='steps'}\nlimit = {low=1, high=2.5}"
    ends = [(entry["low"], entry["high"]) for entry in built(tmp_path, text).values()]
    assert repr(ends) == "[(0.0, 1.0), (2, 10), (1.0, 2.5)]"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rat = [1, 2]", "nearest: 'rate'"),
        ("rate = 3", "One value goes after `--`"),
        ("rate = { low = 2, high = 1 }", "the first must be lower"),
        ("rate = { low = 0, high = inf }", "needs the numbers"),
        ("rate = { low = 0, high = 1, log = true }", "above 0"),
        ("rate = { min = 0, max = 1 }", "unknown key 'min'"),
        ("rate = { low = 0, high = 1, of = 'limit' }", "`of` must name"),
        ("epochs = { low = 0.1, high = 0.9 }", "whole numbers"),
        ("sizes = { low = 1, high = 2 }", "list of choices"),
        ("eval_seed = [1, 2]", "how trials are scored"),
        ("gamma = [0.9, 0.99]", "would cancel the search"),
        ("", "nothing to search"),
    ],
)
def test_mistakes_in_a_space_are_named(tmp_path, text, cause):
    with pytest.raises(space.BadInput, match=cause):
        built(tmp_path, text, fixed=["gamma"])


def test_a_missing_optuna_gets_the_command_that_installs_it(tune, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    code, _, err = tune(*STAND_IN)
    assert code == 2 and shlex.split(err.rpartition(": ")[2]) == [sys.executable, "-m", "pip", "install", "optuna>=5.1"]


@pytest.mark.parametrize("flags", ["--rat 1", "--log-dir x", "--resume x", "--max-minutes 1", "--env-id B-v0"])
def test_bad_flags_are_refused_before_any_trial(tune, home, flags):
    code, _, err = tune(*STAND_IN, "--env", "A-v0", "--", *flags.split())
    assert (code, flags.split()[0] in err, (home / "tuning").exists()) == (2, True, False)
