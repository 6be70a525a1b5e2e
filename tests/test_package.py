"""The wheel, installed outside the checkout, and the tools that keep the tests honest."""

import json
import os
import subprocess
import sys

import plant_faults
from harness import ALL, ROOT


def test_installed_command(tmp_path):
    site = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--target"]
    subprocess.run([*pip, site, ROOT], check=True, capture_output=True)
    assert not (site / "onefile_rl" / "benchmark" / "results").exists()

    def run(*words):
        command = [sys.executable, site / "bin" / "onefile-rl", *words]
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert run("copy", "fqf_atari").returncode == 0 and run("copy", "fqf_atari").returncode == 2
    assert (tmp_path / "fqf_atari.py").read_bytes() == (ROOT / "algos" / "fqf_atari.py").read_bytes()
    assert (run("fqf").returncode, "fqf_atari" in run("--help").stdout) == (2, True)
    short = ["--total-timesteps", "64", "--num-steps", "4", "--eval-episodes", "1", "--no-compile"]
    assert json.loads(run("ppo_lunarlander", *short).stdout)["steps"] == 64
    assert (
        run("sweep", "--scripts", "ppo_lunarlander", "--seeds", "2", "--no-check", "--", *short).stdout
        == "1 finished\n"
    )
    assert len(run("sweep", "smoke", "--dry-run", "--no-check").stdout.splitlines()) == len(ALL)
    assert "| LunarLander-v3 | ppo_lunarlander | 2 |" in run("report", "runs").stdout


def test_every_planted_fault_still_has_its_place():
    faults = plant_faults.read_faults()
    assert len(faults) >= 25
    for fault in faults:
        compile(plant_faults.planted(fault), fault.kind, "exec")
