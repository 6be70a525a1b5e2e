"""Known answers for MBPO's model and for SAC."""

import copy
import math

import pytest
import torch
from harness import logged

pytestmark = pytest.mark.scripts("mbpo_reacher")
with_sac = pytest.mark.scripts("mbpo_reacher", "sac_mujoco")


def fitted(script, **changes):
    """An ensemble fitted to s' = s + 0.1 a + noise, with one constant dimension, that ends where s'[0] > 1."""
    agent = script.agent(model_epochs=40, model_batch_size=256, model_hidden_sizes=(64,), **changes)
    states, actions = torch.randn(3000, 8), torch.rand(3000, 1) * 2 - 1
    following = states + 0.1 * actions + 0.05 * torch.randn(3000, 8)
    states[:, 7] = following[:, 7] = 3.0
    data = script.module.Transitions(states, actions, states[:, 1], following, (following[:, 0] > 1).float())
    report = script.module.fit_model(agent.args, agent.model, torch.optim.Adam(agent.model.parameters(), 5e-3), data)
    return agent, states, report


@pytest.mark.parametrize("changes", [{}, {"normalize_targets": True, "nll_beta": 0.5}])
def test_ensemble_learns_mean_noise_and_termination(script, changes):
    agent, states, report = fitted(script, **changes)
    steps, disagreement = script.module.roll_out(agent.args, agent, states, 1)
    noise = steps.next_observation - steps.observation - 0.1 * steps.action
    assert all(column.isfinite().all() for column in steps), "A constant dimension divides by zero."
    assert noise[:, :7].std().item() == pytest.approx(0.05, abs=0.012), "Variance and deviation may be mixed up."
    assert (steps.reward - states[:, 1]).abs().mean() < 0.1, "The reward is not learned."
    assert (steps.terminated == (states[:, 0] > 1)).float().mean() > 0.95, "Termination is not learned."
    assert disagreement > 0 and len({float(report[f"model/held_out_error_{i}"]) for i in range(3)}) == 3, (
        "The members are identical. Each needs its own weights and bootstrap sample."
    )

    longer, _ = script.module.roll_out(agent.args, agent, states, 2)
    assert len(longer.reward) == 6000 - longer.terminated[:3000].sum(), "Rollouts go on past a termination."


def test_rollout_noise_reaches_the_model_and_keeps_the_bounds(script):
    agent, states, _ = fitted(script, rollout_noise=0.3)
    agent.sample = lambda observations: (torch.zeros(len(observations), 1), None)
    steps, _ = script.module.roll_out(agent.args, agent, states, 1)
    assert steps.action.std().item() == pytest.approx(0.3 / math.sqrt(3), rel=0.1), "Deviations are uniform to 0.3."
    slope = ((steps.next_observation - steps.observation)[:, :7] * steps.action).mean() / steps.action.square().mean()
    assert slope.item() == pytest.approx(0.1, abs=0.03), "The model was not given the action that is stored."
    agent.args.rollout_noise = 5.0
    assert script.module.roll_out(agent.args, agent, states, 1)[0].action.abs().max() == 1


def test_only_elites_roll_out(script):
    agent, states, report = fitted(script, num_elites=2)
    worst = max(range(3), key=lambda member: report[f"model/held_out_error_{member}"])
    rollouts = []
    for _ in range(2):
        torch.manual_seed(0)
        rollouts.append(script.module.roll_out(agent.args, agent, states, 3)[0])
        agent.model.layers[0].weight.data[worst] = math.nan
    assert all(map(torch.equal, *rollouts, strict=True)), "Ruining the worst member changed a rollout."


def test_fitting_holds_out_bootstraps_and_stops_early(script, monkeypatch):
    agent, seen, loss = script.agent(model_epochs=200, model_patience=3), [], script.module.model_loss
    monkeypatch.setattr(script.module, "model_loss", lambda *inputs: seen.append(inputs[2][..., 0]) or loss(*inputs))
    states = torch.randn(200, 8)
    states[:, 0] = torch.arange(200)
    data = script.module.Transitions(
        states, torch.randn(200, 1), torch.randn(200), states + torch.randn(200, 8), torch.zeros(200)
    )
    report = script.module.fit_model(agent.args, agent.model, torch.optim.Adam(agent.model.parameters(), 0.01), data)
    members = [set(rows.tolist()) for rows in torch.cat(seen, dim=1)]
    assert all(95 < len(rows) < 130 for rows in members), "A bootstrap sample of 180 rows holds about 114 of them."
    assert members[0] != members[1], "The members share one sample."
    assert len(set.union(*members)) <= 180 and report["model/epochs"] < 30, "Pure noise should stop the fit early."


def test_schedules_reach_their_ends(script, monkeypatch):
    sizes, roll_out = [], script.module.roll_out

    def spy(*inputs):
        result = roll_out(*inputs)
        sizes.append(len(result[0].reward))
        return result

    monkeypatch.setattr(script.module, "roll_out", spy)
    schedule = {"rollout_length": (1, 5), "num_rollouts": 100, "schedule_start": 100, "schedule_steps": 200}
    run = script.train("Constant", total_timesteps=400, model_ratio=(0.25, 0.75), **schedule)
    assert (sizes[0], sizes[-1]) == (100, 500), "100 starts give 100 transitions at first, and later 500."
    assert logged(run.folder, "model/share")[-1] == 0.75, (
        "The model's share of a batch does not reach the end of its schedule."
    )


