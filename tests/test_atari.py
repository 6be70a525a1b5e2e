"""The real emulator."""

import copy
import csv
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import ATARI, ATARI_Q, ROOT, curves, load, logged, same_weights

pytestmark = pytest.mark.scripts(*ATARI)
SCREEN = {"screen_size": 24, "conv_strides": (8,), "frame_stack": 2, "eval_episodes": 1, "eval_max_steps": 10}
IDLE = SCREEN | {"eval_epsilon": 0.0, "fire_on_life_loss": False}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


@pytest.mark.parametrize(("env_id", "sticky"), [("PongNoFrameskip-v4", 0), ("ALE/Pong-v5", 0.25)])
@pytest.mark.parametrize("repeat", [1, 3])
@pytest.mark.shared
def test_four_frames_a_step(script, env_id, sticky, repeat):
    args = script.args(None, env_id=env_id, num_envs=1, action_repeat=repeat)
    assert script.module.emulator_options(args)["repeat_action_probability"] == sticky
    with closing(script.module.make_envs(args)) as envs:
        frames = [envs.ale.step(np.zeros(1, int))[-1]["episode_frame_number"][0] for _ in range(3)]
    assert np.diff(frames).tolist() == [4 * repeat] * 2, "16 frames a step means that frames are skipped twice."


@pytest.mark.shared
def test_policy_that_never_serves_returns_at_the_cap(script, monkeypatch):
    agent = script.agent(None, env_id="BreakoutNoFrameskip-v4", **IDLE | {"eval_max_steps": 400})
    monkeypatch.setattr(agent, "act", lambda _: np.zeros(1, int))
    scores = script.module.evaluate(agent.args, agent, 0)
    assert (scores["lengths"], scores["cut_episodes"]) == ([400], 1)


@pytest.mark.shared
@pytest.mark.parametrize(("env_id", "ends"), [("BreakoutNoFrameskip-v4", True), ("ALE/Breakout-v5", False)])
def test_a_lost_life_is_followed_by_a_serve_unless_actions_stick(script, env_id, ends):
    args = script.args(None, env_id=env_id, num_envs=1, **SCREEN)
    with closing(script.module.make_envs(args)) as envs, closing(script.module.make_env(args)) as env:
        env.reset(seed=0)
        steps = [envs.send(np.full(1, 2)) or envs.receive() for _ in range(500)]
        assert any(step.terminated[0] for step in steps) == ends == any(env.step(2)[2] for _ in range(500))
    assert {step.action[0] for step in steps} == {2}, "The serve is the game's doing, so the agent's action is stored."


@pytest.mark.scripts("fqf_atari")
def test_a_serve_that_is_due_outlasts_a_pause(script):
    args = script.args(None, env_id="BreakoutNoFrameskip-v4", num_envs=1, **SCREEN)
    with closing(script.module.make_envs(args)) as first, closing(script.module.make_envs(args)) as second:
        while first.infos[0]["lives"] == 5:
            first.send(np.full(1, 2)), first.receive()
        second.load_state_dict(copy.deepcopy(first.state_dict()))
        for envs in (first, second):
            envs.send(np.full(1, 2)), envs.receive()
        assert first.histories == second.histories and first.histories[0][-1] == 1


@pytest.mark.slow
@pytest.mark.scripts("fqf_atari")
def test_an_idle_game_is_counted_as_cut_at_the_usual_limit(script, monkeypatch):
    agent = script.agent(None, env_id="BreakoutNoFrameskip-v4", **IDLE | {"eval_max_steps": 27_000})
    monkeypatch.setattr(type(agent), "act", lambda *_: np.zeros(1, int))
    scores = script.module.evaluate(agent.args, agent, 0)
    assert (scores["lengths"], scores["cut_episodes"]) == ([27_000], 1)


