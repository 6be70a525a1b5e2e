"""Known answers for action masks. The toys raise an error on any forbidden action, in training and in evaluation."""

import gymnasium as gym
import numpy as np
import pytest
import toys
from harness import PPO, logged, same_weights

from onefile_rl import check

pytestmark = pytest.mark.scripts(*PPO, "dqn_cartpole")
MASKS = {"action_masks": True}


class Forbidden(toys.Toy):
    """Three actions that pay 0, 1 and 2, and one state. On each step, a random one of the last two is forbidden.

    `way` says where the mask is. It is one array, which is changed in place.
    """

    way, start = "info", 0

    def __init__(self, **options):
        super().__init__(**options)
        self.action_space, self.allowed = gym.spaces.Discrete(3, start=self.start), np.ones(3, np.int8)
        if self.way == "method":
            self.action_masks = lambda: self.allowed.tolist()

    def begin(self):
        self.state, self.allowed[:] = 0, 1
        self.allowed[1 + self.np_random.integers(2)] = 0
        self.info = {"action_mask": self.allowed} if self.way == "info" else {}

    def play(self, choice):
        assert self.allowed[choice - self.start], "a forbidden action was taken"
        self.begin()
        return float(choice - self.start), False, self.time == 4


@pytest.mark.parametrize("options", [{}, {"way": "method", "start": -4}], ids=["info", "method"])
def test_the_best_allowed_action_is_taken_and_no_other(script, options):
    run = script.train("Forbidden", options, **MASKS, gamma=0.0, total_timesteps=1280)
    infos = [{"action_mask": mask, "episode_start": True} for mask in ([1, 1, 0], [1, 0, 1], [1, 0, 0])]
    start = 0 if script.name == "dqn_cartpole" else options.get("start", 0)  # DQN's `make_env` counts from 0.
    assert (run.agent.act(run.observations(0, 0, 0), infos) - start).tolist() == [1, 2, 0]


@pytest.mark.scripts("dqn_cartpole")
@pytest.mark.parametrize("double_q", [False, True])
def test_a_target_takes_the_best_allowed_action(script, double_q):
    run = script.train("Forbidden", **MASKS, double_q=double_q, dueling=double_q)
    value = run.agent.value(run.observations(0), [{"action_mask": [1, 1, 1]}])
    assert value == pytest.approx(2 + 9 * 1.5, abs=0.6), "Near 20, targets count on an action that may be forbidden."


@pytest.mark.scripts(*PPO)
def test_the_update_sees_the_policy_that_acted(script):
    run = script.train("Forbidden", **MASKS, learning_rate=0.0, total_timesteps=128)
    assert logged(run.folder, "losses/approx_kl") == pytest.approx([0], abs=1e-6), "No weight moved, so no ratio may."
    assert logged(run.folder, "losses/entropy") == pytest.approx([np.log(2)], abs=1e-3), "Two actions are allowed."


class Switches(toys.Toy):
    """Pays the sum of its choices. In each dimension, a random one is forbidden."""

    def __init__(self, binary, **options):
        super().__init__(**options)
        self.counts, self.binary = [2, 2] if binary else [2, 4, 3], binary
        self.action_space = gym.spaces.MultiBinary(2) if binary else gym.spaces.MultiDiscrete(self.counts)

    def begin(self):
        self.state, self.masks = 0, tuple(np.arange(count) != self.np_random.integers(count) for count in self.counts)
        self.info = {"action_mask": np.concatenate(self.masks) if self.binary else self.masks}

    def step(self, action):
        assert all(mask[choice] for mask, choice in zip(self.masks, action, strict=True)), (
            "a forbidden action was taken"
        )
        missed = sum(np.flatnonzero(mask)[-1] for mask in self.masks) - action.sum()
        return self.look(), -float(missed), True, False, {}


@pytest.mark.scripts(*PPO)
@pytest.mark.parametrize("binary", [False, True])
def test_masks_for_several_choices_at_once(script, binary):
    run = script.train("Switches", {"binary": binary}, **MASKS, total_timesteps=1280, eval_episodes=30)
    assert run.result["return_mean"] == 0


class BadMask(toys.Constant):
    """From its second step, the mask is `mask`. Episodes have `length` steps."""

    def begin(self):
        self.state, self.info = 0, {"action_mask": [1, 1]}

    def play(self, choice):
        if self.time == 2:
            self.info = {"action_mask": self.mask} if self.mask else {}
        return super().play(choice)


@pytest.mark.shared("dqn_cartpole")
@pytest.mark.parametrize(("mask", "cause"), [(None, "`action_masks()`"), ([0, 0], "allows nothing"), ([1], "1 flags")])
def test_a_bad_mask_is_refused_unless_the_episode_has_terminated(script, capsys, mask, cause):
    code, error = script.main(script.flags("BadMask", {"mask": mask}, **MASKS), capsys)
    assert (code, cause in error) == (2, True), error
    script.train("BadMask", {"mask": mask, "length": 2, "ends": True}, **MASKS, total_timesteps=128)


@pytest.mark.scripts("ppo_lunarlander")
def test_a_box_has_no_masks(script, capsys):
    code, error = script.main(script.flags("Walk", {"box": True}, **MASKS), capsys)
    assert (code, "needs Discrete" in error) == (2, True)


def test_a_masked_run_resumes_exactly_and_its_model_needs_masks(script, monkeypatch, capsys):
    options = MASKS | {"total_timesteps": 384}
    whole = script.elsewhere().train("Forbidden", **options)
    script.pause(150, monkeypatch, "Forbidden", **options)
    assert same_weights(script.train("Forbidden", **options).folder, whole.folder)
    code, error = script.main([*script.flags("Forbidden"), "--init-from", whole.folder / "model.pt"], capsys)
    assert (code, "action_masks" in error) == (2, True)
    with pytest.raises(script.module.BadInput, match="needs `infos`"):
        whole.agent.act(whole.observations(0))


@pytest.mark.shipped
@pytest.mark.scripts("ppo_lunarlander")
def test_check_obeys_masks_and_names_unused_ones(script, capsys, monkeypatch):
    monkeypatch.setattr(check, "load_script", lambda _: script.module)
    for toy, options in (("Forbidden", {"start": 2}), ("Switches", {"binary": False}), ("Switches", {"binary": True})):
        check.try_environment(script.path, script.flags(toy, options, **MASKS))
    assert "mask" not in capsys.readouterr().err
    check.try_environment(script.path, ["--env-id", "Taxi-v4"])
    assert "Add --action-masks" in capsys.readouterr().err
