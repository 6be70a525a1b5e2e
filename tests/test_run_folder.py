"""The public face of a script: its command line, its run folder and its saved models."""

import importlib
import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import filelock
import numpy as np
import pytest
import torch
import toys
from harness import ACTOR_CRITIC, ATARI_Q, ATARI_ROLLOUTS, BOX, PPO, ROOT, XQC, contents, curves, logged, same_weights

SHORT = {"total_timesteps": 256}
RESULT = {"format", "script", "env_id", "seed", "steps", "seconds", "stop_reason", "returns", "return_mean"}
RESULT |= {"return_std", "versions", "hardware"}


@pytest.mark.shared
def test_run_folder(script):
    flags = script.flags(**SHORT, eval_every=128, exp_name="a/b: é")
    first = script.run(flags)
    assert first.code == 0, first.err
    folder, result = script.folder(), json.loads(first.out)
    assert folder.name.startswith("toys-Walk-v0__a-b---__1__")
    assert {"config.json", "script.py", "metrics.csv", "model.pt", "best.pt", "result.json"} < set(os.listdir(folder))
    assert (folder / "script.py").read_text() == script.path.read_text(encoding="utf-8-sig")
    assert json.loads((folder / "config.json").read_text())["exp_name"] == "a/b: é"
    assert result.pop("folder") == str(folder)
    assert result == json.loads((folder / "result.json").read_text()) and set(result) >= RESULT
    assert {"charts/episodic_return", "charts/episodic_length", "eval/return"} < {row[1] for row in curves(folder)}
    assert len(first.err.splitlines()) < 8, "The progress bar floods a log file."
    assert float(first.err.rpartition("mean return: ")[2]) == pytest.approx(result["return_mean"], rel=1e-5)

    before = contents(folder)
    for count, words in ((2, flags), (3, ["--config", folder / "config.json", "--log-dir", script.log_dir])):
        again = json.loads(script.run(words).out)
        assert (again["folder"], again["returns"]) == (f"{folder}.{count}", result["returns"])
    assert contents(folder) == before
    scored = json.loads(script.run(["--evaluate", folder / "model.pt"]).out)
    assert scored.keys() == result.keys() and scored["returns"] == result["returns"]
    periodic = json.loads(
        script.run(["--evaluate", folder / "best.pt", "--eval-seed", 1_000_000 + script.args().eval_seed]).out
    )
    assert periodic["return_mean"] == pytest.approx(max(logged(folder, "eval/return"))), "best.pt is not the best."

    with filelock.FileLock(f"{folder}.4/.lock"):
        refused = script.run(flags)
    assert (refused.code, "in use" in refused.err) == (73, True)


@pytest.mark.shared
def test_hash(script, tmp_path):
    def digest(**changes):
        return json.loads(script.run([*script.flags(**changes), "--dry-run"]).out)["hash"]

    same = {"seed": 9, "exp_name": "x", "log_every": 3, "threads": 2, "max_minutes": 1.0, "capture_video": 1}
    original = digest()
    assert original == digest(**same) == digest(total_timesteps=float(script.args().total_timesteps))
    assert original != digest(gamma=0.5)
    source = script.path.read_text(encoding="utf-8-sig")
    for name, text, equal in (
        ("windows.py", "\ufeff" + source.replace("\n", "\r\n"), True),
        ("commented.py", source.replace("\n\nclass ", "\n# mine\n\n\nclass ").replace('"""The ', '"""My '), True),
        ("edited.py", source + "mine = 1", False),
    ):
        script.path = tmp_path / name
        script.path.write_bytes(text.encode())
        assert (digest() == original) == equal


@pytest.mark.shared
def test_defaults_and_overrides(script, tmp_path):
    parse, presets = script.module.parse_args, script.module.PRESETS
    assert parse([]) == presets["reference"] and parse(["--preset", "fast"]) == presets["fast"]
    assert presets["fast"].eval_every == 0
    for count in ("1e6", "1_000_000", "1000000"):
        assert parse(["--total-timesteps", count, "--preset", "fast"]).total_timesteps == 10**6
    config = tmp_path / "my réglages.json"
    config.write_bytes(b'\xef\xbb\xbf{\r\n"total-timesteps": 1e6,\r\n"gamma": 0.5, "env_kwargs": {"a": 1}}\r\n')
    args = parse(["--config", str(config), "--gamma", "0.25"])
    assert (repr(args.total_timesteps), args.gamma, args.env_kwargs) == ("1000000", 0.25, {"a": 1})
    assert "--total-timesteps" in script.run(["--help"]).out


@pytest.mark.shared
def test_stop_at_return(script):
    result = script.train("Constant", eval_every=256, stop_at_return=5.0).result
    assert (result["stop_reason"], 256 <= result["steps"] < 300) == ("stop_at_return", True)
    assert (
        script.train("Constant", eval_every=128, stop_at_return=5.1, **SHORT).result["stop_reason"] == "total_timesteps"
    )


