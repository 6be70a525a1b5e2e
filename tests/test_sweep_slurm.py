"""Sweeps on Slurm: with commands that stand in for it, and on the one-node cluster that .ci/run starts."""

import shlex
import signal
import subprocess

import filelock
import pytest
import torch
from harness import same_weights
from test_sweep_helpers import (  # noqa: F401
    NASTY,
    ON_SLURM,
    batch_command,
    fake_slurm,
    home,
    needs_slurm,
    real_block,
    sweep,
    wait_until,
)

from onefile_rl.sweep import slurm

# ruff: noqa: F811
STAND_IN = ["--scripts", "stand_in.py", "--no-check"]


def test_slurm_times():
    forms = ["90", "1:30", "2:00:05", "1-2", "1-2:03", "1-0:00:09"]
    assert [slurm.seconds(form) for form in forms] == [5400, 90, 7205, 93600, 93780, 86409]


def signalled_task(home, environment, number):
    """The exit code of the submitted task, if it gets this signal once its run has started."""
    task = subprocess.Popen(batch_command(home), cwd=home, env=environment)
    wait_until(lambda: list(home.glob("runs/*/started")))
    next(home.glob("runs/*/started")).unlink()
    task.send_signal(number)
    return task.wait()


def test_requeueing_stops_after_two_restarts_without_progress(home):
    environment = fake_slurm(home)
    words = [*STAND_IN, "--slurm", "--partition", "p", "--time", "1-0", "--gpus-per-run", 1, "--sbatch=--mem=9G"]
    assert sweep(*words, "--", "--wait-for", "never", cwd=home, environment=environment).returncode == 0
    options = (home / "submitted").read_text().splitlines()
    assert {"--partition=p", "--time=1-0", "--gres=gpu:1", "--mem=9G", "--signal=B:USR1@300"} < set(options)
    codes = [signalled_task(home, environment | {"SLURM_RESTART_COUNT": count}, signal.SIGUSR1) for count in "012"]
    assert codes == [75, 75, 1] and (home / "requeued").read_text() == "requeue 7_0\n" * 2


@pytest.mark.parametrize(
    ("queue", "requeued"),
    [("RUNNING 2026-01-01T12:00:00", True), ("COMPLETING N/A", False), ("RUNNING N/A", False)],
    ids=["preempted", "cancelled", "signalled"],
)
def test_sigterm_requeues_a_task_only_if_it_is_preempted(home, queue, requeued):
    environment = fake_slurm(home)
    (home / "queue").write_text(queue)
    sweep(*STAND_IN, "--slurm", "--", "--wait-for", "never", cwd=home, environment=environment)
    assert signalled_task(home, environment, signal.SIGTERM) == 75 and list(home.glob("runs/*/checkpoint.pt"))
    assert (home / "requeued").exists() == requeued


def test_slurm_task_whose_run_is_held_does_not_succeed(home):
    environment = fake_slurm(home)
    assert sweep(*STAND_IN, cwd=home).returncode == 0
    (result,) = home.glob("runs/*/result.json")
    result.unlink()
    assert sweep(*STAND_IN, "--slurm", cwd=home, environment=environment).returncode == 0
    with filelock.FileLock(result.with_name(".lock")):
        task = subprocess.run(batch_command(home), cwd=home, env=environment, capture_output=True, text=True)
    assert (task.returncode, "another process holds" in task.stderr) == (73, True)
    waiting = sweep(*STAND_IN, "--summary", cwd=home)
    assert (waiting.returncode, waiting.stdout, result.exists()) == (75, "1 unfinished\n", False)


def test_a_task_with_too_little_memory_fails_before_it_trains(home):
    environment, words = fake_slurm(home), ["--scripts", "dqn_cartpole", "--no-check"]
    assert sweep(*words, "--slurm", cwd=home, environment=environment).returncode == 0
    task = subprocess.run(batch_command(home), cwd=home, env=environment | {"SLURM_MEM_PER_NODE": "300"})
    assert (task.returncode, list(home.glob("runs/*/config.json"))) == (1, [])
    assert "GB of memory, and may use 0.3" in sweep(*words, "--summary", cwd=home).stdout


@needs_slurm
def test_a_run_that_is_warned_of_its_time_limit_is_requeued_and_goes_on(home, tmp_path):
    script, block = real_block("ppo_lunarlander", tmp_path, exp_name=NASTY, total_timesteps=1024)
    (home / "suite.toml").write_text("seeds = [1]\nflags = { gamma = 0.9 }\n" + block)
    words = ["suite.toml", "--slurm", "--no-check", "--time", 60, "--sbatch=--parsable"]
    submitted = sweep(*words, cwd=home, environment=ON_SLURM | {"TOY_SECONDS": "0.004"})
    assert submitted.returncode == 0, submitted.stderr
    wait_until(lambda: any("episodic_return" in path.read_text() for path in home.glob("runs/*/metrics.csv")))
    job = submitted.stdout.split()[0]
    subprocess.run(["scancel", "--batch", "--signal=USR1", job], env=ON_SLURM, check=True)
    unbroken = script.train(exp_name=NASTY, total_timesteps=1024).folder
    wait_until(lambda: list(home.glob("runs/*/result.json")))
    (log,), (result,) = home.glob("runs/sweep/*.log"), home.glob("runs/*/result.json")
    assert log.read_text().count(shlex.quote(NASTY)) >= 2 and same_weights(unbroken, result.parent)


def refused_on_slurm(home, *words):
    """What the sweep, the run's log and the report say of a job that is refused on its node."""
    ended = sweep("--slurm", "--sbatch=--wait", *words, cwd=home, environment=ON_SLURM)
    assert (ended.returncode, "failed with exit 2" in ended.stdout) == (1, True), ended.stdout + ended.stderr
    assert not list(home.glob("runs/*/config.json"))
    sweep("runs", cwd=home, tool="report")
    (log,) = home.glob("runs/sweep/*.log")
    return ended.stdout, log.read_text(), (home / "report" / "left_out.csv").read_text()


@needs_slurm
@pytest.mark.skipif(torch.cuda.is_available(), reason="the job would find a real GPU")
def test_slurm_job_that_finds_no_gpu_fails_at_once(home):
    words = ["--scripts", "ppo_lunarlander", "--no-check", "--gpus-per-run", 1, "--", "--total-timesteps", 1]
    assert all("cuda" in text.lower() for text in refused_on_slurm(home, *words))
