"""What users stored with format 1, and the flags that their programs use, keep working."""

import functools
import inspect
import json
import shutil
from dataclasses import replace

import pytest
import torch
from harness import ALL, RELEASED, ROOT, STORED, Script, contents, curves, logged, warned
from test_resume import settings as stateful

from onefile_rl import runs, upgrade

FIXTURES = ROOT / "tests" / "fixtures"
RELEASES = (FIXTURES, *sorted(FIXTURES.glob("[0-9]*")))  # a script's run of format 1 is with the first that had it
WITH_STATE = sorted(run for kind in ("*/paused/*", "*/finished/*") for run in FIXTURES.glob(kind))
SHOWN = {"PRESETS", "Agent", "Agent.act", "Agent.value", "train", "make_env", "describe_env", "base_env"}
SHOWN |= {"compute_loss", "update_critics", "update_actor", "sac_update", "model_loss", "Adam", "Adam.minimize"}
SHOWN |= {"prepare", "open_run", "compiled", "load_agent", "to_tensor", "BadInput", "Paused", "Step", "Envs"}
SHOWN |= {"Envs.send", "Envs.receive", "Run.going", "Run.record", "Run.due", "Run.log", "Run.finish", "flattened"}
pytestmark = [pytest.mark.shipped, pytest.mark.scripts(*STORED)]


def stored(script):
    (folder,) = (run for release in RELEASES for run in release.glob(f"format1/*__{script.name}__*"))
    return folder


def tensors(item):
    """The bytes of every tensor inside."""
    if isinstance(item, dict | list | tuple):
        return set().union(*map(tensors, item.values() if isinstance(item, dict) else item))
    return {item.numpy().tobytes()} if torch.is_tensor(item) else set()


def has_its_weights(today, released):
    """Today's models have more buffers."""
    now, then = (torch.load(folder / "model.pt")["weights"] for folder in (today, released))
    return all(torch.equal(now[name], then[name]) for name in then)


def promised(script, file):
    """What that file of each release holds for the script."""
    return [json.loads((release / file).read_text()).get(script.name, {}) for release in RELEASES]


def test_model_config_and_result_open(script):
    folder = stored(script)
    scored = script.module.evaluate_model(script.module.parse_args(["--evaluate", str(folder / "model.pt")]))
    result = json.loads((folder / "result.json").read_text())
    assert scored["returns"] == pytest.approx(result["returns"]) and scored.keys() >= result.keys()
    config = json.loads((folder / "config.json").read_text())
    config = {name: value for name, value in config.items() if name not in script.module.LOCAL}
    today = script.module.settings(script.module.parse_args(["--config", str(folder / "config.json")]))
    assert today.items() >= config.items()
    run = runs.read_run(folder, ["charts/episodic_return"])
    assert run.result == result and len(run.curves["charts/episodic_return"])


@pytest.mark.parametrize("stored", WITH_STATE, ids=lambda path: "-".join([path.parts[-3], path.name.split("__")[1]]))
def test_a_stored_run_goes_on_once_it_is_upgraded(stored, tmp_path, capsys):
    name, folder = stored.name.split("__")[1], shutil.copytree(stored, tmp_path / "my runs" / stored.name)
    script, before = Script(name, ROOT / "algos" / f"{name}.py", folder.parent), contents(folder)
    (state,) = folder.glob("[cf]*.pt")
    old = torch.load(state)
    words = ["--resume", folder, "--total-timesteps", old["settings"]["total_timesteps"] + 96]
    code, error = script.main(words, capsys)
    assert (code, "onefile-rl upgrade" in error) == (2, True), error

    assert upgrade.upgrade(folder.parent) == [state] and upgrade.upgrade(folder) == []
    assert (
        state.with_suffix(".format1.pt").read_bytes() == before.pop(state) and before.items() < contents(folder).items()
    )
    assert tensors(old["state"]) <= tensors(torch.load(state)["state"]), "The upgrade dropped something."
    code, error = script.main(words, capsys)
    assert (code, warned(error)) == (0, False), error
    (child,) = set(folder.parent.iterdir()) - {folder}
    kept = [row for row in curves(folder) if row[0] < old["steps"]]
    assert curves(child)[: len(kept)] == kept and curves(child)[-1][0] > old["steps"]


def test_upgrade_refuses_what_it_cannot_read_and_leaves_models_alone(tmp_path, capsys):
    model = shutil.copy(next(FIXTURES.glob("format1/*/model.pt")), tmp_path)
    (tmp_path / "checkpoint.pt").write_bytes((WITH_STATE[-1] / "checkpoint.pt").read_bytes()[:999])
    before = contents(tmp_path)
    assert upgrade.main([model]) == 0 and "needs no upgrade" in capsys.readouterr().out
    for path, cause in ((tmp_path, "checkpoint.pt"), (tmp_path / "nowhere", "nowhere")):
        assert upgrade.main([str(path)]) == 2 and cause in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.shared("rainbow_atari", "a2c_atari", "mbpo_reacher", "sac_mujoco", "dqn_cartpole", "ddqn_metaworld")
