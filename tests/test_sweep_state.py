"""What a sweep takes for one run and for a finished run, what it gives its runs, and how it ends."""

import json
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from harness import ROOT
from test_sweep_helpers import command, here, home, results, sweep, wait_until  # noqa: F401

# ruff: noqa: F811
STAND_IN = ["--scripts", "stand_in.py"]
STORED = ROOT / "tests" / "fixtures"


def calls(home):
    """How often the script was asked and run since the last look."""
    words = (home / "calls").read_text().split()
    (home / "calls").write_text("")
    return words.count("asked"), words.count("ran")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--grid rate 1 2 -- --rate 3", "would cancel the grid"),
        ("--grid env-kwargs a b -- --env_kwargs=c", "would cancel the grid"),
        ("--grid loud true false -- --no-loud", "would cancel the grid"),
        ("--grid rate 1 2 --grid rate 3 4", "two grids"),
        ("--grid threads 1 2", "--threads is not in a run's hash"),
        ("--grid cuda_graphs true false", "--cuda-graphs is not in a run's hash"),
        ("--envs A-v0 B-v0 -- --env_id C-v0", "keep one"),
        ("--slurm --gpus-per-run 2", "a run uses one GPU"),
        ("--seeds 1 2 --workers 2 -- --replay-bytes 1e14", "lower --workers"),
    ],
)
def test_what_would_lose_runs_or_waste_gpus_is_refused(here, home, words, cause):
    code, _, err = here(*STAND_IN, *words.split())
    assert (code, cause in err, (home / "runs").exists()) == (2, True, False)


def test_two_spellings_of_one_run_are_counted_once(home):
    ended = sweep(*STAND_IN, "--grid", "rate", "1e-3", "0.001", "0.5", cwd=home)
    assert (ended.returncode, ended.stdout) == (0, "2 finished\n")
    assert "These are one run" in ended.stderr and len(results(home)) == 2


@pytest.mark.parametrize(
    ("words", "devices"),
    [
        ("--slurm --gpus-per-run 1", ["cuda"]),
        ("--gpus 0 1", ["cuda"]),
        ("--gpus 0 -- --device cpu", ["cpu"]),
        ("--slurm", []),
        ("--gpus", []),
    ],
)
def test_runs_that_are_given_a_gpu_must_use_it(here, words, devices):
    flags = shlex.split(here(*STAND_IN, "--dry-run", "--no-check", *words.split())[1])
    assert [flags[index + 1] for index, flag in enumerate(flags) if flag == "--device"] == devices


def test_disk_estimate_counts_the_states_that_finished_runs_keep(here):
    words = [*STAND_IN, "--seeds", *range(10), "--dry-run", "--", "--replay-bytes", 1e9]
    assert "11.00 GB of disk" in here(*words)[2]  # ten kept, and a checkpoint that is being replaced
    assert "2.00 GB of disk" in here(*words, "--no-keep-checkpoint")[2]


@pytest.mark.parametrize(
    ("words", "file"),
    [("--envs mine:A-v0 mine:B-v0", "mine.py"), ("--envs A-v0 B-v0 -- --init-from model.pt", "model.pt")],
)
def test_a_changed_module_or_start_is_not_finished(home, words, file):
    (home / file).write_text("reward = 1")
    words = [*STAND_IN, *words.split()]
    assert sweep(*words, cwd=home).returncode == 0 and calls(home) == (1, 2)
    assert sweep(*words, cwd=home).stdout == "2 finished\n" and calls(home) == (0, 0)
    (home / file).write_text("reward = -10")
    assert "of which 0 are finished" in sweep(*words, cwd=home).stderr and len(results(home)) == 4


def test_a_run_stays_finished_through_changes_that_cannot_change_it(home):
    words = [*STAND_IN, "--grid", "precision", "fp32"]
    assert sweep(*words, cwd=home).returncode == 0 and calls(home) == (1, 1)
    with (home / "stand_in.py").open("a") as script:
        print("# a comment", file=script)
    assert sweep(*words, "--", "--threads", 2, cwd=home).stdout == "1 finished\n" and calls(home) == (0, 0)
    assert "of which 0 are finished" in sweep(*words, "--gpus", 0, cwd=home).stderr, "The device sets the precision."


def test_a_run_in_a_folder_of_any_name_is_found_again(home):
    (home / "kept" / "my best: run").mkdir(parents=True)
    (home / "kept" / "my best: run" / "origin.json").write_text('{"source": "a", "start": "", "id": "b"}')
    words = [*STAND_IN, "--", "--resume", "kept/my best: run"]
    assert "stand_in      1" in sweep(*words, cwd=home).stderr and calls(home) == (1, 1)
    assert sweep(*words, cwd=home).stdout == "1 finished\n" and calls(home) == (0, 0)


def test_a_paused_run_goes_on_with_the_threads_that_it_began_with(here, home):
    words = [*STAND_IN, "--", "--wait-for", "go"]
    process = subprocess.Popen(command(*words, "--threads", 3), cwd=home)
    wait_until(lambda: list(home.glob("runs/*/started")))
    process.terminate()
    assert process.wait() == 75
    assert "--threads 3" in here("--dry-run", "--no-check", *words)[1]


