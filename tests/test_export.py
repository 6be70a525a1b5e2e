"""An exported file acts as `act` does, or it is not written."""

import json
import re
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import test_known_masks  # noqa: F401 (for its toys)
import torch
import toys
from harness import ROOT

from onefile_rl.export import command

pytestmark = pytest.mark.shipped
SHORT = {"total_timesteps": 128}


@pytest.fixture
def export(capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(model, out, *words):
        capsys.readouterr()
        code = command.main([str(model), "--out", str(out), *map(str, words)])
        printed = capsys.readouterr()
        return json.loads(printed.out) if code == 0 else (code, printed.err)

    return run


def onnx_file(path):
    return onnxruntime.InferenceSession(path.read_bytes())


@pytest.mark.shared("rainbow_atari", "ddqn_metaworld", "td3_mujoco")
def test_every_script_exports(script, export, tmp_path):
    run = script.train(**SHORT, **{"normalize_steps": 40} if script.pixels else {"normalize_observations": True})
    answer = export(run.folder, tmp_path / "my policy.onnx")
    assert answer["steps_differing"] == 0, answer
    if script.name != "ppo_recurrent":
        rows = run.observations(*range(8))
        rows = rows.astype(np.float64) if script.name == "sac_multitask" else rows  # as its environments give them
        (actions,) = onnx_file(tmp_path / "my policy.onnx").run(None, {"observations": rows})
        assert np.allclose(actions, run.agent.act(rows), atol=1e-5)
    assert str(ROOT).encode() not in (tmp_path / "my policy.onnx").read_bytes()


class Thermostat(toys.FarBit):
    """Its actions are whole numbers, in a 1 x 2 box."""

    offset, gap = 1e8, 1.0

    def __init__(self, **options):
        super().__init__(**options)
        self.action_space = gym.spaces.Box(np.array([[-700, 10]]), np.array([[900, 3000]]), dtype=np.int16)

    def step(self, action):
        return self.look(), float(action[0, 0] * (self.state - 0.5)), True, False, {}


@pytest.mark.scripts("ppo_lunarlander")
@pytest.mark.parametrize("name", ["policy.onnx", "policy.pt2"])
def test_normaliser_bounds_and_rounding_are_inside(script, export, tmp_path, name):
    run = script.train("Thermostat", total_timesteps=384, normalize_observations=True, normalize_rewards=True)
    assert export(run.folder / "model.pt", tmp_path / name)["outputs"]["actions"]["shape"] == ["batch", 1, 2]
    rows = np.full((2, 8), 1e8) + np.array([[0], [1]])
    if name.endswith("onnx"):
        (actions,) = onnx_file(tmp_path / name).run(None, {"observations": rows})
    else:
        actions = torch.export.load(tmp_path / name).module()(torch.tensor(rows)).numpy()
    assert actions.dtype == np.int16 and np.array_equal(actions, run.agent.act(rows)) and actions[0, 0, 0] < -100
    assert str(ROOT).encode() not in (tmp_path / name).read_bytes()


@pytest.mark.scripts("dqn_cartpole")
def test_the_order_of_an_observations_parts_is_printed(script, export, tmp_path):
    run = script.train(None, env_id="Blackjack-v1", total_timesteps=8)
    parts = export(run.folder, tmp_path / "policy.pt2")["inputs"]["observations"]["parts"]
    assert parts == "observation[0]: 32, observation[1]: 11, observation[2]: 2"


@pytest.mark.scripts("dqn_cartpole", "ppo_recurrent")
def test_masks_and_memory_are_inputs(script, export, tmp_path):
    toy = ("Forbidden", {"start": -1}) if script.name == "dqn_cartpole" else ("Switches", {"binary": False})
    run, masks = script.train(*toy, **SHORT, action_masks=True), np.eye(3, dtype=bool)
    answer = export(run.folder, tmp_path / "policy.onnx")
    feed = {"observations": run.observations(0, 1, 2), "action_mask": masks}
    if script.name == "dqn_cartpole":
        assert onnx_file(tmp_path / "policy.onnx").run(None, feed)[0].tolist() == [-1, 0, 1]
        return
    assert list(answer["inputs"]) == ["observations", "action_mask", "memory"]
    feed |= {"action_mask": np.hstack([[[0, 1, 0, 0, 1, 0]] * 3, masks]) > 0, "memory": np.ones((3, 8), np.float32)}
    actions, memory = onnx_file(tmp_path / "policy.onnx").run(["actions", "next_memory"], feed)
    assert actions.tolist() == [[1, 2, 0], [1, 2, 1], [1, 2, 2]]
    assert np.allclose(memory, run.agent.gru(torch.tensor(feed["observations"]), torch.ones(3, 8)).detach(), atol=1e-5)


@pytest.mark.scripts("ppo_lunarlander")
def test_a_changed_copy_is_exported_as_it_acts(script, export, tmp_path):
    copy = script.edited(("[linear, nn.Tanh()]", "[linear, nn.ReLU()]"), name="ppo_lunarlander.py")
    run = copy.train("Aim", **SHORT)
    code, error = export(run.folder, tmp_path / "policy.pt2")
    assert (code, "add --script" in error) == (2, True), (
        "The shipped agent would take these weights, and act otherwise."
    )
    export(run.folder, tmp_path / "policy.pt2", "--script", copy.path)
    rows = run.observations(0, 1)
    actions = torch.export.load(tmp_path / "policy.pt2").module()(torch.tensor(rows))
    assert np.allclose(actions, run.agent.act(rows), atol=1e-6)


@pytest.mark.scripts("ppo_lunarlander")
@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ("outputs + np.random.normal()", "differs from `act`"),
        ("outputs if outputs.max() > 9 else -outputs", "cannot be"),
    ],
)
def test_what_cannot_be_exported_leaves_the_old_file(script, export, tmp_path, action, cause):
    copy = script.edited(("if self.discrete else outputs)", f"if self.discrete else {action})"))
    (tmp_path / "policy.pt2").write_text("old")
    code, error = export(copy.train("Aim", **SHORT).folder, tmp_path / "policy.pt2", "--script", copy.path)
    assert (code, cause in error, (tmp_path / "policy.pt2").read_text()) == (2, True, "old"), error


def test_bad_input(export, tmp_path, monkeypatch):
    model = ROOT / "benchmark" / "results" / "dqn_cartpole" / "model.pt"
    assert ".onnx or .pt2" in export(model, tmp_path / "policy.pt")[1]
    assert "not a saved model" in export(ROOT / "README.md", tmp_path / "policy.onnx")[1]
    assert "not of sac_mujoco" in export(model, tmp_path / "policy.onnx", "--script", "sac_mujoco")[1]
    monkeypatch.setattr(command, "ONNX", ("onnx", "no_such_package"))
    assert "pip install onnx" in export(model, tmp_path / "policy.onnx")[1]
    assert not list(tmp_path.iterdir())


def test_the_manuals_control_loop_needs_no_torch(export, tmp_path):
    export(ROOT / "benchmark" / "results" / "dqn_cartpole" / "model.pt", tmp_path / "policy.onnx")
    loop = re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "export.md").read_text())[1]
    code = f"import sys\nsys.modules['torch'] = sys.modules['onefile_rl'] = None\n{loop}"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "500.0\n"
