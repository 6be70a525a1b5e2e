"""What makes a run the same run, and going on from one with --resume."""

import json
import shutil

import pytest
import torch
from harness import PPO, XQC, contents, curves, logged, same_weights, warned
from test_resume import settings as stateful

MODULE = """
import gymnasium as gym
gym.register("Mine-v0", "{entry}:Mine", disable_env_checker=True)
"""
ENVIRONMENT = """
import gymnasium as gym
import numpy as np
{imports}

class Mine(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {{}}

    def step(self, action):
        return np.zeros(1, np.float32), PAY, True, False, {{}}
"""
LAYOUTS = {
    "beside": {
        "mine.py": MODULE.format(entry="mine") + ENVIRONMENT.format(imports="from prices import PAY"),
        "prices.py": "PAY = 1.0",
    },
    "by name": {
        "mine.py": MODULE.format(entry="mine")
        + ENVIRONMENT.format(imports="import importlib\nPAY = importlib.import_module('prices').PAY"),
        "prices.py": "PAY = 1.0",
    },
    "package": {
        "mine/__init__.py": MODULE.format(entry="mine.envs.world"),
        "mine/envs/world.py": ENVIRONMENT.format(imports="from ..prices import PAY"),
        "mine/prices.py": "PAY = 1.0",
    },
}
one_script = pytest.mark.scripts("ppo_lunarlander")


def unscheduled(script, **changes):
    """Settings in which nothing depends on the total."""
    constant = {"anneal_lr": False} if script.name in PPO else {"anneal_fraction": 0.0}
    constant = {"final_lr_share": 1.0, "weight_norm": False} if script.name in XQC else constant
    return stateful(script) | constant | ({"priority_beta": 1.0} if "noisy" in stateful(script) else {}) | changes


def only_new(script, *known):
    (folder,) = set(script.log_dir.iterdir()) - set(known)
    return folder


@pytest.mark.shared("mbpo_reacher", "ppo_atari")
def test_a_finished_run_trains_longer(script, capsys):
    first = script.train(**unscheduled(script, total_timesteps=240)).folder
    first = first.rename(first.with_name("my first é"))
    before = contents(first)
    assert script.main(["--resume", first], capsys)[0] == 2 and list(script.log_dir.iterdir()) == [first]
    code, error = script.main(["--resume", first, "--total-timesteps", 480], capsys)
    assert (code, warned(error), contents(first)) == (0, False, before), error
    longer, whole = only_new(script, first), script.elsewhere().train(**unscheduled(script)).folder
    assert same_weights(longer, whole) and same_weights(longer, whole, "best.pt") and curves(longer) == curves(whole)
    assert json.loads((longer / "origin.json").read_text())["parent"] == str(first)
    assert longer.name != whole.name, "A fresh command must not find a run that began elsewhere."


@one_script
def test_a_renamed_paused_run_goes_on_in_place(script, monkeypatch, capsys):
    paused = script.pause(200, monkeypatch, **stateful(script), max_minutes=99.0)
    paused = paused.rename(paused.with_name("renamed"))
    assert script.main(["--resume", paused], capsys)[0] == 0 and script.folder() == paused
    assert same_weights(paused, script.elsewhere().train(**stateful(script)).folder)


@one_script
def test_a_continued_run_goes_on_without_its_parent(script, capsys):
    first = script.train(**unscheduled(script, total_timesteps=240)).folder
    words = ["--resume", first, "--total-timesteps", 480, "--max-minutes", 1e-9]
    assert [script.main(words, capsys)[0] for _ in range(2)] == [75, 75]
    child = only_new(script, first)
    assert torch.load(child / "checkpoint.pt")["steps"] == 240 + 2 * 24
    shutil.rmtree(first)
    script.path = child / "script.py"
    assert script.run(["--resume", child]).code == 0
    assert same_weights(script.folder(), script.elsewhere().train(**unscheduled(script)).folder)


