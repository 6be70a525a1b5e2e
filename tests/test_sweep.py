"""The sweep runner, on a stand-in script where that is enough and on real ones where it is not."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import psutil
import pytest
from harness import ROOT, Script, curves, same_weights
from test_sweep_helpers import ENVIRONMENT, NASTY, command, here, home, real_block, results, sweep, wait_until  # noqa: F401

from onefile_rl.sweep import suites

# ruff: noqa: F811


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
    assert "1 at once need about 0.8 GB of memory" in dry.stderr
    subprocess.run(dry.stdout.splitlines()[0], shell=True, check=True, cwd=home)
    expected = {"exp_name": NASTY, "steps": "1000000", "sizes": [64, 64], "env_kwargs": '{"wind": true}'}
    assert (expected | {"loud": False}).items() <= results(home)[0].items()

    assert sweep("my suite.toml", "--workers", 2, "--gpus", "3", "5", cwd=home).returncode == 0
    found = results(home)
    assert (len({(run["env_id"], run["seed"], run["rate"]) for run in found}), len(found)) == (8, 9)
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
def test_mistakes_are_named_before_any_run_starts(here, home, text, cause):
    (home / "suite.toml").write_text(text)
    code, _, err = here("suite.toml")
    assert (code, cause in err, "Traceback" in err, (home / "runs").exists()) == (2, True, False, False)


@pytest.mark.parametrize("path", sorted(suites.SUITES.glob("*.toml")), ids=lambda path: path.stem)
def test_shipped_suites_hold_valid_flags(path, tmp_path):
    planned, _ = suites.plan(suites.read_suite(Path(path.stem)), [], tmp_path)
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
    assert len(children) >= len(list(home.glob("runs/*/checkpoint.pt"))) == 2  # multiprocessing may add a tracker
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
        (job,), _ = suites.plan([suites.merge({"scripts": "ppo_lunarlander"}, {})], [f"--config={home}/my.json"], home)
        names.add(job.name)
    assert len(names) == 2


def test_killed_sweep_gives_the_results_of_an_unbroken_one(home, tmp_path):
    script, block = real_block("ppo_lunarlander", tmp_path, total_timesteps=512, checkpoint_minutes=0)
    (home / "suite.toml").write_text("seeds = [1]\ngrid = { gamma = [0.9, 0.5] }\n" + block)
    slowly = ENVIRONMENT | {"TOY_SECONDS": "0.002"}
    process = subprocess.Popen(command("suite.toml", "--no-check"), cwd=home, env=slowly)
    wait_until(lambda: len(list(home.glob("runs/*/config.json"))) == 2 and list(home.glob("runs/*/checkpoint.pt")))
    for victim in [*psutil.Process(process.pid).children(), psutil.Process(process.pid)][::-1]:
        victim.kill()
    process.wait()
    assert len(list(home.glob("runs/*/result.json"))) == 1
    again = sweep("suite.toml", cwd=home)
    assert (again.returncode, again.stdout, len(list(home.glob("runs/*/config.json")))) == (0, "2 finished\n", 2)
    for folder in (path.parent for path in home.glob("runs/*/config.json")):
        unbroken = script.train(total_timesteps=512, gamma=json.loads((folder / "config.json").read_text())["gamma"])
        assert same_weights(unbroken.folder, folder) and curves(unbroken.folder) == curves(folder)


@pytest.mark.parametrize(
    "text",
    [f"seeds = {list(range(10_001))}", f"grid = {{ a = {[*range(999)]}, b = {[*range(999)]} }}"],
    ids=["seeds", "grid"],
)
def test_a_sweep_that_is_too_large_is_refused(here, home, text):
    (home / "suite.toml").write_text(f'scripts = "stand_in.py"\n{text}')
    code, _, err = here("suite.toml", "--dry-run")
    assert (code, "at most 10,000" in err, (home / "calls").exists()) == (2, True, False)


def test_a_sweep_imports_no_report_code():
    code = "import sys, onefile_rl.sweep; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "onefile_rl.sweep.command" in loaded and not {"onefile_rl.report", "matplotlib", "torch"} & set(loaded)
