"""The sweep runner, on a stand-in script where that is enough and on real ones where it is not."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import filelock
import psutil
import pytest
import torch
from harness import ROOT, Script, curves, same_weights

from onefile_rl.sweep import jobs, slurm

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
needs_slurm = pytest.mark.skipif(
    "ONEFILE_RL_TEST_SLURM_CONF" not in os.environ, reason="no test Slurm is running: .ci/run starts one"
)
NASTY = '=it\'s "$HOME" 100%_ `x`; é'


def command(*words):
    return [sys.executable, str(ROOT / "benchmark" / "sweep.py"), *map(str, words)]


def sweep(*words, cwd, environment=ENVIRONMENT):
    return subprocess.run(command(*words), cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


@pytest.fixture
def home(tmp_path):
    folder = tmp_path / "mes expériences 100%"
    folder.mkdir()
    shutil.copy(ROOT / "tests" / "stand_in.py", folder)
    return folder


def results(folder):
    return [json.loads(path.read_text())["flags"] for path in sorted(folder.glob("runs/*/result.json"))]


def test_suite_as_people_save_it(home):
    text = f"""scripts = "stand_in.py"
envs = ["A-v0", "B-v0"]
seeds = [1, 2]
[flags]
exp_name = {json.dumps(NASTY, ensure_ascii=False)}
steps = 1e6
sizes = [64, 64]
env-kwargs = {{ wind = true }}
loud = false
[grid]
rate = [1e-3, -1e-4]
"""
    (home / "my suite.toml").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    dry = sweep(home / "my suite.toml", "--dry-run", "--log-dir", home / "runs", cwd=home.parent)
    assert (dry.returncode, len(dry.stdout.splitlines()), (home / "runs").exists()) == (0, 8, False), dry.stderr
    assert "1 at once need about 2.6 GB of memory" in dry.stderr
    subprocess.run(dry.stdout.splitlines()[0], shell=True, check=True, cwd=home)
    expected = {"exp_name": NASTY, "steps": "1000000", "sizes": ["64", "64"], "env_kwargs": '{"wind": true}'}
    assert (expected | {"loud": False}).items() <= results(home)[0].items()

    assert sweep("my suite.toml", "--workers", 2, "--gpus", "3", "5", cwd=home).returncode == 0
    found = results(home)
    assert len({(run["env_id"], run["seed"], run["rate"]) for run in found}) == len(found) == 8
    assert {run["gpu"] for run in found} >= {"3", "5"} and {run["rate"] for run in found} == {1e-3, -1e-4}
    assert found[-1]["threads"] == min(4, max(1, len(os.sched_getaffinity(0)) // 2))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('scripts = ["stand_in.py"]\nsedes = [1]', "'seeds'"),
        ('scripts = ["stand_in.py"]\n[flags]\nrat = 1', "--rat"),
        ('scripts = ["stand_in.py"]\n[grid]\nrate = [1, "fast"]', "fast"),
        ('scripts = ["ppo_lunarlander"]\n[grid]\ngama = [1]', "--gama"),
        ('scripts = ["stand_in.py"]\nseeds = []', "empty"),
        ('scripts = ["stand_in.py"]\nseeds = [1.5]', "whole"),
        ('scripts = ["stand_in.py"]\nseeds = [1, 2]\nflags = { seed = 3 }', "keep one"),
        ('scripts = ["stand_in.py"]\nflags = { log_dir = "x" }', "--log-dir"),
        ('scripts = ["stand_in.py"]\ngrid = { env_kwargs = ["a"], env-kwargs = ["b"] }', "two grids"),
        ('scripts = ["ppo"]', "ppo_lunarlander"),
        ("scripts = [", "suite.toml"),
    ],
)
def test_mistakes_are_named_before_any_run_starts(home, text, cause):
    (home / "suite.toml").write_text(text)
    refused = sweep("suite.toml", cwd=home)
    assert (refused.returncode, cause in refused.stderr, "Traceback" in refused.stderr) == (2, True, False)
    assert not (home / "runs").exists()


@pytest.mark.parametrize("path", sorted(jobs.SUITES.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_suites_hold_valid_flags(path, tmp_path):
    planned, _ = jobs.plan(jobs.read_suite(Path(path.stem)), [])
    for job in {(job.script, *job.settings): job for job in planned}.values():
        module = Script("", Path(job.script), tmp_path).module
        assert module.validated(vars(module.parse_args(job.flags))).seed == job.seed


def test_failures_are_named_and_held_runs_are_not_failures(home):
    words = ["--scripts", "stand_in.py", "--envs", "Good-v0", "Broken-v0"]
    failed = sweep(*words, cwd=home)
    assert failed.returncode == 1 and "1 finished, 1 failed" in failed.stdout and "it broke" in failed.stdout
    assert "it broke" in (home / failed.stdout.rpartition("log: ")[2].strip()).read_text()
    report = [sys.executable, ROOT / "benchmark" / "report.py", "runs"]
    assert "failed: Broken-v0" in subprocess.run(report, cwd=home, capture_output=True, text=True).stderr

    (good,) = home.glob("runs/Good*")
    (good / "result.json").unlink()
    with filelock.FileLock(good / ".lock"):
        held = sweep(*words[:-1], cwd=home)
    assert (held.returncode, "1 running elsewhere" in held.stdout) == (0, True)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_pauses_every_run(home, stop):
    words = ["--scripts", "stand_in.py", "--seeds", 1, 2, 3, "--workers", 2, "--", "--wait-for", "go"]
    process = subprocess.Popen(command(*words), cwd=home, start_new_session=True)
    wait_until(lambda: len(list(home.glob("runs/*/started"))) == 2)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, stop)
    assert process.wait() == (75 if stop == signal.SIGINT else -9)
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children))
    assert len(children) == len(list(home.glob("runs/*/checkpoint.pt"))) == 2
    (home / "go").touch()
    assert sweep(*words, cwd=home).returncode == 0 and len(results(home)) == 3


def test_editing_a_script_does_not_change_runs_still_to_start(home):
    process = subprocess.Popen(command("--scripts", "stand_in.py", "--seeds", 1, 2, "--", "--wait-for", "go"), cwd=home)
    wait_until(lambda: list(home.glob("runs/*/started")))
    (home / "stand_in.py").write_text("raise SystemExit(1)")
    (home / "go").touch()
    assert process.wait() == 0 and len(results(home)) == 2


def test_an_edited_config_is_another_job(home):
    names = set()
    for text in ("{}", '{"gamma": 0.5}'):
        (home / "my.json").write_text(text)
        names.add(
            jobs.plan([jobs.merge({"scripts": "ppo_lunarlander"}, {})], [f"--config={home / 'my.json'}"])[0][0].name
        )
    assert len(names) == 2


def real_block(name, tmp_path, **changes):
    script = Script(name, ROOT / "algos" / f"{name}.py", tmp_path / "unbroken")
    settings = script.settings(**changes)
    flags = {key: value for key, value in settings.items() if key not in ("seed", "log_dir", "gamma", "env_kwargs")}
    lines = [f"{key} = {json.dumps(value)}" for key, value in flags.items()]
    lines.append(f"env_kwargs = '{json.dumps(settings['env_kwargs'])}'")
    return script, "\n".join(["[[runs]]", f'scripts = ["{name}"]', "[runs.flags]", *lines, ""])


def test_killed_sweep_gives_the_results_of_an_unbroken_one(home, tmp_path):
    changes = {"total_timesteps": 512, "checkpoint_minutes": 0.001}
    scripts, blocks = zip(
        *(real_block(name, tmp_path, **changes) for name in ("ppo_lunarlander", "ddqn_metaworld")), strict=True
    )
    (home / "suite.toml").write_text("seeds = [1, 2]\ngrid = { gamma = [0.9, 0.5] }\n" + "".join(blocks))
    words = ["suite.toml", "--workers", 2, "--no-check"]
    process = subprocess.Popen(command(*words), cwd=home, env=ENVIRONMENT)
    wait_until(lambda: len(list(home.glob("runs/sweep/*.json"))) >= 3 and list(home.glob("runs/*/checkpoint.pt")))
    for victim in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
        victim.kill()
    process.wait()
    logs = {path.with_suffix(".log"): path.with_suffix(".log").read_text() for path in home.glob("runs/sweep/*.json")}
    again = sweep(*words, cwd=home)
    assert (again.returncode, again.stdout) == (0, "8 finished\n"), again.stdout
    assert len(logs) < 8 and all(path.read_text() == text for path, text in logs.items()), "A finished run ran again."
    for script, seed, gamma in [(script, seed, gamma) for script in scripts for seed in (1, 2) for gamma in (0.9, 0.5)]:
        unbroken = script.train(total_timesteps=512, seed=seed, gamma=gamma).folder
        assert same_weights(unbroken, home / "runs" / unbroken.name)
        assert curves(unbroken) == curves(home / "runs" / unbroken.name)


def test_slurm_times():
    forms = ["90", "1:30", "2:00:05", "1-2", "1-2:03", "1-0:00:09"]
    assert [slurm.seconds(form) for form in forms] == [5400, 90, 7205, 93600, 93780, 86409]


def fake_slurm(home):
    """The environment of task 0, with commands that only note how they were called."""
    (home / "scontrol").write_text('#!/bin/sh\necho "$@" >> requeued\n')
    (home / "sbatch").write_text('#!/bin/sh\nprintf "%s\\n" "$@" > submitted\n')
    for name in ("scontrol", "sbatch"):
        (home / name).chmod(0o755)
    return os.environ | {
        "PATH": f"{home}:{os.environ['PATH']}",
        "SLURM_ARRAY_JOB_ID": "7",
        "SLURM_ARRAY_TASK_ID": "0",
    }


def test_requeueing_stops_after_two_restarts_without_progress(home):
    environment = fake_slurm(home)
    words = ["--scripts", "stand_in.py", "--slurm", "--partition", "p", "--time", "1-0", "--gpus-per-run", 1]
    assert (
        sweep(*words, "--sbatch=--mem=9G", "--", "--wait-for", "never", cwd=home, environment=environment).returncode
        == 0
    )
    *options, batch = (home / "submitted").read_text().splitlines()
    assert {"--partition=p", "--time=1-0", "--gres=gpu:1", "--mem=9G", "--signal=B:USR1@300"} < set(options)
    codes = []
    for restarts in range(3):
        task = subprocess.Popen(["sh", batch], cwd=home, env=environment | {"SLURM_RESTART_COUNT": str(restarts)})
        wait_until(lambda: list(home.glob("runs/*/started")))
        task.send_signal(signal.SIGUSR1)
        codes.append(task.wait())
        next(home.glob("runs/*/started")).unlink()
    assert codes == [75, 75, 1] and (home / "requeued").read_text() == "requeue 7_0\n" * 2


@needs_slurm
def test_run_longer_than_its_slurm_time_limit(home, tmp_path):
    script, block = real_block("ppo_lunarlander", tmp_path, exp_name=NASTY, total_timesteps=2560)
    (home / "suite.toml").write_text("seeds = [1]\nflags = { gamma = 0.9 }\n" + block)
    # 2,560 steps of 50 ms outlast a limit of 2 minutes.
    environment = ENVIRONMENT | {"SLURM_CONF": os.environ["ONEFILE_RL_TEST_SLURM_CONF"], "TOY_SECONDS": "0.05"}
    submitted = sweep("suite.toml", "--slurm", "--time", 2, "--warn-seconds", 30, cwd=home, environment=environment)
    assert submitted.returncode == 0, submitted.stderr
    unbroken = script.train(exp_name=NASTY, total_timesteps=2560).folder
    wait_until(lambda: (home / "runs" / unbroken.name / "result.json").exists(), 600)
    (log,) = home.glob("runs/sweep/*.log")
    assert "paused at step" in log.read_text() and shlex.quote(NASTY) in log.read_text()
    assert same_weights(unbroken, home / "runs" / unbroken.name)


def test_slurm_task_whose_run_is_held_does_not_succeed(home):
    environment, words = fake_slurm(home), ["--scripts", "stand_in.py"]
    assert sweep(*words, cwd=home).returncode == 0
    (result,) = home.glob("runs/*/result.json")
    result.unlink()
    assert sweep(*words, "--slurm", cwd=home, environment=environment).returncode == 0
    batch = (home / "submitted").read_text().splitlines()[-1]
    with filelock.FileLock(result.with_name(".lock")):
        task = subprocess.run(["sh", batch], cwd=home, env=environment, capture_output=True, text=True)
    assert (task.returncode, "another process holds" in task.stderr) == (73, True)
    waiting = sweep(*words, "--summary", cwd=home)
    assert (waiting.returncode, waiting.stdout, result.exists()) == (75, "1 unfinished\n", False)


def refused_on_slurm(home, *words):
    """What the sweep, the run's log and the report say of a job that the script refuses on its node."""
    environment = ENVIRONMENT | {"SLURM_CONF": os.environ["ONEFILE_RL_TEST_SLURM_CONF"]}
    ended = sweep("--slurm", "--no-check", "--sbatch=--wait", *words, cwd=home, environment=environment)
    assert (ended.returncode, "failed with exit 2" in ended.stdout) == (1, True), ended.stdout + ended.stderr
    assert not list(home.glob("runs/*/config.json"))
    subprocess.run([sys.executable, ROOT / "benchmark" / "report.py", "runs"], cwd=home, capture_output=True)
    (log,) = home.glob("runs/sweep/*.log")
    return ended.stdout, log.read_text(), (home / "report" / "left_out.csv").read_text()


@needs_slurm
@pytest.mark.skipif(torch.cuda.is_available(), reason="the job would find a real GPU")
def test_slurm_job_that_finds_no_gpu_fails_at_once(home):
    words = ["--scripts", "ppo_lunarlander", "--gpus-per-run", 1, "--", "--total-timesteps", 1, "--no-compile"]
    assert all("cannot use --device cuda" in text for text in refused_on_slurm(home, *words))


@needs_slurm
def test_slurm_job_with_too_little_memory_fails_at_once(home):
    flags = ["--buffer-size", 200_000, "--total-timesteps", 8, "--eval-episodes", 1, "--eval-max-steps", 1]
    words = ["--scripts", "ddqn_atari", "--sbatch=--mem=900M", "--", *flags, "--no-compile"]  # a replay of 1.4 GB
    assert all("GB of memory" in text for text in refused_on_slurm(home, *words))
