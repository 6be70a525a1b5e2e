"""Known answers for Q-learning's switches and for the distributional losses."""

import copy
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toys
from harness import ATARI, ATARI_Q, QUANTILE, logged

pytestmark = pytest.mark.scripts(*ATARI_Q)
scalar_heads = pytest.mark.scripts(*QUANTILE, "ddqn_atari")
MIDPOINTS = torch.tensor([0.125, 0.375, 0.625, 0.875])


def set_values(layer, values):
    """Make a last layer give these action values, whatever the state and the fraction."""
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(values).repeat(len(layer.bias) // len(values)))


def batch_of(script, size):
    frames = torch.randint(256, (2, size, 1, 8, 8), dtype=torch.uint8)
    zeros = torch.zeros(size)
    return script.module.Batch(frames[0], zeros.long(), zeros, zeros + 0.9, frames[1], zeros + 1, zeros.long())


@pytest.mark.scripts(*QUANTILE, "ddqn_atari", "ddqn_metaworld", "dqn_cartpole")
@pytest.mark.parametrize(("double_q", "expected"), [(True, 2.7), (False, 4.5)])
def test_double_q(script, double_q, expected):
    agent = script.agent(double_q=double_q, **{"dueling": False} if script.pixels else {})
    target = copy.deepcopy(agent)
    for network, values in ((agent, [1.0, 2.0]), (target, [5.0, 3.0])):
        set_values(network.head.advantage if script.pixels else network.last, values)
    if script.pixels:
        found = 1 + script.module.compute_loss(agent.args, agent, target, batch_of(script, 1))[1]
    else:
        states = torch.zeros(1, 8)
        batch = script.module.Batch(states, torch.zeros(1, 1).long(), torch.zeros(1), torch.tensor([0.9]), states)
        found = 1 + script.module.compute_loss(agent.args, agent, target, batch)[0].sqrt()
    assert found.item() == pytest.approx(expected), (
        "With online values 1, 2 and target values 5, 3, double Q's target is 2.7 and plain Q's 4.5. "
        "1.8 means that the online network values the action; 0.9, that the two have swapped roles."
    )


@scalar_heads
def test_dueling(script):
    agent = script.agent(dueling=True).eval()
    frames = batch_of(script, 5).observation.numpy()
    assert agent.value(frames[:1])[0] == pytest.approx(agent.value(frames)[0], abs=1e-5), (
        "A state's value depends on its batch: the mean advantage must be over actions alone."
    )
    set_values(agent.head.value, [10.0])
    set_values(agent.head.advantage, [1.0, 5.0])
    assert agent.value(frames) == pytest.approx(12), "Q should be value + advantage - mean advantage."


def test_noisy_layers(script):
    agent = script.agent(noisy=True, dueling=False)
    layer, inputs = agent.head.advantage, torch.ones(32)
    outputs = []
    for _ in range(3000):
        script.module.resample_noise(agent.head)
        outputs.append(layer(inputs)[0].item())
    moment = np.sqrt(2 / np.pi)  # the variance of sign(x) sqrt|x| for a standard normal x
    expected = 0.5**2 / 32 * moment * (32 * moment + 1)
    assert np.var(outputs) == pytest.approx(expected, rel=0.15), "This is not factorised noise with sigma 0.5."
    plain = torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    assert torch.equal(layer.eval()(inputs), plain), "Evaluation must use the mean weights."


@scalar_heads
def test_exploration(script):
    frames, rng = np.zeros((4000, 1, 8, 8), np.uint8), np.random.default_rng(0)

    def other_actions(step, **changes):
        agent = script.agent(start_e=1.0, end_e=0.2, exploration_steps=1000, dueling=False, **changes)
        set_values(agent.head.advantage, [100.0, 0.0])
        return script.module.explore(agent.args, agent, frames, step, rng).mean()

    chances = [other_actions(step) for step in (50, 500, 5000)]
    assert chances == pytest.approx([0.5, 0.3, 0.1], abs=0.03), "Epsilon should fall linearly, then stay."
    assert other_actions(500, noisy=True) == 0, "Noisy layers replace epsilon."
    agent = script.agent(start_e=1.0, end_e=0.2, dueling=False)
    set_values(agent.head.advantage, [100.0, 0.0])
    agent.args.init_from = "trained.pt"
    assert script.module.explore(agent.args, agent, frames, 0, rng).mean() == pytest.approx(0.1, abs=0.03), (
        "With --init-from, the agent should act by its weights from the first step."
    )


@pytest.mark.shared("rainbow_atari")
def test_priority_weights_undo_the_bias(script):
    changes = {"num_quantiles": 16} if script.name in QUANTILE else {}
    changes |= {"v_min": 0.0, "v_max": 1.0} if script.name == "rainbow_atari" else {}
    run = script.train("Lottery", {"chance": 0.1}, prioritized=True, priority_alpha=1.0, priority_beta=1.0, **changes)
    assert run.value() == pytest.approx(0.184 if script.name in QUANTILE else 0.1, abs=0.035), (
        "Too high a value means that rare large errors are replayed more often, but not weighted down."
    )


@pytest.mark.shared
def test_priorities_bias_without_weights(script, monkeypatch):
    sample = script.module.Replay.sample
    monkeypatch.setattr(script.module.Replay, "sample", lambda self, size, _, *rest: sample(self, size, 0.0, *rest))
    value = script.train("Lottery", {"chance": 0.1}, prioritized=True, priority_alpha=1.0).value()
    # Both limits are above what the last test accepts.
    assert value > (0.25 if script.name in QUANTILE else 0.16), "Large errors do not seem to be replayed more often."


@pytest.mark.scripts(*QUANTILE)
@pytest.mark.parametrize(("between", "expected"), [("pairs", [1.0, 1.5]), ("means", [0.0, 1.0])])
def test_priority_error(script, between, expected, monkeypatch):
    """Quantiles 0 and 2 meet targets that equal them, then targets that are lower by 1."""
    quantiles, targets = torch.tensor([[0.0, 2.0], [0.0, 2.0]]), torch.tensor([[0.0, 2.0], [-1.0, 1.0]])
    error = script.module.absolute_error
    monkeypatch.setattr(script.module, "absolute_error", lambda _, __, kind: error(quantiles, targets, kind))
    agent = script.agent(priority_error=between)
    assert script.module.compute_loss(agent.args, agent, agent, batch_of(script, 2))[1].tolist() == expected, (
        "Pairs take the absolute value before the mean, so that even a right distribution has an error; means, after."
    )


@pytest.mark.scripts("rainbow_atari")
@pytest.mark.parametrize(("error", "expected"), [("loss", [np.log(3)] * 2), ("means", [0.0, 0.5])])
def test_priority_error_of_atoms(script, error, expected):
    """Even odds on -1, 0 and 1 meet a last reward of 0, then one of -0.5."""
    agent = script.agent(priority_error=error, num_atoms=3, v_min=-1.0, v_max=1.0, dueling=False, noisy=False)
    set_values(agent.head.advantage, [0.0])
    batch = batch_of(script, 2)._replace(reward=torch.tensor([0.0, -0.5]), discount=torch.zeros(2))
    errors = script.module.compute_loss(agent.args, agent, agent, batch)[1]
    assert errors.tolist() == pytest.approx(expected, abs=1e-6), (
        "The cross-entropy is the same; the means' error is not."
    )


@pytest.mark.scripts(*ATARI_Q, "dqn_cartpole")
@pytest.mark.shared("dqn_cartpole", "rainbow_atari")
@pytest.mark.parametrize("num_envs", [1, 7])
def test_intervals_do_not_interfere(script, num_envs, monkeypatch):
    syncs, updates, compute_loss = [], [], script.module.compute_loss
    monkeypatch.setattr(script.module.Agent, "load_state_dict", lambda *_: syncs.append(1), raising=False)
    monkeypatch.setattr(script.module, "compute_loss", lambda *inputs: updates.append(1) or compute_loss(*inputs))
    intervals = {"train_frequency": 10, "target_network_frequency": 151, "learning_starts": 100}
    script.train(total_timesteps=1600, num_envs=num_envs, batch_size=2, **intervals)
    assert len(syncs) == 10, "1,600 steps hold 10 multiples of 151, whatever the other interval and --num-envs."
    assert len(updates) == pytest.approx(150, abs=1), "There should be an update for every 10 steps from step 100."


@pytest.mark.scripts(*QUANTILE)
@pytest.mark.parametrize(
    ("kappa", "expected"),
    [(0.01, MIDPOINTS.tolist()), pytest.param(1.0, [0.274, 0.436, 0.564, 0.726], marks=pytest.mark.shared)],
)
def test_quantiles_of_a_uniform_reward(script, kappa, expected):
    run = script.train("Lottery", kappa=kappa, batch_size=256, learning_rate=3e-3)
    agent = run.agent
    features = agent.encoder(torch.from_numpy(run.observations(0)))
    quantiles = (
        agent.quantiles(features) if script.name == "qrdqn_atari" else agent.quantiles(features, MIDPOINTS[None])
    )
    assert quantiles[0].mean(dim=1).tolist() == pytest.approx(expected, abs=0.02), (
        "All near 0.5 means that fractions are paired with the targets' axis; reversed, that the error's sign is wrong."
    )


@pytest.mark.scripts(*QUANTILE)
def test_next_action_is_chosen_by_its_mean(script):
    """IQN samples that mean. From 16 samples the coin would look better one time in four, which gives 0.52."""
    samples = {"num_policy_quantiles": 64} if script.name == "iqn_atari" else {}
    value = script.train("Gamble", kappa=0.01, end_e=1.0, batch_size=128, **samples).value(0)
    assert value == pytest.approx(0.54, abs=0.02), "0.72 means that the maximum is taken for each quantile."


@pytest.mark.scripts("fqf_atari")
def test_fraction_gradient_is_the_wasserstein_derivative(script):
    def gradient(function, edges):
        midpoints = (edges[1:] + edges[:-1]) / 2
        return script.module.fraction_gradient(function(edges[None, 1:-1]), function(midpoints[None]))[0]

    def distance(function, edges):
        inside = edges[:-1, None] + edges.diff()[:, None] * (torch.arange(20_000) + 0.5) / 20_000
        steps = function((edges[1:] + edges[:-1]) / 2)
        return ((function(inside) - steps[:, None]).abs().mean(dim=1) * edges.diff()).sum()

    assert gradient(torch.square, torch.tensor([0, 0.5, 1])).item() == -0.125, "The sign or a term is wrong."
    edges = torch.tensor([0, 0.1, 0.45, 0.6, 1], dtype=torch.float64)
    for function in (torch.square, lambda x: (3 * x).exp(), lambda x: -(x**3)):
        nudges = 1e-4 * torch.eye(5, dtype=torch.float64)[1:-1]
        numerical = [(distance(function, edges + h) - distance(function, edges - h)).item() / 2e-4 for h in nudges]
        assert gradient(function, edges).tolist() == pytest.approx(numerical, abs=1e-4), (
            "The fraction gradient is not the derivative of the 1-Wasserstein distance."
        )


@pytest.mark.scripts("fqf_atari")
def test_fractions_settle_where_the_distance_is_least(script, monkeypatch):
    def squares(self, features, fractions):
        return fractions[:, :, None].square() + 0 * self.head(features)[:, None]

    monkeypatch.setattr(script.module.Agent, "quantiles", squares)
    run = script.train("Lottery", num_quantiles=2, fraction_lr=3e-4)
    edges, _, _ = run.agent.propose(run.agent.encoder(torch.from_numpy(run.observations(0))))
    assert edges[0, 1].item() == pytest.approx(0.608, abs=0.01), "Below 0.5, the proposal layer climbs its loss."
    assert logged(run.folder, "losses/fraction_entropy")[-1] == pytest.approx(0.67, abs=0.01), (
        "The logged entropy is not that of the bins' widths."
    )
    losses = logged(run.folder, "losses/fraction_loss")
    assert losses[0] < -0.02 and abs(losses[-1]) < 0.005, "The logged fraction loss should go from -0.06 to 0."


@pytest.mark.scripts("fqf_atari")
@pytest.mark.slow
def test_learned_fractions_beat_even_ones_on_a_skewed_return_with_two_peaks(script):
    def distance(fraction_lr):
        run = script.train("TwoPeaks", fraction_lr=fraction_lr, kappa=0.01, num_cosines=32, batch_size=128)
        features = run.agent.encoder(torch.from_numpy(run.observations(0)))
        edges, midpoints, _ = run.agent.propose(features)
        steps, grid = run.agent.quantiles(features, midpoints)[0].mean(dim=1), (torch.arange(1000) + 0.5) / 1000
        return (steps[torch.bucketize(grid, edges[0, 1:-1])] - toys.TwoPeaks.quantile(grid)).abs().mean().item()

    assert distance(3e-4) < 0.8 * distance(0.0), "The 1-Wasserstein error should fall when the fractions may move."


@pytest.mark.scripts("fqf_atari")
@pytest.mark.parametrize(("weigh_targets", "upper_share"), [(True, 0.1), (False, 0.5)])
def test_a_target_counts_by_the_width_of_its_bin(script, monkeypatch, weigh_targets, upper_share):
    agent = script.agent(num_quantiles=2, dueling=False, kappa=1.0, weigh_targets=weigh_targets)
    target = copy.deepcopy(agent)
    set_values(agent.proposal, np.log([0.9, 0.1]).tolist())  # The midpoints are 0.45 and 0.95.
    set_values(agent.head.advantage, [0.0, 0.0])
    monkeypatch.setattr(target, "quantiles", lambda _, at: 10.0 * (at > 0.9)[:, :, None].expand(-1, -1, 2))
    loss = script.module.compute_loss(agent.args, agent, target, batch_of(script, 3))[2]["quantile_loss"]
    assert loss.item() == pytest.approx(upper_share * (0.45 + 0.95) * (9 - 0.5)), (
        "The targets are 0 in a bin of 0.9 and 9 in a bin of 0.1. With --weigh-targets the 9 has a tenth of the "
        "weight; as in the paper, half."
    )


@pytest.mark.scripts("fqf_atari")
def test_narrow_upper_bins_do_not_inflate_a_value(script, monkeypatch):
    edges = 1 - torch.linspace(1, 0, 33) ** 1.3

    def propose(_, features):
        rows = edges.to(features.device).expand(len(features), -1) + 0 * features[:, :1]
        return rows, (rows[:, :-1] + rows[:, 1:]).detach() / 2, rows[:, 0]

    monkeypatch.setattr(script.module.Agent, "propose", propose)
    run = script.train("Drip", kappa=0.01, num_quantiles=32, num_cosines=32, total_timesteps=4800, batch_size=32)
    assert run.value() == pytest.approx(1, abs=0.2), "By default, a target must count by the width of its bin."


@pytest.mark.scripts("fqf_atari")
def test_neither_loss_reaches_the_other_network(script, monkeypatch):
    def reached(silenced, silence):
        agent = script.agent()
        with monkeypatch.context() as patch:
            patch.setattr(script.module, silenced, silence)
            script.module.compute_loss(agent.args, agent, copy.deepcopy(agent), batch_of(script, 8))[0].backward()
        return {name.split(".")[0] for name, p in agent.named_parameters() if p.grad is not None and p.grad.any()}

    only_fractions = reached("quantile_huber_loss", lambda quantiles, *_: torch.zeros(len(quantiles)))
    assert only_fractions == {"proposal"}, "The fraction loss must train the proposal layer alone: detach its input."
    only_quantiles = reached("fraction_gradient", lambda at_edges, _: 0 * at_edges)
    assert "proposal" not in only_quantiles, "The quantile loss must not move the fractions: detach the midpoints."


@pytest.mark.scripts("iqn_atari")
def test_risk(script):
    neutral = script.train("Gamble", {"sure": 0.4}, kappa=0.01, end_e=1.0, eval_epsilon=0.0)
    assert neutral.agent.act(neutral.observations(1)) == [1], "A neutral agent prefers a fair coin to a sure 0.4."
    scored = neutral.score(risk="cvar", risk_eta=0.25)
    assert scored["returns"] == [0.4] * 4, "Under CVaR 0.25 the same model takes the sure 0.4."
    averse = script.train("Gamble", {"sure": 0.4}, kappa=0.01, end_e=1.0, risk="cvar")
    assert averse.value(0) == pytest.approx(0.36, abs=0.03), "Targets must follow the risk-averse policy too."


@pytest.mark.scripts("iqn_atari")
@pytest.mark.parametrize(("risk", "expected"), [("neutral", 0.5), ("cvar", 0.125), ("wang", 0.2266), ("cpw", 0.4606)])
def test_distortions_of_one_half(script, risk, expected):
    assert script.module.distort(torch.tensor(0.5), risk, None).item() == pytest.approx(expected, abs=1e-4), (
        "The distortion differs from the paper's formula."
    )


@pytest.mark.shared
@pytest.mark.slow
def test_all_switches_together_learn_from_pixels(script):
    switches = {"double_q": True, "dueling": True, "noisy": True, "prioritized": True, "n_step": 3}
    network = {"frame_stack": 2, "conv_filters": (64,), "hidden_size": 64, "learning_rate": 3e-3, "batch_size": 64}
    length = {"total_timesteps": 24_000, "num_envs": 16, "train_frequency": 16, "target_network_frequency": 200}
    result = script.train("Catch", eval_episodes=40, **switches, **network, **length).result
    assert result["return_mean"] >= 0.7, "Random play scores -0.75 at Catch, and a learner nearly 1."


@pytest.mark.scripts("ddqn_atari", "a2c_atari")
def test_plateau(script):
    args = script.args(plateau=True, plateau_patience=5, plateau_cooldown=3, learning_rate=1.0, min_learning_rate=0.3)
    ours = script.module.Plateau(args)
    assert [ours.step([]) for _ in range(20)] == [1] * 20, "Patience counts from the first finished game."
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    torchs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.75, 5, 0, "abs", 3, 0.3)
    for mean in [*np.linspace(-21, -10, 20), *[-10] * 20, -9, *[-12] * 40]:
        torchs.step(mean)
        assert ours.step([mean]) == pytest.approx(optimizer.param_groups[0]["lr"]), (
            "The rate does not fall as torch's ReduceLROnPlateau, with an absolute threshold, makes it."
        )
    changes = {"plateau": True, "plateau_patience": 5, "plateau_cooldown": 5, "min_learning_rate": 1e-3}
    run = script.train("Constant", {"reward": -1.0}, total_timesteps=1600, anneal_fraction=0.0, **changes)
    assert logged(run.folder, "charts/learning_rate")[-1] == pytest.approx(1e-3), (
        "A flat negative return is no progress."
    )


