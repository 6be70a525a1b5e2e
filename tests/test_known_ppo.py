"""Known answers for PPO and A2C."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from harness import logged

pytestmark = pytest.mark.scripts("ppo_lunarlander")


def test_clipped_objective(script):
    ratios, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1]), torch.tensor([1.0, 1.0, -1.0, -1.0, 2.0])
    found = script.module.clipped_objective(ratios, advantages, 0.2).tolist()
    assert found == pytest.approx([1.2, 0.5, -1.5, -0.8, 2.2]), "Clipping must cap gains, and never cap losses."


def test_one_sample_minibatch(script):
    try:
        script.train(num_envs=1, num_steps=5, minibatch_size=4, total_timesteps=20)
    except FloatingPointError:
        raise AssertionError("A minibatch of one has no deviation to normalise its advantage by.") from None


def test_value_clipping(script):
    agent = script.agent(clip_vloss=True)
    inputs = torch.zeros(1, 8)  # a new critic values these at 0
    batch = script.module.Batch(
        inputs, torch.zeros(1).long(), torch.zeros(1), torch.tensor([-1.0]), torch.tensor([1.5])
    )
    loss = script.module.compute_loss(agent.args, agent, batch)[1]["value_loss"]
    assert loss.item() == pytest.approx(1.3**2), "A value that moved from -1 toward 0.5 counts as -0.8."


def test_target_kl_ends_the_passes(script, monkeypatch):
    calls, update = [], script.module.update
    monkeypatch.setattr(script.module, "update", lambda *inputs: calls.append(1) or update(*inputs))
    for target_kl, expected in ((1e-12, 2), (1e3, 8)):
        calls.clear()
        script.train(total_timesteps=128, target_kl=target_kl)
        assert len(calls) == expected, "--target-kl must end the epochs early, and only when it is exceeded."


def test_reward_normalisation_removes_the_scale(script):
    values = [script.train("Constant", {"reward": reward}, normalize_rewards=True).value() for reward in (1.0, 100.0)]
    deviation = np.cumsum(0.9 ** np.arange(5)).std()
    assert values == pytest.approx([10 / deviation] * 2, abs=0.5), (
        "Normalised rewards must be divided by the deviation of the discounted return."
    )


class Offset(toys.Bits):
    def __init__(self, **options):
        super().__init__(**options)
        self.action_space = gym.spaces.Discrete(2, start=-5)

    def play(self, choice):
        return super().play(choice + 5)


def test_discrete_actions_that_do_not_start_at_zero(script):
    assert script.train("Offset", gamma=0.5).result["return_mean"] == 10


@pytest.mark.scripts("ppo_lunarlander", "a2c_atari")
def test_sampling_follows_the_softmax(script):
    torch.manual_seed(0)
    drawn = script.module.draw(torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3))
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01), (
        "Sampled actions do not follow the policy's probabilities."
    )


@pytest.mark.scripts("ppo_lunarlander", "a2c_atari")
def test_entropy_bonus_keeps_the_policy_open(script):
    run = script.train("Bits", gamma=0.0, ent_coef=5.0, total_timesteps=2560)
    assert logged(run.folder, "losses/entropy")[-1] > 0.9 * math.log(2), "The entropy bonus has the wrong sign."
