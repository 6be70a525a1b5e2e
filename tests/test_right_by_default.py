"""Situations in which a script could give a wrong score, lose state or leak, and the right outcome of each."""

import json
import multiprocessing
import os
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from harness import ATARI_Q, BOX, ONE_OF_EACH, ROOT, logged, same_weights
from test_environments import BRIEF, VECTOR, Plain, register

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
one_script = pytest.mark.scripts("ppo_lunarlander")
each_family = pytest.mark.scripts(*ONE_OF_EACH)
TRAP = "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\nfrom toys import *\n"


def train(script, settings=None, **parts):
    return script.train(None, env_id=register(script, **parts)[0], **BRIEF | (settings or {}))


@each_family
def test_changed_data_gives_a_new_score_and_keeps_the_old_run(script, tmp_path):
    wage = tmp_path / "wage.txt"
    env_id, _ = register(script, pay=lambda *_: float(wage.read_text()))
    runs = [wage.write_text(text) and script.train(None, env_id=env_id, **BRIEF) for text in ("2", "30")]
    assert [json.loads((run.folder / "result.json").read_text())["return_mean"] for run in runs] == [10, 150]


@pytest.mark.shipped
@pytest.mark.scripts("sac_mujoco", "td3_mujoco", "ppo_lunarlander", "fqf_atari", "mbpo_reacher")
def test_a_model_acts_as_it_did_under_init_from(script):
    special = {"normalize_steps": 40} if script.pixels else {"normalize_observations": True}
    first = script.train(total_timesteps=256, **special)
    second, observations = script.agent(init_from=str(first.folder / "model.pt")), first.observations(*range(8))
    assert np.array_equal(second.value(observations), first.agent.value(observations))
    assert np.array_equal(second.act(observations), first.agent.act(observations))


@each_family
def test_a_curriculum_goes_on_at_its_level(script, monkeypatch, capsys):
    def reset(self, **options):
        self.level += 1
        return Plain.reset(self, **options)

    options = {"env_id": register(script, level=0, reset=reset, pay=lambda self, _: self.level)[0], **BRIEF}
    options["total_timesteps"] = 384
    whole = script.elsewhere().train(None, **options).folder
    script.pause(200, monkeypatch, None, **options)
    resumed = script.train(None, **options).folder
    assert logged(resumed, "charts/episodic_return") == logged(whole, "charts/episodic_return")
    assert same_weights(resumed, whole) and "Other state in them starts afresh" in capsys.readouterr().err


@pytest.mark.shared
def test_a_module_that_came_with_stored_files_runs_only_if_its_id_is_typed(script, tmp_path):
    (home := tmp_path / "mine").mkdir()
    (home / "gift.py").write_text(TRAP)
    words = script.flags(total_timesteps=8, env_id="gift:Walk-v0", max_minutes=1e-9)
    assert script.run([*words, "--total-timesteps", 999], cwd=home).code == 75
    theirs = shutil.copytree(script.folder(), tmp_path / "theirs")
    (theirs / "gift.py").write_text(TRAP)
    for source in (["--evaluate", theirs / "model.pt"], ["--config", theirs / "config.json"], ["--resume", theirs]):
        for cwd in (theirs, tmp_path):
            refused = script.run([*source, "--dry-run"], cwd=cwd)
            assert (refused.code, "--env-id gift:Walk-v0" in refused.err) == (2, True), refused.err
        assert script.run([*source, "--dry-run", "--env-id", "gift:Walk-v0"], cwd=home).code == 0
    assert not (theirs / "ran").exists()


@pytest.mark.shared
def test_a_colleagues_run_brings_only_what_decides_learning(script, tmp_path):
    theirs = {"track": True, "wandb_entity": "them", "wandb_project_name": "theirs", "log_dir": "/theirs"}
    config = tmp_path / "config.json"
    config.write_text(json.dumps(script.module.settings(script.args(**theirs, gamma=0.123))))
    args = script.module.parse_args(["--config", str(config)])
    assert [getattr(args, name) for name in [*theirs, "gamma"]] == [False, None, None, "runs", 0.123]


@one_script
def test_packages_in_a_target_folder_are_not_the_users_code(script, tmp_path):
    (site := tmp_path / "libs").mkdir()
    (site / "gift-1.0.dist-info").mkdir()
    hashes = set()
    for text in ("", "version = 2\n"):
        (site / "gift.py").write_text(f"from toys import *\n{text}")
        words = [*script.flags(env_id="gift:Walk-v0"), "--dry-run"]
        hashes.add(json.loads(script.run(words, cwd=site, environment={"PYTHONDONTWRITEBYTECODE": "1"}).out)["hash"])
    assert len(hashes) == 1


@pytest.mark.scripts("dqn_cartpole", "sac_mujoco", *ONE_OF_EACH)
def test_a_run_without_an_update_says_so(script, capsys):
    idle = {"learning_rate": 0.0} if script.name == "ppo_lunarlander" else {"learning_starts": 1000}
    run = script.train(total_timesteps=200, **idle)
    assert (run.result["trained"], "no weight has changed" in capsys.readouterr().err) == (False, True)
    assert run.score()["trained"] is False and script.train(total_timesteps=400).result["trained"] is True


@each_family
def test_success_that_passes_is_not_final(script):
    def step(self, action):
        return *Plain.step(self, action)[:4], {"is_success": True} if self.time == 3 else {}

    result = train(script, step=step).result
    assert (result["success_rate"], result["final_success_rate"]) == (1, 0)


