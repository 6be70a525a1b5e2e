"""What users stored with format 1, and the flags that their programs use, keep working."""

import functools
import inspect
import json
import shutil
from dataclasses import replace

import pytest
import run_folders
import torch
from harness import RELEASED, ROOT, Script, curves, logged, same_weights
from test_resume import settings as stateful

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = (FIXTURES, FIXTURES / "0.2.0")  # a script's run is with the release that first had it
pytestmark = pytest.mark.shipped


def stored(script):
    (folder,) = (run for release in RELEASES for run in release.glob(f"format1/*__{script.name}__*"))
    return folder


def promised(script, file):
    """What that file of each release holds for the script."""
    return [json.loads((release / file).read_text()).get(script.name, {}) for release in RELEASES]


def test_model_config_and_result_open(script):
    folder = stored(script)
    scored = script.module.evaluate_model(script.module.parse_args(["--evaluate", str(folder / "model.pt")]))
    result = json.loads((folder / "result.json").read_text())
    assert scored["returns"] == pytest.approx(result["returns"]) and scored.keys() >= result.keys()
    config = json.loads((folder / "config.json").read_text())
    assert (
        script.module.settings(script.module.parse_args(["--config", str(folder / "config.json")])).items()
        >= config.items()
    )
    run = run_folders.read_run(folder, ["charts/episodic_return"])
    assert run.result == result and len(run.curves["charts/episodic_return"])


def test_checkpoint_opens_and_goes_on(tmp_path):
    """A checkpoint goes on with today's script and with the one stored beside it, to the same end."""
    (paused,) = (FIXTURES / "format1" / "paused").iterdir()
    folder = shutil.copytree(paused, tmp_path / paused.name)
    today = Script("ppo_lunarlander", ROOT / "algos" / "ppo_lunarlander.py", tmp_path)
    assert today.module.load_agent(folder / "checkpoint.pt").act(torch.zeros(1, 8).numpy()).shape == (1,)
    upgraded = today.run(["--resume", folder])
    assert (upgraded.code, "warning" in upgraded.err) == (0, False), upgraded.err
    (child,) = set(tmp_path.iterdir()) - {folder}
    resumed = Script(today.name, folder / "script.py", tmp_path).run(["--config", folder / "config.json"])
    assert (resumed.code, "warning" in resumed.err) == (0, False), resumed.err
    assert json.loads(resumed.out)["steps"] == 256 and not same_weights(folder, paused)
    assert same_weights(folder, child) and set(curves(folder)) < set(curves(child))


@pytest.mark.scripts(*RELEASED)
def test_training_computes_what_the_release_did(script, monkeypatch, capsys):
    """PPO's --normalize-observations is left out: the release had it wrong."""
    options = stateful(script) | ({"normalize_observations": False} if script.name == "ppo_lunarlander" else {})
    released = script.released()
    then = released.elsewhere().train(**options)
    assert same_weights(then.folder, script.elsewhere("today").train(**options).folder)

    paused = released.pause(250, monkeypatch, **options)
    code, error = script.main(["--resume", paused], capsys)
    assert (code, "warning" in error) == (0, False), error
    (result,) = script.log_dir.glob("*/result.json")
    assert same_weights(then.folder, result.parent), "The release's checkpoint was not restored whole."


@pytest.mark.scripts("ppo_lunarlander", "ddqn_atari")
def test_a_released_checkpoint_takes_another_rate(script, monkeypatch, capsys):
    options = stateful(script) | ({"anneal_lr": False} if script.name == "ppo_lunarlander" else {})
    paused = script.released().pause(250, monkeypatch, **options)
    assert script.main(["--resume", paused, "--learning-rate", 1e-6], capsys)[0] == 0
    (result,) = script.log_dir.glob("*/result.json")
    assert 0 < logged(result.parent, "charts/learning_rate")[-1] < 1.01e-6


@pytest.mark.scripts("ddqn_metaworld")
def test_a_released_fast_config_keeps_its_rewards_and_episodes(script, tmp_path):
    released = script.released().module
    (tmp_path / "config.json").write_text(json.dumps(released.settings(released.PRESETS["fast"])))
    args = script.module.parse_args(["--config", str(tmp_path / "config.json")])
    assert (args.observation, args.horizon, args.reward_power, args.success_bonus) == ("relative", 500, 1, 0)


@pytest.mark.scripts("ddqn_metaworld")
def test_a_released_model_keeps_its_observation(script):
    options = {"env_id": "hammer-v3", "observation": "relative", "eval_episodes": 1, "eval_max_steps": 20}
    then = script.released().train(None, **options, total_timesteps=4, num_envs=1)
    assert replace(then, script=script).score()["returns"] == pytest.approx(then.result["returns"])


def test_released_functions_classes_and_arguments_are_kept(script):
    for name, parameters in (pair for names in promised(script, "interface.json") for pair in names.items()):
        item = functools.reduce(getattr, name.split("."), script.module)
        if parameters is not None:
            today = inspect.signature(item).parameters.values()
            found = [each.name + "=" * (each.default is not each.empty) for each in today]
            assert found[: len(parameters)] == parameters, name
            assert all(each.endswith("=") for each in found[len(parameters) :]), f"{name} needs a new argument"


def test_flags_and_their_reference_defaults_are_kept(script):
    for released in promised(script, "flags.json"):
        assert json.loads(json.dumps(vars(script.module.Args()))).items() >= released.items()


@pytest.mark.scripts(*sorted(path.parent.name for path in ROOT.glob("benchmark/results/*/model.pt")))
def test_shipped_model_plays(script):
    model = ROOT / "benchmark" / "results" / script.name / "model.pt"
    steps = "1000" if script.name.endswith("_atari") else "500"  # A winner at Pong may still lose the first points.
    args = script.module.parse_args(["--evaluate", str(model), "--eval-episodes", "1", "--eval-max-steps", steps])
    floor = {
        "ppo_lunarlander": 200,
        "mbpo_reacher": -8,
        "ddqn_metaworld": 2000,
        "dqn_cartpole": 490,
        "sac_mujoco": 2000,
        "td3_mujoco": 2000,
    }.get(script.name, 1)
    assert script.module.evaluate_model(args)["return_mean"] >= floor