@pytest.mark.scripts("rainbow_atari")
@pytest.mark.parametrize("seed", range(20))
def test_projection_keeps_mass_and_mean(script, seed):
    torch.manual_seed(seed)
    atoms = torch.linspace(-10 * torch.rand(()), 10 * torch.rand(()), int(torch.randint(2, 60, ())))
    atoms = (atoms / 4).sinh() if seed % 2 else atoms
    returns, probabilities = 6 * torch.randn(8, 30), torch.randn(8, 30).softmax(dim=1)
    returns[:, :10] = atoms[torch.randint(len(atoms), (8, 10))]
    found = script.module.project(returns, probabilities, atoms)
    assert found.sum(dim=1).tolist() == pytest.approx([1] * 8, abs=1e-4), "A return exactly on an atom loses its mass."
    means = (probabilities * returns.clamp(atoms[0], atoms[-1])).sum(dim=1)
    assert torch.allclose(found @ atoms, means, atol=1e-3), "The nearer atom should get the larger share."
    assert ((script.module.project(returns[:, -1:], torch.ones(8, 1), atoms) > 1e-4).sum(dim=1) <= 2).all()


@pytest.mark.scripts("rainbow_atari")
@pytest.mark.parametrize(("double_q", "next_atom"), [(True, 1), (False, 2)])
def test_rainbows_target(script, double_q, next_atom):
    """The atoms are 0, 1 and 2. The online network prefers action 1, worth 1 to the target; action 0 is worth 2."""
    agent = script.agent(double_q=double_q, dueling=False, num_atoms=3, v_min=0.0, v_max=2.0)
    target, logits = copy.deepcopy(agent), torch.tensor([0.0, -1.0, -3.0])
    set_values(agent.head.advantage, [logits[0], 0.0, logits[1], 0.0, logits[2], 50.0])
    set_values(target.head.advantage, [0.0, 0.0, 0.0, 50.0, 50.0, 0.0])
    shares = torch.tensor([0.1, 0.9, 0] if next_atom == 1 else [0, 0.2, 0.8])
    error = script.module.compute_loss(agent.args, agent, target, batch_of(script, 1))[1]
    assert error.item() == pytest.approx(-(shares @ logits.log_softmax(dim=0)).item(), abs=1e-4)