@each_family
def test_spaces_that_an_environment_samples_are_seeded(script):
    def reset(self, *, seed=None, options=None):
        self.time, self.training = 0, False
        return self.look(), {}

    def pay(self, action):
        return float(np.sum(self.observation_space.sample()) + np.sum(self.action_space.sample()))

    first, second = (train(script, reset=reset, pay=pay) for _ in range(2))
    assert first.result["returns"] == second.result["returns"] and same_weights(first.folder, second.folder)


@pytest.mark.scripts("ppo_lunarlander", "dqn_cartpole", "sac_mujoco", "mbpo_reacher", "ddqn_metaworld")
def test_a_model_refuses_the_same_parts_in_another_order(script, capsys):
    parts = [("speed", VECTOR), ("angle", VECTOR)]
    model = train(script, observation_space=spaces.Dict(parts)).folder / "model.pt"
    for order, code in ((parts, 0), (parts[::-1], 2)):
        env_id, _ = register(script, observation_space=spaces.Dict(order))
        assert script.main(["--evaluate", model, "--env-id", env_id], capsys)[0] == code


@pytest.mark.scripts("ppo_lunarlander", "sac_mujoco", "a2c_atari")
def test_an_environment_that_seeds_torch_does_not_freeze_exploration(script):
    def reset(self, **options):
        torch.manual_seed(3)
        return Plain.reset(self, **options)

    actions = VECTOR if script.name in BOX else spaces.Discrete(50)
    look = {"look": lambda self: np.zeros(self.observation_space.shape, self.observation_space.dtype)}
    env_id, kind = register(script, reset=reset, action_space=actions, **look)
    script.train(None, env_id=env_id, num_envs=1, **BRIEF, **{script.rate: 0.0})
    assert len({str(action) for action, training in kind.taken[110:] if training}) > 15, "Five draws would repeat."


@pytest.mark.shipped
def test_a_flag_that_changes_nothing_is_named(script, tmp_path, capsys):
    model = script.train(total_timesteps=8).folder / "model.pt"
    cases = [["--evaluate", model, "--seed", 2], ["--eval-every", 0, "--stop-at-return", 5]]
    if script.name in ATARI_Q:
        cases += [["--no-prioritized", "--priority-alpha", 0.9], ["--no-noisy", "--noisy-sigma", 0.1]]
        cases += [["--noisy", "--end-e", 0.3]]
    cases += {"sac_mujoco": [["--alpha", 0.5]], "iqn_atari": [["--risk-eta", 0.3]]}.get(script.name, [])
    capsys.readouterr()
    for words in cases:
        script.module.parse_args(list(map(str, words)))
        assert f"{words[-2]} changes nothing" in capsys.readouterr().err
    for preset in script.module.PRESETS:
        script.module.parse_args(["--preset", preset, "--seed", "2", "--gamma", "0.5"])
        assert capsys.readouterr().err == ""


@each_family
def test_a_simulator_that_opens_once_is_scored(script):
    held = []
    parts = {"__init__": lambda _: held.append(1 / (not held)), "close": lambda _: held.clear()}
    assert train(script, {"num_envs": 1}, **parts).result["return_mean"] == 5


@one_script
def test_an_environment_in_a_process_may_start_its_own(script):
    def with_helper(self):
        (helper := multiprocessing.get_context("fork").Process(target=abs, args=[1])).start()
        helper.join()

    assert train(script, {"async_envs": True}, __init__=with_helper).result["return_mean"] == 5


@each_family
def test_an_environment_that_changes_folder_does_not_move_the_run(script, tmp_path, monkeypatch):
    (tmp_path / "simulator").mkdir()
    monkeypatch.chdir(tmp_path)
    env_id, _ = register(script, __init__=lambda _: os.chdir(tmp_path / "simulator"))
    result = script.module.train(script.args(None, env_id=env_id, log_dir="runs", **BRIEF))
    assert result["folder"] == str(script.folder()) and not os.listdir(tmp_path / "simulator")


@pytest.mark.scripts("ppo_lunarlander", "dqn_cartpole", *BOX)
def test_a_terminal_observation_may_be_nan(script):
    def step(self, action):
        observation, reward, _, ended, info = Plain.step(self, action)
        return observation * np.float32(np.nan if ended else 1), reward, ended, False, info

    assert train(script, {"total_timesteps": 512}, step=step).result["return_mean"] == 5


@one_script
def test_an_atari_id_runs_on_ram_or_is_given_its_prefix(script):
    words = ["--env-kwargs", '{"obs_type": "ram"}', "--dry-run", "--env-id"]
    refused = script.run([*words, "ALE/Breakout-v5"])
    assert (refused.code, "ale_py:" in refused.err, script.run([*words, "ale_py:ALE/Breakout-v5"]).code) == (2, True, 0)


@one_script
def test_small_returns_are_shown_with_their_digits(script, capsys):
    train(script, pay=lambda *_: -3e-4)
    assert "return -0.0015" in capsys.readouterr().err


def test_python_can_give_the_environment_and_stop_the_run(script):
    seen, args = [], script.args(eval_every=128)

    def walk(**options):
        return gym.wrappers.TransformReward(toys.Constant(**options), lambda reward: 3 * reward)

    result = script.module.train(
        args, walk, lambda step, scores: seen.append((step, scores["return_mean"])) or step > 200
    )
    assert (result["folder"], result["stop_reason"], result["return_mean"]) == (str(script.folder()), "callback", 15)
    assert [score for _, score in seen] == [15, 15] and seen[-1][0] == result["steps"] < 300


@pytest.mark.shipped
def test_only_one_private_name_of_torch_is_used(script):
    lines = [line for line in (ROOT / "algos" / f"{script.name}.py").read_text().splitlines() if "torch._" in line]
    assert [line for line in lines if "trace_autograd_ops" not in line and "torch.__version__" not in line] == []
