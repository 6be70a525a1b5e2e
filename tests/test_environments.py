"""Users' environments: their spaces, their habits and their mistakes."""

import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from gymnasium import spaces
from harness import ATARI, BOX, FLAT, ONE_OF_EACH, PPO, logged, same_weights
from test_resume import settings as stateful

NUMBERS = itertools.count()
PICTURE, VECTOR = spaces.Box(0, 255, (8, 8), np.uint8), spaces.Box(-1, 1, (2,))
BRIEF = {"total_timesteps": 160, "eval_episodes": 2}


class Plain(gym.Env):
    """Five steps that pay 1 each, in any spaces. It notes each action, and whether training sent it."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time, self.training = 0, seed >= 2**30
        return self.look(), {}

    def step(self, action):
        self.time += 1
        self.taken.append((action, self.training))
        return self.look(), self.pay(action), False, self.time == 5, {}

    def look(self):
        return self.observation_space.sample()

    def pay(self, action):
        return 1.0


def register(script, **parts):
    """The id and the class of a Plain with these parts, and otherwise the script's usual spaces."""
    box = script.name in BOX
    usual = {"observation_space": PICTURE if script.pixels else VECTOR, "taken": []}
    usual |= {"action_space": spaces.Box(-1, 1, (1,)) if box else spaces.Discrete(2)}
    name = f"Plain{next(NUMBERS)}"
    kind = type(name, (Plain,), usual | parts)
    gym.register(f"{name}-v0", (lambda **options: toys.WithGoal(kind(**options))) if script.name == "sac_her" else kind)
    return f"{name}-v0", kind


def some_box(rng):
    dtype = rng.choice(["float16", "float32", "float64", "int8", "uint8", "int32", "int64"])
    shape = [(), (1,), (3,), (2, 2)][rng.integers(4)]
    if "float" in dtype:
        low = rng.normal(size=shape) * 10.0 ** rng.integers(-3, 3)
        high = low + rng.random(shape) * 10.0 ** rng.integers(-2, 3)
    else:
        low = rng.integers(0 if dtype == "uint8" else -100, 100, shape)
        high = low + rng.integers(0, 20, shape)
    return spaces.Box(np.asarray(low, dtype), np.asarray(high, dtype), shape, dtype)


def some_choices(rng, kinds=3):
    dtype, shape = rng.choice(["int8", "int32", "int64"]), [(1,), (3,), (2, 2)][rng.integers(3)]
    return [
        spaces.Discrete(rng.integers(1, 6), start=rng.integers(-3, 4), dtype=dtype),
        spaces.MultiDiscrete(rng.integers(1, 5, shape), dtype, start=rng.integers(-3, 4, shape)),
        spaces.MultiBinary(shape),
    ][rng.integers(kinds)]


def some_observation(rng, depth=2):
    kind = rng.integers(4 if depth else 2)
    if kind < 2:
        return some_box(rng) if kind else some_choices(rng)
    parts = [some_observation(rng, depth - 1) for _ in range(rng.integers(1, 4))]
    return spaces.Tuple(parts) if kind == 2 else spaces.Dict({f"part{i}": part for i, part in enumerate(parts)})


def some_picture(rng):
    height, width = rng.integers(4, 40, 2).tolist()
    shape = [(height, width), (height, width, 1), (height, width, 3), (3, height, width)][rng.integers(4)]
    return spaces.Box(0, 255, shape, np.uint8)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.scripts(*FLAT, "ddqn_atari", "a2c_atari")
@pytest.mark.shared("sac_mujoco", "ddqn_metaworld", "dqn_cartpole")
def test_every_action_is_inside_its_space(script):
    for seed in range(8 if script.pixels else 24):
        rng = np.random.default_rng(seed)
        if script.pixels:
            observations, actions = some_picture(rng), some_choices(rng, kinds=1)
        elif script.name == "dqn_cartpole":
            observations, actions = some_observation(rng), some_choices(rng, kinds=1)
        else:
            choices = script.name == "ppo_lunarlander" and seed % 2
            observations, actions = some_observation(rng), some_choices(rng) if choices else some_box(rng)
        env_id, kind = register(script, observation_space=observations, action_space=actions)
        assert script.train(None, env_id=env_id, **BRIEF).result["returns"] == [5, 5], (observations, actions)
        assert {training for _, training in kind.taken} == {True, False}
        for action, _ in kind.taken:
            assert (action.dtype, action.shape, action in actions) == (actions.dtype, actions.shape, True), actions


@pytest.mark.scripts("ppo_lunarlander", *BOX)
def test_whole_number_actions_score_alike_in_training_and_evaluation(script):
    env_id, _ = register(script, action_space=spaces.Box(0, 3, (1,), np.int64), pay=lambda _, a: -abs(int(a[0]) - 2))
    changes = {
        "ddqn_metaworld": {"bins": 4},
    }.get(script.name, {"alpha": 0.1} if hasattr(script.args(), "alpha") else {})
    assert script.train(None, env_id=env_id, gamma=0.0, **changes).result["return_mean"] == 0


@pytest.mark.scripts("ddqn_atari")
@pytest.mark.parametrize("shape", [(30, 20, 3), (3, 30, 20)])
def test_a_picture_becomes_a_grey_square(script, shape):
    frame = np.zeros((30, 20, 3), np.uint8)
    frame[:15, :, 1] = 200  # The top half is green.
    frame = frame if shape[2] == 3 else frame.transpose(2, 0, 1)
    env_id, _ = register(script, observation_space=spaces.Box(0, 255, shape, np.uint8), look=lambda _: frame)
    (seen,), _ = script.module.make_env(script.args(None, env_id=env_id)).reset(seed=0)
    assert seen.tolist() == [[round(0.587 * 200)] * 8] * 4 + [[0] * 8] * 4