@pytest.mark.scripts("rainbow_atari")
@pytest.mark.parametrize("dueling", [False, True])
def test_probabilities_of_a_lottery(script, dueling):
    run = script.train("Lottery", {"chance": 0.3}, num_atoms=3, v_min=0.0, v_max=1.0, dueling=dueling)
    logits = run.agent.logits(run.agent.encoder(torch.from_numpy(run.observations(0))))
    assert logits[0].softmax(dim=0).mean(dim=1).tolist() == pytest.approx([0.7, 0, 0.3], abs=0.04)


@pytest.mark.scripts("rainbow_atari")
@pytest.mark.parametrize("dueling", [False, True])
def test_rainbows_fast_atoms_hold_any_return_and_start_near_zero(script, dueling):
    args = replace(script.module.PRESETS["fast"], dueling=dueling)
    agent, largest = script.module.Agent(args, 3), 1 / (1 - args.gamma)
    assert agent.atoms[[0, -1]].tolist() == pytest.approx([-largest, largest], rel=1e-5)
    assert agent.atoms[agent.atoms.abs() < 1].diff().max() < 0.3
    probabilities = agent.logits(torch.rand(5, agent.encoder.size)).softmax(dim=1)
    assert probabilities[:, agent.atoms.abs() > 5].sum(dim=1).max() < 0.01


