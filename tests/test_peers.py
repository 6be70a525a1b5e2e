"""The same weights and data give Stable-Baselines3's and sb3-contrib's numbers, through their own `train`."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys

pytestmark = pytest.mark.shipped


def copy_weights(ours, theirs):
    for source, destination in zip(ours, theirs, strict=True):
        destination.data.copy_(source.data.reshape(destination.shape))


def peer(algorithm, env, **options):
    from stable_baselines3.common.logger import Logger

    model = algorithm("MlpPolicy", env, gamma=0.9, device="cpu", seed=0, **options)
    model.set_logger(Logger(None, []))
    return model


def pixel_env():
    return gym.wrappers.FrameStackObservation(toys.Walk(pixels=True), 1)


@pytest.mark.scripts("ddqn_atari", "qrdqn_atari")
def test_q_learning_loss(script):
    """The factor is 1: sb3-contrib also sums over quantiles, and Stable-Baselines3's DQN uses the Huber loss."""
    from sb3_contrib import QRDQN
    from stable_baselines3 import DQN
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    plain = script.name == "ddqn_atari"
    agent = script.agent(dueling=False, double_q=False, **{"huber": True} if plain else {})
    target = copy.deepcopy(agent)
    for weight in target.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    # One convolution over the whole frame is a linear layer.
    options = {"net_arch": [16, 32]} | ({} if plain else {"n_quantiles": 4})
    model = peer(DQN if plain else QRDQN, pixel_env(), buffer_size=10, policy_kwargs=options)
    networks = (model.q_net, model.q_net_target) if plain else (model.quantile_net, model.quantile_net_target)
    for ours, theirs in zip((agent, target), networks, strict=True):
        copy_weights(ours.parameters(), theirs.parameters())

    frames, actions = torch.randint(256, (2, 32, 1, 8, 8), dtype=torch.uint8), torch.randint(2, (32,))
    rewards, dones = 2 * torch.randn(32), (torch.rand(32) < 0.3).float()
    samples = ReplayBufferSamples(frames[0], actions[:, None], frames[1], dones[:, None], rewards[:, None])
    model.replay_buffer.sample = lambda *_, **__: samples
    model.train(gradient_steps=1, batch_size=32)
    batch = script.module.Batch(frames[0], actions, rewards, 0.9 * (1 - dones), frames[1], torch.ones(32), actions)
    loss = script.module.compute_loss(agent.args, agent, target, batch)[0]
    assert loss.item() == pytest.approx(model.logger.name_to_value["train/loss"], rel=1e-5)


def fill(model, steps, gamma=0.9):
    """Put the steps in the peer's rollout buffer, as its `collect_rollouts` would have."""
    starts = np.ones(len(steps[0].reward), bool)
    with torch.no_grad():
        for step, actions in zip(steps, model.actions, strict=True):
            values, log_probs, _ = model.policy.evaluate_actions(torch.as_tensor(step.observation), actions)
            following = model.policy.predict_values(torch.as_tensor(step.next_observation))
            rewards = step.reward + gamma * following.flatten().numpy() * (step.truncated & ~step.terminated)
            model.rollout_buffer.add(step.observation, actions.numpy(), rewards, starts, values, log_probs)
            starts = step.terminated | step.truncated
    model.rollout_buffer.compute_returns_and_advantage(following, starts)


class Recorder(list):
    step, record = 0, list.append


@pytest.mark.scripts("a2c_atari")
def test_a2c_losses(script):
    """The factor is 1."""
    from stable_baselines3 import A2C
    from stable_baselines3.common.vec_env import DummyVecEnv

    agent, steps = script.agent(num_steps=40, terminal_on_life_loss=False), Recorder()
    torch.nn.init.normal_(agent.actor.weight)
    rollout = script.module.collect(agent.args, agent, script.module.Envs(agent.args), steps)
    assert any(step.truncated.any() for step in steps) and any(step.terminated.any() for step in steps)
    options = {"net_arch": [16, 32], "activation_fn": torch.nn.ReLU}
    model = peer(A2C, DummyVecEnv([pixel_env] * 4), n_steps=40, ent_coef=0.01, policy_kwargs=options)
    trunk, policy = [*agent.encoder.parameters(), *agent.hidden.parameters()], model.policy
    copy_weights([*trunk, *trunk, *agent.actor.parameters(), *agent.critic.parameters()], policy.parameters())
    model.actions = rollout.action
    fill(model, steps)
    model.train()
    ours, theirs = script.module.compute_loss(agent.args, agent, rollout)[1], model.logger.name_to_value
    expected = [theirs["train/policy_loss"], theirs["train/value_loss"], -theirs["train/entropy_loss"]]
    assert [ours[name].item() for name in ("policy_loss", "value_loss", "entropy")] == pytest.approx(expected, rel=1e-4)


