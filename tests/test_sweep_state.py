"""What a sweep takes for one run and for a finished run, what it gives its runs, and how it ends."""

import json
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from harness import ROOT
from test_sweep import command, home, results, sweep, wait_until  # noqa: F401

from onefile_rl.sweep import command as runner

# ruff: noqa: F811
STAND_IN = ["--scripts", "stand_in.py"]


@pytest.fixture
def here(home, monkeypatch, capsys):
    """Runs a sweep in this process, for the cases that start no run."""

    def run(*words):
        return runner.main([*STAND_IN, *map(str, words)]), *capsys.readouterr()

    monkeypatch.chdir(home)
    return run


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
    ],
)
def test_a_grid_is_never_cancelled_in_silence(here, home, words, cause):
    code, _, err = here(*words.split())
    assert (code, cause in err, (home / "runs").exists()) == (2, True, False)


def test_two_spellings_of_one_run_are_counted_once(home):
    ended = sweep(*STAND_IN, "--grid", "rate", "1e-3", "0.001", "0.5", cwd=home)
    assert (ended.returncode, ended.stdout) == (0, "2 finished, 1 the same run as another\n")
    assert "these are the same run" in ended.stderr and len(results(home)) == 2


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
    flags = shlex.split(here("--dry-run", "--no-check", *words.split())[1])
    assert [flags[index + 1] for index, flag in enumerate(flags) if flag == "--device"] == devices


def test_disk_estimate_counts_the_states_that_finished_runs_keep(here):
    words = ["--seeds", *range(10), "--dry-run", "--", "--replay-bytes"]
    assert "0.60 GB of disk" in here(*words, 5e7)[2]  # ten kept, and one checkpoint twice
    assert "2.00 GB of disk" in here(*words, 1e9)[2]
    assert "12.00 GB of disk" in here(*words, 1e9, "--keep-checkpoint")[2]


@pytest.mark.parametrize(
    ("words", "file"),
    [("--envs mine:A-v0 mine:B-v0", "mine.py"), ("--envs A-v0 B-v0 -- --init-from model.pt", "model.pt")],
)
def test_a_changed_module_or_start_is_not_finished(home, words, file):
    (home / file).write_text("reward = 1")
    words = [*STAND_IN, *words.split()]
    assert sweep(*words, cwd=home).returncode == 0 and calls(home) == (1, 2)
    assert sweep(*words, cwd=home).stdout == "2 finished\n" and calls(home) == (1, 0)
    (home / file).write_text("reward = -10")
    assert "of which 0 are finished" in sweep(*words, cwd=home).stderr and len(results(home)) == 4


def test_a_run_that_rests_on_nothing_else_needs_no_question(home):
    words = [*STAND_IN, "--grid", "precision", "fp32"]
    assert sweep(*words, cwd=home).returncode == 0 and calls(home) == (1, 1)
    assert sweep(*words, cwd=home).stdout == "1 finished\n" and calls(home) == (0, 0)
    assert "of which 0 are finished" in sweep(*words, "--gpus", 0, cwd=home).stderr, "The device sets the precision."


def test_a_run_in_a_folder_of_any_name_is_found_again(home):
    words = [*STAND_IN, "--", "--resume", "kept/my best: run"]
    assert "stand_in      1" in sweep(*words, cwd=home).stderr and calls(home) == (1, 1)
    assert sweep(*words, cwd=home).stdout == "1 finished\n" and calls(home) == (0, 0)


def test_whatever_an_environment_prints_costs_little_and_hides_nothing(home):
    noise = ["x" * 200_000, "7" * 200_000, "$ a prompt", "see runs/Other-v0__x__1__0123456789"]
    (home / "noise").write_text("\n".join(noise))
    words = [*STAND_IN, "--", "--print", "noise", "--wait-for", "go"]
    process = subprocess.Popen(command(*words), cwd=home)
    try:
        wait_until(lambda: list(home.glob("runs/*/started")))
        time.sleep(0.5)  # for the progress bar to read the log
        (home / "go").touch()
        assert process.wait(30) == 0  # A quadratic search would take many minutes.
    finally:
        process.kill()
    assert "of which 1 are finished" in sweep(*words, cwd=home).stderr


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
    words = [*STAND_IN, "--envs", "Good-v0", "Endless-v0", "Killed-v0", "--grid", "rate", "-0.0031", "2"]
    ended = sweep(*words, "--workers", 2, "--log-dir", "my runs", cwd=home)
    rows = [line.split() for line in ended.stderr.splitlines()]
    assert ["Good-v0", "stand_in", "rate=-0.0031", "1", "-0.0031"] in rows
    assert ["Endless-v0", "stand_in", "rate=2.0", "1", "2.00†"] in rows and "raise --eval-max-steps" in ended.stderr
    assert (ended.returncode, ended.stdout.count("killed by signal 9")) == (1, 2)
    assert sweep(*words, "--log-dir", "my runs", "--summary", cwd=home).stdout == ended.stdout
    subprocess.run(ended.stderr.rpartition("For tables and figures: ")[2], shell=True, check=True, cwd=home)
    assert "Runs pooled: 4. Left out: 2." in (home / "report" / "report.md").read_text()


def test_sweep_state_of_the_first_release(home):
    """The fixture is what that release's sweep left, less the logs, models and copies of the script."""
    stored = ROOT / "tests" / "fixtures"
    shutil.copytree(stored / "sweep1" / "log_dir", home / "runs")
    shutil.copy(stored / "sweep1" / "suite.toml", home)
    shutil.copy(next(stored.glob("format1/paused/*/script.py")), home / "old_ppo.py")
    assert sweep(*STAND_IN, cwd=home).returncode == 0
    state = sweep("suite.toml", "--summary", cwd=home)
    assert state.stdout.startswith("2 finished, 2 failed") and "cannot make Missing-v0" in state.stdout
    scores = [json.loads(path.read_text())["return_mean"] for path in home.glob("runs/Cart*/result.json")]
    assert f"old_ppo      2  {sum(scores) / 2:6.1f}" in state.stderr
    left = sweep("suite.toml", "--dry-run", "--no-check", cwd=home).stdout.splitlines()
    assert len(left) == 2 and all("Missing-v0" in line for line in left)
