"""With both normalisers, a task's units do not matter."""

import gymnasium as gym
import numpy as np
import pytest
import torch
import toys
from harness import FLAT

pytestmark = pytest.mark.scripts(*FLAT)
BOTH = {"normalize_observations": True, "normalize_rewards": True}


def actions_of(script, factor, **changes):
    """Every action of a short run with the fast preset, in training and in evaluation; and its last weights."""
    taken = []

    def walk(goal=False, **options):
        noted = gym.wrappers.TransformAction(toys.Walk(**options), lambda action: taken.append(action) or action, None)
        scaled = gym.wrappers.TransformReward(noted, lambda reward: factor * reward)
        return toys.WithGoal(scaled) if goal else scaled

    fast, small = vars(script.module.PRESETS["fast"]), script.settings(total_timesteps=480)
    sizes = {name: value for name, value in small.items() if name.endswith(("size", "sizes", "_starts", "steps"))}
    sizes |= {"gradient_steps": 1} if script.name == "mbpo_reacher" else {}
    place = {name: small[name] for name in ("env_kwargs", "log_dir", "device", "threads", "compile", "eval_episodes")}
    plain = {"horizon": 500, "reward_power": 1.0, "success_bonus": 0.0} | BOTH if "horizon" in fast else {}
    result = script.module.train(script.module.Args(**fast | sizes | place | plain | changes), walk)
    return np.array(taken), list(script.module.load_agent(f"{result['folder']}/model.pt").parameters())


def test_multiplying_the_rewards_changes_no_action(script):
    usual, usual_weights = actions_of(script, 1)
    for factor in (1024, 1 / 1024):
        actions, weights = actions_of(script, factor)
        assert np.array_equal(actions, usual), "Something in the fast preset has the rewards' units."
        assert all(map(torch.equal, weights, usual_weights, strict=True)), (
            "The units change the weights, and so later actions."
        )
    assert not np.array_equal(actions_of(script, -1)[0], usual), "The run is too short for rewards to decide anything."


@pytest.mark.parametrize("reward", [pytest.param(-1e-4, marks=pytest.mark.slow), 300.0])
@pytest.mark.shared("dqn_cartpole", "sac_mujoco", "xqc_mujoco", "mbpo_reacher")
def test_values_are_in_the_environments_units(script, reward):
    """The observations here are constant."""
    assert script.train("Constant", {"reward": reward}, **BOTH).value() == pytest.approx(10 * reward, rel=0.06)


@pytest.mark.scripts("ppo_lunarlander", "ddqn_metaworld")
def test_values_undo_the_reward_scale(script):
    assert script.train("Constant", {"reward": 50.0}, reward_scale=0.02).value() == pytest.approx(500, rel=0.06)


@pytest.mark.parametrize(("offset", "gap"), [(1e8, 1.0), pytest.param(0.0, 1e-7, marks=pytest.mark.slow)])
@pytest.mark.shared("dqn_cartpole", "sac_mujoco")
def test_a_small_difference_is_seen_and_the_statistics_travel_with_the_model(script, offset, gap):
    run = script.train("FarBit", {"offset": offset, "gap": gap}, **BOTH)
    assert run.score(eval_episodes=20)["return_mean"] == 1, "By chance: is the normaliser saved, used, and exact?"


@pytest.mark.shared("dqn_cartpole", "sac_mujoco")
def test_a_rare_reward_is_learned(script):
    run = script.train("Lottery", {"chance": 0.02}, **BOTH)
    assert run.value() == pytest.approx(0.02, abs=0.015)


@pytest.mark.shared
def test_the_statistics(script):
    rng, args = np.random.default_rng(0), script.args()
    rows = np.column_stack([1e8 + rng.normal(size=500), np.full(500, 0.1), np.arange(500) == 99])
    normalizer = script.module.Normalizer(args, True, 3)
    for part in np.split(rows, [1, 8, 208]):
        normalizer.see_observations(part)
    usual, constant, rare = normalizer(torch.tensor(normalizer.shift(rows)).float()).T
    assert (usual.mean(), usual.std(correction=0)) == pytest.approx((0, 1), abs=1e-4)
    assert constant.abs().max() < 1e-3 and rare.max() == pytest.approx(args.normalize_range, rel=0.01)