@pytest.mark.scripts("ppo_lunarlander")
@pytest.mark.parametrize("box", [False, True])
def test_ppo_update(script, box, monkeypatch):
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    module, steps = script.module, Recorder()
    agent = script.agent("Walk", {"box": box}, num_steps=64, hidden_sizes=(64, 64), learning_rate=3e-3)
    rollout = module.collect(agent.args, agent, module.Envs(agent.args), steps, torch.zeros(4))
    options = {"n_steps": 64, "batch_size": 64, "n_epochs": 4, "gae_lambda": 0.98, "ent_coef": 0.01}
    model = peer(PPO, DummyVecEnv([lambda: toys.Walk(box=box)] * 4), learning_rate=3e-3, **options)
    parts = [agent.actor[:-1], agent.critic[:-1], agent.actor[-1], agent.critic[-1]]
    weights = [agent.log_std] * box + [weight for part in parts for weight in part.parameters()]
    copy_weights(weights, model.policy.parameters())
    model.actions = rollout.action.unflatten(0, (64, 4))
    fill(model, steps)
    assert rollout.advantage.numpy() == pytest.approx(model.rollout_buffer.advantages.flatten(), abs=1e-4)

    orders = [torch.randperm(256) for _ in range(4)]
    theirs = iter((order % 4 * 64 + order // 4).numpy() for order in orders)  # its rows go by environment, not by time
    monkeypatch.setattr(np.random, "permutation", lambda _: next(theirs))
    model.train()
    optimizer = module.Adam(agent.parameters(), 3e-3, 1e-5, 0.5)
    logs = [module.update(agent.args, agent, optimizer, rollout, part) for order in orders for part in order.split(64)]
    for name, their_name, sign in [
        ("policy_loss", "policy_gradient_loss", 1),
        ("value_loss", "value_loss", 1),
        ("entropy", "entropy_loss", -1),
    ]:
        mean = np.mean([log[name].item() for log in logs])
        assert mean == pytest.approx(sign * model.logger.name_to_value[f"train/{their_name}"], rel=1e-3)
    assert model.logger.name_to_value["train/clip_fraction"] > 0
    for ours, their_weight in zip(weights, model.policy.parameters(), strict=True):
        assert torch.allclose(ours, their_weight, atol=2e-5)


@pytest.mark.scripts("ppo_atari")
def test_ppo_update_on_pixels(script, monkeypatch):
    """Through `train` itself. Value clipping is off: the peer's lacks the maximum that CleanRL's has."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv

    class Trunk(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 32)
            nn = torch.nn
            self.layers = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 32), nn.ReLU())

        def forward(self, frames):
            return self.layers(frames)

    options = {"num_steps": 64, "minibatch_size": 64, "update_epochs": 4, "terminal_on_life_loss": False}
    agent, steps, orders = script.agent(**options), [], [torch.randperm(256) for _ in range(4)]
    ours, theirs = iter(orders), iter((order % 4 * 64 + order // 4).numpy() for order in orders)
    record = script.module.Run.record
    monkeypatch.setattr(script.module.Run, "record", lambda run, step: steps.append(step) or record(run, step))
    monkeypatch.setattr(torch, "randperm", lambda *_, **__: next(ours))
    trained = script.train(total_timesteps=256, **options).agent

    network = {"net_arch": [], "features_extractor_class": Trunk}
    options = {"n_steps": 64, "batch_size": 64, "n_epochs": 4, "ent_coef": 0.01, "policy_kwargs": network}
    model = peer(PPO, DummyVecEnv([pixel_env] * 4), learning_rate=5e-3, **options)
    copy_weights(agent.parameters(), model.policy.parameters())
    model.actions = torch.tensor(np.array([step.action for step in steps]))
    fill(model, steps)
    monkeypatch.setattr(np.random, "permutation", lambda _: next(theirs))
    model.train()
    assert model.logger.name_to_value["train/clip_fraction"] > 0
    for our_weight, their_weight in zip(trained.parameters(), model.policy.parameters(), strict=True):
        assert torch.allclose(our_weight.flatten(), their_weight.flatten(), atol=1e-4)


def flat_batches(script, model, box):
    """The same random transitions as our batch, and as the only sample of the peer's replay."""
    from stable_baselines3.common.type_aliases import ReplayBufferSamples

    states, actions = torch.randn(2, 32, 8), torch.rand(32, 1) * 2 - 1 if box else torch.randint(2, (32, 1))
    rewards, dones = 0.2 * torch.randn(32), (torch.rand(32) < 0.3).float()
    samples = ReplayBufferSamples(states[0], actions, states[1], dones[:, None], rewards[:, None])
    model.replay_buffer.sample = lambda *_, **__: samples
    return script.module.Batch(states[0], actions.float(), rewards, 0.9 * (1 - dones), states[1])


def with_other_weights(agent):
    target = copy.deepcopy(agent)
    for weight in target.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return target


@pytest.mark.scripts("dqn_cartpole")
def test_dqn_update(script, monkeypatch):
    """The peer is given the squared error in place of its Huber loss."""
    from stable_baselines3 import DQN

    agent = script.agent()
    target = with_other_weights(agent)
    model = peer(DQN, toys.Walk(), buffer_size=10, learning_rate=1e-2, policy_kwargs={"net_arch": [32]})
    copy_weights(agent.parameters(), model.q_net.parameters())
    copy_weights(target.parameters(), model.q_net_target.parameters())
    batch, optimizer = flat_batches(script, model, box=False), script.module.Adam(agent.parameters(), 1e-2)
    monkeypatch.setattr(torch.nn.functional, "smooth_l1_loss", torch.nn.functional.mse_loss)
    for _ in range(3):
        model.train(gradient_steps=1, batch_size=32)
        loss = script.module.update(agent.args, agent, target, optimizer, batch)["td_loss"]
        assert loss.item() == pytest.approx(model.logger.name_to_value["train/loss"], rel=1e-4)
    for ours, theirs in zip(agent.parameters(), model.q_net.parameters(), strict=True):
        assert torch.allclose(ours, theirs, atol=1e-5)


@pytest.mark.scripts("sac_mujoco", "td3_mujoco")
def test_actor_critic_update(script, monkeypatch):
    """Four updates, so that Adam's steps depend on the gradients' sizes and not only on their signs."""
    from stable_baselines3 import SAC, TD3

    sac, module = script.name == "sac_mujoco", script.module
    agent = script.agent(**{"autotune": True} if sac else {})
    target = with_other_weights(agent)
    options = {"buffer_size": 10, "learning_rate": 1e-2, "tau": 0.4, "policy_kwargs": {"net_arch": [32]}}
    model = peer(SAC if sac else TD3, toys.Walk(box=True), **options)

    def in_their_order(network):
        critics = [weight[member].squeeze().t() for member in range(2) for weight in network.critics.parameters()]
        *body, weight, bias = network.actor.parameters()
        return [*body, *([weight[0], bias[0], weight[1], bias[1]] if sac else [weight, bias]), *critics]

    theirs = [*model.actor.parameters(), *model.critic.parameters()]
    their_targets = [*([] if sac else model.actor_target.parameters()), *model.critic_target.parameters()]
    copy_weights(in_their_order(agent), theirs)
    copy_weights(in_their_order(target)[-len(their_targets) :], their_targets)
    batches = module.Batch(*(column[None] for column in flat_batches(script, model, box=True)))
    parts = {"actor": agent.actor.parameters(), "critics": agent.critics.parameters()}
    parts |= {"alpha": [agent.log_alpha]} if sac else {}
    optimizers, noise = {name: module.Adam(each, 1e-2) for name, each in parts.items()}, 2 * torch.randn(32, 1)
    monkeypatch.setattr(torch, "randn_like", lambda _: noise)
    monkeypatch.setattr(torch.distributions.normal, "_standard_normal", lambda *_, **__: noise)
    monkeypatch.setattr(torch.Tensor, "normal_", lambda _, mean, deviation: deviation * noise)
    noise /= 2 if sac else 1  # The peer's log density is only close where tanh is far from 1.
    for count in range(1, 5):
        model.train(gradient_steps=1, batch_size=32)
        logged = module.update(agent.args, agent, target, optimizers, batches, with_actor=sac or count % 2 == 0)
    for name in ("critic_loss", "actor_loss"):
        assert logged[name].item() == pytest.approx(model.logger.name_to_value[f"train/{name}"], rel=1e-3)
    assert not sac or agent.log_alpha.item() == pytest.approx(model.log_ent_coef.item(), abs=1e-5)
    ours = [*in_their_order(agent), *in_their_order(target)[-len(their_targets) :]]
    for our_weight, their_weight in zip(ours, [*theirs, *their_targets], strict=True):
        assert torch.allclose(our_weight.flatten(), their_weight.flatten(), atol=2e-4)