@pytest.mark.scripts("fqf_atari")
@pytest.mark.parametrize("env_id", ["PongNoFrameskip-v4", *slow("BreakoutNoFrameskip-v4", "ALE/Seaquest-v5")])
def test_no_evaluation_start_repeats_until_all_are_used(script, env_id):
    with closing(script.module.make_env(script.args(None, env_id=env_id, **SCREEN), evaluation=True)) as env:
        starts = set()
        for seed in range(10_000, 10_029):
            env.reset(seed=seed)
            starts.add(int(env.unwrapped.outputs[0][1]["episode_frame_number"][0]))
    assert len(starts) == 29


@pytest.mark.shared
def test_steps_and_lives_of_real_games(script):
    args, rng = script.args(None, env_id="ALE/Breakout-v5", num_envs=1, **SCREEN), np.random.default_rng(0)
    with closing(script.module.make_envs(args)) as envs:
        terminals = 0
        while True:
            envs.send(rng.integers(4, size=1))
            step = envs.receive()
            terminals += script.module.learning_signal(args, step)[1][0]
            assert np.array_equal(step.observation[0, 1], step.next_observation[0, 0]), "A stack crosses a reset."
            if step.terminated[0]:
                break
        assert terminals == 5 and not envs.observations[0, 0].any(), "A game is five lives, and only then a reset."


@pytest.mark.cpu
@pytest.mark.shared
def test_exact_resume_across_reseeding(script, monkeypatch):
    monkeypatch.setattr(script.module.Emulators, "RESEED_AFTER", 70)
    options = SCREEN | {"env_id": "ALE/Breakout-v5", "num_envs": 3, "total_timesteps": 1500}
    if script.name in ATARI_Q:
        options |= {"prioritized": True, "noisy": True, "n_step": 3, "train_frequency": 30, "batch_size": 8}
        options |= {"learning_starts": 900}
    unbroken = script.train(None, **options, log_dir=str(script.log_dir.with_name("unbroken")))
    script.pause(1200, monkeypatch, None, **options)
    resumed = script.train(None, **options)
    assert same_weights(resumed.folder, unbroken.folder) and curves(resumed.folder) == curves(unbroken.folder)


@pytest.mark.scripts("fqf_atari")
@pytest.mark.parametrize("game", ["Breakout", *slow("Seaquest", "Pong", "SpaceInvaders")])
def test_emulators_restore_with_sticky_actions(script, game, monkeypatch, capsys):
    monkeypatch.setattr(script.module.Emulators, "RESEED_AFTER", 100)
    options = {"env_id": f"ALE/{game}-v5", "num_envs": 3, "env_kwargs": {"max_num_frames_per_episode": 290}}
    args, actions = script.args(None, **options, screen_size=42), np.random.default_rng(0).integers(4, size=(330, 3))
    with closing(script.module.make_envs(args)) as first, closing(script.module.make_envs(args)) as second:
        for time, action in enumerate(actions[:240]):
            if time == 30:  # Put one emulator out of step with the others.
                first.histories[1].clear()
                first.reseed(1)
            first.send(action), first.receive()
        assert len({len(history) for history in first.histories}) > 1, "the replays should need staggering"
        state = first.state_dict()
        second.load_state_dict(
            state | {"seeds": list(state["seeds"]), "histories": list(map(list, state["histories"]))}
        )
        for action in actions[240:]:
            first.send(action), second.send(action)
            np.testing.assert_equal(first.receive(), second.receive())
    assert "warning" not in capsys.readouterr().err


@pytest.mark.shared("a2c_atari", "pqn_atari")
def test_bf16_learns(script):
    result = script.train("Bits", precision="bf16", gamma=0.5, eval_epsilon=0.0).result
    assert result["return_mean"] == 10