def test_other_rates_take_effect(script, monkeypatch, capsys):
    paused = script.pause(250, monkeypatch, **unscheduled(script))
    rates = [name for name in vars(script.args()) if name.endswith("_lr") and name not in ("anneal_lr", script.rate)]
    words = [word for name in [script.rate, *rates] for word in (f"--{name.replace('_', '-')}", 0)]
    assert script.main(["--resume", paused, *words], capsys)[0] == 0
    before, after = (script.module.load_agent(each / "model.pt") for each in (paused, only_new(script, paused)))
    assert all(map(torch.equal, before.parameters(), after.parameters(), strict=True)), (
        "A saved rate overruled the new flag."
    )


@pytest.mark.shipped
@one_script
def test_an_edited_script_starts_afresh_or_goes_on_with_its_schedule(script, monkeypatch, capsys):
    decay = "optimizer.rate.fill_(args.learning_rate * (1 -", "optimizer.rate.mul_(0.5 * (1 -"
    mine, options = script.edited(decay), unscheduled(script, total_timesteps=96, log_every=24)
    paused = mine.pause(48, monkeypatch, **options)
    newer = mine.edited(("    envs = Envs(", "    unused = 1\n    envs = Envs("))
    assert newer.main(newer.flags(**options), capsys)[0] == 0
    fresh = only_new(script, paused)
    assert newer.main(["--resume", paused], capsys)[0] == 0
    rates = logged(only_new(script, paused, fresh), "charts/learning_rate")
    assert rates == pytest.approx([5e-3, 2.5e-3, 1.25e-3, 6.25e-4])


@pytest.mark.shared
def test_state_that_does_not_fit_is_refused_by_name(script, monkeypatch, capsys):
    paused = script.pause(250, monkeypatch, **stateful(script))
    cases = [["--num-envs", 2], ["--seed", 2], ["--env-id", "toys:Bits-v0"]]
    cases += [["--hidden-size" + "s" * (not script.pixels), 7]]
    if hasattr(script.args(), "buffer_size"):
        cases += [["--buffer-size", 3000]]
    before = contents(script.log_dir)
    for words in cases:
        code, error = script.main(["--resume", paused, *words], capsys)
        assert (code, words[0] in error) == (2, True), error
        assert script.folder() == paused and contents(script.log_dir) == before


@pytest.mark.shipped
@one_script
def test_added_state_is_refused_by_name_and_large_state_is_kept(script, monkeypatch, capsys):
    paused = script.pause(200, monkeypatch, **stateful(script))
    large = script.edited(('"envs": envs}', '"envs": envs, "table": np.ones(101_000_000, bool)}'))
    code, error = large.main(["--resume", paused], capsys)
    assert (code, "table" in error) == (2, True)
    kept, dropped = large.train(total_timesteps=8).folder, large.train(total_timesteps=8, keep_checkpoint=False).folder
    assert [path for folder in (kept, dropped) for path in folder.glob("[cf]*.pt")] == [kept / "final.pt"]
    assert large.main(["--resume", kept, "--total-timesteps", 256], capsys)[0] == 0
    code, error = large.main(["--resume", dropped, "--total-timesteps", 256], capsys)
    assert (code, "--init-from" in error) == (2, True), error


@one_script
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_users_modules_are_part_of_the_run(script, layout, tmp_path):
    home = tmp_path / "my project"
    for name, text in (LAYOUTS[layout] | {"notes.py": "unrelated = 1"}).items():
        (home / name).parent.mkdir(exist_ok=True, parents=True)
        (home / name).write_text(text)
    (prices,), words = home.rglob("prices.py"), script.flags(None, env_id="mine:Mine-v0", total_timesteps=256)

    def run(*more):
        return script.run([*words, *more], cwd=home, environment={"PYTHONDONTWRITEBYTECODE": "1"})

    assert run("--max-minutes", 1e-9).code == 75
    paused = script.folder()
    assert [path.name for path in paused.rglob("*.py")] == ["script.py"], "A user's module may hold a secret."
    (home / "notes.py").write_text("unrelated = 2")
    prices.write_bytes(b"\xef\xbb\xbf# the same\r\nPAY = 1.0\r\n")
    assert json.loads(run("--dry-run").out)["folder"] == str(paused)
    prices.write_text("PAY = 22.0")
    edited = json.loads(run().out)
    assert edited["return_mean"] == 22 and edited["folder"] != str(paused)


