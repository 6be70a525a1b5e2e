"""`onefile-rl check`: what it refuses, and what it advises."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from gymnasium import spaces
from test_environments import Plain, register

from onefile_rl import env_checks, memory
from onefile_rl.user_input import BadInput

pytestmark = [pytest.mark.shipped, pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")]
one_script = pytest.mark.scripts("ppo_lunarlander")


def advice(script, settings=None, **parts):
    args = script.args(None, env_id=register(script, **parts)[0], **settings or {})
    return " ".join(env_checks.advice_on_environment(script.module, args))


def command(*words, environment=None, cwd=None):
    words = [sys.executable, "-P", "-m", "onefile_rl", "check", *map(str, words)]
    return subprocess.run(words, env=os.environ | (environment or {}), cwd=cwd, capture_output=True, text=True)


def test_a_sound_environment_gets_no_advice(script):
    assert advice(script) == ""


@pytest.mark.scripts("ppo_lunarlander", "fqf_atari", "mbpo_reacher", "ddqn_metaworld")
def test_the_usual_task_gets_no_refusal(script):
    assert "repeat" not in " ".join(env_checks.advice_on_environment(script.module, script.module.PRESETS["fast"]))


@pytest.mark.scripts("ppo_lunarlander", "fqf_atari", "ddqn_metaworld")
def test_what_cannot_work_is_named(script):
    step, reset = Plain.step, Plain.reset
    for parts, cause in [
        ({"reset": lambda self: reset(self, seed=0)[0]}, "reset(seed"),
        ({"reset": lambda self, **options: reset(self, **options)[0]}, "(observation, info)"),
        ({"step": lambda self, action: (*step(self, action)[:3], {})}, "terminated, truncated"),
        ({"pay": lambda *_: np.ones(2)}, "one number"),
        ({"pay": lambda *_: np.nan}, "NaN"),
        ({"look": lambda self: self.observation_space.sample()[:1]}, "observation_space"),
        ({"look": lambda self: self.observation_space.sample()[None]}, "observation_space"),
    ]:
        with pytest.raises(BadInput) as refusal:
            advice(script, **parts)
        assert cause in str(refusal.value)


@one_script
def test_a_count_that_passes_its_discrete_space_is_named(script):
    with pytest.raises(BadInput, match=r"Discrete\(5\): 5"):
        advice(script, observation_space=spaces.Discrete(5), look=lambda self: self.time)


@one_script
def test_a_changed_default_dtype_is_named(script):
    try:
        with pytest.raises(BadInput, match="float64"):
            advice(script, __init__=lambda _: torch.set_default_dtype(torch.float64))
    finally:
        torch.set_default_dtype(torch.float32)


@one_script
def test_a_simulator_that_opens_once_is_told_the_flags(script):
    held = []
    parts = {"__init__": lambda _: held.append(1 / (not held)), "close": lambda _: held.clear()}
    with pytest.raises(BadInput, match="--eval-every 0"):
        advice(script, {"num_envs": 1, "eval_every": 100}, **parts)
    assert advice(script, {"num_envs": 1}, **parts) == ""


def counted(self, action):
    self.steps = getattr(self, "steps", 0) + 1
    return 1 + self.steps / 1e4


@one_script
@pytest.mark.parametrize(
    ("parts", "words", "cure"),
    [
        ({"pay": lambda *_: 1 + random.random()}, "does not repeat", None),
        ({"pay": counted}, "keeps state across resets", None),
        ({"look": lambda self: 3 * self.observation_space.sample()}, "leave the observation_space", None),
        ({"pay": lambda *_: 0.0}, "No reward came", None),
        ({"pay": lambda *_: 1e-3}, "rewards are badly scaled", "normalize_rewards"),
        ({"pay": lambda *_: -1e3}, "rewards are badly scaled", "normalize_rewards"),
        ({"observation_space": spaces.Box(500, 900, (2,))}, "observations are badly", "normalize_observations"),
        ({"observation_space": spaces.Box(0, 1e-4, (2,))}, "observations are badly", "normalize_observations"),
    ],
)
def test_advice(script, parts, words, cure):
    assert words in advice(script, **parts)
    assert not cure or advice(script, {cure: True}, **parts) == ""


def test_the_command_finds_the_users_files_and_gives_the_dry_run(tmp_path):
    home = tmp_path / "my project"
    home.mkdir()
    (home / "mine.py").write_text(
        "import gymnasium as gym\nprint('hello')\ngym.register('Mine-v0', gym.spec('CartPole-v1').entry_point)"
    )
    checked = command("dqn_cartpole", "--env-id", "mine:Mine-v0", "--total-timesteps", 10_000, cwd=home)
    assert (checked.returncode, "Nothing will be learned" in checked.stderr) == (0, True), checked.stderr
    assert json.loads(checked.stdout)["folder"].startswith(str(home / "runs")) and not (home / "runs").exists()
    refused = command("dqn_cartpole", "--gamma", 2, cwd=home)
    assert (refused.returncode, "--gamma" in refused.stderr, "Traceback" in refused.stderr) == (2, True, False)


def test_missing_gl_is_named():
    refused = command("mbpo_reacher", "--capture-video", 1, environment={"MUJOCO_GL": "glfw", "DISPLAY": ""})
    assert (refused.returncode, "libegl1" in refused.stderr) == (2, True), refused.stderr


def test_a_replay_that_would_pass_the_jobs_memory_is_refused():
    refused = command("dqn_cartpole", "--buffer-size", "5e7", environment={"SLURM_MEM_PER_NODE": "2000"})
    assert (refused.returncode, "may use 2.1" in refused.stderr) == (2, True), refused.stderr


def test_memory_limits(tmp_path, monkeypatch):
    for listing, files in (
        ("0::/job/step\n", {"job/memory.max": 3000, "job/step/memory.max": "max", "other/memory.max": 1}),
        ("0::/\n", {"memory.max": 3000}),
        ("5:cpu:/other\n4:memory:/docker/1\n", {"memory/memory.limit_in_bytes": 3000, "memory/other/memory.max": 1}),
    ):
        root = tmp_path / str(len(listing))
        for name, text in {"proc/self/cgroup": listing, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
        assert memory.memory_limit(root) == 3000
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    assert memory.memory_limit(tmp_path) == 40 * 2**20
