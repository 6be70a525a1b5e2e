"""The bare copies, and pytest's options for copies."""

import ast
import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from harness import ALL, ROOT, Finished, logged, same_weights
from test_resume import settings as stateful

from onefile_rl import cli

pytestmark = pytest.mark.shipped


def bare(script):
    path = script.log_dir.with_name(f"my_{script.name}.py")
    assert cli.copy(script.path, path, bare=True) == 0
    return replace(script.elsewhere("bare"), path=path)


def test_it_learns_the_same_weights_and_the_full_script_scores_them(script):
    copy, full = bare(script), script.train(**stateful(script))
    trained = copy.run(copy.flags(**stateful(script) | {"total_timesteps": "4.8e2"}))
    assert trained.code == 0, trained.err
    assert same_weights(copy.folder(), full.folder)
    for tag in ("charts/episodic_return", "charts/episodic_length"):
        assert logged(copy.folder(), tag) == pytest.approx(logged(full.folder, tag), abs=1e-5)
    scored = Finished(script, copy.folder(), {}).score(capture_video=1)
    assert scored["returns"] == json.loads(trained.out)["returns"] == full.result["returns"]
    assert len(list(copy.folder().glob("videos/*.mp4"))) == 1


@pytest.mark.scripts("fqf_atari")
def test_the_same_weights_on_the_emulator_with_wide_layers(script):
    words = ["--preset", "fast", "--no-compile", "--total-timesteps", 400, "--learning-starts", 200, "--num-envs", 2]
    words += ["--eval-episodes", 1, "--eval-max-steps", 5, "--device", script.always["device"]]
    copy = bare(script)
    assert [each.run([*words, "--log-dir", each.log_dir]).code for each in (script, copy)] == [0, 0]
    assert same_weights(copy.folder(), script.folder())


@pytest.mark.shared("sac_mujoco", "mbpo_reacher", "ddqn_metaworld")
def test_it_is_short_and_what_it_lacks_is_gone(script):
    copy = bare(script)
    text = copy.path.read_text()
    assert len(text.splitlines()) <= (580 if script.name == "ppo_lunarlander" else 900)
    assert not re.findall(r"checkpoint|resume|film|filelock|wandb|hashlib", text)
    for flag in ("--resume", "--capture-video", "--max-minutes"):
        assert copy.run([flag, 1]).code == 2
    header = "".join(re.findall(r"(?m)^# dependencies.*\n.*", text)).replace("#", "").partition("= ")[2]
    assert "torch>=2.13" in ast.literal_eval(header)


def test_the_copies_pass_ruff_and_mypy(tmp_path):
    for name in ALL:
        subprocess.run([sys.executable, "-m", "onefile_rl", "copy", name, tmp_path, "--bare"], cwd=ROOT, check=True)
    for tool in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]):
        config = "--config-file" if tool == ["mypy"] else "--config"
        command = [sys.executable, "-m", *tool, config, "pyproject.toml", *tmp_path.glob("*.py")]
        checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout


def test_they_run_pasted_into_a_jupyter_kernel(tmp_path, monkeypatch):
    from harness import Script
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"))
    manager, client = start_new_kernel(cwd=tmp_path)
    try:
        for name in ALL:
            copy = bare(Script(name, ROOT / "algos" / f"{name}.py", tmp_path / "runs"))
            call = f"assert train(Args(**{copy.settings(total_timesteps=200)}))['steps'] >= 200"
            for cell in ("%reset -f", copy.path.read_text(), call):
                reply = client.execute_interactive(cell, timeout=300, output_hook=lambda _: None)["content"]
                assert reply["status"] == "ok", reply
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert len(list(tmp_path.glob("bare/*/model.pt"))) == len(ALL)


def pytest_on(copy, *words):
    command = [sys.executable, "-m", "pytest", "-q", f"--script={copy.path}", f"--like={copy.name}", *words]
    return subprocess.run([*command, "--basetemp", copy.log_dir], cwd=ROOT, capture_output=True, text=True)


@pytest.mark.scripts(*(pytest.param(name, marks=[] if name == "ppo_lunarlander" else pytest.mark.slow) for name in ALL))
def test_it_passes_the_known_answers(script):
    tested = pytest_on(bare(script))
    assert tested.returncode == 0 and int(re.search(r"(\d+) passed", tested.stdout)[1]) > 15, tested.stdout


@pytest.mark.scripts("ppo_lunarlander")
def test_a_copy_can_be_given_flags(script):
    flag = "    # Learning\n", "    blind: bool = True\n"
    blind = (
        "        rows = to_tensor(observations, self).float()",
        "        rows = to_tensor(observations, self) * (1.0 - self.args.blind)",
    )
    copy = script.edited(flag, blind)
    codes = [pytest_on(copy, "-k", "reward_belongs", *more).returncode for more in ([], ["--copy-flags=--no-blind"])]
    assert codes == [1, 0]
