"""Known answers for XQC's critic, which the multi-task script shares."""

import copy

import pytest
import torch
from harness import XQC, logged
from test_known_actor_critic import Still
from torch import nn

pytestmark = pytest.mark.scripts(*XQC)
one_script = pytest.mark.shared("xqc_mujoco")
IDEAS = {"batch_norm": True, "weight_norm": True, "categorical": True, "value_range": 4.0, "num_atoms": 9}


def random_batch(script, agent, rows=64):
    """The next observations lie 10 above the first ones, but for the last number, which may name a task."""
    states = torch.randn(rows, agent.observation_size).index_fill(1, torch.tensor([-1]), 1)
    following = (states + 10).index_fill(1, torch.tensor([-1]), 1)
    return script.module.Batch(states, torch.zeros(rows, 1), torch.ones(rows), torch.full((rows,), 0.9), following)


def test_batch_norm_is_torchs(script):
    ours, theirs = script.module.BatchNorm(script.args(batch_norm_momentum=0.3), 2, 3), nn.BatchNorm1d(6, 1e-3, 0.3)
    for of_batch in (True, True, False):
        inputs = 5 + 3 * torch.randn(2, 4000, 3)
        expected = theirs.train(of_batch)(torch.cat([*inputs], dim=1))
        assert torch.allclose(torch.cat([*ours(inputs, of_batch)], dim=1), expected, atol=2e-3)


def test_the_critics_statistics_cover_both_steps_and_the_actors_update_leaves_them(script):
    agent = script.agent(**IDEAS, batch_norm_momentum=1.0)
    target, batch = copy.deepcopy(agent), random_batch(script, agent)
    optimizers = dict.fromkeys(["critics", "actor", "alpha"], Still())
    script.module.update_critics(agent.args, agent, target, optimizers, batch)
    assert not agent.actor.norms[0].mean.any(), "The next action is drawn on the running statistics."
    script.module.update_actor(agent.args, agent, target, optimizers, batch)
    first = batch.observation[:, 0].mean().item()
    assert agent.actor.norms[0].mean[0, 0, 0].item() == pytest.approx(first, abs=1e-5)
    for critics in (agent.critics, target.critics):
        assert critics.norms[0].mean[:, 0, 0].tolist() == pytest.approx([first + 5] * 2, abs=1e-4)


def test_the_target_is_the_whole_distribution_with_the_lower_mean(script):
    """On atoms -4 to 4, the first critic is sure of 2. The second has -2 and 4 alike, whose mean is lower."""
    agent = script.agent(**IDEAS)
    logits = torch.full((2, 3, 9), -100.0)
    logits[0, :, 6] = logits[1, :, 2] = logits[1, :, 8] = 0
    batch = script.module.Batch(None, None, torch.tensor([0.25, 3.0, -1.5]), torch.tensor([0.5, 1.0, 0.0]), None)
    targets = script.module.soft_target(agent, batch, logits, torch.tensor([2.0, 0.0, 7.0]))
    expected = torch.zeros(3, 9)
    expected[0, [4, 5, 7, 8]] = torch.tensor([3, 1, 3, 1]) / 8  # 0.25 and 3.25
    expected[1, [5, 8]] = 0.5  # 1, and 7 cut to 4
    expected[2, [2, 3]] = 0.5  # -1.5 at an episode's end
    assert torch.allclose(targets, expected, atol=1e-6)


def test_weights_keep_length_one_and_acting_needs_no_batch(script):
    agent = script.train(**IDEAS, total_timesteps=200).agent
    for weight in (*agent.actor.weights, *agent.critics.weights):
        assert torch.allclose(weight.norm(dim=1), torch.ones(()), atol=1e-5)
    rows, before = random_batch(script, agent).observation.numpy(), copy.deepcopy(agent.train().state_dict())
    assert agent.act(rows[:1]) == pytest.approx(agent.act(rows)[:1], abs=1e-5)
    assert agent.value(rows[:1]) == pytest.approx(agent.value(rows)[:1], abs=1e-5)
    assert all(torch.equal(value, before[name]) for name, value in agent.state_dict().items())


@pytest.mark.scripts("xqc_mujoco")
@pytest.mark.parametrize("off", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in list(IDEAS)[:3])])
def test_it_learns_with_each_idea_and_without(script, off):
    run = script.train("Bits", **IDEAS | {"gamma": 0.5} | ({off: False} if off else {}))
    assert run.result["return_mean"] == 10


@one_script
def test_a_short_time_limit_leaves_the_values_within_the_atoms(script):
    run = script.train("Constant", **IDEAS | {"value_range": None, "num_atoms": 21}, normalize_rewards=True)
    assert run.value() == pytest.approx(10, rel=0.06)


def test_atoms_without_a_normaliser_need_a_range(script):
    with pytest.raises(script.module.BadInput, match="--value-range"):
        script.agent(categorical=True, value_range=None, normalize_rewards=False)


@one_script
def test_the_temperature_brings_the_entropy_to_its_target(script):
    run = script.train("Bits", gamma=0.5, initial_alpha=1.0, entropy_per_action=-0.2)
    assert sum(logged(run.folder, "losses/entropy")[-4:]) / 4 == pytest.approx(-0.2, abs=0.15)


@pytest.mark.scripts("xqc_mujoco")
@pytest.mark.parametrize(("env_id", "gamma"), [("Reacher-v5", 0.95), ("Pendulum-v1", 0.975), ("Hopper-v5", 0.99)])
def test_gamma_follows_the_time_limit(script, env_id, gamma):
    short = {"total_timesteps": 108, "eval_episodes": 1, "eval_max_steps": 1}
    run = script.train(None, env_id=env_id, gamma=None, max_gamma=0.99, **short)
    assert logged(run.folder, "charts/gamma")[-1] == pytest.approx(gamma) and run.agent.args.gamma is None