@pytest.mark.scripts(*ATARI)
@pytest.mark.shared
def test_a_repeated_action_is_one_step_with_all_its_rewards(script):
    run = script.train(None, env_id=register(script, pay=lambda *_: 1.0)[0], action_repeat=2, **BRIEF)
    assert set(logged(run.folder, "charts/episodic_length")) == set(run.result["lengths"]) == {3}
    assert set(logged(run.folder, "charts/episodic_return")) == set(run.result["returns"]) == {5}


@pytest.mark.scripts(*ONE_OF_EACH)
@pytest.mark.parametrize("reward", [np.ones(1), torch.ones(1), np.float32(1), True], ids=repr)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_reward_of_one_element(script, reward):
    run = script.train(None, env_id=register(script, pay=lambda *_: reward)[0], **BRIEF)
    assert set(logged(run.folder, "charts/episodic_return")) == set(run.result["returns"]) == {5}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_spaces_that_cannot_work_are_refused_with_what_to_do(script, capsys):
    cases = [
        ({"observation_space": spaces.Sequence(VECTOR)}, "Sequence"),
        ({"action_space": spaces.Dict(a=VECTOR)}, "ppo_lunarlander"),
    ]
    if script.name in ATARI:
        cases += [({"observation_space": spaces.Box(0, 1, (8, 8))}, "uint8")]
        cases += [({"look": lambda _: np.full((8, 8), 0.7, np.float32)}, "uint8")]
    else:
        cases += [({"observation_space": spaces.Dict(view=VECTOR, order=gym.Space())}, "['order']")]
    if script.name in (*PPO, *BOX):
        huge = [(np.inf, "float32"), (np.finfo("f").max, "float32"), (1e20, "float64"), (2**31 - 1, "int32")]
        cases += [({"action_space": spaces.Box(0, high, (1,), dtype)}, "bounds") for high, dtype in huge]
    for parts, advice in cases:
        code, error = script.main(script.flags(None, env_id=register(script, **parts)[0]), capsys)
        assert (code, advice in error, script.log_dir.exists()) == (2, True, False), f"{parts}: {error}"


@pytest.mark.scripts("ppo_lunarlander")
@pytest.mark.parametrize("method", ["__init__", "reset", "step"])
def test_a_bug_in_the_environment_keeps_its_traceback(script, method):
    with pytest.raises(ZeroDivisionError):
        script.module.main(script.flags(None, env_id=register(script, **{method: lambda *_, **__: 1 / 0})[0]))


@pytest.mark.scripts(*ONE_OF_EACH)
@pytest.mark.shared
def test_global_generators_give_one_result_and_an_exact_resume_or_a_warning(script, monkeypatch, capsys):
    def reseeding(self, *, seed=None, options=None):
        np.random.seed(seed)
        return Plain.reset(self, seed=seed)

    for parts in ({}, {"reset": reseeding}):
        env_id, _ = register(script, pay=lambda *_: random.random() + np.random.normal(), **parts)
        options = stateful(script, env_id=env_id)
        first, second = (script.elsewhere(name).train(None, **options) for name in "ab")
        assert same_weights(first.folder, second.folder) and first.result["returns"] == second.result["returns"]
        script.pause(240, monkeypatch, None, **options)
        capsys.readouterr()
        assert same_weights(script.train(None, **options).folder, first.folder) or "afresh" in capsys.readouterr().err


@pytest.mark.scripts("ppo_lunarlander")
def test_workers_draw_their_own_numbers_and_resume_exactly(script, monkeypatch, capsys):
    options = stateful(script, env_id=register(script, pay=lambda *_: np.random.normal())[0], async_envs=True)
    whole = script.elsewhere().train(None, **options)
    assert len(set(logged(whole.folder, "charts/episodic_return")[:3])) == 3
    script.pause(200, monkeypatch, None, **options)
    assert same_weights(script.train(None, **options).folder, whole.folder) and "warning" not in capsys.readouterr().err


@pytest.mark.shared
def test_cut_episodes_are_counted_and_named(script, capsys):
    assert script.train("ShortOrLong", total_timesteps=8, eval_max_steps=100).result["cut_episodes"] == 0
    assert "--eval-max-steps" not in capsys.readouterr().err
    assert script.train("ShortOrLong", total_timesteps=8, eval_max_steps=99).result["cut_episodes"] == 2
    assert "--eval-max-steps" in capsys.readouterr().err


@pytest.mark.scripts("ppo_lunarlander")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("pixel", "size", "fps"),
    [
        (np.array([255, 0, 0], np.int64), (48, 64), None),
        (np.array([1.0, 0, 0]), (48, 64), 10),
        (np.array([255.0, 0, 0], np.float32), (47, 63), 10),
        (np.array([255, 0, 0, 255], np.uint8), (48, 63), 10),
    ],
)
def test_any_frames_make_a_video_that_plays(script, pixel, size, fps):
    import imageio_ffmpeg

    metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
    env_id, _ = register(script, render=lambda _: np.tile(pixel, (*size, 1)), metadata=metadata)
    (video,) = script.train(None, env_id=env_id, capture_video=1, **BRIEF).folder.glob("videos/*.mp4")
    about, *frames = imageio_ffmpeg.read_frames(str(video))
    assert about["pix_fmt"].startswith("yuv420p") and len(frames) == 6
    assert np.abs(np.frombuffer(b"".join(frames), np.uint8).reshape(-1, 3) - np.array([255, 0, 0])).max() < 8