def test_init_from(script):
    first = script.train(**SHORT)
    second = script.agent(init_from=str(first.folder / "model.pt"), seed=2)
    assert all(torch.equal(value, second.state_dict()[key]) for key, value in first.agent.state_dict().items())
    observations = first.observations(0, 1, 2)
    infos = [[{"episode_start": True}] * 3] if script.name == "ppo_recurrent" else []
    assert len(first.agent.act(observations, *infos)) == 3 and first.agent.value(observations).shape == (3,)


@pytest.mark.shared("ppo_atari", "dqn_cartpole", "sac_mujoco", "mbpo_reacher", "ddqn_metaworld")
def test_bad_input_is_refused_before_any_folder_is_made(script, tmp_path, capsys, monkeypatch):
    model = script.train(total_timesteps=8, log_dir=str(tmp_path / "good")).folder / "model.pt"
    saved = torch.load(model, weights_only=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "wandb", None)
    (tmp_path / "cut.pt").write_bytes(model.read_bytes()[:999])
    weights = max(saved["weights"].values(), key=torch.numel).numpy().tobytes()[:8]
    (tmp_path / "flipped.pt").write_bytes(model.read_bytes().replace(weights, bytes(8)))
    torch.save({"weight": torch.zeros(1)}, "foreign.pt")
    torch.save(saved | {"algorithm": "another"}, "other.pt")
    torch.save(saved | {"format": 99}, "future.pt")
    for name, text in {
        "key": '{"gama": 1}',
        "type": '{"gamma": "high"}',
        "bool": '{"seed": true}',
        "list": "[]",
        "cut": "{",
    }.items():
        (tmp_path / f"{name}.json").write_text(text)
    real = ["--log-dir", str(script.log_dir)]
    toy, rate = script.flags(), f"--{script.rate.replace('_', '-')}"
    width = "--critic-sizes" if script.name in XQC else "--hidden-size" if script.pixels else "--hidden-sizes"
    cases = [
        ([*real, "--env-id", "NoSuchGame-v0"], "NoSuchGame"),
        ([*real, "--env-id", "LunarLander-v2"], "LunarLander-v3"),
        ([*real, "--env-id", "no_such_package:Game-v0"], "no_such_package"),
        ([*toy, "--num-envs", "1e6"], "16384"),
        ([*toy, width, "1e6"], "16384"),
        ([*toy, "--batch-size" if hasattr(script.args(), "batch_size") else "--num-steps", "1e9"], "1000000"),
        ([*toy, "--eval-episodes", "1e9"], "1000000"),
        ([*toy, "--cuda-graphs"], "--compile"),
        ([*real, "--resume", "nowhere"], "nowhere"),
        ([*real, "--env-kwargs", '{"colour": 1}'], "colour"),
        ([*real, "--env-kwargs", "{"], "--env-kwargs"),
        ([*toy, "--gamma", "1.5"], "--gamma"),
        ([*toy, rate, "nan"], rate),
        ([*toy, "--num-envs", "0"], "--num-envs"),
        ([*toy, "--total-timesteps", "1.5"], "--total-timesteps"),
        ([*toy, "--seed", "-1"], "--seed"),
        ([*toy, "--device", "cuda:99"], "--device"),
        ([*toy, "--gama", "1"], "--gama"),
        ([*toy, "--track"], "wandb"),
        ([*toy, "--log-dir", "cut.pt"], "--log-dir"),
        ([*toy, "--init-from", "cut.pt"], "cut.pt"),
        ([*toy, "--init-from", str(model), width, "7"], "does not fit"),
        ([*real, "--preset", "quick"], "quick"),
        ([*real, "--preset", "fast", "--config", "key.json"], "--preset"),
        *(
            ([*real, "--config", f"{name}.json"], cause)
            for name, cause in [("key", "--gama, which this script lacks"), ("type", "gamma"), ("bool", "seed")]
        ),
        *(([*real, "--config", name], name) for name in ("list.json", "cut.json", "missing.json")),
        *(([*real, "--evaluate", name], name) for name in ("cut.pt", "flipped.pt", "foreign.pt", "missing.pt")),
        ([*real, "--evaluate", "other.pt"], "another"),
        ([*real, "--evaluate", "future.pt"], "format 99"),
    ]
    if hasattr(script.args(), "buffer_size"):
        cases += [([*toy, "--buffer-size", "1e13"], "allocate"), ([*toy, "--buffer-size", "1"], "--buffer-size")]
    else:
        cases += [([*toy, "--num-steps", "1e6", "--dry-run"], "1,000,000")]
    if script.name not in PPO:
        cases += [
            (script.flags("Walk", {"box": script.name not in BOX}), "Discrete(2)" if script.name in BOX else "Box")
        ]
    if script.pixels:
        cases += [([*real, "--screen-size", "8"], "--screen-size"), ([*toy, "--conv-strides", "1", "1"], "--conv")]
        cases += [([*real, "--env-id", "FrozenLake-v1"], "ppo_lunarlander")]
        cases += [
            ([*real, "--env-kwargs", json.dumps({key: key != "grayscale"})], key)
            for key in ("grayscale", "episodic_life")
        ]
    before = contents(tmp_path)
    for words, cause in cases:
        code, error = script.main(words, capsys)
        assert (code, cause in error, "Traceback" in error) == (2, True, False), f"{words[-4:]}: {error}"
        assert not script.log_dir.exists() and contents(tmp_path) == before