def test_a_run_that_is_saving_gets_no_second_sigterm(home):
    process = subprocess.Popen(command(*STAND_IN, "--", "--wait-for", "never", "--save-until", "saved"), cwd=home)
    wait_until(lambda: list(home.glob("runs/*/started")))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        process.send_signal(number)
        wait_until(lambda: list(home.glob("runs/*/saving")))
        time.sleep(0.4)
    (home / "saved").touch()
    assert process.wait() == 75 and next(home.glob("runs/*/checkpoint.pt")).read_text() == "1 SIGTERM"


def test_summary_has_scores_failures_and_a_report_command_that_works(home):
    words = [*STAND_IN, "--envs", "Good-v0", "Endless-v0", "Idle-v0", "Killed-v0", "--grid", "rate", "-0.0031", "2"]
    ended = sweep(*words, "--workers", 2, "--log-dir", "my runs", cwd=home)
    rows = [line.split() for line in ended.stderr.splitlines()]
    assert ["Good-v0", "stand_in", "rate=-0.0031", "1", "-0.0031"] in rows
    assert ["Endless-v0", "stand_in", "rate=2.0", "1", "2.00†"] in rows and "a higher --eval-max-steps" in ended.stderr
    assert ["Idle-v0", "stand_in", "rate=2.0", "1", "2.00‡"] in rows
    assert (ended.returncode, ended.stdout.count("killed by signal 9")) == (1, 2)
    assert sweep(*words, "--log-dir", "my runs", "--summary", cwd=home).stdout == ended.stdout
    subprocess.run(ended.stderr.rpartition("For tables and figures: ")[2], shell=True, check=True, cwd=home)
    assert "Runs pooled: 6. Left out: 2." in (home / "report" / "report.md").read_text()


def test_sweep_state_of_the_first_release(home):
    """The fixture is what that release's sweep left, less the logs, models and copies of the script."""
    shutil.copytree(STORED / "sweep1" / "log_dir", home / "runs")
    shutil.copy(STORED / "sweep1" / "suite.toml", home)
    shutil.copy(next(STORED.glob("format1/paused/*/script.py")), home / "old_ppo.py")
    assert sweep(*STAND_IN, cwd=home).returncode == 0
    state = sweep("suite.toml", "--summary", cwd=home)
    assert state.stdout.startswith("2 finished, 2 failed") and "cannot make Missing-v0" in state.stdout
    scores = [json.loads(path.read_text())["return_mean"] for path in home.glob("runs/Cart*/result.json")]
    assert f"old_ppo 2 {sum(scores) / 2:.1f}" in " ".join(state.stderr.split())
    left = sweep("suite.toml", "--dry-run", "--no-check", cwd=home).stdout.splitlines()
    assert len(left) == 2 and all("Missing-v0" in line for line in left)


@pytest.fixture
def second_release(home):
    """What a sweep of release 0.2 left: two runs finished, one paused and one failed."""
    shutil.copytree(STORED / "sweep2", home, dirs_exist_ok=True)
    (home / "log_dir").rename(home / "runs")
    shutil.copy(next(home.glob("runs/sweep/scripts/*/old_ppo.py")), home)


def test_sweep_state_of_the_second_release(here, home, second_release):
    code, out, _ = here("suite.toml", "--summary")
    assert (code, out.partition("\n")[0]) == (1, "2 finished, 1 paused, 1 failed") and "cannot make Missing-v0" in out
    (home / "coin.py").write_text((home / "coin.py").read_text().replace("1.0", "2.0"))
    assert "4 runs, of which 1 are finished" in here("suite.toml", "--summary")[2]


def test_a_sweep_of_the_second_release_goes_on_after_its_script_has_changed(here, home, second_release):
    shutil.copy(ROOT / "algos" / "ppo_lunarlander.py", home / "old_ppo.py")
    _, out, err = here("suite.toml", "--summary")
    assert out == "4 unfinished\n" and "so 3 runs start anew" in err and "add --earlier-code" in err
    before = sorted(home.glob("runs/*"))
    ended = sweep("suite.toml", "--earlier-code", "--envs", "CartPole-v1", "coin:Coin-v0", "coin:Slow-v0", cwd=home)
    assert (ended.returncode, ended.stdout, sorted(home.glob("runs/*"))) == (0, "3 finished\n", before), ended.stderr


def test_a_script_of_the_second_release_finishes_on_box2d(home, second_release):
    short = ["--total-timesteps", 64, "--num-steps", 4, "--eval-episodes", 1, "--no-compile"]
    ended = sweep("--scripts", "old_ppo.py", "--envs", "LunarLander-v3", "--no-check", "--", *short, cwd=home)
    assert (ended.returncode, ended.stdout) == (0, "1 finished\n"), ended.stdout


def test_earlier_code_also_runs_the_seeds_that_had_not_begun(here, home):
    assert here(*STAND_IN, "--earlier-code")[0] == 2
    here(*STAND_IN, "--seeds", 1)
    (home / "stand_in.py").write_text("raise SystemExit(2)")
    assert here(*STAND_IN, "--seeds", 1, 2, "--earlier-code")[:2] == (0, "2 finished\n") and len(results(home)) == 2
