"""Known answers for SAC and TD3."""

import copy

import pytest
import torch
from harness import ACTOR_CRITIC, same_weights

pytestmark = pytest.mark.scripts(*ACTOR_CRITIC)


class Still:
    """An optimiser that takes no step."""

    def minimize(self, loss):
        pass


def set_critics(agent, values):
    agent.critics[-1].weight.data.zero_()
    agent.critics[-1].bias.data.copy_(torch.tensor(values).view(-1, 1, 1))


def test_the_target_is_the_lower_target_critic(script):
    agent = script.agent()
    target, states = copy.deepcopy(agent), torch.zeros(1, 8)
    set_critics(agent, [0.0, 0.0])
    set_critics(target, [3.0, 2.0])
    batch = script.module.Batch(states, torch.zeros(1, 1), torch.ones(1), torch.tensor([0.9]), states)
    loss = script.module.update_critics(agent.args, agent, target, {"critics": Still()}, batch)["critic_loss"]
    assert loss.item() == pytest.approx(2.8**2 * (2 if script.name == "td3_mujoco" else 1)), (
        "The target is 1 + 0.9 * 2."
    )


@pytest.mark.parametrize(("gradient_steps", "policy_frequency"), [(1, 2), (2, 2), (4, 6), (3, 2), (8, 8)])
def test_the_actors_turn_comes_after_every_nth_update(script, gradient_steps, policy_frequency, monkeypatch):
    calls = []
    for name in ("update_critics", "update_actor"):
        monkeypatch.setattr(script.module, name, lambda *_, name=name: calls.append(name) or {})
    script.train(total_timesteps=196, gradient_steps=gradient_steps, policy_frequency=policy_frequency)
    turn = ["update_critics"] * policy_frequency + ["update_actor"]
    assert calls == turn * (24 * gradient_steps // policy_frequency)


def test_updates_in_one_call_are_those_of_separate_calls(script, monkeypatch):
    options = {"total_timesteps": 200, "gradient_steps": 4, "policy_frequency": 4}
    together = script.train(**options)
    monkeypatch.setattr(script.module.math, "gcd", lambda *_: 1)
    assert same_weights(together.folder, script.elsewhere().train(**options).folder)


@pytest.mark.scripts("sac_mujoco")
def test_entropy_is_part_of_the_return(script):
    """With nothing to prefer, the policy spreads over [-1, 1], whose entropy is at most log 2."""
    value = script.train("Constant", {"reward": 0.0}, alpha=1.0).value()
    assert value == pytest.approx(9 * 0.68, abs=0.4), "Each later step should add alpha times the entropy."


@pytest.mark.scripts("td3_mujoco")
def test_noises(script):
    agent = script.agent(exploration_noise=0.1, policy_noise=0.2, noise_clip=0.3)
    states = torch.zeros(20_000, 8)
    assert (agent.sample(states) - agent.greedy(states)).std().item() == pytest.approx(0.1, abs=0.005)
    noisy = script.module.smoothed(agent.args, torch.full((20_000, 1), 0.8))
    assert (noisy.min().item(), noisy.max().item()) == pytest.approx((0.5, 1)), "Clip the noise, then the action."
    assert (noisy < 0.6).float().mean().item() == pytest.approx(0.159, abs=0.01), "The deviation is not 0.2."


@pytest.mark.scripts("td3_mujoco")
def test_the_saturation_penalty_holds_the_actor_where_tanh_has_a_slope(script):
    """With a value equal to the action, tanh(u) - 0.1 u^2 peaks at u = 1.296. Without the penalty it has no peak."""
    states, outputs = torch.zeros(2, 8), []
    for penalty in (0.1, 0.0):
        agent = script.agent(saturation_penalty=penalty)
        agent.q_values = lambda critics, observations, actions: actions.T
        optimizers = {"actor": script.module.Adam(agent.actor.parameters(), 1e-2)}
        for _ in range(300):
            batch = script.module.Batch(states, None, None, None, None)
            script.module.update_actor(agent.args, agent, agent, optimizers, batch)
        outputs.append(agent.actor(states)[0].item())
    assert outputs[0] == pytest.approx(1.296, abs=0.01) and outputs[1] > 3


@pytest.mark.scripts("td3_mujoco")
def test_ddpg(script):
    run = script.train("Bits", gamma=0.5, num_critics=1, policy_noise=0.0, policy_frequency=1)
    assert run.result["return_mean"] == 10
