"""Known answers for hindsight replay."""

import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

pytestmark = pytest.mark.scripts("sac_her")


class Counter(gym.Env):
    """Its achieved goal counts up from ten times the episode's seed, for 2 to 5 steps. The real goal, -1, never comes.

    A goal pays its distance ahead, and the step's toll, which only the info has. With `ends`, reaching it terminates.
    """

    number = gym.spaces.Box(-1e6, 1e6, (1,))
    observation_space = gym.spaces.Dict(observation=number, achieved_goal=number, desired_goal=number)
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, ends):
        self.place = np.zeros(1, np.float32)  # It is changed in place.
        if ends:
            self.compute_terminated = lambda achieved, desired, info: bool(achieved == desired)

    def compute_reward(self, achieved, desired, info):
        return desired - achieved + info["toll"]

    def look(self):
        return {"observation": np.array([self.last]), "achieved_goal": self.place, "desired_goal": -np.ones(1)}

    def reset(self, *, seed=None, options=None):
        self.place[:] = seed % 1000 * 10
        self.last = self.place[0] + 2 + seed % 4
        return self.look(), {}

    def step(self, action):
        self.place += 1
        info, over = {"toll": self.place[0] / 2}, bool(self.place == self.last)
        return self.look(), self.compute_reward(self.place, -1, info), False, over, info


gym.register("Counter-v0", Counter, disable_env_checker=True)


@pytest.mark.parametrize("ends", [False, True])
@pytest.mark.parametrize(("num_envs", "size", "normalized"), [(1, 1000, False), (3, 20, True), (2, 3, False)])
def test_other_goals_come_from_later_in_the_same_episode(script, ends, num_envs, size, normalized):
    options = {"num_envs": num_envs, "buffer_size": size, "normalize_observations": normalized}
    agent = script.agent(None, env_id="Counter-v0", env_kwargs={"ends": ends}, **options)
    module, rng, batches = script.module, np.random.default_rng(0), []
    envs, replay = module.Envs(agent.args), module.Replay(agent.args, 3, 1, 1)
    for _ in range(200):
        agent.moments.see_observations(envs.observations)
        envs.send(np.zeros((num_envs, 1)))
        module.remember(agent.args, agent, replay, envs.receive(), np.zeros((num_envs, 1)))
        batches.append(replay.sample(30, rng, agent))
    batch = module.Batch(*map(torch.cat, zip(*batches, strict=True)))
    (last, before, goal), (_, after, next_goal) = ((rows + agent.moments.origin).T for rows in (batch[0], batch[4]))
    other = goal != -1
    assert torch.equal(goal, next_goal) and torch.equal(after, before + 1), "A step has one goal, before and after."
    assert ((after <= goal) & (goal <= last))[other].all(), "A goal must be achieved at its step, or later."
    assert (after == goal).any() and ((after < goal) & (goal == last)).any()
    assert torch.equal(batch.reward, goal - after + after / 2), "The reward must be that of the step's result and info."
    assert torch.equal(batch.discount == 0, (after == goal) & ends), "Only `compute_terminated` may end a step here."
    if size == 1000:
        assert other.float().mean() == pytest.approx(0.8, abs=0.04), "Four goals in five are hindsight's."


@pytest.mark.parametrize(("by_goal", "expected"), [(True, False), (False, True)])
def test_only_a_termination_by_the_real_goal_is_undone(script, by_goal, expected):
    env = Counter(ends=False)
    step, env.compute_terminated = env.step, lambda achieved, desired, info: by_goal and desired == -1
    env.step = lambda action: (*step(action)[:2], True, False, {"toll": 0})
    hindsight = script.module.Hindsight(env, 2)
    hindsight.reset(seed=0)
    assert hindsight.step(0)[4]["hindsight"][2].tolist() == [[expected] * 2]


def test_a_goal_that_chance_rarely_meets_is_learned(script):
    options = {"env_id": "onefile_rl.goals:Reach-v0", "total_timesteps": 4000, "hidden_sizes": (64, 64)}
    options |= {"policy_lr": 3e-3, "q_lr": 5e-3, "alpha": 0.02, "eval_episodes": 20, "batch_size": 128}
    assert script.train(None, **options).result["success_rate"] >= 0.7


def test_episodes_in_which_nothing_moves_are_replayed_less(script):
    agent = script.agent(num_envs=2, still_weight=0.25)
    replay, zeros = script.module.Replay(agent.args, 2, 1, 1), np.zeros((2, 2))
    for _ in range(50):
        replay.add(script.module.Step(zeros, (), None, 0, False, False, zeros, ()), np.array([[0], [1]]))
    for env, rewards in enumerate([np.zeros((50, 4)), np.eye(50, 4)]):
        replay.relabel(env, np.zeros((50, 4, 1)), rewards, np.zeros((50, 4), bool))
    assert replay.sample((4, 1000), np.random.default_rng(0), agent).action.mean() == pytest.approx(0.8, abs=0.03)


def test_an_environment_without_goals_is_refused(script, capsys):
    code, error = script.main(script.flags(None, env_id="Pendulum-v1"), capsys)
    assert (code, "sac_mujoco.py" in error) == (2, True)


def test_the_default_task_says_what_to_install(script, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    code, error = script.main(["--log-dir", script.log_dir], capsys)
    assert (code, "pip install gymnasium-robotics" in error) == (2, True), error
