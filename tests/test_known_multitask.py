"""Known answers for one policy on several tasks, and its tasks beside Meta-World's own."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from harness import logged, same_weights

pytestmark = pytest.mark.scripts("sac_multitask")
FORWARD = np.float32([0.5, 1, -0.5, 1])


class Side(gym.Env):
    """One step, which pays `pay` for an action on the right side of 0. Nothing that is observed tells the side."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, side, pay=1.0):
        self.side, self.pay = side, pay

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        right = bool(action[0] * self.side > 0)
        return np.zeros(1, np.float32), self.pay * right, True, False, {"success": right}


gym.register("Side-v0", Side)


def test_one_policy_learns_tasks_whose_rewards_are_a_million_times_apart(script):
    tasks = {"left": {"side": -1, "pay": 1e-3}, "right": {"side": 1, "pay": 1e3}, "never": {"side": 0}}
    both = {"normalize_observations": True, "normalize_rewards": True}
    run = script.train(None, env_id="Side-v0", task_kwargs=tasks, eval_episodes=4, **both)
    assert [run.result[f"success_rate/{name}"] for name in tasks] == [1, 1, 0]
    assert run.result["success_rate"] == pytest.approx(2 / 3)
    assert run.agent.value(np.eye(4)[[1, 3]]) == pytest.approx([1e-3, 1e3], rel=0.2)
    assert logged(run.folder, "eval/success_rate/left") == [1] and not any(logged(run.folder, "success/never"))
    assert len(logged(run.folder, "success/left")) == len(logged(run.folder, "success/right"))


def test_each_task_has_its_own_temperature(script):
    agent = script.agent(None, env_id="Side-v0", task_kwargs={name: {"side": 1} for name in "abc"})
    agent.log_alpha.data = torch.tensor([1.0, 2.0, 4.0]).log()
    optimizers = {name: script.module.Adam(agent.parameters(), 0.01) for name in ("actor", "alpha")}
    batch = script.module.Batch(torch.eye(4)[[2] * 64], None, None, None, None)
    assert script.module.update_actor(agent.args, agent, agent, optimizers, batch)["alpha"].item() == pytest.approx(2)
    assert agent.log_alpha.exp().tolist() == pytest.approx([1, 1.98, 4], abs=1e-3), "Its entropy is above the target."


def test_a_run_on_several_tasks_resumes_exactly(script, monkeypatch):
    tasks = {str(reward): {"reward": reward} for reward in (1.0, 5.0, -2.0)}
    options = {"task_kwargs": tasks, "normalize_rewards": True, "total_timesteps": 400}
    script.pause(250, monkeypatch, "Constant", **options)
    options["task_kwargs"] = dict(reversed(tasks.items()))  # Their order means nothing.
    resumed, unbroken = (each.train("Constant", **options) for each in (script, script.elsewhere()))
    assert same_weights(resumed.folder, unbroken.folder)


def test_without_pessimism_the_target_is_the_critics_mixture(script):
    agent = script.agent(categorical=True, value_range=1.0, num_atoms=3, pessimistic=False)
    batch = script.module.Batch(None, None, torch.zeros(1), torch.ones(1), None)
    targets = script.module.soft_target(agent, batch, 100 * torch.eye(3)[[0, 2], None], torch.zeros(1))
    assert targets[0].tolist() == pytest.approx([0.5, 0, 0.5])


def test_lasting_noise_keeps_its_size(script, monkeypatch):
    sent, send = [], script.module.Envs.send
    monkeypatch.setattr(script.module.Envs, "send", lambda envs, actions: sent.append(actions) or send(envs, actions))
    script.train(noise_memory=0.8, total_timesteps=8000, learning_starts=8000)
    noise = np.arctanh(np.array(sent).clip(-0.999999, 0.999999))
    assert (noise.var(), (noise[1:] * noise[:-1]).mean()) == pytest.approx((1, 0.8), abs=0.1)


def test_tasks_must_have_the_same_spaces(script):
    with pytest.raises(script.module.BadInput, match="other observations or actions"):
        script.train(task_kwargs={"numbers": {}, "pictures": {"pixels": True}})


def test_a_model_refuses_other_tasks(script, capsys):
    tasks = {"left": {"side": -1}, "right": {"side": 1}}
    run = script.train(None, env_id="Side-v0", task_kwargs=tasks, total_timesteps=8)
    swapped = '{"right": {"side": 1}, "west": {"side": -1}}'
    code, error = script.main(["--evaluate", run.folder / "model.pt", "--task-kwargs", swapped], capsys)
    assert code == 2 and "'left', 'right'" in error


@pytest.mark.slow
def test_tasks_layouts_observations_and_rewards_are_those_of_metaworlds_mt10(script):
    theirs = gym.make_vec("metaworld:Meta-World/MT10", seed=42, use_one_hot=True, vector_strategy="sync")
    ours = script.module.make_env(script.args(None, env_id="Meta-World/MT10"), evaluation=True)
    starts = [ours.reset(seed=seed)[0] for seed in range(10_000, 10_500)]
    assert len(np.unique(starts, axis=0)) == 500
    for index, task in enumerate(theirs.envs):
        for _ in range(3):
            start, _ = task.reset()
            (seed,) = (seed for seed, ours_start in enumerate(starts) if np.allclose(ours_start, start, atol=1e-6))
            assert seed % 10 == index
            ours.reset(seed=10_000 + seed)
            for _ in range(30):
                (observation, reward, *_, info), expected = ours.step(FORWARD), task.step(FORWARD)
                assert observation == pytest.approx(expected[0], abs=1e-6) and reward == pytest.approx(expected[1])
                assert info["success"] == [expected[4]["success"]]


def test_evaluation_plays_whole_episodes_on_the_tasks_own_reward(script):
    args = script.args(None, env_id="reach-v3", horizon=6, action_repeat=2)
    returns = []
    for evaluation, shaping, steps in ((False, 1.0, 6), (False, 0.5, 6), (True, 0.5, 500)):
        args.reward_power = shaping
        env, taken, learned, ended = script.module.make_env(args, evaluation), 0, 0, False
        script.module.begin_episode(env, 0)
        while not ended:
            _, reward, _, ended, info = env.step(FORWARD)
            taken, learned = taken + info["simulator_steps"], learned + reward
        returns.append(env.get_wrapper_attr("own_return"))
        assert taken == steps and (learned == pytest.approx(returns[-1])) == (shaping == 1)
    assert returns[0] == returns[1]


@pytest.mark.slow
def test_mt50_starts_steps_and_resumes(script, monkeypatch):
    options = {"env_id": "MT50", "total_timesteps": 600, "eval_episodes": 50, "eval_max_steps": 2}
    options |= {"normalize_rewards": True, "train_frequency": 50}
    script.pause(400, monkeypatch, None, **options)
    resumed, unbroken = (each.train(None, **options) for each in (script, script.elsewhere()))
    assert same_weights(resumed.folder, unbroken.folder)
    assert sum(key.startswith("success_rate/") for key in resumed.result) == 50


@pytest.mark.scripts("ddqn_metaworld")
@pytest.mark.parametrize("env_id", ["MT10", "Meta-World/MT50", "metaworld:Meta-World/MT10"])
def test_the_single_task_script_names_this_one(script, env_id):
    with pytest.raises(script.module.BadInput, match="sac_multitask"):
        script.agent(None, env_id=env_id)