@scalar_heads
@pytest.mark.parametrize(
    ("values", "lowered"), [([1.0, 1.5], 0.4), ([1.0, 0.5], 0.0), ([1.0, 9.0], 0.8)], ids=["worse", "best", "clipped"]
)
def test_advantage_learning_lowers_the_target_of_a_worse_action(script, values, lowered):
    agent = script.agent(advantage_learning=0.8, dueling=False)
    target = copy.deepcopy(agent)
    set_values(agent.head.advantage, values)
    set_values(target.head.advantage, [5.0, 5.0])
    found = 1 + script.module.compute_loss(agent.args, agent, target, batch_of(script, 1))[1]
    assert found.item() == pytest.approx(0.9 * 5 - lowered)
    warming = batch_of(script, 1)._replace(gap_weight=torch.tensor(0.25))
    found = 1 + script.module.compute_loss(agent.args, agent, target, warming)[1]
    assert found.item() == pytest.approx(0.9 * 5 - lowered / 4)


@pytest.mark.scripts("rainbow_atari")
def test_advantage_learning_moves_rainbows_whole_distribution(script):
    """The action taken is worth 1, the other 2, and the next state 2."""
    options = dict(num_atoms=3, v_min=0.0, v_max=2.0, priority_error="means")
    agent = script.agent(advantage_learning=0.3, dueling=False, **options)
    set_values(agent.head.advantage, [0.0, 0.0, 50.0, 0.0, 0.0, 50.0])
    error = script.module.compute_loss(agent.args, agent, copy.deepcopy(agent), batch_of(script, 1))[1]
    assert error.item() == pytest.approx(0.9 * 2 - 0.3 - 1)


