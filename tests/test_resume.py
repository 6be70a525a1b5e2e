"""A run that is stopped in any way, and started again, ends as an unbroken one does."""

import functools
import json
import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
from harness import ATARI_Q, FLAT, XQC, curves, same_weights, warned
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

STATEFUL = {name: dict(prioritized=True, noisy=True, n_step=3, double_q=True, buffer_size=200) for name in ATARI_Q}
STATEFUL |= {name: STATEFUL[name] | dict(frame_stack=2, normalize_steps=40, batch_size=8) for name in ATARI_Q}
STATEFUL["ddqn_atari"] |= dict(plateau=True, plateau_patience=4, plateau_cooldown=2)
STATEFUL["a2c_atari"] = dict(plateau=True, plateau_patience=2, plateau_cooldown=1, frame_stack=2, normalize_steps=400)
STATEFUL["ppo_lunarlander"] = dict(normalize_observations=True, normalize_rewards=True, num_steps=8)
STATEFUL["mbpo_reacher"] = dict(normalize_observations=True, alpha=0.2, autotune=True, model_frequency=90)
STATEFUL["mbpo_reacher"] |= dict(model_epochs=2, rollout_length=(1, 3), schedule_steps=300, num_elites=2)
STATEFUL["ddqn_metaworld"] = dict(n_step=3, buffer_size=200, save_every=200)
STATEFUL["ppo_atari"] = STATEFUL["pqn_atari"] = dict(frame_stack=2, normalize_steps=400, minibatch_size=12)
STATEFUL["dqn_cartpole"] = dict(n_step=3, buffer_size=200, double_q=True, dueling=True)
STATEFUL["td3_mujoco"] = dict(n_step=3, buffer_size=200, normalize_observations=True, policy_frequency=3)
STATEFUL["sac_mujoco"] = STATEFUL["td3_mujoco"] | dict(alpha=0.2, autotune=True, dropout=0.1, layer_norm=True)
STATEFUL["ppo_recurrent"] = STATEFUL["ppo_lunarlander"]
STATEFUL["sac_her"] = dict(buffer_size=200, alpha=0.2, autotune=True)
STATEFUL |= {name: STATEFUL["td3_mujoco"] | dict(batch_norm=True, weight_norm=True, categorical=True) for name in XQC}
STATEFUL["sac_multitask"] |= dict(noise_memory=0.8, pessimistic=False)
STATEFUL |= {name: STATEFUL[name] | dict(normalize_observations=True, normalize_rewards=True) for name in FLAT}
SLOW_TO_COMPILE = ("fqf_atari", "mbpo_reacher", "ddqn_metaworld", "sac_mujoco", *XQC)
LOST = "The resumed run differs from an unbroken one. Is all state that changes listed in `checkpointed`?"


def settings(script, **changes):
    return STATEFUL[script.name] | dict(total_timesteps=480, num_envs=3, eval_every=150, log_every=30) | changes


def start(script, fault=None, before=None, **changes):
    flags = script.flags(**settings(script, **changes))
    return script.start(flags, environment={"TOY_FAULT": fault} if fault else {}, before=before)


def assert_same_as_unbroken(script, **changes):
    last = start(script, **changes).wait()
    assert last.code == 0, last.err
    assert not warned(last.err), last.err
    resumed = script.folder()
    unbroken = script.train(**settings(script, **changes), log_dir=str(script.log_dir.with_name("unbroken")))
    assert same_weights(resumed, unbroken.folder) and same_weights(resumed, unbroken.folder, "best.pt"), LOST
    assert curves(resumed) == curves(unbroken.folder), "The weights agree, but the curves were not cut back."
    assert json.loads(last.out)["returns"] == unbroken.result["returns"]
    assert not (resumed / "checkpoint.pt").exists() and not list(resumed.glob(".draft*"))
    board = EventAccumulator(str(resumed), {"scalars": 0}).Reload()
    for tag in {tag for _, tag, _ in curves(resumed)}:
        assert [event.step for event in board.Scalars(tag)] == [row[0] for row in curves(resumed) if row[1] == tag]


def test_a_paused_run_ends_as_an_unbroken_one(script, monkeypatch):
    for step in (110, 270):
        script.pause(step, monkeypatch, **settings(script))
    assert_same_as_unbroken(script)


@pytest.mark.shared
def test_every_kind_of_stop(script):
    assert start(script, f"60:{signal.SIGKILL:d}").wait().code == -9  # before any checkpoint
    assert start(script, max_minutes=1e-9).wait().code == 75
    assert start(script, f"110:{signal.SIGINT:d}").wait().code == 75
    assert start(script, f"evaluation:{signal.SIGTERM:d}").wait().code == 75
    assert start(script, f"100:{signal.SIGTERM:d}").wait().code == 75
    assert start(script, f"130:{signal.SIGKILL:d}").wait().code == -9  # past an evaluation and some logging
    assert_same_as_unbroken(script)


