"""Loads a script, gives it settings small enough for a toy problem, and runs it in this process or another."""

import csv
import functools
import importlib.util
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import toys

ROOT = Path(__file__).resolve().parent.parent
QUANTILE = ("fqf_atari", "iqn_atari", "qrdqn_atari")
ATARI_Q = (*QUANTILE, "ddqn_atari", "rainbow_atari")
ATARI_ROLLOUTS = ("a2c_atari", "ppo_atari", "pqn_atari")
ATARI = (*ATARI_Q, *ATARI_ROLLOUTS)
ACTOR_CRITIC = ("sac_mujoco", "td3_mujoco")
XQC = ("xqc_mujoco", "sac_multitask")
STEP_REPLAY = (*ACTOR_CRITIC, "dqn_cartpole", "ddqn_metaworld")
BOX = ("mbpo_reacher", "ddqn_metaworld", *ACTOR_CRITIC, "sac_her", *XQC)  # those that take only Box actions
PPO = ("ppo_lunarlander", "ppo_recurrent")
FLAT = (*PPO, *BOX, "dqn_cartpole")
ALL = (*ATARI, *FLAT)
ONE_OF_EACH = ("fqf_atari", "ppo_lunarlander", "mbpo_reacher", "ddqn_metaworld")
RELEASED = (*ONE_OF_EACH, "iqn_atari", "qrdqn_atari", "ddqn_atari", "a2c_atari")
RELEASE = "06c7a27"
STORED = tuple(name for name in ALL if name not in ("ppo_recurrent", "sac_her", *XQC))  # those that wrote format 1
RUNTIME = "# ==== Runtime"

COMMON = dict(seed=1, gamma=0.9, eval_every=0, eval_episodes=4, log_every=100, device="cpu", threads=1, compile=False)
PIXELS = dict(screen_size=8, frame_stack=1, conv_filters=(16,), conv_kernels=(8,), conv_strides=(1,), hidden_size=32)
PIXELS |= dict(clip_rewards=False, learning_rate=5e-3, anneal_fraction=0.6)
REPLAY = dict(total_timesteps=2400, num_envs=4, train_frequency=4, learning_starts=100, buffer_size=4000, batch_size=64)
Q = PIXELS | REPLAY | dict(target_network_frequency=24, end_e=0.5, exploration_steps=500)
ROLLOUTS = PIXELS | dict(total_timesteps=3200, num_envs=4, num_steps=8, minibatch_size=32, update_epochs=3)
CRITICS = REPLAY | dict(total_timesteps=1600, hidden_sizes=(32,), tau=0.4, anneal_fraction=0.6)
SMALL = {
    "fqf_atari": Q | dict(num_quantiles=4, num_cosines=8),
    "iqn_atari": Q | dict(num_quantiles=8, num_target_quantiles=8, num_policy_quantiles=16, num_cosines=8),
    "qrdqn_atari": Q | dict(num_quantiles=4),
    "ddqn_atari": Q | dict(plateau=False),
    "a2c_atari": PIXELS | dict(total_timesteps=8000, num_envs=4, num_steps=5, adam_eps=1e-5),
    "rainbow_atari": Q | dict(num_atoms=31, v_min=-3.0, v_max=15.0, noisy=False, prioritized=False, n_step=1),
    "ppo_atari": ROLLOUTS | dict(clip_coef=0.2, clip_vloss=False, vf_coef=0.5),
    "pqn_atari": ROLLOUTS | dict(end_e=0.5, exploration_steps=500, learning_rate=2e-2),
    "sac_mujoco": CRITICS | dict(alpha=0.0, autotune=False, policy_lr=3e-3, q_lr=2e-2, policy_steps=1),
    "td3_mujoco": CRITICS | dict(learning_rate=1e-2, exploration_noise=0.5),
    "dqn_cartpole": REPLAY
    | dict(hidden_sizes=(32,), learning_rate=1e-2, anneal_fraction=0.6)
    | dict(target_network_frequency=24, end_e=0.5, exploration_steps=500),
    "ppo_lunarlander": dict(total_timesteps=5120, num_envs=4, num_steps=32, hidden_sizes=(32,), learning_rate=1e-2)
    | dict(anneal_lr=True),
    "mbpo_reacher": REPLAY
    | dict(total_timesteps=1600, hidden_sizes=(32,), alpha=0.0, autotune=False, tau=0.3, anneal_fraction=0.6)
    | dict(learning_rate=3e-3, q_lr=2e-2, model_hidden_sizes=(32,), model_frequency=400, model_lr=1e-2)
    | dict(model_batch_size=64, model_epochs=10, rollout_frequency=40, num_rollouts=40, model_buffer_size=200)
    | dict(rollout_length=(1, 1)),
    "ddqn_metaworld": REPLAY
    | dict(gradient_steps=1, bins=2, hidden_sizes=(32,), tau=0.2, learning_rate=1e-2, anneal_fraction=0.6)
    | dict(start_e=0.5, end_e=0.5, save_every=0),
}
SMALL["ppo_recurrent"] = SMALL["ppo_lunarlander"] | dict(memory_size=8, sequence_length=4)
SMALL["sac_her"] = SMALL["sac_mujoco"] | dict(normalize_observations=False, normalize_rewards=False, policy_frequency=2)
SMALL["xqc_mujoco"] = SMALL["sac_multitask"] = (
    REPLAY
    | dict(total_timesteps=1600, actor_sizes=(32,), critic_sizes=(32,), gradient_steps=1, policy_frequency=1, tau=0.4)
    | dict(policy_lr=3e-3, q_lr=2e-2, final_lr_share=0.0, initial_alpha=1e-4, normalize_rewards=False)
    | dict(batch_norm=False, weight_norm=False, categorical=False)  # test_known_xqc.py turns these on
)