def test_layer_norm_keeps_hidden_units_firing(script):
    for layer_norm in (False, True):
        head = script.agent(layer_norm=layer_norm, noisy=False).head
        head.hidden.bias.detach().sub_(100)
        first, second = head(torch.rand(2, head.hidden.in_features))
        assert torch.equal(first, second) != layer_norm


@pytest.mark.scripts(*ATARI)
def test_motion_scales_each_pixel_and_gives_changes_then_the_last_frame(script):
    encoder = script.agent(normalize_steps=10, motion=True, frame_stack=3).encoder
    encoder.layers = torch.nn.Identity()
    encoder.pixels.mean.fill_(20)
    encoder.pixels.variance.zero_()[0, 0] = 15**2
    inputs = encoder(torch.tensor([20, 36, 4], dtype=torch.uint8).view(1, 3, 1, 1).expand(1, 3, 8, 8))
    assert inputs[0, :, 1, 1].tolist() == pytest.approx([1, -2, -1])
    assert inputs[0, :, 0, 0].tolist() == pytest.approx([8 / 17, -16 / 17, -8 / 17])


@pytest.mark.scripts("pqn_atari")
def test_pqn_explores_and_normalises_every_layer(script):
    args = script.args(end_e=0.2, exploration_steps=1000, conv_filters=(4, 4), conv_kernels=(3, 3), conv_strides=(1, 1))
    values = torch.tensor([1.0, 0.0]).expand(4000, 2)
    chances = [script.module.epsilon_greedy(args, values, step).float().mean() for step in (0, 500, 5000)]
    assert chances == pytest.approx([0.5, 0.3, 0.1], abs=0.03), "Epsilon should fall linearly, then stay."
    agent, frames = script.module.Agent(args, 2), torch.randint(256, (5, 1, 8, 8), dtype=torch.uint8)
    for layer in (layer for layer in agent.modules() if isinstance(layer, torch.nn.Conv2d) or layer is agent.hidden):
        before = agent(frames)
        layer.weight.data *= 10
        assert torch.allclose(agent(frames), before, atol=1e-2), "A layer's scale reaches Q: its norm is missing."


