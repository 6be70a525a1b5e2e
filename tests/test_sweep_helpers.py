"""What the tests of sweeps and of tuning share."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from harness import ROOT, Script

from onefile_rl.sweep import main

ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
NASTY = '=it\'s "$HOME" 100%_ `x`; é'
needs_slurm = pytest.mark.skipif(
    "ONEFILE_RL_TEST_SLURM_CONF" not in os.environ, reason="no test Slurm is running: .ci/run starts one"
)
ON_SLURM = ENVIRONMENT | {"SLURM_CONF": os.environ.get("ONEFILE_RL_TEST_SLURM_CONF", "")}


def command(*words, tool="sweep"):
    return [sys.executable, str(ROOT / "benchmark" / f"{tool}.py"), *map(str, words)]


def sweep(*words, cwd, environment=ENVIRONMENT, tool="sweep"):
    words = command(*words, tool=tool)
    return subprocess.run(words, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)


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


@pytest.fixture
def here(home, monkeypatch, capsys):
    """Runs a sweep in this process, and gives its exit code, stdout and stderr."""
    monkeypatch.chdir(home)
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


def results(folder):
    return [json.loads(path.read_text())["flags"] for path in sorted(folder.glob("runs/*/result.json"))]


def real_block(name, tmp_path, **changes):
    """A shipped script, and a suite's block that runs it on a toy."""
    script = Script(name, ROOT / "algos" / f"{name}.py", tmp_path / "unbroken")
    settings = script.settings(**changes)
    flags = {key: value for key, value in settings.items() if key not in ("seed", "log_dir", "gamma", "env_kwargs")}
    lines = [f"{key} = {json.dumps(value)}" for key, value in flags.items()]
    lines.append(f"env_kwargs = '{json.dumps(settings['env_kwargs'])}'")
    return script, "\n".join(["[[runs]]", f'scripts = ["{name}"]', "[runs.flags]", *lines, ""])


def fake_slurm(home):
    """The environment of task 0, with commands that note how they were called. `squeue` prints the file `queue`."""
    commands = {"scontrol": 'echo "$@" >> requeued', "sbatch": 'printf "%s\\n" "$@" > submitted', "squeue": "cat queue"}
    for name, text in commands.items():
        (home / name).write_text(f"#!/bin/sh\n{text}\n")
        (home / name).chmod(0o755)
    return os.environ | {"PATH": f"{home}:{os.environ['PATH']}", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}


def batch_command(home):
    """What runs the task that the fake sbatch was last given."""
    return ["sh", (home / "submitted").read_text().splitlines()[-1]]