def test_plain_sac_fits_no_model(script, monkeypatch):
    monkeypatch.delattr(script.module, "fit_model")
    assert script.train("Constant", model_ratio=(0.0, 0.0)).value() == pytest.approx(10, abs=0.5)


def test_model_data_alone_teaches_the_policy(script):
    model = {"model_epochs": 30, "nll_beta": 1.0, "learning_starts": 600}
    run = script.train("Aim", model_ratio=(1.0, 1.0), alpha=0.3, gradient_steps=2, **model)
    assert run.agent.act(run.observations(0))[0, 0] == pytest.approx(3, abs=0.3), (
        "The action that pays best was not learned."
    )


@with_sac
def test_log_density_of_squashed_actions(script):
    agent, states = script.agent(), torch.randn(100, 8)
    actions, log_probs = agent.sample(states)
    mean, log_std = agent.actor(states).chunk(2, dim=1)
    squashed = torch.distributions.TransformedDistribution(
        torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
    )
    assert torch.allclose(log_probs, squashed.log_prob(actions).sum(dim=1), atol=1e-2), "Is tanh's slope counted?"


def test_soft_target(script):
    batch = script.module.Transitions(None, None, torch.ones(2), None, torch.tensor([0.0, 1.0]))
    found = script.module.soft_target(
        batch, torch.tensor([[2.0, 2.0], [3.0, 3.0]]), torch.tensor([-1.0, -1.0]), 0.5, 0.9
    )
    assert found.tolist() == pytest.approx([1 + 0.9 * 2.5, 1]), "Take the lower critic, and add alpha times entropy."


@pytest.mark.parametrize(("pessimistic", "target"), [(True, 0.9 * 2), (False, 0.9 * 3)])
def test_targets_take_the_lower_critic_or_the_mean(script, pessimistic, target):
    agent, module = script.agent(pessimistic=pessimistic), script.module
    agent.critics[-1].weight.data.zero_(), agent.critics[-1].bias.data.zero_()
    optimizers = {name: module.Adam(getattr(agent, name).parameters(), 0.0) for name in ("actor", "critics")}
    targets = copy.deepcopy(agent.critics)
    targets[-1].bias.data.copy_(torch.tensor([2.0, 4.0]).view(2, 1, 1))
    states, zeros = torch.randn(5, 8), torch.zeros(5)
    batch = module.Transitions(states, zeros[:, None], zeros, states, zeros)
    losses = module.sac_update(agent.args, agent, targets, optimizers, batch)
    assert losses["critic_loss"].item() == pytest.approx(target**2)


@pytest.mark.parametrize(("env_id", "gamma"), [("Reacher-v5", 0.95), ("Pendulum-v1", 0.975), ("Hopper-v5", 0.99)])
def test_gamma_follows_the_time_limit(script, env_id, gamma, monkeypatch):
    seen, target = [], script.module.soft_target
    monkeypatch.setattr(script.module, "soft_target", lambda *inputs: seen.append(inputs[-1]) or target(*inputs))
    run = script.train(None, env_id=env_id, gamma=None, total_timesteps=108, eval_episodes=1, eval_max_steps=1)
    assert seen[-1] == pytest.approx(gamma) and run.agent.args.gamma is None


def test_the_wanted_entropy_drops_as_the_rates_fall(script):
    plain = {"alpha": 0.2, "autotune": True, "alpha_lr": 0.03, "model_ratio": (0.0, 0.0), "gradient_steps": 2}
    run = script.train("Aim", target_entropy=-0.3, entropy_drop=1.0, learning_rate=1e-2, **plain)
    entropies = logged(run.folder, "losses/entropy")
    assert entropies[4] == pytest.approx(-0.3, abs=0.25) and entropies[-1] == pytest.approx(-1.3, abs=0.35)


@with_sac
def test_temperature_finds_the_target_entropy(script):
    plain = {"alpha_lr": 0.03, "model_ratio": (0.0, 0.0)} if script.name == "mbpo_reacher" else {}
    plain = plain or {"policy_frequency": 1, "initial_alpha": 0.2}
    run = script.train("Aim", alpha=0.2, autotune=True, target_entropy=-0.3, **plain)
    assert logged(run.folder, "losses/entropy")[-1] == pytest.approx(-0.3, abs=0.25), (
        "The temperature does not bring the entropy to its target. Is its loss's sign right?"
    )


@with_sac
def test_a_fixed_temperature_is_the_flags_whatever_the_first_weights(script):
    tuned = script.train(alpha=0.2, autotune=True, total_timesteps=200).folder / "model.pt"
    run = script.train(alpha=0.3, autotune=False, total_timesteps=200, init_from=str(tuned))
    assert logged(run.folder, "losses/alpha")[-1] == pytest.approx(0.3)


@pytest.mark.parametrize("shape", [(5, 3), (2, 5, 3)])
def test_a_layer_with_one_output_is_the_same_when_compiled(script, shape):
    layer, inputs = script.module.BatchedLinear(2, 3, 1), torch.randn(shape)
    traced = torch.compile(layer, backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(inputs), layer(inputs))