@pytest.mark.scripts("pqn_atari")
def test_output_scale_shrinks_the_first_values(script):
    usual, small = script.agent(output_scale=1.0), script.agent(output_scale=0.05)
    frames = torch.randint(256, (5, 1, 8, 8), dtype=torch.uint8)
    assert usual(frames).abs().mean() > 0.1 and torch.allclose(small(frames), 0.05 * usual(frames), atol=1e-6)


@pytest.mark.scripts("dqn_cartpole")
def test_dqns_dueling_and_exploration(script):
    agent = script.agent(dueling=True, end_e=0.2, exploration_steps=1000)
    states, rng = np.zeros((4000, 8), np.float32), np.random.default_rng(0)
    set_values(agent.state_value, [10.0])
    set_values(agent.last, [5.0, 1.0])
    assert agent.value(states[:1]) == pytest.approx(12), "Q should be value + advantage - mean advantage."
    envs, agent.args.num_envs = SimpleNamespace(observations=states, infos=[{}] * len(states)), len(states)
    chances = [script.module.explore(agent.args, agent, envs, step, rng)[0].mean() for step in (0, 500, 5000)]
    assert chances == pytest.approx([0.5, 0.3, 0.1], abs=0.03), "Epsilon should fall linearly, then stay."


@pytest.mark.scripts("qrdqn_atari")
@pytest.mark.parametrize("switches", [{}, {"dueling": True, "noisy": True}])
def test_a_flat_start_is_zero_and_can_learn(script, switches):
    agent, batch = script.agent(flat_start=True, **switches).eval(), batch_of(script, 3)
    assert not agent.quantiles(agent.encoder(batch.observation)).any()
    script.module.compute_loss(agent.args, agent, agent, batch._replace(reward=batch.reward + 1))[0].backward()
    assert agent.head.advantage.weight.grad.any(), "Only the last layer may start at 0, or nothing has a gradient."