@pytest.mark.parametrize("release", [pytest.param("06c7a27", marks=pytest.mark.slow), "fb233b4"])
def test_training_computes_what_the_release_did(script, release, monkeypatch, capsys):
    """Left out are FQF's corrected targets, and the normalisers, which now round in another way."""
    if release == "06c7a27" and script.name not in RELEASED:
        pytest.skip("the first release lacks this script")
    released = script.released(release)
    options = stateful(script, **{"weigh_targets": False} if script.name == "fqf_atari" else {})
    if script.name == "rainbow_atari":  # Gaps of exactly 0.5, since the release took the first gap for all.
        options |= {"num_atoms": 21, "v_min": -5.0, "v_max": 5.0}
    plain = options | {name: False for name in ("normalize_observations", "normalize_rewards") if name in options}
    options = plain if release == "06c7a27" else options  # PPO's --normalize-observations was wrong in that release.
    known = vars(released.module.Args())
    then = released.elsewhere().train(**{name: plain[name] for name in plain if name in known})
    assert has_its_weights(script.elsewhere("today").train(**plain).folder, then.folder)

    options = {name: options[name] for name in options if name in known}
    then, paused = released.elsewhere("whole").train(**options), released.pause(250, monkeypatch, **options)
    upgrade.upgrade(paused)
    code, error = script.main(["--resume", paused, "--env-id", "toys:Walk-v0"], capsys)
    assert (code, warned(error)) == (0, False), error
    (result,) = script.log_dir.glob("*/result.json")
    assert has_its_weights(result.parent, then.folder), "The release's checkpoint was not restored whole."


@pytest.mark.scripts("ppo_lunarlander", "ddqn_atari")
def test_a_released_checkpoint_takes_another_rate(script, monkeypatch, capsys):
    options = stateful(script) | ({"anneal_lr": False} if script.name == "ppo_lunarlander" else {})
    paused = script.released().pause(250, monkeypatch, **options)
    upgrade.upgrade(paused)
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


def parameters_of(item):
    named = [each for each in inspect.signature(item).parameters.values() if each.kind != each.VAR_KEYWORD]
    return [each.name + "=" * (each.default is not each.empty) for each in named]


@pytest.mark.scripts(*ALL)
def test_the_names_that_the_manual_showed_keep_their_arguments(script):
    pairs = [pair for names in promised(script, "interface.json") for pair in names.items() if pair[0] in SHOWN]
    assert len(pairs) > 15
    for name, parameters in pairs:
        item = functools.reduce(getattr, name.split("."), script.module)
        if parameters is not None:
            found = parameters_of(item)
            assert found[: len(parameters)] == parameters, name
            assert all(each.endswith("=") for each in found[len(parameters) :]), f"{name} needs a new argument"


@pytest.mark.scripts(*ALL)
def test_flags_and_their_reference_defaults_are_kept(script):
    for released in promised(script, "flags.json"):
        corrected = {"keep_checkpoint": True, "weigh_targets": True}  # The old defaults lost state, or were wrong.
        if script.name.endswith("_atari") and script.name != "a2c_atari":
            corrected["compile"] = True
        released |= {name: value for name, value in corrected.items() if name in released}
        assert json.loads(json.dumps(vars(script.module.Args()))).items() >= released.items()


@pytest.mark.scripts(*sorted(path.parent.name for path in ROOT.glob("benchmark/results/*/model.pt")))
def test_shipped_model_plays(script):
    model = ROOT / "benchmark" / "results" / script.name / "model.pt"
    steps = "1000" if script.name.endswith("_atari") else "500"  # A winner at Pong may still lose the first points.
    own = ["--env-id", torch.load(model)["settings"]["env_id"]]  # It may name a module in this folder.
    args = script.module.parse_args(["--evaluate", str(model), "--eval-episodes", "1", "--eval-max-steps", steps, *own])
    floor = {
        "ppo_lunarlander": 200,
        "mbpo_reacher": -8,
        "ddqn_metaworld": 2000,
        "dqn_cartpole": 490,
        "sac_mujoco": 2000,
        "td3_mujoco": 2000,
        "ppo_recurrent": -400,
        "sac_her": -35,
        "xqc_mujoco": 2000,
        "sac_multitask": 2000,
    }.get(script.name, 1)
    assert script.module.evaluate_model(args)["return_mean"] >= floor
