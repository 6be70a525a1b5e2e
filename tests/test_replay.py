"""Replay, n-step windows, priorities and GAE on seeded random cases, against versions too plain to be wrong."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import ATARI_Q, STEP_REPLAY, same_weights


def play(script, args, rng, steps, lengths):
    """Random steps whose observations hold a counter, with a record of all that each environment saw."""
    count = iter(range(1, 10**9))

    def fresh(previous=None):
        number = next(count)
        if not script.pixels:
            return np.full(8, number, np.float32)
        frame = np.full((1, 8, 8), number % 256, np.uint8)
        frame[0, 0, 0] = 1 + number // 256
        return np.concatenate(
            [np.zeros((args.frame_stack - 1, 8, 8), np.uint8) if previous is None else previous[1:], frame]
        )

    envs = range(args.num_envs)
    observations, left, records = [fresh() for _ in envs], rng.choice(lengths, args.num_envs), [[] for _ in envs]
    for _ in range(steps):
        following, left = [fresh(observation) for observation in observations], left - 1
        terminated = (left == 0) & (rng.random(args.num_envs) < 0.5)
        truncated = (left == 0) & (~terminated | (rng.random(args.num_envs) < 0.2))
        lost = (rng.random(args.num_envs) < 0.1) & script.pixels
        actions, rewards = rng.integers(2, size=args.num_envs), rng.normal(size=args.num_envs)
        lives = [{"lives": 2}] * args.num_envs, [{"lives": 2 - gone} for gone in lost]
        for env in envs:
            ends = terminated[env] or lost[env], truncated[env]
            records[env].append((observations[env], actions[env], rewards[env], *ends, following[env]))
        parts = np.array(observations), lives[0], actions, rewards, terminated, truncated, np.array(following), lives[1]
        yield script.module.Step(*parts), records
        observations = [fresh() if left[env] == 0 else following[env] for env in envs]
        left = np.where(left == 0, rng.choice(lengths, args.num_envs), left)


def naive_window(record, start, args):
    total, discount = 0.0, 1.0
    for _, _, reward, terminal, truncated, following in record[start : start + args.n_step]:  # noqa: B007
        total, discount = total + discount * reward, discount * args.gamma * (not terminal)
        if terminal or truncated:
            break
    return total, discount, following


@pytest.mark.scripts(*ATARI_Q, *STEP_REPLAY)
@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(("n_step", "lengths"), [(1, [5]), (3, [5]), (2, [1, 2, 9]), (5, [1, 3, 30])])
def test_every_sample_is_what_the_actor_saw(script, num_envs, n_step, lengths):
    rng, network = np.random.default_rng(n_step), torch.nn.Linear(1, 1)
    args = script.args(buffer_size=37, num_envs=num_envs, n_step=n_step, **{"frame_stack": 4} if script.pixels else {})
    replay = script.module.Replay(args) if script.pixels else script.module.Replay(args, 8, 1)
    places, sampled = {}, set()
    for time, (step, records) in enumerate(play(script, args, rng, 120, lengths)):
        places |= {observation.tobytes(): (env, time) for env, observation in enumerate(step.observation)}
        replay.add(step) if script.pixels else replay.add(step, step.action[:, None])
        if script.pixels and not replay.ready():
            continue
        batch = replay.sample(24, 1.0, rng, network) if script.pixels else replay.sample(24, rng, network)
        for observation, action, reward, discount, following in zip(
            *(column.numpy() for column in batch[:5]), strict=True
        ):
            assert observation.tobytes() in places, "A sampled stack mixes episodes, or frames across the ring's seam."
            env, start = places[observation.tobytes()]
            expected = naive_window(records[env], start, args)
            assert action == records[env][start][1], "An observation is paired with another step's action."
            assert (reward, discount) == pytest.approx(expected[:2], abs=1e-5), (
                "A window's reward or discount is wrong."
            )
            assert discount == 0 or np.array_equal(following, expected[2]), "A window ends at the wrong observation."
            sampled.add((env, start))
    for env in range(num_envs):
        assert sum(each == env for each, _ in sampled) > 0.8 * 120, "Some steps are never sampled."


@pytest.mark.scripts("dqn_cartpole")
def test_a_window_ends_before_a_random_action(script):
    rng, args = np.random.default_rng(0), script.args(buffer_size=37, num_envs=2, n_step=3, gamma=0.5)
    replay, flags, no = script.module.Replay(args, 1, 1), rng.random((60, 2)) < 0.3, np.zeros(2, bool)
    for time, at_random in enumerate(flags):
        places = np.array([[2 * time], [2 * time + 1]])
        replay.cut(at_random)
        replay.add(script.module.Step(places, None, None, np.ones(2), no, no, places + 2, None), np.zeros((2, 1)))
    batch = replay.sample(300, rng, torch.nn.Linear(1, 1))
    for place, discount in zip(batch.observation[:, 0].int().tolist(), batch.discount.tolist(), strict=True):
        later = [*flags[place // 2 + 1 :, place % 2][:2], True]
        assert discount == 0.5 ** (1 + later.index(True))


@pytest.mark.scripts(*ATARI_Q)
def test_sampling_follows_priorities(script):
    rng, network = np.random.default_rng(0), torch.nn.Linear(1, 1)
    args = script.args(buffer_size=900, num_envs=3, prioritized=True, priority_alpha=0.7, priority_beta=0.2)
    replay, steps = script.module.Replay(args), play(script, args, rng, 201, [1000])
    for _ in range(200):
        replay.add(next(steps)[0])
    batch = replay.sample(20_000, 1.0, rng, network)
    errors = torch.from_numpy(rng.exponential(size=900) + 0.05)
    replay.prioritize(batch, errors[batch.slot])
    replay.add(next(steps)[0])

    again, known = replay.sample(100_000, 0.375, rng, network), batch.slot.unique()
    priorities = torch.zeros(900, dtype=torch.float64).index_fill(0, again.slot, errors[known].max() ** 0.7)
    priorities[known] = errors[known] ** 0.7
    assert (priorities > 0).sum() == len(known) + 3 == 600, "New steps must enter with the highest priority."
    expected = 100_000 * priorities / priorities.sum()
    deviations = (again.slot.bincount(minlength=900) - expected) / expected.clamp(min=1).sqrt()
    assert deviations.abs().max() < 4.5, "Steps are not drawn in proportion to error ** alpha."
    weights = priorities[again.slot] ** -0.5  # beta is three eighths of the way from 0.2 to 1
    assert torch.allclose(again.weight.double(), weights / weights.max(), atol=1e-4), "Weights are not P ** -beta."


@pytest.mark.scripts(*ATARI_Q)
@pytest.mark.parametrize(
    ("warmup", "progress", "gamma"), [(0, 0, 0.5), (0.4, 0, 0.125), (0.4, 0.2, 0.25), (0.4, 0.4, 0.5), (0.4, 0.9, 0.5)]
)
def test_the_discount_warms_up_to_gamma(script, warmup, progress, gamma):
    rng, args = np.random.default_rng(0), script.args(buffer_size=60, num_envs=1, n_step=3, gamma=0.5)
    replay, places = script.module.Replay(replace(args, gamma_warmup=warmup)), {}
    for time, (step, records) in enumerate(play(script, args, rng, 40, [9])):  # noqa: B007
        places[step.observation[0].tobytes()] = time
        replay.add(step)
    batch = replay.sample(50, progress, rng, torch.nn.Linear(1, 1))
    for observation, reward, discount in zip(batch.observation.numpy(), batch.reward, batch.discount, strict=True):
        expected = naive_window(records[0], places[observation.tobytes()], replace(args, gamma=gamma))
        assert (reward.item(), discount.item()) == pytest.approx(expected[:2], abs=1e-5)


@pytest.mark.scripts(*ATARI_Q)
@pytest.mark.parametrize(("progress", "n_step", "gap_weight"), [(0, 4, 0), (0.2, 3, 0.25), (0.4, 2, 0.5), (0.9, 2, 1)])
def test_the_window_shortens_and_the_gap_counts_more_as_they_warm_up(script, progress, n_step, gap_weight):
    rng, args = np.random.default_rng(0), script.args(buffer_size=60, num_envs=1, n_step=2, gamma=0.5, gamma_warmup=0)
    replay, places = script.module.Replay(replace(args, n_step_warmup=0.4, advantage_warmup=0.8)), {}
    for time, (step, records) in enumerate(play(script, args, rng, 40, [9])):  # noqa: B007
        places[step.observation[0].tobytes()] = time
        replay.add(step)
    batch = replay.sample(500, progress, rng, torch.nn.Linear(1, 1))
    assert batch.gap_weight.item() == pytest.approx(gap_weight)
    for observation, reward, discount in zip(batch.observation.numpy(), batch.reward, batch.discount, strict=True):
        expected = naive_window(records[0], places[observation.tobytes()], replace(args, n_step=n_step))
        assert (reward.item(), discount.item()) == pytest.approx(expected[:2], abs=1e-5)


@pytest.mark.scripts("a2c_atari", "ppo_atari", "ppo_lunarlander")
@pytest.mark.parametrize("seed", range(5))
def test_gae_is_a_discounted_sum_of_errors(script, seed):
    torch.manual_seed(seed)
    args = script.args(gamma=torch.rand(()).item(), gae_lambda=torch.rand(()).item())
    (rewards, values, next_values), (terminated, truncated) = torch.randn(3, 12, 3), torch.rand(2, 12, 3) < 0.15
    expected = torch.zeros(12, 3)
    for start, env in np.ndindex(12, 3):
        for time in range(start, 12):
            following = 0 if terminated[time, env] else next_values[time, env]
            error = rewards[time, env] + args.gamma * following - values[time, env]
            expected[start, env] += (args.gamma * args.gae_lambda) ** (time - start) * error
            if terminated[time, env] or truncated[time, env]:
                break
    found = script.module.gae(rewards, values, next_values, terminated, truncated, args)
    assert torch.allclose(found, expected, atol=1e-5), "Advantages are not the sum of (gamma lambda) ** k TD errors."


@pytest.mark.scripts("pqn_atari")
@pytest.mark.parametrize("seed", range(20))
def test_lambda_returns_are_a_mixture_of_n_step_returns(script, seed):
    torch.manual_seed(seed)
    gamma, q_lambda = torch.rand(2).tolist()
    (rewards, next_values), (terminated, truncated) = torch.randn(2, 12, 3), torch.rand(2, 12, 3) < 0.15
    expected = torch.zeros(12, 3)
    for start, env in np.ndindex(12, 3):
        total = 0.0
        for steps, time in enumerate(range(start, 12)):
            total += gamma**steps * rewards[time, env]
            n_step_return = total + (0 if terminated[time, env] else gamma ** (steps + 1) * next_values[time, env])
            last = terminated[time, env] or truncated[time, env] or time == 11
            expected[start, env] += q_lambda**steps * (1 if last else 1 - q_lambda) * n_step_return
            if last:
                break
    args = script.args(gamma=gamma, q_lambda=q_lambda)
    found = script.module.lambda_returns(rewards, next_values, terminated, truncated, args)
    assert torch.allclose(found, expected, atol=1e-5), "A return crosses an episode's end, or has the wrong weights."


@pytest.mark.scripts("fqf_atari")
def test_running_moments(script):
    torch.manual_seed(0)
    rows, moments = 1000 + torch.randn(500, 3), script.module.RunningMoments(3)
    for part in rows.split([1, 7, 200, 292]):
        moments.update(part)
    assert torch.allclose(moments.mean, rows.mean(dim=0)), "The running mean is not that of all rows seen."
    assert torch.allclose(moments.variance, rows.var(dim=0, correction=0), rtol=1e-3), "The running variance is wrong."


@pytest.mark.scripts(*ATARI_Q)
@pytest.mark.shared
def test_packed_frames_are_an_array_that_frees_its_old_pages(script, monkeypatch):
    monkeypatch.setattr(script.module.PackedFrames, "PAGE", 500)
    rng, packed = np.random.default_rng(0), script.module.PackedFrames(script.args(), 30)
    plain = np.zeros((30, 8, 8), np.uint8)
    for step in range(200):
        slots, busy = np.array([step % 15, 15 + step % 15]), rng.random((2, 8, 8)) < rng.random()
        packed[slots] = plain[slots] = rng.integers(256, size=(2, 8, 8), dtype=np.uint8) * busy
        wanted = rng.integers(30, size=(5, 4))
        assert np.array_equal(packed[wanted], plain[wanted])
    assert packed.page > 30 and len(packed.pages) <= 7


@pytest.mark.scripts(*ATARI_Q)
@pytest.mark.shared
def test_compressing_frames_changes_no_weight(script, monkeypatch):
    monkeypatch.setattr(script.module.PackedFrames, "PAGE", 500)
    options = {"total_timesteps": 600, "buffer_size": 200, "frame_stack": 2}
    script.pause(400, monkeypatch, **options, compress_frames=True)
    packed, plain = script.train(**options, compress_frames=True), script.train(**options, compress_frames=False)
    assert same_weights(packed.folder, plain.folder)