@pytest.mark.cpu
@pytest.mark.skipif(not load(ROOT / "algos" / "fqf_atari.py").CPU.get("avx512_bf16"), reason="this CPU has no bfloat16")
@pytest.mark.shared
def test_wide_layers_multiply_in_float32(script):
    agent = script.agent(hidden_size=4096)
    weight = max(agent.parameters(), key=torch.numel).detach()
    inputs = torch.randn(64, weight.shape[1])
    with script.module.torch_settings(agent.args):
        script.module.tune_cpu(agent)
        error = (inputs @ weight.T - inputs.double() @ weight.double().T).abs().max()
    assert error < 1e-4, "With --precision fp32, products were rounded to bfloat16."


@pytest.mark.scripts("fqf_atari")
def test_an_id_means_what_it_is_registered_with(script):
    def registered(name, **keywords):
        gym.register_envs(script.module.ale_py)
        keywords = gym.spec("ALE/Breakout-v5").kwargs | keywords
        gym.register(f"{name}-v0", "ale_py.env:AtariEnv", kwargs=keywords)
        return script.args(None, env_id=f"{name}-v0", num_envs=1, **SCREEN)

    def frames_of_steps(args):
        with closing(script.module.make_env(args)) as env:
            env.reset(seed=0)
            return set(np.diff([env.step(0)[4]["episode_frame_number"] for _ in range(30)]).tolist())

    args = registered("Short", full_action_space=True, max_num_frames_per_episode=80)
    agent = script.module.prepare(args)[1]
    assert agent.spaces == {"num_actions": 18}
    assert script.module.evaluate(replace(args, eval_max_steps=100), agent, 0)["lengths"][0] <= 20
    assert frames_of_steps(script.args(None, env_id="Breakout-v4", **SCREEN)) == {2, 3, 4}
    by_flag = script.args(None, env_id="BreakoutNoFrameskip-v4", env_kwargs={"mode": 8, "difficulty": 1}, **SCREEN)
    for args in (registered("Hard", mode=8, difficulty=1), by_flag):
        with closing(script.module.make_env(args)) as env:
            assert (env.unwrapped._game_mode, env.unwrapped._game_difficulty) == (8, 1)
        assert frames_of_steps(args) == {4}


@pytest.mark.scripts("fqf_atari")
def test_a_frame_limit_is_no_lost_life(script):
    """The game is cut with a bonus life in hand, so the next one starts with fewer."""
    args = script.args(None, env_id="ALE/Breakout-v5", env_kwargs={"max_num_frames_per_episode": 40}, num_envs=1)
    with closing(script.module.make_envs(args)) as envs:
        recv, starts = envs.ale.recv, []

        def with_bonus():
            *outcome, truncated, info = recv()
            return *outcome, truncated, info | {"lives": info["lives"] + ~truncated}

        envs.ale.recv = with_bonus
        for _ in range(25):
            envs.send(np.zeros(1, int))
            step = envs.receive()
            assert not script.module.learning_signal(args, step)[1].any()
            assert envs.infos[0]["episode_start"] == step.truncated[0] and not step.next_info[0]["episode_start"]
            starts.append(step.truncated[0])
    assert sum(starts) >= 2


@pytest.mark.shipped
@pytest.mark.scripts("fqf_atari", "a2c_atari")
def test_a_wrapper_reaches_training_but_not_the_score(script, monkeypatch):
    wrapper = "    env = gym.wrappers.TransformReward(env, lambda reward: reward + 100)\n"
    wrapped, rewards = script.edited(("    # Add wrappers here.\n", wrapper)), []
    signal = wrapped.module.learning_signal
    monkeypatch.setattr(
        wrapped.module, "learning_signal", lambda a, step: rewards.extend(step.reward) or signal(a, step)
    )
    options = {"env_id": "PongNoFrameskip-v4", "env_kwargs": {"max_num_frames_per_episode": 100}, "num_envs": 1}
    run = wrapped.train(None, **options, total_timesteps=60, **SCREEN)
    assert set(rewards) == {100} and set(logged(run.folder, "charts/episodic_return")) == {0}
    assert run.result["returns"] == [0]