@functools.cache
def load(path):
    spec = importlib.util.spec_from_file_location(f"script_{abs(hash(path))}", path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if hasattr(module, "source_hash"):  # As in `as_main`, the tests' modules are no part of a run.
        module.source_hash = lambda: module.short_hash([module.code_only(module.SOURCE)])
    if hasattr(module, "PACKAGES"):  # the changelog's upgrade step for the scripts of earlier releases
        module.PACKAGES = tuple(name for name in module.PACKAGES if name != "Box2D")
    return module


def as_flags(settings):
    words = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple | list):
            words += [f"--{flag}", *map(str, value)]
        else:
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


@dataclass
class Script:
    name: str
    path: Path
    log_dir: Path
    always: dict = field(default_factory=dict)  # settings from pytest's --device and --copy-flags

    @property
    def module(self):
        return load(self.path)

    @property
    def pixels(self):
        return self.name in ATARI

    @property
    def rate(self):
        """The name of its main learning rate."""
        return "policy_lr" if self.name.startswith(("sac_", "xqc_")) else "learning_rate"

    def edited(self, *pairs, name="edited.py"):
        """A copy in which each old text, found once above the runtime, is replaced by the new."""
        text, marker, runtime = self.path.read_text(encoding="utf-8-sig").partition(RUNTIME)
        for old, new in pairs:
            assert text.count(old) == 1, f"{text.count(old)} places for {old!r}"
            text = text.replace(old, new)
        path = Path(tempfile.mkdtemp(dir=self.log_dir.parent), name)
        path.write_text(text + marker + runtime, encoding="utf-8")
        return replace(self, path=path)

    def released(self, commit=RELEASE):
        """The script as a release had it."""
        shown = subprocess.run(["git", "show", f"{commit}:algos/{self.name}.py"], cwd=ROOT, capture_output=True)
        if shown.returncode:
            pytest.skip("this needs the repository's history")
        path = Path(tempfile.mkdtemp(dir=self.log_dir.parent), f"{self.name}.py")
        path.write_bytes(shown.stdout)
        return replace(self, path=path)

    def elsewhere(self, name="unbroken"):
        return replace(self, log_dir=self.log_dir.with_name(name))

    def settings(self, toy="Walk", options=None, **changes):
        form = {"pixels": self.pixels, "box": self.name in BOX} | ({"goal": True} if self.name == "sac_her" else {})
        env = {"env_id": f"toys:{toy}-v0", "env_kwargs": form | (options or {})} if toy else {}
        return COMMON | SMALL[self.name] | env | {"log_dir": str(self.log_dir)} | self.always | changes

    def args(self, *toy, **changes):
        return self.module.Args(**self.settings(*toy, **changes))

    def flags(self, *toy, **changes):
        return as_flags(self.settings(*toy, **changes))

    def agent(self, *toy, **changes):
        """An untrained agent."""
        return self.module.prepare(self.args(*toy, **changes))[1]

    def train(self, *toy, **changes):
        args = self.args(*toy, **changes)
        before = set(Path(args.log_dir).glob("*/result.json"))
        self.module.train(args)
        (path,) = set(Path(args.log_dir).glob("*/result.json")) - before
        return Finished(self, path.parent, json.loads(path.read_text()))

    def main(self, words, capsys):
        """The exit code and stderr of the command line, run in this process."""
        capsys.readouterr()
        try:
            code = self.module.main(list(map(str, words)))
        except SystemExit as stop:
            code = stop.code
        return code, capsys.readouterr().err

    def pause(self, step, monkeypatch, *toy, **changes):
        """The folder of a run that was paused once it had reached the step."""
        record = self.module.Run.record

        def record_then_stop(run, *inputs):
            record(run, *inputs)
            if run.step >= step:
                stop = self.module.STOP
                stop.append(0) if isinstance(stop, list) else stop.set()  # A released script has a list.

        with monkeypatch.context() as patch, pytest.raises(self.module.Paused):
            patch.setattr(self.module.Run, "record", record_then_stop)
            self.train(*toy, **changes)
        return max(self.log_dir.glob("*/checkpoint.pt"), key=os.path.getmtime).parent

    def folder(self):
        (folder,) = self.log_dir.iterdir()
        return folder

    def start(self, words, **options):
        return Process(self.path, words, **options)

    def run(self, words, **options):
        return self.start(words, **options).wait()