@pytest.mark.shared
@pytest.mark.parametrize("normalize_steps", [0, 10])
def test_a_shift_moves_a_whole_stack_over_the_mean_frame(script, normalize_steps):
    agent = script.agent(max_shift=2, frame_stack=2, normalize_steps=normalize_steps)
    background = torch.randint(100, (8, 8), dtype=torch.uint8) * bool(normalize_steps)
    if normalize_steps:
        agent.encoder.pixels.mean.copy_(background)
    stacks = background.repeat(400, 2, 1, 1)
    stacks[:, :, 3, 4] += 100
    batch = batch_of(script, 400)._replace(observation=stacks, next_observation=stacks)
    batch = script.module.augmented(agent.args, agent, batch)
    now, later = ((each - background).nonzero()[:, 2:] for each in (batch.observation, batch.next_observation))
    assert len(now) == len(later) == 800 and torch.equal(now[::2], now[1::2]) and not torch.equal(now, later)
    assert set(map(tuple, now.tolist())) == {(row, column) for row in range(1, 6) for column in range(2, 7)}


def test_each_round_has_its_updates_and_each_update_its_shift(script, monkeypatch):
    shifted, seen, augmented, loss = [], [], script.module.augmented, script.module.compute_loss
    monkeypatch.setattr(script.module, "augmented", lambda *inputs: shifted.append(augmented(*inputs)) or shifted[-1])
    monkeypatch.setattr(script.module, "compute_loss", lambda *inputs: seen.append(inputs[-1]) or loss(*inputs))
    script.train(total_timesteps=140, learning_starts=100, train_frequency=4, gradient_steps=3, max_shift=1)
    assert len(seen) == 30 and list(map(id, seen)) == list(map(id, shifted))


def test_weight_decay_shrinks_the_weights_whatever_the_gradient(script):
    settings = dict(total_timesteps=140, learning_starts=100, train_frequency=4, anneal_fraction=0)
    settings |= dict(learning_rate=0.1, adam_eps=1e12)  # so that the gradient moves nothing
    kept, shrunk = (script.train(weight_decay=decay, **settings).agent.head.hidden.weight for decay in (0.0, 0.5))
    assert torch.allclose(shrunk, kept * 0.95**10, atol=1e-6), "Ten updates each take off 0.1 * 0.5 of a weight."
