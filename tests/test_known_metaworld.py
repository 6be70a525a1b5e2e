"""Known answers for discretised actions, and the real Meta-World tasks."""

from contextlib import closing

import numpy as np
import pytest
import torch
import toys
from harness import logged

pytestmark = [pytest.mark.scripts("ddqn_metaworld"), pytest.mark.filterwarnings("ignore:Constant")]


def test_action_table(script):
    agent = script.agent(None, bins=5)
    indices = np.arange(625)[:, None]
    actions = agent.decode(indices)
    assert actions[[0, 1, 5, 624]].tolist() == [[-1] * 4, [-0.5, -1, -1, -1], [-1, -0.5, -1, -1], [1] * 4], (
        "The first dimension must be the lowest digit, and the bins evenly spaced from bound to bound."
    )
    assert np.array_equal(agent.encode(actions), indices), "Encoding does not invert decoding."


@pytest.mark.parametrize("factored", [False, True])
def test_snapped_expert_presses_the_button(script, factored):
    from metaworld.policies import SawyerButtonPressV3Policy

    agent = script.agent(None, bins=5, factored=factored, observation="full", vary_positions=True, eval_max_steps=90)
    expert = SawyerButtonPressV3Policy()
    agent.act = lambda values: agent.decode(agent.encode(expert.get_action(values[0])[None]))
    assert script.module.evaluate(agent.args, agent, 0)["success_rate"] == 1, (
        "The scripted expert fails through these bins: decoding, observations or success counting are wrong."
    )


@pytest.mark.parametrize("factored", [False, True])
def test_picked_rows_equal_the_whole_layer(script, factored):
    agent, states = script.agent(None, bins=5, factored=factored), torch.randn(9, 6)
    actions = torch.randint(agent.choices, (9, agent.heads))
    assert torch.allclose(
        agent.q(states, actions), agent(states).gather(2, actions[..., None]).mean((1, 2)), atol=1e-6
    ), "The value that the loss reads is not the one that acting compares."


def test_factored_heads_learn_each_dimension(script):
    class Corner(toys.Toy):
        action_space = property(lambda _: toys.gym.spaces.Box(-1, 1, (3,)), lambda *_: None)

        def play(self, choice):
            return -float(np.abs(self.action - (1, 0, -1)).sum()), True, False

    run = script.train("Corner", factored=True, bins=3)
    assert run.agent.act(run.observations(0)).tolist() == [[1, 0, -1]] and run.value() == pytest.approx(0, abs=0.05), (
        "Each dimension should learn its own best bin, and the value be their mean."
    )


def test_positions(script):
    def starts(seeds, **changes):
        with closing(script.module.make_env(script.args(None, observation="full", **changes))) as env:
            found = np.array([env.reset(seed=seed)[0] for seed in seeds])
            assert np.array_equal(env.step(np.zeros(4, np.float32))[0][36:], found[-1, 36:]) and found[-1, 37] > 0.5, (
                "The goal is hidden, or clipped to 0 by the observation's bounds."
            )
        return found

    fixed = starts([1, 2])
    assert np.array_equal(*fixed) and fixed[0, 4:6] == pytest.approx([-0.09, 0.86 - 0.193], abs=1e-3), (
        "Without --vary-positions, the box must stay at --box-position."
    )
    assert np.array_equal(*starts([1, 2], env_id="push-v3")), (
        "Without --vary-positions, the layout must not depend on the seed."
    )
    varied = starts([1, 2, 1], vary_positions=True)
    assert np.array_equal(varied[0], varied[2]) and not np.array_equal(varied[0], varied[1]), (
        "With --vary-positions, the layout must follow the reset's seed."
    )


def test_steps_are_simulator_steps(script):
    toys.LOG.clear()
    run = script.train("Success", action_repeat=4, num_envs=1, total_timesteps=200, save_every=100)
    assert sum(event == "step" and seed >= 2**30 for event, seed in toys.LOG) == run.result["steps"] == 200, (
        "A repeated action must count each of its simulator steps."
    )
    assert set(logged(run.folder, "charts/episodic_length")) == set(run.result["lengths"]) == {10}, (
        "Episode lengths must count simulator steps."
    )
    assert run.result["success_rate"] == 1 == min(logged(run.folder, "charts/episodic_success")), (
        "A success inside a repeated action was lost."
    )
    assert sorted(path.name for path in run.folder.glob("model_*")) == ["model_100.pt", "model_200.pt"], (
        "Numbered models must be saved every --save-every simulator steps."
    )