@pytest.mark.shared("a2c_atari")
def test_a_real_game_is_logged_unclipped(script, monkeypatch):
    steps, record = [], script.module.Run.record
    monkeypatch.setattr(script.module.Run, "record", lambda run, step: steps.append(step) or record(run, step))
    options = {"env_id": "SpaceInvadersNoFrameskip-v4", "env_kwargs": {"max_num_frames_per_episode": 800}}
    run = script.train(None, **options, num_envs=1, total_timesteps=220, clip_rewards=True, **SCREEN)
    end = [step.truncated[0] or step.terminated[0] for step in steps].index(True)
    rewards = [step.reward[0] for step in steps[: end + 1]]
    assert max(rewards) >= 5 and logged(run.folder, "charts/episodic_return") == [sum(rewards)], (
        "An invader is worth 5 or more, and training's score must be the game's own."
    )


@pytest.mark.shared
def test_games_score_as_they_do_alone(script):
    options = SCREEN | {"eval_episodes": 3, "eval_max_steps": 400, "eval_epsilon": 0.5}
    agent = script.agent(None, env_id="ALE/Breakout-v5", **options)
    together = script.module.evaluate(agent.args, agent, 7)
    alone = [script.module.evaluate(replace(agent.args, eval_episodes=1), agent, seed) for seed in (7, 8, 9)]
    assert len(set(together["lengths"])) > 1
    for key in ("returns", "lengths"):
        assert together[key] == [each[key][0] for each in alone]


FULL_REPLAY = """
import resource, runpy, sys
import numpy as np
script = runpy.run_path(sys.argv[1])
build = script["Replay"].__init__

def build_and_fill(replay, args):  # as a million steps of random play would have
    build(replay, args)
    envs, frames = script["make_envs"](args), []
    for action in np.random.default_rng(0).integers(4, size=(2000, 1)):
        envs.send(action)
        frames.append(envs.receive().observation[0, -1])
    for slots in np.arange(args.buffer_size).reshape(-1, len(frames)):
        replay.frames[slots] = np.array(frames)

if sys.argv[2] == "fill":
    script["Replay"].__init__ = build_and_fill
code = script["main"](sys.argv[3:])
print(code, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
@pytest.mark.scripts("fqf_atari")
@pytest.mark.parametrize(("game", "most"), [("Pong", 1e9), ("Breakout", 1e9), ("UpNDown", 2.9e9)])
def test_full_replay_is_small_and_saved_without_a_copy(script, game, most):
    flags = ["--log-dir", script.log_dir, "--max-minutes", "0.01", "--env-id", f"{game}NoFrameskip-v4"]
    for mode in ("fill", "resume"):
        run = subprocess.run([sys.executable, "-c", FULL_REPLAY, script.path, mode, *flags], capture_output=True)
        code, peak = map(int, run.stdout.split())
        stored = (script.folder() / "checkpoint.pt").stat().st_size
        print(f"{game}, {mode}: peak {peak / 1e9:.2f} GB, checkpoint {stored / 1e9:.2f} GB")
        mapped = stored * (mode == "resume")  # The peak counts the file's pages, which the system can drop.
        assert code == 75 and 2e8 < stored < most and peak < stored + mapped + 1e9
    (script.folder() / "checkpoint.pt").unlink()


with (ROOT / "benchmark" / "atari_scores.csv").open() as file:
    GAMES = [row["game"].title().replace("_", "") for row in csv.DictReader(file)]


@pytest.mark.slow
@pytest.mark.parametrize("game", GAMES)
@pytest.mark.parametrize("form", ["{}NoFrameskip-v4", "ALE/{}-v5"])
def test_every_game_starts_learns_and_evaluates(script, game, form):
    options = {"learning_starts": 8, "batch_size": 4} if script.name in ATARI_Q else {}
    run = script.train(None, env_id=form.format(game), num_envs=1, total_timesteps=30, **SCREEN, **options)
    assert run.result["lengths"] == [10] and any(tag.startswith("losses/") for _, tag, _ in curves(run.folder))
