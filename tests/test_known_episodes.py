"""Known answers about where episodes end, and how they are scored. Gamma is 0.9 unless a test sets it."""

import numpy as np
import pytest
import torch
import toys
from harness import ALL, ATARI, ATARI_Q, ATARI_ROLLOUTS, BOX, FLAT, STEP_REPLAY, XQC, logged

# FQF's replay stands for that of Atari's other Q-learners, and XQC's for that of the multi-task script.
one_frame_replay = pytest.mark.shared(*set(FLAT) - {"sac_multitask"}, *ATARI_ROLLOUTS)


@one_frame_replay
def test_time_limit_is_not_a_termination(script):
    value = script.train("Constant").value()
    assert value == pytest.approx(10, abs=0.5), (
        "A state that pays 1 for ever is worth 10. Less suggests that a time limit is taken for a termination."
    )


@pytest.mark.scripts(*(name for name in ALL if name != "ppo_recurrent"))  # That has a test with its memory.
@pytest.mark.shared("pqn_atari", "dqn_cartpole", "sac_mujoco", "mbpo_reacher", "sac_her")
def test_time_limit_bootstraps_from_the_true_last_observation(script):
    value = script.train("Loop").value(1)
    assert value == pytest.approx(10, abs=0.5), (
        "The looping state is worth 10. About 6.9 suggests a bootstrap from the next episode's first observation."
    )


@pytest.mark.shared("ppo_atari", "dqn_cartpole", "mbpo_reacher")
def test_reset_is_not_a_step(script):
    toys.LOG.clear()
    run = script.train(
        "Constant", {"length": 1, "ends": True}, gamma=0.5, total_timesteps=script.args().total_timesteps // 2
    )
    assert run.value() == pytest.approx(1, abs=0.1), (
        "One step that pays 1 and terminates is worth 1. Near 0.67, resets are stored as steps; near 2, terminations "
        "are bootstrapped."
    )
    taken = sum(event == "step" and seed >= 2**30 for event, seed in toys.LOG)
    assert taken == run.result["steps"], "The steps reported are not the steps that the environments took."


@pytest.mark.scripts("a2c_atari", "ppo_atari", "ppo_lunarlander")
def test_advantages_stop_at_a_cut(script):
    zeros, cut = torch.zeros(4, 1), torch.tensor([[False], [True], [False], [True]])
    args = script.args(gamma=1.0, gae_lambda=1.0)
    advantages = script.module.gae(zeros + 1, zeros, zeros, zeros.bool(), cut, args)
    assert advantages.flatten().tolist() == [2, 1, 2, 1], "4, 3, 2, 1 means that GAE runs across a time limit."


@pytest.mark.scripts(*ATARI_Q, *STEP_REPLAY)
@pytest.mark.shared("sac_mujoco", "ddqn_metaworld")
def test_short_n_step_window(script):
    value = script.train("Constant", {"length": 2}, n_step=3).value()
    assert value == pytest.approx(10, abs=0.5), (
        "Near 5.35, a window cut short by a time limit is still discounted by gamma ** n."
    )


def test_reward_belongs_to_its_action(script):
    run = script.train("Bits", gamma=0.5, **{"eval_epsilon": 0.0} if script.pixels else {})
    assert run.result["return_mean"] == 10, (
        "Matching a visible bit should score 10. Near 5, rewards, actions and observations are out of step; "
        "near 0, the update has the wrong sign."
    )
    assert run.value() == pytest.approx(1.8, abs=0.4), (
        "A policy that matches the bit is worth about 1.8. Near 0.9, it was right by luck: observations are stored out "
        "of step with their rewards."
    )


@pytest.mark.scripts(*ATARI)
@pytest.mark.shared("a2c_atari", "ppo_atari", "pqn_atari")
def test_scores_are_whole_unclipped_games(script):
    toys.LOG.clear()
    run = script.train("Lives", clip_rewards=True)
    games = logged(run.folder, "charts/episodic_return")
    assert set(games) == set(run.result["returns"]) == {15}, "5 is a score per life; 3 or 1 is a clipped score."
    resets = sum(event == "reset" and seed >= 2**30 for event, seed in toys.LOG)
    assert resets == len(games) + script.args().num_envs, "A lost life must not reset the game."
    assert run.value(0) == pytest.approx(1, abs=0.1), "Learning should see a reward clipped to 1, and one life only."