REAL = {name: ["--preset", "fast", "--learning-starts", "64", "--num-envs", "2"] for name in ATARI_Q}
REAL |= {name: ["--preset", "fast", "--num-envs", "2"] for name in ATARI_ROLLOUTS}
REAL["ppo_lunarlander"] = ["--num-steps", "8"]
REAL["ppo_recurrent"] = ["--num-steps", "32"]
REAL |= {name: ["--learning-starts", "120"] for name in (*ACTOR_CRITIC, "dqn_cartpole", "sac_her", "xqc_mujoco")}
REAL["sac_multitask"] = ["--env-id", "reach-v3", "--learning-starts", "120"]
REAL["mbpo_reacher"] = ["--learning-starts", "64"]
REAL["ddqn_metaworld"] = ["--learning-starts", "64", "--gradient-steps", "1"]


@pytest.mark.shared
def test_lone_copy_trains_evaluates_and_films(script, tmp_path):
    from moviepy import VideoFileClip

    home = tmp_path / "my project"
    home.mkdir()
    shutil.copy(script.path, home / "mine.py")
    environment = {key: value for key, value in os.environ.items() if key not in ("DISPLAY", "MUJOCO_GL", "PYTHONPATH")}
    words = [*REAL[script.name], "--total-timesteps", "128", "--eval-episodes", "1", "--eval-max-steps", "12"]
    words += ["--no-compile", "--threads", "1", "--capture-video", "1"]
    trained = subprocess.run(
        [sys.executable, "-I", "mine.py", *words], cwd=home, env=environment, capture_output=True, text=True
    )
    assert trained.returncode == 0, trained.stderr
    (folder,) = (home / "runs").glob("*__mine__*")
    script.path = home / "mine.py"
    scored = script.run(["--evaluate", folder / "model.pt", "--capture-video", 1, "--eval-seed", 5], cwd=home)
    assert (scored.code, len(json.loads(scored.out)["returns"])) == (0, 1), scored.err
    films = list((folder / "videos").glob("*.mp4"))
    assert len(films) == 2
    for film in films:
        with VideoFileClip(film) as clip:
            frames = np.array(list(clip.iter_frames()))
        assert len(frames) >= 8 and frames.std() > 5 and min(frames.shape[1:3]) >= 160


@pytest.mark.scripts("mbpo_reacher")
def test_triton_loads_before_the_renderer(script, monkeypatch):
    """With a CUDA build of torch, the other order is a segfault."""
    order, import_module = [], importlib.import_module
    monkeypatch.setattr(script.module, "make_env", lambda *_: script.module.require(False, f"loaded: {order}"))
    monkeypatch.setattr(
        importlib, "import_module", lambda name, *rest: order.append(name) or import_module(name, *rest)
    )
    monkeypatch.setenv("MUJOCO_GL", "egl")
    monkeypatch.delenv("DISPLAY", raising=False)
    with pytest.raises(script.module.BadInput, match="triton"):
        script.module.prepare(script.args(capture_video=1))


@pytest.mark.scripts("ppo_lunarlander")
def test_without_a_compiler_it_says_so_and_runs(script, tmp_path):
    environment = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, script.path, *script.flags(**SHORT, compile=True)]
    run = subprocess.run(command, env=environment | {"PYTHONPATH": str(ROOT / "tests")}, capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("running uncompiled")) == (0, 1), run.stderr
    assert "no-such-compiler" in run.stderr
    assert same_weights(script.folder(), script.train(**SHORT, log_dir=str(tmp_path / "eager")).folder)


@pytest.mark.shared
def test_evaluate_with_dry_run_plays_nothing(script, capsys):
    model = script.train(total_timesteps=8).folder / "model.pt"
    toys.LOG.clear()
    assert (script.main(["--evaluate", model, "--dry-run"], capsys)[0], toys.LOG) == (0, [])


@pytest.mark.shared
def test_the_callers_settings_come_back(script):
    def state():
        handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        return torch.get_num_threads(), torch.backends.mkldnn.matmul.fp32_precision, handlers

    sizes = "critic_sizes" if script.name in XQC else "hidden_sizes"
    before, wide = state(), {"hidden_size": 4096} if script.pixels else {sizes: (256, 256)}
    script.train(total_timesteps=8, threads=before[0] + 1, **wide)
    assert state() == before and torch.get_float32_matmul_precision() == "highest"


@pytest.mark.shipped
def test_every_flag_has_help_of_its_own(script):
    shown = " ".join(re.sub("[│|]", " ", script.run(["--help"], environment={"COLUMNS": "400"}).out).split())
    source = inspect.getsource(script.module.Args)
    helps = re.findall(r"(?m)^    \w+: .*  # (.*)", source) + re.findall(r"# (.*)\n    \w+: [^#]*$", source, re.M)
    assert len(set(helps)) >= len(vars(script.module.Args()))
    assert [text for text in helps if text not in shown] == []