def test_stop_at_success(script):
    result = script.train("Success", eval_every=200, stop_at_success=1.0).result
    assert (result["stop_reason"], result["steps"]) == ("stop_at_success", 200), (
        "The run must finish at the first evaluation that reaches the success rate."
    )


def test_reference_replay_is_under_100_mb(script):
    replay = script.module.Replay(script.module.Args(), 6, 1)
    assert 0 < sum(getattr(value, "nbytes", 0) for value in vars(replay).values()) < 100e6


@pytest.mark.parametrize("task", ["hammer-v3", "stick-push-v3", "stick-pull-v3"])
def test_relative_observation_has_the_second_object(script, task):
    def first(**changes):
        with closing(script.module.make_env(script.args(None, env_id=task, **changes))) as env:
            return env.reset(seed=1)[0]

    values, relative = first(observation="full"), first(observation="relative")
    assert values[11:14].any() and relative[13:16] == pytest.approx(5 * (values[11:14] - values[4:7]))
    assert len(first(observation="relative", second_object=False)) == 28


def test_grasp_is_seen_from_the_fingertips(script):
    with closing(script.module.make_env(script.args(None, env_id="pick-place-v3", observation="grasp"))) as env:
        seen, task = env.reset(seed=1)[0], env.unwrapped
        assert seen[4:7] / 5 == pytest.approx(task._get_pos_objects() - task.tcp_center, abs=0.005), (
            "The object's offset must be from the point between the fingertips."
        )
        assert seen[28:] == pytest.approx(task._get_quat_objects()), "The object's orientation is missing."


def test_shaping_changes_what_is_learned_and_not_the_score(script):
    class Paying(toys.gym.Env):
        def step(self, reward):
            return None, reward, False, False, {"success": float(reward == 10)}

    env = script.module.Shaped(script.module.Scored(Paying()), 0.5, 2.0)
    assert [env.step(reward)[1] for reward in (-1.0, 0.0, 2.5, 10.0)] == [-1, 0, 5, 12]
    assert env.get_wrapper_attr("own_return") == 11.5, "The score must be the task's own reward."


def test_only_training_has_the_horizon_and_no_score_is_shaped(script):
    options = {"env_id": "reach-v3", "num_envs": 1, "total_timesteps": 6, "eval_episodes": 1, "eval_max_steps": 5}
    plain, shaped = (script.train(None, **options, horizon=3, reward_power=power) for power in (1.0, 0.5))
    assert (logged(plain.folder, "charts/episodic_length"), plain.result["lengths"]) == ([3, 3], [5])
    assert logged(plain.folder, "charts/episodic_return") == logged(shaped.folder, "charts/episodic_return")
    assert plain.result["returns"] == shaped.result["returns"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--render"], "display"),
        (["--env-id", "push-v2"], "push-v3"),
        (["--env-id", "Meta-World/MT1", "--env-kwargs", '{"env_name": "push-v3"}'], "--env-id push-v3"),
        (["--env-id", "metaworld:Meta-World/goal_observable"], "seeds"),
    ],
)
def test_refusals(script, words, cause):
    refused = script.run([*words, "--log-dir", script.log_dir], environment={"DISPLAY": "", "WAYLAND_DISPLAY": ""})
    assert (refused.code, cause in refused.err, script.log_dir.exists()) == (2, True, False), (
        "Bad input must exit 2, name its cause and make no folder."
    )


@pytest.mark.slow
@pytest.mark.parametrize("index", range(50))
def test_every_task_replays_from_its_seed(script, index):
    import metaworld

    args = script.args(None, env_id=list(metaworld.ALL_V3_ENVIRONMENTS)[index], observation="full", vary_positions=True)
    actions, traces = np.random.default_rng(0).uniform(-1, 1, (20, 4)).astype(np.float32), []
    for seeds in ([5], [4, 5]):  # a new environment and a used one
        with closing(script.module.make_env(args)) as env:
            for seed in seeds:
                trace = [env.reset(seed=seed)[0], *(env.step(action)[:2] for action in actions)]
            traces.append(trace)
    np.testing.assert_equal(*traces)