@pytest.mark.scripts(*ATARI)
@pytest.mark.shared
def test_clipping_and_life_loss_can_be_turned_off(script):
    value = script.train("Lives", clip_rewards=False, terminal_on_life_loss=False).value(0)
    assert value == pytest.approx(5 * (1 + 0.9**2 + 0.9**4), abs=0.5), "The return should span all three lives."


@pytest.mark.shared
def test_short_episodes_are_not_favoured(script):
    result = script.train("ShortOrLong", total_timesteps=64, num_envs=8, eval_episodes=20).result
    assert result["return_mean"] == 0.5, "Less than 0.5 means that evaluation counts the episodes that finish first."


@pytest.mark.shared
def test_evaluation_is_capped(script):
    result = script.train("Constant", {"length": -1}, total_timesteps=8, eval_max_steps=30).result
    assert result["returns"] == [30] * 4, "An endless episode must be cut at --eval-max-steps, and still be counted."


@pytest.mark.shared("a2c_atari", "sac_multitask")
def test_seeds_do_not_overlap(script):
    seen = []
    for seed in (1, 2):
        toys.LOG.clear()
        script.train(seed=seed, total_timesteps=128, num_envs=4, eval_every=64, eval_seed=70)
        seen.append([episode for event, episode in toys.LOG if event == "reset"])
        assert seen[-1][-4:] == [70, 71, 72, 73], "The final evaluation must reset episode i with eval_seed + i."
        assert not set(seen[-1][:-4]) & {70, 71, 72, 73}, "The final evaluation's seeds were seen before it."
    training = [[seed for seed in each if seed >= 2**30] for each in seen]
    assert len(set(training[0])) == len(training[0]) > 4, "Two training episodes of a run share a seed."
    assert not set(training[0]) & set(training[1]), "Runs with seeds 1 and 2 share environment seeds."


@pytest.mark.shared
def test_success_at_any_step(script):
    result = script.train("Success", total_timesteps=8).result
    assert result["success_rate"] == 1, "Success on step 3 counts, though the last step has none."
    assert result["final_success_rate"] == 0, "The last step has no success."
    assert result["lengths"] == [10] * 4, "Success must not end an episode."


@pytest.mark.scripts(*ATARI)
def test_pixel_normaliser_sees_the_first_frames(script):
    pixels = script.train("Bits", normalize_steps=100, total_timesteps=128).agent.encoder.pixels
    assert pixels.mean[0, 0] == pytest.approx(127, abs=40), "Row 0 is lit in half of the frames."


@pytest.mark.scripts(*ATARI)
@pytest.mark.shared("pqn_atari")
def test_pixel_normaliser_travels_with_the_model(script):
    run = script.train("Bits", normalize_steps=100, gamma=0.5, eval_epsilon=0.0)
    assert run.score()["return_mean"] == 10, (
        "A new process scores the saved model differently. Is something missing from its state_dict?"
    )


@pytest.mark.scripts("ppo_lunarlander", *BOX)
@pytest.mark.shared("sac_mujoco", "mbpo_reacher", "ddqn_metaworld")
def test_action_bounds(script):
    wide = {"hidden_sizes": (64, 64), "gradient_steps": 4, "policy_frequency": 8}  # A narrow critic may stay linear.
    changes = {"ddqn_metaworld": {"bins": 5}, "td3_mujoco": wide | {"learning_rate": 3e-3}}
    changes |= {name: dict(critic_sizes=(64, 64), q_lr=5e-3, gradient_steps=4, policy_frequency=8) for name in XQC}
    run = script.train("Aim", **changes.get(script.name, wide if script.name.startswith("sac_") else {}))
    action = run.agent.act(run.observations(0))
    margin = 0.5 if script.name in XQC else 0.25  # Seeds of those differ by more. Without rescaling, it ends at 1 or 4.
    assert action == pytest.approx(np.array([[3]]), abs=margin), "The best action in [0, 4] is 3. Are actions rescaled?"