@dataclass
class Finished:
    script: Script
    folder: Path
    result: dict

    @property
    def agent(self):
        return self.script.module.load_agent(self.folder / "model.pt")

    def score(self, **changes):
        """The saved model's scores, in a new process."""
        scored = self.script.run(["--evaluate", self.folder / "model.pt", *as_flags(changes)])
        assert scored.code == 0, scored.err
        return json.loads(scored.out)

    def observations(self, *states):
        frames = np.array([toys.observe(state, self.script.pixels) for state in states])
        if self.script.name == "sac_her":
            return np.pad(frames, [(0, 0), (0, 2)])
        if self.script.name == "sac_multitask":
            return np.pad(frames, [(0, 0), (0, 1)], constant_values=1)
        return frames[:, None] if self.script.pixels else frames

    def value(self, state=0):
        return float(self.agent.value(self.observations(state))[0])


def curves(folder):
    """The logged points without their timings."""
    with (folder / "metrics.csv").open(newline="") as file:
        rows = [(int(row["step"]), row["tag"], float(row["value"])) for row in csv.DictReader(file)]
    return [row for row in rows if row[1] != "charts/SPS"]


def warned(error):
    """Whether stderr has a warning, other than of a toy setting that does nothing or of a short evaluation."""
    return any("warning" in line and not re.search("changes nothing|were cut", line) for line in error.splitlines())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def logged(folder, tag):
    return [value for _, name, value in curves(folder) if name == tag]


def same_weights(first, second, name="model.pt"):
    one, two = (torch.load(folder / name, weights_only=True)["weights"] for folder in (first, second))
    return one.keys() == two.keys() and all(torch.equal(one[key], two[key]) for key in one)


# Forking from a server that has imported torch starts a script in milliseconds, not seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.utils.tensorboard", "gymnasium", "tyro", "pydantic", "pytest"])


def as_main(path, words, output, environment, before, cwd):
    os.setsid()
    multiprocessing.set_start_method(None, force=True)
    os.environ.update(environment)
    os.chdir(cwd)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(output / name, os.O_WRONLY | os.O_CREAT), number)
    if before:
        before()
    for module in sys.modules.copy().values():  # so that a run has the hash that it has in pytest's process
        if Path(str(getattr(module, "__dict__", {}).get("__file__"))).parent in (ROOT / "tests", ROOT / "onefile_rl"):
            module.__file__ = None
    sys.argv = [str(path), *map(str, words)]
    sys.path.insert(0, str(Path(path).parent))
    runpy.run_path(str(path), run_name="__main__")


class Process:
    """A script run by its command line, in a process group of its own."""

    def __init__(self, path, words, environment=None, before=None, cwd=None):
        self.output = tempfile.TemporaryDirectory()
        inputs = path, words, Path(self.output.name), environment or {}, before, cwd or self.output.name
        self.process = CONTEXT.Process(target=as_main, args=inputs)
        self.process.start()
        self.pid = self.process.pid

    def wait_for(self, text):
        """Wait until stderr has this text."""
        path, deadline = Path(self.output.name) / "err", time.monotonic() + 300
        while not (path.exists() and text in path.read_text(errors="replace")):
            assert self.process.is_alive() and time.monotonic() < deadline, self.wait().err
            time.sleep(0.02)

    def wait(self):
        self.process.join(600)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError("the script hangs")
        self.code = self.process.exitcode
        self.out, self.err = ((Path(self.output.name) / name).read_text() for name in ("out", "err"))
        self.output.cleanup()
        return self