@pytest.mark.scripts("ppo_lunarlander", "fqf_atari")
def test_the_content_of_init_from_is_part_of_the_run(script, monkeypatch, tmp_path, capsys):
    runs = [script.elsewhere("sources").train(**stateful(script, total_timesteps=8, seed=seed)) for seed in (5, 6)]
    sources = [run.folder / "model.pt" for run in runs]
    options = stateful(script, init_from=str(shutil.copy(sources[0], tmp_path / "start.pt")))
    whole = script.elsewhere().train(**options).folder
    paused = script.pause(200, monkeypatch, **options)
    (tmp_path / "start.pt").unlink()
    assert script.main(["--resume", paused], capsys)[0] == 0 and same_weights(paused, whole)
    shutil.copy(sources[1], tmp_path / "start.pt")
    assert not same_weights(script.train(**options).folder, whole)


@pytest.mark.scripts("ddqn_atari", "mbpo_reacher", "ddqn_metaworld", "sac_mujoco", "dqn_cartpole", "pqn_atari")
def test_init_from_acts_with_its_weights_from_the_first_step(script):
    model = script.train("Bits", gamma=0.5).folder / "model.pt"
    greedy = {"end_e": 0.0} if hasattr(script.args(), "end_e") else {}
    greedy |= {"learning_starts": 1000} if hasattr(script.args(), "learning_starts") else {}
    run = script.train("Bits", init_from=str(model), total_timesteps=200, **greedy)
    assert sum(logged(run.folder, "charts/episodic_return")) > 180, "Random play scores 100."


def resumed(script, capsys, folder, *words):
    return script.main(["--resume", folder, *words], capsys)


@one_script
def test_resuming_and_the_first_command_take_turns(script, monkeypatch, capsys):
    options = stateful(script, normalize_observations=True, normalize_rewards=True)
    paused = script.pause(200, monkeypatch, **options)
    assert resumed(script, capsys, paused, "--max-minutes", 1e-9)[0] == 75
    assert same_weights(script.train(**options).folder, script.elsewhere().train(**options).folder)


@one_script
def test_a_schedule_ends_with_its_flag(script, monkeypatch, capsys):
    paused = script.pause(200, monkeypatch, **stateful(script, anneal_lr=True, learning_rate=0.01))
    assert resumed(script, capsys, paused, "--no-anneal-lr")[0] == 0
    assert logged(only_new(script, paused), "charts/learning_rate")[-1] == pytest.approx(0.01)


@one_script
def test_resuming_that_would_not_do_what_was_asked_is_refused(script, monkeypatch, capsys):
    done = script.train(**stateful(script)).folder
    unsaved = script.pause(200, monkeypatch, **stateful(script, init_from=str(done / "model.pt")))
    (unsaved / "checkpoint.pt").unlink()
    before = contents(script.log_dir)
    for words, cause in [
        ([done, "--ent-coef", 0.5], "raise --total-timesteps"),
        ([done, "--init-from", done / "model.pt", "--total-timesteps", 9999], "cannot change --init-from"),
        ([unsaved], "no checkpoint"),
    ]:
        code, error = resumed(script, capsys, *words)
        assert (code, cause in error, contents(script.log_dir)) == (2, True, before), error


@pytest.mark.scripts("fqf_atari", "ddqn_metaworld")
def test_a_replay_keeps_the_settings_that_filled_it(script, monkeypatch, capsys):
    paused = script.pause(250, monkeypatch, **stateful(script))
    code, error = resumed(script, capsys, paused, *(["--n-step", 7] if script.pixels else ["--reward-scale", 7]))
    assert (code, "cannot change" in error) == (2, True), error
