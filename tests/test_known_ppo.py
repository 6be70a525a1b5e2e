"""Known answers for PPO and A2C."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from harness import FLAT, logged

pytestmark = pytest.mark.scripts("ppo_lunarlander")
both = pytest.mark.scripts("ppo_lunarlander", "ppo_atari")


def batch_of(script, *columns):
    """Without masks."""
    return script.module.Batch(*columns, *[None] * (len(script.module.Batch._fields) - len(columns)))


@both
def test_clipped_objective(script):
    ratios, advantages = torch.tensor([1.5, 0.5, 1.5, 0.5, 1.1]), torch.tensor([1.0, 1.0, -1.0, -1.0, 2.0])
    found = script.module.clipped_objective(ratios, advantages, 0.2).tolist()
    assert found == pytest.approx([1.2, 0.5, -1.5, -0.8, 2.2]), "Clipping must cap gains, and never cap losses."


@both
def test_one_sample_minibatch(script):
    try:
        script.train(num_envs=1, num_steps=5, minibatch_size=4, total_timesteps=20)
    except FloatingPointError, AssertionError:
        raise AssertionError("A minibatch of one has no deviation to normalise its advantage by.") from None


@both
def test_value_clipping(script):
    agent = script.agent(clip_vloss=True)
    inputs = torch.zeros((1, 1, 8, 8) if script.pixels else (1, 8))  # a new critic values these at 0
    batch = batch_of(script, inputs, torch.zeros(1).long(), torch.zeros(1), torch.tensor([-1.0]), torch.tensor([1.5]))
    loss = script.module.compute_loss(agent.args, agent, batch)[1]["value_loss"]
    assert loss.item() == pytest.approx(1.3**2), "A value that moved from -1 toward 0.5 counts as -0.8."


@both
def test_target_kl_ends_the_passes(script, monkeypatch):
    calls, compute_loss = [], script.module.compute_loss
    monkeypatch.setattr(script.module, "compute_loss", lambda *inputs: calls.append(1) or compute_loss(*inputs))
    for target_kl, expected in ((1e-12, 2), (1e3, 8)):
        calls.clear()
        script.train(total_timesteps=128, num_steps=32, minibatch_size=64, update_epochs=4, target_kl=target_kl)
        assert len(calls) == expected, "--target-kl must end the epochs early, and only when it is exceeded."


class Offset(toys.Bits):
    def __init__(self, **options):
        super().__init__(**options)
        self.action_space = gym.spaces.Discrete(2, start=-5)

    def play(self, choice):
        return super().play(choice + 5)


def test_discrete_actions_that_do_not_start_at_zero(script):
    assert script.train("Offset", gamma=0.5).result["return_mean"] == 10


@pytest.mark.scripts("ppo_lunarlander", "a2c_atari", "ppo_atari")
def test_sampling_follows_the_softmax(script):
    torch.manual_seed(0)
    drawn = script.module.draw(torch.tensor([0.1, 0.2, 0.7]).log().expand(20_000, 3))
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0.1, 0.2, 0.7], abs=0.01), (
        "Sampled actions do not follow the policy's probabilities."
    )


@pytest.mark.scripts("ppo_lunarlander", "a2c_atari", "ppo_atari")
def test_entropy_bonus_keeps_the_policy_open(script):
    run = script.train("Bits", gamma=0.0, ent_coef=5.0, total_timesteps=2560)
    assert logged(run.folder, "losses/entropy")[-1] > 0.9 * math.log(2), "The entropy bonus has the wrong sign."


def test_a_state_has_one_value_while_the_normaliser_moves(script):
    class Steps(list):
        step, record = 0, list.append

    agent, steps = script.agent(normalize_observations=True, gae_lambda=1.0, num_envs=1, num_steps=60), Steps()
    rollout = script.module.collect(agent.args, agent, script.module.Envs(agent.args), steps, np.zeros(1))
    expected, checked = math.nan, 0
    for step, found in reversed(list(zip(steps, rollout.advantage + rollout.value, strict=True))):
        expected = step.reward[0] + (0 if step.terminated[0] else math.nan if step.truncated[0] else 0.9 * expected)
        if math.isfinite(expected):
            checked += 1
            assert found.item() == pytest.approx(expected, abs=1e-4), (
                "With lambda 1, advantage plus value is the plain return. Are values and next values normalised alike?"
            )
    assert checked > 10


def test_logged_diagnostics(script):
    agent = script.agent()
    old = torch.tensor([0.5, 0.45, 0.3, 0.9]).log()  # a new actor gives 0.5 to each action
    batch = batch_of(script, torch.zeros(4, 8), torch.zeros(4).long(), old, torch.zeros(4), torch.randn(4))
    assert script.module.compute_loss(agent.args, agent, batch)[1]["clipfrac"] == 0.5
    run = script.train("Loop", log_every=128)
    assert logged(run.folder, "losses/explained_variance")[-1] > 0.99, "This toy's values can be learned exactly."
    assert logged(run.folder, "charts/learning_rate")[:2] == pytest.approx([1e-2, 1e-2 * (1 - 128 / 5120)])


class Dials(toys.Toy):
    """Pays for each part of the action that equals the wanted one."""

    def __init__(self, wanted, binary=False, **options):
        super().__init__(**options)
        self.wanted, spaces = wanted, gym.spaces
        self.action_space = spaces.MultiBinary(3) if binary else spaces.MultiDiscrete([2, 5, 3], start=[0, -2, 7])

    def step(self, action):
        assert self.action_space.contains(action)
        return self.look(), float(np.sum(action == self.wanted)), True, False, {}


@pytest.mark.parametrize("options", [{"wanted": [1, -1, 9]}, {"wanted": [1, 0, 1], "binary": True}])
def test_several_choices_at_once(script, options):
    run = script.train("Dials", options, total_timesteps=1280, log_every=128, ent_coef=0.0)
    assert run.result["return_mean"] == 3, "Each dimension should learn its own best choice."
    agent = script.agent("Dials", options)
    entropy = agent.policy(torch.zeros(1, 8), None).entropy().item()
    assert entropy == pytest.approx(math.log(8 if "binary" in options else 30))


@pytest.mark.scripts(*FLAT)
def test_adam_is_torchs_adamw(script):
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0, 3.0])) for _ in range(2))
    options = {"eps": 1e-3, "betas": (0.5, 0.8), "weight_decay": 0.3}
    optimizer, reference = script.module.Adam([ours], 0.1, **options), torch.optim.AdamW([theirs], 0.1, **options)
    for _ in range(10):
        optimizer.minimize(ours.pow(4).sum())
        reference.zero_grad()
        theirs.pow(4).sum().backward()
        reference.step()
    assert torch.allclose(ours, theirs, atol=1e-5)


@pytest.mark.scripts("ppo_lunarlander")
def test_the_entropy_boost_holds_the_policy_open_only_at_first(script):
    def entropies(boost):
        return logged(script.train("Bits", gamma=0.0, ent_boost=boost, log_every=128).folder, "losses/entropy")

    plain, boosted = entropies(0.0), entropies(5.0)
    assert plain[5] < 0.4 and boosted[5] > 0.6 and boosted[-1] < 0.2
