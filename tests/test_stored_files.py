"""What releases from 0.3.0 on stored (see store_release.py) opens, and goes on."""

import csv
import json
import shutil

import pytest
import torch
from harness import ROOT, curves, warned
from test_sweep_helpers import sweep

from onefile_rl import runs

RELEASES = sorted(path.parent for path in ROOT.glob("tests/fixtures/*/scored"))
SWEEP = ["--scripts", "stand_in.py", "--envs", "A-v0", "Broken-v0", "--seeds", 1, 2, "--log-dir", "swept"]
TUNE = ["--script", "stand_in.py", "--space", "space.toml", "--finalists", 1, "--final-seeds", 1]
pytestmark = [pytest.mark.shipped, pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)]


def stored(release, kind, script):
    if script.name not in json.loads((release / "flags.json").read_text()):
        pytest.skip("that release lacks this script")
    (path,) = release.glob(f"{kind}/*__{script.name}__*")
    return path


def test_model_config_and_result_open(script, release):
    folder, module = stored(release, "scored", script), script.module
    result, config = (json.loads((folder / f"{name}.json").read_text()) for name in ("result", "config"))
    scored = module.evaluate_model(module.parse_args(["--evaluate", str(folder / "model.pt")]))
    assert scored["returns"] == pytest.approx(result["returns"], abs=1e-4) and scored.keys() >= result.keys()
    today = module.settings(module.parse_args(["--config", str(folder / "config.json")]))
    assert today.items() >= {name: config[name] for name in config.keys() - module.LOCAL}.items()
    run = runs.read_run(folder, ["charts/episodic_return"])
    assert run.result == result and len(run.curves["charts/episodic_return"])


def test_a_paused_run_goes_on(script, release, capsys):
    shutil.unpack_archive(stored(release, "halfway", script), paused := script.log_dir / "paused")
    step = torch.load(paused / "checkpoint.pt")["steps"]
    kept = [row for row in curves(paused) if row[0] < step]
    code, error = script.main(["--resume", paused, "--env-id", "toys:Walk-v0"], capsys)
    assert (code, warned(error)) == (0, False), error
    (result,) = script.log_dir.glob("*/result.json")
    assert kept and curves(result.parent)[: len(kept)] == kept and json.loads(result.read_text())["steps"] >= 480


def test_a_sweep_and_a_study_go_on(release, tmp_path):
    home = shutil.copytree(release / "sweeps", tmp_path / "my sweeps")
    assert sweep(*SWEEP, "--summary", cwd=home).stdout.startswith("2 finished, 2 failed")

    def trials():
        with (home / "tuning" / "trials.csv").open(newline="") as file:
            return list(csv.DictReader(file))

    before, ended = trials(), sweep(*TUNE, "--trials", 4, cwd=home, tool="tune")
    assert ended.returncode == 0, ended.stderr
    assert len(trials()) == len(list(home.glob("tuning/search/*/result.json"))) == 4
    assert len(before) == 3 and all(trial in trials() for trial in before)