@pytest.mark.shipped
@pytest.mark.scripts(*(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TO_COMPILE), "ppo_lunarlander")
def test_compiled_update_resumes_exactly_and_serves_other_runs(script, tmp_path):
    def run(fault=None, **changes):
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")} | ({"TOY_FAULT": fault} if fault else {})
        return script.run(script.flags(**settings(script, compile=True, **changes)), environment=environment)

    unbroken = run(log_dir=tmp_path / "unbroken")
    assert (unbroken.code, "uncompiled" in unbroken.err) == (0, False), unbroken.err
    assert unbroken.err.count("compiling: ") == 1, "Without a word, the wait looks like a hang."
    graphs = set(tmp_path.glob("cache/fxgraph/*/*"))
    assert run(log_dir=tmp_path / "other", seed=2, total_timesteps=240).code == 0
    assert graphs and set(tmp_path.glob("cache/fxgraph/*/*")) == graphs, "Another seed or length compiled again."
    assert (run(f"250:{signal.SIGTERM:d}").code, run().code) == (75, 0)
    assert same_weights(script.folder(), script.log_dir.with_name("unbroken") / script.folder().name), LOST
    if script.name in ("ppo_lunarlander", "ddqn_metaworld"):  # Their updates draw no random numbers.
        eager = script.train(**settings(script), log_dir=str(script.log_dir.with_name("eager"))).agent.state_dict()
        for name, value in script.module.load_agent(script.folder() / "model.pt").state_dict().items():
            assert torch.allclose(value, eager[name], atol=1e-3), "Compiling changed the update."


def die_while_saving():
    def save(_, file):
        file.write(b"half a checkpoint")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)

    torch.save = save


def fill_the_disk(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.shared
def test_failures_leave_the_checkpoint_whole(script):
    assert start(script, f"200:{signal.SIGTERM:d}").wait().code == 75
    checkpoint = (script.folder() / "checkpoint.pt").read_bytes()
    for code, words, options in [
        (-9, "", {"before": die_while_saving}),
        (1, "NaN", {script.rate: 1e30, "log_dir": script.log_dir.with_name("diverged")}),
        (1, "NaN", {"fault": "75:nan"}),
        (1, "the toy broke", {"fault": "75:raise"}),
    ]:
        failed = start(script, **options | ({"checkpoint_minutes": 0} if code == -9 else {})).wait()
        assert (failed.code, words in failed.err) == (code, True), failed.err
        assert (script.folder() / "checkpoint.pt").read_bytes() == checkpoint
    full = start(script, before=functools.partial(fill_the_disk, len(checkpoint) // 2), checkpoint_minutes=0).wait()
    assert (full.code, "File too large" in full.err) == (1, True), full.err
    assert (script.folder() / "checkpoint.pt").read_bytes() == checkpoint
    assert_same_as_unbroken(script)


@pytest.mark.shared
def test_kills_at_random_moments(script):
    rng = random.Random(0)
    for _ in range(4):  # It saves at every step, so most kills land inside a save.
        started, run = time.time(), start(script, "100:hang", checkpoint_minutes=0)  # so that it cannot finish
        while all(path.stat().st_mtime < started for path in script.log_dir.glob("*/model.pt")):
            assert run.process.is_alive(), run.wait().err
            time.sleep(0.01)
        time.sleep(rng.uniform(0, 0.1))
        run.process.kill()
        assert run.wait().code == -9, run.err
    assert_same_as_unbroken(script)


@pytest.mark.scripts("mbpo_reacher", "ppo_lunarlander")
@pytest.mark.shared
def test_environments_in_processes(script):
    def group(leader):
        alive = [p for p in psutil.process_iter(["status"]) if p.info["status"] != psutil.STATUS_ZOMBIE]
        return [p for p in alive if p.is_running() and os.getsid(p.pid) == leader]

    interrupted = start(script, f"50:{signal.SIGINT:d}", async_envs=True).wait()
    assert (interrupted.code, group(interrupted.pid)) == (75, []), interrupted.err
    killed = start(script, async_envs=True, checkpoint_minutes=0)
    while len(group(killed.pid)) < 4:
        time.sleep(0.01)
    workers = group(killed.pid)
    killed.process.kill()
    psutil.wait_procs(workers, timeout=20)
    assert group(killed.wait().pid) == [], "Workers outlive a killed trainer."
    broken = start(script, "9:raise", async_envs=True).wait()
    assert (broken.code, group(broken.pid)) == (1, []) and 'raise RuntimeError("the toy broke")' in broken.err
    hung = start(script, "9:hang", async_envs=True)
    hung.wait_for("the toy hangs")
    interrupt_twice(hung)
    assert (hung.code, group(hung.pid)) == (75, []), hung.err
    assert start(script, async_envs=True).wait().code == 0
    assert same_weights(script.folder(), script.elsewhere().train(**settings(script)).folder), "Processes changed it."


def interrupt_twice(run):
    os.killpg(run.pid, signal.SIGINT)
    run.wait_for("Pausing")
    os.killpg(run.pid, signal.SIGINT)
    run.wait()


def ignore_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


def expect_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.mark.scripts("ppo_lunarlander", "fqf_atari")
def test_a_closed_terminal_pauses_and_a_second_ctrl_c_ends_it(script):
    assert start(script, f"100:{signal.SIGHUP:d}", expect_hangups).wait().code == 75
    checkpoint = (script.folder() / "checkpoint.pt").read_bytes()
    for fault in ("1:hang", "80:hang"):  # while it replays its environments, and afterwards
        hung = start(script, fault)
        hung.wait_for("the toy hangs")
        interrupt_twice(hung)
        assert (hung.code, (script.folder() / "checkpoint.pt").read_bytes()) == (75, checkpoint), hung.err
    assert start(script, f"100:{signal.SIGHUP:d}", ignore_hangups).wait().code == 0, "nohup was overruled."


@pytest.mark.scripts("ppo_lunarlander", "fqf_atari")
@pytest.mark.parametrize("damage", ["windows", "cut", "gone"])
def test_curves_are_whole_however_users_leave_them(script, damage, monkeypatch):
    path = script.pause(300, monkeypatch, **settings(script)) / "metrics.csv"
    text = path.read_bytes()
    if damage == "gone":
        path.unlink()
    else:
        path.write_bytes(text[: len(text) // 2] if damage == "cut" else b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"))
    found, whole = (curves(each.train(**settings(script)).folder) for each in (script, script.elsewhere()))
    assert found == whole


@pytest.mark.shared
def test_a_kill_in_the_final_evaluation_loses_no_training(script):
    assert start(script, f"evaluation:{signal.SIGKILL:d}", eval_every=0).wait().code == -9
    assert torch.load(script.folder() / "checkpoint.pt")["steps"] >= 480
    assert start(script, eval_every=0).wait().code == 0
    assert same_weights(script.folder(), script.elsewhere().train(**settings(script, eval_every=0)).folder)


def test_watching_changes_nothing(script):
    plain = script.train(**settings(script, eval_every=0, total_timesteps=240))
    changes = dict(eval_every=70, log_every=7, checkpoint_minutes=0.002, total_timesteps=240)
    watched = script.train(**settings(script, **changes))
    assert same_weights(plain.folder, watched.folder), (
        "Evaluation, logging or saving changed what was learned. Do they draw training's random numbers, or update a "
        "normaliser? Is a random generator unseeded?"
    )


@pytest.mark.shared
def test_environment_that_does_not_replay_gets_one_warning(script):
    flags = script.flags("Unseeded", total_timesteps=400)
    assert script.run([*flags, "--max-minutes", 1e-9]).code == 75
    resumed = script.run(flags)
    assert (resumed.code, resumed.err.count("did not replay")) == (0, 1), resumed.err


@pytest.mark.shared
def test_a_moved_run_goes_on_with_its_own_script(script, tmp_path):
    assert start(script, f"200:{signal.SIGTERM:d}").wait().code == 75
    script.log_dir = Path(shutil.move(script.log_dir, tmp_path / "moved é"))
    folder = script.folder()
    script.path = folder / "script.py"
    resumed = script.run(["--config", folder / "config.json"])
    assert resumed.code == 0, resumed.err
    assert script.folder() == folder and (folder / "result.json").exists()


REAL = {
    "ppo_lunarlander": dict(total_timesteps=900, num_steps=50),
    "ppo_recurrent": dict(total_timesteps=900, num_steps=48),
    "sac_her": dict(total_timesteps=240, env_id="gymnasium_robotics:FetchPush-v4"),
    "mbpo_reacher": dict(total_timesteps=240),
    "sac_mujoco": dict(total_timesteps=240),
    "td3_mujoco": dict(total_timesteps=240),
    "xqc_mujoco": dict(total_timesteps=240),
    "sac_multitask": dict(total_timesteps=400, env_id="reach-v3", horizon=40),
    "dqn_cartpole": dict(total_timesteps=240),
    "ddqn_metaworld": dict(total_timesteps=2400, num_envs=2, vary_positions=True, action_repeat=4, train_frequency=40),
}


@pytest.mark.scripts(*FLAT)
@pytest.mark.shared("ddqn_metaworld", "sac_mujoco", "sac_her")
def test_real_environment_in_mid_episode(script, monkeypatch):
    options = settings(script, eval_every=0, eval_episodes=1, eval_max_steps=20) | REAL[script.name]
    unbroken = script.train(None, **options, log_dir=str(script.log_dir.with_name("unbroken")))
    script.pause(0.7 * options["total_timesteps"], monkeypatch, None, **options)
    assert same_weights(script.train(None, **options).folder, unbroken.folder), LOST
